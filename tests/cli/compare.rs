//! `ork-client compare`, on scripts that stand in for programs.

use serde_json::{Value, json};

use crate::{Shell, assert_has};

/// It reports twice the rate on Ork, where it also counts some work.
const LLAMA_BENCH: &str = r#"#!/bin/sh
test "$*" = "-oe jsonl" || exit 9
rate=10
if test -n "$ORK_TALLY"; then
  rate=20; printf '1 calls \n3 arithmetic npu\n1 arithmetic cpu\n' >> "$ORK_TALLY"
fi
echo "$rate" >> order
echo "{\"n_prompt\": 512, \"n_gen\": 0, \"n_depth\": 0, \"n_threads\": 4, \"avg_ts\": ${rate}0}" >&2
echo "{\"n_prompt\": 0, \"n_gen\": 8, \"n_depth\": 64, \"n_threads\": 2, \"avg_ts\": $((rate + 10))}" >&2
"#;

#[test]
fn llama_benchs_rates_are_compared_row_by_row() {
    let shell = Shell::with_daemon().with_plugin();
    shell.write_program("llama-bench", LLAMA_BENCH);
    let (printed, said) = shell.run("compare --json -- ./llama-bench", 0);
    let report: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(
        report["rows"],
        json!([
            {"test": "pp512 n_threads=4", "with_ork": 200.0, "without_ork": 100.0, "speedup": 2.0, "spread": [2.0, 2.0]},
            {"test": "tg8 @ d64 n_threads=2", "with_ork": 30.0, "without_ork": 20.0, "speedup": 1.5, "spread": [1.5, 1.5]},
        ])
    );
    assert_eq!(report["shares"], json!({"npu": 0.75, "vulkan": 0.0, "cpu": 0.25}));
    assert_eq!(std::fs::read_to_string(shell.path("order")).unwrap(), "20\n10\n10\n20\n20\n10\n");
    assert_has(&said, "round 3 of 3, without Ork");
    let text = shell.text("compare --rounds 1 -- ./llama-bench");
    ["200.0 t/s", "2.00x", "whole run", "75% on npu"].iter().for_each(|it| assert_has(&text, it));
}

#[test]
fn rounds_that_disagree_get_a_warning() {
    let shell = Shell::with_daemon().with_plugin();
    shell.write_program(
        "llama-bench",
        LLAMA_BENCH.replace("rate=20", "rate=$(($(wc -c < order) + 1))"),
    );
    shell.write("order", "");
    assert_has(&shell.run("compare -- ./llama-bench", 0).1, "the rounds differ widely");
    assert!(!shell.run("compare --rounds 1 -- ./llama-bench", 0).1.contains("differ widely"));
}

#[test]
fn the_speedup_is_the_time_without_ork_over_the_time_with_it() {
    let shell = Shell::with_daemon().with_plugin();
    let (printed, said) = shell.run("compare --json --rounds 1 -- true", 0);
    let report: Value = serde_json::from_str(&printed).unwrap();
    let [with, without] =
        ["with_ork", "without_ork"].map(|it| report[it]["seconds"].as_f64().unwrap());
    assert!((report["speedup"].as_f64().unwrap() * with / without - 1.0).abs() < 1e-9, "{report}");
    assert_has(&said, "no operation ran on Ork");
}

#[test]
fn without_ork_means_without_a_containers_own_variables_too() {
    let shell = Shell::with_daemon().with_plugin();
    shell.write(
        "program",
        "test -n \"$ORK_TALLY\" || echo \"$GGML_BACKEND_PATH$ORK_REQUIRE\" > seen",
    );
    let mut command = shell.command("compare --rounds 1 -- sh program");
    command.envs([("GGML_BACKEND_PATH", "/ork/libggml-ork.so"), ("ORK_REQUIRE", "1")]);
    assert!(command.output().unwrap().status.success());
    assert_eq!(std::fs::read_to_string(shell.path("seen")).unwrap(), "\n");
}

#[test]
fn a_comparison_that_would_mean_nothing_is_refused() {
    let shell = Shell::with_daemon().with_plugin();
    shell.write("program", "printf 'no such \\033model\\n' >&2; exit 4");
    shell.fails("compare -- sh program", 1, "no such \\u{1b}model");
    shell.fails("compare -- sh program", 1, "round 1 of 3, with Ork: the program failed");
    shell.fails("compare -- llama-server -m m.gguf", 2, "a server never ends");
    Shell::new().with_plugin().fails("compare -- true", 1, "cannot connect");
}
