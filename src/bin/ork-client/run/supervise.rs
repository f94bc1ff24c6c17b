//! Waiting for a program, and passing signals on to it.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// How a program ended.
pub struct Ending {
    pub status: ExitStatus,
    pub elapsed: Duration,
    /// Someone asked this process to stop meanwhile. The program may have ended normally even so.
    pub was_interrupted: bool,
}

/// A private daemon lives in this process, so this must outlive the program even after Ctrl-C.
pub fn supervise(mut command: Command) -> io::Result<Ending> {
    let mut signals =
        SignalsInfo::<WithRawSiginfo>::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
    let (start, mut was_interrupted) = (Instant::now(), false);
    let mut child = command.spawn()?;
    for signal in &mut signals {
        was_interrupted |= signal.si_signo != SIGCHLD;
        if child.try_wait()?.is_some() {
            break;
        }
        // The terminal's keys reach the program too, and llama.cpp quits at a second Ctrl-C.
        let typed = signal.si_code == libc::SI_KERNEL && signal.si_signo != SIGHUP;
        if let Some(signal) =
            Signal::from_named_raw(signal.si_signo).filter(|&it| it != Signal::CHILD && !typed)
        {
            kill_process(Pid::from_child(&child), signal)?;
        }
    }
    Ok(Ending { status: child.wait()?, elapsed: start.elapsed(), was_interrupted })
}
