//! Measuring the errors that add up.
//!
//! A forecast takes rounding errors to be independent, so that K of them grow as the root of K. They
//! are not always. Small positive readings beside a large one all round down to zero, and against
//! positive weights those errors grow as K itself. But then they do so in every output alike, so a
//! few outputs show it. A probe is the sum of a few rows of the weight. Its product with a row of X,
//! taken in f32, is what the same outputs should add up to.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use ork_cpu::{Column, Cpu, PANEL, PackedWeight, SPAN};
use ork_driver_api::{Cancelled, Pacer, SharedSlice, WeightSource};
use ork_simd::vectorised;

use crate::squares::WEIGHT_TIME;

/// The elements that the dot product takes at once: enough for several sums to be under way.
const RUN: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Run([f32; RUN]);

pub struct Probe {
    /// The rows of the weight, and so the outputs, that it adds up.
    pub outputs: Range<usize>,
    /// Rows that point against the strongest are subtracted, so that shared errors do not cancel.
    signs: [f32; PANEL],
    /// The sum, padded with zeros.
    pub sum: Vec<Run>,
    /// From an error in the outputs' sum to that of the whole row, if all outputs share it.
    gain: f64,
}

impl Probe {
    /// The memory that its sum takes.
    pub fn bytes(k: usize) -> usize {
        k.div_ceil(RUN) * size_of::<Run>()
    }

    /// A probe of one panel, of a matrix with this energy.
    pub fn new(
        cpu: &Cpu,
        weight: &PackedWeight,
        [expert, panel]: [usize; 2],
        energy: f64,
        pacer: &mut Pacer,
    ) -> Result<Self, Cancelled> {
        let (spec, mut widened) = (weight.spec(), Zeroable::zeroed());
        let mut each_column = |visit: &mut dyn FnMut(&Column)| {
            (0..spec.k.div_ceil(SPAN)).try_for_each(|slice| {
                let columns = cpu.widen(weight, [expert, panel, slice], &mut widened);
                columns.iter().for_each(&mut *visit);
                pacer.spend((PANEL * columns.len()) as f32 * WEIGHT_TIME)
            })
        };
        let add_products = |sums: &mut [f32; PANEL], a: [f32; PANEL], b: [f32; PANEL]| {
            *sums = std::array::from_fn(|row| sums[row] + a[row] * b[row]);
        };

        let (mut energies, mut alignments) = ([0.0; PANEL], [0.0; PANEL]);
        each_column(&mut |&Column(column)| add_products(&mut energies, column, column))?;
        let strongest = (0..PANEL).max_by(|&a, &b| energies[a].total_cmp(&energies[b]));
        let strongest = strongest.expect("a panel has rows");
        each_column(&mut |&Column(column)| {
            add_products(&mut alignments, column, [column[strongest]; PANEL]);
        })?;
        let signs = alignments.map(f32::signum);

        let mut sum = vec![Run::zeroed(); spec.k.div_ceil(RUN)];
        let mut places = cast_slice_mut::<_, f32>(&mut sum).iter_mut();
        each_column(&mut |Column(column)| {
            let signed = column.iter().zip(signs).map(|(weight, sign)| weight * sign);
            *places.next().expect("the sum has a place for each column") = signed.sum();
        })?;
        let norms: f64 = energies.iter().map(|&energy| f64::from(energy).sqrt()).sum();
        let outputs = panel * PANEL..spec.n.min((panel + 1) * PANEL);
        Ok(Self { outputs, signs, sum, gain: energy.sqrt() / norms })
    }

    /// What the outputs of this row of X should add up to.
    #[inline]
    pub fn expected(&self, x: SharedSlice<f32>) -> f32 {
        dot(x, &self.sum)
    }

    /// The size of the error that all the outputs in a row of Y share.
    #[inline]
    pub fn shared_error(&self, y: SharedSlice<f32>, expected: f32) -> f64 {
        let mut outputs = [0.0; PANEL];
        match y.part(self.outputs.clone()) {
            whole if whole.len() == PANEL => whole.copy_to(&mut outputs),
            few => few.copy_to(&mut outputs[..few.len()]),
        }
        // Four sums at once, which the compiler does in one vector.
        let quarter = |lane: usize| (lane..PANEL).step_by(4).map(|i| outputs[i] * self.signs[i]);
        let found: f32 = [0, 1, 2, 3].map(|lane| quarter(lane).sum::<f32>()).iter().sum();
        f64::from(found - expected) * self.gain
    }
}

vectorised! {
    fn dot<S>(s, x: SharedSlice<f32>, runs: &[Run]) -> f32 {
        let mut sums = [s.splat(0); RUN];
        for (x, Run(weights)) in x.runs::<RUN>().zip(runs) {
            for ((sum, x), weights) in sums.iter_mut().zip(cast_slice(&x)).zip(cast_slice(weights)) {
                *sum = s.fma(*sum, s.load_floats(x), s.load_floats(weights));
            }
        }
        let mut total = sums[0];
        for &sum in &sums[1..RUN / S::LANES] {
            total = s.fadd(total, sum);
        }
        let rest = x.remainder(RUN).values().zip(&runs[runs.len() - 1].0);
        s.sum_of_floats(total) + rest.map(|(x, weight)| x * weight).sum::<f32>()
    }
}
