//! The change of basis under which a weight is stored.

use std::sync::Arc;

use ork_tensor::hadamard;

/// What a GGUF file's `prism.hadamard.*` keys say about one weight.
///
/// The stored rows are the model's rows rotated. So inputs are rotated the same way before a
/// product, and rows that are fetched are rotated back.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    /// A power of two that divides `k`.
    pub(crate) block: usize,
    pub(crate) k: usize,
    /// One for each of the `k` elements, unless all are +1.
    pub(crate) signs: Option<Arc<[f32]>>,
    pub(crate) heads: Option<Heads>,
}

/// A row as `repeats` by `groups` whole heads, which the stored weight wants transposed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Heads {
    pub repeats: usize,
    pub groups: usize,
}

impl Rotation {
    /// Rotates whole rows of activations, ready for a product with the stored weight.
    pub fn rotate(&self, rows: &mut [f32]) {
        for row in rows.chunks_exact_mut(self.k) {
            if let Some(Heads { repeats, groups }) = self.heads {
                transpose_heads(row, repeats, groups);
            }
            self.flip_signs(row);
            hadamard::transform(row, self.block);
        }
    }

    /// Turns whole rows of the stored weight back into the model's own.
    pub fn restore(&self, rows: &mut [f32]) {
        for row in rows.chunks_exact_mut(self.k) {
            hadamard::transform(row, self.block);
            self.flip_signs(row);
            if let Some(Heads { repeats, groups }) = self.heads {
                transpose_heads(row, groups, repeats);
            }
        }
    }

    fn flip_signs(&self, row: &mut [f32]) {
        let signs = self.signs.as_deref().unwrap_or_default();
        row.iter_mut().zip(signs).for_each(|(value, sign)| *value *= sign);
    }
}

/// Turns `outer` by `inner` heads into `inner` by `outer`.
fn transpose_heads(row: &mut [f32], outer: usize, inner: usize) {
    let head = row.len() / (outer * inner);
    for (index, values) in row.to_vec().chunks_exact(head).enumerate() {
        let moved = index % inner * outer + index / inner;
        row[moved * head..][..head].copy_from_slice(values);
    }
}
