//! Boards on which several cores do not just work.

use ork_driver_api::Driver;
use ork_npu::NpuConfig;
use ork_npu_sim::{Board, Injection, Profile, Symptom, Trigger};
use ork_tensor::WeightType::{F16, I8};

use crate::real::Disk;
use crate::rig::{Loaded, Rig, failed_steps, host};

#[test]
fn where_core_masks_fail_each_core_gets_a_submit_of_its_own() {
    for symptom in [Symptom::OnlyFirstCore, Symptom::Timeout] {
        let disk = Disk::new();
        for boot in 0..2 {
            let rig = disk.boot(Profile::Rk3588, Injection::defect(Trigger::CoreMask, symptom));
            for (ty, format) in [(I8, "int8"), (F16, "fp16")] {
                assert_eq!(rig.fact(format), "cores 3, chains on, dma-buf on");
                let weight = Loaded::random(&rig.npu, ty, 1280, 384).unwrap();
                let mut expected = rig.board.counters().core_masks;
                weight.check(8).unwrap();
                [1, 2, 4].into_iter().for_each(|mask| expected[mask] += 1);
                assert_eq!(rig.board.counters().core_masks, expected);
            }
            assert_eq!(rig.fact("submit_mode"), "one for each core");
            let timeouts = usize::from(symptom == Symptom::Timeout && boot == 0);
            assert_eq!(rig.board.counters().resets, timeouts);
        }
    }
}

#[test]
fn submits_for_each_core_end_once_another_program_has_disturbed_one() {
    let (disk, defect) =
        (Disk::new(), Injection::defect(Trigger::CoreMask, Symptom::OnlyFirstCore));
    let rig = disk.boot(Profile::Rk3588, defect);
    assert!(rig.fact("int8").starts_with("cores 3"));
    rig.board.inject(Injection::BystanderReset);
    Loaded::random(&rig.npu, I8, 1280, 384).unwrap().check(8).unwrap_err();
    let rig = disk.boot(Profile::Rk3588, defect);
    assert!(rig.report.failure.is_none() && rig.fact("int8").starts_with("cores 1"));
    assert_eq!(rig.board.counters().core_masks[2], 0);
}

#[test]
fn a_bad_core_is_left_out_on_the_vendor_kernel() {
    let board = Board::new(Profile::Rk3588);
    board.inject(Injection::BadCore(2));
    let rig = Rig::on(board, &NpuConfig::default());
    assert_eq!(failed_steps(&rig.report), ["int8 on 3 cores", "int8 on 3 cores, a submit each"]);
    assert!(rig.fact("int8").starts_with("cores 2") && rig.fact("fp16").starts_with("cores 2"));
    Loaded::random(&rig.npu, I8, 1024, 768).unwrap().check(64).unwrap();
}

#[test]
fn a_bad_core_cannot_be_avoided_on_rocket_so_the_npu_is_not_used() {
    let rig = Disk::new().boot(Profile::Rk3588Rocket, Injection::BadCore(2));
    assert!(rig.report.failure.as_ref().is_some_and(|why| why.contains("int8 on 3 cores")));
}

#[test]
fn fp16_that_fails_one_job_in_thirty_on_several_cores_is_found_and_remembered() {
    let (trigger, symptom) = (Trigger::Fp16OnOtherCore, Symptom::WrongAnswer);
    let (disk, rare) = (Disk::new(), Injection::Defect { trigger, symptom, every: 30 });
    assert_eq!(failed_steps(&disk.boot(Profile::Rk3588, rare).report), ["fp16 on 2 cores"]);
    let rig = disk.start(&Board::posing_as_real(Profile::Rk3588));
    assert!(rig.fact("fp16").starts_with("cores 1") && rig.fact("int8").starts_with("cores 3"));
    assert!(Disk::new().boot(Profile::Rk3588Rocket, rare).report.failure.is_some());
}

#[test]
fn an_fp16_failure_in_service_outlives_the_driver_until_the_owner_tests_again() {
    let (disk, board) = (Disk::new(), Board::posing_as_real(Profile::Rk3588));
    let rig = disk.start(&board);
    board.inject(Injection::Timeout);
    Loaded::random(&rig.npu, F16, 1024, 384).unwrap().check(32).unwrap_err();
    drop(rig);
    let rig = disk.start(&board);
    assert!(rig.fact("fp16").starts_with("cores 1") && rig.fact("int8").starts_with("cores 3"));
    assert_eq!(rig.npu.self_test(true, &host()).failure, None);
    assert!(disk.start(&board).fact("fp16").starts_with("cores 3"));
}
