//! Cases for the row operators: one node each, with operands of every type and spacing.
//!
//! [`arithmetic`] and [`movement`] list the cases, and a [`Runner`] checks them on one device.

pub mod arithmetic;
mod case;
pub mod movement;

use std::ops::Range;

pub use case::Case;
use fastrand::Rng;
use ork_driver_api::BadIndex;
use ork_graph::{DataType, Layout, Memory, Operator, RegionId, View};

/// Something that runs row operators. It panics if a result is wrong.
pub trait Runner {
    /// `expected` is the output's region as the reference leaves it.
    fn check(&self, case: &Case, expected: &[u8]);

    /// The case must not be run, because of this index.
    fn check_refused(&self, case: &Case, bad: &BadIndex);
}

/// How an operand's elements are placed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spacing {
    /// End to end.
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
    /// Every spacing.
    pub const ALL: [Self; 5] =
        [Self::Dense, Self::Apart, Self::Permuted, Self::Transposed, Self::Sparse];
    /// Those whose rows are dense.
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
/// Dense f32.
pub const PLAIN: Form = (DataType::F32, Spacing::Dense);

/// Builds cases from one seeded stream, checks them, and counts them.
pub struct Suite<'a> {
    runner: &'a dyn Runner,
    rng: Rng,
    inputs: Vec<(View, Vec<u8>)>,
    /// The cases so far.
    pub count: usize,
}

impl<'a> Suite<'a> {
    /// No case has been built yet.
    pub fn new(runner: &'a dyn Runner) -> Self {
        Self { runner, rng: Rng::with_seed(1), inputs: Vec::new(), count: 0 }
    }

    /// One at random.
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

    /// Adds an input with values in a range.
    pub fn input_in(&mut self, form: Form, sizes: &[usize], range: Range<f64>) -> &mut Self {
        self.input_with(form, sizes, |rng, _| range.start + rng.f64() * (range.end - range.start))
    }

    /// Adds an input with values of a usual size.
    pub fn input(&mut self, form: Form, sizes: &[usize]) -> &mut Self {
        self.input_in(form, sizes, -4.0..4.0)
    }

    /// Adds indices of either type and any spacing.
    pub fn indices(&mut self, sizes: &[usize], range: Range<i32>) -> &mut Self {
        let form = (self.choose(&[DataType::I32, DataType::I64]), self.choose(&Spacing::ALL));
        self.input_with(form, sizes, |rng, _| rng.i32(range.clone()).into())
    }

    /// Has the runner check a node with the inputs so far, and an output of this form.
    pub fn check(&mut self, operator: Operator, form: Form, sizes: &[usize]) {
        let case = self.finish(operator, form, sizes);
        self.runner.check(&case, &case.reference().unwrap());
    }

    /// The same for a node that has an index out of range.
    pub fn check_refused(&mut self, operator: Operator, sizes: &[usize], bad: BadIndex) {
        let case = self.finish(operator, PLAIN, sizes);
        assert!(case.reference().unwrap_err().ends_with("is out of range"));
        self.runner.check_refused(&case, &bad);
    }

    /// The case, without checking it.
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

/// Makes a test of each list of cases. `$check` gets the list's name and its function.
#[macro_export]
macro_rules! row_tests {
    ($check:path) => {
        $crate::row_tests!($check, arithmetic: functions_of_one_element functions_over_their_whole_range gates arithmetic_with_tiling added_rows_of_a_table norms_and_sums softmax rope hadamard sorts);
        $crate::row_tests!($check, movement: copies_between_types copies_between_shapes_and_spacings rounding_of_special_values gathers_and_scatters indices_out_of_range_are_refused concatenations repeats_and_padding windows);
    };
    ($check:path, $module:ident: $($list:ident)*) => {$(
        #[test]
        fn $list() {
            $check(stringify!($list), $crate::rows::$module::$list);
        }
    )*};
}
