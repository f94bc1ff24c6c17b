//! The driver for the RK3588's NPU.

pub mod program;
