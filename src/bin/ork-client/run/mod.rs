//! `ork-client run`: starts a program with the plug-ins loaded, and reports what Ork did for it.

mod launcher;
mod offloading;
mod plugins;
mod python;
mod report;
mod supervise;
mod unused;

use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::Result;

pub use self::launcher::{Launched, Launcher};
pub use self::plugins::Plugins;
pub use self::report::Report;
pub use self::supervise::{Ending, supervise};
use crate::args::{Global, Run};
use crate::output::complain;

/// Runs the program, and ends as it did.
pub fn run(global: &Global, args: &Run) -> Result<ExitCode> {
    let launcher = Launcher::new(global, &args.launch, &args.program)?;
    let launched = launcher.run(|_| {})?;
    // Standard output is the program's.
    if global.json {
        eprintln!("{}", serde_json::to_string_pretty(&launched.report)?);
    } else {
        complain(launcher.summary(&launched));
    }
    let status = launched.ending.status;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}
