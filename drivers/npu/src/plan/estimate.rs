//! What a shape would cost, found by planning it as it would run.

use std::collections::BTreeSet;
use std::ops::Range;

use ork_driver_api::{Facts, Residency, Shape};

use super::{
    Arithmetic, Depth, Job, Limits, Model, Modes, PER_CALL_PANEL_BYTES, Panel, Product, Recipe,
    Work,
};

/// Planning more experts than this would take long and tell nothing new.
const SAMPLED_EXPERTS: usize = 32;

/// A sample of a shape's jobs.
pub struct Estimate {
    pub recipe: Recipe,
    pub depth: Depth,
    /// The size of the weight's resident copy, with its scales and check sums.
    pub copy_bytes: usize,
    pub seconds: f64,
    jobs: Vec<Job>,
    /// How many times the sample goes into the whole.
    repeats: usize,
    /// Bytes of the weight that the host converts on each call.
    converted_bytes: usize,
}

impl Estimate {
    pub fn new(
        shape: &Shape,
        residency: Residency,
        modes: &Modes,
        model: &Model,
        limits: Limits,
    ) -> Self {
        let (weight, recipe) = (shape.weight, Recipe::new(Arithmetic::of(shape), modes));
        let depth = recipe.depth(weight.k);
        let resident = recipe.panels(&depth, weight.n, recipe.panel_bytes());
        let panel_bytes =
            |panel: &Range<usize>| panel.len() * (depth.row_bytes() + 4) + 4 * depth.padded();
        let matrix_bytes: usize = resident.iter().map(panel_bytes).sum();

        // Tokens are taken to spread evenly over the experts.
        let passes = shape.m.div_ceil(depth.rows_per_pass());
        let experts = weight.experts.min(shape.m.div_ceil(passes));
        let rows = shape.m.div_ceil(passes * experts);
        let (panels, sampled, waves) = match residency {
            Residency::Resident => (resident, experts.min(SAMPLED_EXPERTS), 1),
            Residency::PerCall => {
                let mut panels = recipe.panels(&depth, weight.n, PER_CALL_PANEL_BYTES);
                let waves = panels.len().div_ceil(recipe.windows);
                panels.truncate(recipe.windows);
                (panels, 1, waves)
            }
        };
        let product = |expert: usize| {
            let panel = |(index, columns): (usize, &Range<usize>)| Panel {
                columns: columns.len(),
                window: (expert + index) % recipe.windows,
                buffer: 0,
            };
            Product { rows, input: expert, panels: panels.iter().enumerate().map(panel).collect() }
        };
        let products: Vec<Product> = (0..sampled).map(product).collect();
        let modes = modes.of(depth.format());
        let work = Work { depth: &depth, modes, model, products: &products, whole_rows: false };
        let mut jobs = work.jobs(limits);

        let repeats = passes * experts.div_ceil(sampled) * waves;
        let mut converted_bytes = 0;
        if residency == Residency::PerCall {
            let weights = panels.iter().map(Range::len).sum::<usize>() * depth.padded();
            jobs[0].stage_time += weights as f64 * model.conversion;
            converted_bytes = repeats * weights * depth.format().bytes();
        }
        let seconds = repeats as f64 * Job::overlapped_time(&jobs);
        let copy_bytes = weight.experts * matrix_bytes;
        Self { recipe, depth, copy_bytes, seconds, jobs, repeats, converted_bytes }
    }

    pub fn tactic(&self) -> &'static str {
        if self.depth.refusal.is_none() { "full-k" } else { "k-split" }
    }

    /// Modelled seconds in which the NPU is busy.
    pub fn device_seconds(&self) -> f64 {
        self.repeats as f64 * self.jobs.iter().map(|job| job.device_time).sum::<f64>()
    }

    pub fn facts(&self) -> Facts {
        let total =
            |of: &dyn Fn(&Job) -> usize| self.repeats * self.jobs.iter().map(of).sum::<usize>();
        let largest = |of: &dyn Fn(&Job) -> usize| self.jobs.iter().map(of).max().unwrap_or(0);
        let streamed = total(&|job| {
            job.tasks().map(|task| task.matmul.k * task.matmul.n * task.matmul.format.bytes()).sum()
        });
        let inputs = total(&|job| job.input_bytes.iter().sum());
        let outputs = total(&|job| job.output_bytes.iter().sum());
        let counts = [
            ("submits", total(&|job| job.submits)),
            ("tasks", total(&|job| job.tasks().count())),
            ("cores", largest(&|job| job.chains.len())),
            ("rows_per_task", largest(&|job| job.tasks().fold(0, |m, task| m.max(task.matmul.m)))),
            ("k_slices", self.depth.slices.len()),
            ("weight_bytes_streamed", streamed),
            ("host_bytes", inputs + outputs + self.converted_bytes),
            ("host_accumulation_bytes", if self.depth.slices.len() > 1 { outputs } else { 0 }),
        ];
        let widths: BTreeSet<usize> = self.depth.slices.iter().map(Range::len).collect();
        let widths: Vec<String> = widths.iter().rev().map(usize::to_string).collect();
        let arithmetic = match self.depth.arithmetic {
            Arithmetic::Exact => "int8, exact",
            Arithmetic::Rotated => "int8, rotated",
            Arithmetic::Half => "fp16",
        };
        let words = [
            ("arithmetic", arithmetic.into()),
            ("k_slice_widths", widths.join(", ")),
            ("modelled_device_seconds", format!("{:.6}", self.device_seconds())),
        ];
        let counts = counts.into_iter().map(|(name, count)| (name, count.to_string()));
        counts.chain(words).map(|(name, value)| (name.into(), value)).collect()
    }
}
