//! Buffers for weights. They hold no memory: a tensor's address only names it to the session.

use std::ffi::c_char;
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::slice;

use super::{alignment, base};
use crate::abi::{Handle, Layout, Slot, Tensor};
use crate::plugin;

pub fn type_table(layout: Layout) -> Vec<Slot> {
    let is_host = null();
    layout.buffer_type_table([name as Slot, allocate as Slot, alignment as Slot, is_host])
}

extern "C" fn name(_kind: Handle) -> *const c_char {
    c"ORK_WEIGHTS".as_ptr()
}

extern "C" fn allocate(kind: Handle, size: usize) -> Handle {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
    let start = unsafe { libc::mmap(null_mut(), size, libc::PROT_NONE, flags, -1, 0) };
    if start == libc::MAP_FAILED {
        return null();
    }
    let table = [free as Slot, base as Slot, fill as Slot, set as Slot, get as Slot, clear as Slot];
    plugin().host.new_buffer(kind, table, start.cast(), size)
}

/// # Safety
/// `buffer` must be a live buffer from [`allocate`].
unsafe fn addresses(buffer: Handle) -> Range<usize> {
    // SAFETY: the caller's promise.
    let (start, size) = unsafe { (base(buffer).addr(), plugin().host.size(buffer)) };
    start..start + size
}

unsafe extern "C" fn free(buffer: Handle) {
    // SAFETY: ggml calls a buffer's functions with that buffer, and uses it no more after this one.
    unsafe {
        plugin().session().forget_weights(addresses(buffer));
        libc::munmap(base(buffer).cast(), addresses(buffer).len());
    }
}

extern "C" fn fill(_buffer: Handle, tensor: &Tensor, byte: u8, offset: usize, len: usize) {
    write(tensor, offset, &vec![byte; len]);
}

unsafe extern "C" fn set(_: Handle, tensor: &Tensor, from: *const u8, offset: usize, len: usize) {
    // SAFETY: `from` has `len` bytes.
    write(tensor, offset, unsafe { slice::from_raw_parts(from, len) });
}

fn write(tensor: &Tensor, offset: usize, bytes: &[u8]) {
    let (owner, offset) = (tensor.owner(), tensor.offset_in_owner() + offset);
    plugin().session().write_weight(owner, plugin().host.bytes(owner), offset, bytes);
}

unsafe extern "C" fn get(_: Handle, tensor: &Tensor, to: *mut u8, offset: usize, len: usize) {
    let mut session = plugin().session();
    if session.weights.is_claimed(tensor.owner().data.addr()) {
        let name = tensor.name();
        session.say_once(
            "get",
            format_args!("ggml reads {name:?} back from the model file, which is slow"),
        );
    }
    match session.weights.read(tensor.owner().data.addr()) {
        // SAFETY: `to` has room for `len` bytes.
        Ok(bytes) => unsafe {
            to.copy_from(bytes[tensor.offset_in_owner() + offset..][..len].as_ptr(), len);
        },
        Err(error) => {
            // SAFETY: as above. These bytes are NaN, in case no compute follows.
            unsafe { to.write_bytes(0xff, len) };
            session.fail_next_compute(error);
        }
    }
}

/// Only programs that go on to set every tensor clear a buffer of weights. A product with one that
/// they did not set fails.
unsafe extern "C" fn clear(buffer: Handle, _byte: u8) {
    // SAFETY: ggml calls a buffer's functions with that buffer.
    plugin().session().forget_weights(unsafe { addresses(buffer) });
}
