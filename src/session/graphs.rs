//! The requests that prepare, run and release graphs.

use std::collections::HashMap;

use ork_graph::{Graph, MAX_DESCRIPTION_BYTES, check};
use ork_protocol::{Changes, ControlWords, ErrorKind, GraphId, GraphReport, Refusal, RegionId};

use super::execute::{Control, Halt, Origin, RunOptions};
use super::handles::unknown;
use super::program::Program;
use super::region::MemoryCharge;
use super::{Failure, Session};
use crate::quota::{Charge, try_vec};

/// A description up to this size is not charged. The number of sessions bounds those.
const FREE_DESCRIPTION_BYTES: usize = 256 << 10;
/// The most memory that a description's copy and its decoded nodes take, for each of its bytes.
const DECODED_FACTOR: usize = 10;

/// A session's prepared graphs, each with the charge for its nodes.
#[derive(Default)]
pub struct Graphs(HashMap<GraphId, (Program, Charge)>);

impl Graphs {
    fn get(&self, id: GraphId) -> Result<&Program, Refusal> {
        self.0.get(&id).map(|(program, _)| program).ok_or_else(|| unknown("graph", id.0))
    }

    /// The arena that the most demanding one needs.
    fn arena_bytes(&self) -> usize {
        self.0.values().map(|(program, _)| program.plan.arena_bytes).max().unwrap_or(0)
    }
}

impl Session<'_> {
    pub(super) fn prepare_graph(
        &mut self,
        region: RegionId,
        offset: usize,
        bytes: usize,
    ) -> Result<GraphId, Refusal> {
        let graph = self.decode(region, offset, bytes)?;
        let charge = self.handles.charge_graph(&graph)?;
        let program = Program::new(graph, &self.handles, |bytes| self.executor.grow_arena(bytes))
            .inspect_err(|_| self.executor.shrink_arena(self.graphs.arena_bytes()))?;
        let id = self.handles.new_graph_id();
        self.graphs.0.insert(id, (program, charge));
        Ok(id)
    }

    fn decode(&self, region: RegionId, offset: usize, bytes: usize) -> Result<Graph, Refusal> {
        if bytes > MAX_DESCRIPTION_BYTES {
            return Err(ErrorKind::Limit.because(format!(
                "a description of {bytes} bytes is over the limit of {MAX_DESCRIPTION_BYTES}"
            )));
        }
        let shared = self.handles.read(region, offset, bytes)?;
        let charge = |bytes| MemoryCharge::new(self.service, self.peer, bytes, bytes);
        let _charge =
            (bytes > FREE_DESCRIPTION_BYTES).then(|| charge(bytes * DECODED_FACTOR)).transpose()?;
        let mut description = try_vec(bytes)?;
        description.resize(bytes, 0);
        shared.copy_to(&mut description);
        ork_protocol::decode(&description)
            .map_err(|why| ErrorKind::Invalid.because(format!("cannot read the graph: {why}")))
    }

    pub(super) fn run_graph(
        &mut self,
        graph: GraphId,
        control: Option<ControlWords>,
        tracked: &[Changes],
    ) -> Result<GraphReport, Failure> {
        // The client does not list these again, even if the run is refused.
        for Changes { region, changed } in tracked {
            changed.iter().for_each(|&[start, end]| self.executor.gpu.forget(*region, start..end));
        }
        let tracked = Vec::from_iter(tracked.iter().map(|changes| changes.region));
        let program = self.graphs.get(graph)?;
        let control = control.map(|words| Control::new(words, &self.handles)).transpose()?;
        let (client_core, origin) = (self.channel.peer_core(), Origin::Graph { graph, tracked });
        let options = RunOptions { control, client_core, origin };
        let result = self.executor.run(program, &self.handles, options);
        // A client that computes part of its model itself, between different graphs, needs the cores
        // that waiting workers keep. One that repeats a graph is faster if they stay awake.
        if self.last_graph.replace(graph) != Some(graph) {
            self.service.cpu.expect_no_work();
        }
        match result {
            Ok(report) => Ok(report),
            Err(Halt::Stopped) => Ok(GraphReport { stopped: true, ..GraphReport::default() }),
            Err(Halt::Failed(failure)) => Err(failure),
            Err(Halt::BadIndex { node, cause }) => Err(ErrorKind::Invalid
                .because(check::Error::in_node(&program.graph, node, cause))
                .into()),
        }
    }

    pub(super) fn release_graph(&mut self, graph: GraphId) -> Result<(), Refusal> {
        self.graphs.0.remove(&graph).ok_or_else(|| unknown("graph", graph.0))?;
        self.executor.gpu.release(graph);
        self.executor.shrink_arena(self.graphs.arena_bytes());
        Ok(())
    }
}
