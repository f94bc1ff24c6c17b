//! Counts work in a file that `ork-client run` reads when the program has ended.
//!
//! Each line is `COUNT FIELD KEY`, where the field is one of the report's. A process appends its own
//! lines and then counts in a mapping of them, which costs no system call and holds even if the
//! process is killed.

use std::env;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memmap2::{MmapMut, MmapOptions};
use ork_client::{GraphReport, Modelled};

/// Enough for any `i64`.
const DIGITS: usize = 20;

const VARIABLE: &str = "ORK_TALLY";

/// Something that `ork-client run` needs to know of, to say why nothing ran. It is a line whose field
/// is the event's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    /// The library with this name has loaded a plug-in.
    Host,
    /// A plug-in has taken the model with this name.
    Model,
    /// Work stays with the host, for this reason.
    Unused,
}

impl Event {
    /// Adds it to the tally, if there is one.
    pub fn record(self, text: impl Display) {
        let line = format!("1 {self} {}\n", text.to_string().replace('\n', " "));
        if let Some(path) = env::var_os(VARIABLE) {
            let _ = File::options()
                .append(true)
                .open(path)
                .and_then(|mut it| it.write_all(line.as_bytes()));
        }
    }
}

/// This process's counts.
pub struct Tally {
    path: PathBuf,
    /// It is never closed, since in a forked child its number may have passed to another file.
    file: ManuallyDrop<File>,
    lines: Vec<Line>,
}

struct Line {
    field: &'static str,
    key: String,
    count: i64,
    digits: MmapMut,
}

impl Tally {
    /// The tally that `ork-client run` has asked for, if any.
    pub fn from_environment() -> Result<Option<Self>> {
        let tally = env::var_os(VARIABLE).map(|path| Self::open(Path::new(&path)));
        tally.transpose().context("cannot open ORK_TALLY")
    }

    fn open(path: &Path) -> io::Result<Self> {
        let file = ManuallyDrop::new(File::options().read(true).append(true).open(path)?);
        Ok(Self { path: path.to_owned(), file, lines: Vec::new() })
    }

    /// New lines in the same file, for a forked child. Sharing the parent's would lose counts.
    pub fn reopen(&self) -> io::Result<Self> {
        Self::open(&self.path)
    }

    /// Counts a graph that the daemon ran.
    pub fn count_call(&mut self, report: &GraphReport) {
        self.add("calls", "", 1);
        let GraphReport { steps, banded_steps, offloaded_steps, .. } = *report;
        for (field, count) in
            [("steps", steps), ("banded_steps", banded_steps), ("offloaded_steps", offloaded_steps)]
        {
            self.add(field, "", i64::try_from(count).unwrap_or(0));
        }
        for work in &report.backends {
            let backend = work.backend.to_string();
            self.add("ops", &backend, work.products.cast_signed());
            self.add("arithmetic", &backend, work.arithmetic.cast_signed());
            self.add("redone_rows", "", work.redone_rows.cast_signed());
            for (tactic, products) in &work.tactics {
                self.add("tactics", tactic, products.cast_signed());
            }
        }
        if let Some(Modelled { tokens, seconds, npu_seconds, host_seconds, .. }) = report.modelled {
            let tokens = tokens.to_string();
            self.add("modelled_calls", &tokens, 1);
            let times = [
                ("modelled_ns", seconds),
                ("modelled_npu_ns", npu_seconds),
                ("modelled_host_ns", host_seconds),
            ];
            for (field, seconds) in times {
                #[allow(clippy::cast_possible_truncation, reason = "the cast saturates")]
                self.add(field, &tokens, (1e9 * seconds) as i64);
            }
        }
    }

    /// Counts nodes that the host computed, or takes some off again.
    pub fn count_declined(&mut self, operator: &str, nodes: i64) {
        self.add("declined", operator, nodes);
    }

    /// A full disk loses counts. That is no reason to fail the program's request.
    fn add(&mut self, field: &'static str, key: &str, amount: i64) {
        let known = self.lines.iter().position(|line| line.field == field && line.key == key);
        if let Ok(index) = known.map_or_else(|| self.append(field, key), Ok) {
            let Line { count, digits, .. } = &mut self.lines[index];
            *count = count.saturating_add(amount);
            let _ = write!(&mut digits[..], "{count:0DIGITS$}");
        }
    }

    fn append(&mut self, field: &'static str, key: &str) -> io::Result<usize> {
        let text = format!("{:0DIGITS$} {field} {key}\n", 0);
        self.file.write_all(text.as_bytes())?;
        let start = self.file.stream_position()? - text.len() as u64;
        // SAFETY: others only append to the file, and these bytes are this process's own.
        let digits = unsafe { MmapOptions::new().offset(start).len(DIGITS).map_mut(&*self.file) }?;
        self.lines.push(Line { field, key: key.to_owned(), count: 0, digits });
        Ok(self.lines.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_writers_keep_their_own_counts() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let [mut first, mut second] = [(); 2].map(|()| Tally::open(file.path()).unwrap());
        for _ in 0..1009 {
            first.add("ops", "npu", 1);
            second.add("ops", "npu", 3);
        }
        first.count_declined("SIN", 1);
        let text = std::fs::read_to_string(file.path()).unwrap();
        let lines: Vec<_> = text.lines().map(|line| line.trim_start_matches('0')).collect();
        assert_eq!(lines, ["1009 ops npu", "3027 ops npu", "1 declined SIN"]);
    }
}
