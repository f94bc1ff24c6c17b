//! Sums of squares along a row, a vector at a time.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use ork_driver_api::SharedSlice;
use ork_simd::{Simd, vectorised};

/// The elements of a row that share a scale, as in [`ork_driver_api::Rounding`].
pub const GROUP: usize = 32;
/// The floats in a cache line, which fill whole vectors of any width.
pub const LINE: usize = 16;
/// The nanoseconds that measuring one weight takes, roughly.
pub const WEIGHT_TIME: f32 = 0.4;

/// Two figures for each of some groups. Groups past the end of a row have zeros.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct GroupLine {
    /// The sum of the squares.
    pub energy: [f32; LINE],
    /// The largest square or, in a matrix, the energy of the strongest column.
    pub strongest: [f32; LINE],
}

/// The lines for a row of this length.
pub fn lines(len: usize) -> usize {
    len.div_ceil(GROUP * LINE)
}

vectorised! {
    /// Fills `lines`, which start as zeros or as another row's, and returns the row's energy.
    pub fn measure_groups<S>(s, row: SharedSlice<f32>, lines: &mut [GroupLine]) -> f32 {
        let (mut total, mut rest) = (s.splat(0), 0.0);
        let together = row.len() / (GROUP * S::LANES) * S::LANES;
        for first in (0..together).step_by(S::LANES) {
            let part = row.part(first * GROUP..(first + S::LANES) * GROUP);
            let [energy, strongest] = measure_a_vector_of_groups(s, part);
            let (line, vector) = (&mut lines[first / LINE], first % LINE / S::LANES);
            cast_slice_mut(&mut line.energy)[vector] = s.to_floats(energy);
            cast_slice_mut(&mut line.strongest)[vector] = s.to_floats(strongest);
            total = s.fadd(total, energy);
        }
        for index in together..row.len().div_ceil(GROUP) {
            let part = row.part(index * GROUP..row.len().min((index + 1) * GROUP));
            let [energy, strongest] = match part.runs().next() {
                Some(group) => by_lane(s, &group),
                None => {
                    let mut padded = [0.0; GROUP];
                    part.copy_to(&mut padded[..part.len()]);
                    by_lane(s, &padded)
                }
            };
            let (line, lane) = (&mut lines[index / LINE], index % LINE);
            line.energy[lane] = s.sum_of_floats(energy);
            line.strongest[lane] = s.largest_float(strongest);
            rest += line.energy[lane];
        }
        s.sum_of_floats(total) + rest
    }

    /// The largest of the groups' [`GroupLine::strongest`].
    pub fn strongest<S>(s, lines: &[GroupLine]) -> f32 {
        let mut largest = s.splat(0);
        for line in lines {
            for vector in cast_slice(&line.strongest) {
                largest = s.fmax(largest, s.load_floats(vector));
            }
        }
        s.largest_float(largest)
    }

    /// Adds up each group's products of the figures of X and of a matrix, with a factor for each
    /// kind: X's energy by the strongest column's, X's largest square by the matrix's energy, and
    /// both energies.
    pub fn weigh_groups<S>(s, x: &[GroupLine], matrix: &[GroupLine], factors: [f32; 3]) -> f32 {
        let mut sums = [s.splat(0); 3];
        for (x, matrix) in x.iter().zip(matrix) {
            for vector in 0..LINE / S::LANES {
                let energy = s.load_floats(&cast_slice(&x.energy)[vector]);
                let largest = s.load_floats(&cast_slice(&x.strongest)[vector]);
                let columns = s.load_floats(&cast_slice(&matrix.energy)[vector]);
                let strongest = s.load_floats(&cast_slice(&matrix.strongest)[vector]);
                sums[0] = s.fma(sums[0], energy, strongest);
                sums[1] = s.fma(sums[1], largest, columns);
                sums[2] = s.fma(sums[2], energy, columns);
            }
        }
        let mut total = s.splat(0);
        for (sum, factor) in sums.into_iter().zip(factors) {
            total = s.fma(total, sum, s.splat_float(factor));
        }
        s.sum_of_floats(total)
    }

    /// Whether a row's squares add up to `needed`, which is false if either is not a number. It reads
    /// from element `start` on, and then from the beginning, and stops as soon as they do.
    pub fn has_energy<S>(s, row: SharedSlice<f32>, start: usize, needed: f64) -> bool {
        let mut energy = 0.0;
        for part in [row.part(start..row.len()), row.part(0..start)] {
            for line in part.runs::<LINE>() {
                let mut squares = s.splat(0);
                for values in cast_slice(&line) {
                    let values = s.load_floats(values);
                    squares = s.fma(squares, values, values);
                }
                energy += f64::from(s.sum_of_floats(squares));
                if energy > needed {
                    return true;
                }
            }
            energy += part.remainder(LINE).values().map(|it| f64::from(it * it)).sum::<f64>();
        }
        energy > needed
    }
}

/// Reducing each group's lanes alone would take several times as long as reading it. So as many
/// groups as there are lanes are reduced together, and each ends up in a lane of its own.
#[inline(always)]
fn measure_a_vector_of_groups<S: Simd>(s: S, part: SharedSlice<f32>) -> [S::Vector; 2] {
    let mut groups = [[s.splat(0); 2]; LINE];
    for (squares, group) in groups[..S::LANES].iter_mut().zip(part.runs()) {
        *squares = by_lane(s, &group);
    }
    for level in (0..S::LANES.ilog2()).rev() {
        for pair in 0..1 << level {
            let (first, second) = (groups[2 * pair], groups[2 * pair + 1]);
            let [energies, largest] =
                [s.deinterleave(first[0], second[0]), s.deinterleave(first[1], second[1])];
            groups[pair] = [s.fadd(energies[0], energies[1]), s.fmax(largest[0], largest[1])];
        }
    }
    groups[0]
}

/// The sum and the largest of the squares that fall in each lane.
#[inline(always)]
fn by_lane<S: Simd>(s: S, group: &[f32; GROUP]) -> [S::Vector; 2] {
    let vectors: &[S::Floats] = cast_slice(group);
    let first = s.load_floats(&vectors[0]);
    let [mut sum, mut largest] = [s.fmul(first, first); 2];
    for values in &vectors[1..] {
        let values = s.load_floats(values);
        let squares = s.fmul(values, values);
        (sum, largest) = (s.fadd(sum, squares), s.fmax(largest, squares));
    }
    [sum, largest]
}
