//! The buffers that carry one job's operands, and then the next job's.

use std::sync::Arc;

use ork_driver_api::Fault;
use parking_lot::Mutex;

use super::no_memory;
use crate::kernel::{Buffer, Window};

const SMALLEST: usize = 16 << 10;
/// Idle buffers beyond this are freed, largest first.
const IDLE_BYTES: usize = 64 << 20;

/// The CPU and the NPU never write to the same buffer, or a sync could lose one's writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Activations and programs.
    Input,
    Output,
}

pub struct Scratch {
    windows: Vec<Arc<dyn Window>>,
    /// Whether a sync costs in proportion to the whole buffer, so that small jobs want small ones.
    syncs_whole_buffers: bool,
    kept: Mutex<Vec<Kept>>,
}

struct Kept {
    window: usize,
    role: Role,
    buffer: Arc<Buffer>,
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
        let size = bytes.next_power_of_two().max(SMALLEST);
        let largest = if self.syncs_whole_buffers { 2 * size } else { usize::MAX };
        let mut kept = self.kept.lock();
        let alike = kept.iter_mut().filter(|kept| (kept.window, kept.role) == (window, role));
        let mut fitting = alike.filter_map(|kept| Some((kept.idle_bytes()?, kept)));
        if let Some((_, kept)) = fitting.find(|(len, _)| (bytes..=largest).contains(len)) {
            return Ok(kept.buffer.clone());
        }

        let mut idle = 0;
        kept.retain_mut(|kept| {
            kept.idle_bytes().is_none_or(|len| {
                idle += len;
                idle <= IDLE_BYTES
            })
        });
        let buffer = Buffer::new(&self.windows[window], size);
        let buffer = Arc::new(buffer.map_err(|error| no_memory(size, &error))?);
        // In order of size, so that the first that fits is the best.
        let place = kept.partition_point(|kept| kept.buffer.len() < size);
        kept.insert(place, Kept { window, role, buffer: buffer.clone() });
        Ok(buffer)
    }
}
