//! A group of claimed nodes, which ONNX Runtime runs as one.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context as _, Result};

use crate::abi::Context;
use crate::fallback::Fallback;
use crate::model::{Model, ValueId, count_operators};
use crate::session;
use crate::settings::Settings;
use crate::steps::{self, Step};
use crate::tensor::Tensor;

pub struct Partition {
    /// No other partition of this process has had it.
    pub id: u64,
    pub model: Model,
    pub steps: Vec<Step>,
    /// The place of each value among the fused node's inputs. Constants are inputs too.
    pub inputs: BTreeMap<ValueId, usize>,
    pub outputs: Vec<ValueId>,
    pub settings: Settings,
    fallback: Fallback,
}

/// One run of a partition.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub partition: &'a Partition,
    pub context: &'a Context,
}

impl Partition {
    pub fn new(
        mut model: Model,
        inputs: Vec<Option<ValueId>>,
        outputs: Vec<Option<ValueId>>,
        settings: Settings,
    ) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let inputs = inputs.into_iter().zip(0..).filter_map(|(it, index)| Some((it?, index)));
        let outputs: Vec<_> = Option::from_iter(outputs).context("an output has no name")?;
        outputs.iter().for_each(|&output| model.values[output].is_output = true);
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            steps: steps::find(&model),
            model,
            inputs: inputs.collect(),
            outputs,
            settings,
            fallback: Fallback::default(),
        })
    }

    /// Computes the outputs: on the daemon if it can, and otherwise with ONNX Runtime's own code.
    pub fn compute(&self, context: &Context) -> Result<()> {
        let run = Run { partition: self, context };
        let on_daemon = || {
            // A bug in the plug-in must not cost the program its result either.
            let result = catch_unwind(AssertUnwindSafe(|| session::lock().compute(run)));
            result.unwrap_or(Ok(false))
        };
        if context.with_threads_asleep(on_daemon)? {
            return Ok(());
        }
        session::counts().add_declined(&count_operators(self.model.nodes.iter()));
        self.fallback.compute(run)
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        session::lock().release(self.id);
    }
}

impl<'a> Run<'a> {
    pub fn input(self, value: ValueId) -> Result<Tensor<'a>> {
        let name = &self.partition.model.values[value].name;
        let index = self.partition.inputs.get(&value);
        self.context.input(*index.with_context(|| format!("no step computes {name:?}"))?)
    }
}
