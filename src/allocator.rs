//! Making the C library's heap give freed memory back to the system.
//!
//! Left alone, glibc gives threads up to eight heaps for each core. Each takes 64 MiB of address
//! space, keeps up to as much freed memory at its end, and is never trimmed there. So after a busy
//! hour an idle daemon would hold many times what it started with. One heap can be trimmed whole,
//! and costs little: threads keep their own caches of small blocks, and a call takes few others.

/// Call it before the process starts threads, which would make heaps of their own.
pub fn use_one_heap() {
    // SAFETY: it only sets an option.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives every wholly free page of the heap back.
pub fn trim() {
    // SAFETY: it touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
