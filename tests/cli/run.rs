//! What `ork-client run` makes of a program's options about GPUs, and of its environment.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use ork_daemon::{Config, Daemon, Devices};

use crate::{Shell, assert_has};

/// A script that prints its arguments, and the variables that choose devices.
const PROGRAM: &str = "echo \"$*|$LLAMA_ARG_DEVICE|$ORK_GGML_OTHER_GPUS\"\n";

/// What the program printed, and what `run` said.
fn run(shell: &Shell, line: &str, variables: &[(&str, &str)]) -> (String, String) {
    shell.write("llama-server", PROGRAM);
    shell.write("other", PROGRAM);
    let mut command = shell.command(&format!("run -- {line}"));
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{line}\n{stderr}");
    (stdout.trim_end().to_owned(), stderr)
}

#[test]
fn options_that_would_only_hinder_ork_are_left_out() {
    let shell = Shell::with_daemon().with_plugin();
    let (printed, said) = run(&shell, "sh ./llama-server --device none -nkvo -t 4", &[]);
    assert_eq!(printed, "-t 4||0");
    assert_has(&said, "leaving out `--device none`");
    assert_has(&said, "leaving out `-nkvo`");

    let (printed, said) = run(&shell, "sh ./llama-server -nkvo 0", &[("LLAMA_ARG_DEVICE", "none")]);
    assert_eq!(printed, "-nkvo 0||0");
    assert_has(&said, "leaving out `LLAMA_ARG_DEVICE=none`");
}

#[test]
fn options_that_leave_ork_unused_get_a_warning() {
    let shell = Shell::with_daemon().with_plugin();
    let (printed, said) = run(&shell, "sh ./llama-server -ngl 0", &[]);
    assert_eq!(printed, "-ngl 0||");
    assert_has(&said, "`-ngl 0` leaves Ork unused");

    let (printed, said) = run(&shell, "sh ./other -m llama-3.gguf --device none", &[]);
    assert_eq!(printed, "-m llama-3.gguf --device none||");
    assert_has(&said, "`--device none` leaves Ork unused");

    assert_has(&run(&shell, "sh ./other --no-gpu", &[]).1, "`--no-gpu` leaves Ork unused");

    let no_layers = [("LLAMA_ARG_N_GPU_LAYERS", "0")];
    assert_has(&run(&shell, "sh ./other", &no_layers).1, "`LLAMA_ARG_N_GPU_LAYERS=0` leaves");
    assert!(!run(&shell, "sh ./other -ngl 99", &no_layers).1.contains("leaves Ork unused"));
}

#[test]
fn other_gpus_stay_visible_to_a_command_that_names_devices() {
    let (printed, _) =
        run(&Shell::with_daemon().with_plugin(), "sh ./llama-server -dev Vulkan0,ORK", &[]);
    assert_eq!(printed, "-dev Vulkan0,ORK||1");
}

#[test]
fn without_a_daemon_the_command_is_unchanged() {
    let (printed, said) =
        run(&Shell::new().with_plugin(), "sh ./llama-server --device none -nkvo", &[]);
    assert_eq!(printed, "--device none -nkvo||");
    assert!(!said.contains("leaving out"), "{said}");
}

#[test]
fn pythons_own_search_path_comes_after_the_hook() {
    let shell = Shell::new().with_plugin();
    let (printed, _) = run(&shell, "printenv PYTHONPATH", &[("PYTHONPATH", "/own")]);
    let (hook, own) = printed.split_once(':').unwrap();
    assert_eq!(own, "/own");
    assert!(!Path::new(hook).exists(), "{hook} outlived the program");

    let (printed, _) = run(&shell, "printenv PYTHONPATH", &[("PYTHONPATH", "")]);
    assert!(!printed.contains(':'), "{printed} names the current folder");
}

#[test]
fn a_name_and_a_priority_reach_every_client_in_the_program() {
    let shell = Shell::with_daemon().with_plugin();
    let printed = shell.text("run --name chat --priority batch -- ./ork-client status --json");
    let status: serde_json::Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(crate::find(&status["clients"], "name", "chat")["priority"], "batch");

    let refused = shell.command("status").env("ORK_PRIORITY", "urgent").output().unwrap();
    assert_has(&String::from_utf8_lossy(&refused.stderr), "must be interactive, normal or batch");
}

#[test]
fn require_waits_for_a_daemon() {
    let shell = Shell::new().with_plugin();
    let mut command = shell.command("run --require -- printenv ORK_REQUIRE");
    let mut run = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(run.stderr.take().unwrap()).lines();
    assert_has(&said.next().unwrap().unwrap(), "waiting up to 20 s for the daemon");
    let _daemon = Daemon::listen(&shell.socket(), Devices::none(), &Config::default()).unwrap();
    assert_eq!(run.wait_with_output().unwrap().stdout, b"1\n");
}

#[test]
fn require_starts_no_program_without_a_daemon() {
    let shell = Shell::new().with_plugin();
    shell.fails("run --require -- touch started", 1, "Ork is required: cannot connect");
    assert!(!shell.path("started").exists());
}

#[test]
fn when_nothing_ran_the_last_line_gives_the_cause() {
    let shell = Shell::with_daemon().with_plugin();
    for (tally, arguments, code, cause) in [
        ("1 host ggml\n1 unused no room", "", 0, ": no room"),
        ("1 host ggml\n1 model m.gguf", "", 0, "loaded m.gguf, but ended before"),
        ("1 host ggml", "-ngl 0", 0, "`-ngl 0` keeps the model off Ork"),
        ("1 host ggml", "", 3, "ended (exit status: 3) before it had loaded a model"),
        ("1 host ggml", "", 0, "loaded the plug-in, but no model"),
        ("", "", 0, "links neither ggml nor ONNX Runtime"),
    ] {
        shell.write("program", format!("echo '{tally}' >> $ORK_TALLY; exit {code}"));
        let (_, said) = shell.run(&format!("run -- sh program {arguments}"), code);
        let last = said.lines().last().unwrap();
        assert_has(last, "no operation ran on Ork");
        assert_has(last, cause);
    }
}
