//! Products with weights and between views, and attention.

use ork_graph::{Attention, Softmax};
use ork_tensor::WeightSpec;

use crate::array::{Array, dot, index, optional_index, positions};
use crate::rows;

/// A decoded weight: `[K, N, experts]`.
pub struct Weight(Array);

impl Weight {
    pub fn new((spec, bytes): &(WeightSpec, Vec<u8>)) -> Self {
        let values = spec.ty.decode_to_vec(bytes).into_iter().map(f64::from).collect();
        Self(Array::new([spec.k, spec.n, spec.experts, 1], values))
    }

    pub fn matmul(&self, x: &Array, sizes: [usize; 4]) -> Array {
        matmul_views(&self.0, x, sizes)
    }

    pub fn matmul_id(&self, x: &Array, ids: &Array, sizes: [usize; 4]) -> Result<Array, String> {
        let [_, n, experts, _] = self.0.sizes;
        Array::from_rows(sizes, |[used, token, _]| {
            let row = x.row([used % x.sizes[1], token, 0]);
            Ok(match optional_index(ids.at([used, token, 0, 0]), experts)? {
                Some(expert) => (0..n).map(|n| dot(self.0.row([n, expert, 0]), row)).collect(),
                None => vec![0.0; n],
            })
        })
    }

    pub fn get_rows(&self, ids: &Array, sizes: [usize; 4]) -> Result<Array, String> {
        let mut values = Vec::new();
        for &id in &ids.elements {
            values.extend(self.0.row([index(id, self.0.sizes[1])?, 0, 0]));
        }
        Ok(Array::new(sizes, values))
    }
}

/// The row of `shared` that serves row `[row, plane, batch]` of an operand with more planes.
fn shared_row(shared: &Array, [row, plane, batch]: [usize; 3], sizes: [usize; 4]) -> &[f64] {
    shared.row([row, plane / (sizes[2] / shared.sizes[2]), batch / (sizes[3] / shared.sizes[3])])
}

pub fn matmul_views(a: &Array, b: &Array, sizes: [usize; 4]) -> Array {
    Array::from_fn(sizes, |[n, m, c, d]| dot(shared_row(a, [n, c, d], b.sizes), b.row([m, c, d])))
}

pub fn attention(
    Attention { softmax, cap, .. }: Attention,
    inputs: &[Array],
    sizes: [usize; 4],
) -> Array {
    let [q, k, v, rest @ ..] = inputs else { unreachable!("it was checked") };
    let (cells, cap, mask) = (k.sizes[1], f64::from(cap), softmax.mask_and_sinks(rest).0);
    let mut y = Array::from_fn(sizes, |_| 0.0);
    for [_, head, token, stream] in positions([1, sizes[1], sizes[2], sizes[3]]) {
        // A masked cell may hold NaN, so it is not even multiplied by 0.
        let is_visible = |cell| {
            mask.is_none_or(|mask| mask.tiled([cell, token, head, stream]) != f64::NEG_INFINITY)
        };
        let logit = |cell| {
            let key = shared_row(k, [cell, head, stream], q.sizes);
            let logit = f64::from(softmax.scale) * dot(q.row([token, head, stream]), key);
            if cap == 0.0 { logit } else { cap * (logit / cap).tanh() }
        };
        let logits =
            Vec::from_iter((0..cells).map(|cell| if is_visible(cell) { logit(cell) } else { 0.0 }));
        let unscaled = Softmax { scale: 1.0, ..softmax };
        let shares = rows::softmax(unscaled, rest, [token, head, stream], q.sizes[2], &logits);
        for cell in (0..cells).filter(|&cell| is_visible(cell)) {
            let values = shared_row(v, [cell, head, stream], q.sizes);
            for (sum, value) in y.row_mut([head, token, stream]).iter_mut().zip(values) {
                *sum += shares[cell] * value;
            }
        }
    }
    y
}
