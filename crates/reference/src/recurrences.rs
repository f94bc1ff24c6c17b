//! The operators of recurrent layers.

use ork_graph::Function;

use crate::array::{Array, dot, index, positions};
use crate::functions::apply;

pub fn ssm_conv(x: &Array, taps: &Array, sizes: [usize; 4]) -> Array {
    Array::from_fn(sizes, |[channel, token, sequence, _]| {
        dot(&x.row([channel, sequence, 0])[token..][..taps.sizes[0]], taps.row([channel, 0, 0]))
    })
}

/// The results, and then the final states.
pub fn ssm_scan(inputs: &[Array]) -> Result<Vec<f64>, String> {
    let [slots, x, dt, a, b, c, ids] = inputs else { unreachable!("it was checked") };
    let ([size, rows, heads, slot_count], sequences) = (slots.sizes, x.sizes[3]);
    let mut states = Array::from_rows([size, rows, heads, sequences], |[row, head, sequence]| {
        Ok(slots.row([row, head, index(ids.elements[sequence], slot_count)?]).to_vec())
    })?;
    let mut results = Vec::new();
    for [row, head, token, sequence] in positions(x.sizes) {
        let step = apply(Function::Softplus, dt.at([head, token, sequence, 0]));
        let group = [head / (heads / b.sizes[1]), token, sequence];
        let state = states.row_mut([row, head, sequence]);
        for (n, (state, b)) in state.iter_mut().zip(b.row(group)).enumerate() {
            let decay = (step * a.tiled([n, head, 0, 0])).exp();
            *state = *state * decay + b * x.at([row, head, token, sequence]) * step;
        }
        results.push(dot(state, c.row(group)));
    }
    Ok([results, states.elements].concat())
}

/// The results, and then the final states.
pub fn gated_delta(inputs: &[Array]) -> Vec<f64> {
    let [q, k, v, g, beta, states] = inputs else { unreachable!("it was checked") };
    let (mut results, mut states) = (Vec::new(), states.map(|value| value));
    for [row, head, token, sequence] in positions(v.sizes) {
        let group = [head % q.sizes[1], token, sequence];
        let state = states.row_mut([row, head, sequence]);
        for (i, state) in state.iter_mut().enumerate() {
            *state *= g.tiled([i, head, token, sequence]).exp();
        }
        let error = v.at([row, head, token, sequence]) - dot(state, k.row(group));
        for (state, k) in state.iter_mut().zip(k.row(group)) {
            *state += k * beta.at([0, head, token, sequence]) * error;
        }
        results.push(dot(state, q.row(group)) / (v.sizes[0] as f64).sqrt());
    }
    [results, states.elements].concat()
}
