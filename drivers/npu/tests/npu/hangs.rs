//! Whatever a step does to a board, it does it once.

use ork_driver_api::StepOutcome;
use ork_npu_sim::{Board, Injection, Profile, Symptom, Trigger};
use ork_tensor::WeightType::{F16, I8};

use crate::real::Disk;
use crate::rig::{KERNELS, Loaded, Rig, step};

fn serves(rig: &Rig) {
    assert_eq!(rig.report.failure, None);
    for ty in [I8, F16] {
        Loaded::random(&rig.npu, ty, 2048, 384).unwrap().check(40).unwrap();
    }
}

#[test]
fn no_defect_freezes_a_board_twice() {
    use Trigger::*;
    let either = [OtherCore, Fp16OnOtherCore, Chain, DeepTask, StreamedWeights];
    let cases = KERNELS.into_iter().flat_map(|profile| either.map(|trigger| (profile, trigger)));
    for (profile, trigger) in cases.chain([(Profile::Rk3588, CoreMask), (Profile::Rk3588, Import)])
    {
        let (disk, defect) = (Disk::new(), Injection::defect(trigger, Symptom::Freeze));
        assert_eq!(disk.boot(profile, defect).board.counters().freezes, 1, "{trigger:?}");
        // The record must also outlast a boot that skips the step, which one case shows.
        for _reboot in 0..1 + usize::from(trigger == Chain) {
            let rig = disk.boot(profile, defect);
            assert_eq!(rig.board.counters().freezes, 0, "{trigger:?} on {profile}");
            if profile.is_rocket() && matches!(trigger, OtherCore | Fp16OnOtherCore) {
                // There even one file's jobs may land on the core that froze.
                assert!(rig.report.failure.is_some() && rig.board.counters().submits == 0);
            } else {
                serves(&rig);
            }
        }
    }
}

#[test]
fn a_step_that_stuck_the_npu_or_timed_out_is_not_run_again() {
    for profile in KERNELS {
        for symptom in [Symptom::StuckNpu, Symptom::Timeout] {
            let (disk, defect) = (Disk::new(), Injection::defect(Trigger::Chain, symptom));
            let first = disk.boot(profile, defect);
            assert_eq!(first.report.failure.is_some(), symptom == Symptom::StuckNpu);
            let rig = disk.boot(profile, defect);
            assert_eq!(
                step(&rig.report, "int8 chain").0,
                StepOutcome::Skipped,
                "{symptom:?} on {profile}"
            );
            serves(&rig);
            assert_eq!(rig.board.counters().resets, 0);
            assert!(rig.fact("fp16").starts_with("cores 3, chains off"));
        }
    }
}

#[test]
fn a_basic_step_that_stuck_the_npu_at_first_contact_is_not_run_again() {
    for profile in KERNELS {
        let (disk, board) = (Disk::new(), Board::posing_as_real(profile));
        board.inject_after(9, Injection::Dead);
        assert_eq!(step(&disk.start(&board).report, "full banks").0, StepOutcome::Failed);
        let rig = disk.start(&Board::posing_as_real(profile));
        assert!(rig.report.failure.as_ref().is_some_and(|why| why.contains("full banks")));
        assert_eq!(rig.board.counters().submits, 0);

        // An NPU that something else has stuck says nothing of any step.
        let (disk, board) = (Disk::new(), Board::posing_as_real(profile));
        board.inject(Injection::Dead);
        assert!(disk.start(&board).report.failure.is_some());
        serves(&disk.start(&Board::posing_as_real(profile)));
    }
}

#[test]
fn a_freeze_in_a_step_that_only_the_owner_runs_holds_in_service_too() {
    let start = |step: &str| {
        let system = "RK3588, Linux 6.1.115-simulated, rknpu 0.9.8";
        let record = format!(r#"{{"{system}": {{"started": {{"{step}": "earlier"}}}}}}"#);
        Disk::with_record(&record).start(&Board::posing_as_real(Profile::Rk3588))
    };
    assert_eq!(start("after idling").board.counters().submits, 0);
    let rig = start("benchmark");
    assert_eq!(rig.fact("int8"), "cores 1, chains off, dma-buf off");
    serves(&rig);
}

#[test]
fn under_a_new_kernel_only_the_owner_tries_a_step_that_froze_the_board() {
    let (disk, defect) = (Disk::new(), Injection::defect(Trigger::Chain, Symptom::Freeze));
    disk.boot(Profile::Rk3588, defect);
    let rig = disk.boot(Profile::Rk3588Rocket, defect);
    assert!(step(&rig.report, "int8 chain").1.contains("ork-client selftest"));
    serves(&rig);

    let mended = Board::posing_as_real(Profile::Rk3588Rocket);
    assert_eq!(
        step(&disk.start_until(&mended, true, |_| false).report, "int8 chain").0,
        StepOutcome::Passed
    );
    assert!(disk.start(&mended).fact("fp16").contains("chains on"));
}
