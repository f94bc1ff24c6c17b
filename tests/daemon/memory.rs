//! What requests make the daemon allocate is bounded or charged, and goes back when it is freed.

use std::os::fd::AsFd;

use ork_client::ErrorKind::Limit;
use ork_client::{Backend, Op, Options, Weight, WeightSpec, WeightType};
use ork_protocol::{MAX_BATCH_IDS, Reply, Request};
use serde_json::json;

use crate::fake::Fake;
use crate::process::Home;
use crate::raw::{Raw, assert_refused, frame, memfd, operand, run};
use crate::support::{assert_fails, connect, cpu_daemon, eventually, on, small};

const MIB: usize = 1 << 20;

/// `ops` products of one token with each of 4,096 experts, on a daemon with 400 MiB to spare.
pub fn many_experts_fit(
    home: &Home,
    daemon: &crate::process::Process,
    backend: Backend,
    ops: usize,
) {
    const EXPERTS: usize = 4096;
    let client = home.connect_when_settled();
    small(&client, 1).check(1, on(backend));
    let values: Vec<i8> = (-100..100).cycle().take(EXPERTS).collect();
    let weight = client.load(WeightSpec::stacked(WeightType::I8, EXPERTS, 1, 1).unwrap(), &values);
    let weight = weight.unwrap();
    let [mut x, mut ids, mut y] =
        [1, 4 * EXPERTS, 4 * EXPERTS * ops].map(|it| client.region(it).unwrap());
    x.as_mut_slice()[0] = 3i8;
    ids.as_mut_slice().iter_mut().zip(0i32..).for_each(|(id, expert)| *id = expert);
    let batch = Vec::from_iter((0..ops).map(|op| {
        let (ids, y) =
            (ids.matrix::<i32>(0, 1, EXPERTS), y.matrix::<i32>(4 * EXPERTS * op, EXPERTS, 1));
        Op::matmul_id(&weight, x.matrix::<i8>(0, 1, 1), ids, y).with(on(backend))
    }));
    client.run(&batch[..1]).unwrap();

    let before = daemon.usage();
    daemon.cap_address_space(400 * MIB);
    assert!(client.run(&batch).unwrap().iter().all(|report| report.backend == backend));
    let expected: Vec<i32> = values.iter().map(|&value| 3 * i32::from(value)).collect();
    assert!(y.as_mut_slice::<i32>().chunks(EXPERTS).all(|row| row == expected));
    // The ids and the results themselves are 8 bytes each.
    let (after, allowed) = (daemon.usage(), 8 * EXPERTS * ops + 24 * MIB);
    assert!(after.peak_bytes < before.peak_bytes + allowed, "{before:?} became {after:?}");
}

#[test]
fn a_thousand_products_of_thousands_of_experts_run_in_bounded_memory() {
    for (simulate, backend, ops) in [
        (None, Backend::Cpu, 1024),
        (Some("rk3588"), Backend::Npu, 32),
        (Some("rk3588-rocket"), Backend::Npu, 32),
    ] {
        let home = Home::new("vulkan.enabled = false");
        let mut command = home.command();
        command.args(simulate.map(|profile| format!("--simulate={profile}")));
        many_experts_fit(&home, &home.start_with(command), backend, ops);
    }
}

#[test]
fn many_sessions_with_long_messages_do_not_exhaust_the_address_space() {
    let home = Home::new("vulkan.enabled = false");
    let daemon = home.start();
    let known = small(&home.connect_when_settled(), 1);
    daemon.cap_address_space(200 * MIB);
    let mut sessions = Vec::new();
    let refusal = loop {
        let mut raw = Raw::connect(&home.socket());
        // A session that is turned away may be closed before this is sent.
        let _ = raw.0.send(&json!({"hello": {"version": 1}}), None);
        match raw.reply() {
            Reply::Welcome(_) => sessions.push(raw),
            reply => break reply,
        }
    };
    assert_refused(refusal, Limit, "address space");
    assert!(sessions.len() > 30);
    let long = frame(json!({"status": {"padding": "x".repeat(1_000_000)}}));
    sessions.iter().for_each(|raw| raw.write(&long[..long.len() - 1]));
    known.check(3, Options::default());
    for raw in &mut sessions {
        raw.write(&long[long.len() - 1..]);
        assert!(matches!(raw.reply(), Reply::Status(_)));
    }
}

#[test]
fn one_operation_with_more_ids_than_a_driver_takes_is_cut_and_right() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let weight = client.load(WeightSpec::stacked(WeightType::I8, 3, 1, 1).unwrap(), &[1i8, 2, 3]);
    let weight = weight.unwrap();
    let ids: Vec<i32> = (-1..3).cycle().step_by(3).take(120_000).collect();
    for (experts_used, x_rows) in [(40_000, 3), (3, 40_000), (3, 120_000)] {
        let x: Vec<i8> = (-125..126).cycle().take(x_rows).collect();
        let y = weight.matmul_id(&x, &ids, experts_used, Options::default()).unwrap().values;
        let expected = |row: usize| i32::from(x[row / (ids.len() / x_rows)]) * (ids[row] + 1);
        assert!(y.into_iter().eq((0..ids.len()).map(expected)));
    }
    let table = client.load(WeightSpec::new(WeightType::F32, 3, 1).unwrap(), &[0f32, 1.0, 2.0]);
    let rows: Vec<i32> = ids.iter().map(|id| id.abs()).collect();
    let y = table.unwrap().get_rows(&rows, Options::default()).unwrap().values;
    assert!(y.into_iter().eq(rows.iter().map(|&row| row as f32)));
}

#[test]
fn long_lists_of_ids_count_while_their_batches_wait() {
    let (npu, daemon) = Fake::npu(None, "");
    let (watcher, memory) = (connect(&daemon), memfd(32 * MIB));
    let look_up = |count: usize| {
        let mut raw = Raw::greet(daemon.socket());
        let region = raw.register(memory.as_fd());
        let weight = raw.load([1, 1, 1], region);
        let (ids, y) =
            (operand(region, 0, "i32", 1, count), operand(region, 16 * MIB, "f32", count, 1));
        raw.send(run(&[json!({"op": "get_rows", "weight": weight, "ids": ids, "y": y})]));
        raw
    };
    let id_bytes = || watcher.status().unwrap().memory.id_bytes;
    npu.running.shut();
    let waiting: Vec<Raw> = (0..8).map(|_| look_up(MAX_BATCH_IDS)).collect();
    eventually("they are counted", || id_bytes() == 128 * MIB);
    assert_refused(look_up(MAX_BATCH_IDS).reply(), Limit, "raise `limits.id_memory`");
    let mut usual = look_up(4096);
    drop(waiting);
    npu.running.open();
    assert!(matches!(usual.reply(), Reply::Ran { .. }));
    eventually("they are given back", || id_bytes() == 0);
}

#[test]
fn a_batch_of_too_many_operations_is_not_decoded_whole() {
    let op = json!(["get_rows", 1, null, null, [1, 0, "f32", 0, 0]]);
    let frame = frame(run(&vec![op; 40_000]));
    let Ok(Request::Run(batch)) = rmp_serde::from_slice(&frame[8..]) else { panic!() };
    assert_eq!(batch.ops.len(), 1025);
}

#[test]
fn small_weights_that_were_freed_make_room_for_large_ones() {
    let home = Home::new("limits.memory = '100 MiB'\nvulkan.enabled = false");
    let daemon = home.start();
    let client = home.connect_when_settled();
    let fill = |n: usize, k: usize| {
        let (spec, mut bytes) = (WeightSpec::new(WeightType::I8, n, k).unwrap(), vec![1u8; n * k]);
        let load = |index: u32| {
            bytes[..4].copy_from_slice(&index.to_le_bytes());
            client.load(spec, &bytes).ok()
        };
        let weights: Vec<Weight> = (0..).map_while(load).collect();
        // The norms of a weight with only 16 rows take a quarter as much again.
        assert!(weights.len() * n * k > 75 * MIB);
        assert!(client.status().unwrap().memory.used_bytes > 95 * MIB);
        daemon.usage().private_bytes
    };
    let start = daemon.usage().private_bytes;
    for resident in [fill(16, 1792), fill(2048, 2048)] {
        assert!(resident < start + 112 * MIB, "{} MiB", (resident - start) / MIB);
    }
}

#[test]
fn the_heap_goes_back_to_the_system_when_clients_have_left() {
    let home = Home::new("limits.keep_idle_seconds = 0\nvulkan.enabled = false");
    let daemon = home.start();
    let _watcher = home.connect_when_settled();
    let start = daemon.usage().private_bytes;
    let spec = WeightSpec::new(WeightType::F32, 1, 1 << 20).unwrap();
    let clients = [(); 8].map(|()| home.connect());
    for client in &clients {
        // Each copies a row of 4 MiB on its way in.
        (0..2).for_each(|_| drop(client.load(spec, &vec![1f32; spec.k]).unwrap()));
    }
    drop(clients);
    eventually("the memory is back", || daemon.usage().private_bytes < start + 3 * MIB);
}

#[test]
fn a_large_calls_staging_is_given_back() {
    let daemon = cpu_daemon("limits.region_memory = '128 MiB'");
    let (client, other) = (connect(&daemon), connect(&daemon));
    let spec = WeightSpec::new(WeightType::I8, 4096, 1).unwrap();
    let weight = client.load(spec, &[2i8; 4096]).unwrap();
    let multiply = |m: usize| assert_eq!(weight.matmul(&vec![3i8; m]).unwrap().last(), Some(&6));
    multiply(117 * 64);
    assert_fails(other.region(129 * MIB), Limit, "0 B of");

    // A series of calls keeps it between them, until the series has ended.
    let held = || other.status().unwrap().memory.region_bytes;
    eventually("it is kept", || (multiply(2048), held()).1 > 32 * MIB);
    eventually("it shrinks, though smaller calls go on", || (multiply(320), held()).1 < 8 * MIB);
    eventually("it is given back, though small calls go on", || (multiply(1), held()).1 <= MIB);
}
