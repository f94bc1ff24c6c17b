//! Legal uses of the NPU that others have found to go wrong or to be slow.

use ork_driver_api::Driver;
use ork_npu::NpuConfig;
use ork_npu::program::{Dialect, Format, Matmul, Program};
use ork_npu_sim::{Board, Injection, Profile};
use ork_tensor::WeightType::{F16, I8};

use crate::rig::{KERNELS, Loaded, Rig, host};

/// The simulator's modelled time for a product, over the driver's.
fn time_over_plan(rig: &Rig, [m, k, n]: [usize; 3]) -> f64 {
    let weight = Loaded::random(&rig.npu, I8, k, n).unwrap();
    let facts = rig.npu.explain(&weight.shape(m), &weight.plan(m));
    let before = rig.board.counters().modelled_time;
    weight.check(m).unwrap();
    let taken = rig.board.counters().modelled_time - before;
    taken.as_secs_f64() / facts["modelled_device_seconds"].parse::<f64>().unwrap()
}

#[test]
fn the_widest_fp16_product_does_not_break_the_next_int8_one() {
    for rig in KERNELS.map(Rig::on_one_core) {
        Loaded::random(&rig.npu, F16, 32, 8192).unwrap().check(4).unwrap();
        Loaded::random(&rig.npu, I8, 32, 32).unwrap().check(4).unwrap();
    }
}

#[test]
fn wide_results_are_written_in_blocks_that_keep_the_npu_at_full_speed() {
    for rig in KERNELS.map(Rig::on_one_core) {
        let ratio = time_over_plan(&rig, [64, 512, 8192]);
        assert!(ratio < 1.02, "{ratio}");
    }
}

#[test]
fn the_model_charges_rocket_an_interrupt_for_each_task() {
    let ratio = time_over_plan(&Rig::on_one_core(Profile::Rk3588Rocket), [4096, 32, 32]);
    assert!((ratio - 1.0).abs() < 0.05, "{ratio}");
}

#[test]
fn a_kernel_group_never_straddles_two_weight_banks() {
    let encode = |m, k| {
        Program::new(&Matmul { format: Format::Int8, dialect: Dialect::CubeRdma, m, k, n: 64 })
    };
    for (m, k) in [(256, 1120), (208, 1376)] {
        assert_eq!(encode(m, k).err().map(|broken| broken.rule), Some("weight-margin"));
        encode(m - 32, k).unwrap();
    }
    encode(144, 2048).unwrap();
    for rig in KERNELS.map(Rig::new) {
        for k in [1120, 1376] {
            Loaded::random(&rig.npu, I8, k, 64).unwrap().check(256).unwrap();
        }
    }
}

#[test]
fn after_a_reset_on_a_newer_kernel_no_job_runs_until_the_npu_has_powered_off() {
    let board = Board::new(Profile::Rk3588RknpuLinux612);
    board.inject_after(2, Injection::Timeout);
    let mut rig = Rig::on(board.clone(), &NpuConfig::default());
    for (fault, reopens) in [(Injection::BystanderReset, false), (Injection::Timeout, true)] {
        board.inject(fault);
        Loaded::random(&rig.npu, I8, 64, 32).unwrap().check(4).unwrap_err();
        if reopens {
            rig = Rig::on(board.clone(), &NpuConfig::default());
        } else {
            assert_eq!(rig.npu.self_test(false, &host()).failure, None);
        }
    }
    assert_eq!(board.counters().resets, 3);
}

/// udev gives a node with a group and no mode 0660, and keeps a mode that an earlier rule set.
#[test]
fn the_udev_rules_narrow_no_nodes_mode() {
    let rules = include_str!("../../../../systemd/70-ork.rules").lines();
    let rules: Vec<&str> = rules.filter(|line| !line.starts_with('#')).collect();
    assert_eq!(rules.len(), 3);
    assert!(rules.iter().all(|rule| rule.contains("GROUP=") && !rule.contains("MODE")));
}
