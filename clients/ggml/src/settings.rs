//! The environment variables that the plug-in reads. `ork-client run` sets most of them.

use std::env;

use anyhow::Result;
use ork_plugin::Route;

pub struct Settings {
    pub route: Route,
    /// Claim only the nodes that the daemon runs, so that ggml's test-backend-ops tests only those.
    pub strict_claims: bool,
    pub other_gpus: OtherGpus,
}

/// What becomes of the GPUs that the program's other backends drive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OtherGpus {
    Visible,
    Hidden,
    HiddenUnlessFaster,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            route: Route::from_environment("ORK_GGML")?,
            strict_claims: env::var("ORK_GGML_ALL_OPERANDS").as_deref() == Ok("1"),
            other_gpus: match env::var("ORK_GGML_OTHER_GPUS").as_deref() {
                Ok("1") => OtherGpus::Visible,
                Ok("0") => OtherGpus::Hidden,
                _ => OtherGpus::HiddenUnlessFaster,
            },
        })
    }
}
