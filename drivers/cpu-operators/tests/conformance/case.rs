//! One node with its operands, and all that is checked of it.

use std::collections::HashMap;
use std::ops::Range;

use fastrand::Rng;
use ork_cpu_operators::{Operators, row_time};
use ork_driver_api::{BadIndex, Host, Inline, Pacer, Workers};
use ork_graph::{DataType, Graph, Layout, Memory, Operator, RegionId, View};

use crate::allocations;
use crate::guarded::Guarded;

/// How an operand's elements are placed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spacing {
    Dense,
    /// Dense rows, with gaps between them.
    Apart,
    /// Dense rows, with axes 1 and 2 exchanged in memory.
    Permuted,
    /// Axes 0 and 1 exchanged in memory.
    Transposed,
    /// Gaps between all elements.
    Sparse,
}

impl Spacing {
    pub const ALL: [Self; 5] =
        [Self::Dense, Self::Apart, Self::Permuted, Self::Transposed, Self::Sparse];
    pub const DENSE_ROWS: [Self; 3] = [Self::Dense, Self::Apart, Self::Permuted];

    fn layout(self, ty: DataType, sizes: &[usize]) -> Layout {
        let mut layout = Layout::dense(ty, sizes);
        let (order, gap) = match self {
            Self::Dense => ([0, 1, 2, 3], 0),
            Self::Apart | Self::Sparse => ([0, 1, 2, 3], 3 * ty.alignment()),
            Self::Permuted => ([0, 2, 1, 3], 0),
            Self::Transposed => ([1, 0, 2, 3], 0),
        };
        let mut stride = ty.block_bytes() * if self == Self::Sparse { 2 } else { 1 };
        for axis in order {
            layout.strides[axis] = stride;
            let count = layout.sizes[axis] / if axis == 0 { ty.block_elements() } else { 1 };
            stride = stride * count + gap;
        }
        layout
    }
}

/// An operand's type and spacing.
pub type Form = (DataType, Spacing);
pub const PLAIN: Form = (DataType::F32, Spacing::Dense);

/// Builds cases from one seeded stream, checks them, and counts them.
pub struct Suite {
    pub sets: Vec<Operators>,
    rng: Rng,
    inputs: Vec<(View, Vec<u8>)>,
    pub count: usize,
}

impl Suite {
    pub fn new() -> Self {
        Self { sets: Operators::all(), rng: Rng::with_seed(1), inputs: Vec::new(), count: 0 }
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// Any type of float, with any spacing.
    pub fn any_form(&mut self) -> Form {
        (self.choose(&[DataType::F32, DataType::F16, DataType::BF16]), self.choose(&Spacing::ALL))
    }

    /// Forms for `N` operands: first all plain, then with one spacing, and then twice at random.
    pub fn forms<const N: usize>(&mut self) -> [[Form; N]; 4] {
        let apart = (DataType::F32, Spacing::Apart);
        let mut random = || std::array::from_fn(|_| self.any_form());
        [[PLAIN; N], [apart; N], random(), random()]
    }

    /// Adds an input to the next case, with values from a function of the element's number.
    pub fn input_with(
        &mut self,
        form: Form,
        sizes: &[usize],
        mut value: impl FnMut(&mut Rng, usize) -> f64,
    ) -> &mut Self {
        let (view, mut bytes) = self.region(form, sizes);
        let values = Vec::from_iter((0..view.layout.elements()).map(|n| value(&mut self.rng, n)));
        ork_reference::write(&view, &mut bytes, &values);
        self.inputs.push((view, bytes));
        self
    }

    pub fn input_in(&mut self, form: Form, sizes: &[usize], range: Range<f64>) -> &mut Self {
        self.input_with(form, sizes, |rng, _| range.start + rng.f64() * (range.end - range.start))
    }

    pub fn input(&mut self, form: Form, sizes: &[usize]) -> &mut Self {
        self.input_in(form, sizes, -4.0..4.0)
    }

    /// Adds indices of either type and any spacing.
    pub fn indices(&mut self, sizes: &[usize], range: Range<i32>) -> &mut Self {
        let form = (self.choose(&[DataType::I32, DataType::I64]), self.choose(&Spacing::ALL));
        self.input_with(form, sizes, |rng, _| rng.i32(range.clone()).into())
    }

    /// Checks that on every set:
    ///
    /// - the result matches the reference, and bytes outside the output's elements stay;
    /// - it has the same bits however the work is cut, and in place;
    /// - nothing is read past an operand's end, or past the rows that a call was promised;
    /// - a row operator allocates nothing once it has run.
    #[track_caller]
    pub fn check(&mut self, operator: Operator, form: Form, sizes: &[usize]) {
        let case = self.finish(operator, form, sizes);
        let expected = case.reference().unwrap();
        for &operators in &self.sets {
            let context = format!("on {operators:?}: {case:?}");
            let found = case.run(operators).unwrap();
            case.compare(&found, &expected, &context);
            assert!(case.run_in_pieces(operators, &mut self.rng.clone()) == found, "cut {context}");
            for input in (0..case.inputs.len()).filter(|&input| case.can_overwrite(input)) {
                let (found, in_place) = (case.values(&found), case.run_in_place(operators, input));
                let bits = |values: Vec<f64>| values.into_iter().map(f64::to_bits);
                assert!(bits(found).eq(bits(in_place)), "in place of input {input} {context}");
            }
        }
    }

    /// Checks that every set, and the reference, refuse an index.
    #[track_caller]
    pub fn check_refused(&mut self, operator: Operator, sizes: &[usize], bad: BadIndex) {
        let case = self.finish(operator, PLAIN, sizes);
        assert!(case.reference().unwrap_err().ends_with("is out of range"));
        for &operators in &self.sets {
            assert_eq!(case.run(operators), Err(bad.clone()), "on {operators:?}: {case:?}");
        }
    }

    pub fn finish(&mut self, operator: Operator, form: Form, sizes: &[usize]) -> Case {
        self.count += 1;
        Case {
            operator,
            output: self.region(form, sizes),
            inputs: std::mem::take(&mut self.inputs),
        }
    }

    /// A view at the end of a region of noise.
    fn region(&mut self, (ty, spacing): Form, sizes: &[usize]) -> (View, Vec<u8>) {
        let memory = Memory::Region(RegionId(self.inputs.len() as u64));
        let view = View { memory, offset: 72, layout: spacing.layout(ty, sizes) };
        let mut bytes = vec![0; view.bytes().end];
        self.rng.fill(&mut bytes);
        (view, bytes)
    }
}

/// A node, and the region of each of its views.
pub struct Case {
    operator: Operator,
    inputs: Vec<(View, Vec<u8>)>,
    output: (View, Vec<u8>),
}

impl Case {
    /// This, like each way to run the case, returns the output's region.
    fn reference(&self) -> Result<Vec<u8>, String> {
        let mut graph = Graph::default();
        graph.add(self.operator, &Vec::from_iter(self.inputs.iter().map(|x| x.0)), self.output.0);
        let all = self.inputs.iter().chain([&self.output]).map(|(_, bytes)| bytes.clone());
        let mut regions = HashMap::from_iter((0..).map(RegionId).zip(all));
        ork_reference::run(&graph, &mut regions, &HashMap::new())?;
        Ok(regions.remove(&RegionId(self.inputs.len() as u64)).unwrap())
    }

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

    /// What only moves or rounds elements must match in every bit. Any other element must be within
    /// one step of its type, and 1e-5 of its own size and the median's. ggml's tests allow an RMS
    /// error of 3e-4.
    #[track_caller]
    fn compare(&self, found: &[u8], expected: &[u8], context: &str) {
        use Operator::{Argsort, Concat, Copy, Gather, Pad, Repeat, Scatter, Windows};
        if matches!(
            self.operator,
            Argsort { .. }
                | Copy
                | Gather
                | Scatter
                | Concat { .. }
                | Repeat
                | Pad { .. }
                | Windows(_)
        ) {
            let difference = found.iter().zip(expected).position(|(a, b)| a != b);
            return assert_eq!(difference, None, "a byte differs {context}");
        }
        let (step, least) = match self.output.0.layout.ty {
            DataType::F16 => (1.0 / 1024.0, 6e-8),
            DataType::BF16 => (1.0 / 128.0, 1e-35),
            _ => (0.0, 1e-35),
        };
        let values = self.values(expected);
        let mut sizes = Vec::from_iter(values.iter().filter(|x| x.is_finite()).map(|x| x.abs()));
        sizes.sort_by(f64::total_cmp);
        let median = sizes.get(sizes.len() / 2).copied().unwrap_or(0.0);
        for (n, (found, expected)) in self.values(found).into_iter().zip(values).enumerate() {
            let allowed = step * expected.abs() + 1e-5 * (expected.abs() + median) + least;
            let is_close = expected.is_finite() && (found - expected).abs() <= allowed;
            let is_same = found == expected || found.is_nan() && expected.is_nan();
            assert!(is_close || is_same, "element {n} is {found:e}, not {expected:e}, {context}");
        }
        assert!(
            self.gaps(found) == self.gaps(expected),
            "a byte outside the output changed {context}"
        );
    }

    fn values(&self, region: &[u8]) -> Vec<f64> {
        ork_reference::read(&self.output.0, region)
    }

    /// The output's region with its elements cleared.
    fn gaps(&self, region: &[u8]) -> Vec<u8> {
        let (view, mut gaps) = (&self.output.0, region.to_vec());
        ork_reference::write(view, &mut gaps, &vec![0.0; view.layout.elements()]);
        gaps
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

impl std::fmt::Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:?}", self.operator)?;
        let mut views = self.inputs.iter().chain([&self.output]);
        views
            .try_for_each(|(view, _)| write!(f, "\n  {} by {:?}", view.layout, view.layout.strides))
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
