//! `ork-client doctor`: what makes Ork slow or unavailable here, and the cure. It changes nothing.

mod daemon;
mod devices;
mod program;
mod tuning;

use anyhow::{Result, ensure};
use ork_protocol::plain_text;
use serde::Serialize;

use crate::args::{Doctor, Global};
use crate::machine::Machine;
use crate::output;

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Level {
    Ok,
    /// Worth knowing, but it costs little or cannot be helped.
    Note,
    /// Ork works, but more slowly than it could.
    Warning,
    /// Ork, or the NPU of a supported board, cannot be used.
    Problem,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    topic: String,
    detail: String,
    cure: Option<String>,
}

#[derive(Serialize)]
struct Report {
    findings: Vec<Finding>,
}

impl Finding {
    fn ok(topic: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { level: Level::Ok, topic: topic.into(), detail: detail.into(), cure: None }
    }

    fn note(topic: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { level: Level::Note, ..Self::ok(topic, detail) }
    }

    fn warning(
        topic: impl Into<String>,
        detail: impl Into<String>,
        cure: impl Into<String>,
    ) -> Self {
        Self { level: Level::Warning, cure: Some(cure.into()), ..Self::ok(topic, detail) }
    }

    fn problem(
        topic: impl Into<String>,
        detail: impl Into<String>,
        cure: impl Into<String>,
    ) -> Self {
        Self { level: Level::Problem, ..Self::warning(topic, detail, cure) }
    }
}

pub fn run(global: &Global, args: &Doctor) -> Result<()> {
    ensure!(args.sysroot.is_dir(), "--sysroot {} is not a folder", args.sysroot.display());
    let machine = Machine::at(&args.sysroot);
    let mut findings = devices::findings(&machine);
    let has_npu = findings.iter().any(|finding| finding.topic == devices::NPU_ACCESS);
    findings.extend(tuning::findings(&machine));
    findings.extend(daemon::findings(global, has_npu));
    findings.extend(args.program.iter().flat_map(|it| program::findings(it)));
    let problems = findings.iter().filter(|finding| finding.level == Level::Problem).count();
    output::report(global.json, &Report { findings }, text)?;
    ensure!(problems == 0, "found {problems} problem{}", if problems == 1 { "" } else { "s" });
    Ok(())
}

fn text(report: &Report) -> String {
    let entry = |Finding { level, topic, detail, cure }: &Finding| {
        let cure = cure.iter().map(|cure| format!("{:22}cure: {}\n", "", plain_text(cure)));
        format!("{level:9}{topic:13}{}\n{}", plain_text(detail), cure.collect::<String>())
    };
    report.findings.iter().map(entry).collect()
}
