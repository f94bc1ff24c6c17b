//! All that is checked of a case on the CPU.

use std::ops::{Deref, Range};

use fastrand::Rng;
use ork_conformance::rows::{Case, Runner};
use ork_cpu_operators::{Operators, row_time};
use ork_driver_api::{BadIndex, Host, Inline, Pacer, Workers};
use ork_graph::{Layout, Operator, View};

use crate::allocations;
use crate::guarded::Guarded;

/// Some instruction sets.
pub struct Sets(pub Vec<Operators>);

impl Sets {
    pub fn all() -> Self {
        Self(Operators::all())
    }
}

impl Runner for Sets {
    /// Checks that on every set:
    ///
    /// - the result matches the reference, and bytes outside the output's elements stay;
    /// - it has the same bits however the work is cut, and in place;
    /// - nothing is read past an operand's end, or past the rows that a call was promised;
    /// - a row operator allocates nothing once it has run.
    fn check(&self, case: &Case, expected: &[u8]) {
        let (case, mut rng) = (OnCpu(case), Rng::with_seed(expected.len() as u64));
        for &operators in &self.0 {
            let context = format!("on {operators:?}: {:?}", *case);
            let found = case.run(operators).unwrap();
            case.compare(&found, expected, &context);
            assert!(case.run_in_pieces(operators, &mut rng) == found, "cut {context}");
            for input in (0..case.inputs.len()).filter(|&input| case.can_overwrite(input)) {
                let (found, in_place) = (case.values(&found), case.run_in_place(operators, input));
                let bits = |values: Vec<f64>| values.into_iter().map(f64::to_bits);
                assert!(bits(found).eq(bits(in_place)), "in place of input {input} {context}");
            }
        }
    }

    fn check_refused(&self, case: &Case, bad: &BadIndex) {
        for &operators in &self.0 {
            assert_eq!(OnCpu(case).run(operators), Err(bad.clone()), "on {operators:?}: {case:?}");
        }
    }
}

/// The ways to run a case. Each returns the output's region.
#[derive(Debug)]
pub struct OnCpu<'a>(pub &'a Case);

impl Deref for OnCpu<'_> {
    type Target = Case;

    fn deref(&self) -> &Case {
        self.0
    }
}

impl OnCpu<'_> {
    fn run(&self, operators: Operators) -> Result<Vec<u8>, BadIndex> {
        if self.is_recurrence() {
            return self.run_recurrence(operators, &Host::uninterrupted(&Inline)).unwrap();
        }
        let layouts = Vec::from_iter(self.inputs.iter().map(|(view, _)| view.layout));
        assert!(row_time(&self.operator, &layouts, &self.output.0.layout).is_normal());
        let output = whole(&self.output);
        self.run_rows(operators, 0..self.rows(), &output, None)?;
        Ok(output.bytes().to_vec())
    }

    fn run_in_pieces(&self, operators: Operators, rng: &mut Rng) -> Vec<u8> {
        if self.is_recurrence() {
            let host = Host::uninterrupted(&Backwards);
            return self.run_recurrence(operators, &host).unwrap().unwrap();
        }
        let mut cuts = [0, self.rows(), rng.usize(..self.rows()), rng.usize(..self.rows())];
        cuts.sort_unstable();
        let output = whole(&self.output);
        for rows in cuts.windows(2).map(|pair| pair[0]..pair[1]) {
            assert_eq!(self.run_rows(operators, rows.clone(), &output, None), Ok(0), "{self:?}");
            if self.operator != Operator::Scatter {
                self.assert_later_rows_stay(output.bytes(), rows.end);
            }
        }
        output.bytes().to_vec()
    }

    fn assert_later_rows_stay(&self, found: &[u8], first: usize) {
        let (view, before) = &self.output;
        for row in first..self.rows() {
            let start = bytes_of_rows(view, row..row + 1).start;
            let element = start..start + view.layout.ty.block_bytes();
            assert_eq!(found[element.clone()], before[element], "row {row} of {self:?}");
        }
    }

    fn can_overwrite(&self, input: usize) -> bool {
        self.operator.reads_by_row(input) && self.inputs[input].0.layout == self.output.0.layout
    }

    fn run_in_place(&self, operators: Operators, input: usize) -> Vec<f64> {
        let output = whole(&self.inputs[input]);
        self.run_rows(operators, 0..self.rows(), &output, Some(input)).unwrap();
        self.values(output.bytes())
    }

    /// `shared` is an input that is the output. Others get only the memory that they are promised.
    /// Returns the number of allocations.
    fn run_rows(
        &self,
        operators: Operators,
        rows: Range<usize>,
        output: &Guarded,
        shared: Option<usize>,
    ) -> Result<usize, BadIndex> {
        let memories = Vec::from_iter(self.inputs.iter().enumerate().map(|(index, input)| {
            let has_only_rows = match self.operator {
                Operator::Scatter | Operator::SumRows | Operator::Argsort { .. } => index == 0,
                operator => {
                    operator.reads_by_row(index)
                        && input.0.layout.sizes == self.output.0.layout.sizes
                }
            };
            if has_only_rows {
                Guarded::new(&input.1, bytes_of_rows(&input.0, rows.clone()))
            } else {
                whole(input)
            }
        }));
        let output = output.tensor(&self.output.0);
        let mut inputs =
            Vec::from_iter(memories.iter().zip(&self.inputs).map(|(m, x)| m.tensor(&x.0)));
        if let Some(index) = shared {
            inputs[index] = output;
        }
        let before = allocations::so_far();
        // SAFETY: the reference has checked the node, and the memory is as promised.
        unsafe { operators.run_rows(&self.operator, &inputs, &output, rows) }?;
        Ok(allocations::so_far() - before)
    }

    /// `None` if it is cancelled.
    pub fn run_recurrence(
        &self,
        operators: Operators,
        host: &Host,
    ) -> Option<Result<Vec<u8>, BadIndex>> {
        let (memories, output) =
            (Vec::from_iter(self.inputs.iter().map(whole)), whole(&self.output));
        let inputs = Vec::from_iter(memories.iter().zip(&self.inputs).map(|(m, x)| m.tensor(&x.0)));
        let (y, pacer) = (output.tensor(&self.output.0), &mut Pacer::new(host));
        // SAFETY: the node is well formed, and all of its memory is there.
        let outcome = unsafe { operators.run_recurrence(&self.operator, &inputs, &y, pacer) };
        Some(outcome.ok()?.map(|()| output.bytes().to_vec()))
    }

    fn rows(&self) -> usize {
        if self.operator == Operator::Scatter { &self.inputs[0] } else { &self.output }
            .0
            .layout
            .rows()
    }

    fn is_recurrence(&self) -> bool {
        matches!(self.operator, Operator::SsmScan | Operator::GatedDelta)
    }
}

fn whole((_, region): &(View, Vec<u8>)) -> Guarded {
    Guarded::new(region, 0..region.len())
}

/// From the first byte that any of these rows has to the last.
fn bytes_of_rows(View { offset, layout, .. }: &View, rows: Range<usize>) -> Range<usize> {
    let starts = rows.map(|row| offset + layout.row_offset(layout.row_position(row)));
    let row = Layout { sizes: [layout.sizes[0], 1, 1, 1], ..*layout };
    starts.clone().min().unwrap_or(0)..starts.max().map_or(0, |start| start + row.span())
}

/// Claims to be many threads, and takes jobs in reverse.
struct Backwards;

impl Workers for Backwards {
    fn threads(&self) -> usize {
        7
    }

    fn run(&self, jobs: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..jobs).rev().for_each(job);
    }
}
