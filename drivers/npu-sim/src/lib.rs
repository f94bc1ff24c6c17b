//! A simulated Rockchip board: a register-level NPU under stand-ins for both kernel drivers.
//!
//! A [`Board`] takes Linux's place below the real driver, and answers in three ways: with the
//! kernel's errno, with a [`Violation`] where a real board would crash or compute rubbish, and with
//! the faults that a test [injects](Board::inject).
//!
//! It is never told a product's shape and shares no encoder or struct with the driver, or their
//! mistakes would cancel out. Both come from the same public descriptions of the hardware, though,
//! so passing here is not validation on a board. Job times are modelled.
//!
//! ```
//! use ork_linux::Syscalls;
//! use ork_npu_sim::{Board, Check};
//!
//! let board = Board::new("rk3588".parse()?);
//! board.open("/dev/dri/renderD129".as_ref())?;
//! board.assert_clean();
//!
//! board.open("/dev/dri/card1".as_ref())?;
//! assert_eq!(board.violations()[0].check, Check::WrongNode);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bare;
mod board;
mod counters;
mod defect;
mod injection;
mod kernel;
mod memory;
mod npu;
mod profile;
mod sysfs;
mod violation;

pub use bare::BareNpu;
pub use board::Board;
pub use counters::{Counters, DmaBufSyncs};
pub use defect::{Symptom, Trigger};
pub use injection::Injection;
pub use kernel::dma_buf;
pub use profile::{Profile, UnknownProfile};
pub use violation::{Check, Violation};
