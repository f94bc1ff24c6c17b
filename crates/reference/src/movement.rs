//! Operators that only move elements.
//!
//! A detour through f64 would change large integers, NaNs and quantised blocks, even in rows that a
//! scatter should leave alone. So these work on stored bytes.

use ork_graph::Operator;

use crate::array::{Array, index, positions};
use crate::encoding::Encoded;

pub fn moves(operator: &Operator) -> bool {
    use Operator::{Concat, Copy, Gather, Repeat, Scatter};
    matches!(operator, Copy | Gather | Scatter | Concat { .. } | Repeat)
}

/// What `y` becomes.
pub fn compute(operator: &Operator, inputs: &[Encoded], mut y: Encoded) -> Result<Encoded, String> {
    let (x, sizes) = (inputs[0].converted(y.ty), y.blocks.sizes);
    match *operator {
        Operator::Copy => y.blocks = Array::new(sizes, x.elements),
        Operator::Gather => {
            let ids = inputs[1].decode();
            y.blocks = Array::from_rows(sizes, |[a, b, c]| {
                Ok(x.row([index(ids.at([a, b, c, 0]), x.sizes[1])?, b, c]).to_vec())
            })?;
        }
        Operator::Scatter => {
            let ids = inputs[1].decode();
            for [_, a, b, c] in positions([1, x.sizes[1], x.sizes[2], x.sizes[3]]) {
                let row = index(ids.tiled([a, b, c, 0]), sizes[1])?;
                y.blocks.row_mut([row, b, c]).copy_from_slice(x.row([a, b, c]));
            }
        }
        Operator::Concat { axis } => {
            y.blocks = Array::from_fn(sizes, |mut at| {
                if at[axis] < x.sizes[axis] {
                    return x.at(at);
                }
                at[axis] -= x.sizes[axis];
                inputs[1].blocks.at(at)
            });
        }
        Operator::Repeat => y.blocks = Array::from_fn(sizes, |at| x.tiled(at)),
        _ => unreachable!("{} does arithmetic", operator.name()),
    }
    Ok(y)
}
