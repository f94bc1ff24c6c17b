//! The `[vulkan]` table of the configuration.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use strum::Display;

/// How to use Vulkan. The defaults suit every device that works as it should.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VulkanConfig {
    /// Whether to look for a device at all.
    pub enabled: bool,
    /// Part of the name of the device to use, in any case. Otherwise a discrete GPU comes first.
    pub device: Option<String>,
    /// The most features to use, whatever the device offers.
    pub max_tier: Tier,
    /// The largest buffer to bind, if the device allows it. Larger weights are split.
    pub max_buffer: ByteSize,
    /// How operands reach the device and come back.
    pub transfer: Transfer,
    /// How long a job may take before the device counts as lost.
    pub timeout_ms: u64,
    /// How long the driver may take to start, or to compile a shader.
    pub probe_timeout_ms: u64,
}

impl Default for VulkanConfig {
    fn default() -> Self {
        Self {
            enabled: true,
            device: None,
            max_tier: Tier::Coopmat,
            max_buffer: ByteSize::gib(1),
            transfer: Transfer::Auto,
            timeout_ms: 10_000,
            probe_timeout_ms: 20_000,
        }
    }
}

/// A set of device features. Each tier includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Tier {
    /// Vulkan 1.1, 32-bit arithmetic, 64 invocations, 16 KiB of shared memory, 128 MiB bindings.
    Portable,
    /// The device's own limits, and integer dot products if it has them.
    Standard,
    /// Cooperative matrices.
    Coopmat,
}

/// How operands reach the device and come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Transfer {
    /// `Staged` on a discrete GPU and otherwise `Mapped`, or `Imported` if that measures faster.
    Auto,
    /// Kernels work directly on the buffers that the host fills and reads.
    Mapped,
    /// The device copies those buffers to and from its own memory.
    Staged,
    /// As `Staged`, but the device copies outputs straight into the client's memory where it can.
    Imported,
}
