//! `ork-client bench`: times products on random weights or on a model's own.

mod check;
mod measure;
mod plot;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ork_client::{Backend, BackendState, Client, ErrorKind, WeightSpec, WeightType};
use ork_files::{Model, Unusable};

use self::measure::Subject;
pub use self::measure::{Timing, input_type};
use crate::args::{Bench, Global, Route, Shape};
use crate::service::Service;
use crate::{operands, output, wrong_usage};

/// One token, and a prompt.
pub const USUAL_M: [usize; 2] = [1, 512];
/// K and N of the usual weight.
pub const USUAL_WIDTH: usize = 2048;
const USUAL_TYPES: [WeightType; 4] =
    [WeightType::I8, WeightType::F16, WeightType::Q8_0, WeightType::Q4_0];

/// A weight, and the values of M to time it at.
pub struct Case<'a> {
    pub spec: WeightSpec,
    /// Its name and blocks, unless it is random.
    pub tensor: Option<(&'a str, &'a [u8])>,
    pub ms: Vec<usize>,
}

/// What a run of cases gave.
#[derive(Default)]
pub struct Results {
    pub timings: Vec<Timing>,
    /// Products that a named backend does not take.
    pub declines: Vec<String>,
    /// Wrong results and device faults.
    pub failures: Vec<String>,
}

pub fn run(global: &Global, args: &Bench) -> Result<()> {
    let model = args.model.as_deref().map(Model::open).transpose()?;
    let mut cases = model.as_ref().map_or_else(|| random_cases(args), model_cases)?;
    for case in &mut cases {
        if !args.m.is_empty() {
            case.ms = args.m.clone();
        } else if args.plot.is_some() {
            case.ms = sweep(case.ms.iter().copied().max().unwrap_or(1));
        }
    }
    if let Some(plot) = &args.plot {
        operands::protect(args.model.as_deref(), plot)?;
    }

    let service = Service::with_threads(global, args.threads.map(usize::from))?;
    // A device that is starting takes cores from the timings, and cannot be chosen yet.
    service.settled_status(Duration::from_secs(10))?;
    let routes = match (args.route.backend, &args.plot) {
        (None, Some(_)) => serving_backends(&service)?
            .map(|backend| Route { backend: Some(backend), ..args.route })
            .collect(),
        _ => vec![args.route],
    };
    let Results { timings, declines, failures } =
        time_all(&service.client, &cases, &routes, args.seconds)?;

    declines.iter().chain(&failures).for_each(output::complain);
    output::report(global.json, &timings, |timings| table(timings))?;
    if let Some(path) = args.plot.as_ref().filter(|_| !timings.is_empty()) {
        let svg = plot::svg(&title(args.model.as_deref(), &cases), &timings);
        fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))?;
    }
    // A sweep tries every backend, so a decline there is only a gap in a curve.
    let failed = failures.len() + if args.route.backend.is_some() { declines.len() } else { 0 };
    ensure!(failed == 0, "{failed} of {} products failed", failed + timings.len());
    Ok(())
}

/// The backends that the router may choose unasked, once they have started.
pub fn serving_backends(service: &Service) -> Result<impl Iterator<Item = Backend>> {
    let backends = service.settled_status(Duration::from_secs(60))?.backends.into_iter();
    Ok(backends
        .filter(|it| it.state == BackendState::Ready && it.reason.is_none())
        .map(|it| it.name))
}

/// Times each case on each route, for `budget` apiece.
pub fn time_all(
    client: &Client,
    cases: &[Case],
    routes: &[Route],
    budget: Duration,
) -> Result<Results> {
    let products = cases.iter().map(|case| case.ms.len() * routes.len()).sum();
    let (progress, mut results) = (output::progress(Some(products), ""), Results::default());
    for Case { spec, tensor, ms } in cases {
        progress.set_message(format!("loading {spec}"));
        let subject = Subject::load(client, *spec, *tensor)?;
        for (&route, &m) in routes.iter().flat_map(|route| ms.iter().map(move |m| (route, m))) {
            let product = format!("{} {}", spec.ty, output::dimensions(&[m, spec.k, spec.n]));
            progress.set_message(format!("timing {product}"));
            match subject.time(m, route, budget) {
                Ok(timing) => results.timings.push(timing),
                Err(error) => match error.downcast_ref().map(ork_client::Error::kind) {
                    Some(ErrorKind::Disconnected) => return Err(error),
                    Some(ErrorKind::Declined) => {
                        results.declines.push(format!("{product}: {error}"))
                    }
                    _ => results.failures.push(format!("{product}: {error}")),
                },
            }
            progress.inc(1);
        }
    }
    Ok(results)
}

fn random_cases(args: &Bench) -> Result<Vec<Case<'static>>> {
    let usual = USUAL_M.map(|m| Shape { m, k: USUAL_WIDTH, n: USUAL_WIDTH });
    let shapes = if args.shape.is_empty() { &usual[..] } else { &args.shape };
    let types = if args.types.is_empty() { &USUAL_TYPES[..] } else { &args.types };
    let mut cases = vec![];
    for &ty in types {
        for shapes in shapes.chunk_by(|a, b| (a.k, a.n) == (b.k, b.n)) {
            let Shape { k, n, .. } = shapes[0];
            if args.types.is_empty() && !k.is_multiple_of(ty.block_weights()) {
                continue;
            }
            let spec = WeightSpec::new(ty, n, k).map_err(wrong_usage)?;
            cases.push(Case { spec, tensor: None, ms: shapes.iter().map(|it| it.m).collect() });
        }
    }
    Ok(cases)
}

/// The first weight of each type and shape. A stack of experts gives its first expert.
fn model_cases(model: &Model) -> Result<Vec<Case<'_>>> {
    let (mut cases, mut left_out) = (Vec::<Case>::new(), BTreeSet::new());
    for tensor in model.tensors() {
        match tensor.usable() {
            Ok(weight) => {
                let spec = WeightSpec::new(weight.spec.ty, weight.spec.n, weight.spec.k)?;
                if cases.iter().all(|case| case.spec != spec) {
                    let tensor = Some((tensor.name.as_str(), &weight.bytes[..spec.bytes()]));
                    cases.push(Case { spec, tensor, ms: USUAL_M.into() });
                }
            }
            Err(Unusable::NotAMatrix) => {}
            Err(cause) => drop(left_out.insert(format!("a tensor is left out: {cause}"))),
        }
    }
    left_out.iter().for_each(output::complain);
    ensure!(!cases.is_empty(), "the file has no weight that Ork can use: see `ork-client inspect`");
    Ok(cases)
}

/// Powers of two, and `largest` itself. A single row would draw no curve, so it means a prompt.
fn sweep(largest: usize) -> Vec<usize> {
    let largest = if largest == 1 { USUAL_M[1] } else { largest };
    (0..).map(|power| 1 << power).take_while(|&m| m < largest).chain([largest]).collect()
}

fn title(model: Option<&Path>, cases: &[Case]) -> String {
    match (model.and_then(Path::file_name), cases) {
        (Some(name), _) => format!("{}, one weight of each shape", name.display()),
        (None, [Case { spec, .. }]) => format!("{}, K = {}, N = {}", spec.ty, spec.k, spec.n),
        (None, _) => format!("{} weights together", cases.len()),
    }
}

pub fn table(timings: &[Timing]) -> String {
    let rows = timings.iter().map(|timing| {
        let Timing { m, k, n, ty, seconds, .. } = *timing;
        [
            output::dimensions(&[m, k, n]),
            ty.to_string(),
            timing.backend_label(),
            timing.tactic.clone(),
            output::seconds(seconds),
            timing.device_seconds.map(output::seconds).unwrap_or("-".into()),
            format!("{:.1}", timing.operations() / seconds / 1e9),
            format!("{:.1}", (n * ty.row_bytes(k)) as f64 / seconds / 1e9),
            if timing.error == 0.0 { "exact".into() } else { format!("{:.1e}", timing.error) },
        ]
    });
    let headings =
        [">MxKxN", "TYPE", "BACKEND", "TACTIC", ">TIME", ">ON DEVICE", ">GOP/s", ">GB/s", ">ERROR"];
    output::table(headings, rows) + output::simulation_note(timings.iter().any(|it| it.simulated))
}
