//! The Walsh-Hadamard transform, which spreads an outlier over a whole block.

/// Multiplies each run of `block` values by the normalised Sylvester matrix, its own inverse.
///
/// # Panics
/// Unless `block` is a power of two that divides the number of values.
pub fn transform(values: &mut [f32], block: usize) {
    assert!(block.is_power_of_two() && values.len().is_multiple_of(block));
    for span in (0..block.ilog2()).map(|level| 1 << level) {
        for pair in values.chunks_exact_mut(2 * span) {
            let (low, high) = pair.split_at_mut(span);
            for (a, b) in low.iter_mut().zip(high) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
    }
    let scale = (block as f32).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= scale);
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_unit_vector_becomes_its_row_of_the_sylvester_matrix() {
        for row in 0..16usize {
            let mut values = [0.0; 16];
            values[row] = 4.0;
            super::transform(&mut values, 16);
            let signs =
                std::array::from_fn(|column| [1.0, -1.0][(row & column).count_ones() as usize % 2]);
            assert_eq!(values, signs);
        }
    }
}
