//! The provider's options. Each falls back on an environment variable, which `ork-client run` sets.

use std::env;

use anyhow::{Context, Result, bail};
use ork_plugin::Route;

#[derive(Clone, Copy)]
pub struct Settings {
    pub route: Route,
    /// Claim every node that the daemon can run, whether or not that is faster.
    pub claims_all: bool,
    /// The threads of a fallback, where 0 or less leaves it to ONNX Runtime.
    pub threads: i32,
}

impl Settings {
    /// `option` finds one of the provider's options by its name.
    pub fn read(option: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let find = |name: &str| match option(name) {
            Some(value) => (format!("the option `{name}`"), value),
            None => {
                let variable = format!("ORK_ONNX_{}", name.to_uppercase());
                let value = env::var(&variable).unwrap_or_default();
                (variable, value)
            }
        };
        let claims_all = match find("claim") {
            (_, value) if value.is_empty() || value == "auto" => false,
            (_, value) if value == "all" => true,
            (name, value) => bail!("{name} is {value:?}, but must be auto or all"),
        };
        let threads = match find("threads") {
            (_, value) if value.is_empty() => 0,
            (name, value) => value.parse().with_context(|| format!("{name} is {value:?}"))?,
        };
        Ok(Self { route: Route::from_settings(find)?, claims_all, threads })
    }
}
