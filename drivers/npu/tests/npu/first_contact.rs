//! On a real board, the owner starts the first self-test.

use std::sync::{Arc, OnceLock, Weak};

use ork_driver_api::{Driver, StepOutcome};
use ork_npu::{Npu, NpuConfig, awaits_selftest};
use ork_npu_sim::{Board, Injection, Profile};
use parking_lot::Mutex;

use crate::real::{Disk, Watched};
use crate::rig::{KERNELS, host, step};

// As a6b369d wrote them, on a simulated vendor kernel that posed as real.
const OLD_PASS: &str = include_str!("../records/a6b369d-passed.json");
const OLD_FAILURE: &str = include_str!("../records/a6b369d-failed.json");
const OLD_FREEZE: &str = include_str!("../records/a6b369d-froze.json");
const OLD_FREEZE_THEN_PASS: &str = include_str!("../records/a6b369d-froze-then-passed.json");

#[test]
fn only_a_usable_real_npu_that_the_owner_has_not_decided_on_awaits_its_self_test() {
    let with = |enabled| NpuConfig { enabled, ..NpuConfig::default() };
    for profile in KERNELS {
        let board = Board::posing_as_real(profile);
        let awaits = |enabled| awaits_selftest(&*board, &with(enabled), None);
        assert_eq!([None, Some(true), Some(false)].map(awaits), [true, false, false]);
        assert_eq!(board.counters().opens, 0);
        assert!(!awaits_selftest(&*Board::new(profile), &with(None), None));
        assert!(Disk::with_record("damaged").awaits_selftest(profile));
    }
    for profile in [Profile::NoNpu, Profile::DmaHeap, Profile::Rk3576, Profile::Rk3588Rknpu08] {
        assert!(!Disk::new().awaits_selftest(profile), "{profile}");
    }
    let daring = NpuConfig { allow_old_driver: true, ..NpuConfig::default() };
    assert!(awaits_selftest(&*Board::posing_as_real(Profile::Rk3588Rknpu08), &daring, None));
}

#[test]
fn a_pass_counts_on_every_kernel_and_for_good() {
    for profile in KERNELS {
        let (disk, board) = (Disk::new(), Board::posing_as_real(profile));
        disk.start(&Board::new(profile));
        assert!(disk.awaits_selftest(profile), "a simulated pass says nothing of the board");
        assert_eq!(disk.start(&board).report.failure, None);
        board.inject(Injection::Dead);
        assert!(disk.start(&board).report.failure.is_some());
        assert_eq!(KERNELS.map(|profile| disk.awaits_selftest(profile)), [false; 2]);
    }
}

#[test]
fn a_first_contact_that_failed_or_froze_is_no_pass() {
    for profile in KERNELS {
        let (disk, board) = (Disk::new(), Board::posing_as_real(profile));
        board.inject_after(20, Injection::Dead);
        assert!(disk.start(&board).report.failure.is_some() && disk.awaits_selftest(profile));

        // By the last step, every basic one has passed.
        let (disk, board) = (Disk::new(), Board::posing_as_real(profile));
        let record = disk.record();
        disk.start_until(&board, true, move |board| {
            let text = std::fs::read_to_string(&record).unwrap_or_default();
            text.contains("\"benchmark\":").then(|| board.inject(Injection::Dead)).is_some()
        });
        assert!(disk.awaits_selftest(profile));
    }
}

#[test]
fn records_of_a6b369d_keep_their_passes_and_their_hangs() {
    let cases = [
        (OLD_PASS, false, StepOutcome::Passed),
        (OLD_FAILURE, true, StepOutcome::Passed),
        (OLD_FREEZE, true, StepOutcome::Skipped),
        (OLD_FREEZE_THEN_PASS, false, StepOutcome::Skipped),
    ];
    for (record, awaits, outcome) in cases {
        let disk = Disk::with_record(record);
        assert_eq!(KERNELS.map(|profile| disk.awaits_selftest(profile)), [awaits; 2]);
        let rig = disk.start(&Board::posing_as_real(Profile::Rk3588));
        assert_eq!((&rig.report.failure, rig.report.facts.get("record")), (&None, None));
        assert_eq!(step(&rig.report, "int8 on 2 cores").0, outcome);
        assert!(!disk.awaits_selftest(Profile::Rk3588));
    }
}

#[test]
fn each_step_is_shown_while_it_runs_and_the_first_use_one_core() {
    for profile in KERNELS {
        let (disk, board) = (Disk::new(), Board::posing_as_real(profile));
        let (opened, shown) =
            (Arc::new(OnceLock::<Weak<Npu>>::new()), Arc::new(Mutex::new(vec![])));
        let (npu, seen, watched) = (opened.clone(), shown.clone(), board.clone());
        let submits = Mutex::new(0);
        let watch = move |_| {
            let counters = watched.counters();
            if std::mem::replace(&mut *submits.lock(), counters.submits) < counters.submits {
                let facts = npu.get().unwrap().upgrade().unwrap().describe().facts;
                seen.lock().push((facts["self_test_step"].clone(), counters.core_jobs[1]));
            }
        };
        let kernel = Arc::new(Watched { board, watch });
        let npu = Arc::new(Npu::open(kernel, &NpuConfig::default(), Some(disk.path())).unwrap());
        opened.set(Arc::downgrade(&npu)).unwrap();
        let report = npu.self_test(false, &host());
        assert!(!npu.describe().facts.contains_key("self_test_step"));

        let mut shown = shown.lock();
        let widened = shown.iter().find(|(_, second_core)| *second_core > 0).unwrap();
        assert_eq!(widened.0, "int8 on 2 cores");
        shown.dedup_by(|a, b| a.0 == b.0);
        // So no step passes without a job.
        let passed = report.steps.iter().filter(|step| step.outcome == StepOutcome::Passed);
        assert!(passed.map(|step| &step.name).eq(shown.iter().map(|(name, _)| name)), "{shown:?}");
    }
}
