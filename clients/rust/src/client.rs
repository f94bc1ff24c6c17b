//! A session, and the calls that concern no one handle.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ork_graph::Graph;
use ork_protocol::{
    Batch, ErrorKind, Explanation, MAX_BATCH_OPS, OpReport, Question, Reply, Request,
    SelfTestReport, SharedMemory, Status,
};
use ork_tensor::{Backend, ElementType, OpKind, Precision, WeightSpec};

use crate::connection::Connection;
use crate::memory::Memory;
use crate::region::Origin;
use crate::session::Session;
use crate::{ConnectOptions, Error, Op, PreparedGraph, Region, Result, Upload, Weight};

/// A session with the daemon. Clones share it, and it ends when they and all its handles are gone,
/// or the process does. In a forked child every call on it fails.
#[derive(Clone, Debug)]
pub struct Client(pub(crate) Arc<Session>);

impl Client {
    /// Connects with the default options.
    pub fn connect() -> Result<Self> {
        Self::options().connect()
    }

    /// The default options, to be changed before connecting.
    pub fn options() -> ConnectOptions {
        ConnectOptions::default()
    }

    /// Changes what `status` calls this client.
    pub fn rename(&self, name: &str) -> Result<()> {
        self.call(&Request::Rename { name: name.into() }).map(drop)
    }

    /// Loads a weight from its blocks, or from its elements.
    pub fn load<T: bytemuck::Pod>(&self, spec: WeightSpec, data: &[T]) -> Result<Weight> {
        self.reserve(spec)?.load(data)
    }

    /// Sets the daemon's memory aside for a weight whose bytes come later.
    pub fn reserve(&self, spec: WeightSpec) -> Result<Upload> {
        match self.call(&Request::Reserve(spec))? {
            Reply::Reserved { weight } => Ok(Upload::new(self.clone(), weight, spec)),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    /// New shared memory for operands, filled with zeros.
    pub fn region(&self, bytes: usize) -> Result<Region> {
        Region::new(self, Memory::new(bytes)?, Origin::Library)
    }

    /// As [`Client::region`], but it counts against the daemon's quotas only for the bytes that
    /// requests touch. So it suits a cache that is large and mostly unused. A request that would
    /// pass a quota is refused, and a graph is refused before its commit point.
    pub fn sparse_region(&self, bytes: usize) -> Result<Region> {
        Region::new(self, Memory::new(bytes)?, Origin::Sparse)
    }

    /// As [`Client::region`], but a dma-buf if the system's dma-heap gives one. The NPU can use
    /// that in place. [`Region::is_dma_buf`] tells which it is.
    pub fn device_region(&self, bytes: usize) -> Result<Region> {
        let memory =
            SharedMemory::new_dma_buf(bytes).map_or_else(|_| Memory::new(bytes), Memory::map);
        Region::new(self, memory?, Origin::Library)
    }

    /// Shares a dma-buf, or a memfd that is sealed against shrinking.
    ///
    /// Memory that already is a region of this process is refused, since both could lend it out.
    pub fn register(&self, fd: OwnedFd) -> Result<Region> {
        Region::new(self, Memory::map(fd)?, Origin::Program)
    }

    /// Runs operations as if in order, in one round trip, and reports how each ran.
    ///
    /// An output may feed a later operation, but may not overlap an input of its own operation or
    /// of an earlier one. So a batch that failed can be run again.
    pub fn run(&self, ops: &[Op]) -> Result<Vec<OpReport>> {
        if ops.len() > MAX_BATCH_OPS {
            let message =
                format!("a batch of {} operations is over the limit of {MAX_BATCH_OPS}", ops.len());
            return Err(Error::new(ErrorKind::Limit, message));
        }
        let declines = ops.iter().any(Op::wants_declines);
        let ops = ops.iter().map(|op| op.encode(self)).collect::<Result<_>>()?;
        self.0.lock_link()?.link().connection.run(Batch { ops, declines })
    }

    /// Has the daemon check and plan a graph. A refusal names the node and the cause.
    pub fn prepare(&self, graph: &Graph) -> Result<PreparedGraph> {
        PreparedGraph::new(self, graph)
    }

    /// The names of the operators that the daemon has: none, if it is too old to run graphs.
    pub fn operators(&self) -> &[String] {
        &self.0.operators
    }

    /// How a product with `m` rows of `input` would run. A stack of experts means `matmul_id`.
    pub fn explain(
        &self,
        weight: WeightSpec,
        m: usize,
        input: ElementType,
        precision: Precision,
    ) -> Result<Explanation> {
        let op = if weight.experts == 1 { OpKind::Matmul } else { OpKind::MatmulId };
        match self.call(&Request::Explain(Question { op, weight, m, input, precision }))? {
            Reply::Explanation(explanation) => Ok(explanation),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    /// What the daemon is doing.
    pub fn status(&self) -> Result<Status> {
        match self.call(&Request::Status {})? {
            Reply::Status(status) => Ok(*status),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    /// Runs every device's full self-test, which takes some seconds.
    ///
    /// A board's NPU that has never passed one is left alone: `ork-client selftest` starts that.
    pub fn self_test(&self) -> Result<Vec<SelfTestReport>> {
        self.request_self_test(None, false)
    }

    /// What `ork-client selftest` sends. With `switch_on` it may freeze a board.
    #[doc(hidden)]
    pub fn request_self_test(
        &self,
        backend: Option<Backend>,
        switch_on: bool,
    ) -> Result<Vec<SelfTestReport>> {
        match self.call(&Request::SelfTest { backend, switch_on })? {
            Reply::SelfTest { backends } => Ok(backends),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    pub(crate) fn new(connection: Connection, operators: Vec<String>) -> Self {
        Self(Arc::new(Session::new(connection, operators)))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn call(&self, request: &Request) -> Result<Reply> {
        self.0.lock_link()?.link().connection.call(request, None)
    }
}
