//! Plain products in f64, which every driver is judged against. They are exact for i8 operands.

use crate::WeightSpec;

/// `x` times the transpose of a dense weight, whose blocks are `bytes`.
pub fn matmul<X: Copy + Into<f64>>(x: &[X], spec: WeightSpec, bytes: &[u8]) -> Vec<f64> {
    let x: Vec<f64> = x.iter().map(|&value| value.into()).collect();
    product(&x, spec, bytes)
}

/// One row of output for each id: zeros for -1, otherwise a row of `x` times that expert.
///
/// Each token has `experts_used` ids, and either one row of `x` or as many as ids.
pub fn matmul_id<X: Copy + Into<f64>>(
    x: &[X],
    ids: &[i32],
    experts_used: usize,
    spec: WeightSpec,
    bytes: &[u8],
) -> Vec<f64> {
    let experts: Vec<&[u8]> = bytes.chunks_exact(spec.n * spec.row_bytes()).collect();
    let mut y = Vec::with_capacity(ids.len() * spec.n);
    for (slot, &id) in ids.iter().enumerate() {
        let row = if x.len() == ids.len() * spec.k { slot } else { slot / experts_used };
        y.extend(match usize::try_from(id) {
            Ok(expert) => matmul(&x[row * spec.k..][..spec.k], spec, experts[expert]),
            Err(_) => vec![0.0; spec.n],
        });
    }
    y
}

/// The RMS of the difference over the RMS of `expected`. Infinite if any value is not a number,
/// so that no comparison with a tolerance can pass by accident.
pub fn relative_error<Y: Copy + Into<f64>>(actual: &[Y], expected: &[f64]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let difference: f64 = actual.iter().zip(expected).map(|(&a, e)| (a.into() - e).powi(2)).sum();
    match difference {
        0.0 => 0.0,
        _ if difference.is_finite() => (difference / dot(expected, expected)).sqrt(),
        _ => f64::INFINITY,
    }
}

/// Not generic, so that it is optimised with this crate and not with a caller's tests.
fn product(x: &[f64], spec: WeightSpec, bytes: &[u8]) -> Vec<f64> {
    assert!(x.len().is_multiple_of(spec.k) && bytes.len() == spec.n * spec.row_bytes());
    let mut y = vec![0.0; x.len() / spec.k * spec.n];
    let (mut decoded, mut wide) = (vec![0.0; spec.k], vec![0.0; spec.k]);
    for (column, blocks) in bytes.chunks_exact(spec.row_bytes()).enumerate() {
        spec.ty.decode(blocks, &mut decoded);
        wide.iter_mut().zip(&decoded).for_each(|(wide, &weight)| *wide = weight.into());
        for (x, y) in x.chunks_exact(spec.k).zip(y.chunks_exact_mut(spec.n)) {
            y[column] = dot(x, &wide);
        }
    }
    y
}

/// The sum of products. It keeps eight running sums, so that the compiler may use vectors.
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::WeightType;

    #[test]
    fn products_match_ones_worked_by_hand() {
        let dense = WeightSpec::new(WeightType::I8, 2, 2).unwrap();
        assert_eq!(matmul(&[1i8, 2, 3, 4], dense, &[5, 6, 7, 255]), [17.0, 5.0, 39.0, 17.0]);
        let stack = WeightSpec::stacked(WeightType::I8, 2, 1, 2).unwrap();
        let ids = [1, 0, -1, 0];
        assert_eq!(
            matmul_id(&[1i8, 2, 3, 4], &ids, 2, stack, &[5, 6, 7, 255]),
            [5.0, 17.0, 0.0, 39.0]
        );
    }

    #[test]
    fn a_nan_is_an_infinite_error() {
        assert_eq!(relative_error(&[f32::NAN], &[1.0]), f64::INFINITY);
        assert_eq!(relative_error(&[3.0, 5.0], &[3.0, 4.0]), 0.2);
    }
}
