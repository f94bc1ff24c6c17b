//! What ONNX Runtime runs in a partition's place.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;

use crate::abi::Context;
use crate::fallback::Fallback;
use crate::model::count_operators;
use crate::partition::{Partition, Run};
use crate::session;

pub struct FusedNode {
    partition: Partition,
    fallback: Fallback,
}

impl FusedNode {
    pub fn new(partition: Partition) -> Self {
        Self { partition, fallback: Fallback::default() }
    }

    /// Computes the outputs: on the daemon if it can, and otherwise with ONNX Runtime's own code.
    pub fn compute(&self, context: &Context) -> Result<()> {
        let run = Run { partition: &self.partition, context };
        let on_daemon = || {
            // A bug in the plug-in must not cost the program its result either.
            let result = catch_unwind(AssertUnwindSafe(|| session::lock().compute(run)));
            result.unwrap_or(Ok(false))
        };
        if context.with_threads_asleep(on_daemon)? {
            return Ok(());
        }
        session::counts().add_declined(&count_operators(self.partition.model.nodes.iter()));
        self.fallback.compute(run)
    }
}

impl Drop for FusedNode {
    fn drop(&mut self) {
        session::lock().release(self.partition.id);
    }
}
