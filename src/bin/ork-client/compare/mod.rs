//! `ork-client compare`: a program's time with Ork and without.

mod llama_bench;
mod speedup;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use ork_client::Backend;
use ork_plugin::{REQUIRE_VARIABLE, percentage};
use ork_protocol::plain_text;
use serde::Serialize;
use strum::VariantNames;
use tempfile::NamedTempFile;

use self::llama_bench::Row;
use self::speedup::{Speedup, median};
use crate::args::{Compare, Global};
use crate::run::{Ending, Launched, Launcher, supervise};
use crate::service::suggest_standalone;
use crate::{output, wrong_usage};

/// How much of a failed program's standard error is shown.
const LOG_LINES: usize = 10;

#[derive(Serialize)]
struct Report {
    /// Of the whole time, which includes loading.
    #[serde(flatten)]
    ratio: Speedup,
    with_ork: Times,
    without_ork: Times,
    /// Empty unless the program is llama-bench.
    rows: Vec<Row>,
    /// Each backend's part of Ork's arithmetic in the last round. All are 0 if nothing ran there.
    shares: BTreeMap<String, f64>,
    simulated: bool,
}

#[derive(Serialize)]
struct Times {
    /// The median.
    seconds: f64,
    rounds: Vec<f64>,
}

/// The runs of one side so far.
#[derive(Default)]
struct Side {
    seconds: Vec<f64>,
    /// The standard error of each.
    logs: Vec<String>,
}

pub fn run(global: &Global, args: &Compare) -> Result<()> {
    if ["llama-server", "whisper-server"].iter().any(|it| Path::new(&args.program[0]).ends_with(it))
    {
        return Err(wrong_usage("a server never ends: compare llama-bench or whisper-cli instead"));
    }
    let program = llama_bench::with_report(&args.program);
    let launcher = Launcher::new(global, &args.launch, &program)?;
    let daemon = launcher.daemon.as_ref().map_err(suggest_standalone)?;
    let (mut with_ork, mut without_ork, mut last) = (Side::default(), Side::default(), None);
    // The sides swap places each round, so that a board that heats up slows both alike. Ork goes
    // first, so that reading the model from a slow disk never flatters it.
    let order = [true, false, false, true].into_iter().cycle().take(2 * usize::from(args.rounds));
    for (index, uses_ork) in order.enumerate() {
        let (side, label) =
            if uses_ork { (&mut with_ork, "with Ork") } else { (&mut without_ork, "without Ork") };
        let step = format!("round {} of {}, {label}", index / 2 + 1, args.rounds);
        let (log, progress) = (NamedTempFile::new()?, output::progress(None, &step));
        let ending = match uses_ork {
            true => {
                let log = log.reopen()?;
                &last.insert(launcher.run(|command| silence(command, log))?).ending
            }
            false => &run_without_ork(&program, log.reopen()?)?,
        };
        drop(progress);
        side.add(ending, log.path()).with_context(|| step.clone())?;
        output::complain(format!("{step}: {}", output::seconds(ending.elapsed.as_secs_f64())));
    }

    let last: Launched = last.expect("there is at least one round");
    if last.report.summary().is_none() {
        output::complain(launcher.summary(&last));
    }
    let report = Report {
        ratio: Speedup::of(&without_ork.seconds, &with_ork.seconds),
        rows: llama_bench::rows(&with_ork.logs, &without_ork.logs),
        with_ork: with_ork.times(),
        without_ork: without_ork.times(),
        shares: last.report.shares(),
        simulated: daemon.backends.iter().any(|backend| backend.simulated),
    };
    output::report(global.json, &report, text)?;
    if report.rows.iter().map(|row| &row.ratio).chain([&report.ratio]).any(Speedup::is_unsteady) {
        output::complain(
            "warning: the rounds differ widely; try again on an idle machine, or with more --rounds",
        );
    }
    Ok(())
}

impl Side {
    /// Fails unless the run ended well, since its time would mean nothing.
    fn add(&mut self, ending: &Ending, log: &Path) -> Result<()> {
        ensure!(!ending.was_interrupted, "interrupted");
        let log = String::from_utf8_lossy(&fs::read(log)?).into_owned();
        if !ending.status.success() {
            let lines = Vec::from_iter(log.lines());
            lines[lines.len().saturating_sub(LOG_LINES)..]
                .iter()
                .for_each(|it| eprintln!("{}", plain_text(it)));
            bail!("the program failed ({})", ending.status);
        }
        self.seconds.push(ending.elapsed.as_secs_f64());
        self.logs.push(log);
        Ok(())
    }

    fn times(&self) -> Times {
        Times { seconds: median(&self.seconds), rounds: self.seconds.clone() }
    }
}

/// A container's own environment may name the plug-in, and a program may call Ork by itself.
fn run_without_ork(program: &[OsString], log: File) -> io::Result<Ending> {
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).env("ORK_SOCKET", "/dev/null").env_remove(REQUIRE_VARIABLE);
    if env::var_os("GGML_BACKEND_PATH")
        .is_some_and(|path| path.to_string_lossy().ends_with("ork.so"))
    {
        command.env_remove("GGML_BACKEND_PATH");
    }
    silence(&mut command, log);
    supervise(command)
}

fn silence(command: &mut Command, log: File) {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
}

fn text(report: &Report) -> String {
    let row = |name: &str, without_ork: String, with_ork: String, ratio: &Speedup| {
        let [speedup, spread] = ratio.cells();
        [name.to_owned(), without_ork, with_ork, speedup, spread]
    };
    let rate = |rate: f64| format!("{rate:.1} t/s");
    let tests = report
        .rows
        .iter()
        .map(|it| row(&it.test, rate(it.without_ork), rate(it.with_ork), &it.ratio));
    let [without_ork, with_ork] =
        [&report.without_ork, &report.with_ork].map(|it| output::seconds(it.seconds));
    let rows = tests.chain([row("whole run", without_ork, with_ork, &report.ratio)]);
    let shares = Backend::VARIANTS
        .iter()
        .map(|&name| format!("{} on {name}", percentage(report.shares[name])));
    format!(
        "{}\nOrk's arithmetic: {}\n{}",
        output::table(["TEST", ">WITHOUT ORK", ">WITH ORK", ">SPEED-UP", "SPREAD"], rows),
        Vec::from_iter(shares).join(", "),
        output::simulation_note(report.simulated),
    )
}
