//! Clients that are many, slow, killed or badly named.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use nix::sys::signal::Signal;
use ork_client::{Client, ErrorKind, Options};
use ork_protocol::{Reply, mailbox};
use serde_json::json;

use crate::process::{Home, Process};
use crate::raw::{self, Raw, frame, memfd, product, run};
use crate::resources::assert_flat;
use crate::support::{assert_fails, connect, cpu_daemon, eventually, small};

#[test]
fn one_three_and_sixty_four_clients_work_at_once_and_one_more_is_told_why_not() {
    for count in [1, 3, 64] {
        let daemon = cpu_daemon(&format!("limits.sessions = {count}"));
        let clients: Vec<Client> = (0..count).map(|_| connect(&daemon)).collect();
        let together = &Barrier::new(count);
        thread::scope(|scope| {
            for (client, seed) in clients.iter().zip(0..) {
                scope.spawn(move || {
                    together.wait();
                    let known = small(client, seed % 5);
                    (1..10).for_each(|m| drop(known.check(m, Options::default())));
                });
            }
            let one_more = Client::options().socket(daemon.socket()).connect();
            assert_fails(one_more, ErrorKind::Limit, "limits.sessions");
        });
        assert!(clients[0].status().unwrap().clients.iter().all(|client| client.ops == 9));
    }
}

#[test]
fn slow_and_stopped_clients_stall_nobody_and_do_not_hold_up_sigterm() {
    let home = Home::new("");
    let mut daemon = home.start();
    let (client, status) = (home.connect(), frame(json!({"status": {}})));

    let mut half_a_header = Raw::greet(&home.socket());
    half_a_header.write(&status[..4]);
    let never_reading = Raw::greet(&home.socket());
    never_reading.0.socket().set_nonblocking(true).unwrap();
    while never_reading.0.socket().write_all(&status.repeat(1000)).is_ok() {}
    let bench = ["bench", "--shape", "64x256x256", "--type", "i8", "--seconds", "30"];
    let stopped =
        Process::spawn(home.ork_client().args(bench).stdout(Stdio::null()).stderr(Stdio::null()));
    eventually("it is at work", || {
        client.status().unwrap().clients.iter().any(|other| other.ops > 9)
    });
    stopped.signal(Signal::SIGSTOP);

    let known = small(&home.connect(), 1);
    (1..50).for_each(|m| drop(known.check(m, Options::default())));
    half_a_header.write(&status[4..]);
    assert!(matches!(half_a_header.reply(), Reply::Status(_)));
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.wait().unwrap().success());
}

/// Each leaves the session one step further on. The region is handle 1, and the weight 2.
const STAGES: [fn(&mut Raw); 11] = [
    |_| {},
    |raw| raw.write(&frame(json!({"hello": {"version": 1}}))[..12]),
    |raw| raw.write(&frame(json!({"hello": {"version": 1}}))[12..]),
    |raw| drop(raw.reply()),
    |raw| assert_eq!(raw.register(memfd(8 << 20)), 1),
    |raw| assert_eq!(raw.reserve("i8", [1, 1024, 1024]), 2),
    |raw| assert_eq!(raw.call(raw::write(2, 1, 0, 1 << 19)), Reply::Done {}),
    |raw| raw.send(raw::write(2, 1, 0, 1 << 19)),
    |raw| assert_eq!(raw.reply(), Reply::Done {}),
    |raw| assert_eq!(raw.attach("open_mailbox", memfd(mailbox::BYTES).as_fd()), Reply::Done {}),
    |raw| raw.send(run(&vec![product(2, 1, 1 << 20, 1024, 1024); 1024])),
];

#[test]
fn a_client_killed_at_any_stage_leaves_nothing_behind() {
    let home = Home::new("limits.keep_idle_seconds = 0");
    let mut daemon = home.start();
    let client = home.connect_when_settled();
    let (known, done) = (small(&home.connect(), 1), AtomicBool::new(false));
    let (before, memory) = (daemon.usage(), client.status().unwrap().memory);

    thread::scope(|scope| {
        let checker = scope.spawn(|| {
            (1..9)
                .cycle()
                .take_while(|_| !done.load(Relaxed))
                .inspect(|&m| drop(known.check(m, Options::default())))
                .count()
        });
        let killer = scope
            .spawn(|| (1..=STAGES.len()).for_each(|stages| kill_after(&home, &client, stages)));
        let killed = killer.join();
        done.store(true, Relaxed);
        assert!(killed.is_ok() && checker.join().unwrap() > 0);
    });
    eventually("their memory is back", || client.status().unwrap().memory == memory);
    assert_flat(&daemon, before);
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.wait().unwrap().success());
}

/// Hands a session that has gone so far to a process of its own, and kills that.
fn kill_after(home: &Home, watcher: &Client, stages: usize) {
    let sessions = || watcher.status().unwrap().clients.len();
    let mut raw = Raw::connect(&home.socket());
    STAGES[..stages].iter().for_each(|stage| stage(&mut raw));
    let socket = OwnedFd::from(raw.0.socket().try_clone().unwrap());
    let victim = Process::spawn(Command::new("sleep").arg("100").stdin(socket));
    drop(raw);
    eventually("it is connected", || sessions() == 3);
    victim.signal(Signal::SIGKILL);
    eventually("its session has ended", || sessions() == 2);
}

#[test]
fn a_clients_text_stays_plain_in_the_log_the_metrics_and_the_terminal() {
    const NAME: &str = "a\x1b[2J\"}\nforged 1\r\u{202e}";
    let home = Home::new("log = 'debug'");
    let _daemon = home.start();
    let named =
        |name: String| Client::options().socket(home.socket()).name(name).connect().unwrap();
    let (client, _long) = (named(NAME.into()), named("é".repeat(100_000)));
    let Reply::Refused(refusal) = Raw::greet(&home.socket()).call(json!({NAME: {}})) else {
        panic!()
    };

    let clients = client.status().unwrap().clients;
    assert_eq!(clients[0].name, r#"a\u{1b}[2J"}\nforged 1\r\u{202e}"#);
    assert_eq!(clients[1].name, "é".repeat(32));
    let shown = [&["status"][..], &["status", "--json"], &["status", "--prometheus"]].map(|args| {
        String::from_utf8(home.ork_client().args(args).output().unwrap().stdout).unwrap()
    });
    for text in shown.into_iter().chain([home.log(), refusal.message]) {
        assert!(text.contains("forged 1"), "{text}");
        assert!(
            !text.contains(['\x1b', '\r', '\u{202e}']) && !text.contains("\nforged"),
            "{text:?}"
        );
    }
}
