//! Each limit refuses with its key, is shared by a user's sessions, and has room again afterwards.

use std::fs::{self, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::thread;

use ork_client::ErrorKind::Limit;
use ork_client::{Client, Options, WeightSpec, WeightType};
use ork_daemon::Daemon;
use rustix::thread::{Uid, set_thread_res_uid};

use crate::fake::{Fake, LONG_M};
use crate::raw::{Raw, assert_refused, memfd};
use crate::support::{assert_fails, connect, cpu_daemon, eventually, skip, small};

fn try_connect(daemon: &Daemon) -> ork_client::Result<Client> {
    Client::options().socket(daemon.socket()).connect()
}

/// With `key` set to `value`, there is room for two of what `take` takes, and not for a third.
fn has_room_for_two<T: std::fmt::Debug>(
    key: &str,
    value: &str,
    take: impl Fn(&Client) -> ork_client::Result<T>,
) {
    let daemon = cpu_daemon(&format!("{key} = {value}"));
    let [first, second] = [(); 2].map(|()| connect(&daemon));
    let (taken, _kept) = (take(&first).unwrap(), take(&second).unwrap());
    assert_fails(take(&second), Limit, &format!("raise `{key}`"));
    drop(taken);
    let taken = take(&first).unwrap();
    drop((taken, first));
    take(&second).unwrap();
}

#[test]
fn sessions() {
    for key in ["limits.sessions", "limits.per_user.sessions"] {
        let daemon = cpu_daemon(&format!("{key} = 2"));
        let (first, _second) = (connect(&daemon), connect(&daemon));
        assert_fails(try_connect(&daemon), Limit, &format!("raise `{key}`"));
        drop(first);
        eventually("there is room again", || try_connect(&daemon).is_ok());
    }
}

#[test]
fn regions_count_at_their_full_size_though_they_are_sparse() {
    has_room_for_two("limits.per_user.regions", "2", |client| client.region(1));
    for key in ["limits.region_memory", "limits.per_user.region_memory"] {
        has_room_for_two(key, "'2 MiB'", |client| client.region(1 << 20));
    }
}

#[test]
fn weights_count_from_their_reservation() {
    let spec = WeightSpec::new(WeightType::I8, 1024, 1024).unwrap();
    has_room_for_two("limits.per_user.weights", "2", |client| client.reserve(spec));
    for key in ["limits.memory", "limits.per_user.weight_memory"] {
        has_room_for_two(key, "'2.5 MiB'", |client| client.reserve(spec));
    }
}

#[test]
fn a_weights_padding_counts_too() {
    let daemon = cpu_daemon("limits.per_user.weight_memory = '1 MiB'");
    let one_byte_each = WeightSpec::stacked(WeightType::I8, 500_000, 1, 1).unwrap();
    assert_fails(connect(&daemon).reserve(one_byte_each), Limit, "per_user.weight_memory");
}

#[test]
fn queued_work() {
    let (npu, daemon) = Fake::npu(None, &format!("limits.per_user.queued_work = {}", 12 * 32 * 32));
    let [busy, other] = [1, 2].map(|seed| small(&connect(&daemon), seed));
    npu.long.shut();
    thread::scope(|scope| {
        scope.spawn(|| busy.check(LONG_M, Options::default()));
        npu.long.await_arrival();
        other.check(1, Options::default());
        assert_fails(other.weight.matmul(&[0i8; 64]), Limit, "raise `limits.per_user.queued_work`");
        npu.long.open();
    });
    other.check(12, Options::default());
}

#[test]
fn the_default_budget_refuses_more_than_the_machine_has() {
    let daemon = cpu_daemon("");
    let terabytes = WeightSpec::new(WeightType::F32, 1 << 24, 1 << 20).unwrap();
    assert_fails(connect(&daemon).reserve(terabytes), Limit, "raise `limits.memory`");
    // Larger than the address space, so it must be refused before it is mapped.
    let reply = Raw::greet(daemon.socket()).attach("register", memfd(1 << 60).as_fd());
    assert_refused(reply, Limit, "raise `limits.region_memory`");
}

#[test]
fn the_kernel_says_who_a_client_is_and_each_user_has_its_own_quota() {
    const OTHER: u32 = 54_321;
    let daemon = cpu_daemon("limits.per_user.sessions = 1");
    let own = connect(&daemon);
    let status = own.status().unwrap().clients.remove(0);
    assert_eq!(
        (status.uid, status.pid),
        (nix::unistd::geteuid().as_raw(), std::process::id().cast_signed())
    );

    for path in daemon.socket().ancestors().take(2) {
        fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }
    // Credentials belong to a thread, so the other tests keep theirs.
    let as_other = || {
        let uid = Uid::from_raw(OTHER);
        set_thread_res_uid(uid, uid, uid).map(|()| [try_connect(&daemon), try_connect(&daemon)])
    };
    let Ok([first, second]) = thread::scope(|scope| scope.spawn(as_other).join().unwrap()) else {
        return skip("only root can connect as a second user");
    };
    assert_fails(second, Limit, "limits.per_user.sessions");
    let other = first.unwrap();
    let sessions = |viewer: &Client| {
        let sessions = viewer.status().unwrap().clients.into_iter();
        sessions.map(|it| (it.uid, it.pid > 0, !it.name.is_empty())).collect::<Vec<_>>()
    };
    assert_eq!(sessions(&own), [(0, true, true), (OTHER, true, true)]);
    assert_eq!(sessions(&other), [(65_534, false, false), (OTHER, true, true)]);
}
