//! The first connection, and what becomes of a program for which the plug-in cannot start.

use std::fmt::Display;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use ork_client::{Client, ConnectOptions, ErrorKind, Result};

use crate::{Event, say};

/// Set to 1, it says that the program must not run without Ork.
pub const REQUIRE_VARIABLE: &str = "ORK_REQUIRE";
/// How long a daemon is given to start, or to come back.
pub(crate) const DAEMON_WAIT: Duration = Duration::from_secs(20);
pub(crate) const DAEMON_POLL: Duration = Duration::from_millis(100);

/// Whether the user wants the program to end, where it would otherwise run without Ork.
pub fn is_required() -> bool {
    env::var_os(REQUIRE_VARIABLE).is_some_and(|value| value == "1" || value == "true")
}

/// Connects. If Ork [is required](is_required), this waits for the daemon.
pub fn connect() -> Result<Client> {
    if is_required() { wait_for_daemon(&Client::options(), say) } else { Client::connect() }
}

/// Connects to a daemon that may still be starting. `tell` is given a line if there is a wait.
pub fn wait_for_daemon(options: &ConnectOptions, tell: impl FnOnce(String)) -> Result<Client> {
    let (deadline, mut tell) = (Instant::now() + DAEMON_WAIT, Some(tell));
    loop {
        match options.connect() {
            Err(error) if error.kind() == ErrorKind::Disconnected && Instant::now() < deadline => {
                if let Some(tell) = tell.take() {
                    tell(format!("waiting up to {} s for the daemon", DAEMON_WAIT.as_secs()));
                }
                thread::sleep(DAEMON_POLL);
            }
            result => return result,
        }
    }
}

/// Says why the program runs without Ork, or ends it if Ork [is required](is_required). The hosts
/// take any error from a plug-in as a reason to carry on alone.
pub fn give_up(reason: impl Display) {
    Event::Unused.record(format_args!("{reason:#}"));
    if is_required() {
        say(format_args!("required by {REQUIRE_VARIABLE}, but cannot be used: {reason:#}"));
        process::exit(1);
    }
    say(format_args!("not in use: {reason:#}"));
}
