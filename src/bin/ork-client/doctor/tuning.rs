//! Clocks, temperature and memory: what makes a working board slow.

use super::Finding;
use crate::machine::{Clock, Machine, Part};
use crate::output;

/// The kernel throttles an RK3588 at 85 °C, and load adds a few degrees.
const HOT_CELSIUS: f64 = 80.0;

pub fn findings(machine: &Machine) -> Vec<Finding> {
    let clocks = machine.clocks().into_iter().map(|clock| clock_finding(&clock));
    clocks.chain(temperature(machine)).chain(memory(machine)).collect()
}

fn clock_finding(clock: &Clock) -> Finding {
    let Clock { part, name, governor, hertz, top_hertz, limit_hertz, .. } = clock;
    let topic = format!("{part} clock");
    let state = format!("{name}: {} of {}, governor {governor}", mhz(*hertz), mhz(*top_hertz));
    let below_top = |hertz: &Option<u64>| hertz.zip(*top_hertz).is_some_and(|(now, top)| now < top);
    let performance = set(&clock.governor_file, "performance");
    match (part, governor.as_str()) {
        _ if below_top(limit_hertz) => {
            let top = top_hertz.unwrap_or(0) / if *part == Part::Cpu { 1000 } else { 1 };
            let limit = format!("{state}; heat or a setting limits it to {}", mhz(*limit_hertz));
            let cure = format!("{}  # if the board is not hot", set(&clock.limit_file, top));
            Finding::warning(topic, limit, cure)
        }
        // The GPU is rarely used, and its governors follow the load.
        (_, "performance") | (Part::Gpu, _) => Finding::ok(topic, state),
        // The NPU's governors hold one frequency whatever the load.
        (Part::Npu, _) if !below_top(hertz) => Finding::ok(topic, state),
        (Part::Npu, _) => Finding::warning(topic, state + "; load will not raise it", performance),
        (Part::Dram, _) => {
            let cost = "; memory bandwidth limits token generation on every backend";
            Finding::warning(topic, state + cost, performance)
        }
        (Part::Cpu, _) => {
            let cost = "; cores that wait for the NPU or for each other are slowed down";
            Finding::warning(topic, state + cost, performance)
        }
    }
}

fn temperature(machine: &Machine) -> Option<Finding> {
    let hottest = machine.temperatures().into_iter().next()?;
    let state = format!("{:.0} °C at the hottest sensor, {}", hottest.celsius, hottest.zone);
    Some(if hottest.celsius < HOT_CELSIUS {
        Finding::ok("temperature", state)
    } else {
        let state = state + "; the kernel lowers the clocks at about 85 °C";
        Finding::warning("temperature", state, "fit a heat sink and a fan")
    })
}

fn memory(machine: &Machine) -> Option<Finding> {
    let memory = machine.memory()?;
    let (available, total) = (memory.available_bytes, memory.total_bytes);
    let state = format!("{} of {} available", output::bytes(available), output::bytes(total));
    Some(if available >= total / 10 {
        Finding::ok("memory", state)
    } else {
        let state = state + "; the NPU's copies of weights give way when memory is short";
        Finding::warning("memory", state, "stop other programs, or use a smaller model")
    })
}

fn set(file: &str, value: impl std::fmt::Display) -> String {
    format!("echo {value} | sudo tee {file}")
}

fn mhz(hertz: Option<u64>) -> String {
    hertz.map_or("? MHz".into(), |hertz| format!("{} MHz", hertz / 1_000_000))
}
