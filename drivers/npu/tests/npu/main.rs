//! The NPU driver, from its command words up to whole products on the simulated kernels.

mod conformance;
mod programs;
mod rig;
