//! The tasks that one core runs for one job.

use std::sync::Arc;
use std::time::Duration;

use super::multiply::multiply;
use super::program::{Link, Program, fetched_words};
use super::task::Task;
use crate::memory::{Buffer, Span, Window, overlap};
use crate::violation::{Check, Record, Violation, require};

/// What becomes of a chain's output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Right,
    Wrong,
    /// One element is wrong, which this number chooses.
    WrongElement(u64),
    WithoutSubnormals,
    HalfWritten,
    Unwritten,
}

/// The addresses that a task uses in one buffer.
pub(crate) struct Access {
    pub buffer: Arc<Buffer>,
    pub runs: Vec<Span>,
    extent: Span,
}

impl Access {
    fn new(window: &Window, runs: Vec<Span>, what: &str) -> Result<Self, Violation> {
        let extent = runs[0].start..runs.iter().map(|run| run.end).max().unwrap_or(0);
        Ok(Self { buffer: window.resolve(&extent, what)?, runs, extent })
    }

    fn read<T>(&self, record: &Record, read: impl FnOnce(&[u8]) -> T) -> T {
        self.buffer.npu_read(&self.extent, &self.runs, record, read)
    }

    fn shared_with(&self, other: &Self) -> Option<Span> {
        if !Arc::ptr_eq(&self.buffer, &other.buffer) {
            return None;
        }
        let both = overlap(&self.extent, &other.extent)?;
        let mut inside = self.runs.iter().filter_map(|run| overlap(run, &both));
        inside.find_map(|run| other.runs.iter().find_map(|theirs| overlap(&run, theirs)))
    }
}

struct Step {
    task: Task,
    program: Access,
    a: Access,
    b: Access,
    c: Access,
}

impl Step {
    fn run(&self, rows: usize, outcome: Outcome, record: &Record) {
        let task = &self.task;
        let a = self.a.read(record, |memory| task.a.gather(memory));
        let mut c = self.b.read(record, |b| match outcome {
            Outcome::WithoutSubnormals if task.precision.is_float() => {
                let [a, b] = [&a, b].map(without_subnormals);
                multiply(task, bytemuck::cast_slice(&a), bytemuck::cast_slice(&b))
            }
            _ => multiply(task, &a, b),
        });
        let words_per_row = task.c.row_bytes() / 4;
        // Flipping the exponent's top bit makes a float as plainly wrong as an integer.
        let spoil = |word: &mut u32| *word ^= 0x4000_4000;
        c[task.sound_rows() * words_per_row..].iter_mut().for_each(spoil);
        match outcome {
            Outcome::Wrong => spoil(&mut c[0]),
            Outcome::WrongElement(seed) => spoil_one(&mut c, words_per_row, task, seed),
            _ => {}
        }
        self.c.buffer.npu_write(&self.c.extent, &task.c.runs(rows), record, |memory| {
            task.c.scatter(bytemuck::cast_slice(&c), rows, memory);
        });
    }
}

fn without_subnormals(halves: &[u8]) -> Vec<u16> {
    const EXPONENT: u16 = 0x7c00;
    let values = halves.as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes));
    values.map(|bits| if bits & EXPONENT == 0 { 0 } else { bits }).collect()
}

/// One of `count` things. Neighbouring seeds choose far apart.
fn choose(seed: u64, count: usize) -> usize {
    let mixed = seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    usize::try_from(mixed).unwrap_or(0) % count
}

fn spoil_one(c: &mut [u32], words_per_row: usize, task: &Task, seed: u64) {
    let start = choose(seed, c.len());
    let at = (start..c.len()).chain(0..start).find(|&at| c[at] << 1 != 0).unwrap_or(start);
    c[at] = if task.precision.is_float() {
        let row = &c[at - at % words_per_row..][..words_per_row];
        let largest = row.iter().map(|&word| f32::from_bits(word).abs()).fold(0.0, f32::max);
        (f32::from_bits(c[at]) + if largest > 0.0 { largest / 2.0 } else { 1.0 }).to_bits()
    } else {
        c[at].wrapping_add(1)
    };
}

/// One core's tasks, fetched, decoded and checked against the address window.
pub(crate) struct Chain {
    pub core: usize,
    steps: Vec<Step>,
}

impl Chain {
    pub fn new(core: usize) -> Self {
        Self { core, steps: Vec::new() }
    }

    /// Appends `count` tasks, starting with the program of `words` words at `address` and following
    /// the links. An error is one that hangs the core.
    pub fn fetch(
        &mut self,
        window: &Window,
        address: usize,
        words: usize,
        count: usize,
        record: &Record,
    ) -> Result<(), Violation> {
        let mut next = Some(Link { address, amount: words.div_ceil(2).wrapping_sub(1) });
        for done in 0..count {
            let Link { address, amount } = next.ok_or_else(|| {
                Check::Program.broken(format!("the links end after {done} of {count} tasks"))
            })?;
            require!(address % 16 == 0, Program, "a program at {address:#x} is misaligned");
            let span = address..address + 8 * fetched_words(amount);
            let program = Access::new(window, vec![span], "a program")?;
            let registers = program.read(record, Program::parse)?;
            let task = Task::decode(&registers)?;
            record.note(task.check_banks());
            let a = Access::new(window, task.a.runs(task.a.rows()), "A")?;
            let b = Access::new(window, vec![task.b.clone()], "B")?;
            let c = Access::new(window, task.c.runs(task.c.rows()), "C")?;
            self.steps.push(Step { task, program, a, b, c });
            next = registers.link;
        }
        Ok(())
    }

    pub fn run(&self, outcome: Outcome, record: &Record) {
        let rows: usize = self.steps.iter().map(|step| step.task.c.rows()).sum();
        let mut rows_left = match outcome {
            Outcome::HalfWritten => rows / 2,
            Outcome::Unwritten => 0,
            _ => rows,
        };
        for (index, step) in self.steps.iter().enumerate() {
            let outcome = match outcome {
                Outcome::WrongElement(seed) if choose(!seed, self.tasks()) != index => {
                    Outcome::Right
                }
                outcome => outcome,
            };
            let rows = step.task.c.rows().min(rows_left);
            if rows > 0 {
                step.run(rows, outcome, record);
            }
            rows_left -= rows;
        }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Task> {
        self.steps.iter().map(|step| &step.task)
    }

    pub fn tasks(&self) -> usize {
        self.steps.len()
    }

    pub fn weight_bytes(&self) -> usize {
        self.steps.iter().map(|step| step.task.b.len()).sum()
    }

    pub fn bank_splits(&self) -> impl Iterator<Item = (usize, usize)> {
        self.steps.iter().map(|step| (step.task.data_banks, step.task.weight_banks))
    }

    pub fn modelled_time(&self, clock_hz: usize) -> Duration {
        self.steps.iter().map(|step| step.task.modelled_time(clock_hz)).sum()
    }

    pub fn reads(&self) -> impl Iterator<Item = &Access> {
        self.steps.iter().flat_map(|step| [&step.program, &step.a, &step.b])
    }

    pub fn writes(&self) -> impl Iterator<Item = &Access> {
        self.steps.iter().map(|step| &step.c)
    }

    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.reads().chain(self.writes())
    }

    pub fn fp16_weights(&self) -> impl Iterator<Item = &Arc<Buffer>> {
        self.steps.iter().filter(|step| step.task.precision.is_float()).map(|step| &step.b.buffer)
    }

    /// Checks that this chain can run at the same time as `other`.
    pub fn check_independent(&self, other: &Self) -> Result<(), Violation> {
        for (writer, user) in [(self, other), (other, self)] {
            for written in writer.writes() {
                if let Some(span) = user.accesses().find_map(|used| written.shared_with(used)) {
                    let (writer, user) = (writer.core, user.core);
                    let detail =
                        format!("core {writer} writes {span:#x?} while core {user} uses it");
                    return Err(Check::Race.broken(detail));
                }
            }
        }
        Ok(())
    }
}
