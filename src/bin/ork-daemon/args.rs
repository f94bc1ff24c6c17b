//! The command line.

use std::path::PathBuf;

/// Runs models and matrix products for local programs, on the NPU, on Vulkan or on the CPU.
///
/// SIGHUP reloads the limits, the thread count and the log level. SIGTERM lets running work finish,
/// and stops.
#[derive(clap::Parser)]
#[command(name = "ork-daemon", version)]
pub struct Args {
    /// The configuration [default: /etc/ork/ork.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Where to listen, unless systemd passes a socket [default: /run/ork/ork.sock]
    #[arg(long, value_name = "PATH", env = "ORK_SOCKET")]
    pub socket: Option<PathBuf>,

    /// Run the NPU driver on a simulated board, with the vendor kernel or with mainline's
    #[arg(long, value_name = "PROFILE", value_parser = ["rk3588", "rk3588-rocket"])]
    pub simulate: Option<String>,

    /// Serve the program that starts it: print the path of a temporary socket, and stop when
    /// standard input ends. There is no log, and no configuration but --config
    #[arg(long, conflicts_with = "socket")]
    pub private: bool,

    /// Check the configuration and exit
    #[arg(long)]
    pub check_config: bool,
}
