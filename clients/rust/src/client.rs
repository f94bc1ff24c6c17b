//! A session, and the calls that concern no one handle.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ork_protocol::{
    Batch, ErrorKind, Explanation, MAX_BATCH_OPS, OpReport, Question, Reply, Request,
    SelfTestReport, SharedMemory, Status,
};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec};

use crate::connect::Connection;
use crate::region::Mapping;
use crate::{ConnectOptions, Error, Op, Region, Result, Upload, Weight};

/// A session with the daemon. Clones share it, and it ends when they and all its handles are gone.
#[derive(Clone, Debug)]
pub struct Client(Arc<Session>);

#[derive(Debug)]
struct Session {
    connection: Mutex<Connection>,
    /// Carries the operands of the calls that take and return slices.
    staging: Mutex<Option<Mapping>>,
}

impl Client {
    /// Connects with the default options.
    pub fn connect() -> Result<Self> {
        Self::options().connect()
    }

    /// The default options, to be changed before connecting.
    pub fn options() -> ConnectOptions {
        ConnectOptions::default()
    }

    /// Loads a weight from its blocks, or from its elements.
    pub fn load<T: bytemuck::Pod>(&self, spec: WeightSpec, data: &[T]) -> Result<Weight> {
        self.reserve(spec)?.load(data)
    }

    /// Sets the daemon's memory aside for a weight whose bytes come later.
    pub fn reserve(&self, spec: WeightSpec) -> Result<Upload> {
        match self.call(&Request::Reserve(spec), None)? {
            Reply::Reserved { weight } => Ok(Upload::new(self.clone(), weight, spec)),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    /// New shared memory for operands, filled with zeros.
    pub fn region(&self, bytes: usize) -> Result<Region> {
        self.register(SharedMemory::new_memfd(bytes).map_err(Error::memory)?)
    }

    /// As [`Client::region`], but a dma-buf if the system's dma-heap gives one. The NPU can use
    /// that in place. [`Region::is_dma_buf`] tells which it is.
    pub fn device_region(&self, bytes: usize) -> Result<Region> {
        SharedMemory::new_dma_buf(bytes).map_or_else(|_| self.region(bytes), |fd| self.register(fd))
    }

    /// Shares a dma-buf, or a memfd that is sealed against shrinking.
    pub fn register(&self, fd: OwnedFd) -> Result<Region> {
        Ok(Region::new(self.clone(), Mapping::register(self, fd)?))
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
        self.run_batch(Batch {
            ops: ops.iter().map(|op| op.encode(self)).collect::<Result<_>>()?,
            declines,
        })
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
        match self.call(&Request::Explain(Question { op, weight, m, input, precision }), None)? {
            Reply::Explanation(explanation) => Ok(explanation),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    /// What the daemon is doing.
    pub fn status(&self) -> Result<Status> {
        match self.call(&Request::Status {}, None)? {
            Reply::Status(status) => Ok(*status),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    /// Runs every device's full self-test, which takes some seconds.
    pub fn self_test(&self) -> Result<Vec<SelfTestReport>> {
        match self.call(&Request::SelfTest {}, None)? {
            Reply::SelfTest { backends } => Ok(backends),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    pub(crate) fn new(connection: Connection) -> Self {
        Self(Arc::new(Session { connection: Mutex::new(connection), staging: Mutex::new(None) }))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn call(&self, request: &Request, fd: Option<BorrowedFd>) -> Result<Reply> {
        lock(&self.0.connection).call(request, fd)
    }

    pub(crate) fn run_batch(&self, batch: Batch) -> Result<Vec<OpReport>> {
        let count = batch.ops.len();
        match self.call(&Request::Run(batch), None)? {
            Reply::Ran { ops } if ops.len() == count => Ok(ops),
            reply => Err(Error::unexpected(&reply)),
        }
    }

    /// Lends the staging memory, grown to at least `bytes`.
    pub(crate) fn staged<R>(
        &self,
        bytes: usize,
        work: impl FnOnce(&mut Mapping) -> Result<R>,
    ) -> Result<R> {
        const GRANULE: usize = 1 << 20;
        let mut staging = lock(&self.0.staging);
        if let Some(too_small) = staging.take_if(|mapping| mapping.size() < bytes) {
            too_small.unregister(self);
        }
        match &mut *staging {
            Some(mapping) => work(mapping),
            None => {
                let fd = SharedMemory::new_memfd(bytes.max(1).next_multiple_of(GRANULE))
                    .map_err(Error::memory)?;
                work(staging.insert(Mapping::register(self, fd)?))
            }
        }
    }
}

/// No lock is held while a caller's code runs, so a panic leaves nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
