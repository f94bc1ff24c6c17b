//! The self-test: what it unlocks, what it records, and what it learns.

use std::fs;
use std::io;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;

use ork_driver_api::{Driver, Kernel, SelfTest};
use ork_npu::{FullK, Npu, NpuConfig};
use ork_npu_sim::{Board, Injection, Profile};
use ork_tensor::WeightType::I8;
use parking_lot::Mutex;

use crate::rig::{KERNELS, Loaded, Rig, host, step};

const RECORD: &str = "npu-selftest.json";

/// A simulated board that passes for a real one, and calls `watch` after each request.
struct Disguised<F> {
    board: Arc<Board>,
    boot: &'static str,
    watch: F,
}

impl<F: Fn(&Board) + Send + Sync> Kernel for Disguised<F> {
    fn is_simulated(&self) -> bool {
        false
    }

    fn read_dir(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        self.board.read_dir(path)
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        self.board.read_link(path)
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        if path.ends_with("boot_id") { Ok(self.boot.into()) } else { self.board.read(path) }
    }

    fn open(&self, path: &Path) -> io::Result<RawFd> {
        self.board.open(path)
    }

    unsafe fn close(&self, fd: RawFd) {
        // SAFETY: passed on from the caller.
        unsafe { self.board.close(fd) }
    }

    unsafe fn ioctl(&self, fd: RawFd, request: u32, argument: &mut [u8]) -> io::Result<i32> {
        // SAFETY: passed on from the caller.
        let reply = unsafe { self.board.ioctl(fd, request, argument) };
        (self.watch)(&self.board);
        reply
    }

    fn map(&self, fd: RawFd, offset: u64, len: usize) -> io::Result<NonNull<u8>> {
        self.board.map(fd, offset, len)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: passed on from the caller.
        unsafe { self.board.unmap(start, len) }
    }
}

/// Starts a daemon's NPU on a vendor kernel that passes for real.
fn start(
    boot: &'static str,
    state_dir: Option<&Path>,
    watch: impl Fn(&Board) + Send + Sync + 'static,
) -> Rig {
    let board = Board::new(Profile::Rk3588);
    let kernel = Arc::new(Disguised { board: board.clone(), boot, watch });
    let npu = Npu::open(kernel, &NpuConfig::default(), state_dir).unwrap();
    let report = npu.self_test(false, &host());
    Rig { board, npu, report }
}

fn failed_steps(report: &SelfTest) -> Vec<&str> {
    report.steps.iter().filter(|step| step.outcome == "failed").map(|step| &*step.name).collect()
}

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
fn a_bad_core_is_left_out() {
    for profile in KERNELS {
        let board = Board::new(profile);
        board.inject(Injection::BadCore(2));
        let rig = Rig::on(board, &NpuConfig::default());
        assert_eq!(failed_steps(&rig.report), ["int8 on 3 cores", "fp16 on 3 cores"]);
        assert!(rig.fact("int8").starts_with("cores 2"));
        Loaded::random(&rig.npu, I8, 1024, 768).unwrap().check(64).unwrap();
    }
}

#[test]
fn an_extended_k_that_fails_stays_shut_and_the_others_open() {
    let config = NpuConfig { full_k: FullK::Extended, ..NpuConfig::default() };
    let board = Board::new(Profile::Rk3588);
    // The basic steps take 13 jobs, the powers of two take 2, and each extended K takes 3.
    board.inject_after(13 + 2 + 3, Injection::WrongAnswer);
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
    let folder = tempfile::tempdir().unwrap();
    let (record, on_disk) = (folder.path().join(RECORD), Arc::new(Mutex::new(None)));
    // What would be on disk had the board frozen in the first job that reached the third core.
    let (path, frozen) = (record.clone(), on_disk.clone());
    start("first", Some(folder.path()), move |board| {
        if board.counters().core_jobs[2] > 0 {
            frozen.lock().get_or_insert_with(|| fs::read(&path).unwrap());
        }
    });
    let restore = || fs::write(&record, on_disk.lock().as_ref().unwrap()).unwrap();

    restore();
    for boot in ["second", "third"] {
        let rig = start(boot, Some(folder.path()), |_| {});
        let (outcome, why) = step(&rig.report, "int8 on 3 cores");
        assert!(outcome == "skipped" && why.contains("hung") && why.contains(RECORD), "{why}");
        assert!(rig.report.failure.is_none() && rig.fact("int8").starts_with("cores 2"));
    }
    // Within the same boot, it was only the daemon that was stopped.
    restore();
    assert!(start("first", Some(folder.path()), |_| {}).fact("int8").starts_with("cores 3"));
}

#[test]
fn a_record_from_the_first_release_still_stops_its_step() {
    let folder = tempfile::tempdir().unwrap();
    let record = r#"{"RK3588, Linux 6.1.115-simulated, rknpu 0.9.8":
        {"started": {"first job": "earlier"}, "passed": [], "added later": 1}}"#;
    fs::write(folder.path().join(RECORD), record).unwrap();
    let rig = start("now", Some(folder.path()), |_| {});
    assert!(rig.report.failure.as_ref().unwrap().contains("may have hung the board"));
    assert_eq!(rig.board.counters().submits, 0);
}

#[test]
fn with_nowhere_to_record_only_proven_steps_run() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(RECORD), "damaged").unwrap();
    for state_dir in [None, Some(folder.path()), Some(&folder.path().join(RECORD).join("below"))] {
        let rig = start("boot", state_dir, |_| {});
        assert_eq!((&rig.report.failure, step(&rig.report, "full-k").0), (&None, "passed"));
        assert!(step(&rig.report, "int8 chain").1.contains("could not be recorded"));
        assert_eq!(rig.fact("int8"), "cores 1, chains off, dma-buf off");

        let before = rig.board.counters();
        Loaded::random(&rig.npu, I8, 1536, 64).unwrap().check(400).unwrap();
        let after = rig.board.counters();
        assert_eq!([after.submits - before.submits, after.tasks - before.tasks], [3, 3]);
    }
    assert_eq!(fs::read(folder.path().join(RECORD)).unwrap(), b"damaged");
}
