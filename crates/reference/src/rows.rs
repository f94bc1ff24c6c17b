//! Operators that work on whole rows.

use ork_graph::{Norm, Softmax, Windows};

use crate::array::{Array, dot, optional_index, positions};

pub fn norm(kind: Norm, epsilon: f64, row: &[f64]) -> Vec<f64> {
    let length = row.len() as f64;
    let mean = if kind == Norm::Layer { row.iter().sum::<f64>() / length } else { 0.0 };
    let centred = Vec::from_iter(row.iter().map(|x| x - mean));
    let squares = dot(&centred, &centred);
    let divisor = match kind {
        Norm::Rms | Norm::Layer => (squares / length + epsilon).sqrt(),
        Norm::L2 => squares.sqrt().max(epsilon),
    };
    centred.iter().map(|x| x / divisor).collect()
}

pub fn add_id(x: &Array, table: &Array, ids: &Array) -> Result<Array, String> {
    Array::from_rows(x.sizes, |[used, token, _]| {
        let mut row = x.row([used, token, 0]).to_vec();
        if let Some(id) = optional_index(ids.at([used, token, 0, 0]), table.sizes[1])? {
            row.iter_mut().zip(table.row([id, 0, 0])).for_each(|(x, b)| *x += b);
        }
        Ok(row)
    })
}

/// The row at `[token, head, stream]`. `rest` holds any mask and sinks.
pub fn softmax(
    softmax: Softmax,
    rest: &[Array],
    [token, head, stream]: [usize; 3],
    heads: usize,
    row: &[f64],
) -> Vec<f64> {
    let (mask, sinks) = softmax.mask_and_sinks(rest);
    let slope = slope(softmax.alibi.into(), head, heads);
    let bias = |cell| mask.map_or(0.0, |mask| slope * mask.tiled([cell, token, head, stream]));
    let scaled = row.iter().map(|x| f64::from(softmax.scale) * x);
    let mut logits = Vec::from_iter(scaled.enumerate().map(|(cell, x)| x + bias(cell)));
    logits.extend(sinks.map(|sinks| sinks.elements[head]));
    if logits.iter().all(|&logit| logit == f64::NEG_INFINITY) {
        return vec![0.0; row.len()];
    }
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    logits[..row.len()].iter().map(|logit| (logit - largest).exp() / total).collect()
}

/// ALiBi's slopes for a power of two of heads, and then every other one for twice as many.
fn slope(alibi: f64, head: usize, heads: usize) -> f64 {
    let whole = 1 << heads.ilog2();
    let (rank, of) =
        if head < whole { (head + 1, whole) } else { (2 * (head - whole) + 1, 2 * whole) };
    (-alibi * rank as f64 / of as f64).exp2()
}

/// Sylvester's matrix of twice the size is `[[H, H], [H, -H]] / sqrt(2)`.
pub fn hadamard(row: &[f64]) -> Vec<f64> {
    if row.len() == 1 {
        return row.to_vec();
    }
    let (low, high) = row.split_at(row.len() / 2);
    let (low, high) = (hadamard(low), hadamard(high));
    let half = |sign: f64| low.iter().zip(&high).map(move |(a, b)| (a + sign * b) / 2f64.sqrt());
    half(1.0).chain(half(-1.0)).collect()
}

pub fn argsort(row: &[f64], descending: bool) -> Vec<f64> {
    // Adding 0 makes the two zeros equal.
    let key = |index: usize| if descending { -row[index] + 0.0 } else { row[index] + 0.0 };
    let mut indices = Vec::from_iter(0..row.len());
    indices.sort_by(|&a, &b| key(a).total_cmp(&key(b)));
    indices.into_iter().map(|index| index as f64).collect()
}

pub fn pad(x: &Array, before: [usize; 4], sizes: [usize; 4]) -> Array {
    Array::from_fn(sizes, |at| {
        let inner: [usize; 4] = std::array::from_fn(|axis| at[axis].wrapping_sub(before[axis]));
        if (0..4).all(|axis| inner[axis] < x.sizes[axis]) { x.at(inner) } else { 0.0 }
    })
}

pub fn windows(x: &Array, windows: Windows, y_sizes: [usize; 4]) -> Array {
    let Windows { sizes: [a, b, c], strides, dilations, before, counts: [p, q, r] } = windows;
    let element = |position: [usize; 4], tap: [usize; 4]| {
        let mut at = position;
        for axis in 0..3 {
            let padded = position[axis] * strides[axis] + tap[axis] * dilations[axis];
            at[axis] = padded.wrapping_sub(before[axis]);
        }
        if (0..3).all(|axis| at[axis] < x.sizes[axis]) { x.at(at) } else { 0.0 }
    };
    let window = |position| positions([a, b, c, 1]).map(move |tap| element(position, tap));
    Array::new(y_sizes, positions([p, q, r, x.sizes[3]]).flat_map(window).collect())
}
