//! `ork-client explain`: how each backend would run a shape, or where a model would run. Nothing is
//! loaded or run.

use anyhow::Result;
use ork_client::{Backend, Candidate, Declined, Explanation, WeightSpec};
use ork_files::Model;
use serde::Serialize;

use crate::args::{Explain, Global, Shape};
use crate::model_fit::ModelFit;
use crate::service::Service;
use crate::{bench, output, wrong_usage};

#[derive(Serialize)]
struct Report {
    /// The router's choice, if it has one.
    backend: Option<Backend>,
    tactic: Option<String>,
    candidates: Vec<Candidate>,
    declined: Vec<Declined>,
}

pub fn run(global: &Global, args: &Explain) -> Result<()> {
    let Some((shape, ty)) = args.shape.zip(args.ty) else {
        let model = Model::open(args.model.as_ref().expect("clap requires one or the other"))?;
        let fit = ModelFit::of(&model, Some(&Service::connect(global)?), args.route)?;
        return output::report(global.json, &fit, ModelFit::text);
    };
    let Shape { m, k, n } = shape;
    let spec = WeightSpec::new(ty, n, k).map_err(wrong_usage)?;
    let service = Service::connect(global)?;
    // Waits a moment for a private daemon's GPU.
    service.status()?;
    let Explanation { mut candidates, mut declined, .. } =
        service.client.explain(spec, m, bench::input_type(spec), args.route.precision)?;
    let named = args.route.backend;
    if let Some(named) = named {
        candidates.retain(|candidate| candidate.backend == named);
        declined.retain(|decline| decline.backend == named);
    }
    let choice = candidates.iter().find(|candidate| named.is_some() || !candidate.only_by_name);
    let (backend, tactic) = choice.map(|choice| (choice.backend, choice.tactic.clone())).unzip();
    output::report(global.json, &Report { backend, tactic, candidates, declined }, text)
}

fn text(report: &Report) -> String {
    let chosen = report.candidates.iter().position(|it| report.backend == Some(it.backend));
    let plan = |(index, candidate): (usize, &Candidate)| {
        let Candidate { backend, tactic, simulated, copy_bytes, .. } = candidate;
        let role = match candidate.only_by_name {
            _ if chosen == Some(index) => "chosen",
            _ if report.candidates[..index].iter().any(|it| it.backend == *backend) => {
                "while it has no copy of the weight"
            }
            true => "only when named",
            false => "fallback",
        };
        let (backend, time) =
            (output::backend(*backend, *simulated), output::seconds(candidate.seconds));
        let mut text = format!("{backend}: {tactic}, estimated at {time} ({role})\n");
        if *copy_bytes > 0 {
            text += &format!("  copy of the weight: {}\n", output::bytes(*copy_bytes));
        }
        text + &output::facts(&candidate.facts)
    };
    report.candidates.iter().enumerate().map(plan).collect::<String>()
        + &output::declines(&report.declined)
}
