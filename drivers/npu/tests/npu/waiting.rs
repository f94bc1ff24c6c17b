//! How long the driver waits for a job, and which time counts.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use ork_driver_api::Fault;
use ork_npu_sim::{Board, Injection, Profile};
use ork_tensor::WeightType::I8;

use crate::real::Watched;
use crate::rig::{KERNELS, Loaded, Rig};

/// The requests in which each kernel waits for a job: `rknpu`'s submit and `rocket`'s `PREP_BO`.
const WAITS: [u32; 2] = [0xc068_6441, 0x4010_6442];
/// Names the profile for the copy of the test that gets stopped.
const STOPPED_BOARD: &str = "ORK_TEST_STOPPED_BOARD";

#[test]
fn a_timeout_that_the_kernel_reports_late_is_still_a_timeout() {
    let rig = Rig::new(Profile::Rk3588);
    rig.board.inject(Injection::LateWrite(Duration::from_millis(2700)));
    let fault = Loaded::random(&rig.npu, I8, 64, 32).unwrap().check(4).unwrap_err();
    assert!(matches!(&fault, Fault::Device(why) if why.contains("ETIMEDOUT")), "{fault}");
}

#[test]
fn time_in_which_the_process_was_stopped_is_no_fault() {
    if let Ok(profile) = std::env::var(STOPPED_BOARD) {
        return stop_during_a_job(profile.parse().unwrap());
    }
    let children = KERNELS.map(|profile| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "waiting::time_in_which_the_process_was_stopped_is_no_fault"]);
        let child = command.env(STOPPED_BOARD, profile.to_string()).spawn().unwrap();
        let pid = Pid::from_raw(child.id().cast_signed());
        let stopped = waitpid(pid, Some(WaitPidFlag::WUNTRACED));
        (child, pid, stopped)
    });
    // Longer than the driver waits for any small job.
    sleep(Duration::from_secs(4));
    let outcomes = children.map(|(mut child, pid, stopped)| {
        let was_stopped = matches!(stopped, Ok(WaitStatus::Stopped(..)));
        was_stopped && kill(pid, Signal::SIGCONT).is_ok() && child.wait().unwrap().success()
    });
    assert_eq!(outcomes, [true; 2]);
}

fn stop_during_a_job(profile: Profile) {
    let (board, is_armed) = (Board::new(profile), Arc::new(AtomicBool::new(false)));
    let armed = is_armed.clone();
    let watch = move |request| {
        if WAITS.contains(&request) && armed.swap(false, SeqCst) {
            kill(Pid::this(), Signal::SIGSTOP).unwrap();
            // The thread that waits for this one wakes first.
            sleep(Duration::from_millis(200));
        }
    };
    let rig = Rig::tested(&board, Arc::new(Watched { board: board.clone(), watch }), None, false);
    is_armed.store(true, SeqCst);
    Loaded::random(&rig.npu, I8, 64, 32).unwrap().check(4).unwrap();
}
