//! Who runs when: overtaking, cancellation, and devices that work side by side.

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use ork_client::Backend::{Cpu, Npu, Vulkan};
use ork_client::{Client, Priority, WeightSpec, WeightType};
use ork_daemon::{Daemon, Devices};
use ork_protocol::Reply;
use serde_json::json;

use crate::fake::{Fake, LONG_M};
use crate::raw::{Raw, memfd, product, run};
use crate::support::{backend_status, connect, daemon_on, eventually, on, small};

/// A session that has sent `count` products of `m` rows, each of which must wait for the last.
fn start_products(daemon: &Daemon, m: usize, count: usize) -> Raw {
    let mut raw = Raw::greet(daemon.socket());
    let region = raw.register(memfd(4096));
    let mut op = product(raw.load([1, 4, 4], region), region, 1024, m, 4);
    op["backend"] = json!("npu");
    raw.send(run(&vec![op; count]));
    raw
}

fn await_only_session(client: &Client) {
    eventually("the other session has ended", || client.status().unwrap().clients.len() == 1);
}

#[test]
fn a_short_product_of_any_priority_overtakes_a_long_one() {
    let (npu, daemon) = Fake::npu(None, "");
    npu.long.shut();
    let _prompt = start_products(&daemon, LONG_M, 1);
    npu.long.await_arrival();
    for priority in [Priority::Interactive, Priority::Normal, Priority::Batch] {
        let client =
            Client::options().socket(daemon.socket()).priority(priority).connect().unwrap();
        let known = small(&client, 1);
        (0..20).for_each(|_| drop(known.check(1, on(Npu))));
    }
    assert_eq!(backend_status(&connect(&daemon), Npu).ops, 60);
}

#[test]
fn different_drivers_work_at_the_same_time() {
    let [npu, vulkan] = [Npu, Vulkan].map(|backend| Fake::new(backend, None));
    let daemon = daemon_on(npu.add_to(vulkan.add_to(Devices::none())), "");
    let client = connect(&daemon);
    thread::scope(|scope| {
        for (fake, backend) in [(&npu, Npu), (&vulkan, Vulkan)] {
            fake.running.shut();
            let known = small(&connect(&daemon), 1);
            scope.spawn(move || known.check(1, on(backend)));
            fake.running.await_arrival();
        }
        small(&client, 1).check(1, on(Cpu));
        assert_eq!(
            [Npu, Vulkan, Cpu].map(|backend| backend_status(&client, backend).ops),
            [0, 0, 1]
        );
        for fake in [&npu, &vulkan] {
            fake.running.open();
        }
    });
}

#[test]
fn a_closed_sessions_running_product_is_cancelled() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    npu.long.shut();
    let session = start_products(&daemon, LONG_M, 1);
    npu.long.await_arrival();
    drop(session);
    await_only_session(&client);
    let status = backend_status(&client, Npu);
    assert_eq!((npu.cancellations.load(SeqCst), status.ops, status.faults), (1, 0, 0));
    assert_eq!(backend_status(&client, Cpu).ops, 0);
}

#[test]
fn a_closed_sessions_waiting_and_remaining_products_never_start() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    npu.running.shut();
    let running = start_products(&daemon, 1, 1024);
    npu.running.await_arrival();
    let waiting = start_products(&daemon, 1, 1);
    eventually("a session waits", || backend_status(&client, Npu).queued == 1);

    // Not just dropped, since a child that another test is starting may hold the sockets too.
    for raw in [running, waiting] {
        raw.0.socket().shutdown(Shutdown::Both).unwrap();
    }
    // Long enough that the daemon looks for its client before it goes on.
    thread::sleep(Duration::from_millis(10));
    npu.running.open();
    await_only_session(&client);
    assert_eq!(npu.running.arrivals(), 1);
}

#[test]
fn releases_that_follow_a_request_wait_for_it() {
    let (npu, daemon) = Fake::npu(None, "");
    npu.running.shut();
    let mut raw = start_products(&daemon, 1, 1);
    raw.send(json!({"unregister": {"region": 1}}));
    raw.send(json!({"release": {"weight": 2}}));
    npu.running.await_arrival();
    assert_eq!(connect(&daemon).status().unwrap().memory.region_bytes, 4096);
    npu.running.open();

    assert!(matches!(raw.reply(), Reply::Ran { .. }));
    assert_eq!([raw.reply(), raw.reply()], [const { Reply::Done {} }; 2]);
}

#[test]
fn memory_outlives_the_request_that_uses_it_whoever_lets_go_of_it_meanwhile() {
    let (npu, daemon) = Fake::npu(None, "limits.keep_idle_seconds = 0");
    let (client, memory) = (connect(&daemon), File::from(memfd(4096)));
    let twin = client.load(WeightSpec::new(WeightType::I8, 4, 4).unwrap(), &[3i8; 16]).unwrap();
    memory.write_all_at(&[3; 16], 0).unwrap();
    let mut raw = Raw::greet(daemon.socket());
    let region = raw.register(&memory);
    let mut op = product(raw.load([1, 4, 4], region), region, 1024, 1, 4);
    op["backend"] = json!("npu");
    let held = |client: &Client| {
        let memory = client.status().unwrap().memory;
        (memory.weights, memory.region_bytes)
    };
    let before = held(&client);
    assert_eq!(before.0, 1);
    npu.running.shut();
    raw.send(run(&[op]));
    npu.running.await_arrival();

    // The driver is now inside the product, and both holders of its weight let go.
    drop(twin);
    raw.0.socket().shutdown(Shutdown::Both).unwrap();
    assert_eq!(held(&client), before);
    npu.running.open();
    eventually("it has all been freed", || held(&client) == (0, before.1 - 4096));
    let mut y = [0i32; 4];
    memory.read_exact_at(bytemuck::cast_slice_mut(&mut y), 1024).unwrap();
    assert_eq!(y, [36; 4]);
}
