//! What the daemon holds for one partition: its weights, its other constants and recent graphs.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use ork_client::graph::Graph;
use ork_client::{Client, ErrorKind, GraphReport, PreparedGraph, Region, Weight};

use crate::model::{MOST_NUMBERS, ValueId};
use crate::partition::Run;
use crate::tensor::Type;
use crate::transfers::{ALIGNMENT, Transfers};
use crate::translate::{Handles, translate};

/// Preparing a graph can cost all that a short sentence gains, and each length has its own. But
/// their nodes count against the user's quota, so the partitions share this many: a sixteenth of it.
const KEPT_NODES: usize = 8192;
/// The graphs that each partition keeps: at least the first number, and at most the second.
const KEPT_GRAPHS: (usize, usize) = (8, 64);
/// The exchange region is sparse, so only what is used of it takes memory.
const LEAST_EXCHANGE_BYTES: usize = 16 << 20;

pub struct Resident {
    /// The most recently used comes first. These are dropped before what they name.
    translations: VecDeque<Translation>,
    weights: BTreeMap<ValueId, Weight>,
    constants: Region,
    constant_offsets: BTreeMap<ValueId, usize>,
}

/// A translation, for runs with one [`key`].
struct Translation {
    key: Vec<u8>,
    /// There is none if all outputs follow from the shapes.
    graph: Option<PreparedGraph>,
    nodes: usize,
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
        Ok(Self { translations: VecDeque::new(), weights, constants, constant_offsets })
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
        self.translations.retain(|translation| translation.exchange_bytes == exchange.size());
        let known = self
            .translations
            .iter()
            .position(|it| it.key == key && it.transfers.suit_masks_of(run));
        let translation = match known.and_then(|index| self.translations.remove(index)) {
            Some(translation) => translation,
            None => self.prepare(client, exchange, run, key)?,
        };
        self.translations.push_front(translation);
        let Translation { graph, transfers, .. } = &self.translations[0];
        transfers.copy_in(run, exchange.as_mut_slice())?;
        let report = graph.as_ref().map(|it| it.run(&[exchange, &self.constants])).transpose()?;
        transfers.copy_out(run, exchange.as_mut_slice())?;
        Ok(report)
    }

    /// Drops the oldest graphs beyond its share, as one of so many partitions.
    pub fn trim(&mut self, partitions: usize) {
        let nodes = self.translations.front().map_or(0, |translation| translation.nodes);
        self.translations.truncate(graphs_to_keep(nodes, partitions));
    }

    fn prepare(
        &mut self,
        client: &Client,
        exchange: &mut Region,
        run: Run,
        key: Vec<u8>,
    ) -> Result<Translation> {
        let constants = (self.constants.id(), &self.constant_offsets);
        loop {
            let handles = Handles { weights: &self.weights, constants, exchange: exchange.id() };
            let (graph, transfers) = translate(run, handles)?;
            if transfers.bytes <= exchange.size() {
                let nodes = graph.nodes.len();
                let graph = (nodes > 0).then(|| self.send_graph(client, &graph)).transpose()?;
                return Ok(Translation {
                    key,
                    graph,
                    nodes,
                    transfers,
                    exchange_bytes: exchange.size(),
                });
            }
            *exchange = client.sparse_region(transfers.bytes.saturating_mul(2))?;
        }
    }

    /// Graphs that are kept for later must not fill the quota against one that is needed.
    fn send_graph(&mut self, client: &Client, graph: &Graph) -> ork_client::Result<PreparedGraph> {
        match client.prepare(graph) {
            Err(error) if error.kind() == ErrorKind::Limit && !self.translations.is_empty() => {
                self.translations.clear();
                client.prepare(graph)
            }
            result => result,
        }
    }
}

fn graphs_to_keep(nodes: usize, partitions: usize) -> usize {
    (KEPT_NODES / (nodes * partitions).max(1)).clamp(KEPT_GRAPHS.0, KEPT_GRAPHS.1)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_encoder_keeps_many_lengths_and_a_decoders_layers_few() {
        assert_eq!(graphs_to_keep(136, 1), 60);
        assert_eq!(graphs_to_keep(35, 60), 8);
        assert_eq!(graphs_to_keep(0, 0), 64);
    }
}
