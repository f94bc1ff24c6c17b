//! Turns a model's constant into a weight of the daemon's: N rows of K elements.

use anyhow::{Result, ensure};
use half::slice::HalfFloatSliceExt;
use ork_client::{Client, Precision, Weight, WeightSpec, WeightType, bf16, f16};

use crate::partition::Run;
use crate::tensor::integer;
use crate::weight_source::{Kind, Order, WeightSource, midpoint};

impl WeightSource {
    pub fn send(&self, client: &Client, run: Run) -> Result<Weight> {
        let constant = run.input(self.value)?;
        let spec = |ty| WeightSpec::new(ty, self.n, self.k);
        let Self { order, n, k, .. } = *self;
        let channels = if order == Order::Filters { constant.shape[1] } else { k };
        Ok(match self.kind {
            Kind::Floats => {
                let rows = to_rows(constant.floats()?, order, n, channels);
                let ty = match run.partition.settings.route.precision {
                    Precision::High => WeightType::F32,
                    _ => narrowest_type(&rows, k),
                };
                match ty {
                    WeightType::F16 => client.load(spec(ty)?, &narrow::<f16>(&rows)),
                    WeightType::BF16 => client.load(spec(ty)?, &narrow::<bf16>(&rows)),
                    _ => client.load(spec(ty)?, &rows),
                }
            }
            Kind::Exact => {
                let mut rows = to_rows(constant.bytes, order, n, channels);
                rows.iter_mut().for_each(|byte| *byte ^= midpoint(constant.ty));
                client.load(spec(WeightType::I8)?, &rows)
            }
            Kind::Quantised { zero_points } => {
                let zeros = zero_points.map_or(Ok(vec![0.0]), |it| run.input(it)?.numbers())?;
                ensure!([1, n].contains(&zeros.len()), "a weight has the wrong zero points");
                let (bytes, middle) =
                    (to_rows(constant.bytes, order, n, channels), midpoint(constant.ty));
                let differences =
                    bytes.chunks(k).zip(zeros.iter().cycle()).flat_map(|(row, &zero)| {
                        let offset = i64::from(middle) - integer(zero);
                        row.iter()
                            .map(move |byte| i64::from((byte ^ middle).cast_signed()) + offset)
                    });
                match Result::<Vec<i8>, _>::from_iter(differences.clone().map(i8::try_from)) {
                    Ok(bytes) => client.load(spec(WeightType::I8)?, &bytes),
                    // They need nine bits, which f16 holds exactly.
                    Err(_) => {
                        let halves = Vec::from_iter(differences.map(|it| f16::from_f32(it as f32)));
                        client.load(spec(WeightType::F16)?, &halves)
                    }
                }
            }
        }?)
    }
}

fn to_rows<T: Copy + Default>(elements: &[T], order: Order, n: usize, channels: usize) -> Vec<T> {
    let (mut rows, k) = (vec![T::default(); elements.len()], elements.len() / n);
    if order == Order::Columns {
        transpose(elements, &mut rows, k);
    } else {
        let pairs = elements.chunks(k).zip(rows.chunks_mut(k));
        pairs.for_each(|(filter, row)| transpose(filter, row, channels));
    }
    rows
}

/// Transposes a matrix of `height` rows, in tiles that stay in the cache.
fn transpose<T: Copy>(from: &[T], to: &mut [T], height: usize) {
    const TILE: usize = 16;
    let width = from.len() / height;
    if width == 1 {
        return to.copy_from_slice(from);
    }
    for (left, band) in (0..).step_by(TILE).zip(to.chunks_mut(TILE * height)) {
        for (top, rows) in (0..).step_by(TILE).zip(from.chunks(TILE * width)) {
            for (column, target) in (left..).zip(band.chunks_mut(height)) {
                let sources = rows[column..].iter().step_by(width);
                target[top..].iter_mut().zip(sources).for_each(|(to, from)| *to = *from);
            }
        }
    }
}

fn narrow<T: Copy + Default>(floats: &[f32]) -> Vec<T>
where
    [T]: HalfFloatSliceExt,
{
    let mut narrowed = vec![T::default(); floats.len()];
    narrowed.convert_from_f32_slice(floats);
    narrowed
}

/// The type in which to send these rows at precision `auto`.
///
/// The daemon keeps its 8-bit kernels for weights that are not f32. It watches what those kernels
/// round, but cannot know what was rounded away here. So that must be far less, even for inputs in
/// mixed units, which need the range of each column, or with an offset that the rows cancel.
fn narrowest_type(rows: &[f32], k: usize) -> WeightType {
    let (mut columns, mut totals) = (vec![0f32; k], Totals::default());
    let mut fits_f16 = true;
    for row in rows.chunks(k) {
        columns.iter_mut().zip(row).for_each(|(peak, it)| *peak = peak.max(it.abs()));
        fits_f16 &= is_in_f16_range(totals.add(row));
    }
    fits_f16 &= columns.into_iter().all(is_in_f16_range);
    // Rounding errs by about 2^-12 of each element in f16, and 2^-9 in bf16. Against a constant
    // input, that must stay within 1% of the results.
    let results = (totals.squared_sums / totals.squares).sqrt();
    match fits_f16 {
        _ if !totals.squares.is_normal() => WeightType::F32,
        true if results >= 100.0 / 4096.0 => WeightType::F16,
        false if results >= 100.0 / 512.0 => WeightType::BF16,
        _ => WeightType::F32,
    }
}

/// Whether f16 has all its precision for the largest element of a row or a column.
fn is_in_f16_range(peak: f32) -> bool {
    peak == 0.0 || (f16::MIN_POSITIVE.to_f32()..=f16::MAX.to_f32()).contains(&peak)
}

#[derive(Default)]
struct Totals {
    /// Of all elements. It is infinite if any is beyond about 1e19, or is no number.
    squares: f32,
    /// Of the rows' sums.
    squared_sums: f32,
}

impl Totals {
    /// Returns the row's largest magnitude.
    fn add(&mut self, row: &[f32]) -> f32 {
        // Separate lanes let the compiler use vectors.
        let [mut sums, mut squares, mut peaks] = [[0f32; 16]; 3];
        for chunk in row.chunks(16) {
            for (lane, &element) in chunk.iter().enumerate() {
                sums[lane] += element;
                squares[lane] += element * element;
                peaks[lane] = peaks[lane].max(element.abs());
            }
        }
        self.squares += squares.iter().sum::<f32>();
        self.squared_sums += sums.iter().sum::<f32>().powi(2);
        peaks.into_iter().fold(0.0, f32::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_order_gives_rows() {
        let numbers = Vec::from_iter(0..37 * 20);
        let rows = to_rows(&numbers, Order::Columns, 20, 37);
        assert!((0..20).all(|n| (0..37).all(|k| rows[n * 37 + k] == numbers[k * 20 + n])));
        assert_eq!(to_rows(&numbers, Order::Rows, 20, 37), numbers);
        assert_eq!(to_rows(&numbers[..12], Order::Filters, 2, 2)[6..], [6, 9, 7, 10, 8, 11]);
    }

    #[test]
    fn a_weight_is_narrowed_only_as_far_as_is_safe() {
        let ty = |rows: [f32; 4]| narrowest_type(&rows, 2);
        assert_eq!(ty([0.5, 0.25, -0.125, 0.0]), WeightType::F16);
        assert_eq!(ty([0.5, 1e-7, -0.125, 3e-7]), WeightType::BF16);
        assert_eq!(ty([1e-7, 2e-7, 0.5, 0.25]), WeightType::BF16);
        assert_eq!(ty([1e6, 0.25, -0.125, 1.0]), WeightType::BF16);
        assert_eq!(ty([0.3, -0.3001, -0.7, 0.7001]), WeightType::F32);
        assert_eq!(ty([f32::NAN, 0.25, -0.125, 1.0]), WeightType::F32);
    }
}
