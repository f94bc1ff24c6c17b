//! What the real daemon holds: descriptors, mappings and memory.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::Signal;
use ork_client::{Client, Options, WeightSpec, WeightType};
use ork_protocol::{RegionId, Reply, Request, WeightId};
use ork_tensor::synthetic;

use crate::process::{Home, Process};
use crate::raw::{Raw, frame, memfd};
use crate::support::{Known, eventually, skip, small};
use crate::usage::Usage;

const MIB: usize = 1 << 20;

/// Allows for the stacks and heaps that the C library keeps for later threads.
#[track_caller]
pub fn assert_flat(daemon: &Process, before: Usage) {
    eventually("the sessions' threads have ended", || daemon.usage().threads <= before.threads);
    let after = daemon.usage();
    assert!(after.private_bytes < before.private_bytes + 6 * MIB, "{before:?} became {after:?}");
    let Some(([descriptors, mappings], after)) = before.handles.zip(after.handles) else {
        return skip("only root can count the daemon's descriptors and mappings");
    };
    assert!(after[0] == descriptors && after[1] <= mappings + 24, "{before:?} became {after:?}");
}

#[test]
fn three_thousand_weights_and_hundreds_of_regions_fit_in_256_descriptors() {
    let home = Home::new("");
    let _daemon = home.start_under(Resource::RLIMIT_NOFILE, 256);
    let client = home.connect();
    let weights: Vec<Known> = (0..3000).map(|seed| small(&client, seed)).collect();
    let (mut raw, memory) = (Raw::greet(&home.socket()), memfd(1));
    (0..500).for_each(|_| _ = raw.register(&memory));

    assert_eq!(client.status().unwrap().memory.weights, 3000);
    weights.iter().step_by(100).for_each(|known| drop(known.check(1, Options::default())));
    small(&home.connect(), 0).check(1, Options::default());
}

/// More cycles than a process may have mappings, with weights that are large enough to be mapped.
#[test]
fn seventy_thousand_loads_and_frees_leak_nothing() {
    let home = Home::new("limits.memory = '256 KiB'");
    let daemon = home.start();
    let client = home.connect_when_settled();
    let (mut raw, rows) = (Raw::greet(&home.socket()), File::from(memfd(4096)));
    rows.write_all_at(bytemuck::cast_slice(&synthetic::integers(4096, 1)), 0).unwrap();
    // One row, which is quick to send, in a panel of 32 KiB.
    let spec = WeightSpec::new(WeightType::I8, 1, 2048).unwrap();
    // Replies are read only afterwards, which saves most of the time. Handles count up.
    let mut fifty_cycles = |_| {
        let region = RegionId(raw.register(&rows));
        let cycles = (region.0 + 1..).map(WeightId).zip(0..50).flat_map(|(weight, offset)| {
            let write = Request::Write { weight, region, offset, bytes: spec.bytes() };
            [Request::Reserve(spec), write, Request::Release { weight }]
        });
        let frames: Vec<_> = cycles.chain([Request::Unregister { region }]).map(frame).collect();
        raw.write(&frames.concat());
        frames.iter().for_each(|_| assert!(!matches!(raw.reply(), Reply::Refused(_))));
    };
    fifty_cycles(0);
    let before = daemon.usage();
    (1..70_000 / 50).for_each(fifty_cycles);
    assert_flat(&daemon, before);
    small(&client, 1).check(1, Options::default());
}

#[test]
fn a_second_client_of_a_model_adds_under_a_twentieth_of_its_size() {
    let home = Home::new("");
    let daemon = home.start();
    let spec = WeightSpec::new(WeightType::I8, 2048, 2048).unwrap();
    let model: Vec<_> = (0..24).map(|seed| synthetic::weight(spec, seed)).collect();
    let load = |client: Client| {
        let weights: Vec<_> = model.iter().map(|bytes| client.load(spec, bytes).unwrap()).collect();
        (weights, daemon.usage().private_bytes)
    };
    let ((_first, once), (_second, twice)) =
        (load(home.connect_when_settled()), load(home.connect()));
    let size = model.len() * spec.bytes();
    assert!(once > size && twice < once + size / 20, "{once} became {twice}");
}

#[test]
fn a_crash_dumps_no_core() {
    let home = Home::new("");
    let (_, largest) = getrlimit(Resource::RLIMIT_CORE).unwrap();
    if largest == 0 {
        return skip("core dumps are forbidden here in any case");
    }
    let mut daemon = home.start_under(Resource::RLIMIT_CORE, largest);
    let _weight = small(&home.connect(), 1);
    daemon.signal(Signal::SIGABRT);
    let status = daemon.wait().unwrap();
    assert_eq!((status.signal(), status.core_dumped()), (Some(libc::SIGABRT), false));
}

#[test]
fn the_idle_daemon_is_small() {
    let home = Home::new("vulkan.enabled = false");
    let daemon = home.start();
    let _client = home.connect_when_settled();
    let usage = daemon.usage();
    // A release build's bound is 15 MiB in all, and unoptimised code takes several more.
    assert!(usage.private_bytes < 8 * MIB && usage.resident_bytes < 24 * MIB, "{usage:?}");
}
