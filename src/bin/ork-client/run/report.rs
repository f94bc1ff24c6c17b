//! What Ork did for a program, summed from the plug-in's counts.

use std::collections::BTreeMap;

use ork_client::Backend;
use ork_plugin::{Event, percentage};
use serde::{Serialize, Serializer};
use serde_json::json;
use strum::VariantNames;

use crate::output::ratio;

type Counts = BTreeMap<String, i64>;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Products by backend.
    ops: Counts,
    /// Products, and an accelerator's nodes of attention, by tactic.
    tactics: Counts,
    /// Runs of graphs.
    calls: i64,
    /// The nodes that the program computed itself, by its name for their operator.
    declined: Counts,
    /// The first text of each kind of event.
    #[serde(skip)]
    pub events: BTreeMap<Event, String>,
    /// Multiply-adds by backend.
    arithmetic: Counts,
    /// Rows of products that missed the precision, and were computed again.
    redone_rows: i64,
    /// Steps of graphs.
    steps: i64,
    /// Those that ran in bands of tokens.
    banded_steps: i64,
    /// Those that ran in a GPU's own memory.
    offloaded_steps: i64,
    /// The graphs' time on an RK3588, by their tokens. It is there if the daemon has an NPU.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    modelled: BTreeMap<usize, Modelled>,
}

/// The total for the graphs with one number of tokens. The times are in nanoseconds.
#[derive(Debug, Default)]
struct Modelled {
    calls: i64,
    elapsed: i64,
    npu: i64,
    host: i64,
}

impl Serialize for Modelled {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let [elapsed, npu, host] =
            [self.elapsed, self.npu, self.host].map(|time| time as f64 / 1e9);
        json!({
            "calls": self.calls,
            "seconds": elapsed,
            "npu_seconds": npu,
            "host_seconds": host,
            "overlap_seconds": (npu + host - elapsed).max(0.0),
        })
        .serialize(serializer)
    }
}

impl Report {
    /// Sums the plug-in's lines, each of which is `COUNT FIELD KEY`.
    pub fn from_tally(tally: &str) -> Self {
        let zeros: Counts = Backend::VARIANTS.iter().map(|&name| (name.to_owned(), 0)).collect();
        let mut report = Self { ops: zeros.clone(), arithmetic: zeros, ..Self::default() };
        for line in tally.lines() {
            let [count, field, key] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { continue };
            if let Ok(event) = field.parse() {
                report.events.entry(event).or_insert_with(|| key.to_owned());
            } else if let Ok(count) = count.parse()
                && let Some(sum) = report.sum(field, key)
            {
                *sum = sum.saturating_add(count);
            }
        }
        // The plug-in counts some nodes in one split, and takes them off again in another.
        report.declined.retain(|_, nodes| *nodes > 0);
        report
    }

    fn sum(&mut self, field: &str, key: &str) -> Option<&mut i64> {
        let counts = match field {
            "calls" => return Some(&mut self.calls),
            "redone_rows" => return Some(&mut self.redone_rows),
            "steps" => return Some(&mut self.steps),
            "banded_steps" => return Some(&mut self.banded_steps),
            "offloaded_steps" => return Some(&mut self.offloaded_steps),
            "ops" => &mut self.ops,
            "tactics" => &mut self.tactics,
            "declined" => &mut self.declined,
            "arithmetic" => &mut self.arithmetic,
            "modelled_calls" => return Some(&mut self.modelled(key)?.calls),
            "modelled_ns" => return Some(&mut self.modelled(key)?.elapsed),
            "modelled_npu_ns" => return Some(&mut self.modelled(key)?.npu),
            "modelled_host_ns" => return Some(&mut self.modelled(key)?.host),
            _ => return None,
        };
        Some(counts.entry(key.to_owned()).or_default())
    }

    fn modelled(&mut self, tokens: &str) -> Option<&mut Modelled> {
        Some(self.modelled.entry(tokens.parse().ok()?).or_default())
    }

    /// Each backend's part of the arithmetic, from 0 to 1.
    pub fn shares(&self) -> BTreeMap<String, f64> {
        let total = self.arithmetic.values().map(|&it| it as f64).sum();
        self.arithmetic
            .iter()
            .map(|(name, &own)| (name.clone(), ratio(own as f64, total)))
            .collect()
    }

    /// One line on what ran, unless nothing did.
    pub fn summary(&self) -> Option<String> {
        let (calls, total, shares) = (self.calls, self.ops.values().sum::<i64>(), self.shares());
        let backends = Backend::VARIANTS.iter().enumerate().map(|(index, &name)| {
            let of_what = if index == 0 { " of the arithmetic" } else { "" };
            format!("{} on {name} ({}{of_what})", self.ops[name], percentage(shares[name]))
        });
        let backends = Vec::from_iter(backends).join(", ");
        let mut line = format!("{total} operations ran on Ork in {calls} calls: {backends}");
        if !self.declined.is_empty() {
            let host = self.events.get(&Event::Host).map_or("ggml", String::as_str);
            let nodes = self.declined.iter().map(|(operator, count)| format!("{count} {operator}"));
            line += &format!("; {host} computed {}", Vec::from_iter(nodes).join(", "));
        }
        (calls > 0).then_some(line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counts_of_all_processes_add_up() {
        let tally = "007 ops npu\n2 calls \n011 ops npu\n18 tactics full-k\n1 calls \n\
                     4096 arithmetic npu\n1024 arithmetic cpu\n5 redone_rows \n3 declined SIN\n2 declined ADD\n-02 declined ADD\n";
        let report = Report::from_tally(tally);
        assert_eq!(
            serde_json::to_value(&report).unwrap(),
            json!({
                "ops": {"cpu": 0, "npu": 18, "vulkan": 0},
                "tactics": {"full-k": 18},
                "calls": 3,
                "redone_rows": 5,
                "steps": 0,
                "banded_steps": 0,
                "offloaded_steps": 0,
                "declined": {"SIN": 3},
                "arithmetic": {"cpu": 1024, "npu": 4096, "vulkan": 0},
            })
        );
        assert_eq!(
            report.summary().unwrap(),
            "18 operations ran on Ork in 3 calls: 18 on npu (80% of the arithmetic), 0 on vulkan (0%), \
             0 on cpu (20%); ggml computed 3 SIN"
        );
        let onnx = Report::from_tally("1 calls \n1 host ONNX Runtime\n2 declined Erf\n");
        assert!(onnx.summary().unwrap().ends_with("; ONNX Runtime computed 2 Erf"));
        assert_eq!(Report::from_tally("").summary(), None);
    }

    #[test]
    fn modelled_times_are_seconds_by_the_graphs_tokens() {
        let tally = "2 modelled_calls 512\n1000000000 modelled_ns 512\n750000000 modelled_npu_ns 512\n\
                     500000000 modelled_host_ns 512\n1 modelled_calls many\n";
        assert_eq!(
            serde_json::to_value(Report::from_tally(tally)).unwrap()["modelled"],
            json!({"512": {"calls": 2, "seconds": 1.0, "npu_seconds": 0.75, "host_seconds": 0.5, "overlap_seconds": 0.25}})
        );
    }
}
