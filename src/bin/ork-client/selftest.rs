//! `ork-client selftest`: one report that a board's owner can send back.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use ork_client::{Backend, Client, Precision, SelfTestReport, TestOutcome, WeightSpec, WeightType};
use ork_protocol::plain_text;
use serde::Serialize;

use crate::args::{Global, Route, Selftest};
use crate::bench::{self, Case, Results, Timing, USUAL_M, USUAL_WIDTH};
use crate::layer_timing::{LayerTiming, QWEN3};
use crate::machine::{Clock, Machine, Memory, Temperature};
use crate::output;
use crate::service::{Service, status_once_the_npu_is_found};

const TIME_PER_PRODUCT: Duration = Duration::from_millis(250);
/// Where the report of an NPU's first test goes, unless `--report` says.
const REPORT_FILE: &str = "ork-selftest.json";
const FIRST_CONTACT: &str = "\
this NPU has not passed a self-test yet, so the disks are synced, and it starts with small jobs on one core
if the board freezes, cycle its power and run this again: the step that froze it will be left out";

#[derive(Serialize)]
struct Report {
    passed: bool,
    /// The daemon's release.
    version: String,
    /// The NPU's own SoC, which a container does not hide; otherwise the board's profile.
    soc: String,
    /// The NPU's kernel driver and its version.
    driver: Option<String>,
    /// The NPU is simulated, and `soc` and `driver` with it.
    simulated: bool,
    model: Option<String>,
    compatible: Vec<String>,
    kernel: Option<String>,
    memory: Option<Memory>,
    threads: usize,
    /// Clocks and temperatures are read last, while the board is still warm.
    clocks: Vec<Clock>,
    temperatures: Vec<Temperature>,
    backends: Vec<SelfTestReport>,
    timings: Vec<Timing>,
    /// Only on a real NPU.
    layer: Option<LayerTiming>,
    /// Why a benchmark shape has no timing.
    declines: Vec<String>,
    failures: Vec<String>,
}

pub fn run(global: &Global, args: &Selftest) -> Result<()> {
    let service = Service::connect(global)?;
    let before = status_once_the_npu_is_found(&service.client)?;
    let is_first_contact = (before.backends.iter())
        .any(|it| it.awaits_selftest && args.backend.is_none_or(|named| named == it.name));
    if is_first_contact {
        FIRST_CONTACT.lines().for_each(output::complain);
    }
    let backends = test_with_progress(&service, args.backend, is_first_contact)?;
    let report_file = args.report.as_deref().or(is_first_contact.then_some(Path::new(REPORT_FILE)));

    let timed: Vec<Backend> = match args.backend {
        _ if args.no_timings => vec![],
        Some(named) if backends.iter().all(|report| report.outcome == TestOutcome::Passed) => {
            vec![named]
        }
        Some(_) => vec![],
        None => bench::serving_backends(&service)?.collect(),
    };
    let Results { timings, declines, mut failures } = time_usual_shapes(&service.client, &timed)?;
    let is_real_npu = |report: &SelfTestReport| report.backend == Backend::Npu && !report.simulated;
    let layer = (timed.contains(&Backend::Npu) && backends.iter().any(is_real_npu))
        .then(|| LayerTiming::measure(&service.client, QWEN3))
        .and_then(|it| {
            it.map_err(|why| failures.push(format!("a layer on the NPU: {why:#}"))).ok()
        });

    // A backend that the machine does not have is a failure only if it was asked for.
    let is_fine = |report: &SelfTestReport| {
        report.outcome == TestOutcome::Passed
            || (report.outcome == TestOutcome::Unavailable && args.backend.is_none())
    };
    let (machine, status) = (Machine::at("/"), service.client.status()?);
    let npu = status.backends.iter().find(|backend| backend.name == Backend::Npu);
    let npu_fact = |name| npu?.facts.get(name).cloned();
    let report = Report {
        passed: backends.iter().all(is_fine) && failures.is_empty(),
        version: status.version,
        soc: npu_fact("soc").unwrap_or(status.board),
        driver: npu_fact("driver"),
        simulated: npu.is_some_and(|npu| npu.simulated),
        model: machine.model(),
        compatible: machine.compatible(),
        kernel: machine.kernel(),
        memory: machine.memory(),
        threads: status.threads,
        clocks: machine.clocks(),
        temperatures: machine.temperatures(),
        backends,
        timings,
        layer,
        declines,
        failures,
    };
    output::report(global.json, &report, text)?;
    if let Some(path) = report_file {
        let text = serde_json::to_string_pretty(&report)? + "\n";
        let file = path.display();
        match fs::write(path, text).with_context(|| format!("cannot write {file}")) {
            Ok(()) => output::complain(format!(
                "the report is in {file}; please send it to Ork's authors"
            )),
            Err(error) if args.report.is_some() => return Err(error),
            Err(error) => output::complain(error),
        }
    }
    ensure!(report.passed, "the self-test did not pass: `ork-client doctor` may know the cure");
    Ok(())
}

/// Shows the running step on a terminal. In a first contact each step also gets a line that stays,
/// since a screen or a log is all that is left of a board that freezes.
fn test_with_progress(
    service: &Service,
    backend: Option<Backend>,
    is_first_contact: bool,
) -> Result<Vec<SelfTestReport>> {
    // The test runs without progress if the daemon has no room for a second session.
    let watcher = service.connect_again().ok();
    let watch = || watcher.as_ref()?.status().ok();
    let progress = output::progress(None, "checking each backend against known answers");
    thread::scope(|scope| {
        let (test, mut shown) =
            (scope.spawn(|| service.client.request_self_test(backend, true)), None);
        while let Some(status) = watch().filter(|_| !test.is_finished()) {
            let step = status.backends.iter().find_map(|backend| {
                Some(format!("{}: {}", backend.name, backend.facts.get("self_test_step")?))
            });
            if let Some(step) = step.filter(|step| shown.as_ref() != Some(step)) {
                progress.set_message(plain_text(&step));
                if is_first_contact {
                    progress.suspend(|| output::complain(&step));
                }
                shown = Some(step);
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(test.join().expect("the client library does not panic")?)
    })
}

fn time_usual_shapes(client: &Client, backends: &[Backend]) -> Result<Results> {
    let route = |&backend| Route { backend: Some(backend), precision: Precision::Auto };
    let routes: Vec<_> = backends.iter().map(route).collect();
    let mut cases = vec![];
    for ty in [WeightType::I8, WeightType::F16].into_iter().filter(|_| !routes.is_empty()) {
        let spec = WeightSpec::new(ty, USUAL_WIDTH, USUAL_WIDTH)?;
        cases.push(Case { spec, tensor: None, ms: USUAL_M.into() });
    }
    bench::time_all(client, &cases, &routes, TIME_PER_PRODUCT)
}

fn text(report: &Report) -> String {
    let line = |text: String| plain_text(text.trim_end()) + "\n";
    let Report { version, soc, .. } = report;
    let kernel = report.kernel.as_deref().unwrap_or("unknown");
    let label = if report.simulated { " (simulated)" } else { "" };
    let mut text = line(format!("Ork {version}, board {soc}{label}, Linux {kernel}"));
    for backend in &report.backends {
        let name = output::backend(backend.backend, backend.simulated);
        let detail = backend.reason.as_ref().unwrap_or(&backend.device);
        text += "\n";
        text += &line(format!("{name}: {}: {detail}", backend.outcome));
        for step in &backend.steps {
            text += &line(format!("  {:7}  {}  {}", step.outcome, step.name, step.detail));
        }
        text += &output::facts(&backend.facts);
    }
    if !report.timings.is_empty() {
        text += "\n";
        text += &bench::table(&report.timings);
    }
    text.extend(report.layer.iter().map(LayerTiming::text).map(line));
    text.extend(report.declines.iter().chain(&report.failures).cloned().map(line));
    text
}
