//! Syncing the CPU's cache with a job's buffers.
//!
//! The kernel goes through a range line by line, on the calling core, and for attention that would
//! be the host's largest cost. So the pool shares the ranges.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use ork_driver_api::Host;

use super::Engine;
use crate::kernel::{Buffer, PAGE};

/// A part of this size takes about 10 µs, which pays for its system call and for waking a thread.
const SMALLEST_PART: usize = 128 << 10;
/// The large cores of an RK3588.
const MOST_PARTS: usize = 4;

/// A buffer, and how many of its bytes are in use.
type Used<'b> = (&'b Buffer, usize);

impl Engine {
    /// Makes the CPU's writes visible to the NPU.
    pub fn flush<'b>(
        &self,
        buffers: impl Iterator<Item = Used<'b>>,
        host: &Host,
    ) -> io::Result<()> {
        self.sync(buffers, Buffer::flush, host)
    }

    /// Makes a finished job's writes visible to the CPU.
    pub(super) fn invalidate<'b>(
        &self,
        buffers: impl Iterator<Item = Used<'b>>,
        host: &Host,
    ) -> io::Result<()> {
        self.sync(buffers, Buffer::invalidate, host)
    }

    fn sync<'b>(
        &self,
        buffers: impl Iterator<Item = Used<'b>>,
        sync: fn(&Buffer, Range<usize>) -> io::Result<()>,
        host: &Host,
    ) -> io::Result<()> {
        let mut parts = Vec::new();
        for (buffer, bytes) in buffers {
            if self.scratch.syncs_whole_buffers {
                parts.push((buffer, 0..buffer.len()));
            } else {
                let size = bytes
                    .div_ceil((bytes / SMALLEST_PART).clamp(1, MOST_PARTS))
                    .next_multiple_of(PAGE);
                parts.extend(
                    (0..bytes).step_by(size).map(|start| (buffer, start..bytes.min(start + size))),
                );
            }
        }
        let sizes = parts.iter().map(|(_, range)| range.len());
        let (total, largest) = (sizes.clone().sum(), sizes.max().unwrap_or(0));
        if largest < SMALLEST_PART {
            host.timeline.inspect(|timeline| timeline.sync(total));
            return parts.into_iter().try_for_each(|(buffer, range)| sync(buffer, range));
        }
        host.timeline.inspect(|timeline| timeline.sync(largest));
        let failure = OnceLock::new();
        host.workers.run(parts.len(), &|part| {
            if let Err(error) = sync(parts[part].0, parts[part].1.clone()) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
