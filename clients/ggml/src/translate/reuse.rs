//! Undoes ggml's reuse of memory.
//!
//! ggml gives every result a place in the compute buffer, and reuses it after its last reader. Kept
//! that way, no result could be fused away. And a graph that has overwritten its own input can be
//! neither stopped nor repeated. So dead results become temporaries, and an input that a live result
//! would still overwrite is read from a copy.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt, HashSet};
use ork_client::graph::{Graph, Layout, Memory, Node, Operator, RegionId, View};

use super::Placed;
use super::reading::Operand;

/// The size of the region for copies of inputs: enough for a batch of the widest model's
/// activations. An input that does not fit is read where it lies.
pub const SPARE_BYTES: usize = 64 << 20;

/// An input that must be copied to the spare region before each run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InputCopy {
    pub addresses: Range<usize>,
    pub offset: usize,
}

impl Operand<'_> {
    fn addresses(&self) -> Range<usize> {
        let start = self.tensor.address() + self.offset;
        start..start + self.layout.span()
    }
}

/// Moves the results whose ids are in `dead` to temporaries, and returns the temporaries' sizes.
pub fn use_temporaries(placed: &mut [Placed], dead: &HashSet<usize>) -> Vec<usize> {
    let (mut sizes, mut by_owner) = (Vec::new(), HashMap::with_capacity(dead.len()));
    let relocate = |view: &mut View, operand: &Operand, by_owner: &HashMap<usize, usize>| {
        let owner = operand.tensor.owner();
        if let Some(&temporary) = by_owner.get(&owner.id()) {
            view.memory = Memory::Temporary(temporary);
            view.offset = operand.addresses().start - owner.address();
        }
    };
    for Placed { node, reading } in placed {
        for (view, operand) in node.inputs.iter_mut().zip(&reading.inputs) {
            relocate(view, operand, &by_owner);
        }
        // A node that works in place gets a new temporary too, if it leaves nothing of the old.
        let (output, owner) = (reading.output, reading.output.tensor.owner());
        let replaces_all = || {
            let has_same_elements = (output.tensor.ty, output.tensor.ne) == (owner.ty, owner.ne);
            has_same_elements && output.layout.is_dense() && node.operator != Operator::Scatter
        };
        if dead.contains(&owner.id()) && (!output.tensor.is_view() || replaces_all()) {
            by_owner.insert(owner.id(), sizes.len());
            sizes.push(output.layout.span());
        }
        relocate(&mut node.output, &output, &by_owner);
    }
    sizes
}

/// Moves the inputs that later results overwrite to the spare region, and lists them.
pub fn use_copies(
    placed: &mut [Placed],
    mut spare: impl FnMut() -> Option<RegionId>,
) -> Vec<InputCopy> {
    let is_in_region = |view: &View| matches!(view.memory, Memory::Region(_));
    let outputs = placed
        .iter()
        .filter(|each| is_in_region(&each.node.output))
        .map(|each| each.reading.output);
    let written: HashSet<_> = outputs.clone().map(|output| output.tensor.owner().id()).collect();
    let results: Vec<_> = outputs
        .filter(|output| !output.tensor.is_view())
        .map(|output| output.addresses())
        .collect();

    let (mut copies, mut used) = (Vec::<InputCopy>::new(), 0);
    let inputs =
        placed.iter_mut().flat_map(|each| each.node.inputs.iter_mut().zip(&each.reading.inputs));
    for (view, input) in inputs.filter(|(view, _)| is_in_region(view)) {
        let addresses = input.addresses();
        let overlaps =
            |result: &Range<usize>| result.start < addresses.end && addresses.start < result.end;
        if written.contains(&input.tensor.owner().id()) || !results.iter().any(overlaps) {
            continue;
        }
        let known = copies.iter().find(|copy| copy.addresses == addresses).map(|copy| copy.offset);
        let offset = known.unwrap_or(used);
        let Some(region) = spare().filter(|_| offset + addresses.len() <= SPARE_BYTES) else {
            continue;
        };
        (view.memory, view.offset) = (Memory::Region(region), offset);
        if known.is_none() {
            used += addresses.len().next_multiple_of(64);
            copies.push(InputCopy { addresses, offset });
        }
    }
    copies
}

/// The daemon writes a recurrent model's states last, so whatever they are copied from lasts until
/// then. In a prompt that is the end of a large result, in every layer. So each such part goes by
/// way of a temporary of its own, and the rest can be reused.
pub fn copy_states_early(graph: &mut Graph) {
    for mut node in std::mem::take(&mut graph.nodes) {
        if let (Operator::Copy, [part], Memory::Region(_)) =
            (node.operator, &mut node.inputs[..], node.output.memory)
            && let Memory::Temporary(whole) = part.memory
            && let layout = Layout::dense(part.layout.ty, &part.layout.sizes)
            && graph.temporaries[whole] > 2 * layout.span()
        {
            let output =
                View { memory: Memory::Temporary(graph.temporaries.len()), offset: 0, layout };
            graph.temporaries.push(layout.span());
            graph.nodes.push(Node { operator: Operator::Copy, inputs: vec![*part], output });
            *part = output;
        }
        graph.nodes.push(node);
    }
}
