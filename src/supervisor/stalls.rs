//! Noticing an accelerator whose driver never returns.
//!
//! Drivers have deadlines of their own, but a call into a wedged kernel can outlast any. Leaving the
//! watchdog unanswered would have systemd kill the daemon, and a kill with a job in flight can
//! corrupt the kernel. So the device is quarantined, and the daemon carries on without it.

use std::time::Duration;

use ork_tensor::Backend;

use crate::service::Service;

/// How many times longer a self-test or the building of a copy may take, having no checkpoints.
const OUTSIDE_TURN_FACTOR: u32 = 5;

pub struct StallWatch {
    limit: Duration,
    /// How long each backend has been seen to make no progress.
    stalled: [Duration; 3],
}

impl StallWatch {
    /// A device counts as stuck after `limit` without reaching a checkpoint.
    pub fn new(limit: Duration) -> Self {
        Self { limit, stalled: Default::default() }
    }

    /// How long to wait before each check.
    pub fn interval(&self) -> Duration {
        (self.limit / 4).min(Duration::from_secs(2))
    }

    pub fn check(&mut self, service: &Service) {
        let interval = self.interval();
        for (processor, stalled) in service.processors.iter().zip(&mut self.stalled) {
            let (in_turn, outside_turn) =
                (processor.queue.stalled_for(), processor.time_outside_turn());
            // Time in which the whole daemon was stopped counts as one interval.
            *stalled = in_turn.max(outside_turn / OUTSIDE_TURN_FACTOR).min(*stalled + interval);
            // A driver that is still within its own deadline is not stuck, however long that is.
            let own_wait = processor.device().ok().and_then(|device| device.longest_wait);
            let limit = self.limit.max(own_wait.unwrap_or_default().saturating_mul(2));
            if *stalled < limit || processor.backend == Backend::Cpu {
                continue;
            }
            processor.declare_stuck(&format!("its driver has not returned for {limit:?}"));
            let session = match in_turn >= limit {
                true => processor.queue.revoke(),
                false => processor.session_outside_turn(),
            };
            if let Some(session) = session
                && let Some(peer) = service.peers.lock().get(&session)
            {
                peer.retire_outputs_and_hang_up(&service.retired_memory);
            }
        }
    }
}
