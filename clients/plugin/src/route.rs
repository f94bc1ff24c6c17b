//! The user's choice of backend and precision, which `ork-client run` passes in the environment.

use std::env;
use std::str::FromStr;

use anyhow::{Context, Result};
use ork_client::{Backend, Precision};

/// Where products run, and how precisely.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Route {
    /// Where every product must run, if the daemon is not to choose.
    pub backend: Option<Backend>,
    /// The precision of products that do not ask for `high` themselves.
    pub precision: Precision,
}

impl Route {
    /// Reads the variables `{prefix}_BACKEND` and `{prefix}_PRECISION`.
    pub fn from_environment(prefix: &str) -> Result<Self> {
        Self::from_settings(|setting| {
            let variable = format!("{prefix}_{}", setting.to_uppercase());
            let value = env::var_os(&variable).unwrap_or_default();
            (variable, value.to_string_lossy().into_owned())
        })
    }

    /// Asks `find` for "backend" and "precision". It gives the user's name for each, and its value.
    pub fn from_settings(find: impl Fn(&str) -> (String, String)) -> Result<Self> {
        Ok(Self {
            backend: choice(find("backend"), "auto, npu, vulkan or cpu")?,
            precision: choice(find("precision"), "auto or high")?.unwrap_or_default(),
        })
    }
}

/// A setting's value, unless it is empty or `auto`.
fn choice<T: FromStr>((name, value): (String, String), choices: &str) -> Result<Option<T>> {
    if value.is_empty() || value == "auto" {
        return Ok(None);
    }
    let parsed = value.parse().ok();
    parsed.map(Some).with_context(|| format!("{name} is {value:?}, but must be {choices}"))
}
