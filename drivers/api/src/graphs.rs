//! Running many nodes of a graph in a device's own memory.
//!
//! The host's memory stays the master. The device keeps a *mirror* of what it reads there, and the
//! host gets what the nodes write only after all of them have run. So a run that fails has changed
//! nothing, and can be repeated anywhere.

use std::any::Any;
use std::ops::Range;
use std::time::Duration;

use ork_graph::{Graph, Memory, View};
use ork_tensor::WeightSpec;

use crate::{CopyNeed, Decline, DeviceCopy, Fault, Host, Rounding, Shape, Tensor};

/// A device that runs whole graphs.
pub trait RunsGraphs: Sync {
    /// A product's time when its operands are on the device already. Quick.
    fn product_time(&self, shape: &Shape) -> Option<Duration>;

    /// The time for one run that copies this many bytes, apart from that of its nodes.
    fn transfer_time(&self, bytes: usize) -> Duration;

    /// The time for some nodes, or why the device cannot run them.
    fn estimate(&self, graph: &CheckedGraph, nodes: &[usize]) -> Result<Duration, Decline>;

    /// The copy that it needs of the weight of a product that it can run.
    fn copy_need(&self, weight: WeightSpec) -> Option<CopyNeed>;

    /// New mirrors, for one session.
    fn mirrors(&self) -> Box<dyn Mirrors>;

    /// Prepares nodes that passed [`RunsGraphs::estimate`] to run in this order, any number of times.
    fn record(
        &self,
        graph: &CheckedGraph,
        nodes: &[usize],
        supplies: &dyn Supplies,
        mirrors: &mut dyn Mirrors,
        host: &Host,
    ) -> Result<Recording, Fault>;

    /// Runs a recording, and returns the device's own time if it has a clock. `ids` are the run's
    /// checked indices, and `bind` gives the host's address of a view.
    ///
    /// [`Fault::NotReady`] means that a weight's copy or a mirror has been dropped since, so the
    /// nodes must be recorded again.
    ///
    /// # Safety
    /// Each view of the nodes that lies in a region, or in a temporary that other nodes use too, is
    /// valid where `bind` says.
    unsafe fn replay<'t>(
        &self,
        recording: &Recording,
        ids: &[i32],
        bind: &dyn Fn(&View) -> Tensor<'t>,
        mirrors: &mut dyn Mirrors,
        host: &Host,
    ) -> Result<Option<Duration>, Fault>;
}

/// A graph that has passed its check. The lists go by the index of a node or a temporary.
#[derive(Clone, Copy)]
pub struct CheckedGraph<'a> {
    /// The graph.
    pub graph: &'a Graph,
    /// Each product's weight.
    pub weights: &'a [Option<WeightSpec>],
    /// Where a node's indices are among the run's, unless the graph computes them. A product with a
    /// stack of matrices has the matrix of each row there.
    pub given_ids: &'a [Option<Range<usize>>],
    /// How many operands lie in each temporary.
    pub uses: &'a [usize],
}

/// What the daemon gives a driver that records.
pub trait Supplies {
    /// The device's copy of a product's weight. A recording does not keep it from being dropped.
    fn copy(&self, node: usize) -> &DeviceCopy;

    /// For each group of 32 along K: the energy that a row of a product's result needs, for each
    /// unit of the energy in that group of X, to be sure of its precision after this rounding.
    fn demands(&self, node: usize, rounding: Rounding, host: &Host) -> Result<Vec<f64>, Fault>;

    /// Counts some of the device's memory, or of the host's, against the limits until the result is
    /// dropped.
    fn charge(&self, bytes: usize, is_on_host: bool) -> Result<Box<dyn Any + Send + Sync>, Fault>;
}

/// Which of the host's bytes a device has, for one session. It keeps no device open.
pub trait Mirrors: Any {
    /// Notes that something other than a replay may have changed these bytes.
    fn forget(&mut self, memory: Memory, bytes: Range<usize>);
}

/// Nodes that are ready to run. It keeps no device open.
pub struct Recording {
    /// One for each node, in order.
    pub nodes: Vec<RecordedNode>,
    /// The driver's own.
    pub data: Box<dyn Any>,
}

/// How a node will run.
#[derive(Clone, Copy, Debug)]
pub struct RecordedNode {
    /// Its index in the graph.
    pub node: usize,
    /// For a product or attention.
    pub tactic: Option<&'static str>,
    /// Its estimated share of the time.
    pub share: f64,
    /// Its result is never stored.
    pub is_fused: bool,
}
