//! What travels between the daemon and its clients. `docs/protocol.md` describes the bytes.
//!
//! The wire format is stable. This crate's Rust interface is not: programs use `ork-client`.

mod channel;
pub mod frame;
pub mod mailbox;
mod memory;
mod message;
mod priority;
mod report;
mod socket;
mod text;

pub use channel::{Channel, decode};
pub use frame::ChannelError;
pub use memory::{MemoryError, MemoryId, Shareable, SharedMemory};
pub use message::{
    Batch, Changes, ControlWords, ErrorKind, GraphId, Hello, Op, Operand, Question, Refusal, Reply,
    Request, Welcome,
};
pub use ork_graph::{RegionId, WeightId};
pub use priority::Priority;
pub use report::{
    BackendState, BackendStatus, BackendWork, Candidate, ClientStatus, DeclineCount, Declined,
    Explanation, Facts, GraphReport, MemoryStatus, Modelled, OpReport, OperatorProfile, Redone,
    SelfTestReport, SelfTestStep, Status, TacticProfile, TestOutcome,
};
pub use socket::{Socket, WaitPolicy};
pub use text::plain_text;

/// The newest version of the protocol. A daemon serves every version up to its own.
pub const VERSION: u32 = 1;

/// Where the daemon listens unless `ORK_SOCKET` says otherwise.
pub const DEFAULT_SOCKET: &str = "/run/ork/ork.sock";

/// The most operations in one batch.
pub const MAX_BATCH_OPS: usize = 1024;

/// The most expert and row ids in one batch.
pub const MAX_BATCH_IDS: usize = 1 << 22;

/// The most bytes of a weight in one `write`: room for the longest row.
pub const MAX_CHUNK_BYTES: usize = 4 * ork_tensor::MAX_K;

/// Defaults are left out, since every field costs time on the hot path.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
