//! Fallback, quarantine and recovery.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use ork_client::Backend::{Cpu, Npu, Vulkan};
use ork_client::{BackendState, Client, ErrorKind, Options, TestOutcome};
use ork_daemon::Devices;
use ork_driver_api::Fault;

use crate::fake::{DECLINED_M, Fake, LONG_M};
use crate::support::{
    assert_fails, backend_status, clause, connect, daemon_on, eventually, on, small,
};

fn timeout() -> Fault {
    Fault::Device("the job timed out".into())
}

#[track_caller]
fn await_state(client: &Client, state: BackendState) {
    eventually(&state.to_string(), || backend_status(client, Npu).state == state);
}

#[test]
fn a_fault_or_a_panic_falls_back_and_quarantines_until_a_self_test_passes() {
    let mishaps: [(fn() -> Fault, _); 2] =
        [(timeout, "timed out"), (|| panic!("oops"), "panic: oops")];
    for (mishap, cause) in mishaps {
        let (npu, daemon) = Fake::npu(None, "");
        let client = connect(&daemon);
        let known = small(&client, 1);
        assert_eq!(known.check(2, Options::default()).backend, Npu);

        npu.testing.shut();
        npu.fail_next(mishap);
        let report = known.check(3, Options::default());
        assert_eq!((report.backend, clause(&report, Npu)), (Cpu, "fault"));
        let report = known.check(4, Options::default());
        assert_eq!((report.backend, clause(&report, Npu)), (Cpu, "quarantined"));
        let status = backend_status(&client, Npu);
        assert_eq!(
            (status.state, status.faults, status.fallbacks),
            (BackendState::Quarantined, 1, 1)
        );
        assert!(status.last_fault.unwrap().contains(cause));

        npu.testing.open();
        await_state(&client, BackendState::Ready);
        assert_eq!(known.check(2, Options::default()).backend, Npu);
        assert_eq!(npu.self_tests.lock().len(), 2);
    }
}

#[test]
fn the_fallback_goes_through_each_backend_in_turn() {
    let [npu, vulkan] = [Npu, Vulkan].map(|backend| Fake::new(backend, None));
    let daemon = daemon_on(npu.add_to(vulkan.add_to(Devices::none())), "");
    let known = small(&connect(&daemon), 1);
    npu.testing.shut();
    npu.fail_next(timeout);
    assert_eq!(known.check(1, Options::default()).backend, Vulkan);
    vulkan.fail_next(timeout);
    assert_eq!(known.check(2, Options::default()).backend, Cpu);
    npu.testing.open();
}

#[test]
fn a_lack_of_memory_falls_back_without_a_quarantine() {
    let (npu, daemon) = Fake::npu(None, "");
    let known = small(&connect(&daemon), 1);
    npu.fail_next(|| Fault::Memory("the window is full".into()));
    let report = known.check(1, Options::default());
    assert_eq!((report.backend, clause(&report, Npu)), (Cpu, "no-memory"));
    assert_eq!(known.check(2, Options::default()).backend, Npu);
}

#[test]
fn failed_self_tests_back_off_and_close_the_device() {
    let (npu, daemon) = Fake::npu(None, "");
    let (client, idle) = (connect(&daemon), small(&connect(&daemon), 1));
    idle.check(1, on(Npu));
    npu.fails_self_tests.store(true, SeqCst);
    npu.fail_next(timeout);
    small(&client, 1).check(1, Options::default());

    eventually("two tests have failed", || backend_status(&client, Npu).faults >= 3);
    eventually("the device is closed, though a session has routed to it", || npu.openings() == 0);
    assert_fails(idle.weight.matmul_with(&[0i8; 32], on(Npu)), ErrorKind::Declined, "2 + 2 gave 5");
    npu.fails_self_tests.store(false, SeqCst);
    await_state(&client, BackendState::Ready);
    idle.check(1, on(Npu));

    // Only lower bounds, which a busy machine cannot break.
    let tests = npu.self_tests.lock();
    assert!(tests[2] - tests[1] >= Duration::from_millis(500));
    assert!(tests[3] - tests[2] >= Duration::from_millis(1000));
}

#[test]
fn the_owners_selftest_brings_a_quarantined_device_back() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    npu.fails_self_tests.store(true, SeqCst);
    npu.fail_next(timeout);
    small(&client, 1).check(1, Options::default());
    // The next routine test is then four seconds away.
    eventually("four tests have failed", || backend_status(&client, Npu).faults >= 5);
    npu.fails_self_tests.store(false, SeqCst);
    assert_eq!(client.request_self_test(Some(Npu), true).unwrap()[0].outcome, TestOutcome::Passed);
}

#[test]
fn a_named_backend_never_falls_back() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    let known = small(&client, 1);
    let run = |m: usize, backend| known.weight.matmul_with(&vec![1i8; m * 32], on(backend));
    assert_fails(run(1, Vulkan), ErrorKind::Declined, "vulkan: it was left out");
    assert_fails(run(DECLINED_M, Npu), ErrorKind::Declined, "npu: M is unlucky");
    npu.testing.shut();
    npu.fail_next(timeout);
    assert_fails(run(1, Npu), ErrorKind::Fault, "npu: the job timed out");
    assert_fails(run(1, Npu), ErrorKind::Declined, "npu: the job timed out");
    npu.testing.open();
    assert_eq!((backend_status(&client, Cpu).ops, backend_status(&client, Npu).fallbacks), (0, 0));

    await_state(&client, BackendState::Ready);
    assert_eq!(known.check(1, on(Cpu)).backend, Cpu);
    assert_eq!(clause(&known.check(DECLINED_M, Options::default()), Npu), "unlucky");
}

#[test]
fn a_device_that_may_still_write_ends_the_session_without_a_reply() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    npu.fail_next(|| Fault::Runaway("the job never ended".into()));
    let result = small(&connect(&daemon), 1).weight.matmul(&[1i8; 32]);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(backend_status(&client, Cpu).ops, 0);
    small(&client, 1).check(1, Options::default());
}

#[test]
fn work_that_was_paused_or_waiting_does_not_go_on_with_a_failed_device() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    let [paused, unlucky, waiting] = [1, 2, 3].map(|seed| small(&connect(&daemon), seed));
    for gate in [&npu.long, &npu.testing] {
        gate.shut();
    }
    let reports = thread::scope(|scope| {
        let paused = scope.spawn(|| paused.check(LONG_M, Options::default()));
        npu.long.await_arrival();
        npu.running.shut();
        npu.fail_next(timeout);
        let unlucky = scope.spawn(|| unlucky.check(1, Options::default()));
        npu.running.await_arrival();
        let waiting = scope.spawn(|| waiting.check(1, Options::default()));
        eventually("two sessions wait", || backend_status(&client, Npu).queued == 2);
        npu.running.open();
        [paused, unlucky, waiting].map(|session| session.join().unwrap())
    });
    npu.testing.open();
    assert_eq!(reports.map(|report| report.backend), [Cpu; 3]);
    let status = backend_status(&client, Npu);
    assert_eq!((npu.running.arrivals(), status.faults, status.fallbacks), (1, 1, 3));
}

#[test]
fn another_clients_self_test_fails_nobodys_request() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    let [running, waiting] = [1, 2].map(|seed| small(&connect(&daemon), seed));
    npu.running.shut();
    thread::scope(|scope| {
        scope.spawn(|| running.check(1, on(Npu)));
        npu.running.await_arrival();
        scope.spawn(|| waiting.check(1, on(Npu)));
        eventually("a session waits", || backend_status(&client, Npu).queued == 1);
        scope.spawn(|| {
            assert_eq!(connect(&daemon).self_test().unwrap()[0].outcome, TestOutcome::Passed)
        });
        await_state(&client, BackendState::Testing);
        assert_eq!(small(&client, 3).check(1, Options::default()).backend, Cpu);
        assert_eq!(npu.self_tests.lock().len(), 1, "the test began beside running work");
        npu.running.open();
    });
}

#[test]
fn a_driver_that_panics_while_opening_leaves_the_cpu_serving() {
    let daemon = daemon_on(Devices::none().with(Npu, || panic!("no such register")), "");
    let client = connect(&daemon);
    assert_eq!(small(&client, 1).check(1, Options::default()).backend, Cpu);
    assert!(backend_status(&client, Npu).reason.unwrap().contains("no such register"));
}
