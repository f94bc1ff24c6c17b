//! The environment variables that the plug-in reads. `ork-client run` sets most of them.

use std::env;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use ork_tensor::{Backend, Precision};

pub struct Settings {
    /// Where every product must run, if the daemon is not to choose.
    pub backend: Option<Backend>,
    /// The precision of products that do not ask for `high` themselves.
    pub precision: Precision,
    /// Claim only the nodes that the daemon runs, so that ggml's test-backend-ops tests only those.
    pub strict_claims: bool,
    /// Leave the program's other GPU backends on its list.
    pub other_gpus: bool,
    /// The file in which to count operations.
    pub tally: Option<PathBuf>,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            backend: choice("ORK_GGML_BACKEND", "auto, npu, vulkan or cpu")?,
            precision: choice("ORK_GGML_PRECISION", "auto or high")?.unwrap_or_default(),
            strict_claims: is_on("ORK_GGML_ALL_OPERANDS"),
            other_gpus: is_on("ORK_GGML_OTHER_GPUS"),
            tally: env::var_os("ORK_GGML_TALLY").map(PathBuf::from),
        })
    }
}

fn is_on(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| value == "1")
}

/// A variable's value, unless it is unset, empty or `auto`.
fn choice<T: FromStr>(variable: &str, choices: &str) -> Result<Option<T>> {
    let value = env::var_os(variable).unwrap_or_default();
    if value.is_empty() || value == "auto" {
        return Ok(None);
    }
    let parsed = value.to_str().and_then(|value| value.parse().ok());
    parsed.map(Some).with_context(|| format!("{variable} is {value:?}, but must be {choices}"))
}
