//! Memory that threads keep from call to call, so that a warm call allocates nothing.

use std::cell::Cell;
use std::thread::LocalKey;

use crate::tiling::padded;

/// A thread's spare memory for one purpose.
pub type Scratch = LocalKey<Cell<Vec<f32>>>;

thread_local! {
    /// For what one job needs.
    pub static JOB: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
    /// For the sums of a job that shares them with no other.
    pub static PARTIAL: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
    /// For what the jobs of one call pass to each other.
    pub static CALL: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// Lends buffers of these lengths, which start on cache lines and hold anything.
///
/// Another call may run on this thread during a checkpoint. The memory is taken out while it is
/// lent, so that call gets its own.
pub fn lend<const N: usize, R>(
    scratch: &'static Scratch,
    lengths: [usize; N],
    borrower: impl FnOnce([&mut [f32]; N]) -> R,
) -> R {
    let mut memory = scratch.take();
    let needed = lengths.into_iter().map(padded).sum::<usize>() + padded(1);
    if memory.len() < needed {
        memory = vec![0.0; needed];
    }
    let misalignment = memory.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
    let mut rest = &mut memory[misalignment..];
    let result = borrower(lengths.map(|length| {
        &mut rest.split_off_mut(..padded(length)).expect("there is room for all")[..length]
    }));
    scratch.set(memory);
    result
}
