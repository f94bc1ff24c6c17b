//! The configuration file. `systemd/ork.toml` shows every key with its default.

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::{fs, io};

use bytesize::{ByteSize, MIB};
use ork_npu::NpuConfig;
use ork_protocol::plain_text;
use ork_vulkan::VulkanConfig;
use serde::Deserialize;

use crate::memory::SystemMemory;
use crate::quota::{bytes, to_usize};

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
    /// Shared regions and graphs' temporaries. By default 25% of the machine or the cgroup.
    pub region_memory: Option<ByteSize>,
    /// The daemon's copies of long lists of ids, in batches that are waiting or running.
    pub id_memory: ByteSize,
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
    /// Nodes in prepared graphs.
    pub graph_nodes: usize,
    /// Multiply-adds in batches and graphs that are waiting or running.
    pub queued_work: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: None,
            region_memory: None,
            id_memory: ByteSize::mib(128),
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
            graph_nodes: 131_072,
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
            let message = in_plain_words(error.message());
            ConfigError::Invalid { path: path.into(), line, message: plain_text(&message) }
        })
    }

    /// Settings that can be read, but that cannot be what their author meant on this machine.
    ///
    /// They do not stop the daemon, since one file may serve machines of several sizes.
    pub fn warnings(&self) -> Vec<String> {
        let capacity = bytes(SystemMemory::new(Path::new("/")).capacity);
        let Limits { memory, region_memory, id_memory, sessions, per_user, .. } = self.limits;
        let sizes = [
            ("limits.memory", memory),
            ("limits.region_memory", region_memory),
            ("limits.id_memory", Some(id_memory).filter(|&it| it != Limits::default().id_memory)),
            ("limits.per_user.region_memory", per_user.region_memory),
            ("limits.per_user.weight_memory", per_user.weight_memory),
        ];
        let counts = [
            ("limits.sessions", sessions),
            ("limits.per_user.sessions", per_user.sessions),
            ("limits.per_user.regions", per_user.regions),
            ("limits.per_user.weights", per_user.weights),
            ("limits.per_user.graph_nodes", per_user.graph_nodes),
            ("limits.per_user.queued_work", per_user.queued_work),
        ];
        // An NPU with no memory for copies still works, so 0 is no mistake there.
        let all_sizes = sizes.into_iter().chain([("npu.memory", self.npu.memory)]);
        let odd_sizes = all_sizes.filter_map(|(key, size)| match size? {
            ByteSize(count @ 1..MIB) => Some(format!(
                "{key} is only {count} bytes, so nearly everything would be refused; write the size \
                 with its unit, such as \"4096 MiB\""
            )),
            size if size > capacity => Some(format!(
                "{key} is {size}, but this machine or service has only {capacity}; lower it, or \
                 leave it out"
            )),
            _ => None,
        });
        let amounts =
            sizes.map(|(key, size)| (key, size.map_or(1, to_usize))).into_iter().chain(counts);
        let zeros = amounts.filter(|&(_, amount)| amount == 0).map(|(key, _)| {
            format!("{key} is 0, which allows nothing and does not mean no limit; leave it out")
        });
        odd_sizes.chain(zeros).collect()
    }
}

/// Serde names the Rust type that it wanted, which tells the file's author little.
fn in_plain_words(message: &str) -> String {
    let Some((found, wanted)) = message.rsplit_once(", expected ") else { return message.into() };
    let wanted = match wanted {
        "parsable string" => "a size such as \"2 GiB\"",
        "a nonzero u8" => "a whole number from 1 to 255; leave the key out for the default",
        "u32" => "a whole number from 0 to 4294967295",
        "usize" | "u64" => "a whole number that is not negative",
        "a boolean" => "true or false",
        _ if wanted.starts_with("struct ") => "a table",
        _ => wanted,
    };
    format!("{found}, expected {wanted}")
}

fn thread_count<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<usize>, D::Error> {
    NonZeroU8::deserialize(deserializer).map(|count| Some(count.get().into()))
}
