//! Reading and writing views.

use std::ops::Range;

use ork_graph::View;

use crate::array::{Array, positions};
use crate::encoding::{Encoded, block};

/// A view's elements in logical order. `bytes` is all of the memory that it looks into.
///
/// # Panics
/// If the view does not fit.
pub fn read(view: &View, bytes: &[u8]) -> Vec<f64> {
    load(view, bytes).decode().elements
}

/// Sets a view's elements from values in logical order, rounding them to its type.
///
/// # Panics
/// If the view does not fit, or has another number of elements.
pub fn write(view: &View, bytes: &mut [u8], values: &[f64]) {
    let values = Array::new(view.layout.sizes, values.to_vec());
    store(view, bytes, &Encoded::new(view.layout.ty, &values));
}

pub fn load(view: &View, bytes: &[u8]) -> Encoded {
    let blocks = Array::from_fn(counts(view), |at| block(&bytes[place(view, at)]));
    Encoded { ty: view.layout.ty, blocks }
}

pub fn store(view: &View, bytes: &mut [u8], encoded: &Encoded) {
    assert_eq!((encoded.ty, encoded.blocks.sizes), (view.layout.ty, counts(view)));
    for (at, block) in positions(counts(view)).zip(&encoded.blocks.elements) {
        bytes[place(view, at)].copy_from_slice(&block[..encoded.ty.block_bytes()]);
    }
}

/// The sizes, with axis 0 in blocks.
fn counts(view: &View) -> [usize; 4] {
    let [columns, a, b, c] = view.layout.sizes;
    [columns / view.layout.ty.block_elements(), a, b, c]
}

/// The bytes of the block at a position.
fn place(View { offset, layout, .. }: &View, at: [usize; 4]) -> Range<usize> {
    let first = offset + (0..4).map(|axis| at[axis] * layout.strides[axis]).sum::<usize>();
    first..first + layout.ty.block_bytes()
}
