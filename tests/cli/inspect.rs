use serde_json::json;

use crate::writer::Gguf;
use crate::{Shell, assert_has, find};

fn shell() -> Shell {
    let file = Gguf::new()
        .tensor("ternary", &[128, 2], 143, &[0; 56])
        .tensor("experts", &[2, 3, 4], 1, &[0; 48])
        .tensor("\x1b[2J\nnorm", &[2], 0, &[0; 8])
        .tensor("foreign", &[256, 1], 15, &[0; 292])
        .rotated(&["ternary"], 128, &[1; 128]);
    let shell = Shell::new();
    shell.write("m.gguf", file.bytes());
    shell
}

#[test]
fn each_tensor_says_what_ork_can_do_with_it() {
    let shell = shell();
    let tensors = &shell.json("inspect m.gguf")["tensors"];
    assert_eq!(
        tensors[0],
        json!({"name": "ternary", "type": "ptq1_0", "shape": [2, 128], "bytes": 56,
            "operations": ["matmul", "get_rows"], "rotated": true, "reason": null})
    );
    assert_eq!(find(tensors, "name", "experts")["operations"], json!(["matmul_id"]));
    let text = shell.text("inspect m.gguf");
    for part in [r"\u{1b}[2J\nnorm", "no kernels for q8_k", "(rotated)", "2 of 4 tensors"] {
        assert_has(&text, part);
    }
}

#[test]
fn a_bad_file_is_named_with_the_cause() {
    let shell = shell();
    shell.write("cut.gguf", &std::fs::read(shell.path("m.gguf")).unwrap()[..60]);
    shell.fails("inspect cut.gguf", 1, "cut.gguf: ");
    shell.fails("inspect absent\x1b.gguf", 1, "No such file");
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    let (shell, (reader, writer)) = (shell(), std::io::pipe().unwrap());
    drop(reader);
    let run = shell.command("inspect m.gguf").stdout(writer).output().unwrap();
    assert!(run.status.success() && run.stderr.is_empty(), "{run:?}");
}
