//! The whole terminal, borrowed and given back.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::Print;
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// How long a signal may go unnoticed.
const SIGNAL_LATENCY: Duration = Duration::from_millis(250);

pub struct Screen {
    signalled: Arc<AtomicBool>,
}

impl Screen {
    pub fn open() -> io::Result<Self> {
        let signalled = Arc::default();
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&signalled))?;
        }
        terminal::enable_raw_mode()?;
        let screen = Self { signalled };
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide)?;
        Ok(screen)
    }

    /// Shows `text` for a time, or until the user quits.
    pub fn show(&self, text: &str, time: Duration) -> io::Result<ControlFlow<()>> {
        let end = Instant::now() + time;
        draw(text)?;
        while !self.signalled.load(Ordering::Relaxed) {
            let Some(left) = end.checked_duration_since(Instant::now()) else {
                return Ok(ControlFlow::Continue(()));
            };
            if event::poll(left.min(SIGNAL_LATENCY))? {
                match event::read()? {
                    Event::Key(key) => match (key.code, key.modifiers) {
                        (KeyCode::Char('q') | KeyCode::Esc, _) => break,
                        (KeyCode::Char('c'), KeyModifiers::CONTROL) => break,
                        _ => {}
                    },
                    _ => draw(text)?,
                }
            }
        }
        Ok(ControlFlow::Break(()))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // These fail only if the terminal is gone.
        let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

/// Overwrites each line in place, since clearing the screen first would flicker.
fn draw(text: &str) -> io::Result<()> {
    // Unlike crossterm, console gives a usual size to a serial line, which reports none.
    let ((height, width), mut frame) = (console::Term::stdout().size(), vec![]);
    let mut lines = text.lines();
    for row in 0..height {
        let line = if row + 1 == height { "q quits" } else { lines.next().unwrap_or("") };
        let line = console::truncate_str(line, width.into(), "…");
        queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine), Print(line))?;
    }
    let mut stdout = io::stdout().lock();
    stdout.write_all(&frame)?;
    stdout.flush()
}
