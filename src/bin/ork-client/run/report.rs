//! What Ork did for a program, summed from the plug-in's counts.

use std::collections::BTreeMap;

use ork_client::Backend;
use serde::Serialize;
use strum::VariantNames;

type Counts = BTreeMap<String, i64>;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Products by backend.
    ops: Counts,
    /// Products by tactic.
    tactics: Counts,
    /// Runs of graphs.
    calls: i64,
    /// The nodes that ggml computed, by its name for their operator.
    declined: Counts,
    /// Multiply-adds by backend.
    arithmetic: Counts,
    /// Rows of products that missed the precision, and were computed again.
    redone_rows: i64,
}

impl Report {
    /// Sums the plug-in's lines, each of which is `COUNT FIELD KEY`.
    pub fn from_tally(tally: &str) -> Self {
        let zeros: Counts = Backend::VARIANTS.iter().map(|&name| (name.to_owned(), 0)).collect();
        let mut report = Self { ops: zeros.clone(), arithmetic: zeros, ..Self::default() };
        for line in tally.lines() {
            if let [count, field, key] = line.splitn(3, ' ').collect::<Vec<_>>()[..]
                && let Ok(count) = count.parse()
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
            "ops" => &mut self.ops,
            "tactics" => &mut self.tactics,
            "declined" => &mut self.declined,
            "arithmetic" => &mut self.arithmetic,
            _ => return None,
        };
        Some(counts.entry(key.to_owned()).or_default())
    }

    pub fn summary(&self) -> String {
        if self.calls == 0 {
            return "warning: no operation ran on Ork. Unless a line above says why, the program \
                    ran no model, did not load the plug-in, or was told to use no GPU, as \
                    llama-cpp-python is without `n_gpu_layers=-1`"
                .to_owned();
        }
        let total: i64 = self.ops.values().sum();
        let counts = Backend::VARIANTS.iter().map(|&name| format!("{} on {name}", self.ops[name]));
        let (calls, counts) = (self.calls, Vec::from_iter(counts).join(", "));
        let ran = format!("{total} operations ran on Ork in {calls} calls: {counts}");
        let declined = self.declined.iter().map(|(operator, count)| format!("{count} {operator}"));
        match Vec::from_iter(declined).join(", ") {
            none if none.is_empty() => ran,
            declined => format!("{ran}; ggml computed {declined}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counts_of_all_processes_add_up() {
        let tally = "007 ops npu\n2 calls \n011 ops npu\n18 tactics full-k\n1 calls \n\
                     4096 arithmetic npu\n5 redone_rows \n3 declined SIN\n2 declined ADD\n-02 declined ADD\n";
        let report = Report::from_tally(tally);
        assert_eq!(
            serde_json::to_value(&report).unwrap(),
            serde_json::json!({
                "ops": {"cpu": 0, "npu": 18, "vulkan": 0},
                "tactics": {"full-k": 18},
                "calls": 3,
                "redone_rows": 5,
                "declined": {"SIN": 3},
                "arithmetic": {"cpu": 0, "npu": 4096, "vulkan": 0},
            })
        );
        assert_eq!(
            report.summary(),
            "18 operations ran on Ork in 3 calls: 18 on npu, 0 on vulkan, 0 on cpu; ggml computed 3 SIN"
        );
        assert!(Report::from_tally("").summary().starts_with("warning: no operation"));
    }
}
