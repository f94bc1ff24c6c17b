//! Logging: to the journal under systemd, and otherwise to stderr.

use std::{env, io};

use ork_daemon::LogLevel;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

pub struct Log(reload::Handle<LevelFilter, Registry>);

impl Log {
    pub fn start(level: LogLevel) -> Self {
        let (filter, handle) = reload::Layer::new(filter(level));
        let journal = env::var_os("JOURNAL_STREAM").and_then(|_| tracing_journald::layer().ok());
        let stderr =
            journal.is_none().then(|| fmt::layer().with_target(false).with_writer(io::stderr));
        tracing_subscriber::registry().with(filter).with(journal).with(stderr).init();
        Self(handle)
    }

    pub fn set_level(&self, level: LogLevel) {
        self.0.reload(filter(level)).expect("the global subscriber is never dropped");
    }
}

fn filter(level: LogLevel) -> LevelFilter {
    match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    }
}
