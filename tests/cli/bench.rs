use ork_tensor::{WeightSpec, WeightType, synthetic};
use serde_json::{Value, json};

use crate::writer::Gguf;
use crate::{Shell, assert_has, find};

fn column(timings: &Value, key: &str) -> Value {
    timings.as_array().unwrap().iter().map(|timing| timing[key].clone()).collect()
}

#[test]
fn a_shape_is_timed_and_checked() {
    let line = "--standalone bench --shape 3x64x300 --type i8,q8_0 --backend cpu --threads 1";
    let timings = Shell::new().json(&format!("{line} --seconds 0.01"));
    let (exact, rounded) = (find(&timings, "type", "i8"), find(&timings, "type", "q8_0"));
    assert_eq!([&exact["m"], &exact["k"], &exact["n"]], [3, 64, 300]);
    assert!(exact["backend"] == "cpu" && exact["tactic"].is_string() && exact["error"] == 0.0);
    assert!(exact["seconds"].as_f64().unwrap() > 0.0 && exact.get("device_seconds").is_some());
    assert!((1e-9..2e-2).contains(&rounded["error"].as_f64().unwrap()));
}

#[test]
fn the_usual_types_are_those_that_fit_the_shape() {
    let timings = Shell::with_daemon().json("bench --shape 1x33x5 --seconds 0.001");
    assert_eq!(column(&timings, "type"), json!(["i8", "f16"]));
}

#[test]
fn a_model_gives_one_weight_of_each_shape_and_its_name_stays_text_in_the_plot() {
    let add = |file: Gguf, name, ty, experts| {
        let spec = WeightSpec::stacked(ty, experts, 8, 32).unwrap();
        file.weight(name, spec, &synthetic::weight(spec, 1))
    };
    let file = add(add(Gguf::new(), "a", WeightType::Q4_0, 1), "b", WeightType::Q4_0, 1);
    let file = add(file, "experts", WeightType::F16, 3).tensor("odd", &[256, 1], 15, &[0; 292]);
    let shell = Shell::with_daemon();
    shell.write("<b>&\x1b.gguf", file.bytes());

    let line = "bench --model <b>&\x1b.gguf -m 1,5 --seconds 0.001 --backend cpu --plot p.svg";
    let timings = shell.json(line);
    assert_eq!(column(&timings, "tensor"), json!(["a", "a", "experts", "experts"]));
    assert_eq!(column(&timings, "m"), json!([1, 5, 1, 5]));
    assert_has(&shell.run(line, 0).1, "no kernels for q8_k");
    let svg = std::fs::read_to_string(shell.path("p.svg")).unwrap();
    assert_has(&svg, r">&lt;b&gt;&amp;\u{1b}.gguf,");
}

#[test]
fn a_result_that_does_not_check_is_a_failure_and_not_a_time() {
    let shell = Shell::with_daemon();
    shell.write("nan.gguf", Gguf::new().tensor("w", &[1, 1], 0, &f32::NAN.to_le_bytes()).bytes());
    let (stdout, stderr) = shell.run("bench --model nan.gguf -m 1 --json", 1);
    assert_eq!(stdout, "[]\n");
    assert_has(&stderr, "wrong result");
}

#[test]
fn sizes_past_the_daemon_s_limits_are_refused() {
    let shell = Shell::with_daemon();
    shell.fails("bench --shape 1x1048576x16777216 --type f32", 1, "limits.");
    shell.fails("bench --shape 16777216x1048576x1 --type f32", 1, "1 of 1 products failed");
}
