//! A daemon that belongs to the program which started it.
//!
//! The owner may be killed with no chance to stop the daemon. The kernel's parent-death signal does
//! not help, since it comes when the starting *thread* ends. So the owner holds the other end of
//! standard input, which the kernel closes however the process ends.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::thread;

use anyhow::Result;
use ork_daemon::{Config, Daemon};
use signal_hook::iterator::Signals;

/// Prints the path of a temporary socket, and serves it until standard input ends or a signal comes.
pub fn serve(config: Config, mut signals: Signals) -> Result<()> {
    // Ctrl-C goes to the owner's whole process group. A new session would escape it too, but the
    // kernel schedules sessions apart, and idle workers could then not yield to the owner's threads.
    // This fails only for the leader of a session, which has its own group already.
    let _ = rustix::process::setpgid(None, None);
    let daemon = Daemon::private(config)?;
    io::stdout().write_all(&[daemon.socket().as_os_str().as_bytes(), b"\n"].concat())?;
    let waiting = signals.handle();
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        waiting.close();
    });
    signals.forever().next();
    Ok(())
}
