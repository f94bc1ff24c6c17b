//! Devices' copies of weights are a cache, built in the background and within the budget.

use ork_client::Backend::{Cpu, Npu};
use ork_client::{ErrorKind, Options, WeightSpec, WeightType};
use ork_driver_api::Fault;

use crate::fake::Fake;
use crate::support::{assert_fails, backend_status, clause, connect, eventually, on, small};

const COPY: usize = 1 << 20;

#[test]
fn the_cpu_serves_while_one_copy_is_built_for_all_clients() {
    let (npu, daemon) = Fake::npu(Some(COPY), "");
    let client = connect(&daemon);
    let twins = [small(&client, 1), small(&connect(&daemon), 1)];
    npu.preparing.shut();
    for known in &twins {
        let report = known.check(1, Options::default());
        assert_eq!((report.backend, clause(&report, Npu)), (Cpu, "copy-pending"));
    }
    npu.preparing.open();
    eventually("the copy is used", || twins[0].check(1, Options::default()).backend == Npu);
    assert_eq!(twins[1].check(5, Options::default()).backend, Npu);
    assert_eq!((npu.preparing.arrivals(), backend_status(&client, Npu).copy_bytes), (1, COPY));
    assert_eq!(client.status().unwrap().memory.used_bytes / COPY, 1);
}

#[test]
fn copies_past_the_budget_or_the_devices_room_are_declined_and_do_not_thrash() {
    for (config, capacity, key) in
        [("limits.memory = '2.5 MiB'", None, "limits.memory"), ("", Some(2 * COPY), "npu.memory")]
    {
        let (npu, daemon) = Fake::npu(Some(COPY), config);
        *npu.copy_capacity.lock() = capacity;
        let client = connect(&daemon);
        let [first, second, third] = [1, 2, 3].map(|seed| small(&client, seed));
        for _ in 0..3 {
            for known in [&first, &second] {
                known.check(1, on(Npu));
            }
            assert_fails(third.weight.matmul_with(&[0i8; 32], on(Npu)), ErrorKind::Declined, key);
            let report = third.check(1, Options::default());
            assert_eq!((report.backend, clause(&report, Npu)), (Cpu, "copy-budget"));
        }
        assert_eq!(npu.preparing.arrivals(), 2);

        drop(first);
        small(&client, 4).check(1, on(Npu));
        assert_eq!(backend_status(&client, Npu).copy_bytes, 2 * COPY);
    }
}

#[test]
fn a_copy_that_saves_clearly_more_time_takes_the_place_of_the_one_that_saves_least() {
    let (npu, daemon) = Fake::npu(Some(COPY), "");
    *npu.copy_capacity.lock() = Some(2 * COPY);
    let client = connect(&daemon);
    let [least, middling, most] = [1, 2, 3].map(|seed| small(&client, seed));
    for known in [&least, &middling, &middling] {
        known.check(1, on(Npu));
    }
    // Its use counts though the CPU does the work, as it does while a copy is being built.
    for _ in 0..10 {
        most.check(1, on(Cpu));
    }
    most.check(1, on(Npu));
    assert_eq!([&middling, &least].map(|it| it.check(1, Options::default()).backend), [Npu, Cpu]);
}

#[test]
fn the_least_recently_used_copy_gives_way_to_a_weight() {
    let (npu, daemon) = Fake::npu(Some(COPY), "limits.memory = '2.5 MiB'");
    let client = connect(&daemon);
    let [recent, stale] = [1, 2].map(|seed| small(&client, seed));
    for known in [&recent, &stale, &recent] {
        known.check(1, on(Npu));
    }

    let _reserved = client.reserve(WeightSpec::new(WeightType::I8, 1024, 1024).unwrap()).unwrap();
    assert_eq!(backend_status(&client, Npu).copy_bytes, COPY);
    assert_eq!(recent.check(1, Options::default()).backend, Npu);
    assert_eq!(stale.check(1, Options::default()).backend, Cpu);
    assert_eq!(npu.preparing.arrivals(), 2);
}

#[test]
fn copies_are_built_again_after_a_fault() {
    let (npu, daemon) = Fake::npu(Some(COPY), "");
    let client = connect(&daemon);
    let known = small(&client, 1);
    known.check(1, on(Npu));
    npu.fail_next(|| Fault::Device("a wrong answer".into()));
    assert_eq!(known.check(1, Options::default()).backend, Cpu);
    eventually("the NPU is back", || known.check(1, Options::default()).backend == Npu);
    assert_eq!((npu.preparing.arrivals(), backend_status(&client, Npu).copy_bytes), (2, COPY));
}
