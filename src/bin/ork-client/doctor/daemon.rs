//! What the daemon says of itself, if it answers.

use anyhow::Result;
use ork_client::{Backend, BackendState, BackendStatus, Status};

use super::Finding;
use crate::args::Global;
use crate::output;
use crate::service::Service;

const REPORT: &str = "run `ork-client selftest --json`, and send its output with a bug report";

/// `has_npu` says that sysfs shows an NPU which the daemon should be able to use.
pub fn findings(global: &Global, has_npu: bool) -> Vec<Finding> {
    match status(global) {
        Ok(status) => {
            let backends = status.backends.iter().map(|status| backend(status, has_npu));
            let settings = status.warnings.iter().map(|warning| {
                let (cause, cure) = cause_and_cure(warning).unwrap_or((warning, ""));
                Finding::warning("settings", cause, cure)
            });
            [release(&status), memory(&status)]
                .into_iter()
                .chain(settings)
                .chain(backends)
                .collect()
        }
        Err(error) => {
            let message = format!("{error:#}");
            let (cause, cure) = cause_and_cure(&message).unwrap_or((&message, "journalctl -u ork"));
            vec![Finding::problem("daemon", cause, cure)]
        }
    }
}

/// Ork's messages give the cure, if there is one, after a semicolon.
fn cause_and_cure(message: &str) -> Option<(&str, &str)> {
    message.split_once("; ")
}

fn status(global: &Global) -> Result<Status> {
    Service::connect(global)?.status()
}

fn release(Status { version, threads, .. }: &Status) -> Finding {
    let (state, own) = (format!("Ork {version}, {threads} CPU threads"), env!("CARGO_PKG_VERSION"));
    if version == own {
        Finding::ok("daemon", state)
    } else {
        let state = format!("{state}, but this client is {own}");
        Finding::warning("daemon", state, "sudo systemctl restart ork  # after an upgrade")
    }
}

fn memory(Status { memory, .. }: &Status) -> Finding {
    let held = memory.used_bytes.saturating_sub(memory.idle_bytes);
    let state = format!("{} of {} held", output::bytes(held), output::bytes(memory.budget_bytes));
    if held <= memory.budget_bytes / 20 * 19 {
        Finding::ok("budget", state)
    } else {
        let cure = "raise limits.memory in /etc/ork/ork.toml, or use a smaller model";
        Finding::warning("budget", state + "; further weights will be refused", cure)
    }
}

fn backend(status: &BackendStatus, has_npu: bool) -> Finding {
    let BackendStatus { name, state, faults, .. } = status;
    let topic = name.to_string();
    let device = format!("{}{}", status.device, if status.simulated { " (simulated)" } else { "" });
    match (state, &status.reason, &status.last_fault) {
        (BackendState::Ready, _, Some(fault)) => {
            let detail = format!("{device}: serving after {faults} faults, the latest: {fault}");
            Finding::warning(topic, detail, REPORT)
        }
        (BackendState::Ready, None, None) => {
            Finding::ok(topic, format!("{device}: passed its self-test"))
        }
        (BackendState::Ready, Some(reason), None) => {
            Finding::note(topic, format!("{device}: {reason}"))
        }
        (BackendState::Quarantined, reason, fault) => {
            let cause = reason.as_deref().or(fault.as_deref()).unwrap_or_default();
            let finding =
                if *name == Backend::Vulkan { Finding::warning } else { Finding::problem };
            finding(topic, format!("{device}: out of service: {cause}"), REPORT)
        }
        (_, Some(reason), _) => match cause_and_cure(reason) {
            Some((cause, cure)) if status.awaits_selftest => Finding::warning(topic, cause, cure),
            Some((cause, cure)) if *name == Backend::Npu && has_npu => {
                Finding::problem(topic, cause, cure)
            }
            _ => Finding::note(topic, format!("{state}: {reason}")),
        },
        (_, None, _) => Finding::note(topic, state.to_string()),
    }
}
