//! llama-bench's own rates. Its whole time includes loading, and mixes prompts with decoding.

use std::ffi::OsString;
use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value};

use super::speedup::{Speedup, median};

/// These have it write a line of JSON for each test to standard error.
const REPORT_OPTIONS: [&str; 2] = ["-oe", "jsonl"];
/// The beginnings of the fields that are results, or are in a test's name already.
const NOT_SETTINGS: [&str; 7] =
    ["n_prompt", "n_gen", "n_depth", "test_time", "avg_", "stddev_", "samples_"];

type Test = Map<String, Value>;

/// One of llama-bench's tests. The rates are medians, in tokens a second.
#[derive(Serialize)]
pub struct Row {
    pub test: String,
    pub with_ork: f64,
    pub without_ork: f64,
    #[serde(flatten)]
    pub ratio: Speedup,
}

/// The command, with llama-bench's report turned on if it is in there.
pub fn with_report(command: &[OsString]) -> Vec<OsString> {
    let is_bench = command.iter().any(|word| Path::new(word).ends_with("llama-bench"));
    command
        .iter()
        .cloned()
        .chain(REPORT_OPTIONS.iter().filter(|_| is_bench).map(OsString::from))
        .collect()
}

/// Pairs up the tests in each side's logs. There are none unless every run had the same number.
pub fn rows(with_ork: &[String], without_ork: &[String]) -> Vec<Row> {
    let [with_ork, without_ork] =
        [with_ork, without_ork].map(|logs| Vec::from_iter(logs.iter().map(|it| tests(it))));
    let first = &with_ork[0];
    if with_ork.iter().chain(&without_ork).any(|run| run.len() != first.len()) {
        return Vec::new();
    }
    let row = |(index, (test, _)): (usize, &(Test, f64))| {
        let [with_ork, without_ork] = [&with_ork, &without_ork]
            .map(|runs| Vec::from_iter(runs.iter().map(|run| run[index].1)));
        Row {
            test: name(test, first),
            with_ork: median(&with_ork),
            without_ork: median(&without_ork),
            ratio: Speedup::of(&with_ork, &without_ork),
        }
    };
    first.iter().enumerate().map(row).collect()
}

/// Each test in a log, with its rate.
fn tests(log: &str) -> Vec<(Test, f64)> {
    let objects = log.lines().filter_map(|line| serde_json::from_str::<Test>(line).ok());
    objects.filter_map(|test| test.get("avg_ts")?.as_f64().map(|rate| (test, rate))).collect()
}

/// llama-bench's own name for a test, and the settings in which the tests differ.
fn name(test: &Test, all: &[(Test, f64)]) -> String {
    let count = |field, prefix| Some(format!("{prefix}{}", test.get(field).filter(|&it| it != 0)?));
    let kind =
        Vec::from_iter(count("n_prompt", "pp").into_iter().chain(count("n_gen", "tg"))).join("+");
    let is_setting = |field: &str| {
        !NOT_SETTINGS.iter().any(|start| field.starts_with(start))
            && (!field.starts_with("model_") || field == "model_filename")
    };
    let differing = test.iter().filter(|&(field, value)| {
        is_setting(field) && all.iter().any(|(other, _)| other.get(field) != Some(value))
    });
    let settings = differing.map(|(field, value)| format!("{field}={value}"));
    Vec::from_iter([kind].into_iter().chain(count("n_depth", "@ d")).chain(settings)).join(" ")
}
