//! Bounds-checked reading of a header.

use crate::error::{Malformed, malformed, require};

/// Bounds the time that a bad header can take. The largest vocabularies need about 16 MiB.
const MAX_HEADER_BYTES: usize = 256 << 20;
/// Bounds the memory that names can take. llama.cpp's own limit for a tensor is 63.
const MAX_NAME_BYTES: usize = 512;

/// A position in a header. Nothing that it reads is copied.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        let at = self.position;
        let taken = self.bytes[at..].get(..count).ok_or_else(|| {
            malformed!("the file ends inside its header: {count} bytes are needed at byte {at}")
        })?;
        self.position += count;
        require!(
            self.position <= MAX_HEADER_BYTES,
            "the header is over the limit of {} MiB",
            MAX_HEADER_BYTES >> 20
        );
        Ok(taken)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        Ok(bytemuck::pod_read_unaligned(self.take(N)?))
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_le_bytes)
    }

    /// A u64 that counts something.
    pub fn size(&mut self) -> Result<usize, Malformed> {
        let size = u64::from_le_bytes(self.array()?);
        size.try_into().map_err(|_| malformed!("the size {size} is too large for this machine"))
    }

    /// A string's bytes. Vocabularies are not always UTF-8.
    pub fn string(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.size()?;
        self.take(length).map_err(|cause| cause.within(format_args!("a string of {length} bytes")))
    }

    /// A key, a tensor's name, or a value that names something.
    pub fn name(&mut self) -> Result<&'a str, Malformed> {
        let (at, bytes) = (self.position, self.string()?);
        require!(
            bytes.len() <= MAX_NAME_BYTES,
            "the name at byte {at} is over the limit of {MAX_NAME_BYTES} bytes"
        );
        str::from_utf8(bytes).map_err(|_| malformed!("the name at byte {at} is not UTF-8"))
    }
}
