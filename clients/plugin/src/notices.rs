//! Lines for the user. Most programs hide the host's own log.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::Event;

/// The reasons for which work stays with the host. Each gets one line, however often it applies.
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

/// Writes one line to standard error.
pub fn say(message: impl Display) {
    // One write, so that the line stays whole. A program without a stderr should still run.
    let _ = io::stderr().write_all(format!("ork: {message}\n").as_bytes());
}

/// The name of the library that has loaded the plug-in.
#[derive(Clone, Copy)]
pub struct HostLibrary(pub &'static str);

impl HostLibrary {
    /// Says that something stays with the host, unless this topic has come up before.
    pub fn keeps(self, topic: Topic, subject: impl Display, reason: impl Display) {
        static SAID: AtomicU8 = AtomicU8::new(0);
        let bit = 1 << topic as u8;
        if SAID.fetch_or(bit, Relaxed) & bit == 0 {
            let line = format!("{subject} and others like it stay with {}: {reason}", self.0);
            say(&line);
            Event::Unused.record(line);
        }
    }
}
