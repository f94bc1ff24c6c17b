//! Text for people. Names from files and clients pass through `plain_text` on their way out.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use console::measure_text_width;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ork_client::{Backend, Declined, Facts};
use ork_protocol::plain_text;
use serde::Serialize;

/// Writes to standard output. A reader that has seen enough, such as `head`, is not an error.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints a command's result as JSON, or as `text` renders it.
pub fn report<T: Serialize>(json: bool, value: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
    print(&if json { serde_json::to_string_pretty(value)? + "\n" } else { text(value) })
}

/// Writes one line to standard error.
pub fn complain(message: impl std::fmt::Display) {
    eprintln!("ork-client: {}", plain_text(&format!("{message:#}")));
}

/// Aligned columns. A heading that begins with `>` aligns its column to the right.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut lines = vec![headings.map(|heading| heading.trim_start_matches('>').to_owned())];
    lines.extend(rows.into_iter().map(|row| row.map(|cell| plain_text(&cell))));
    let widths: [usize; N] = std::array::from_fn(|at| {
        lines.iter().map(|line| measure_text_width(&line[at])).max().unwrap_or(0)
    });
    let mut text = String::new();
    for line in &lines {
        let cells = line.iter().zip(widths).zip(headings).map(|((cell, width), heading)| {
            let padding = " ".repeat(width - measure_text_width(cell));
            if heading.starts_with('>') { padding + cell } else { format!("{cell}{padding}") }
        });
        text += cells.collect::<Vec<_>>().join("  ").trim_end();
        text += "\n";
    }
    text
}

/// A blank line and a table, or nothing if there are no rows.
pub fn section<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_some() { format!("\n{}", table(headings, rows)) } else { String::new() }
}

/// A backend's name, with the label that every simulated figure must carry.
pub fn backend(backend: Backend, simulated: bool) -> String {
    if simulated { format!("{backend} (simulated)") } else { backend.to_string() }
}

/// The footnote that explains [`backend`]'s label, if any line has it.
pub fn simulation_note(simulated: bool) -> &'static str {
    if simulated { "\nSimulated times are not measurements of any board.\n" } else { "" }
}

/// A table of reasons, if there are any.
pub fn declines(declined: &[Declined]) -> String {
    let rows =
        declined.iter().map(|it| [it.backend.to_string(), it.clause.clone(), it.detail.clone()]);
    section(["DECLINED", "CLAUSE", "DETAIL"], rows)
}

pub fn facts(facts: &Facts) -> String {
    facts.iter().map(|(name, value)| plain_text(&format!("  {name}: {value}")) + "\n").collect()
}

pub fn bytes(count: usize) -> String {
    ByteSize(count as u64).to_string()
}

pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} µs", seconds * 1e6),
        ..1.0 => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

/// Zero where nothing has been counted yet.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

/// `576x1536`.
pub fn dimensions(shape: &[usize]) -> String {
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

/// A bar on standard error, drawn only on a terminal. Without `steps` it shows only the time.
pub fn progress(steps: Option<usize>, message: &str) -> ProgressBar {
    let (bar, template) = match steps {
        Some(steps) => (ProgressBar::new(steps as u64), "{bar:24} {percent:>3}% {wide_msg}"),
        None => (ProgressBar::no_length(), "{spinner} {elapsed} {wide_msg}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = bar.with_style(style).with_message(plain_text(message));
    if steps.is_none() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    bar.with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_stay_text_and_line_up() {
        let rows = [["\x1b[2J\n".into(), "1".into()], ["重み\u{202e}".into(), "1000000".into()]];
        assert_eq!(
            table(["NAME", ">SIZE"], rows),
            "NAME             SIZE\n\\u{1b}[2J\\n         1\n重み\\u{202e}  1000000\n"
        );
    }
}
