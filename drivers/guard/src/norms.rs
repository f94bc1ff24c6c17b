//! The sizes of a weight's columns, which say how much of an error in X reaches the result.
//!
//! An *energy* is a sum of squares. They are taken in f32, where they overflow or underflow for
//! weights beyond about 1e18 or 1e-18. An infinite one makes every row miss, and each has a floor
//! that is more than underflow can have taken from it. So such weights end up multiplied in f64.

use std::sync::OnceLock;

use bytemuck::{Zeroable, cast_slice};
use ork_cpu::{Column, Cpu, PANEL, PackedWeight, WIDENED_DEPTH};
use ork_driver_api::{Cancelled, Pacer, WeightSource};
use ork_simd::vectorised;
use ork_tensor::WeightSpec;
use parking_lot::Mutex;

use crate::GROUP;
use crate::probe::Probe;

/// The panels that one job goes through.
const JOB_PANELS: usize = 128;
/// The nanoseconds that measuring one weight takes, roughly.
pub const WEIGHT_TIME: f32 = 0.4;

/// The norms of each expert of a weight, which are measured when a product first needs them.
pub struct WeightNorms(Box<[OnceLock<Box<Norms>>]>);

/// One matrix's.
pub struct Norms {
    pub groups: Vec<GroupNorms>,
    /// The whole matrix's. It is zero only if every weight is.
    pub energy: f64,
    /// How many equal rows would share the energy as evenly as the matrix's do, at least.
    pub effective_rows: f64,
    pub probe: Probe,
}

/// Those of one group of columns.
#[derive(Clone, Copy)]
pub struct GroupNorms {
    pub energy: f32,
    /// The energy of its strongest column.
    pub strongest: f32,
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
        let group = size_of::<GroupNorms>() + size_of::<[f32; GROUP]>();
        let fixed = size_of::<OnceLock<Box<Norms>>>() + size_of::<Norms>();
        spec.experts * (fixed + spec.k.div_ceil(GROUP) * group)
    }

    pub(crate) fn measure(
        &self,
        cpu: &Cpu,
        weight: &PackedWeight,
        expert: usize,
        pacer: &mut Pacer,
    ) -> Result<(), Cancelled> {
        // Not `get_or_init`: another session may come here during a checkpoint, and must not block.
        if self.0[expert].get().is_none() {
            let _ = self.0[expert].set(Box::new(Norms::new(cpu, weight, expert, pacer)?));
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
            let column_energies = vec![0.0; WIDENED_DEPTH.min(k - first)];
            Mutex::new(Slice { column_energies, strongest_row: (0.0, 0), is_zero: true })
        };
        let slices = Vec::from_iter((0..k).step_by(WIDENED_DEPTH).map(empty));
        for first in (0..n.div_ceil(PANEL)).step_by(JOB_PANELS) {
            let panels = first..n.div_ceil(PANEL).min(first + JOB_PANELS);
            let job_time = (panels.len() * PANEL * WIDENED_DEPTH.min(k)) as f32 * WEIGHT_TIME;
            pacer.run(slices.len(), job_time, &|index| {
                let (mut slice, mut widened) = (slices[index].lock(), Zeroable::zeroed());
                let mut squares = [Column::zeroed(); WIDENED_DEPTH];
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
        let mut groups = Vec::with_capacity(k.div_ceil(GROUP));
        for columns in slices.iter().flat_map(|slice| slice.column_energies.chunks(GROUP)) {
            let energy = columns.iter().map(|energy| energy + floor).sum();
            let strongest = columns.iter().copied().fold(0.0, f32::max) + floor;
            groups.push(GroupNorms { energy, strongest });
        }
        let energy: f64 = groups.iter().map(|group| f64::from(group.energy)).sum();
        let strongest_rows = slices.iter().map(|slice| slice.strongest_row);
        let strongest: f64 = strongest_rows.clone().map(|(energy, _)| f64::from(energy)).sum();
        let (_, panel) = strongest_rows.max_by(|a, b| a.0.total_cmp(&b.0)).expect("K is not 0");
        let probe = Probe::new(cpu, weight, [expert, panel], energy, pacer)?;
        Ok(Self { groups, energy, effective_rows: (energy / strongest).min(n as f64), probe })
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
        let mut rows = [s.splat(0); PANEL];
        for (column, squares) in columns.iter().zip(squares) {
            let squares: &mut [S::Floats] = bytemuck::cast_slice_mut(&mut squares.0);
            for ((weights, squares), row) in cast_slice(&column.0).iter().zip(squares).zip(&mut rows) {
                let weights = s.load_floats(weights);
                *squares = s.to_floats(s.fma(s.load_floats(squares), weights, weights));
                *row = s.fma(*row, weights, weights);
            }
        }
        let mut strongest = rows[0];
        for &row in &rows[..PANEL / S::LANES] {
            strongest = s.fmax(strongest, row);
        }
        s.largest_float(strongest)
    }
}
