//! The daemon's counters in Prometheus's text format.

use std::collections::BTreeMap;

use ork_client::{BackendState, BackendStatus, Status};
use ork_protocol::plain_text;

type Labels<'a> = [(&'a str, &'a str)];

/// Each metric's help, and its values by labels. Samples with equal labels add up, since the
/// collector would refuse the whole file for a duplicate.
#[derive(Default)]
struct Metrics(BTreeMap<&'static str, (&'static str, BTreeMap<String, f64>)>);

pub fn metrics(status: &Status) -> String {
    let mut all = Metrics::default();
    let build = [("version", status.version.as_str()), ("board", &status.board)];
    all.add(&build, [("info", "The daemon's release and board profile.", 1.0)]);
    let memory = &status.memory;
    all.add(
        &[],
        [
            ("uptime_seconds", "Time since the daemon started.", status.uptime_seconds),
            ("threads", "CPU threads that compute.", status.threads as f64),
            ("sessions", "Connected sessions.", status.clients.len() as f64),
            ("refusals_total", "Requests that were refused.", status.refusals as f64),
            ("memory_budget_bytes", "The limit on weights and copies.", memory.budget_bytes as f64),
            ("memory_used_bytes", "What counts against the budget.", memory.used_bytes as f64),
            ("weights", "Distinct weights.", memory.weights as f64),
            ("weight_bytes", "Master copies of weights.", memory.weight_bytes as f64),
            ("region_bytes", "Memory shared by clients.", memory.region_bytes as f64),
        ],
    );
    status.backends.iter().for_each(|backend| all.add_backend(backend));
    for client in &status.clients {
        all.add(
            &[("client", &client.name), ("uid", &client.uid.to_string())],
            [
                ("client_sessions", "Sessions of one name and user.", 1.0),
                (
                    "client_weight_bytes",
                    "Their weights, shared or not.",
                    client.weight_bytes as f64,
                ),
            ],
        );
    }
    all.text()
}

impl Metrics {
    fn add_backend(&mut self, backend: &BackendStatus) {
        let (name, simulated) = (backend.name.to_string(), backend.simulated.to_string());
        let labels = [("backend", name.as_str()), ("simulated", &simulated)];
        self.add(
            &labels,
            [
                (
                    "backend_ready",
                    "1 if it is serving.",
                    f64::from(backend.state == BackendState::Ready),
                ),
                ("ops_total", "Operations run.", backend.ops as f64),
                ("arithmetic_total", "Multiplications and additions done.", backend.arithmetic),
                ("queued", "Sessions that wait for their turn.", backend.queued as f64),
                ("faults_total", "Failures of the device.", backend.faults as f64),
                ("fallbacks_total", "Operations given up to another.", backend.fallbacks as f64),
                ("copy_bytes", "The device's own copies of weights.", backend.copy_bytes as f64),
            ],
        );
        for tactic in &backend.tactics {
            self.add(
                &[labels[0], labels[1], ("tactic", &tactic.tactic)],
                [
                    ("tactic_calls_total", "Operations by tactic.", tactic.calls as f64),
                    ("tactic_rows_total", "Rows of results by tactic.", tactic.rows as f64),
                    (
                        "tactic_redone_rows_total",
                        "Those that missed the precision, and were redone.",
                        tactic.redone_rows as f64,
                    ),
                    ("tactic_seconds_total", "Wall time by tactic.", tactic.seconds),
                    (
                        "tactic_device_seconds_total",
                        "Device time by tactic.",
                        tactic.device_seconds,
                    ),
                ],
            );
        }
        for decline in &backend.declines {
            let (name, help) = match decline.ran_another_tactic {
                true => ("other_tactic_total", "Operations that ran on another tactic, by clause."),
                false => ("declines_total", "Operations turned away, by clause."),
            };
            self.add(
                &[labels[0], labels[1], ("clause", &decline.clause)],
                [(name, help, decline.count as f64)],
            );
        }
    }

    /// Each sample is a name, a help text and a value. A name that ends in `_total` is a counter's.
    fn add<const N: usize>(
        &mut self,
        labels: &Labels,
        samples: [(&'static str, &'static str, f64); N],
    ) {
        let label = |(name, value): &(&str, &str)| {
            format!("{name}=\"{}\"", plain_text(value).replace('\\', r"\\").replace('"', "\\\""))
        };
        let labels = match labels {
            [] => String::new(),
            _ => format!("{{{}}}", labels.iter().map(label).collect::<Vec<_>>().join(",")),
        };
        for (name, help, value) in samples {
            let (_, values) = self.0.entry(name).or_insert((help, BTreeMap::new()));
            *values.entry(labels.clone()).or_default() += value;
        }
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for (name, (help, values)) in &self.0 {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &format!("# HELP ork_{name} {help}\n# TYPE ork_{name} {kind}\n");
            text.extend(
                values.iter().map(|(labels, value)| format!("ork_{name}{labels} {value}\n")),
            );
        }
        text
    }
}
