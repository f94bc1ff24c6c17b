//! Whether a graph is well formed.
//!
//! A graph is untrusted input. What passes here cannot make an operator leave its views, whatever
//! they hold, provided that indices are checked as they are read.

/// Returns a cause unless a condition holds.
macro_rules! require {
    ($condition:expr, $($cause:tt)*) => {
        if !$condition {
            return Err(format!($($cause)*));
        }
    };
}

mod parameters;
mod shapes;

use ork_tensor::{MAX_ROWS, WeightSpec};

use crate::{
    Graph, Layout, MAX_INPUTS, MAX_NODES, Memory, Node, Operator, RegionId, View, WeightId,
};

/// The most elements along one axis.
pub const MAX_SIZE: usize = MAX_ROWS;
/// The most elements in one view, and the most bytes in one temporary.
pub const MAX_ELEMENTS: usize = 1 << 40;
/// The longest row of a head of attention, or of a recurrent state.
pub const MAX_HEAD_SIZE: usize = 1024;
/// The longest row that is sorted, rotated or transformed, for which a worker needs a copy.
pub const MAX_WHOLE_ROW: usize = 1 << 18;

/// Why a graph is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("the graph has more than {MAX_NODES} nodes or temporaries")]
    TooLarge,
    #[error("temporary {index} has {bytes} bytes, over the limit of {MAX_ELEMENTS}")]
    HugeTemporary { index: usize, bytes: usize },
    #[error("node {index} ({operator}): {cause}")]
    Node { index: usize, operator: &'static str, cause: String },
}

impl Error {
    /// An error in one node of a graph.
    pub fn in_node(graph: &Graph, index: usize, cause: impl ToString) -> Self {
        Self::Node { index, operator: graph.nodes[index].operator.name(), cause: cause.to_string() }
    }
}

/// What the handles in a graph stand for. An error says why one is not valid.
pub trait Handles {
    /// A region's size in bytes.
    fn region_bytes(&self, region: RegionId) -> Result<usize, String>;
    /// A weight's type and shape.
    fn weight_spec(&self, weight: WeightId) -> Result<WeightSpec, String>;
}

/// Checks a whole graph. Distinct regions are taken to be distinct memory.
pub fn graph(graph: &Graph, handles: &impl Handles) -> Result<(), Error> {
    let Graph { temporaries, nodes } = graph;
    if nodes.len().max(temporaries.len()) > MAX_NODES {
        return Err(Error::TooLarge);
    }
    if let Some(index) = temporaries.iter().position(|&bytes| bytes > MAX_ELEMENTS) {
        return Err(Error::HugeTemporary { index, bytes: temporaries[index] });
    }
    let mut is_written = vec![false; temporaries.len()];
    for (index, one) in nodes.iter().enumerate() {
        let mut check = || {
            let weight = one.operator.product().map(|product| handles.weight_spec(product.weight));
            node(one, weight.transpose()?)?;
            for (operand, view) in one.views().enumerate() {
                let name = OperandName(operand, one.inputs.len());
                fits(view, temporaries, handles).map_err(|cause| format!("{name}: {cause}"))?;
                if let Memory::Temporary(temporary) = view.memory {
                    is_written[temporary] |= operand == one.inputs.len();
                    require!(
                        is_written[temporary],
                        "{name} is a temporary that nothing has written"
                    );
                }
            }
            Ok(())
        };
        check().map_err(|cause: String| Error::in_node(graph, index, cause))?;
    }
    Ok(())
}

/// Checks all that concerns a node alone: its [`layouts`], its alignment and its overlaps.
/// `weight` is that of a product.
pub fn node(node: &Node, weight: Option<WeightSpec>) -> Result<(), String> {
    let Node { operator, inputs, output } = node;
    require!(inputs.len() <= MAX_INPUTS, "it has more than {MAX_INPUTS} inputs");
    let mut all = [output.layout; MAX_INPUTS];
    all.iter_mut().zip(inputs).for_each(|(layout, input)| *layout = input.layout);
    layouts(operator, &all[..inputs.len()], &output.layout, weight)?;
    for (operand, View { offset, layout, .. }) in node.views().enumerate() {
        let (name, alignment) = (OperandName(operand, inputs.len()), layout.ty.alignment());
        require!(
            offset.is_multiple_of(alignment),
            "{name} is {}, so its offset must be a multiple of {alignment}",
            layout.ty
        );
    }
    for (index, input) in inputs.iter().enumerate() {
        let is_in_place = || operator.reads_by_row(index) && input.is_same(output);
        require!(!input.overlaps(output) || is_in_place(), "the output overlaps input {index}");
    }
    Ok(())
}

/// Checks the types, sizes and strides of a node whose memory need not be known yet.
pub fn layouts(
    operator: &Operator,
    inputs: &[Layout],
    output: &Layout,
    weight: Option<WeightSpec>,
) -> Result<(), String> {
    for (operand, layout) in inputs.iter().chain([output]).enumerate() {
        let name = OperandName(operand, inputs.len());
        // A transposed cache is written as one row for each of its elements.
        let is_scattered_to = *operator == Operator::Scatter && operand == inputs.len();
        let most_rows = if is_scattered_to { i32::MAX as usize } else { MAX_SIZE };
        layout_alone(layout, most_rows)
            .map_err(|cause| format!("{name} is {layout}, but {cause}"))?;
    }
    require!(!output.may_overlap_itself(), "the output overlaps itself: {:?}", output.strides);
    parameters::check(operator)?;
    shapes::check(operator, inputs, output, weight)
}

fn layout_alone(layout: &Layout, most_rows: usize) -> Result<(), String> {
    let Layout { ty, sizes, strides } = *layout;
    require!(
        sizes
            .iter()
            .zip([MAX_SIZE, most_rows, MAX_SIZE, MAX_SIZE])
            .all(|(size, most)| (1..=most).contains(size)),
        "each size must be from 1 to {MAX_SIZE}"
    );
    require!(layout.elements() <= MAX_ELEMENTS, "the limit is {MAX_ELEMENTS} elements");
    require!(
        !ty.is_quantised()
            || sizes[0].is_multiple_of(ty.block_elements()) && layout.has_dense_rows(),
        "its rows must be dense, and whole blocks of {}",
        ty.block_elements()
    );
    require!(
        (0..4).all(|axis| sizes[axis] == 1 || strides[axis].is_multiple_of(ty.alignment())),
        "its strides {strides:?} are not all multiples of {}",
        ty.alignment()
    );
    Ok(())
}

fn fits(view: &View, temporaries: &[usize], handles: &impl Handles) -> Result<(), String> {
    let (kind, size) = match view.memory {
        Memory::Region(region) => ("region", handles.region_bytes(region)?),
        Memory::Temporary(index) => {
            require!(index < temporaries.len(), "the graph has no temporary {index}");
            ("temporary", temporaries[index])
        }
    };
    let (offset, span) = (view.offset, view.layout.span());
    require!(
        view.bytes().end <= size,
        "{span} bytes at offset {offset} lie outside a {kind} of {size}"
    );
    Ok(())
}

/// An operand's place among a node's views, and the number of inputs.
#[derive(Clone, Copy)]
struct OperandName(usize, usize);

impl std::fmt::Display for OperandName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        if self.0 == self.1 { f.write_str("the output") } else { write!(f, "input {}", self.0) }
    }
}
