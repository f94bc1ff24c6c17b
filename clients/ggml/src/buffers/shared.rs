//! Buffers for activations: ordinary memory to ggml, and a region to the daemon.

use std::ffi::c_char;
use std::ptr::null;

use super::{alignment, base};
use crate::abi::{Handle, Layout, Slot, Tensor};
use crate::{plugin, say};

pub fn type_table(layout: Layout) -> Vec<Slot> {
    layout.buffer_type_table([name as Slot, allocate as Slot, alignment as Slot, is_host as Slot])
}

extern "C" fn name(_kind: Handle) -> *const c_char {
    c"ORK".as_ptr()
}

extern "C" fn is_host(_kind: Handle) -> bool {
    true
}

extern "C" fn allocate(kind: Handle, size: usize) -> Handle {
    let table = [free as Slot, base as Slot, fill as Slot, set as Slot, get as Slot, clear as Slot];
    match plugin().session().share(size) {
        Ok(start) => plugin().host.new_buffer(kind, table, start, size),
        Err(error) => {
            say(format_args!("cannot share {size} bytes with the daemon: {error:#}"));
            null()
        }
    }
}

unsafe extern "C" fn free(buffer: Handle) {
    // SAFETY: ggml calls a buffer's functions with that buffer.
    plugin().session().unshare(unsafe { base(buffer) });
}

unsafe extern "C" fn fill(_buffer: Handle, tensor: &Tensor, byte: u8, offset: usize, len: usize) {
    // SAFETY: ggml has checked that the range lies in the tensor.
    unsafe { tensor.data.add(offset).write_bytes(byte, len) };
}

unsafe extern "C" fn set(_: Handle, tensor: &Tensor, from: *const u8, offset: usize, len: usize) {
    // SAFETY: as in `fill`, and `from` has `len` bytes.
    unsafe { tensor.data.add(offset).copy_from(from, len) };
}

unsafe extern "C" fn get(_: Handle, tensor: &Tensor, to: *mut u8, offset: usize, len: usize) {
    // SAFETY: as in `fill`, and `to` has room for `len` bytes.
    unsafe { tensor.data.add(offset).copy_to(to, len) };
}

unsafe extern "C" fn clear(buffer: Handle, byte: u8) {
    // SAFETY: ggml calls a buffer's functions with that buffer, all of which is writable.
    unsafe { base(buffer).write_bytes(byte, plugin().host.size(buffer)) };
}
