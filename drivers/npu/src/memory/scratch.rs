//! The buffers that carry one job's operands, and then the next job's.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::Fault;
use parking_lot::Mutex;

use super::no_memory;
use crate::kernel::{Buffer, Window};

const SMALLEST: usize = 16 << 10;
/// Before a new buffer is made, idle ones beyond this are freed, largest first.
const IDLE_BYTES: usize = 64 << 20;
/// A layer's jobs have many sizes, and the next layer needs them all again. So buffers that were taken
/// this lately may be kept up to a higher limit.
const RECENT: Duration = Duration::from_secs(2);
const RECENTLY_TAKEN_BYTES: usize = 256 << 20;

/// The CPU and the NPU never write to the same buffer, or a sync could lose one's writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Activations, programs, and attention's keys and values.
    Input,
    Output,
}

pub struct Scratch {
    windows: Vec<Arc<dyn Window>>,
    /// Whether a sync costs in proportion to the whole buffer, so that small jobs want small ones.
    pub syncs_whole_buffers: bool,
    kept: Mutex<Vec<Kept>>,
}

struct Kept {
    window: usize,
    role: Role,
    buffer: Arc<Buffer>,
    taken: Instant,
}

impl Kept {
    /// Its size, if no job holds it. One that failed holds on until the NPU has recovered.
    fn idle_bytes(&mut self) -> Option<usize> {
        Arc::get_mut(&mut self.buffer).map(|buffer| buffer.len())
    }
}

impl Scratch {
    pub fn new(windows: &[Arc<dyn Window>], syncs_whole_buffers: bool) -> Self {
        Self { windows: windows.to_vec(), syncs_whole_buffers, kept: Mutex::default() }
    }

    /// A buffer of at least `bytes`, which is the caller's until every clone is dropped.
    pub fn take(&self, window: usize, role: Role, bytes: usize) -> Result<Arc<Buffer>, Fault> {
        let power = bytes.next_power_of_two().max(SMALLEST);
        let (size, largest) = match self.syncs_whole_buffers {
            true => (
                bytes.next_multiple_of(power / 8).max(SMALLEST),
                (bytes + bytes / 2).max(2 * SMALLEST),
            ),
            false => (power, usize::MAX),
        };
        let mut kept = self.kept.lock();
        let reuse = |kept: &mut Vec<Kept>, largest: usize| {
            let alike = kept.iter_mut().filter(|kept| (kept.window, kept.role) == (window, role));
            let mut idle = alike.filter_map(|kept| Some((kept.idle_bytes()?, kept)));
            let (_, kept) = idle.find(|(len, _)| (bytes..=largest).contains(len))?;
            kept.taken = Instant::now();
            Some(kept.buffer.clone())
        };
        if let Some(buffer) = reuse(&mut kept, largest) {
            return Ok(buffer);
        }

        let mut idle = 0;
        kept.retain_mut(|kept| {
            kept.idle_bytes().is_none_or(|len| {
                idle += len;
                idle <= if kept.taken.elapsed() < RECENT {
                    RECENTLY_TAKEN_BYTES
                } else {
                    IDLE_BYTES
                }
            })
        });
        let buffer = match Buffer::new(&self.windows[window], size) {
            Ok(buffer) => Arc::new(buffer),
            // A buffer that is slow to sync is better than none.
            Err(error) => {
                return reuse(&mut kept, usize::MAX).ok_or_else(|| no_memory(size, &error));
            }
        };
        // In order of size, so that the first that fits is the best.
        let place = kept.partition_point(|kept| kept.buffer.len() < size);
        kept.insert(place, Kept { window, role, buffer: buffer.clone(), taken: Instant::now() });
        Ok(buffer)
    }
}
