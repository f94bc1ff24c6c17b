//! One dispatch of a graph, before its operands have places on the device.

use std::ops::Range;

use ork_driver_api::Decline;
use ork_graph::{DataType, Layout, Memory, View};

use crate::gpu::{PRODUCT_BINDINGS, Program, word};

/// The bindings of a product's X and Y.
pub const X_BINDING: usize = 1;
pub const Y_BINDING: usize = 2;
/// Every device allows this many workgroups along each axis.
pub const MOST_WORKGROUPS: usize = 65_535;

pub struct Launch {
    pub program: Program,
    /// Each with the number of its binding.
    pub operands: Vec<(usize, Operand)>,
    /// The panels of its node's weight that it reads.
    pub panels: Option<Range<usize>>,
    /// Not yet narrowed to 32 bits, since a launch that is too large is declined.
    pub push: Vec<usize>,
    pub workgroups: [usize; 3],
    /// The estimated device time.
    pub seconds: f64,
}

/// Memory that a launch touches.
#[derive(Clone, Copy)]
pub struct Operand {
    pub view: View,
    pub writes: bool,
}

impl Launch {
    /// A launch without a weight. `operands` are those of `shaders/glsl/operands.glsl`, in order.
    pub fn new(
        spirv: &'static [u8],
        constants: &[usize],
        operands: impl IntoIterator<Item = Option<Operand>>,
    ) -> Self {
        let constants = constants.iter().copied().map(word).collect();
        let program = Program { spirv, constants, fixed_subgroups: false };
        let (operands, workgroups) = (in_array(operands), [1; 3]);
        Self { program, operands, panels: None, push: Vec::new(), workgroups, seconds: 0.0 }
    }
}

impl Operand {
    pub fn read(view: View) -> Self {
        Self { view, writes: false }
    }

    pub fn write(view: View) -> Self {
        Self { view, writes: true }
    }

    /// Whether it matters which of the two comes first.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes) && self.view.overlaps(&other.view)
    }

    /// The bytes that are bound: whole words, from where the device can start a binding.
    pub fn bound(&self, alignment: usize) -> Range<usize> {
        let Range { start, end } = self.view.bytes();
        start - start % alignment..end.next_multiple_of(4)
    }
}

/// Gives operands their bindings in the shaders' array.
pub fn in_array(operands: impl IntoIterator<Item = Option<Operand>>) -> Vec<(usize, Operand)> {
    (PRODUCT_BINDINGS..).zip(operands).filter_map(|(binding, it)| Some((binding, it?))).collect()
}

/// Folds a long list of workgroups into two axes. See `workgroup_number` in the shaders.
pub fn folded(workgroups: usize) -> [usize; 3] {
    let down = workgroups.div_ceil(MOST_WORKGROUPS);
    [workgroups.div_ceil(down), down, 1]
}

/// A float as a push constant.
pub fn bits(value: f32) -> usize {
    value.to_bits() as usize
}

/// The shaders' number for a type.
pub fn type_code(view: &View) -> Result<usize, Decline> {
    let known = [DataType::F32, DataType::F16, DataType::BF16, DataType::I32];
    let unknown = || Decline::new("operand-type", format!("no shader reads {}", view.layout.ty));
    known.iter().position(|&ty| ty == view.layout.ty).ok_or_else(unknown)
}

/// A view's strides in elements. That of an axis of size 1 may be anything, and becomes 0.
pub fn strides(view: &View) -> [usize; 4] {
    let Layout { ty, sizes, strides } = view.layout;
    [0, 1, 2, 3].map(|axis| if sizes[axis] == 1 { 0 } else { strides[axis] / ty.block_bytes() })
}

/// Some plain bytes of a memory.
pub fn bytes_view(memory: Memory, bytes: Range<usize>) -> View {
    View { memory, offset: bytes.start, layout: Layout::dense(DataType::I8, &[bytes.len()]) }
}
