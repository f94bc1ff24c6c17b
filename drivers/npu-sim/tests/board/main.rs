//! The stand-ins, driven with raw ioctls by a minimal driver that is made to misbehave.

mod abi;
mod checks;
mod driver;
mod faults;
mod program;
