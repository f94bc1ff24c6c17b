//! Asking for memory before it is needed. Any address will do: a prefetch never faults.

/// Starts to bring the line at `at + OFFSET` into the first-level cache.
///
/// The compiler gathers the intrinsic's prefetches at the end of a loop, and leaves these in place.
#[inline(always)]
pub fn prefetch<const OFFSET: usize>(at: *const u8) {
    let _address = at.addr();
    // SAFETY: a prefetch changes nothing that the program can see.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{} + {}]", in(reg) _address, const OFFSET, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}, {}]", in(reg) _address, const OFFSET, options(nomem, nostack, preserves_flags));
    }
}

/// The same for the second-level cache, where the line displaces nothing that is in use.
#[inline(always)]
pub fn prefetch_to_second_level(at: *const u8) {
    let _address = at.addr();
    // SAFETY: as above.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht1 [{}]", in(reg) _address, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) _address, options(nomem, nostack, preserves_flags));
    }
}
