use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::Shell;

#[test]
fn wrong_usage_exits_with_2() {
    let shell = Shell::new();
    for (line, cause) in [
        ("", "Usage"),
        ("matmul --weights w.npy", "--input"),
        ("bench --shape 2x2", "MxKxN"),
        ("bench --shape 0x2x2", "from 1 to"),
        ("bench --type q9", "ptq1_0"),
        ("bench --shape 1x33x1 --type q8_0", "multiple of 32"),
        ("bench --model m.gguf --type i8", "cannot be used with"),
        ("bench --backend gpu", "auto, npu, vulkan, cpu"),
        ("bench --threads 2", "needs --standalone"),
        ("bench --seconds nan", "a time is"),
        ("explain --shape 1x2000000x1 --type f16", "over the limit"),
        ("--standalone status --socket s", "cannot be used with --standalone"),
        ("--simulate rk9999 status", "rk3588-rocket"),
        ("--json status --prometheus", "cannot be used with --json"),
    ] {
        shell.fails(line, 2, cause);
    }
}

#[test]
fn an_absent_daemon_is_named_with_the_cure() {
    let shell = Shell::new();
    shell.fails("status", 1, "absent.sock");
    shell.fails("status --socket other.sock", 1, "other.sock");
    shell.fails("bench", 1, "add --standalone");
}

#[test]
fn a_private_daemon_takes_a_configuration_and_leaves_nothing() {
    let shell = Shell::new();
    shell.write("ork.toml", "[cpu]\nthreads = 3\n");
    assert_eq!(shell.json("--config ork.toml status")["threads"], 3);
    shell.write("ork.toml", "[cpu]\nthread = 3\n");
    shell.fails("--config ork.toml status", 1, "line 2");

    let temporary = tempfile::tempdir().unwrap();
    let run = shell.command("status --standalone").env("TMPDIR", temporary.path()).output();
    assert!(run.unwrap().status.success());
    assert_eq!(temporary.path().read_dir().unwrap().count(), 0);
}

#[test]
fn an_interrupt_stops_a_private_daemon_in_good_order() {
    let (shell, temporary) = (Shell::new(), tempfile::tempdir().unwrap());
    let mut bench = shell.command("--standalone bench --shape 1x8x8 --type i8 --seconds 60");
    let bench = bench.env("TMPDIR", temporary.path()).stderr(Stdio::piped()).spawn().unwrap();
    while temporary.path().read_dir().unwrap().count() == 0 {
        std::thread::sleep(Duration::from_millis(5));
    }
    kill(Pid::from_raw(bench.id().cast_signed()), Signal::SIGINT).unwrap();
    let run = bench.wait_with_output().unwrap();
    assert!(run.status.signal() == Some(libc::SIGINT) && run.stderr.is_empty(), "{run:?}");
    assert_eq!(temporary.path().read_dir().unwrap().count(), 0);
}
