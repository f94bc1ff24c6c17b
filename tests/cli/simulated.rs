//! The commands on a simulated board.

use ork_tensor::{Precision, WeightSpec, WeightType, reference};

use crate::products::{MATMUL, assert_result, save_input, save_weight};
use crate::{Shell, assert_has, find};

#[test]
fn both_simulated_kernels_multiply_and_are_labelled() {
    let (shell, spec) = (Shell::new(), WeightSpec::new(WeightType::BF16, 48, 576).unwrap());
    let (bytes, x) = (save_weight(&shell, spec), save_input(&shell, &[5, 576]));
    for profile in ["rk3588", "rk3588-rocket"] {
        let line = format!("--standalone --simulate {profile} {MATMUL} w.gguf --backend npu");
        assert_has(&shell.text(&line), "on npu (simulated)");
        assert_result(&shell, &[5, 48], &reference::matmul(&x, spec, &bytes), Precision::Auto);
    }
}

#[test]
fn a_plot_sweeps_each_backend_and_labels_simulated_times() {
    let shell = Shell::new();
    let line = "--simulate rk3588 bench --shape 6x64x32 --type i8 --seconds 0.001 --plot p.svg";
    assert_has(&shell.text(line), "not measurements");
    let svg = std::fs::read_to_string(shell.path("p.svg")).unwrap();
    for label in ["npu (simulated)", "cpu", "1", "2", "4", "6"] {
        assert_has(&svg, &format!(">{label}</text>"));
    }
}

#[test]
fn selftest_reports_the_board_and_each_step() {
    let report = Shell::new().json("--simulate rk3588 selftest --no-timings --backend npu");
    assert!(report["passed"] == true && report["soc"] == "RK3588" && report["kernel"].is_string());
    assert!(report["driver"] == "rknpu 0.9.8" && report["simulated"] == true);
    let npu = find(&report["backends"], "backend", "npu");
    assert!(npu["simulated"] == true && npu["steps"][0]["outcome"] == "passed");
}

#[test]
fn explain_shows_the_full_k_gate() {
    let shell = Shell::new();
    for (k, tactic) in [(2048, "full-k"), (6144, "k-split")] {
        let line =
            format!("--simulate rk3588 explain --shape 512x{k}x2048 --type I8 --backend npu");
        assert_eq!(shell.json(&line)["tactic"], tactic);
        assert_eq!(shell.text(&line).matches("(chosen)").count(), 1);
    }
}
