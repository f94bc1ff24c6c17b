//! The `[npu]` table of the configuration.

use std::num::NonZeroU8;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// How the NPU may be used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NpuConfig {
    /// Whether to use it at all. By default, once its owner has run a self-test that passed: see
    /// [`awaits_selftest`](crate::awaits_selftest).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    /// Which K may run as one task.
    pub full_k: FullK,
    /// The most that weights may take. By default, the lesser of 3 GiB and 35% of RAM.
    pub memory: Option<ByteSize>,
    /// The most cores to use. By default, all that pass the self-test.
    pub cores: Option<NonZeroU8>,
    /// How long one job should keep the NPU from other programs, in milliseconds, up to 100.
    pub job_ms: NonZeroU8,
    /// Use a vendor driver older than 0.9.6, on which users report crashes.
    pub allow_old_driver: bool,
    /// Use an NPU that has no IOMMU, where a wrong address could overwrite any memory.
    pub allow_no_iommu: bool,
}

impl Default for NpuConfig {
    fn default() -> Self {
        Self {
            enabled: None,
            full_k: FullK::Pow2,
            memory: None,
            cores: None,
            job_ms: const { NonZeroU8::new(30).unwrap() },
            allow_old_driver: false,
            allow_no_iommu: false,
        }
    }
}

/// Which K may run as one task, so that the host adds nothing up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FullK {
    /// None: K is always cut at 1024.
    Off,
    /// Powers of two, up to 4096 for int8 and 1024 for fp16.
    Pow2,
    /// Also 1536, 2560, 3072 and 3584 for int8, each once it has passed the self-test.
    Extended,
}
