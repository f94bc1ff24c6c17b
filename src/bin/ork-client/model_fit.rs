//! How much of a model file Ork takes, and where that would run. `explain` and `inspect` show it.

use anyhow::Result;
use ork_client::WeightSpec;
use ork_files::{Model, Tensor};
use ork_plugin::{NpuFit, Placement, percentage};
use serde::Serialize;

use crate::args::Route;
use crate::output::{bytes, ratio};
use crate::service::Service;

#[derive(Serialize)]
pub struct ModelFit {
    /// The size of its files.
    bytes: usize,
    /// That of the matrices that Ork has kernels and room for.
    taken_bytes: usize,
    /// The second over the first.
    share: f64,
    /// Matrices that the daemon's `limits.memory` has no room for.
    over_budget_bytes: usize,
    /// Absent without a daemon.
    #[serde(flatten)]
    placement: Option<Placement>,
}

impl ModelFit {
    /// Without a daemon, only the types and shapes count.
    pub fn of(model: &Model, service: Option<&Service>, route: Route) -> Result<Self> {
        let status = service.map(Service::status).transpose()?;
        let budget = status.map_or(usize::MAX, |status| status.memory.budget_bytes);
        let (mut taken, mut taken_bytes, mut over_budget_bytes) = (Vec::new(), 0, 0);
        for matrix in matrices(model) {
            if taken_bytes + matrix.bytes() <= budget {
                taken_bytes += matrix.bytes();
                taken.push(matrix);
            } else {
                over_budget_bytes += matrix.bytes();
            }
        }
        let route = ork_plugin::Route { backend: route.backend, precision: route.precision };
        let placement =
            service.map(|service| Placement::of(&service.client, &taken, route)).transpose()?;
        let (bytes, share) = (model.bytes(), ratio(taken_bytes as f64, model.bytes() as f64));
        Ok(Self { bytes, taken_bytes, share, over_budget_bytes, placement })
    }

    pub fn text(&self) -> String {
        let (share, taken, whole) =
            (percentage(self.share), bytes(self.taken_bytes), bytes(self.bytes));
        let mut lines =
            vec![format!("Ork takes {share} of the model's bytes: {taken} of {whole}.")];
        if self.over_budget_bytes > 0 {
            let rest = bytes(self.over_budget_bytes);
            lines.push(format!("The daemon's limits.memory has no room for {rest} more."));
        }
        match &self.placement {
            _ if self.taken_bytes == 0 => {}
            Some(placement) => {
                lines.extend([npu_line(placement), format!("By estimate, {placement}.")])
            }
            None => lines
                .push("To see where they would run, start the daemon or add --standalone.".into()),
        }
        lines.join("\n") + "\n"
    }
}

/// The matrices that a model multiplies by. One that has an output matrix of its own only looks tokens
/// up in its embedding, and llama.cpp does that itself.
fn matrices(model: &Model) -> impl Iterator<Item = WeightSpec> {
    let has_output = model.tensor("output.weight").is_ok();
    let is_looked_up = move |tensor: &&Tensor| has_output && tensor.name == "token_embd.weight";
    model
        .tensors()
        .iter()
        .filter(move |it| !is_looked_up(it))
        .filter_map(|it| Some(it.usable().ok()?.spec))
}

fn npu_line(Placement { npu, simulated, .. }: &Placement) -> String {
    let Some(NpuFit { needed_bytes, room_bytes, fits }) = npu else {
        return "No NPU is in service; --simulate rk3588 shows how they would fit that one.".into();
    };
    let (needed, room) = (bytes(*needed_bytes), bytes(*room_bytes));
    let verdict = if *fits { "fit" } else { "do not all fit" };
    let label = if *simulated { "simulated " } else { "" };
    format!("They {verdict} the {label}NPU: its copies take {needed}, and it has room for {room}.")
}
