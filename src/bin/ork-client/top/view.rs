//! Rates between two of the daemon's reports.

use ork_client::{BackendStatus, ClientStatus, Status};
use ork_plugin::percentage;
use ork_protocol::plain_text;
use serde::Serialize;

use crate::machine::{Clock, Machine, Temperature};
use crate::output::{self, bytes, ratio};
use crate::status;

const METER_CELLS: u8 = 10;

/// One update. `backends` and `clients` are in the same order as `status`'s.
#[derive(Serialize)]
pub struct View<'a> {
    seconds: f64,
    backends: Vec<BackendRates>,
    clients: Vec<Rates>,
    temperatures: Vec<Temperature>,
    clocks: Vec<Clock>,
    status: &'a Status,
}

#[derive(Serialize)]
struct Rates {
    ops_per_second: f64,
    /// The share of the time that was spent computing.
    busy: f64,
}

#[derive(Serialize)]
struct BackendRates {
    #[serde(flatten)]
    rates: Rates,
    arithmetic_per_second: f64,
    /// Its part of all the arithmetic since the last update, from 0 to 1.
    arithmetic_share: f64,
}

impl<'a> View<'a> {
    pub fn new(before: &Status, now: &'a Status, machine: &Machine) -> Self {
        let seconds = now.uptime_seconds - before.uptime_seconds;
        let rate = |now: f64, before: f64| ratio(now - before, seconds);
        let arithmetic = |it: &Status| it.backends.iter().map(|it| it.arithmetic).sum::<f64>();
        let all_arithmetic = arithmetic(now) - arithmetic(before);
        let backend = |(now, before): (&BackendStatus, &BackendStatus)| {
            let busy = |it: &BackendStatus| it.tactics.iter().map(|it| it.seconds).sum();
            let ops_per_second = rate(now.ops as f64, before.ops as f64);
            BackendRates {
                rates: Rates { ops_per_second, busy: rate(busy(now), busy(before)) },
                arithmetic_per_second: rate(now.arithmetic, before.arithmetic),
                arithmetic_share: ratio(now.arithmetic - before.arithmetic, all_arithmetic),
            }
        };
        let client = |now: &ClientStatus| {
            let before = before.clients.iter().find(|before| before.session == now.session);
            let (ops, busy) = before.map_or((0, 0.0), |before| (before.ops, before.busy_seconds));
            let ops_per_second = rate(now.ops as f64, ops as f64);
            Rates { ops_per_second, busy: rate(now.busy_seconds, busy) }
        };
        Self {
            seconds,
            backends: now.backends.iter().zip(&before.backends).map(backend).collect(),
            clients: now.clients.iter().map(client).collect(),
            temperatures: machine.temperatures(),
            clocks: machine.clocks(),
            status: now,
        }
    }

    pub fn text(&self) -> String {
        let (summary, notes) = (status::summary(self.status), status::notes(self.status));
        summary + &self.sensors() + &self.backend_table() + &notes + &self.client_table()
    }

    fn sensors(&self) -> String {
        let heat = self.temperatures.iter().take(3).map(|Temperature { zone, celsius }| {
            format!("{} {celsius:.0} °C", zone.trim_end_matches("-thermal"))
        });
        let clocks = (self.clocks.iter())
            .filter_map(|clock| Some(format!("{} {}", clock.part, clock.hertz? / 1_000_000)));
        let line = |title: &str, readings: Vec<String>| match &readings[..] {
            [] => String::new(),
            _ => plain_text(&format!("{title}: {}", readings.join(", "))) + "\n",
        };
        line("Hottest", heat.collect()) + &line("MHz", clocks.collect())
    }

    fn backend_table(&self) -> String {
        let rows = self.status.backends.iter().zip(&self.backends).map(|(backend, recent)| {
            [
                status::label(backend),
                backend.state.to_string(),
                meter(recent.rates.busy),
                percentage(recent.arithmetic_share),
                format!("{:.0}", recent.rates.ops_per_second),
                format!("{:.1}", recent.arithmetic_per_second / 1e9),
                backend.queued.to_string(),
                backend.fallbacks.to_string(),
            ]
        });
        output::section(
            ["BACKEND", "STATE", "BUSY", ">SHARE", ">OPS/s", ">GOP/s", ">QUEUE", ">FALLBACKS"],
            rows,
        )
    }

    fn client_table(&self) -> String {
        let mut clients: Vec<_> = self.status.clients.iter().zip(&self.clients).collect();
        clients.sort_by(|a, b| b.1.busy.total_cmp(&a.1.busy));
        let rows = clients.into_iter().map(|(client, recent)| {
            let [pid, _, name] = status::identity(client);
            [
                pid,
                client.priority.to_string(),
                meter(recent.busy),
                format!("{:.0}", recent.ops_per_second),
                bytes(client.weight_bytes),
                name,
            ]
        });
        output::section([">PID", "PRIORITY", "BUSY", ">OPS/s", ">WEIGHTS", "CLIENT"], rows)
    }
}

/// Time is counted when an operation ends, so a long one can make `share` exceed 1.
fn meter(share: f64) -> String {
    let share = share.clamp(0.0, 1.0).abs();
    let cell =
        |at| if f64::from(at) + 0.5 <= share * f64::from(METER_CELLS) { '█' } else { '·' };
    format!("{} {:3.0}%", (0..METER_CELLS).map(cell).collect::<String>(), 100.0 * share)
}
