//! Cache syncs, whichever request asks for them.

use std::sync::Arc;

use super::Call;
use crate::memory::{Buffer, Span, overlap};
use crate::{Check, Injection};

impl Call<'_> {
    pub(super) fn sync_to_device(&mut self, buffer: &Arc<Buffer>, span: &Span) {
        if !self.count_sync(span, Injection::DropSyncsToDevice) {
            return;
        }
        let in_use = self.state.jobs.values().flat_map(|job| job.runs_in(buffer));
        let mut covered = in_use.filter_map(|run| overlap(run, span));
        if let Some(line) = covered.find_map(|run| buffer.first_dirty(&run)) {
            self.violate(Check::Race, format!("the CPU changed {line:#x} under a running job"));
        }
        buffer.sync_to_device(span);
    }

    pub(super) fn sync_from_device(&mut self, buffer: &Buffer, span: &Span) {
        if self.count_sync(span, Injection::DropSyncsFromDevice) {
            self.record.note(buffer.sync_from_device(span));
        }
    }

    /// Returns whether the sync takes effect.
    fn count_sync(&mut self, span: &Span, dropped_by: Injection) -> bool {
        self.state.counters.syncs += 1;
        self.state.counters.synced_bytes += span.len();
        !self.state.faults.has(dropped_by)
    }
}
