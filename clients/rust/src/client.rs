//! A session, and the calls that concern no handle. Those that make one are beside that handle's type.

use std::sync::Arc;

use ork_protocol::{Explanation, Question, Reply, Request, SelfTestReport, Status};
use ork_tensor::{Backend, ElementType, OpKind, Precision, WeightSpec};

use crate::connection::Connection;
use crate::session::Session;
use crate::{Error, Result};

/// A session with the daemon. Clones share it, and it ends when they and all its handles are gone,
/// or the process does. In a forked child every call on it fails.
#[derive(Clone, Debug)]
pub struct Client(pub(crate) Arc<Session>);

impl Client {
    /// Changes what `status` calls this client.
    pub fn rename(&self, name: &str) -> Result<()> {
        self.call(&Request::Rename { name: name.into() }).map(drop)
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
