//! The environment variables that the plug-in reads. `ork-client run` sets most of them.

use std::env;

use anyhow::Result;
use ork_plugin::Route;

pub struct Settings {
    pub route: Route,
    /// Claim only the nodes that the daemon runs, so that ggml's test-backend-ops tests only those.
    pub strict_claims: bool,
    /// Leave the program's other GPU backends on its list.
    pub other_gpus: bool,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            route: Route::from_environment("ORK_GGML")?,
            strict_claims: is_on("ORK_GGML_ALL_OPERANDS"),
            other_gpus: is_on("ORK_GGML_OTHER_GPUS"),
        })
    }
}

fn is_on(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| value == "1")
}
