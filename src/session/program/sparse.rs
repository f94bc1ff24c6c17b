//! Charging for the bytes of sparse regions that a graph touches.
//!
//! llama.cpp asks for a KV cache of a model's whole training context, often gigabytes, and uses the
//! start of it. Attention's views cover only that start. But the scatter that writes the cache has
//! all of it as its output, so it is charged when it runs, for the rows that its ids name.

use std::collections::{BTreeMap, HashSet};

use ork_graph::{Graph, Memory, Operator, RegionId, View};
use ork_protocol::Refusal;

use super::IndexLists;
use crate::session::handles::Handles;

/// A scatter into a sparse region, by the client's ids.
pub struct Scatter {
    pub node: usize,
    region: RegionId,
}

impl Scatter {
    /// Charges for the rows that it is about to write. The ids have been checked.
    pub fn charge(&self, graph: &Graph, ids: &[i32], handles: &Handles) -> Result<(), Refusal> {
        let (y, region) = (graph.nodes[self.node].output, handles.region(self.region)?);
        let rows = ids.iter().filter_map(|&id| usize::try_from(id).ok());
        let rows = rows.map(|row| y.part(1, row..row + 1).bytes());
        rows.filter(|bytes| !region.is_charged_for(bytes))
            .try_for_each(|bytes| handles.touch(self.region, bytes))
    }
}

/// Charges for all that is known before a run, or else for none of it. Returns the scatters that
/// are left.
pub fn charge(
    graph: &Graph,
    indices: &IndexLists,
    handles: &Handles,
) -> Result<Vec<Scatter>, Refusal> {
    let (mut scatters, mut views) = (Vec::new(), BTreeMap::<RegionId, HashSet<View>>::new());
    for (index, node) in graph.nodes.iter().enumerate() {
        let is_scatter_by_client = node.operator == Operator::Scatter
            && node.output.layout.sizes[2..] == [1, 1]
            && indices.of(index).is_some_and(|list| list.step.is_none());
        for (operand, view) in node.views().enumerate() {
            let Memory::Region(region) = view.memory else { continue };
            if handles.region(region)?.is_charged_for(&view.bytes()) {
                continue;
            }
            if is_scatter_by_client && operand == node.inputs.len() {
                scatters.push(Scatter { node: index, region });
            } else {
                views.entry(region).or_default().insert(*view);
            }
        }
    }
    let ranges = |region| views[region].iter().copied().flat_map(ork_planner::ranges);
    let missing = views.keys().map(|id| Ok(handles.region(*id)?.uncharged_bytes(ranges(id))));
    handles.check_room(missing.sum::<Result<_, Refusal>>()?)?;
    for region in views.keys() {
        ranges(region).try_for_each(|bytes| handles.touch(*region, bytes))?;
    }
    // A later node may have covered one, as a product with a transposed V cache does.
    scatters.retain(|Scatter { node, region }| {
        let bytes = graph.nodes[*node].output.bytes();
        !handles.region(*region).is_ok_and(|region| region.is_charged_for(&bytes))
    });
    Ok(scatters)
}
