//! `ork-client top`: the daemon's work, live.

mod screen;
mod view;

use std::io::{self, IsTerminal};
use std::thread;

use anyhow::Result;
use ork_client::Status;
use ork_protocol::plain_text;

use self::screen::Screen;
use self::view::View;
use crate::args::{Global, Top};
use crate::machine::Machine;
use crate::output;
use crate::service::Service;

pub fn run(global: &Global, args: &Top) -> Result<()> {
    let service = Service::connect(global)?;
    let status = service.client.status()?;
    if io::stdout().is_terminal() && !global.json {
        watch(global, args, service, status)
    } else {
        log(global, args, &service, status)
    }
}

/// Prints each update after the last. In JSON, each is one line.
fn log(global: &Global, args: &Top, service: &Service, mut before: Status) -> Result<()> {
    for _ in 0..args.count.unwrap_or(1) {
        thread::sleep(args.interval);
        let now = service.client.status()?;
        let view = View::new(&before, &now, &Machine::at("/"));
        let text = if global.json { serde_json::to_string(&view)? } else { view.text() };
        output::print(&(text + "\n"))?;
        before = now;
    }
    Ok(())
}

/// Redraws the terminal, and outlives a restart of the daemon.
fn watch(global: &Global, args: &Top, mut service: Service, mut before: Status) -> Result<()> {
    let (screen, machine) = (Screen::open()?, Machine::at("/"));
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        let now = service.client.status().map_err(anyhow::Error::from).or_else(|_| {
            service = Service::connect(global)?;
            before = service.client.status()?;
            anyhow::Ok(before.clone())
        });
        let text = match now {
            Ok(now) => {
                let text = View::new(&before, &now, &machine).text();
                before = now;
                text
            }
            Err(error) => format!("Waiting for the daemon\n{}", plain_text(&error.to_string())),
        };
        if screen.show(&text, args.interval)?.is_break() {
            break;
        }
    }
    Ok(())
}
