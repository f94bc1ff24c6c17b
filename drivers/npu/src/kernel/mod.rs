//! The two kernel drivers behind one interface. Nothing above this module makes a system call.

mod abi;
mod buffer;
mod descriptor;
mod discover;
pub mod dma_buf;
mod open;
mod rknpu;
mod rocket;

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

pub use buffer::{Buffer, PAGE, Window};
pub use discover::{KernelDriver, Location, boot_id, clocks, locate, power_off_time, release};
pub use open::{may_be_usable, open};

use crate::program::Iova;

/// How long a kernel is given to finish a job. Jobs are planned for a small part of it.
const JOB_TIMEOUT: Duration = Duration::from_secs(2);

/// How a job's chains reach their cores on the vendor kernel. On mainline each has its own file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// One submit names all the cores, as Rockchip's runtime does.
    Together,
    /// Each core gets a submit of its own, as the open drivers do.
    EachCore,
}

impl Start {
    /// A submit for the second or third core alone corrupts the kernel if it fails while it waits
    /// for that core. It waits for three timeouts, so those are long.
    pub fn timeout(self) -> Duration {
        if self == Self::Together { JOB_TIMEOUT } else { 3 * JOB_TIMEOUT }
    }
}

/// What opening the NPU found out.
#[derive(Clone, Debug)]
pub struct Identity {
    pub location: Location,
    /// The kernel driver's major, minor and patch numbers.
    pub version: [i32; 3],
    pub clock_hz: f64,
    pub has_iommu: bool,
}

/// The programs that one core runs in one job, and the buffers that they touch.
#[derive(Clone)]
pub struct Chain {
    pub programs: Vec<Iova>,
    /// The length of each program, with its trailer.
    pub words: usize,
    /// Each buffer once.
    pub reads: Vec<Arc<Buffer>>,
    pub writes: Arc<Buffer>,
}

/// Why the kernel did not complete a job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("an NPU job timed out (ETIMEDOUT), and the kernel reset the NPU")]
    TimedOut,
    #[error(
        "the kernel dropped an NPU job (EINVAL): another program may have reset the NPU or kept it busy"
    )]
    Dropped,
    #[error("an NPU job timed out, and the kernel has not given it back")]
    Overdue,
    #[error("the kernel has no memory for an NPU job")]
    NoMemory,
    #[error("the kernel refused an NPU job: {0}")]
    Refused(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ENOMEM) => Self::NoMemory,
            _ => Self::Refused(error.to_string()),
        }
    }
}

/// An open NPU.
pub trait Device: Send + Sync {
    fn identity(&self) -> &Identity;

    /// One for all cores on the vendor driver, and one for each core on mainline.
    fn windows(&self) -> &[Arc<dyn Window>];

    /// Runs one job, each chain on a core of its own, and waits for it. Returns the NPU's time if
    /// the kernel tells it.
    ///
    /// # Safety
    /// Each program has passed its checks, has been flushed, and touches only its chain's buffers.
    /// After a failure, those are kept until [`Device::is_done_with`] agrees.
    unsafe fn execute(&self, chains: &[Chain], start: Start) -> Result<Option<Duration>, Failure>;

    /// Whether a job that failed has left the NPU.
    fn is_done_with(&self, _chains: &[Chain]) -> bool {
        true
    }

    /// Waits until a job may safely follow whatever came before, be it a reset or another process.
    fn settle(&self) -> Result<(), Failure> {
        Ok(())
    }

    /// Maps `len` bytes of a dma-buf into the first window.
    fn import(&self, _dma_buf: RawFd, _len: usize) -> io::Result<Buffer> {
        Err(io::Error::other("the mainline driver cannot import a dma-buf"))
    }
}
