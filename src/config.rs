//! The configuration file. `systemd/ork.toml` shows every key with its default.

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::{fs, io};

use bytesize::ByteSize;
use ork_npu::NpuConfig;
use ork_protocol::plain_text;
use ork_vulkan::VulkanConfig;
use serde::Deserialize;

/// Everything that can be configured.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Where to listen, unless systemd or the command line says.
    pub socket: Option<PathBuf>,
    /// How much to log.
    pub log: LogLevel,
    /// The simulated board to run on. Only a flag sets it, so that it is never chosen unasked.
    #[serde(skip)]
    pub simulate: Option<String>,
    /// The CPU driver.
    pub cpu: CpuConfig,
    /// The NPU driver.
    pub npu: NpuConfig,
    /// The Vulkan driver.
    pub vulkan: VulkanConfig,
    /// Budgets and quotas.
    pub limits: Limits,
}

/// The least important messages that are logged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the usual levels")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

/// The `[cpu]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CpuConfig {
    /// Threads that compute. By default, one for each big core.
    #[serde(deserialize_with = "thread_count")]
    pub threads: Option<usize>,
}

/// The `[limits]` table: what all users may take together.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// Weights and the devices' copies of them. By default 70% of the machine or the cgroup.
    pub memory: Option<ByteSize>,
    /// Shared regions, at their full size. By default 25% of the machine or the cgroup.
    pub region_memory: Option<ByteSize>,
    /// Open sessions.
    pub sessions: usize,
    /// How long a weight stays after its last client has left.
    pub keep_idle_seconds: u32,
    /// What each user may take.
    pub per_user: UserLimits,
}

/// The `[limits.per_user]` table.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct UserLimits {
    /// Open sessions.
    pub sessions: usize,
    /// Registered regions.
    pub regions: usize,
    /// Their total size. By default only the overall limit applies.
    pub region_memory: Option<ByteSize>,
    /// Weight handles.
    pub weights: usize,
    /// Their total size, shared or not. By default only the overall limit applies.
    pub weight_memory: Option<ByteSize>,
    /// Multiply-adds in batches that are waiting or running.
    pub queued_work: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: None,
            region_memory: None,
            sessions: 256,
            keep_idle_seconds: 300,
            per_user: UserLimits::default(),
        }
    }
}

impl Default for UserLimits {
    fn default() -> Self {
        Self {
            sessions: 128,
            regions: 512,
            region_memory: None,
            weights: 32_768,
            weight_memory: None,
            queued_work: 100_000_000_000_000,
        }
    }
}

/// Why a configuration file cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
#[non_exhaustive]
pub enum ConfigError {
    #[error("cannot read {}: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("{}, line {line}: {message}", path.display())]
    Invalid { path: PathBuf, line: usize, message: String },
}

impl Config {
    /// The file that the daemon reads unless told otherwise. It need not exist.
    pub const DEFAULT_PATH: &str = "/etc/ork/ork.toml";

    /// Reads a file. An unknown key is an error.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let text = fs::read_to_string(path)
            .map_err(|error| ConfigError::Unreadable { path: path.into(), error })?;
        toml::from_str(&text).map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|&byte| byte == b'\n').count();
            // That is all that `ByteSize` says of a size that it cannot read.
            let message = error.message().replace("parsable string", "a size such as \"2 GiB\"");
            ConfigError::Invalid { path: path.into(), line, message: plain_text(&message) }
        })
    }
}

fn thread_count<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<usize>, D::Error> {
    NonZeroU8::deserialize(deserializer).map(|count| Some(count.get().into()))
}
