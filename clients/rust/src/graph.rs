//! Whole graphs: describe a model once, and run it with one call a token.
//!
//! Inputs, results and state that outlasts a run lie in [`Region`]s. Everything else should be a
//! temporary, which the daemon may fuse away. Shapes are fixed, so a new shape is a new graph.
//!
//! ```
//! use ork_client::graph::{DataType::F32, Function, Graph, Operator};
//! use ork_client::{Client, Options, WeightSpec, WeightType};
//!
//! # let daemon = ork_daemon::Daemon::private(Default::default())?;
//! # let client = Client::options().socket(daemon.socket()).connect()?;
//! let weight = client.load(WeightSpec::new(WeightType::F32, 2, 2)?, &[1f32, 1.0, 1.0, -1.0])?;
//! let mut region = client.region(16)?;
//! let (x, y) = (region.view(F32, 0, &[2]), region.view(F32, 8, &[2]));
//!
//! let mut graph = Graph::default();
//! let sums = graph.compute(Operator::Matmul(weight.product(Options::default())), &[x], &[2]);
//! graph.add(Operator::Apply(Function::Relu), &[sums], y);
//! let graph = client.prepare(&graph)?;
//!
//! region.as_mut_slice()[..2].copy_from_slice(&[2f32, 3.0]);
//! graph.run(&[&region])?;
//! assert_eq!(region.as_mut_slice::<f32>()[2..], [5.0, 0.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

pub use ork_graph::*;
use ork_protocol::{ControlWords, ErrorKind, GraphId, GraphReport, Reply, Request};

use crate::session::Buffer;
use crate::staging;
use crate::{Client, Error, Region, Result};

/// A graph that the daemon has checked and planned. It can run until a weight or a region that it
/// names is dropped.
#[derive(Debug)]
pub struct PreparedGraph {
    client: Client,
    id: GraphId,
    regions: Vec<RegionId>,
}

impl PreparedGraph {
    pub(crate) fn new(client: &Client, graph: &Graph) -> Result<Self> {
        if client.operators().is_empty() {
            let cause = "the daemon is too old to run graphs: upgrade it, and restart it";
            return Err(Error::new(ErrorKind::Declined, cause));
        }
        let description =
            rmp_serde::to_vec_named(graph).map_err(|why| Error::new(ErrorKind::Invalid, why))?;
        let bytes = description.len();
        let id = staging::lend(&client.0, bytes, |connection, Buffer { id: region, memory }| {
            memory.bytes()[..bytes].copy_from_slice(&description);
            let request = Request::PrepareGraph { region: *region, offset: 0, bytes };
            match connection.call(&request, None)? {
                Reply::Prepared { graph } => Ok(graph),
                reply => Err(Error::unexpected(&reply)),
            }
        })?;
        Ok(Self { client: client.clone(), id, regions: graph.regions() })
    }

    /// Runs it. `regions` must have each region that it names: since they are borrowed, no slice of
    /// them can be in use while the daemon writes.
    pub fn run(&self, regions: &[&Region]) -> Result<GraphReport> {
        self.request(regions, None)
    }

    /// As [`PreparedGraph::run`], but it can be stopped, and a failure says whether it can be repeated.
    pub fn run_with(&self, regions: &[&Region], control: &Control) -> Result<GraphReport> {
        if !control.0.client.is(&self.client) {
            return Err(Error::new(ErrorKind::Invalid, "the control belongs to another client"));
        }
        // An interrupted run may still be using the words.
        self.client.0.wait_until_idle()?;
        let [stop, committed] = control.words();
        committed.store(0, SeqCst);
        let words = ControlWords { region: control.0.id(), offset: 0 };
        let result = self.request(regions, Some(words));
        stop.store(0, SeqCst);
        result
    }

    fn request(&self, regions: &[&Region], control: Option<ControlWords>) -> Result<GraphReport> {
        let find = |id: &RegionId| {
            let mut own = regions.iter().filter(|region| region.client.is(&self.client));
            own.find(|region| region.id() == *id).ok_or_else(|| {
                let cause =
                    format!("the graph names region {}, which is not among those given", id.0);
                Error::new(ErrorKind::Invalid, cause)
            })
        };
        let named: Vec<_> = self.regions.iter().map(find).collect::<Result<_>>()?;
        let tracked = named.iter().filter_map(|region| region.take_changes()).collect();
        let reply = self.client.call(&Request::RunGraph { graph: self.id, control, tracked });
        // The daemon may not have heard of the changes.
        match reply.inspect_err(|_| named.iter().for_each(|it| it.note_change(0..it.size())))? {
            Reply::RanGraph(report) => Ok(report),
            reply => Err(Error::unexpected(&reply)),
        }
    }
}

impl Drop for PreparedGraph {
    fn drop(&mut self) {
        self.client.0.release(Request::ReleaseGraph { graph: self.id });
    }
}

/// Stops a run, and tells how far it came.
///
/// A graph's *commit point* is its first write to a region's bytes that it has already read, as when
/// it updates a recurrent state. Until then a run can be given up and repeated. Most graphs have none.
#[derive(Debug)]
pub struct Control(Region);

impl Control {
    /// A control for this client's runs, one at a time.
    pub fn new(client: &Client) -> Result<Self> {
        client.region(size_of::<[u32; 2]>()).map(Self)
    }

    /// Ends the current run, or else the next, within a few milliseconds, unless it has passed its
    /// commit point. Its report then says `stopped`. Any thread may call this.
    pub fn stop(&self) {
        self.words()[0].store(1, SeqCst);
    }

    /// Whether the latest run passed its commit point. This works after the daemon has died, too.
    pub fn is_committed(&self) -> bool {
        self.words()[1].load(SeqCst) != 0
    }

    /// Hands it to another session, as [`Region::move_to`] does.
    pub fn move_to(&mut self, client: &Client) -> Result<()> {
        self.0.move_to(client)
    }

    fn words(&self) -> &[AtomicU32; 2] {
        // SAFETY: the region is aligned and this large, and is only ever accessed atomically.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

impl Client {
    /// Has the daemon check and plan a graph. A refusal names the node and the cause.
    pub fn prepare(&self, graph: &Graph) -> Result<PreparedGraph> {
        PreparedGraph::new(self, graph)
    }
}
