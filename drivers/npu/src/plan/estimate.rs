//! What a shape would cost, found by planning it as it would run.

use std::collections::BTreeSet;
use std::mem;
use std::ops::Range;

use ork_driver_api::{Facts, Residency, Shape};

use super::tasks::Pipeline;
use super::{
    Arithmetic, Depth, Job, Limits, Model, Modes, PER_CALL_PANEL_BYTES, ProductOutline, Recipe,
    Work, heap_bytes,
};
use crate::program::Matmul;

/// Planning more experts or jobs than these would take long and tell nothing new.
const SAMPLED_EXPERTS: usize = 32;
const SAMPLED_JOBS: usize = 64;

/// A shape's cost, from a sample of its jobs.
pub struct Estimate {
    pub recipe: Recipe,
    pub depth: Depth,
    /// The size of the weight's resident copy, with its scales and checksums.
    pub copy_bytes: usize,
    /// The part of that which is on the heap.
    pub heap_bytes: usize,
    pub seconds: f64,
    sample: Sample,
    /// How many times the sample goes into the whole.
    repeats: f64,
}

/// The totals of some jobs.
#[derive(Default)]
struct Sample {
    pipeline: Pipeline,
    device_seconds: f64,
    /// Elements of Y, with padding.
    results: usize,
    submits: usize,
    tasks: usize,
    most_cores: usize,
    most_rows: usize,
    streamed_bytes: usize,
    /// Bytes of X, and of a weight that is converted on each call.
    input_bytes: usize,
    output_bytes: usize,
}

impl Sample {
    fn add(&mut self, job: &Job) {
        self.pipeline.add(job);
        self.device_seconds += job.device_time;
        self.submits += job.submits;
        self.most_cores = self.most_cores.max(job.chains.len());
        self.input_bytes += job.input_bytes.iter().sum::<usize>();
        self.output_bytes += job.output_bytes.iter().sum::<usize>();
        for task in job.tasks() {
            let Matmul { format, m, k, n, .. } = task.matmul;
            self.tasks += 1;
            self.most_rows = self.most_rows.max(m);
            self.streamed_bytes += k * n * format.bytes();
            self.results += if task.slice == 0 { task.rows.len() * n } else { 0 };
        }
    }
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
        let heap_bytes = heap_bytes(weight, &depth, resident.len());
        let matrix_bytes = resident.iter().map(Range::len).sum::<usize>() * depth.row_bytes();
        let copy_bytes = weight.experts * matrix_bytes + heap_bytes;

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
        let product = |expert| ProductOutline {
            rows,
            input: expert,
            panels: recipe.outline(expert, &panels),
        };
        let products: Vec<ProductOutline> = (0..sampled).map(product).collect();
        let modes = modes.of(depth.format());
        let work = Work {
            depth: &depth,
            modes,
            model,
            products: &products,
            whole_rows: false,
            is_probe: false,
        };

        let columns: usize = panels.iter().map(Range::len).sum();
        let mut converted =
            if residency == Residency::PerCall { columns * depth.padded() } else { 0 };
        let mut sample =
            Sample { input_bytes: converted * depth.format().bytes(), ..Sample::default() };
        for mut job in work.jobs(limits).take(SAMPLED_JOBS) {
            job.stage_time += mem::take(&mut converted) as f64 * model.conversion;
            sample.add(&job);
        }
        let share = sample.results as f64 / (sampled * rows * columns) as f64;
        let repeats = (passes * experts.div_ceil(sampled) * waves) as f64 / share;
        let seconds = repeats * sample.pipeline.time();
        Self { recipe, depth, copy_bytes, heap_bytes, seconds, sample, repeats }
    }

    pub fn tactic(&self) -> &'static str {
        if self.depth.refusal.is_none() { "full-k" } else { "k-split" }
    }

    /// Modelled seconds in which the NPU is busy.
    pub fn device_seconds(&self) -> f64 {
        self.repeats * self.sample.device_seconds
    }

    pub fn facts(&self) -> Facts {
        let (sample, slices) = (&self.sample, self.depth.slices.len());
        let total = |count: usize| self.repeats * count as f64;
        let counts = [
            ("submits", total(sample.submits)),
            ("tasks", total(sample.tasks)),
            ("cores", sample.most_cores as f64),
            ("rows_per_task", sample.most_rows as f64),
            ("k_slices", slices as f64),
            ("weight_bytes_streamed", total(sample.streamed_bytes)),
            ("host_bytes", total(sample.input_bytes + sample.output_bytes)),
            ("host_accumulation_bytes", total(if slices > 1 { sample.output_bytes } else { 0 })),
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
        let counts = counts.into_iter().map(|(name, count)| (name, format!("{count:.0}")));
        counts.chain(words).map(|(name, value)| (name.into(), value)).collect()
    }
}
