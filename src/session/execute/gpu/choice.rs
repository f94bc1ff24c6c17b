//! Which steps of a graph a GPU gets: each longest run that it can take, if that saves time.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ork_driver_api::{CheckedGraph, Decline, Recording, RunsGraphs};
use ork_graph::{DataType, Memory, Operator, View};
use ork_planner::{Crossing, Step, crossings, temporary_uses};

use crate::processor::Processor;
use crate::router::LONGEST_TEST;
use crate::session::execute::Run;
use crate::session::execute::indices::Indices;
use crate::session::program::Program;

const SLOWER: &str = "graph-slower";

#[derive(Default)]
pub struct Choice {
    /// [`Processor::changes`] when it was made.
    pub changes: u64,
    /// In order.
    pub offloads: Vec<Offload>,
    /// Why the GPU does not get all of the graph.
    pub decline: Option<Arc<Decline>>,
    /// When it was made, if that was for less than all of the GPU's memory.
    pub shortage: Option<Instant>,
}

pub struct Offload {
    pub steps: Range<usize>,
    pub nodes: Vec<usize>,
    /// The temporaries that other steps use too.
    pub shared_temporaries: BTreeSet<Memory>,
    /// A view of each memory that it writes for others.
    pub outputs: Vec<View>,
    /// For each run, by estimate.
    pub saves: Duration,
    /// A node names the GPU.
    pub is_named: bool,
    /// The GPU's memory that the graph needs up to its start, and up to its end.
    bytes: Range<usize>,
    pub recording: Option<Recording>,
    /// Why the last attempt failed, and when the next may be made.
    pub unsuited: Option<(Arc<Decline>, Instant)>,
}

/// What a driver is told of a program, beyond what that holds itself.
pub struct Tables {
    given_ids: Vec<Option<Range<usize>>>,
    uses: Vec<usize>,
}

/// A step that the GPU could take.
#[derive(Clone)]
struct Candidate {
    on_gpu: Duration,
    /// The GPU's memory that the graph needs up to its start, and up to its end.
    bytes: Range<usize>,
}

impl Offload {
    /// The room to plan for after it has been refused memory.
    pub fn smaller_room(&self) -> usize {
        self.bytes.start + self.bytes.len() / 4 * 3
    }
}

impl Tables {
    pub fn of(program: &Program) -> Self {
        let given = |node| {
            program
                .indices
                .of(node)
                .filter(|list| list.step.is_none())
                .map(|list| list.range.clone())
        };
        Self {
            given_ids: (0..program.graph.nodes.len()).map(given).collect(),
            uses: temporary_uses(&program.graph),
        }
    }

    pub fn with<'a>(&'a self, program: &'a Program) -> CheckedGraph<'a> {
        let Self { given_ids, uses } = self;
        CheckedGraph { graph: &program.graph, weights: &program.weights, given_ids, uses }
    }
}

impl<'r, 'a: 'r> Run<'r, 'a> {
    /// `room` limits the GPU's memory that the offloads need together.
    pub(super) fn choose(
        &mut self,
        processor: &Processor,
        room: Option<usize>,
        indices: &Indices,
    ) -> Choice {
        let program = self.program;
        let is_named =
            |node: &usize| program.graph.nodes[*node].operator.backend() == Some(processor.backend);
        let is_any_named = (0..program.graph.nodes.len()).any(|node| is_named(&node));
        if is_any_named {
            processor.open_for_named_request(Instant::now() + LONGEST_TEST);
        }
        let shortage = room.map(|_| Instant::now());
        let mut choice = Choice { changes: processor.changes(), shortage, ..Choice::default() };
        let Ok(device) = processor.device() else { return choice };
        let Some(graphs) = device.driver.graphs() else { return choice };
        let description = device.driver.describe();
        if description.only_by_name.is_some() && !is_any_named {
            return choice;
        }
        let on_host =
            Vec::from_iter(program.plan.steps.iter().map(|step| self.time_on_host(step, indices)));
        // Most boards' GPUs lose on the products alone, which is much quicker to find out.
        let shapes =
            (0..program.graph.nodes.len()).filter_map(|node| self.product_shape(node, indices));
        let products: Duration =
            shapes.filter_map(|(shape, calls)| Some(graphs.product_time(&shape)? * calls)).sum();
        if !is_any_named && products >= on_host.iter().sum() {
            return Choice { decline: Some(slower(products, on_host.iter().sum())), ..choice };
        }

        let tables = Tables::of(program);
        let room = room.or(description.copy_capacity).unwrap_or(usize::MAX);
        let (candidates, mut start) = (candidates(program, (processor, graphs), &tables, room), 0);
        let weigh = |steps: Range<usize>| {
            let taken: Vec<_> =
                candidates[steps.clone()].iter().cloned().collect::<Result<_, _>>()?;
            let (offload, copied) = offload_of(program, &tables, steps.clone(), &taken);
            let kernels: Duration = taken.iter().map(|step| step.on_gpu).sum();
            let on_gpu = kernels + graphs.transfer_time(copied);
            let on_host: Duration = on_host[steps].iter().sum();
            let (saves, is_named) =
                (on_host.saturating_sub(on_gpu), offload.nodes.iter().any(is_named));
            match &description.only_by_name {
                Some(why) if !is_named => Err(Arc::new(why.clone())),
                _ if !is_named && saves.is_zero() => Err(slower(on_gpu, on_host)),
                _ => Ok(Offload { saves, is_named, ..offload }),
            }
        };
        for alike in candidates.chunk_by(|a, b| a.is_ok() == b.is_ok()) {
            start += alike.len();
            match weigh(start - alike.len()..start) {
                Ok(offload) => choice.offloads.push(offload),
                // A run of steps that is too short to pay is the result of another decline.
                Err(why) if choice.decline.as_ref().is_none_or(|it| it.clause == SLOWER) => {
                    choice.decline = Some(why)
                }
                Err(_) => {}
            }
        }
        choice
    }
}

/// What the GPU would make of each step. It gets the first that fit its `room`, which for a model
/// is the first layers.
fn candidates(
    program: &Program,
    (processor, graphs): (&Processor, &dyn RunsGraphs),
    tables: &Tables,
    room: usize,
) -> Vec<Result<Candidate, Arc<Decline>>> {
    let (mut weights, mut used) = (HashSet::new(), 0);
    let candidate = |step: &Step| {
        let (nodes, start) = (Vec::from_iter(step.nodes()), used);
        let mut named =
            nodes.iter().filter_map(|&node| program.graph.nodes[node].operator.backend());
        if let Some(other) = named.find(|&backend| backend != processor.backend) {
            return Err(Decline::new("other-backend", format!("a node names the backend {other}")));
        }
        let on_gpu = graphs.estimate(&tables.with(program), &nodes)?;
        for &index in &nodes {
            let node = &program.graph.nodes[index];
            let is_new =
                node.operator.product().is_some_and(|product| weights.insert(product.weight));
            let copy =
                program.weights[index].filter(|_| is_new).and_then(|it| graphs.copy_need(it));
            let is_cache = node.operator == Operator::Scatter;
            used += copy.map_or(0, |need| need.bytes)
                + if is_cache { node.output.layout.span() } else { 0 };
        }
        match used <= room {
            true => Ok(Candidate { on_gpu, bytes: start..used }),
            false => Err(Decline::new(
                "graph-memory",
                "the GPU has room for only the first part of a graph",
            )),
        }
    };
    program.plan.steps.iter().map(candidate).map(|it| it.map_err(Arc::new)).collect()
}

/// Also returns the bytes that cross the bus in a usual run. Of what it reads in regions, f32 is
/// taken for an input, and anything else for a cache that the mirrors have.
fn offload_of(
    program: &Program,
    tables: &Tables,
    steps: Range<usize>,
    taken: &[Candidate],
) -> (Offload, usize) {
    let nodes = Vec::from_iter(program.plan.steps[steps.clone()].iter().flat_map(Step::nodes));
    let (mut shared_temporaries, mut outputs, mut copied) =
        (BTreeSet::new(), BTreeMap::new(), HashSet::new());
    let mut scattered = 0;
    for crossing in crossings(&program.graph, &tables.uses, &nodes) {
        let view = crossing.view(&program.graph);
        let is_temporary = matches!(view.memory, Memory::Temporary(_));
        shared_temporaries.extend(is_temporary.then_some(view.memory));
        match crossing {
            Crossing::Read(_) => {
                copied.extend((is_temporary || view.layout.ty == DataType::F32).then_some(view))
            }
            Crossing::Write(_) => copied.extend([view]),
            Crossing::Scatter(node) => {
                scattered += program.costs[node].work * view.layout.ty.block_bytes()
            }
        }
        if !matches!(crossing, Crossing::Read(_)) {
            outputs.insert(view.memory, view);
        }
    }
    let offload = Offload {
        steps,
        nodes,
        shared_temporaries,
        outputs: outputs.into_values().collect(),
        saves: Duration::ZERO,
        is_named: false,
        bytes: taken[0].bytes.start..taken[taken.len() - 1].bytes.end,
        recording: None,
        unsuited: None,
    };
    (offload, scattered + copied.iter().map(|view| view.layout.span()).sum::<usize>())
}

fn slower(on_gpu: Duration, on_host: Duration) -> Arc<Decline> {
    Decline::new(
        SLOWER,
        format!("steps that take about {on_host:.1?} would take {on_gpu:.1?} or more"),
    )
    .into()
}
