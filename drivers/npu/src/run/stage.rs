//! Before a job: its rows of X and its programs go into NPU memory.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::Fault;

use super::pass::{Pass, Product};
use super::submitter::{Submission, Ticket};
use super::{Stop, in_parallel};
use crate::KernelDriver;
use crate::kernel::{Buffer, Chain};
use crate::memory::Role;
use crate::plan::{CORES, InputBlock, Job, PROGRAM_BYTES, Task};
use crate::program::{ATOM, Addresses, Iova};

/// No result can be this: as fp32 it is a NaN, and as int32 it is beyond any slice's sum.
pub const MARKER: u32 = 0x7FC0_5A5A;
/// The vendor kernel reports a timeout up to half a second late, after its timer's slack and a
/// reset. Giving up before that would take a recovered NPU for a stuck one.
const LATE_REPORT: Duration = Duration::from_millis(1500);

/// A job that has been handed to the submitting thread.
pub struct Flight<'a> {
    pub ticket: Ticket,
    pub job: Job,
    pub products: Rc<[Product<'a>]>,
    pub outputs: Buffers,
}

/// A job's buffer in each window that needs one.
#[derive(Default)]
pub struct Buffers([Option<Arc<Buffer>>; CORES]);

impl Buffers {
    #[inline]
    pub fn of(&self, window: usize) -> &Arc<Buffer> {
        self.0[window].as_ref().expect("every window with a task has buffers")
    }
}

impl<'a> Pass<'a> {
    pub(super) fn launch(
        &mut self,
        products: Rc<[Product<'a>]>,
        job: Job,
    ) -> Result<Flight<'a>, Stop> {
        let start = Instant::now();
        // Each input buffer has its rows of X first, and then its programs.
        let mut input_ends = if self.in_place.x.is_some() { [0; CORES] } else { job.input_bytes };
        let (mut inputs, mut outputs) = (Buffers::default(), Buffers::default());
        for window in (0..CORES).filter(|&window| job.output_bytes[window] > 0) {
            let take = |role, bytes| self.engine.scratch.take(window, role, bytes);
            let programs = job.tasks().filter(|task| task.window == window).count();
            inputs.0[window] =
                Some(take(Role::Input, input_ends[window] + programs * PROGRAM_BYTES)?);
            outputs.0[window] = Some(match &self.in_place.y {
                Some(y) => y.buffer.clone(),
                None => take(Role::Output, job.output_bytes[window])?,
            });
        }

        if self.in_place.x.is_none() {
            let rows = job.inputs.iter().flat_map(|block| {
                block.rows.clone().map(|row| products[block.product].input_row(row))
            });
            self.x.convert(rows, self.host.workers);
            self.copy_inputs(&job, &products, &inputs);
        }
        let mut chains = Vec::new();
        for tasks in &job.chains {
            let window = tasks[0].window;
            let buffers = (inputs.of(window), outputs.of(window));
            chains.push(self.write_chain(tasks, &products, buffers, &mut input_ends[window])?);
        }
        for (buffer, end) in inputs.0.iter().zip(input_ends) {
            buffer.iter().try_for_each(|buffer| buffer.flush(0..end))?;
        }
        if self.is_marking() {
            self.mark(&job, &outputs)?;
        }

        let panels =
            job.tiles.iter().flat_map(|tile| &products[tile.product].panels[tile.panels.clone()]);
        let slack = 4.0 * self.engine.kernel.slowdown();
        let submission = Submission {
            submits: if job.submits == 1 {
                vec![chains]
            } else {
                one_task_at_a_time(&chains, job.submits)
            },
            start: self.settings.modes.start,
            patience: self.settings.modes.start.timeout()
                + LATE_REPORT
                + Duration::from_secs_f64(slack * job.device_time),
            writes_in_place: self.in_place.y.is_some(),
            _weights: Box::new(panels.cloned().collect::<Vec<_>>()),
        };
        // SAFETY: `Program` has checked each task, and `write_chain` has checked its bounds and
        // listed its buffers. They were flushed above.
        let ticket = unsafe { self.engine.submitter.start(submission) };
        self.timing.host += start.elapsed().as_secs_f64();
        Ok(Flight { ticket, job, products, outputs })
    }

    fn copy_inputs(&self, job: &Job, products: &[Product], buffers: &Buffers) {
        let (x, depth) = (&self.x, self.depth);
        let rows = job
            .inputs
            .iter()
            .flat_map(|block| (0..block.strips[0].rows).map(move |row| (block, row)));
        let mut rows: Vec<(&InputBlock, usize)> = rows.collect();
        let padding = vec![0; if depth.is_cube { depth.row_bytes() } else { 0 }];
        in_parallel(self.host.workers, &mut rows, job.input_bytes.iter().sum(), |share| {
            for &mut (block, row) in share {
                let memory = buffers.of(block.window).memory();
                let mut rest = match block.rows.clone().nth(row) {
                    Some(row) => x.row(products[block.product].input_row(row)),
                    None => &padding,
                };
                for strip in &block.strips {
                    let values =
                        rest.split_off(..strip.row_bytes).expect("the strips make up a row");
                    // SAFETY: the buffer is this job's, and each row's bytes are its own.
                    let bytes = |at, len| unsafe { memory.bytes_mut(at..at + len) };
                    match strip.locate(row) {
                        (start, ATOM) => bytes(start, values.len()).copy_from_slice(values),
                        (start, step) => {
                            for (index, atom) in values.as_chunks::<ATOM>().0.iter().enumerate() {
                                bytes(start + index * step, ATOM).copy_from_slice(atom);
                            }
                        }
                    }
                }
            }
        });
    }

    /// Writes one core's programs from `end` on, checking every access against its buffer.
    fn write_chain(
        &self,
        tasks: &[Task],
        products: &[Product],
        (input, output): (&Arc<Buffer>, &Arc<Buffer>),
        end: &mut usize,
    ) -> Result<Chain, Stop> {
        // The mainline kernel starts each program itself.
        let is_linked = self.depth.driver == KernelDriver::Rknpu
            && self.settings.modes.of(self.depth.format()).chains;
        let mut chain = Chain {
            programs: Vec::new(),
            words: 0,
            reads: vec![input.clone()],
            writes: output.clone(),
        };
        for (index, task) in tasks.iter().enumerate() {
            let (product, program) = (&products[task.product], self.engine.program(&task.matmul)?);
            let (weights, extent) = (&product.panels[task.panel].memory, program.footprint());
            let first_row = product.rows[task.rows.start];
            let (source, a) = self
                .in_place
                .x
                .as_ref()
                .map_or((input, task.a), |x| (&x.buffer, x.offset(first_row)));
            let c = self.in_place.y.as_ref().map_or(task.c, |y| y.offset(first_row));
            let next = (is_linked && index + 1 < tasks.len()).then_some(*end + PROGRAM_BYTES);
            let at = Addresses {
                a: inside(source.iova(a, extent.a_bytes))?,
                b: inside(weights.iova(task.b, extent.b_bytes))?,
                c: inside(output.iova(c, extent.c_bytes))?,
                next: next.map(|next| inside(input.iova(next, PROGRAM_BYTES))).transpose()?,
            };
            chain.words = program.word_count();
            chain.programs.push(inside(input.iova(*end, PROGRAM_BYTES))?);
            // SAFETY: the buffer is this job's, which has not started.
            let words = unsafe { input.memory().bytes_mut(*end..*end + 8 * chain.words) };
            program.write(at, bytemuck::cast_slice_mut(words));
            *end += PROGRAM_BYTES;
            for read in [source, weights.buffer()] {
                if !chain.reads.iter().any(|listed| Arc::ptr_eq(listed, read)) {
                    chain.reads.push(read.clone());
                }
            }
        }
        Ok(chain)
    }

    /// The mainline kernel reports success for jobs that failed, so there every job is marked.
    pub(super) fn is_marking(&self) -> bool {
        self.in_place.y.is_none()
            && (self.settings.is_probe || self.depth.driver == KernelDriver::Rocket)
    }

    /// Puts the marker in the last word that each task writes, or in every word.
    fn mark(&self, job: &Job, outputs: &Buffers) -> Result<(), Stop> {
        for task in job.tasks() {
            let end = task.c + 4 * task.matmul.m * task.matmul.n;
            let start = if self.settings.is_probe { task.c } else { end - 4 };
            // SAFETY: the buffer is this job's, which has not started.
            let words = unsafe { outputs.of(task.window).memory().bytes_mut(start..end) };
            bytemuck::cast_slice_mut(words).fill(MARKER);
        }
        for (buffer, bytes) in outputs.0.iter().zip(job.output_bytes) {
            buffer.iter().try_for_each(|buffer| buffer.flush(0..bytes))?;
        }
        Ok(())
    }
}

fn inside(address: Option<Iova>) -> Result<Iova, Fault> {
    address
        .ok_or_else(|| Fault::Device("Ork planned a task that reaches outside its buffer".into()))
}

/// The chains as `submits` submits, each with at most one task for a core.
fn one_task_at_a_time(chains: &[Chain], submits: usize) -> Vec<Vec<Chain>> {
    let submit = |index: usize| {
        let link = |chain: &Chain| {
            Some(Chain { programs: vec![*chain.programs.get(index)?], ..chain.clone() })
        };
        chains.iter().filter_map(link).collect()
    };
    (0..submits).map(submit).collect()
}
