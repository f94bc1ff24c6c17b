//! The self-test: what it unlocks, what it records, and what it learns.

use std::fs;

use ork_driver_api::{Driver, StepOutcome};
use ork_npu::{FullK, NpuConfig};
use ork_npu_sim::{Board, Injection, Profile, Symptom, Trigger};
use ork_tensor::WeightType::{F16, I8};

use crate::real::{Disk, RECORD};
use crate::rig::{KERNELS, Loaded, Rig, failed_steps, host, step};

#[test]
fn a_healthy_board_unlocks_every_mode_and_reports_modelled_times() {
    for (rig, dma_buf) in KERNELS.map(Rig::new).iter().zip(["on", "off"]) {
        assert_eq!(failed_steps(&rig.report), [""; 0]);
        for format in ["int8", "fp16"] {
            assert_eq!(rig.fact(format), format!("cores 3, chains on, dma-buf {dma_buf}"));
        }
        assert_eq!(rig.board.counters().resets, 0);
        let learnt =
            ["model_submit_us", "model_weight_gb_per_s"].map(|name| &rig.report.facts[name]);
        assert_eq!(learnt.map(|value| value.parse::<f64>().unwrap().round()), [56.0, 11.0]);
    }
}

#[test]
fn an_extended_k_that_fails_stays_shut_and_the_others_open() {
    let config = NpuConfig { full_k: FullK::Extended, ..NpuConfig::default() };
    let board = Board::new(Profile::Rk3588);
    // The basic steps take 13 jobs, the wide ones 4, the powers of two 2, and each extended K 3.
    board.inject_after(13 + 4 + 2 + 3, Injection::WrongAnswer);
    let rig = Rig::on(board, &config);
    assert_eq!(failed_steps(&rig.report), ["full-k at 2560"]);
    let tactic = |k| Loaded::random(&rig.npu, I8, k, 32).unwrap().plan(64).tactic;
    assert_eq!([1536, 2560, 3072].map(tactic), ["full-k", "k-split", "full-k"]);
}

#[test]
fn a_first_timeout_is_forgiven_and_a_dead_npu_is_not_hammered() {
    let board = Board::new(Profile::Rk3588);
    board.inject_after(2, Injection::Timeout);
    let rig = Rig::on(board, &NpuConfig::default());
    rig.board.inject(Injection::Dead);
    let before = rig.board.counters().submits;
    assert!(rig.npu.self_test(false, &host()).failure.unwrap().contains("ETIMEDOUT"));
    assert_eq!(rig.board.counters().submits - before, 2);
}

#[test]
fn a_step_that_hung_the_board_is_not_repeated_after_the_reboot() {
    let (disk, board) = (Disk::new(), Board::posing_as_real(Profile::Rk3588));
    disk.start_until(&board, false, |board| board.counters().core_jobs[2] > 0);
    let frozen = fs::read_to_string(disk.record()).unwrap();
    for _reboot in 0..2 {
        let rig = disk.start(&Board::posing_as_real(Profile::Rk3588));
        let (outcome, why) = step(&rig.report, "int8 on 3 cores");
        assert!(
            outcome == StepOutcome::Skipped && why.contains("hung") && why.contains(RECORD),
            "{why}"
        );
        assert!(rig.report.failure.is_none() && rig.fact("int8").starts_with("cores 2"));
    }
    // Within the same boot, it was only the daemon that was stopped.
    assert!(Disk::with_record(&frozen).start(&board).fact("int8").starts_with("cores 3"));
}

#[test]
fn a_basic_step_that_hung_keeps_the_npu_unused() {
    let record = r#"{"RK3588, Linux 6.1.115-simulated, rknpu 0.9.8":
        {"started": {"first job": "earlier"}, "passed": [], "added later": 1}}"#;
    let rig = Disk::with_record(record).start(&Board::posing_as_real(Profile::Rk3588));
    assert!(rig.report.failure.as_ref().unwrap().contains("may have hung the board"));
    assert_eq!(rig.board.counters().submits, 0);
}

#[test]
fn with_nowhere_to_record_only_proven_steps_run() {
    let disk = Disk::with_record("damaged");
    for state_dir in [None, Some(disk.path()), Some(&disk.record().join("below"))] {
        let board = Board::posing_as_real(Profile::Rk3588);
        let rig = Rig::tested(&board, board.clone(), state_dir, false);
        assert_eq!(
            (&rig.report.failure, step(&rig.report, "full-k").0),
            (&None, StepOutcome::Passed)
        );
        assert!(step(&rig.report, "int8 chain").1.contains("could not be recorded"));
        assert_eq!(rig.fact("int8"), "cores 1, chains off, dma-buf off");

        let before = rig.board.counters();
        Loaded::random(&rig.npu, I8, 1536, 64).unwrap().check(400).unwrap();
        let after = rig.board.counters();
        assert_eq!([after.submits - before.submits, after.tasks - before.tasks], [3, 3]);
    }
    assert_eq!(fs::read(disk.record()).unwrap(), b"damaged");
}

#[test]
fn where_streamed_weights_go_wrong_every_task_fits_its_banks() {
    let cases = [
        (Trigger::StreamedFp16Weights, &["wide fp16"][..]),
        (Trigger::StreamedWeights, &["wide int8", "wide fp16"]),
    ];
    for (profile, (trigger, failed)) in KERNELS.into_iter().flat_map(|k| cases.map(|c| (k, c))) {
        let board = Board::new(profile);
        board.inject(Injection::defect(trigger, Symptom::WrongAnswer));
        let rig = Rig::on(board, &NpuConfig::default());
        for (ty, k) in [(F16, 1100), (F16, 288), (I8, 4096), (I8, 1700)] {
            let weight = Loaded::random(&rig.npu, ty, k, 1500).unwrap();
            [1, 330].into_iter().for_each(|m| weight.check(m).unwrap());
        }
        assert_eq!(failed_steps(&rig.report), failed);
        assert!(rig.fact("narrow_tasks").ends_with("fp16"));
    }
}

#[test]
fn where_plain_rows_go_wrong_the_vendor_kernel_gets_cubes() {
    let board = Board::new(Profile::Rk3588);
    board.inject(Injection::defect(Trigger::PlainRows, Symptom::WrongAnswer));
    let rig = Rig::on(board, &NpuConfig::default());
    assert_eq!(
        [rig.fact("programs"), rig.fact("int8")],
        ["cubes", "cores 3, chains on, dma-buf off"]
    );
    assert_eq!(rig.harness().awkward_sizes().cases, 117);
    for ty in [I8, F16] {
        Loaded::random(&rig.npu, ty, 1300, 1100).unwrap().check(301).unwrap();
    }
}
