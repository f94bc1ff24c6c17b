//! `ork-client status`: the daemon's backends, clients and memory.

mod prometheus;

use anyhow::Result;
use ork_client::{BackendStatus, ClientStatus, Status};
use ork_plugin::percentage;
use ork_protocol::plain_text;

use crate::args::{self, Global};
use crate::output::{self, bytes};
use crate::service::Service;

pub fn run(global: &Global, args: &args::Status) -> Result<()> {
    let status = Service::connect(global)?.status()?;
    if args.prometheus {
        return output::print(&prometheus::metrics(&status));
    }
    output::report(global.json, &status, |status| {
        let text = summary(status) + &backends(status) + &notes(status) + &clients(status);
        if args.profile {
            text + &profile(status) + &operators(status) + &declines(status) + &passed_over(status)
        } else {
            text
        }
    })
}

/// Two lines on the daemon and its memory.
pub fn summary(status: &Status) -> String {
    let Status { version, board, threads, memory, .. } = status;
    let uptime = std::time::Duration::try_from_secs_f64(status.uptime_seconds).unwrap_or_default();
    format!(
        "Ork {version}, board {board}, {threads} CPU threads, up {}\n\
         Memory {} of {} ({} idle), weights {}, regions {}\n",
        indicatif::FormattedDuration(uptime),
        bytes(memory.used_bytes),
        bytes(memory.budget_bytes),
        bytes(memory.idle_bytes),
        memory.weights,
        bytes(memory.region_bytes),
    )
}

pub fn label(backend: &BackendStatus) -> String {
    output::backend(backend.name, backend.simulated)
}

fn backends(status: &Status) -> String {
    let rows = status.backends.iter().map(|backend| {
        let BackendStatus { state, ops, faults, fallbacks, device, .. } = backend;
        let [ops, faults, fallbacks] = [ops, faults, fallbacks].map(u64::to_string);
        let copies = bytes(backend.copy_bytes);
        let share = percentage(backend.arithmetic_share);
        [label(backend), state.to_string(), share, ops, faults, fallbacks, copies, device.clone()]
    });
    output::section(
        ["BACKEND", "STATE", ">SHARE", ">OPS", ">FAULTS", ">FALLBACKS", ">COPIES", "DEVICE"],
        rows,
    )
}

/// Why backends are not serving, their latest faults, and what is doubtful in the configuration.
pub fn notes(status: &Status) -> String {
    let notes =
        status.backends.iter().flat_map(|BackendStatus { name, reason, last_fault, .. }| {
            let fault = last_fault.iter().map(move |fault| format!("{name}'s last fault: {fault}"));
            reason.iter().map(move |reason| format!("{name}: {reason}")).chain(fault)
        });
    let notes = notes.chain(status.warnings.iter().map(|it| format!("configuration: {it}")));
    let notes: String = notes.map(|note| plain_text(&note) + "\n").collect();
    if notes.is_empty() { notes } else { format!("\n{notes}") }
}

/// A session's process, user and name.
pub fn identity(client: &ClientStatus) -> [String; 3] {
    match client.anonymous {
        true => ["-", "-", "(another user's)"].map(String::from),
        false => [client.pid.to_string(), client.uid.to_string(), client.name.clone()],
    }
}

fn clients(status: &Status) -> String {
    let rows = status.clients.iter().map(|client| {
        let [pid, uid, name] = identity(client);
        [
            pid,
            uid,
            client.priority.to_string(),
            client.ops.to_string(),
            output::seconds(client.busy_seconds),
            bytes(client.weight_bytes),
            name,
        ]
    });
    output::section([">PID", ">UID", "PRIORITY", ">OPS", ">BUSY", ">WEIGHTS", "CLIENT"], rows)
}

fn profile(status: &Status) -> String {
    let mut tactics: Vec<_> = (status.backends.iter())
        .flat_map(|backend| backend.tactics.iter().map(move |tactic| (backend, tactic)))
        .collect();
    tactics.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    let total: f64 = tactics.iter().map(|(_, tactic)| tactic.seconds).sum();
    let rows = tactics.iter().map(|(backend, tactic)| {
        [
            label(backend),
            tactic.tactic.clone(),
            tactic.calls.to_string(),
            output::seconds(tactic.seconds),
            format!("{:.1}%", 100.0 * output::ratio(tactic.seconds, total)),
            output::seconds(tactic.device_seconds),
            format!("{:.1}", output::ratio(tactic.arithmetic / 1e9, tactic.seconds)),
            tactic.rows.to_string(),
            tactic.redone_rows.to_string(),
        ]
    });
    let headings = [
        "BACKEND",
        "TACTIC",
        ">CALLS",
        ">TIME",
        ">SHARE",
        ">ON DEVICE",
        ">GOP/s",
        ">ROWS",
        ">REDONE",
    ];
    let simulated = tactics.iter().any(|(backend, _)| backend.simulated);
    output::section(headings, rows) + output::simulation_note(simulated)
}

fn operators(status: &Status) -> String {
    let mut operators = Vec::from_iter(&status.operators);
    operators.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let total: f64 = operators.iter().map(|it| it.seconds).sum();
    let rows = operators.iter().map(|it| {
        let share = format!("{:.1}%", 100.0 * output::ratio(it.seconds, total));
        [plain_text(&it.operator), it.calls.to_string(), output::seconds(it.seconds), share]
    });
    output::section(["OPERATOR", ">CALLS", ">TIME", ">SHARE"], rows)
}

/// Work that went to another backend.
fn declines(status: &Status) -> String {
    output::section(["DECLINED", "CLAUSE", ">COUNT", "LATEST"], clauses(status, false))
}

/// Work that a backend did, but not with its first choice of tactic.
fn passed_over(status: &Status) -> String {
    output::section(["RAN ANOTHER TACTIC", "BECAUSE", ">COUNT", "LATEST"], clauses(status, true))
}

fn clauses(status: &Status, ran_another_tactic: bool) -> impl Iterator<Item = [String; 4]> {
    status.backends.iter().flat_map(move |backend| {
        (backend.declines.iter().filter(move |it| it.ran_another_tactic == ran_another_tactic))
            .map(|it| [label(backend), it.clause.clone(), it.count.to_string(), it.detail.clone()])
    })
}
