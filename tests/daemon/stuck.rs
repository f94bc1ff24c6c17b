//! Accelerators that never return, or that may go on writing after they have failed.

use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use ork_client::Backend::{Cpu, Npu};
use ork_client::{
    BackendState, Client, ErrorKind, Op, OpReport, Options, Region, TestOutcome, WeightSpec,
    WeightType,
};
use ork_daemon::{Daemon, Devices};
use ork_driver_api::Fault;

use crate::fake::Fake;
use crate::raw::{Raw, assert_refused, memfd};
use crate::support::{assert_fails, backend_status, connect, daemon_on, eventually, on, small};

/// Multiplies the first byte of `x` by 6, into `y`.
fn multiply(client: &Client, x: &Region, y: &Region) -> ork_client::Result<Vec<OpReport>> {
    let weight = client.load(WeightSpec::new(WeightType::I8, 1, 1)?, &[6i8])?;
    client.run(&[Op::matmul(&weight, x.matrix::<i8>(0, 1, 1), y.matrix::<i32>(0, 1, 1))])
}

/// Checks that a session which ended with `y` in a device's hands can go on, in other memory.
fn goes_on_in_new_memory(daemon: &Daemon, mut x: Region, mut y: Region) {
    let (old, address) = (std::fs::File::from(y.as_fd().try_clone_to_owned().unwrap()), y.as_ptr());
    let mut raw = Raw::greet(daemon.socket());
    assert_refused(raw.attach("register", old.as_fd()), ErrorKind::Fault, "may still write");
    raw.register(x.as_fd());

    let client = connect(daemon);
    (x.as_mut_slice()[0], y.as_mut_slice()[1]) = (7i8, 5i32);
    x.move_to(&client).and_then(|()| y.move_to(&client)).unwrap();
    multiply(&client, &x, &y).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&old, b"too late", 0).unwrap();
    assert_eq!((y.as_ptr(), &*y.as_mut_slice::<i32>()), (address, &[42, 5][..]));
}

#[test]
fn memory_that_a_device_may_still_write_to_is_never_registered_again() {
    let (npu, daemon) = Fake::npu(None, "");
    let (client, watcher) = (connect(&daemon), connect(&daemon));
    let [x, y] = [8, 8].map(|bytes| client.region(bytes).unwrap());
    npu.fail_next(|| Fault::Runaway("the job never ended".into()));
    assert_fails(multiply(&client, &x, &y), ErrorKind::Disconnected, "closed the connection");
    eventually("only the output stays mapped", || {
        watcher.status().unwrap().memory.region_bytes == 8
    });
    goes_on_in_new_memory(&daemon, x, y);

    eventually("the NPU is back", || backend_status(&watcher, Npu).state == BackendState::Ready);
    let client = connect(&daemon);
    let (x, mut own) = (client.region(8).unwrap(), client.register(memfd(8)).unwrap());
    npu.fail_next(|| Fault::Runaway("the job never ended".into()));
    multiply(&client, &x, &own).unwrap_err();
    assert_fails(own.move_to(&watcher), ErrorKind::Fault, "use new memory");
}

fn impatient_daemon(npu: &std::sync::Arc<Fake>) -> Daemon {
    daemon_on(npu.add_to(Devices::none().with_stall_limit(Duration::from_secs(1))), "")
}

#[test]
fn a_driver_within_its_own_deadline_is_not_stuck() {
    let npu = Fake::new(Npu, None);
    *npu.longest_wait.lock() = Some(Duration::from_secs(100));
    let daemon = impatient_daemon(&npu);
    let product = small(&connect(&daemon), 1);
    npu.running.shut();
    thread::scope(|scope| {
        let call = scope.spawn(|| product.check(1, Options::default()));
        npu.running.await_arrival();
        thread::sleep(Duration::from_secs(2));
        npu.running.open();
        assert_eq!(call.join().unwrap().backend, Npu);
    });
}

#[test]
fn a_stuck_accelerator_is_quarantined_and_the_watchdog_is_still_answered() {
    let npu = Fake::new(Npu, None);
    let daemon = impatient_daemon(&npu);
    let (stuck, watcher) = (connect(&daemon), connect(&daemon));
    let ([x, y], waiting) = ([8, 8].map(|bytes| stuck.region(bytes).unwrap()), small(&watcher, 1));
    npu.running.shut();
    thread::scope(|scope| {
        let call = scope.spawn(|| multiply(&stuck, &x, &y));
        npu.running.await_arrival();
        assert_eq!(waiting.check(1, Options::default()).backend, Cpu);
        assert_fails(call.join().unwrap(), ErrorKind::Disconnected, "closed the connection");
    });
    let status = backend_status(&watcher, Npu);
    assert_eq!((status.state, status.faults), (BackendState::Quarantined, 1));
    assert!(status.reason.unwrap().contains("has not returned"));
    eventually("the daemon counts as healthy", || daemon.is_making_progress());
    assert_eq!(watcher.self_test().unwrap()[0].outcome, TestOutcome::Failed);
    goes_on_in_new_memory(&daemon, x, y);
    assert_eq!(npu.self_tests.lock().len(), 1, "it was tested beside the stuck job");

    npu.running.open();
    eventually("the NPU is back", || waiting.check(1, Options::default()).backend == Npu);
}

#[test]
fn a_self_test_that_never_returns_is_a_quarantine_too() {
    let npu = Fake::new(Npu, None);
    let daemon = impatient_daemon(&npu);
    let client = connect(&daemon);
    npu.testing.shut();
    assert!(client.self_test().unwrap()[0].reason.as_ref().unwrap().contains("has not returned"));
    assert_eq!(small(&client, 1).check(1, Options::default()).backend, Cpu);
    npu.testing.open();
    eventually("the NPU is back", || backend_status(&client, Npu).state == BackendState::Ready);
}

#[test]
fn a_copy_that_is_never_finished_holds_no_client_for_ever() {
    let npu = Fake::new(Npu, Some(1024));
    let daemon = impatient_daemon(&npu);
    let [stuck, queued] = [1, 2].map(|seed| small(&connect(&daemon), seed));
    npu.preparing.shut();
    thread::scope(|scope| {
        let call = scope.spawn(|| stuck.weight.matmul_with(&[0i8; 32], on(Npu)));
        npu.preparing.await_arrival();
        let result = queued.weight.matmul_with(&[0i8; 32], on(Npu));
        assert_fails(result, ErrorKind::Declined, "has not returned");
        assert_fails(call.join().unwrap(), ErrorKind::Disconnected, "closed the connection");
    });
    npu.preparing.open();
}
