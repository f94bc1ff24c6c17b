//! A small layer with a known result, which a device must get right before it gets any graph.
//!
//! The self-test checks the products. It leaves these shaders out, since most boards never use them.

use std::any::Any;
use std::collections::HashMap;

use ork_driver_api::{CheckedGraph, DeviceCopy, Fault, Host, Rounding, Supplies, Tensor};
use ork_graph::DataType::{self, F16, F32, I32};
use ork_graph::{
    Attention, Function, Gate, Graph, Layout, Memory, Norm, Operator, Pairing, RegionId, Rope,
    Softmax, View,
};
use ork_planner::temporary_uses;
use ork_tensor::{Precision, reference, synthetic};

use super::exchange::Run;
use super::mirrors::SessionMemory;
use super::record::Recorder;
use crate::engine::Engine;

const HEAD: usize = 64;
const HEADS: usize = 2;
/// Enough for the kernel on cooperative matrices.
const TOKENS: usize = 16;
/// Enough to be split.
const CELLS: usize = 160;
const REGION: RegionId = RegionId(0);

/// For graphs that have no weights, and whose memory no limit counts.
pub struct NoSupplies;

impl Supplies for NoSupplies {
    fn copy(&self, _: usize) -> &DeviceCopy {
        unreachable!("there is no product")
    }

    fn demands(&self, _: usize, _: Rounding, _: &Host) -> Result<Vec<f64>, Fault> {
        unreachable!("there is no product")
    }

    fn charge(&self, _: usize, _: bool) -> Result<Box<dyn Any + Send + Sync>, Fault> {
        Ok(Box::new(()))
    }
}

/// Whether the device's results are right.
pub fn check(engine: &Engine, host: &Host) -> Result<bool, Fault> {
    let (graph, mut bytes, results) = layer();
    let mut expected = HashMap::from([(REGION, bytes.clone())]);
    ork_reference::run(&graph, &mut expected, &HashMap::new()).expect("the graph is valid");

    let ids = Vec::from_iter((0..).take(TOKENS));
    let given_ids = graph.nodes.iter().map(|it| it.operator.index_input().map(|_| 0..TOKENS));
    let (nodes, uses) = (Vec::from_iter(0..graph.nodes.len()), &temporary_uses(&graph));
    let (weights, given_ids) = (&vec![None; nodes.len()], &Vec::from_iter(given_ids));
    let graph = CheckedGraph { graph: &graph, weights, given_ids, uses };
    let memory = &mut SessionMemory::default();
    let (replay, _) = Recorder::new(engine, &graph, &nodes, &NoSupplies)?.record(memory, host)?;
    let start = bytes.as_mut_ptr();
    let bind = |view: &View| Tensor::new(start.wrapping_add(view.offset), view.layout);
    // SAFETY: every view of the region lies in `bytes`.
    unsafe {
        replay.run(&Run { submissions: &engine.submissions, ids: &ids, bind: &bind, host }, memory)
    }?;
    Ok(results.iter().all(|view| {
        let [found, expected] =
            [&bytes, &expected[&REGION]].map(|it| ork_reference::read(view, it));
        reference::relative_error(&found, &expected) < Precision::High.tolerance()
    }))
}

/// The graph, its one region, and its results for all the tokens and for one.
fn layer() -> (Graph, Vec<u8>, [View; 2]) {
    let mut bytes = Vec::new();
    let mut store = |ty: DataType, sizes: &[usize]| {
        let layout = Layout::dense(ty, sizes);
        let view = View { memory: Memory::Region(REGION), offset: bytes.len(), layout };
        let numbers = synthetic::floats(layout.elements(), bytes.len() as u64).into_iter().zip(0..);
        let values =
            numbers.map(|(value, index)| if ty == I32 { index.into() } else { value.into() });
        bytes.resize(view.bytes().end, 0);
        ork_reference::write(&view, &mut bytes, &Vec::from_iter(values));
        view
    };
    let sizes = [HEAD, HEADS, TOKENS];
    let (x, cache) = (store(F32, &sizes), store(F16, &[HEAD * HEADS, CELLS]));
    let (positions, mask) = (store(I32, &[TOKENS]), store(F16, &[CELLS, TOKENS]));
    let results = [TOKENS, 1].map(|tokens| store(F32, &[HEAD, HEADS, tokens]));

    let mut graph = Graph::default();
    let normal = graph.compute(Operator::Norm { kind: Norm::Rms, epsilon: 1e-6 }, &[x], &sizes);
    let gated = graph.compute(Operator::Gate(Gate::Plain(Function::Silu)), &[normal, x], &sizes);
    let q = graph.compute(
        Operator::Rope(Rope::plain(HEAD, Pairing::Halves, 1e4)),
        &[gated, positions],
        &sizes,
    );
    graph.add(Operator::Scatter, &[q.reshaped(&[HEAD * HEADS, TOKENS]), positions], cache);
    let keys = cache.reshaped(&[HEAD, HEADS, CELLS]).transposed(1, 2);
    let softmax = Softmax { scale: 0.125, alibi: 0.0, has_mask: true, has_sinks: false };
    for y in results {
        let tokens = 0..y.layout.sizes[2];
        let inputs = [q.transposed(1, 2).part(1, tokens.clone()), keys, keys, mask.part(1, tokens)];
        graph.add(Operator::Attention(Attention { softmax, cap: 0.0, backend: None }), &inputs, y);
    }
    (graph, bytes, results)
}
