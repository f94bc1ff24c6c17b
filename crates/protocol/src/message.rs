//! Requests and replies. Fields go by name, and a reader ignores those it does not know.

use ork_graph::{RegionId, WeightId};
use ork_tensor::{Backend, ElementType, OpKind, Precision, WeightSpec};
use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use strum::Display;

use crate::{
    Explanation, GraphReport, MAX_BATCH_OPS, OpReport, Priority, SelfTestReport, Status, is_default,
};

/// A session's name for a graph that it has prepared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GraphId(pub u64);

/// What a client asks. Each request gets exactly one [`Reply`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Request {
    /// The first request of a session.
    Hello(Hello),
    /// Changes what `status` calls this session.
    Rename { name: String },
    /// Makes the attached memfd this session's mailbox.
    OpenMailbox {},
    /// Registers the attached sealed memfd or dma-buf.
    Register {
        /// The memfd counts against quotas only for the bytes that requests touch.
        #[serde(default, skip_serializing_if = "is_default")]
        sparse: bool,
    },
    /// Forgets a region.
    Unregister { region: RegionId },
    /// Sets memory aside for a weight.
    Reserve(WeightSpec),
    /// Gives a reserved weight its next whole rows. The last of them completes it.
    Write { weight: WeightId, region: RegionId, offset: usize, bytes: usize },
    /// Copies whole rows of a complete weight to a region, as they were written.
    Read { weight: WeightId, first_row: usize, region: RegionId, offset: usize, bytes: usize },
    /// Forgets a weight, complete or not.
    Release { weight: WeightId },
    /// Runs operations.
    Run(Batch),
    /// Checks and plans the [`Graph`](ork_graph::Graph) that is encoded in these bytes.
    PrepareGraph { region: RegionId, offset: usize, bytes: usize },
    /// Runs a graph.
    RunGraph {
        graph: GraphId,
        #[serde(default, skip_serializing_if = "is_default")]
        control: Option<ControlWords>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        tracked: Vec<Changes>,
    },
    /// Forgets a graph.
    ReleaseGraph { graph: GraphId },
    /// Asks how a shape would run.
    Explain(Question),
    /// Asks what the daemon is doing.
    Status {},
    /// Runs the full self-test of one backend, or else of each.
    SelfTest {
        #[serde(default, skip_serializing_if = "is_default")]
        backend: Option<Backend>,
        /// The board's owner asks for this, so an NPU that has never been tested may be.
        #[serde(default, skip_serializing_if = "is_default")]
        switch_on: bool,
    },
}

/// What the daemon answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Reply {
    /// To `Hello`.
    Welcome(Welcome),
    /// To a request that has nothing to return.
    Done {},
    /// To `Register`.
    Registered { region: RegionId },
    /// To `Reserve`.
    Reserved { weight: WeightId },
    /// To `Run`: one report for each operation.
    Ran { ops: Vec<OpReport> },
    /// To `PrepareGraph`.
    Prepared { graph: GraphId },
    /// To `RunGraph`.
    RanGraph(GraphReport),
    /// To `Explain`.
    Explanation(Explanation),
    /// To `Status`.
    Status(Box<Status>),
    /// To `SelfTest`.
    SelfTest { backends: Vec<SelfTestReport> },
    /// To any request that failed.
    Refused(Refusal),
}

/// How a client introduces itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// The newest protocol version that it speaks.
    pub version: u32,
    /// What `status` calls it.
    #[serde(default)]
    pub name: String,
    /// Its share of the devices.
    #[serde(default)]
    pub priority: Priority,
}

/// How the daemon introduces itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    /// The protocol version of this session.
    pub version: u32,
    /// The daemon's release.
    pub daemon: String,
    /// The operations and optional features that it has.
    pub capabilities: Vec<String>,
    /// The operators that its graphs may use.
    #[serde(default)]
    pub operators: Vec<String>,
}

/// Where two 32-bit words lie that both sides watch while a graph runs.
///
/// The first is `stop`, which the client sets to end the run early. The second is `committed`, which
/// the daemon sets before it overwrites memory that the graph has read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ControlWords {
    /// The region.
    pub region: RegionId,
    /// Bytes before the first word: a multiple of 4.
    pub offset: usize,
}

/// A client's promise that only some bytes of a region have changed since the last graph that named
/// it ran, apart from what requests wrote through this handle. A GPU then keeps its copy of the rest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// The region.
    pub region: RegionId,
    /// The start and the end of each range that may have changed.
    pub changed: Vec<[usize; 2]>,
}

/// Operations that run as if in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// The operations.
    #[serde(deserialize_with = "limited_ops")]
    pub ops: Vec<Op>,
    /// Whether each report lists why other backends did not run it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub declines: bool,
}

/// One operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Op {
    /// What to do.
    pub op: OpKind,
    /// The weight.
    pub weight: WeightId,
    /// The activations of a product.
    #[serde(default, skip_serializing_if = "is_default")]
    pub x: Option<Operand>,
    /// The experts of `matmul_id`, a row for each token, or the rows of `get_rows`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ids: Option<Operand>,
    /// The result.
    pub y: Operand,
    /// How close the result must be.
    #[serde(default, skip_serializing_if = "is_default")]
    pub precision: Precision,
    /// Where it must run. If absent, the daemon chooses.
    #[serde(default, skip_serializing_if = "is_default")]
    pub backend: Option<Backend>,
}

/// A matrix in a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operand {
    /// The region.
    pub region: RegionId,
    /// Bytes before the first element.
    pub offset: usize,
    /// The elements' type.
    #[serde(rename = "type")]
    pub element: ElementType,
    /// Rows.
    pub rows: usize,
    /// Elements in a row.
    pub columns: usize,
    /// Bytes from one row to the next. If absent, rows lie end to end.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stride: Option<usize>,
}

/// A shape to explain.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// The operation.
    pub op: OpKind,
    /// The weight's type and shape.
    pub weight: WeightSpec,
    /// Rows of the result.
    pub m: usize,
    /// The type of X.
    pub input: ElementType,
    /// How close the result must be.
    #[serde(default)]
    pub precision: Precision,
}

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// What a program can act on.
    pub kind: ErrorKind,
    /// The cause, and the cure if there is one.
    pub message: String,
}

/// The kinds of failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is wrong: a shape, a type, a handle or a range.
    Invalid,
    /// A quota or the memory budget has no room for it.
    Limit,
    /// The backend that it names cannot run it.
    Declined,
    /// The device failed, and no other could take over.
    Fault,
    /// The daemon cannot be reached, or has gone. Connecting again may help.
    Disconnected,
    /// A message could not be understood.
    Protocol,
    /// The program stopped waiting. The daemon never sends this.
    Interrupted,
    /// Anything else, such as a kind from a later release.
    #[serde(other)]
    Other,
}

impl ErrorKind {
    /// A refusal of this kind.
    pub fn because(self, message: impl ToString) -> Refusal {
        Refusal { kind: self, message: message.to_string() }
    }
}

/// An operation takes twenty times as much memory as its shortest encoding. So reading stops at one
/// more than a batch may have, which is enough for it to be refused.
fn limited_ops<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Op>, D::Error> {
    struct Ops;

    impl<'de> Visitor<'de> for Ops {
        type Value = Vec<Op>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("a list of operations")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Op>, A::Error> {
            let mut ops = Vec::with_capacity(list.size_hint().unwrap_or(0).min(MAX_BATCH_OPS));
            while let Some(op) = list.next_element()? {
                ops.push(op);
                if ops.len() > MAX_BATCH_OPS {
                    while list.next_element::<IgnoredAny>()?.is_some() {}
                    break;
                }
            }
            Ok(ops)
        }
    }

    deserializer.deserialize_seq(Ops)
}
