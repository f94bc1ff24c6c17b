//! The command line. This file needs only clap, strum and ork-tensor, so that man pages and
//! completions can be generated from it alone.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use ork_tensor::{Backend, MAX_ROWS, Precision, WeightType};
use strum::VariantNames;

/// Runs programs and matrix products through the Ork daemon, and shows what the daemon is doing
#[derive(Parser)]
#[command(
    name = "ork-client",
    version,
    after_help = "Exit status: 0 done, 1 failed, 2 wrong usage."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

/// The options that every command takes, before or after its name.
#[derive(Args)]
#[command(next_help_heading = "Options for every command", about = None)]
pub struct Global {
    /// The daemon's socket [default: $ORK_SOCKET, or /run/ork/ork.sock]
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Serve this one command from a private daemon
    #[arg(long, global = true)]
    pub standalone: bool,
    /// Give a private daemon a simulated NPU; implies --standalone
    #[arg(long, global = true, value_name = "PROFILE", value_parser = ["rk3588", "rk3588-rocket"])]
    pub simulate: Option<String>,
    /// Configure a private daemon from this file; implies --standalone
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Global {
    pub fn is_private(&self) -> bool {
        self.standalone || self.simulate.is_some() || self.config.is_some()
    }
}

impl Cli {
    /// What clap cannot check, since these options may stand on either side of the command's name.
    pub fn conflict(&self) -> Option<&'static str> {
        match (&self.command, &self.global) {
            (_, global) if global.socket.is_some() && global.is_private() => Some(
                "--socket names a running daemon, so it cannot be used with --standalone, \
                 --simulate or --config",
            ),
            (Command::Bench(Bench { threads: Some(_), .. }), global) if !global.is_private() => {
                Some(
                    "--threads needs --standalone: a running daemon has cpu.threads in its ork.toml",
                )
            }
            (Command::Status(Status { prometheus: true, .. }), Global { json: true, .. }) => {
                Some("--prometheus cannot be used with --json")
            }
            _ => None,
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a ggml program such as llama.cpp, or a Python script's ONNX Runtime, on Ork
    Run(Run),
    /// Time a program with Ork and without, in turn
    Compare(Compare),
    /// Multiply activations by a weight: Y = X * W^T
    Matmul(Matmul),
    /// Fetch rows of a weight as float32
    Rows(Rows),
    /// Time products, checking every result
    Bench(Bench),
    /// Show how each backend would run a shape, or where a model would run
    Explain(Explain),
    /// List a file's tensors, how much of it Ork takes, and where that would run
    Inspect(Inspect),
    /// Show the backends, clients and memory
    Status(Status),
    /// Watch the daemon live
    Top(Top),
    /// Find what makes Ork slow or unavailable on this machine, or for a program, and how to cure it
    Doctor(Doctor),
    /// Check each backend against known answers, and report on the board; switches a new NPU on
    Selftest(Selftest),
}

/// Where and how accurately a product runs.
#[derive(Args, Clone, Copy, Default)]
pub struct Route {
    /// Where to run; a named backend never falls back
    #[arg(long, default_value = "auto", value_parser = backend())]
    pub backend: BackendOrAuto,
    /// auto may quantise activations to 8 bits (each row within about 5%); high keeps each within 0.2%
    #[arg(long, default_value = "auto", value_parser = named::<Precision>())]
    pub precision: Precision,
}

#[derive(Args)]
#[command(after_help = "Exit status: the program's own, or 1 if it could not be started.")]
pub struct Run {
    #[command(flatten)]
    pub launch: Launch,
    /// The program and its arguments, such as: llama-server -m model.gguf
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub program: Vec<OsString>,
}

#[derive(Args)]
pub struct Compare {
    /// How many times to run the program each way
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u8).range(1..))]
    pub rounds: u8,
    #[command(flatten)]
    pub launch: Launch,
    /// A program that ends by itself, and its arguments, such as: llama-bench -m model.gguf
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    pub program: Vec<OsString>,
}

/// How a program is run on Ork.
#[derive(Args)]
pub struct Launch {
    /// Write what ran on Ork, and what was left to the program, as JSON
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    #[command(flatten)]
    pub route: Route,
    /// The program's share of a busy device [default: $ORK_PRIORITY, or normal]
    #[arg(long, value_parser = ["interactive", "normal", "batch"])]
    pub priority: Option<String>,
    /// What status and top call it [default: $ORK_NAME, or its model's file]
    #[arg(long)]
    pub name: Option<String>,
    /// Wait up to 20 seconds for the daemon, and fail rather than run without Ork [also: ORK_REQUIRE=1]
    #[arg(long)]
    pub require: bool,
}

#[derive(Args)]
pub struct Matmul {
    /// W, of shape [N,K] or [E,N,K], in a GGUF, safetensors or npy file
    #[arg(long, value_name = "FILE[:TENSOR]")]
    pub weights: PathBuf,
    /// X, of shape [...,K]; with --ids, [T,K] or [T,U,K]
    #[arg(long, value_name = "X.npy")]
    pub input: PathBuf,
    /// Where to write Y, of shape [...,N]; with --ids, [T,U,N]
    #[arg(long, value_name = "Y.npy")]
    pub output: PathBuf,
    /// The experts that each token uses, of shape [T,U]; -1 gives a row of zeros
    #[arg(long, value_name = "IDS.npy")]
    pub ids: Option<PathBuf>,
    #[command(flatten)]
    pub route: Route,
}

#[derive(Args)]
pub struct Rows {
    /// The table, of shape [N,K], in a GGUF, safetensors or npy file
    #[arg(long, value_name = "FILE[:TENSOR]")]
    pub weights: PathBuf,
    /// Row numbers, of any shape
    #[arg(long, value_name = "IDS.npy")]
    pub ids: PathBuf,
    /// Where to write the rows
    #[arg(long, value_name = "Y.npy")]
    pub output: PathBuf,
    #[command(flatten)]
    pub route: Route,
}

#[derive(Args)]
pub struct Bench {
    /// Take one weight of each shape and type from this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["shape", "types"])]
    pub model: Option<PathBuf>,
    /// Shapes to time on random data [default: 1x2048x2048,512x2048x2048]
    #[arg(long, value_name = "MxKxN", value_delimiter = ',')]
    pub shape: Vec<Shape>,
    /// Weight types [default: i8,f16,q8_0,q4_0]
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = named::<WeightType>())]
    pub types: Vec<WeightType>,
    /// Values of M to time each weight at [default: 1,512, or the shape's own]
    #[arg(short, value_name = "M", value_delimiter = ',', value_parser = rows)]
    pub m: Vec<usize>,
    #[command(flatten)]
    pub route: Route,
    /// CPU threads; needs --standalone, since a running daemon's are set in its configuration
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    pub threads: Option<u8>,
    /// How long to spend timing each product
    #[arg(long, default_value = "0.25", value_parser = seconds)]
    pub seconds: Duration,
    /// Sweep M on each backend, and draw throughput against it
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

#[derive(Args)]
pub struct Explain {
    /// Say how much of this model Ork takes, and where it would run
    #[arg(long, value_name = "FILE", conflicts_with_all = ["shape", "ty"])]
    pub model: Option<PathBuf>,
    /// The product's shape
    #[arg(long, value_name = "MxKxN", required_unless_present = "model")]
    pub shape: Option<Shape>,
    /// The weight's type; X is i8 for i8, and otherwise f32
    #[arg(
        long = "type",
        value_name = "TYPE",
        ignore_case = true,
        required_unless_present = "model"
    )]
    #[arg(value_parser = named::<WeightType>())]
    pub ty: Option<WeightType>,
    #[command(flatten)]
    pub route: Route,
}

#[derive(Args)]
pub struct Inspect {
    /// A GGUF, safetensors or npy file
    pub file: PathBuf,
}

#[derive(Args)]
pub struct Status {
    /// Add calls and time by tactic, and the reasons for declined work
    #[arg(long)]
    pub profile: bool,
    /// Print metrics for node_exporter's textfile collector
    #[arg(long, conflicts_with = "profile")]
    pub prometheus: bool,
}

#[derive(Args)]
pub struct Top {
    /// The time between updates
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    pub interval: Duration,
    /// Stop after this many updates [default: 1 unless the output is a terminal]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
}

#[derive(Args)]
pub struct Doctor {
    /// Also say whether this program can use Ork, such as: llama-server
    pub program: Option<OsString>,
    /// Read sys, proc, dev, etc and usr under this folder, such as a host's in a container
    #[arg(long, value_name = "DIR", default_value = "/")]
    pub sysroot: PathBuf,
}

#[derive(Args)]
pub struct Selftest {
    /// Test this backend alone, which must then be present
    #[arg(long, value_parser = named::<Backend>())]
    pub backend: Option<Backend>,
    /// Leave out the timings of the benchmark shapes
    #[arg(long)]
    pub no_timings: bool,
    /// Also write the report here, as JSON [default: ork-selftest.json, for an NPU's first test]
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
}

/// The shape of a product: X is `m` by `k`, and W is `n` by `k`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split(['x', 'X']).collect::<Vec<_>>()[..] {
            [m, k, n] => Ok(Self { m: rows(m)?, k: rows(k)?, n: rows(n)? }),
            _ => Err("a shape is MxKxN, such as 512x2048x2048".into()),
        }
    }
}

fn rows(text: &str) -> Result<usize, String> {
    let rows = text.parse().ok().filter(|rows| (1..=MAX_ROWS).contains(rows));
    rows.ok_or_else(|| format!("a dimension is a whole number from 1 to {MAX_ROWS}"))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("a time is from 0.001 to 3600 seconds")
}

fn named<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.to_lowercase().parse::<T>())
}

fn backend() -> impl TypedValueParser<Value = BackendOrAuto> {
    let names = ["auto"].iter().chain(Backend::VARIANTS);
    PossibleValuesParser::new(names).map(|name| name.parse().ok())
}

/// An alias, or clap would take the `Option` to mean that the flag is absent.
type BackendOrAuto = Option<Backend>;
