//! What must hold for any input. The fuzzers and the seeded tests in `tests/daemon` share it.

mod choices;
pub mod frames;
pub mod graphs;
pub mod mailbox;
pub mod requests;
