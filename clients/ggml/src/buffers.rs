//! The three types of buffer. Each buffer's context is its base address.
//!
//! All are memory of this process, so ggml's CPU code can compute in any of them.

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::ptr::{self, null};
use std::slice;

use crate::abi::{Handle, Layout, Slot, Tensor, Usage};
use crate::notices::say;
use crate::translate::Role;
use crate::{name, plugin};

/// A type of buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The device's default: the KV cache, recurrent state, results and small weights. The daemon
    /// maps it too.
    Device,
    /// The same for the CPU backend, whose results and inputs the daemon then reads in place.
    Host,
    /// Matrices that the daemon holds. Their memory here stays untouched unless ggml needs them.
    Weights,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Device, Self::Host, Self::Weights];

    pub fn type_table(self, layout: Layout) -> Vec<Slot> {
        layout.buffer_type_table([
            name as Slot,
            allocate as Slot,
            alignment as Slot,
            is_host as Slot,
        ])
    }

    fn of(buffer_type: Handle) -> Self {
        plugin().objects.kind(buffer_type).expect("ggml calls a type's functions with that type")
    }

    fn name(self) -> &'static CStr {
        match self {
            Self::Device => name::NAME,
            Self::Host => c"ORK_Host",
            Self::Weights => c"ORK_WEIGHTS",
        }
    }

    /// Whether programs may touch the memory themselves. They could in the default type too. But
    /// `--fit` does not count a host type against its device, and the plug-in would not see writes
    /// to a matrix that it has packed, or to memory that a forked child still reads.
    fn is_host(self) -> bool {
        self == Self::Host
    }
}

/// The type of the buffer that holds a tensor, if that is one of the plug-in's.
pub fn kind_of(tensor: &Tensor) -> Option<Kind> {
    plugin().objects.kind(plugin().ggml.buffer_of(tensor)?.buffer_type)
}

pub fn role(tensor: &Tensor) -> Role {
    let Some(buffer) = plugin().ggml.buffer_of(tensor) else { return Role::Unstated };
    match (plugin().objects.kind(buffer.buffer_type), buffer.usage) {
        (Some(Kind::Weights), _) | (Some(Kind::Host), Usage::Weights) => Role::Packed,
        (Some(Kind::Device), Usage::Weights) => Role::Weight,
        (Some(Kind::Device), Usage::Any) => Role::Unstated,
        _ => Role::Scratch,
    }
}

extern "C" fn name(buffer_type: Handle) -> *const c_char {
    Kind::of(buffer_type).name().as_ptr()
}

extern "C" fn is_host(buffer_type: Handle) -> bool {
    Kind::of(buffer_type).is_host()
}

/// A cache line, so that no two tensors share one.
extern "C" fn alignment(_buffer_type: Handle) -> usize {
    64
}

extern "C" fn allocate(buffer_type: Handle, size: usize) -> Handle {
    let table = [free as Slot, base as Slot, fill as Slot, set as Slot, get as Slot, clear as Slot];
    match plugin().session().allocate(Kind::of(buffer_type), size) {
        Ok(start) => plugin().ggml.new_buffer(buffer_type, table, start, size),
        Err(error) => {
            say(format_args!("cannot allocate {size} bytes: {error:#}"));
            null()
        }
    }
}

unsafe extern "C" fn base(buffer: Handle) -> *mut u8 {
    // SAFETY: ggml calls a buffer's functions with that buffer.
    unsafe { plugin().ggml.context(buffer) }
}

/// # Safety
/// `buffer` must be a live buffer from [`allocate`].
unsafe fn addresses(buffer: Handle) -> Range<usize> {
    // SAFETY: the caller's promise.
    let (start, size) = unsafe { (base(buffer).expose_provenance(), plugin().ggml.size(buffer)) };
    start..start + size
}

unsafe extern "C" fn free(buffer: Handle) {
    // SAFETY: ggml calls a buffer's functions with that buffer.
    plugin().session().free(unsafe { addresses(buffer) });
}

unsafe extern "C" fn clear(buffer: Handle, byte: u8) {
    // SAFETY: as in `free`.
    let (addresses, mut session) = (unsafe { addresses(buffer) }, plugin().session());
    if !session.clear(addresses.clone(), byte) {
        // SAFETY: all of a buffer is writable.
        unsafe {
            ptr::with_exposed_provenance_mut::<u8>(addresses.start)
                .write_bytes(byte, addresses.len())
        };
    }
}

fn part(tensor: &Tensor, offset: usize, len: usize) -> Range<usize> {
    tensor.address() + offset..tensor.address() + offset + len
}

unsafe extern "C" fn fill(_buffer: Handle, tensor: &Tensor, byte: u8, offset: usize, len: usize) {
    let mut session = plugin().session();
    session.before_write(part(tensor, offset, len));
    // SAFETY: ggml has checked that the range lies in the tensor.
    unsafe { tensor.data.add(offset).write_bytes(byte, len) };
}

unsafe extern "C" fn set(_: Handle, tensor: &Tensor, from: *const u8, offset: usize, len: usize) {
    let (ggml, mut session) = (&plugin().ggml, plugin().session());
    let written = part(tensor, offset, len);
    session.before_write(written.clone());
    // SAFETY: `from` has `len` bytes.
    let bytes = unsafe { slice::from_raw_parts(from, len) };
    let is_whole = written == ggml.addresses(tensor.owner());
    let usage = ggml.buffer_of(tensor).map(|buffer| buffer.usage).filter(|_| is_whole);
    let is_sent = match kind_of(tensor).zip(usage) {
        // LoRA adapters come here too, in buffers that are not marked as weights. Those are just kept.
        Some((Kind::Weights, Usage::Weights)) => session.load(tensor, bytes),
        Some((Kind::Device, Usage::Weights | Usage::Any)) => session.load_unstated(tensor, bytes),
        _ => false,
    };
    if !is_sent {
        // SAFETY: as in `fill`.
        unsafe { tensor.data.add(offset).copy_from(from, len) };
    }
}

unsafe extern "C" fn get(_: Handle, tensor: &Tensor, to: *mut u8, offset: usize, len: usize) {
    let mut session = plugin().session();
    // Logits go to a buffer of the host type.
    session.before_write(to.addr()..to.addr() + len);
    let is_readable = session.before_read(part(tensor, offset, len));
    // SAFETY: as in `fill`, and `to` has room for `len` bytes.
    unsafe {
        match is_readable {
            true => tensor.data.add(offset).copy_to(to, len),
            // These bytes are NaN, in case no compute follows to report the error.
            false => to.write_bytes(0xff, len),
        }
    }
}
