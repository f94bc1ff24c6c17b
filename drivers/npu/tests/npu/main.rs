//! The NPU driver, from its command words up to whole products on the simulated kernels.

mod accuracy;
mod attention;
mod checksums;
mod conformance;
mod cores;
mod discovery;
mod dma_buf;
mod faults;
mod first_contact;
mod hangs;
mod memory;
mod products;
mod programs;
mod real;
mod rig;
mod self_test;
mod soundness;
mod traps;
mod waiting;
