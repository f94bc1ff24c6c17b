//! Where a model is likely to run, worked out before it does.
//!
//! The daemon decides product by product, and again whenever a device's health changes. This asks it
//! about each shape of matrix, and gives out each accelerator's memory in the model's own order.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fmt;

use ork_client::{
    Backend, BackendState, BackendStatus, Candidate, Client, ElementType, Result, Status,
    WeightSpec,
};
use serde::Serialize;

use crate::Route;

/// llama.cpp's default batch.
const PROMPT_TOKENS: usize = 512;
/// A matrix does not say how many of its experts a token uses. This many is usual.
const EXPERTS_IN_USE: usize = 8;

/// The part of the matrices' bytes that each backend multiplies by, from 0 to 1.
type Shares = BTreeMap<Backend, f64>;

/// Which backends will multiply by some matrices.
#[derive(Debug, Default, Serialize)]
pub struct Placement {
    /// For many tokens at once, or a picture, or a stretch of sound.
    pub prompts: Shares,
    /// For one token at a time.
    pub decoding: Shares,
    /// Absent unless an NPU is in service.
    pub npu: Option<NpuFit>,
    /// Backends that are still being tested, and may take over.
    pub starting: Vec<Backend>,
    /// The NPU is a simulated one.
    pub simulated: bool,
}

/// Whether the NPU can keep its own copy of every matrix. It converts the others for each call, or
/// leaves them to the CPU.
#[derive(Debug, Serialize)]
pub struct NpuFit {
    /// The size of those copies.
    pub needed_bytes: usize,
    /// The lesser of its address space and what the daemon's budget leaves.
    pub room_bytes: usize,
    /// The first is no more than the second.
    pub fits: bool,
}

/// Each matrix's bytes, and the backends' plans for it.
type Plans = Vec<(usize, Vec<Candidate>)>;

impl Placement {
    /// Asks the daemon. Nothing is loaded.
    pub fn of(client: &Client, matrices: &[WeightSpec], route: Route) -> Result<Self> {
        let status = client.status()?;
        let bytes = matrices.iter().map(WeightSpec::bytes).sum();
        let rooms = BTreeMap::from_iter(
            status.backends.iter().map(|it| (it.name, room(&status, it, bytes))),
        );
        let (for_prompts, for_decoding) =
            (plans(client, matrices, PROMPT_TOKENS, route)?, plans(client, matrices, 1, route)?);
        let shares = |plans: &Plans| match route.backend {
            Some(named) => Shares::from([(named, 1.0)]),
            None => share_out(plans, rooms.clone()),
        };
        let is_npu_ready =
            |it: &&BackendStatus| it.name == Backend::Npu && it.state == BackendState::Ready;
        let npu = status.backends.iter().find(is_npu_ready);
        let starting = status.backends.iter().filter(|it| it.state == BackendState::Starting);
        Ok(Self {
            prompts: shares(&for_prompts),
            decoding: shares(&for_decoding),
            npu: npu.map(|npu| NpuFit::of(&for_prompts, rooms[&npu.name])),
            starting: starting.filter(|_| route.backend.is_none()).map(|it| it.name).collect(),
            simulated: npu.is_some_and(|npu| npu.simulated),
        })
    }

    /// `npu`, or `npu (70%) and cpu (30%)`.
    fn describe(&self, shares: &Shares) -> String {
        let describe = |(&backend, &share): (&Backend, &f64)| {
            let label = if backend == Backend::Npu && self.simulated { "simulated " } else { "" };
            match shares.len() {
                1 => format!("{label}{backend}"),
                _ => format!("{label}{backend} ({})", percentage(share)),
            }
        };
        Vec::from_iter(shares.iter().map(describe)).join(" and ")
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [prompts, decoding] = [&self.prompts, &self.decoding].map(|it| self.describe(it));
        write!(f, "prompts will run on {prompts}, and decoding on {decoding}")?;
        self.starting.iter().try_for_each(|backend| write!(f, "; {backend} is still starting"))
    }
}

impl NpuFit {
    fn of(plans: &Plans, room_bytes: usize) -> Self {
        let on_npu = plans.iter().filter_map(|(_, plans)| {
            plans
                .iter()
                .filter(|plan| plan.backend == Backend::Npu)
                .map(|plan| plan.copy_bytes)
                .max()
        });
        let needed_bytes = on_npu.sum();
        Self { needed_bytes, room_bytes, fits: needed_bytes <= room_bytes }
    }
}

/// A share from 0 to 1 in whole percent. It says none or all only if that is exact.
pub fn percentage(share: f64) -> String {
    match format!("{:.0}%", 100.0 * share).as_str() {
        "0%" if share > 0.0 => "<1%".into(),
        "100%" if share < 1.0 => ">99%".into(),
        rounded => rounded.into(),
    }
}

/// The memory that a backend has for its copies, beside a model of this size.
fn room(status: &Status, backend: &BackendStatus, model_bytes: usize) -> usize {
    let on_host = status.memory.budget_bytes.saturating_sub(model_bytes);
    let on_device = backend.copy_capacity_bytes.unwrap_or(usize::MAX);
    if backend.has_own_memory { on_device } else { on_device.min(on_host) }
}

fn plans(client: &Client, matrices: &[WeightSpec], tokens: usize, route: Route) -> Result<Plans> {
    let mut known = HashMap::new();
    let plans_of = |&matrix: &WeightSpec| {
        if let Entry::Vacant(entry) = known.entry(matrix) {
            let rows = tokens * matrix.experts.min(EXPERTS_IN_USE);
            entry.insert(
                client.explain(matrix, rows, ElementType::F32, route.precision)?.candidates,
            );
        }
        Ok((matrix.bytes(), known[&matrix].clone()))
    };
    matrices.iter().map(plans_of).collect()
}

/// Gives each matrix to the quickest plan whose copy of it still has room.
fn share_out(plans: &Plans, mut rooms: BTreeMap<Backend, usize>) -> Shares {
    let (mut bytes_by_backend, mut total) = (BTreeMap::<Backend, usize>::new(), 0);
    let seconds = |plan: &Candidate| plan.seconds_in_graph.unwrap_or(plan.seconds);
    for (bytes, plans) in plans {
        let is_possible =
            |plan: &&Candidate| !plan.only_by_name && plan.copy_bytes <= rooms[&plan.backend];
        let best =
            plans.iter().filter(is_possible).min_by(|a, b| seconds(a).total_cmp(&seconds(b)));
        let (backend, copy_bytes) =
            best.map_or((Backend::Cpu, 0), |it| (it.backend, it.copy_bytes));
        rooms.entry(backend).and_modify(|room| *room -= copy_bytes);
        *bytes_by_backend.entry(backend).or_default() += bytes;
        total += bytes;
    }
    bytes_by_backend
        .into_iter()
        .map(|(backend, bytes)| (backend, bytes as f64 / total as f64))
        .collect()
}

#[test]
fn only_an_exact_share_is_shown_as_none_or_all() {
    assert_eq!(
        [0.0, 0.001, 0.416, 0.999, 1.0].map(percentage),
        ["0%", "<1%", "42%", ">99%", "100%"]
    );
}
