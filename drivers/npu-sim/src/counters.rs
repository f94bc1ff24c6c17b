//! What tests can read of a board's work.

use std::time::Duration;

/// What a board has been asked to do so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Attempts to open a device node of any kind.
    pub opens: usize,
    /// Submit requests.
    pub submits: usize,
    /// Those of `rknpu`, by their core mask.
    pub core_masks: [usize; 8],
    /// Programs in the jobs that were accepted.
    pub tasks: usize,
    /// Jobs that each core was given.
    pub core_jobs: [usize; 3],
    /// Bytes of weights that those programs stream.
    pub weight_bytes: usize,
    /// The sum of the jobs' modelled times.
    pub modelled_time: Duration,
    /// Cache syncs, one for each direction of a request.
    pub syncs: usize,
    /// Bytes that those syncs covered.
    pub synced_bytes: usize,
    /// Buffers created.
    pub creates: usize,
    /// Foreign dma-bufs mapped for the NPU.
    pub imports: usize,
    /// Resets, requested or after a timeout.
    pub resets: usize,
    /// Jobs that would have frozen the board. See [`Symptom::Freeze`](crate::Symptom::Freeze).
    pub freezes: usize,
    /// Bytes that are mapped for the NPU now.
    pub live_bytes: usize,
    /// Jobs that are queued or running now.
    pub jobs_in_flight: usize,
}

/// The sync requests for one dma-buf. On a board each covers the whole buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DmaBufSyncs {
    /// Requests to write the CPU's cache back.
    pub flushes: usize,
    /// Requests to drop it.
    pub invalidations: usize,
}
