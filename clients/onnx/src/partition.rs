//! A group of claimed nodes, which ONNX Runtime runs as one.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context as _, Result};

use crate::abi::Context;
use crate::model::{Model, ValueId};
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
        })
    }
}

impl<'a> Run<'a> {
    pub fn input(self, value: ValueId) -> Result<Tensor<'a>> {
        let name = &self.partition.model.values[value].name;
        let index = self.partition.inputs.get(&value);
        self.context.input(*index.with_context(|| format!("no step computes {name:?}"))?)
    }
}
