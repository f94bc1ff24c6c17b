//! Starting, reloading and stopping the real daemon.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use ork_client::{Client, ErrorKind, Options, WeightType};
use ork_tensor::synthetic;

use crate::process::Home;
use crate::support::{Known, eventually, skip};

#[test]
fn sigterm_stops_a_daemon_whose_clients_are_busy_idle_or_silent() {
    let home = Home::new("");
    let mut daemon = home.start();
    let (_idle, _silent) = (home.connect(), UnixStream::connect(home.socket()).unwrap());
    let known = Known::load(&home.connect(), WeightType::I8, 256, 256, 1);
    let x = synthetic::integers(64 * 256, 1);
    let first = known.weight.matmul(&x).unwrap();

    daemon.signal(Signal::SIGTERM);
    let error = loop {
        match known.weight.matmul(&x) {
            Ok(y) => assert_eq!(y, first),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::Disconnected);
    assert!(daemon.wait().unwrap().success());
    assert!(!home.socket().exists());
}

#[test]
fn a_second_daemon_leaves_a_live_socket_alone() {
    let home = Home::new("");
    let _first = home.start();
    let second = home.command().output().unwrap();
    assert_eq!(second.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&second.stderr).contains("already listening"));
    Known::load(&home.connect(), WeightType::I8, 4, 4, 1).check(1, Options::default());
}

#[test]
fn a_daemon_that_stops_leaves_its_successors_socket_alone() {
    let home = Home::new("");
    let mut first = home.start();
    fs::remove_file(home.socket()).unwrap();
    let _second = home.start();
    first.signal(Signal::SIGTERM);
    assert!(first.wait().unwrap().success());
    Known::load(&home.connect(), WeightType::I8, 4, 4, 1).check(1, Options::default());
}

#[test]
fn cores_that_the_owner_sets_on_a_running_daemon_are_kept() {
    let own = sched_getaffinity(Pid::this()).unwrap();
    let cores: Vec<usize> =
        (0..CpuSet::count()).filter(|&core| own.is_set(core).unwrap()).collect();
    let [first, .., last] = cores[..] else { return skip("this machine has one core") };
    let only = |core| {
        let mut mask = CpuSet::new();
        mask.set(core).map(|()| mask).unwrap()
    };
    let home = Home::new("vulkan.enabled = false");
    let daemon = home.start();
    let known = Known::load(&home.connect_when_settled(), WeightType::I8, 256, 256, 1);
    let threads = || {
        let tasks = fs::read_dir(format!("/proc/{}/task", daemon.pid())).unwrap();
        tasks
            .map(|task| Pid::from_raw(task.unwrap().file_name().to_str().unwrap().parse().unwrap()))
    };
    // What `taskset -a -p` does. The daemon would like to compute on this client's core.
    threads().for_each(|thread| sched_setaffinity(thread, &only(first)).unwrap());
    sched_setaffinity(Pid::from_raw(0), &only(last)).unwrap();
    let later = Known::load(&home.connect(), WeightType::I8, 256, 256, 1);
    for known in [&known, &later] {
        known.check(8, Options::default());
    }
    assert!(threads().all(|thread| sched_getaffinity(thread).unwrap() == only(first)));
}

#[test]
fn a_restart_replaces_a_stale_socket_and_keeps_its_directory() {
    let home = Home::new("");
    let mut daemon = home.start();
    // Held open, so that a new directory could not be given the same number.
    let directory = fs::File::open(home.socket().parent().unwrap()).unwrap();
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        daemon.signal(signal);
        daemon.wait().unwrap();
        daemon = home.start();
        Known::load(&home.connect(), WeightType::I8, 4, 4, 1).check(1, Options::default());
        assert_eq!(
            fs::metadata(home.socket().parent().unwrap()).unwrap().ino(),
            directory.metadata().unwrap().ino()
        );
    }
    assert_eq!(fs::metadata(home.socket()).unwrap().mode() & 0o777, 0o660);
}

#[test]
fn a_file_in_the_sockets_place_is_not_removed() {
    let home = Home::new("");
    fs::create_dir(home.socket().parent().unwrap()).unwrap();
    fs::write(home.socket(), "precious").unwrap();
    assert_eq!(home.command().output().unwrap().status.code(), Some(1));
    assert_eq!(fs::read_to_string(home.socket()).unwrap(), "precious");
}

#[test]
fn sighup_reloads_and_a_bad_file_changes_nothing() {
    let home = Home::new("cpu.threads = 1");
    let daemon = home.start();
    let client = home.connect();
    let known = Known::load(&client, WeightType::Q4_0, 64, 64, 1);
    let x = synthetic::floats(9 * 64, 1);
    let before = known.weight.matmul(&x).unwrap();
    let settings =
        || client.status().map(|status| (status.threads, status.memory.budget_bytes)).unwrap();

    home.configure("log = 'debug'\ncpu.threads = 3\nlimits.memory = '64 MiB'");
    daemon.signal(Signal::SIGHUP);
    eventually("it reloads", || home.log().contains("reloaded"));
    assert_eq!(settings(), (3, 64 << 20));
    assert_eq!(known.weight.matmul(&x).unwrap(), before);
    drop(home.connect());
    eventually("it logs at debug level", || home.log().contains("opened by"));

    home.configure("cpu.threads = 2\nlimits.memroy = 1");
    daemon.signal(Signal::SIGHUP);
    eventually("it complains", || home.log().contains("line 2: unknown field `memroy`"));
    assert_eq!(settings(), (3, 64 << 20));
}

#[test]
fn a_socket_that_nobody_serves_times_out() {
    let folder = tempfile::tempdir().unwrap();
    let options =
        Client::options().socket(folder.path().join("ork.sock")).timeout(Duration::from_millis(20));
    assert!(options.connect().unwrap_err().to_string().contains("start the daemon"));
    let _listener = UnixListener::bind(folder.path().join("ork.sock")).unwrap();
    assert!(options.connect().unwrap_err().to_string().contains("did not answer in time"));
}
