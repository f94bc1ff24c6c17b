//! Lines for the user. Most of llama.cpp's programs hide ggml's own log.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// The reasons for which work stays with ggml. Each gets one line, however often it applies.
#[derive(Clone, Copy)]
pub enum Topic {
    /// The daemon lacks an operator, or does not take some node's operands.
    Operator,
    /// It does not take a weight's type or shape.
    Weight,
    /// It has no room.
    Memory,
    /// It refused a graph for another reason.
    Refusal,
}

pub fn say(message: impl Display) {
    // One write, so that the line stays whole. A program without a stderr should still run.
    let _ = io::stderr().write_all(format!("ork: {message}\n").as_bytes());
}

/// Says that something stays with ggml, unless this topic has come up before.
pub fn left_to_ggml(topic: Topic, subject: impl Display, reason: impl Display) {
    static SAID: AtomicU8 = AtomicU8::new(0);
    let bit = 1 << topic as u8;
    if SAID.fetch_or(bit, Relaxed) & bit == 0 {
        say(format_args!("{subject} and others like it stay with ggml: {reason}"));
    }
}
