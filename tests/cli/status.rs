use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::os::fd::FromRawFd;
use std::ptr::{null, null_mut};

use ork_client::{Backend, Client, Options, Weight, WeightSpec, WeightType};
use ork_daemon::{Config, Daemon};

use crate::{Shell, assert_has, find};

const NAME: &str = "a\"b\\c\n\x1b[2J";

/// A client with an awkward name that has run one product on the CPU.
fn work(shell: &Shell) -> Weight {
    let client = Client::options().socket(shell.socket()).name(NAME).connect().unwrap();
    let weight = client.load(WeightSpec::new(WeightType::I8, 1, 2).unwrap(), &[1i8, 2]).unwrap();
    weight.matmul_with(&[3i8, 4], Options::default().backend(Backend::Cpu)).unwrap();
    weight
}

#[test]
fn status_shows_backends_clients_and_tactics() {
    let shell = Shell::with_daemon();
    let _client = work(&shell);
    let status = shell.json("status");
    let cpu = find(&status["backends"], "name", "cpu");
    assert!(cpu["state"] == "ready" && cpu["ops"] == 1 && cpu["arithmetic_share"] == 1.0);
    let text = shell.text("status --profile");
    for part in [r#"a"b\c\n\u{1b}[2J"#, cpu["tactics"][0]["tactic"].as_str().unwrap(), "100.0%"] {
        assert_has(&text, part);
    }
}

#[test]
fn work_that_ran_on_another_tactic_is_not_shown_as_declined() {
    let mut config = Config::default();
    config.simulate = Some("rk3588".into());
    let shell = Shell { daemon: Some(Daemon::private(config).unwrap()), ..Shell::new() };
    let client = Client::options().socket(shell.socket()).connect().unwrap();
    // This K is too deep for one pass.
    let spec = WeightSpec::new(WeightType::I8, 32, 20_000).unwrap();
    let weight = client.load(spec, &vec![1i8; spec.bytes()]).unwrap();
    for backend in [Some(Backend::Npu), None] {
        weight.matmul_with(&vec![1i8; spec.k], Options::default().backend(backend)).unwrap();
    }
    let text = shell.text("status --profile");
    let (declined, passed_over) =
        text[text.find("DECLINED").unwrap()..].split_once("\n\n").unwrap();
    assert!(declined.contains(" slower ") && !declined.contains(" k-not-a-power-of-two"), "{text}");
    assert!(
        passed_over.starts_with("RAN ANOTHER TACTIC")
            && passed_over.contains(" k-not-a-power-of-two"),
        "{text}"
    );
}

#[test]
fn metrics_are_escaped_and_never_repeated() {
    let shell = Shell::with_daemon();
    let _clients = [work(&shell), work(&shell)];
    let metrics = shell.text("status --prometheus");
    let uid = nix::unistd::geteuid();
    assert_has(&metrics, "# TYPE ork_ops_total counter\n");
    assert_has(&metrics, "\nork_ops_total{backend=\"cpu\",simulated=\"false\"} 2\n");
    assert_has(&metrics, &format!(r#"_sessions{{client="a\"b\\c\\n\\u{{1b}}[2J",uid="{uid}"}} 2"#));
    for line in metrics.lines().filter(|line| !line.starts_with('#')) {
        assert!(line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap().is_finite(), "{line}");
    }
}

#[test]
fn top_gives_rates_between_updates() {
    let shell = Shell::with_daemon();
    let weight = work(&shell);
    let idle = shell.json("top --interval 0.01");
    assert_eq!(idle["backends"][2]["ops_per_second"], 0.0);
    assert_eq!(shell.text("top --interval 0.001 -n 2").matches(r"\u{1b}[2J").count(), 2);

    let busy = |update: &str| {
        let update: serde_json::Value = serde_json::from_str(update).unwrap();
        update["clients"][0]["ops_per_second"].as_f64().unwrap() > 0.0
            && update["backends"][2]["arithmetic_share"] == 1.0
    };
    let updates = std::thread::scope(|scope| {
        let top = scope.spawn(|| shell.text("top --json --interval 0.1 -n 5"));
        while !top.is_finished() {
            weight.matmul(&[1i8, 1]).unwrap();
        }
        top.join().unwrap()
    });
    assert!(updates.lines().any(busy), "{updates}");
}

#[test]
fn top_draws_on_a_terminal_of_no_size_and_gives_it_back() {
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: openpty takes null for its other arguments, and gives two new descriptors.
    let [mut ours, theirs] = unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), null()), 0);
        [ours, theirs].map(|fd| File::from_raw_fd(fd))
    };
    let shell = Shell::with_daemon();
    let keyboard = theirs.try_clone().unwrap();
    let mut top = shell.command("top").stdin(keyboard).stdout(theirs).spawn().unwrap();
    let (mut reader, mut screen) = (BufReader::new(ours.try_clone().unwrap()), vec![]);
    let mut read_until = |end: &str| {
        while !screen.ends_with(end.as_bytes()) {
            screen.push(reader.by_ref().bytes().next().unwrap().unwrap());
        }
    };
    read_until("FALLBACKS");
    ours.write_all(b"q").unwrap();
    read_until("\x1b[?1049l");
    assert!(top.wait().unwrap().success());
}

#[test]
fn selftest_times_the_benchmark_shapes() {
    let report = Shell::with_daemon().json("selftest --backend cpu");
    let timings = report["timings"].as_array().unwrap();
    assert!(timings.len() == 4 && timings.iter().all(|timing| timing["backend"] == "cpu"));
}
