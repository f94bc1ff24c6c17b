//! An ioctl's number and argument, read by offset so that no struct is shared with the driver.

use rustix::io::Errno;

/// The kernel's copy of an argument: as many bytes as the request number says, then zeros.
pub(crate) struct Request {
    pub number: u32,
    bytes: Vec<u8>,
}

impl Request {
    /// The size of the longest struct of any driver here.
    const LONGEST: usize = 104;

    /// # Safety
    /// Every pointer in `argument` is valid for what the request does with it.
    pub unsafe fn copy_in(number: u32, argument: &[u8]) -> rustix::io::Result<Self> {
        let mut request = Self { number, bytes: Vec::new() };
        let given = argument.get(..request.size()).ok_or(Errno::FAULT)?;
        if number >> 30 & 1 != 0 {
            request.bytes.extend(given);
        }
        request.bytes.resize(given.len().max(Self::LONGEST), 0);
        Ok(request)
    }

    pub fn copy_out(&self, argument: &mut [u8]) {
        if self.number >> 31 != 0 {
            argument[..self.size()].copy_from_slice(&self.bytes[..self.size()]);
        }
    }

    fn size(&self) -> usize {
        self.number as usize >> 16 & 0x3fff
    }

    /// The type letter and the number within it, on which kernels dispatch.
    pub fn command(&self) -> (u8, u8) {
        let [number, letter, ..] = self.number.to_le_bytes();
        (letter, number)
    }

    pub fn u32(&self, offset: usize) -> usize {
        u32_at(&self.bytes, offset)
    }

    pub fn u64(&self, offset: usize) -> usize {
        u64_at(&self.bytes, offset)
    }

    pub fn i32(&self, offset: usize) -> i32 {
        bytemuck::pod_read_unaligned(&self.bytes[offset..][..4])
    }

    pub fn set_u32(&mut self, offset: usize, value: usize) {
        self.bytes[offset..][..4].copy_from_slice(&value.to_le_bytes()[..4]);
    }

    pub fn set_u64(&mut self, offset: usize, value: usize) {
        self.bytes[offset..][..8].copy_from_slice(&value.to_le_bytes());
    }

    pub fn set_i32(&mut self, offset: usize, value: i32) {
        self.bytes[offset..][..4].copy_from_slice(&value.to_le_bytes());
    }

    /// Reads the caller's memory through a pointer that this request holds or leads to.
    pub fn read_user(&self, pointer: usize, len: usize) -> rustix::io::Result<Vec<u8>> {
        match (pointer, len) {
            (_, 0) => Ok(Vec::new()),
            (0, _) => Err(Errno::FAULT),
            // SAFETY: The caller of `copy_in` vouched for the request's pointers.
            _ => Ok(unsafe { std::slice::from_raw_parts(pointer as *const u8, len) }.to_vec()),
        }
    }

    /// Fills a string field, which is a capacity at `offset` followed by a pointer.
    pub fn set_string(&mut self, offset: usize, text: &str) {
        let (len, pointer) = (self.u64(offset).min(text.len()), self.u64(offset + 8));
        if pointer != 0 {
            // SAFETY: The caller of `copy_in` vouched for the pointer and its capacity.
            unsafe { (pointer as *mut u8).copy_from(text.as_ptr(), len) };
        }
        self.set_u64(offset, text.len());
    }
}

pub(super) fn u32_at(bytes: &[u8], offset: usize) -> usize {
    bytemuck::pod_read_unaligned::<u32>(&bytes[offset..][..4]) as usize
}

pub(super) fn u64_at(bytes: &[u8], offset: usize) -> usize {
    bytemuck::pod_read_unaligned(&bytes[offset..][..8])
}
