//! What `ork-client run` makes of a program's options about GPUs, and of its environment.

use std::path::Path;
use std::process::Command;

use crate::{Shell, assert_has};

/// A script that prints its arguments, and the variables that choose devices.
const PROGRAM: &str = "echo \"$*|$LLAMA_ARG_DEVICE|$ORK_GGML_OTHER_GPUS\"\n";

/// What the program printed, and what `run` said.
fn run(shell: &Shell, line: &str, variables: &[(&str, &str)]) -> (String, String) {
    // `run` looks for the plug-in beside itself, and this program never loads it.
    shell.write("libggml-ork.so", "");
    shell.write("llama-server", PROGRAM);
    shell.write("other", PROGRAM);
    // Another process copies it: a file that this one had open for writing could be inherited by
    // another test's child, and could then not be run.
    let client = shell.path("ork-client");
    assert!(
        Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_ork-client"))
            .arg(&client)
            .status()
            .unwrap()
            .success()
    );
    let output = Command::new(client)
        .args(["run", "--"])
        .args(line.split_whitespace())
        .current_dir(&shell.folder)
        .env("ORK_SOCKET", shell.socket())
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{line}\n{stderr}");
    (stdout.trim_end().to_owned(), stderr)
}

#[test]
fn options_that_would_only_hinder_ork_are_left_out() {
    let shell = Shell::with_daemon();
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
    let shell = Shell::with_daemon();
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
    let (printed, _) = run(&Shell::with_daemon(), "sh ./llama-server -dev Vulkan0,ORK", &[]);
    assert_eq!(printed, "-dev Vulkan0,ORK||1");
}

#[test]
fn without_a_daemon_the_command_is_unchanged() {
    let (printed, said) = run(&Shell::new(), "sh ./llama-server --device none -nkvo", &[]);
    assert_eq!(printed, "--device none -nkvo||");
    assert!(!said.contains("leaving out"), "{said}");
}

#[test]
fn pythons_own_search_path_comes_after_the_hook() {
    let shell = Shell::new();
    let (printed, _) = run(&shell, "printenv PYTHONPATH", &[("PYTHONPATH", "/own")]);
    let (hook, own) = printed.split_once(':').unwrap();
    assert_eq!(own, "/own");
    assert!(!Path::new(hook).exists(), "{hook} outlived the program");

    let (printed, _) = run(&shell, "printenv PYTHONPATH", &[("PYTHONPATH", "")]);
    assert!(!printed.contains(':'), "{printed} names the current folder");
}
