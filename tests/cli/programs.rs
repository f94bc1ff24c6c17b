//! `ork-client doctor PROGRAM`. The checks of the ggml plug-in try it on real builds.

use crate::{Shell, find};

/// The level and the detail of the first finding about a program.
fn finding(shell: &Shell, program: &str) -> (String, String) {
    let printed = shell.command(&format!("doctor {program} --json")).output().unwrap().stdout;
    let report: serde_json::Value = serde_json::from_slice(&printed).unwrap();
    let finding = find(&report["findings"], "topic", "program");
    ["level", "detail"].map(|field| finding[field].as_str().unwrap().to_owned()).into()
}

#[test]
fn each_kind_of_program_gets_its_own_answer() {
    let shell = Shell::with_daemon();
    let plain = std::fs::read("/bin/true").unwrap();
    shell.write_program("static", [&plain[..], b"GGML_ASSERT(%s) failed"].concat());
    shell.write_program("wrapper", "#!/bin/sh\ntouch started");
    shell.write_program("python-old", "#!/bin/sh\necho numpy 2.0; echo onnxruntime 1.22.1");
    shell.write_program("python-new", "#!/bin/sh\necho onnxruntime 1.100.0");
    shell.write("script.py", format!("#!{}\n", shell.path("python-new").display()));
    for (program, level, part) in [
        ("absent", "problem", "there is no program"),
        ("true", "problem", "neither ggml nor ONNX Runtime"),
        ("./static", "problem", "linked statically"),
        ("./wrapper", "warning", "is a script"),
        ("./python-old", "problem", "onnxruntime 1.22.1 cannot use Ork"),
        ("script.py", "ok", "onnxruntime 1.100.0 can use Ork"),
    ] {
        let found = finding(&shell, program);
        assert!(found.0 == level && found.1.contains(part), "{program}: {found:?}");
    }
    assert!(!shell.path("started").exists());
}
