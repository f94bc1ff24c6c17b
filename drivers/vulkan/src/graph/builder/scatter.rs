//! Scatters, which are how a model writes new rows to its KV cache.
//!
//! The host's cache is the master, so it must get those rows too. Copying the whole mirror back would
//! take far too long. So a scatter also writes its rows end to end, and only those go to the host.

use std::collections::HashMap;

use ork_graph::{Graph, Memory, Node, Operator, View};
use ork_planner::ByteSet;

use super::{Builder, Built, Fixed};
use crate::graph::launch::{Launch, Operand, bytes_view};

/// Shorter rows are not worth tracking one by one.
const SHORTEST_TRACKED_ROW: usize = 64;
/// Fewer bytes than this wait for the copy at the end of the run, which needs no launch of its own.
const FEWEST_SENT_EARLY: usize = 256 << 10;
/// Enough to fill the bus, and few enough to leave the GPU's cores to the launch beside it.
const SENDING_WORKGROUPS: usize = 2;

/// Where a scatter writes on the device.
#[derive(Clone, Copy)]
pub struct Targets {
    /// The first rows of its output. The device stores no others.
    pub stored: View,
    /// All the rows that it writes, end to end.
    pub dense: View,
}

/// Whether the driver keeps track of which rows of this output a scatter writes.
pub fn has_tracked_rows(y: &View) -> bool {
    y.layout.has_dense_rows()
        && y.layout.sizes[0] * y.layout.ty.block_bytes() >= SHORTEST_TRACKED_ROW
}

/// The bytes that these nodes use in any way but as the output of a scatter.
pub fn bytes_in_use(graph: &Graph, nodes: &[usize]) -> HashMap<Memory, ByteSet> {
    let mut in_use = HashMap::<Memory, ByteSet>::new();
    for node in nodes.iter().map(|&index| &graph.nodes[index]) {
        let output = Some(&node.output).filter(|_| node.operator != Operator::Scatter);
        for view in node.inputs.iter().chain(output) {
            in_use.entry(view.memory).or_default().insert(view.bytes());
        }
    }
    in_use
}

impl Builder<'_> {
    /// The ids of the scatter in hand, and where it writes.
    pub fn scatter_operands(&mut self, node: &Node) -> Built<(View, Targets)> {
        // The host could not know where the rows belong.
        if self.graph.given_ids[self.node].is_none() {
            return Err(self.decline("computed-ids", "has ids that the graph computes"));
        }
        let place = if self.shares_host_memory() { Fixed::ForHost } else { Fixed::Scattered };
        let dense = self.append(place, node.output.layout.ty, &node.inputs[0].layout.sizes);
        self.launches.scratch[Fixed::ForHost as usize] = dense.bytes().end;
        let targets = Targets { stored: self.rows_to_store(node.output), dense };
        self.launches.scatters.insert(self.node, targets);
        Ok((self.ids(&node.inputs[1].layout.sizes)?, targets))
    }

    /// A scatter's output is a whole cache, of which attention often reads only the start. Where a
    /// mirror takes the host's memory, it ends soon after that. Its size is a power of two, so that a
    /// growing cache needs few new mirrors.
    fn rows_to_store(&self, y: View) -> View {
        let [_, rows, rest @ ..] = y.layout.sizes;
        if !self.shares_host_memory() || !has_tracked_rows(&y) || rows == 1 || rest != [1, 1] {
            return y;
        }
        let end_of_use = self.in_use.get(&y.memory).map_or(y.offset, |in_use| {
            let last_gap = in_use.gaps(&y.bytes()).into_iter().next();
            last_gap.filter(|gap| gap.end == y.bytes().end).map_or(y.bytes().end, |gap| gap.start)
        });
        let used = (end_of_use - y.offset).div_ceil(y.layout.strides[1]);
        y.part(1, 0..used.next_power_of_two().min(rows))
    }

    /// Starts sending the rows that have been scattered so far over the bus. Nothing waits for them, so
    /// they travel while the next launch computes.
    pub fn send_scattered_rows(&mut self) -> Built {
        let written = self.launches.scratch[Fixed::Scattered as usize];
        let bytes = self.launches.sent_early..written - written % self.caps.alignment.max(16);
        if bytes.len() < FEWEST_SENT_EARLY {
            return Ok(());
        }
        self.launches.sent_early = bytes.end;
        let [from, to] = [Fixed::Scattered, Fixed::ForHost]
            .map(|it| bytes_view(it.memory(self.graph), bytes.clone()));
        let operands = [Operand::read(from), Operand::write(to)].map(Some);
        self.launch(Launch {
            push: vec![bytes.len() / 16],
            workgroups: [SENDING_WORKGROUPS, 1, 1],
            ..Launch::new(ork_shaders::COPY_CHUNKS, &[self.threads()], operands)
        })
    }
}
