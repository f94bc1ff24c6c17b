//! `ork-client`: Ork's command line. Each command has its own module.

mod args;
mod bench;
mod compare;
mod doctor;
mod explain;
mod inspect;
// A link to the Rust client's example, which `cargo package` follows as it would not a `#[path]`.
mod layer;
mod layer_timing;
mod linkage;
mod machine;
mod matmul;
mod model_fit;
mod operands;
mod output;
mod rows;
mod run;
mod selftest;
mod service;
mod status;
mod top;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use crate::args::{Cli, Command};

fn main() -> ExitCode {
    ork_vulkan::serve_probe_if_child();
    let cli = Cli::parse();
    if let Some(conflict) = cli.conflict() {
        Cli::command().error(ErrorKind::ArgumentConflict, conflict).exit();
    }
    let global = &cli.global;
    let mut status = ExitCode::SUCCESS;
    let result = match &cli.command {
        Command::Matmul(args) => matmul::run(global, args),
        Command::Rows(args) => rows::run(global, args),
        Command::Run(args) => run::run(global, args).map(|code| status = code),
        Command::Compare(args) => compare::run(global, args),
        Command::Bench(args) => bench::run(global, args),
        Command::Explain(args) => explain::run(global, args),
        Command::Inspect(args) => inspect::run(global, args),
        Command::Status(args) => status::run(global, args),
        Command::Top(args) => top::run(global, args),
        Command::Doctor(args) => doctor::run(global, args),
        Command::Selftest(args) => selftest::run(global, args),
    };
    match result.map_err(anyhow::Error::downcast::<clap::Error>) {
        Ok(()) => status,
        Err(Ok(usage)) => usage.format(&mut Cli::command()).exit(),
        Err(Err(failure)) => {
            output::complain(failure);
            ExitCode::FAILURE
        }
    }
}

/// An error that exits with status 2.
fn wrong_usage(cause: impl std::fmt::Display) -> anyhow::Error {
    clap::Error::raw(ErrorKind::ValueValidation, cause).into()
}
