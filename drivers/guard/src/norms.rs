//! The sizes of a weight's columns, which say how much of an error in X reaches the result.
//!
//! An *energy* is a sum of squares. They are taken in f32, where they overflow or underflow for
//! weights beyond about 1e18 or 1e-18. An infinite one makes every row miss, and each has a floor
//! that is more than underflow can have taken from it. So such weights end up multiplied in f64.

use std::sync::OnceLock;

use bytemuck::{Zeroable, cast_slice};
use ork_cpu::{Column, Cpu, PANEL, PackedWeight, SPAN};
use ork_driver_api::{Cancelled, Pacer, Rounding, WeightSource};
use ork_simd::{Simd, prefetch, vectorised};
use ork_tensor::WeightSpec;
use parking_lot::Mutex;

use crate::probe::Probe;
use crate::rotated::RotationErrors;
use crate::squares::{self, GROUP, GroupLine, LINE, WEIGHT_TIME};

/// How far a row's error may be over its limit, by bad luck that has about one chance in 10,000.
pub const BAD_LUCK: f64 = 1.4;
/// The panels that one job goes through.
const JOB_PANELS: usize = 128;

/// The norms of each expert of a weight, which are measured when a product first needs them.
pub struct WeightNorms(Box<[OnceLock<Norms>]>);

/// One matrix's.
pub struct Norms {
    pub groups: Vec<GroupLine>,
    /// The whole matrix's. It is zero only if every weight is.
    pub energy: f64,
    /// The energy of the strongest column, times the number of columns.
    pub peak_energy: f64,
    /// What a predicted error is multiplied by. Over many outputs the error comes close to its
    /// prediction. Where a few outweigh the others, it may be several times that.
    pub margin: f64,
    pub probe: Probe,
    /// These are measured when the matrix is first rotated.
    pub rotated: OnceLock<RotationErrors>,
}

/// What has been found so far in the columns that are decoded together.
struct Slice {
    column_energies: Vec<f32>,
    /// The energy of the strongest row, and that row's panel.
    strongest_row: (f32, usize),
    is_zero: bool,
}

impl WeightNorms {
    /// None has been measured yet.
    pub fn new(spec: WeightSpec) -> Self {
        Self((0..spec.experts).map(|_| OnceLock::new()).collect())
    }

    /// The memory that they take once all have been measured.
    pub fn bytes(spec: WeightSpec) -> usize {
        let groups = squares::lines(spec.k) * size_of::<GroupLine>();
        let others = Probe::bytes(spec.k) + RotationErrors::bytes(spec.k);
        spec.experts * (size_of::<OnceLock<Norms>>() + groups + others)
    }

    pub(crate) fn measure(
        &self,
        cpu: &Cpu,
        (weight, expert): (&PackedWeight, usize),
        rounding: Rounding,
        pacer: &mut Pacer,
    ) -> Result<(), Cancelled> {
        // Not `get_or_init`: another session may come here during a checkpoint, and must not block.
        if self.0[expert].get().is_none() {
            let _ = self.0[expert].set(Norms::new(cpu, weight, expert, pacer)?);
        }
        let Norms { rotated, probe, energy, .. } = self.of(expert);
        if rounding.of_rotated_spans != 0.0 && rotated.get().is_none() {
            let _ =
                rotated.set(RotationErrors::new(cpu, (weight, expert), (probe, *energy), pacer)?);
        }
        Ok(())
    }

    pub(crate) fn of(&self, expert: usize) -> &Norms {
        self.0[expert].get().expect("a guard measures the experts that it uses")
    }
}

impl Norms {
    /// A job has whole columns to itself, so no sum depends on the number of threads.
    fn new(
        cpu: &Cpu,
        weight: &PackedWeight,
        expert: usize,
        pacer: &mut Pacer,
    ) -> Result<Self, Cancelled> {
        let WeightSpec { n, k, .. } = weight.spec();
        let empty = |first: usize| {
            let column_energies = vec![0.0; SPAN.min(k - first)];
            Mutex::new(Slice { column_energies, strongest_row: (0.0, 0), is_zero: true })
        };
        let slices = Vec::from_iter((0..k).step_by(SPAN).map(empty));
        for first in (0..n.div_ceil(PANEL)).step_by(JOB_PANELS) {
            let panels = first..n.div_ceil(PANEL).min(first + JOB_PANELS);
            let job_time = (panels.len() * PANEL * SPAN.min(k)) as f32 * WEIGHT_TIME;
            pacer.run(slices.len(), job_time, &|index| {
                let (mut slice, mut widened) = (slices[index].lock(), Zeroable::zeroed());
                let mut squares = [Column::zeroed(); SPAN];
                for panel in panels.clone() {
                    let columns = cpu.widen(weight, [expert, panel, index], &mut widened);
                    slice.add_panel(panel, columns, &mut squares);
                }
                for (energy, squares) in slice.column_energies.iter_mut().zip(squares) {
                    *energy += squares.0.iter().sum::<f32>();
                }
            })?;
        }
        let slices = Vec::from_iter(slices.into_iter().map(Mutex::into_inner));
        let floor = match slices.iter().all(|slice| slice.is_zero) {
            true => 0.0,
            false => n as f32 * f32::MIN_POSITIVE,
        };
        let (mut groups, mut energy) = (vec![GroupLine::default(); squares::lines(k)], 0.0);
        let columns = slices.iter().flat_map(|slice| slice.column_energies.chunks(GROUP));
        for (group, columns) in columns.enumerate() {
            let (line, lane) = (&mut groups[group / LINE], group % LINE);
            line.energy[lane] = columns.iter().map(|energy| energy + floor).sum();
            line.strongest[lane] = columns.iter().copied().fold(0.0, f32::max) + floor;
            energy += f64::from(line.energy[lane]);
        }
        let strongest_rows = slices.iter().map(|slice| slice.strongest_row);
        let strongest: f64 = strongest_rows.clone().map(|(energy, _)| f64::from(energy)).sum();
        let (_, panel) = strongest_rows.max_by(|a, b| a.0.total_cmp(&b.0)).expect("K is not 0");
        let probe = Probe::new(cpu, weight, [expert, panel], energy, pacer)?;
        // At least this many equal rows would share the energy as evenly as the matrix's do.
        let effective_rows = (energy / strongest).min(n as f64);
        let margin = ((1.0 + 3.5 / effective_rows.sqrt()) / BAD_LUCK).max(1.0);
        let peak_energy = k as f64 * f64::from(squares::strongest(&groups));
        Ok(Self { groups, energy, peak_energy, margin, probe, rotated: OnceLock::new() })
    }

    /// Starts to fetch what a forecast reads, or the start of that.
    pub fn prefetch(&self) {
        const MOST_LINES: usize = 24;
        for bytes in [cast_slice::<_, u8>(&self.groups), cast_slice(&self.probe.sum)] {
            bytes.chunks(64).take(MOST_LINES).for_each(|line| prefetch::<0>(line.as_ptr()));
        }
    }
}

impl Slice {
    fn add_panel(&mut self, panel: usize, columns: &[Column], squares: &mut [Column]) {
        let strongest = add_squares(columns, squares);
        if strongest > self.strongest_row.0 {
            self.strongest_row = (strongest, panel);
        }
        self.is_zero = self.is_zero && cast_slice::<_, f32>(columns).iter().all(|&it| it == 0.0);
    }
}

vectorised! {
    /// Adds the square of each weight to its place in `squares`. Returns the strongest row's energy.
    fn add_squares<S>(s, columns: &[Column], squares: &mut [Column]) -> f32 {
        // Even and odd columns have sums of their own, which do not wait for each other.
        let mut rows = [[s.splat(0); PANEL]; 2];
        let (pairs, rest) = columns.as_chunks::<2>();
        let (places, last) = squares.as_chunks_mut::<2>().0.split_at_mut(pairs.len());
        for ([even, odd], [even_place, odd_place]) in pairs.iter().zip(places) {
            add_column(s, even, even_place, &mut rows[0]);
            add_column(s, odd, odd_place, &mut rows[1]);
        }
        if let [column] = rest {
            add_column(s, column, &mut last[0][0], &mut rows[0]);
        }
        let mut strongest = s.splat(0);
        for (&even, &odd) in rows[0][..PANEL / S::LANES].iter().zip(&rows[1]) {
            strongest = s.fmax(strongest, s.fadd(even, odd));
        }
        s.largest_float(strongest)
    }
}

#[inline(always)]
fn add_column<S: Simd>(s: S, column: &Column, squares: &mut Column, rows: &mut [S::Vector; PANEL]) {
    let squares: &mut [S::Floats] = bytemuck::cast_slice_mut(&mut squares.0);
    for ((weights, squares), row) in cast_slice(&column.0).iter().zip(squares).zip(rows) {
        let weights = s.load_floats(weights);
        *squares = s.to_floats(s.fma(s.load_floats(squares), weights, weights));
        *row = s.fma(*row, weights, weights);
    }
}
