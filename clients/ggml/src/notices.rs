//! Lines for the user. Most of llama.cpp's programs hide ggml's own log.

use std::fmt::Display;

use ork_plugin::HostLibrary;
pub use ork_plugin::{Topic, say};

pub const GGML: HostLibrary = HostLibrary("ggml");

/// Says that something stays with ggml, unless this topic has come up before.
pub fn left_to_ggml(topic: Topic, subject: impl Display, reason: impl Display) {
    GGML.keeps(topic, subject, reason);
}
