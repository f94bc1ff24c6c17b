//! A board's NPU stays unused until its owner has tested it.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::Arc;

use ork_client::Backend::{Cpu, Npu};
use ork_client::{ErrorKind, Options, TestOutcome};
use ork_daemon::{Config, Daemon, Devices};
use ork_npu_sim::{Board, Injection, Profile};
use serde_json::Value;

use crate::npu::on_both_kernels;
use crate::support::{assert_fails, backend_status, clause, connect, eventually, on, small};

const HOW: &str = "to switch it on, run `ork-client selftest`";

/// A newly booted board that does not say that it is simulated, and its daemon.
fn boot(profile: Profile, config: &str, state: &Path) -> (Arc<Board>, Daemon) {
    let (board, config) =
        (Board::posing_as_real(profile), toml::from_str::<Config>(config).unwrap());
    let devices =
        Devices::none().simulating_with_record(board.clone(), &config.npu, Some(state.into()));
    (board, Daemon::private_on(devices, config).unwrap())
}

/// Runs `ork-client` in `folder`, beside a file that `run` takes for the plug-in.
fn ork_client(folder: &Path, daemon: &Daemon, args: &[&str]) -> (Output, String) {
    let program = folder.join("ork-client");
    if !program.exists() {
        fs::hard_link(env!("CARGO_BIN_EXE_ork-client"), &program).unwrap();
        fs::write(folder.join("libggml-ork.so"), "").unwrap();
    }
    let mut command = Command::new(program);
    let output =
        command.current_dir(folder).arg("--socket").arg(daemon.socket()).args(args).output();
    let output = output.unwrap();
    let text = String::from_utf8([&output.stdout[..], &output.stderr].concat()).unwrap();
    (output, text)
}

#[test]
fn the_cpu_serves_until_selftest_has_passed_once() {
    on_both_kernels(|simulated| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (profile, folder) = (simulated.profile(), folder.path());
        let (board, daemon) = boot(profile, "", folder);
        let known = small(&connect(&daemon), 1);
        let report = known.check(1, Options::default());
        assert_eq!((report.backend, clause(&report, Npu)), (Cpu, "awaits-selftest"));
        assert_fails(known.weight.matmul_with(&[0i8; 32], on(Npu)), ErrorKind::Declined, HOW);
        for command in [&["status"][..], &["doctor"], &["run", "--", "true"]] {
            let (_, text) = ork_client(folder, &daemon, command);
            assert_eq!(text.matches(HOW).count(), 1, "{text}");
        }
        ork_client(folder, &daemon, &["selftest", "--backend", "cpu", "--no-timings"]);
        assert_eq!(connect(&daemon).self_test().unwrap()[0].outcome, TestOutcome::Unavailable);
        assert_eq!(board.counters().opens, 0);

        let (output, text) = ork_client(folder, &daemon, &["selftest", "--no-timings"]);
        assert!(
            output.status.success() && text.contains("ork-client: npu: after idling"),
            "{text}"
        );
        let report: Value =
            serde_json::from_slice(&fs::read(folder.join("ork-selftest.json")).unwrap()).unwrap();
        assert_eq!(
            (&report["passed"], &report["backends"][0]["outcome"]),
            (&true.into(), &"passed".into())
        );
        known.check(1, on(Npu));
        assert!(!ork_client(folder, &daemon, &["status"]).1.contains(HOW));
        drop(daemon);
        board.assert_clean();

        let (_, rebooted) = boot(profile, "", folder);
        small(&connect(&rebooted), 1).check(1, on(Npu));
    });
}

#[test]
fn a_first_test_that_fails_is_not_repeated_unasked() {
    on_both_kernels(|simulated| {
        let state = tempfile::tempdir().unwrap();
        let (board, daemon) = boot(simulated.profile(), "", state.path());
        let client = connect(&daemon);
        board.inject(Injection::Dead);
        assert_eq!(client.request_self_test(None, true).unwrap()[0].outcome, TestOutcome::Failed);
        let submits = board.counters().submits;
        board.heal();
        eventually("it waits for its owner again", || backend_status(&client, Npu).awaits_selftest);
        assert!(submits > 0 && board.counters().submits == submits);
    });
}

#[test]
fn the_configuration_can_switch_the_npu_on_without_a_test_or_keep_it_off() {
    on_both_kernels(|simulated| {
        let state = tempfile::tempdir().unwrap();
        let (board, daemon) = boot(simulated.profile(), "npu.enabled = false", state.path());
        assert_eq!(
            connect(&daemon).request_self_test(None, true).unwrap()[0].outcome,
            TestOutcome::Unavailable
        );
        assert_eq!(board.counters().opens, 0);
        let (_, daemon) = boot(simulated.profile(), "npu.enabled = true", state.path());
        small(&connect(&daemon), 1).check(1, on(Npu));
    });
}

#[test]
fn a_pass_that_the_first_release_recorded_counts() {
    on_both_kernels(|simulated| {
        let state = tempfile::tempdir().unwrap();
        let record = "drivers/npu/tests/records/a6b369d-passed.json";
        fs::copy(record, state.path().join("npu-selftest.json")).unwrap();
        let (_, daemon) = boot(simulated.profile(), "", state.path());
        small(&connect(&daemon), 1).check(1, on(Npu));
    });
}
