//! Clients that stop waiting.

use std::cell::Cell;
use std::thread;

use nix::sys::signal::Signal;
use ork_client::ErrorKind::{Interrupted, Invalid};
use ork_client::{Op, Options, WeightSpec, WeightType, set_interrupt_check};

use crate::fake::Fake;
use crate::process::Home;
use crate::support::{assert_fails, connect, cpu_daemon, small};

/// Runs `call` with every wait given up at its first check.
fn interrupted<T>(call: impl FnOnce() -> T) -> T {
    set_interrupt_check(Some(Box::new(|| true)));
    let result = call();
    set_interrupt_check(None);
    result
}

#[test]
fn a_wait_for_a_stopped_daemon_ends_and_the_session_carries_on() {
    let home = Home::new("");
    let daemon = home.start();
    let client = home.connect();
    let (known, dropped) = (small(&client, 1), small(&client, 2));
    let spec = WeightSpec::new(WeightType::I8, 64, 64).unwrap();

    daemon.stop();
    assert_fails(interrupted(|| client.reserve(spec)), Interrupted, "interrupted");
    assert_fails(interrupted(|| known.weight.matmul(&[1i8; 32])), Interrupted, "interrupted");
    drop(dropped);
    daemon.signal(Signal::SIGCONT);
    known.check(3, Options::default());
    // Neither the abandoned reservation nor the dropped weight is still held.
    assert_eq!(client.status().unwrap().clients[0].weight_bytes, known.bytes.len());

    let mut upload = client.reserve(spec).unwrap();
    daemon.stop();
    assert_fails(interrupted(|| upload.write(&[0i8; 64])), Interrupted, "interrupted");
    daemon.signal(Signal::SIGCONT);
    assert_fails(upload.write(&[0i8; 64]), Invalid, "reserve the weight again");
}

#[test]
fn a_region_is_lent_only_once_an_interrupted_batch_has_finished() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    let weight = client.load(WeightSpec::new(WeightType::I8, 1, 1).unwrap(), &[6i8]).unwrap();
    let mut region = client.region(8).unwrap();
    region.as_mut_slice()[0] = 7i8;
    npu.running.shut();
    let op = Op::matmul(&weight, region.matrix::<i8>(0, 1, 1), region.matrix::<i32>(4, 1, 1));
    assert_fails(interrupted(|| client.run(&[op])), Interrupted, "interrupted");
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(std::time::Duration::from_millis(300));
            npu.running.open();
        });
        assert_eq!(interrupted(|| region.as_mut_slice::<i32>()[1]), 42);
    });
}

#[test]
fn a_wait_for_another_threads_call_ends_and_a_check_may_drop_handles() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    let (known, dropped) = (small(&client, 1), Cell::new(Some(small(&client, 2))));
    npu.running.shut();
    thread::scope(|scope| {
        scope.spawn(|| known.check(1, Options::default()));
        npu.running.await_arrival();
        let same_session = client.clone();
        set_interrupt_check(Some(Box::new(move || {
            drop(dropped.take());
            assert_fails(same_session.status(), Invalid, "in the middle of a call");
            true
        })));
        assert_fails(client.status(), Interrupted, "interrupted");
        set_interrupt_check(None);
        npu.running.open();
    });
    assert_eq!(client.status().unwrap().clients[0].weight_bytes, known.bytes.len());
}

#[test]
fn a_long_load_can_be_interrupted() {
    let daemon = cpu_daemon("");
    let (client, spec) =
        (connect(&daemon), WeightSpec::new(WeightType::I8, 1 << 18, 4096).unwrap());
    // Zeros that are never written take no memory, and the load ends long before it has sent them.
    let zeros = vec![0u8; spec.bytes()];
    assert_fails(interrupted(|| client.load(spec, &zeros)), Interrupted, "interrupted");
    assert_eq!(client.status().unwrap().clients[0].weight_bytes, 0);
}
