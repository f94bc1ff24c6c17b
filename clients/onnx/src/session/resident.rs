//! What the daemon holds for one partition: its weights, its other constants and a few graphs.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use ork_client::{Client, GraphReport, PreparedGraph, Region, Weight};

use super::transfers::{ALIGNMENT, Transfers};
use crate::model::{MOST_NUMBERS, ValueId};
use crate::partition::Run;
use crate::tensor::Type;
use crate::translate::{Handles, translate};

/// Graphs count against the user's quota, and a new one takes well under a millisecond.
const MOST_GRAPHS: usize = 8;
/// The exchange region is sparse, so only what is used of it takes memory.
const LEAST_EXCHANGE_BYTES: usize = 16 << 20;

pub struct Resident {
    /// The most recently used comes first. These are dropped before what they name.
    jobs: VecDeque<Job>,
    weights: BTreeMap<ValueId, Weight>,
    constants: Region,
    constant_offsets: BTreeMap<ValueId, usize>,
}

/// A translation, for runs with one [`key`].
struct Job {
    key: Vec<u8>,
    /// There is none if all outputs follow from the shapes.
    graph: Option<PreparedGraph>,
    transfers: Transfers,
    /// That of the exchange region which the graph names. Each new one is larger.
    exchange_bytes: usize,
}

impl Resident {
    pub fn send(client: &Client, run: Run) -> Result<Self> {
        let (steps, values) = (&run.partition.steps, &run.partition.model.values);
        let weights = steps.iter().filter_map(|step| Some((step.outputs[0], step.weight()?)));
        let weights = weights.map(|(output, weight)| Ok((output, weight.send(client, run)?)));
        let weights = weights.collect::<Result<_>>()?;

        let (mut constant_offsets, mut bytes) = (BTreeMap::new(), 0);
        for id in steps.iter().flat_map(|step| step.reads()) {
            let value = &values[id];
            let is_large = value.is_constant && value.ty == Type::F32 && value.numbers.is_none();
            if is_large && !constant_offsets.contains_key(&id) {
                constant_offsets.insert(id, bytes);
                bytes += run.input(id)?.bytes.len().next_multiple_of(ALIGNMENT);
            }
        }
        let mut constants = client.region(bytes.max(ALIGNMENT))?;
        for (&id, &offset) in &constant_offsets {
            let source = run.input(id)?.bytes;
            constants.as_mut_slice()[offset..][..source.len()].copy_from_slice(source);
        }
        Ok(Self { jobs: VecDeque::new(), weights, constants, constant_offsets })
    }

    /// Computes a run's outputs. There is no report if that needed no call.
    pub fn compute(
        &mut self,
        client: &Client,
        exchange: &mut Option<Region>,
        run: Run,
    ) -> Result<Option<GraphReport>> {
        let exchange = match exchange {
            Some(exchange) => exchange,
            None => exchange.insert(client.sparse_region(LEAST_EXCHANGE_BYTES)?),
        };
        let key = key(run)?;
        self.jobs.retain(|job| job.exchange_bytes == exchange.size());
        let known =
            self.jobs.iter().position(|it| it.key == key && it.transfers.suit_masks_of(run));
        let job = match known.and_then(|index| self.jobs.remove(index)) {
            Some(job) => job,
            None => self.prepare(client, exchange, run, key)?,
        };
        self.jobs.push_front(job);
        let Job { graph, transfers, .. } = &self.jobs[0];
        transfers.copy_in(run, exchange.as_mut_slice())?;
        let report = graph.as_ref().map(|it| it.run(&[exchange, &self.constants])).transpose()?;
        transfers.copy_out(run, exchange.as_mut_slice())?;
        Ok(report)
    }

    fn prepare(
        &mut self,
        client: &Client,
        exchange: &mut Region,
        run: Run,
        key: Vec<u8>,
    ) -> Result<Job> {
        self.jobs.truncate(MOST_GRAPHS - 1);
        let constants = (self.constants.id(), &self.constant_offsets);
        loop {
            let handles = Handles { weights: &self.weights, constants, exchange: exchange.id() };
            let (graph, transfers) = translate(run, handles)?;
            if transfers.bytes <= exchange.size() {
                let graph =
                    (!graph.nodes.is_empty()).then(|| client.prepare(&graph)).transpose()?;
                return Ok(Job { key, graph, transfers, exchange_bytes: exchange.size() });
            }
            *exchange = client.sparse_region(transfers.bytes.saturating_mul(2))?;
        }
    }
}

/// All that a translation takes from a run: the inputs' shapes, and the inputs that are shapes.
fn key(run: Run) -> Result<Vec<u8>> {
    let mut key = Vec::new();
    for &value in run.partition.inputs.keys() {
        if !run.partition.model.values[value].is_constant {
            let tensor = run.input(value)?;
            key.extend(tensor.shape.len().to_ne_bytes());
            key.extend(bytemuck::cast_slice(&tensor.shape));
            if tensor.ty.is_index() && tensor.bytes.len() <= MOST_NUMBERS * tensor.ty.bytes() {
                key.extend(tensor.bytes);
            }
        }
    }
    Ok(key)
}
