//! Runs a program, step by step.
//!
//! [`Executor::run`] gives each view an address (`bindings`), and copies the lists of ids that a client
//! could change meanwhile (`indices`). [`Run::step`] then sends each step one of three ways: row operators
//! to `rows`, products to `product_step`, and attention to `attention`. Each waits for its processor in `turns`.
//!
//! Two shortcuts take several steps at once. `gpu` keeps them in a GPU's own memory. `banded` has the NPU
//! multiply some tokens while the CPU prepares the next.

mod arena;
mod attention;
mod band_pipeline;
mod banded;
mod bindings;
mod calls;
mod gpu;
mod indices;
mod pass;
mod product;
mod product_step;
mod redo;
mod rows;
mod timeline;
mod turns;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use arena::Arena;
use bindings::{Bindings, Fusion};
use gpu::GpuSession;
use indices::Indices;
use ork_driver_api::{Fault, Inline, Pacer};
use ork_graph::Operator;
use ork_planner::{Chain, Segment, Step};
use ork_protocol::{BackendWork, GraphId, GraphReport, OpReport, Priority, Refusal, RegionId};
use ork_tensor::Backend;
use product_step::Pending;
use rows::ChainRunner;
pub use turns::Control;
use turns::Turns;

use super::Failure;
use super::core_choice::CoreChoice;
use super::handles::Handles;
use super::program::Program;
use super::region::Region;
use crate::peer::Peer;
use crate::profile::Profile;
use crate::quota::Limit;
use crate::router::Router;
use crate::scheduler::SessionAccount;
use crate::service::Service;

/// What a session keeps between runs.
pub struct Executor<'a> {
    service: &'a Service,
    peer: &'a Peer,
    account: Arc<SessionAccount>,
    router: Router<'a>,
    arena: Arena,
    core_choice: CoreChoice,
    pub gpu: GpuSession,
}

pub struct RunOptions<'r> {
    pub control: Option<Control<'r>>,
    /// The core on which the client waits, if that is known.
    pub client_core: Option<usize>,
    pub origin: Origin<'r>,
}

/// The request that a program comes from.
pub enum Origin<'r> {
    Batch(&'r mut Reports),
    /// The client has listed its changes to the `tracked` regions.
    Graph {
        graph: GraphId,
        tracked: Vec<RegionId>,
    },
}

/// How each product ran.
pub struct Reports {
    pub by_node: Vec<Option<OpReport>>,
    /// Whether each should list why other backends did not run it.
    pub declines: bool,
}

/// Why a run did not reach its end.
pub enum Halt {
    /// The client asked for that.
    Stopped,
    BadIndex {
        node: usize,
        cause: String,
    },
    Failed(Failure),
}

impl From<Refusal> for Halt {
    fn from(refusal: Refusal) -> Self {
        Self::Failed(refusal.into())
    }
}

/// One run. What `'a` borrows lasts for the session.
struct Run<'r, 'a> {
    service: &'a Service,
    peer: &'a Peer,
    router: &'r mut Router<'a>,
    gpu: &'r mut GpuSession,
    handles: &'r Handles<'r>,
    program: &'r Program,
    bindings: &'r Bindings<'r>,
    turns: Turns<'r>,
    reports: Option<&'r mut Reports>,
    summary: GraphReport,
    profile: Profile,
    /// A failed device may still write to the arena.
    has_lost_arena: &'r mut bool,
}

impl<'a> Executor<'a> {
    pub fn new(service: &'a Service, peer: &'a Peer, priority: Priority) -> Self {
        Self {
            service,
            peer,
            account: SessionAccount::new(peer.id, Arc::clone(&peer.user.account), priority),
            router: Router::new(service, peer.id),
            arena: Arena::default(),
            core_choice: CoreChoice::default(),
            gpu: GpuSession::default(),
        }
    }

    pub fn grow_arena(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.arena.grow(bytes, self.service, self.peer)
    }

    pub fn shrink_arena(&mut self, bytes: usize) {
        self.arena.shrink(bytes);
    }

    pub fn run(
        &mut self,
        program: &Program,
        handles: &Handles,
        RunOptions { control, client_core, origin }: RunOptions,
    ) -> Result<GraphReport, Halt> {
        let Self { service, peer, .. } = *self;
        let (mut reports, graph, tracked) = match origin {
            Origin::Batch(reports) => (Some(reports), None, Vec::new()),
            Origin::Graph { graph, tracked } => (None, Some(graph), tracked),
        };
        for (region, _) in program.regions.iter().filter(|(id, _)| !tracked.contains(id)) {
            self.gpu.forget(*region, 0..usize::MAX);
        }
        let regions = program.regions.iter().map(|&(region, _)| handles.region(region));
        let regions: Vec<&Region> = regions.collect::<Result<_, _>>()?;
        let mut products = program.graph.nodes.iter().filter_map(|node| node.operator.product());
        products.try_for_each(|product| handles.weight(product.weight).map(drop))?;
        // Another session may have registered the same memory, and lost it to a failed device.
        service.retired_memory.check(regions.iter().map(|region| region.memory_id()))?;
        let limit =
            Limit::Count("limits.per_user.queued_work", service.limits().per_user.queued_work);
        let _queued = peer.user.queued_work.charge(program.work, limit)?;
        self.grow_arena(program.plan.arena_bytes)?;

        // A sync covers a whole dma-buf and takes about 80 µs for each megabyte, so it is done once
        // for a run, however many operands lie in it.
        regions.iter().for_each(|region| region.acquire());
        let bindings = Bindings::new(program, &regions, &self.arena);
        let mut indices = Indices::of_client(program, &bindings, service)?;
        for scatter in &program.sparse_scatters {
            scatter.charge(&program.graph, indices.of(scatter.node), handles)?;
        }

        if let Some(reports) = &mut reports {
            reports.by_node.resize(program.graph.nodes.len(), None);
        }
        self.core_choice.move_to_clients_core(&service.cpu, client_core, program.work);
        let mut has_lost_arena = false;
        let run = Run {
            service,
            peer,
            router: &mut self.router,
            gpu: &mut self.gpu,
            handles,
            program,
            bindings: &bindings,
            turns: Turns::new(service, peer, &self.account, control),
            reports,
            summary: GraphReport { steps: program.plan.steps.len(), ..GraphReport::default() },
            profile: Profile::default(),
            has_lost_arena: &mut has_lost_arena,
        };
        let result = run.complete(graph, &mut indices);
        let written =
            regions.iter().zip(&program.regions).filter(|(_, (_, is_written))| *is_written);
        written.for_each(|(region, _)| region.publish());
        if has_lost_arena {
            self.arena.abandon();
        }
        result
    }
}

impl<'r, 'a: 'r> Run<'r, 'a> {
    fn complete(
        mut self,
        graph: Option<GraphId>,
        indices: &mut Indices,
    ) -> Result<GraphReport, Halt> {
        let result = match graph {
            Some(graph) => self.with_offloads(graph, indices),
            None => self.steps(0..self.program.plan.steps.len(), indices),
        };
        self.service.profile.lock().add(&self.profile);
        result.map(|()| GraphReport { modelled: self.modelled(), ..self.summary })
    }

    /// Runs steps in the host's memory.
    fn steps(&mut self, steps: Range<usize>, indices: &mut Indices) -> Result<(), Halt> {
        let (plan, mut index) = (&self.program.plan, steps.start);
        self.gpu.forget_outputs(&self.program.graph, &plan.steps[steps.clone()]);
        let is_within = |it: &&Segment| steps.start <= it.steps.start && it.steps.end <= steps.end;
        let mut segments = plan.segments.iter().filter(is_within).peekable();
        while let Some(step) = plan.steps[..steps.end].get(index) {
            if let Some(segment) = segments.next_if(|segment| segment.steps.start == index) {
                self.segment(segment, indices)?;
                index = segment.steps.end;
            } else {
                indices.copy_computed(index, step, self.bindings)?;
                let products = self.route_all(step.products(), indices)?;
                self.step(index, products, indices)?;
                index += 1;
            }
        }
        Ok(())
    }

    /// Runs a whole step, whose products have been routed.
    fn step(
        &mut self,
        index: usize,
        products: Vec<Pending<'_, 'a>>,
        indices: &Indices,
    ) -> Result<(), Halt> {
        self.turns.begin_step(self.program.plan.commit == Some(index))?;
        match &self.program.plan.steps[index] {
            Step::Rows(chain) => self.chain(chain, indices),
            Step::Products { source, .. } => self.products(source.as_ref(), products, indices),
            &Step::Single(node) => match self.program.graph.nodes[node].operator {
                Operator::Attention(parameters) => self.attention(node, parameters, indices),
                _ => {
                    self.put_single_on_timeline(node);
                    self.single(node, indices)
                }
            },
        }
    }

    fn runner<'c>(&self, chain: &'c Chain, indices: &'c Indices) -> ChainRunner<'c>
    where
        'r: 'c,
    {
        ChainRunner::new(chain, self.program, self.bindings, indices, self.service.operators)
    }

    /// Runs a chain whose results, apart from those that are fused away, are stored whole.
    fn chain(&mut self, chain: &Chain, indices: &Indices) -> Result<(), Halt> {
        let runner = self.runner(chain, indices);
        // Of rows that are scattered to one place the last must win, which takes a single thread.
        let must_keep_order = chain.nodes.iter().any(|&node| indices.has_repeats(node));
        let busy = self.turns.on_cpu(|mut host| {
            if must_keep_order {
                host.workers = &Inline;
            }
            Ok(runner.run(&mut Pacer::new(&host))?)
        })?;
        self.count_chain(chain, busy, false);
        self.put_chain_on_timeline(chain, 1.0, |view| self.bindings.slot(view, false).is_none());
        Ok(())
    }

    fn count_chain(&mut self, chain: &Chain, busy: Duration, is_source: bool) {
        let Program { graph, costs, .. } = self.program;
        let total: f32 = chain.nodes.iter().map(|&node| costs[node].time).sum();
        for &node in &chain.nodes {
            let share = f64::from(costs[node].time / total);
            self.profile.count(costs[node].profile_row, busy.as_secs_f64() * share);
            self.summary.fused +=
                usize::from(self.bindings.slot(&graph.nodes[node].output, is_source).is_some());
        }
    }

    /// Runs a node whose kernel shares out its own work, on the CPU.
    fn single(&mut self, index: usize, indices: &Indices) -> Result<(), Halt> {
        let (service, operator) = (self.service, &self.program.graph.nodes[index].operator);
        let is_recurrence = matches!(operator, Operator::SsmScan | Operator::GatedDelta);
        let busy = self.turns.on_cpu(|host| {
            let pacer = &mut Pacer::new(&host);
            self.bindings.with_operands(
                index,
                indices.of(index),
                &Fusion::default(),
                |inputs, output| {
                    // SAFETY: the node was checked, its views are bound to memory that is borrowed for
                    // the run, and no other step is running.
                    unsafe {
                        match is_recurrence {
                            true => service
                                .operators
                                .run_recurrence(operator, inputs, output, pacer)?
                                .map_err(|bad| Fault::Device(bad.to_string())),
                            false => Ok(service.attention.run(operator, inputs, output, pacer)?),
                        }
                    }
                },
            )
        })?;
        let cost = self.program.costs[index];
        self.profile.count(cost.profile_row, busy.as_secs_f64());
        self.work_of(Backend::Cpu, false).arithmetic += cost.work as u64;
        service.processor(Backend::Cpu).counters.lock().other_arithmetic += 2.0 * cost.work as f64;
        Ok(())
    }

    fn work_of(&mut self, backend: Backend, simulated: bool) -> &mut BackendWork {
        let all = &mut self.summary.backends;
        let index = all.iter().position(|work| work.backend == backend).unwrap_or_else(|| {
            let (products, arithmetic, redone_rows, tactics) = Default::default();
            all.push(BackendWork {
                backend,
                products,
                arithmetic,
                redone_rows,
                tactics,
                simulated,
            });
            all.len() - 1
        });
        &mut all[index]
    }
}
