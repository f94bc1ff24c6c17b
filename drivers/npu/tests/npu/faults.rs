//! A fault must show as one, and never as a wrong answer. The daemon's tests cover the fallback.

use std::time::Duration;

use ork_driver_api::{Driver, Fault};
use ork_npu::{Npu, NpuConfig};
use ork_npu_sim::{Board, Check, Injection, Profile};
use ork_tensor::WeightType::{F16, I8, Q8_0};

use crate::rig::{KERNELS, Loaded, Rig, host};

#[test]
fn a_job_that_fails_in_the_middle_of_a_product_stops_the_rest() {
    let config = NpuConfig {
        job_ms: 1.try_into().unwrap(),
        cores: 1.try_into().ok(),
        ..NpuConfig::default()
    };
    let rig = Rig::on(Board::new(Profile::Rk3588), &config);
    let weight = Loaded::random(&rig.npu, Q8_0, 2048, 1024).unwrap();
    let before = rig.board.counters().submits;
    rig.board.inject_after(1, Injection::Timeout);
    assert!(matches!(weight.check(1024), Err(Fault::Device(why)) if why.contains("ETIMEDOUT")));
    assert!(weight.check(1).is_err());
    assert_eq!(rig.board.counters().submits - before, 2);
    assert_eq!(rig.npu.self_test(false, &host()).failure, None);
    weight.check(1).unwrap();
}

#[test]
fn an_old_result_never_passes_for_a_new_one() {
    for rig in KERNELS.map(Rig::new) {
        for ty in [I8, Q8_0, F16] {
            let weight = Loaded::random(&rig.npu, ty, 256, 32).unwrap();
            weight.check(5).unwrap();
            rig.board.inject(Injection::NothingWritten);
            let fault = weight.check(6).unwrap_err();
            assert!(
                matches!(&fault, Fault::Device(why) if why.contains("reported success")),
                "{fault}"
            );
        }
    }
}

#[test]
fn a_job_that_is_not_given_back_blocks_the_self_test_and_keeps_its_memory() {
    std::thread::scope(|scope| {
        for rig in KERNELS.map(Rig::new) {
            scope.spawn(move || {
                let weight = Loaded::random(&rig.npu, I8, 64, 32).unwrap();
                rig.board.inject(Injection::LateWrite(Duration::from_secs(600)));
                assert!(
                    matches!(weight.check(4), Err(Fault::Device(why)) if why.contains("timed out"))
                );
                drop(weight);
                assert!(
                    rig.npu
                        .self_test(false, &host())
                        .failure
                        .unwrap()
                        .contains("not given it back")
                );
                assert_ne!(rig.fact("weight_buffer_bytes"), "0");

                rig.board.heal();
                assert!((0..100).any(|_| {
                    std::thread::sleep(Duration::from_millis(20));
                    rig.npu.self_test(false, &host()).failure.is_none()
                }));
                assert_eq!(rig.fact("weight_buffer_bytes"), "0");
            });
        }
    });
}

#[test]
fn after_an_fp16_failure_on_the_vendor_kernel_fp16_keeps_to_one_core() {
    let rig = Rig::new(Profile::Rk3588);
    rig.board.inject(Injection::Timeout);
    Loaded::random(&rig.npu, F16, 1024, 384).unwrap().check(32).unwrap_err();
    assert_eq!(rig.npu.self_test(false, &host()).failure, None);
    assert!(rig.fact("fp16").starts_with("cores 1") && rig.fact("int8").starts_with("cores 3"));
}

#[test]
fn without_either_cache_sync_the_self_test_fails() {
    for profile in KERNELS {
        for missing in [Injection::DropSyncsToDevice, Injection::DropSyncsFromDevice] {
            let board = Board::new(profile);
            board.inject(missing);
            let npu = Npu::open(board.clone(), &NpuConfig::default(), None).unwrap();
            assert!(npu.self_test(false, &host()).failure.unwrap().contains("first job"));
            let is_flagged =
                board.violations().iter().any(|found| found.check == Check::UnsyncedRead);
            assert_eq!(is_flagged, missing == Injection::DropSyncsToDevice);
        }
    }
}

#[test]
fn a_band_that_times_out_is_not_held_against_the_fp16_job_behind_it() {
    let rig = Rig::new(Profile::Rk3588);
    let [int8, fp16] = [Q8_0, F16].map(|ty| Loaded::random(&rig.npu, ty, 64, 64).unwrap());
    let (before, copy) = (rig.fact("fp16"), int8.copy.as_ref().unwrap());
    let mut band = rig.npu.bands().unwrap().open_band(32, &[copy]).unwrap();
    rig.board.inject_after(0, Injection::Timeout);
    band.start(&host()).unwrap();
    assert!(matches!(fp16.check(4), Err(Fault::Device(_))));
    drop(band);

    rig.board.heal();
    rig.npu.self_test(false, &host());
    assert_eq!(rig.fact("fp16"), before);
}
