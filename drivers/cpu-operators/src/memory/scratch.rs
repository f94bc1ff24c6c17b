//! Memory for what does not fit on the stack.

use std::cell::Cell;

use bytemuck::Pod;

/// One cache line.
#[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

thread_local! {
    static KEPT: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

/// This thread's scratch memory, on loan. It grows to the most that any operator has asked for, which
/// the limits in `ork_graph::check` keep to 2 MiB.
pub struct Scratch(Vec<Line>);

impl Scratch {
    #[inline]
    pub fn borrow() -> Self {
        Self(KEPT.take())
    }

    /// So many elements, which hold whatever was left there.
    #[inline]
    pub fn slice<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let lines = (len * size_of::<T>()).div_ceil(size_of::<Line>());
        if self.0.len() < lines {
            self.0 = vec![Line([0; 64]); lines];
        }
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        KEPT.set(std::mem::take(&mut self.0));
    }
}
