//! The NPU driver, from its command words up to whole products on the simulated kernels.

mod accuracy;
mod conformance;
mod discovery;
mod dma_buf;
mod faults;
mod first_contact;
mod ladder;
mod memory;
mod products;
mod programs;
mod real;
mod rig;
