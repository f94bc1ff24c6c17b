//! `ork-daemon`: runs the daemon as a process, under systemd or by hand.

mod args;
mod log;
mod private;

use std::os::fd::FromRawFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use args::Args;
use clap::Parser;
use ork_daemon::{Config, ConfigError, Daemon, Devices};
use ork_protocol::DEFAULT_SOCKET;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{error, info};

fn main() -> ExitCode {
    ork_vulkan::serve_probe_if_child();
    run(&Args::parse()).map_or_else(
        |error| {
            eprintln!("ork-daemon: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(args: &Args) -> Result<()> {
    let config = load_config(args)?;
    if args.check_config {
        let warnings = config.warnings();
        ensure!(warnings.is_empty(), "{}", warnings.join("\nork-daemon: "));
        println!("the configuration is valid");
        return Ok(());
    }
    // A core dump would put every client's tensors on disk.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Signals are caught from here on. Their thread starts after the daemon has set up the heap.
    let signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    if args.private {
        return private::serve(config, signals);
    }
    let log = log::Log::start(config.log);
    let daemon = start(args, &config)?;
    let signals = forward(signals);
    info!("listening on {}", daemon.socket().display());
    notify(&[NotifyState::Ready]);

    let watchdog = sd_notify::watchdog_enabled().map_or(Duration::MAX, |timeout| timeout / 3);
    loop {
        match signals.recv_timeout(watchdog) {
            Ok(SIGHUP) => match load_config(args) {
                Ok(config) => {
                    daemon.reload(&config);
                    log.set_level(config.log);
                    info!("reloaded the configuration");
                }
                Err(cause) => error!("keeping the old configuration: {cause}"),
            },
            Ok(_) => break,
            Err(_) if daemon.is_making_progress() => notify(&[NotifyState::Watchdog]),
            Err(_) => error!("the CPU or the listener is stuck, so the watchdog goes unanswered"),
        }
    }
    info!("stopping");
    notify(&[NotifyState::Stopping]);
    Ok(())
}

fn load_config(args: &Args) -> Result<Config, ConfigError> {
    let default =
        Some(Path::new(Config::DEFAULT_PATH)).filter(|path| !args.private && path.exists());
    let mut config =
        args.config.as_deref().or(default).map(Config::load).transpose()?.unwrap_or_default();
    config.simulate.clone_from(&args.simulate);
    Ok(config)
}

fn start(args: &Args, config: &Config) -> Result<Daemon> {
    let inherited = sd_notify::listen_fds()?.next();
    let devices = Devices::new(config)?;
    let socket =
        args.socket.as_deref().or(config.socket.as_deref()).unwrap_or(Path::new(DEFAULT_SOCKET));
    Ok(match inherited {
        // SAFETY: systemd passed the descriptor to this process, and nothing else takes it.
        Some(fd) => Daemon::serve(unsafe { UnixListener::from_raw_fd(fd) }, devices, config)?,
        None => Daemon::listen(socket, devices, config)?,
    })
}

fn forward(mut signals: Signals) -> mpsc::Receiver<i32> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    receiver
}

/// Without systemd there is nobody to tell.
fn notify(state: &[NotifyState]) {
    let _ = sd_notify::notify(state);
}
