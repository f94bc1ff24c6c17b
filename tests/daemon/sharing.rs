//! Equal weights are stored once, linger, and give way.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use ork_client::{Client, ErrorKind, MemoryStatus, Options, WeightSpec, WeightType};
use ork_protocol::Reply;
use ork_tensor::synthetic;

use crate::raw::{self, Raw, memfd};
use crate::support::{Known, assert_fails, connect, cpu_daemon, eventually, small};

const MIB: usize = 1 << 20;

fn memory(client: &Client) -> MemoryStatus {
    client.status().unwrap().memory
}

fn mebibyte(client: &Client, seed: u64) -> Known {
    Known::load(client, WeightType::I8, 1024, 1024, seed)
}

#[test]
fn equal_weights_are_stored_once_however_they_are_cut() {
    let daemon = cpu_daemon("");
    let (first, second) = (connect(&daemon), connect(&daemon));
    let Known { weight, bytes } = Known::load(&first, WeightType::Q4_0, 100, 64, 1);
    let before = memory(&first).used_bytes;

    let mut upload = second.reserve(weight.spec()).unwrap();
    bytes.chunks(7 * weight.spec().row_bytes()).for_each(|rows| upload.write(rows).unwrap());
    let twin = Known { weight: upload.finish().unwrap(), bytes };
    assert_eq!((memory(&first).weights, memory(&first).used_bytes), (1, before));

    drop(weight);
    assert_eq!(memory(&first).idle_bytes, 0);
    twin.check(2, Options::default());
}

#[test]
fn the_same_name_and_shape_with_other_bytes_is_another_weight() {
    let daemon = cpu_daemon("");
    let client = || Client::options().socket(daemon.socket()).name("model").connect().unwrap();
    let first = small(&client(), 1);
    for (count, at) in (2..).zip([0, 500, 1023]) {
        let (client, mut bytes) = (client(), first.bytes.clone());
        bytes[at] ^= 0x40;
        // Row by row, so that it looks like the first for as long as it can.
        let mut upload = client.reserve(first.weight.spec()).unwrap();
        bytes.chunks(32).for_each(|row| upload.write(row).unwrap());
        Known { weight: upload.finish().unwrap(), bytes }.check(2, Options::default());
        assert_eq!(memory(&client).weights, count);
    }
    first.check(2, Options::default());
}

#[test]
fn the_same_bytes_as_another_type_or_shape_are_another_weight() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let bytes = synthetic::weight(WeightSpec::new(WeightType::F16, 8, 8).unwrap(), 1);
    for (ty, n, k) in [(WeightType::F16, 8, 8), (WeightType::F16, 4, 16), (WeightType::I8, 8, 16)] {
        let weight = client.load(WeightSpec::new(ty, n, k).unwrap(), &bytes).unwrap();
        Known { weight, bytes: bytes.clone() }.check(3, Options::default());
    }
    assert_eq!(memory(&client).weights, 3);
}

#[test]
fn eight_racing_loads_leave_one_copy_and_then_none() {
    let daemon = cpu_daemon("limits.keep_idle_seconds = 0");
    let (watcher, together) = (connect(&daemon), Barrier::new(8));
    let spec = WeightSpec::new(WeightType::I8, 1024, 1024).unwrap();
    let bytes = synthetic::weight(spec, 1);
    let source = File::from(memfd(MIB));
    source.write_all_at(&bytes, 0).unwrap();
    let load = || {
        let mut raw = Raw::greet(daemon.socket());
        let (region, weight) = (raw.register(&source), raw.reserve("i8", [1, 1024, 1024]));
        for offset in [0, MIB / 2] {
            assert_eq!(raw.call(raw::write(weight, region, offset, MIB / 2)), Reply::Done {});
            together.wait();
        }
        raw
    };
    let loaders =
        thread::scope(|scope| [(); 8].map(|()| scope.spawn(load)).map(|load| load.join().unwrap()));
    mebibyte(&watcher, 1).check(1, Options::default());
    let MemoryStatus { weights, used_bytes, .. } = memory(&watcher);
    assert_eq!((weights, used_bytes / MIB), (1, 1));

    // They go without releasing anything, as dying clients do.
    drop(loaders);
    eventually("no copy is left", || memory(&watcher).used_bytes == 0);
}

#[test]
fn a_weight_lingers_for_the_next_client() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    drop(mebibyte(&connect(&daemon), 1));
    assert_eq!(memory(&client).idle_bytes, MIB);

    let again = mebibyte(&client, 1);
    assert_eq!((memory(&client).weights, memory(&client).idle_bytes), (1, 0));
    again.check(1, Options::default());
}

#[test]
fn idle_weights_give_way_oldest_first_and_held_ones_never() {
    let daemon = cpu_daemon("limits.memory = '3 MiB'");
    let client = connect(&daemon);
    let held = mebibyte(&client, 1);
    drop(mebibyte(&client, 2));
    drop(small(&client, 3));

    let newcomer = mebibyte(&client, 4);
    assert_eq!((memory(&client).weights, memory(&client).idle_bytes), (3, 1024));
    assert_fails(client.reserve(held.weight.spec()), ErrorKind::Limit, "raise `limits.memory`");
    assert_eq!(memory(&client).idle_bytes, 1024, "a refusal evicted a weight for nothing");
    [held, newcomer].iter().for_each(|known| drop(known.check(1, Options::default())));
}

#[test]
fn another_thread_count_gives_the_same_bits_from_the_same_copy() {
    let daemon = cpu_daemon("cpu.threads = 1");
    let client = connect(&daemon);
    let known = Known::load(&client, WeightType::Q4_K, 512, 512, 1);
    let x = synthetic::floats(40 * 512, 1);
    let (y, used) = (known.weight.matmul(&x).unwrap(), memory(&client).used_bytes);

    daemon.reload(&toml::from_str("cpu.threads = 3").unwrap());
    assert_eq!(known.weight.matmul(&x).unwrap(), y);
    assert_eq!((client.status().unwrap().threads, memory(&client).used_bytes), (3, used));
}

/// If the bytes that are hashed could differ from those that are stored, the honest client would
/// sooner or later be given a last byte that is not its own.
#[test]
fn a_buffer_rewritten_during_a_load_cannot_spoil_another_clients_weight() {
    const SIDE: usize = 256;
    let daemon = cpu_daemon("");
    let (honest, mut raw) = (connect(&daemon), Raw::greet(daemon.socket()));
    let spec = WeightSpec::new(WeightType::I8, SIDE, SIDE).unwrap();
    let source = File::from(memfd(spec.bytes()));
    let region = raw.register(&source);

    for seed in 0..100 {
        let (mut bytes, done) = (synthetic::weight(spec, seed), AtomicBool::new(false));
        source.write_all_at(&bytes, 0).unwrap();
        let flip = |value: u8| source.write_all_at(&[value], spec.bytes() as u64 - 1).unwrap();
        flip(0);
        thread::scope(|scope| {
            scope.spawn(|| {
                [1, 0].into_iter().cycle().take_while(|_| !done.load(Relaxed)).for_each(flip)
            });
            raw.load([1, SIDE, SIDE], region);
            done.store(true, Relaxed);
        });

        for value in [0, 1] {
            *bytes.last_mut().unwrap() = value;
            let last_row = honest.load(spec, &bytes).unwrap().get_rows(&[255], Options::default());
            assert_eq!(last_row.unwrap().values.last(), Some(&f32::from(value)));
        }
    }
    // The rewritten load is always one of the honest two.
    assert_eq!(memory(&honest).weights, 200);
}
