//! What `explain --model` and `inspect` say of a whole model.

use serde_json::json;

use crate::writer::Gguf;
use crate::{Shell, assert_has};

const MATRIX_BYTES: usize = 2048 * 2048 / 32 * 34;

/// Three Q8_0 matrices, and an embedding of the same size that is only looked up.
fn shell() -> Shell {
    let names = ["token_embd.weight", "output.weight", "up", "down"];
    let add = |file: Gguf, name| file.tensor(name, &[2048, 2048], 8, &vec![0; MATRIX_BYTES]);
    let shell = Shell::new();
    shell.write("m.gguf", names.into_iter().fold(Gguf::new(), add).bytes());
    shell
}

#[test]
fn a_board_does_prompts_on_its_npu_and_decodes_on_its_cpu() {
    let shell = shell();
    let fit = shell.json("--simulate rk3588 explain --model m.gguf");
    assert_eq!(fit["taken_bytes"], 3 * MATRIX_BYTES);
    assert_eq!([&fit["prompts"], &fit["decoding"]], [&json!({"npu": 1.0}), &json!({"cpu": 1.0})]);
    assert_eq!(fit["npu"]["fits"], true);
    let text = shell.text("--simulate rk3588 inspect m.gguf");
    for part in ["takes 75% of the model's bytes", "They fit the simulated NPU", "decoding on cpu"]
    {
        assert_has(&text, part);
    }
}

#[test]
fn a_small_budget_takes_less_and_leaves_the_npu_no_room() {
    let shell = shell();
    shell.write("small.toml", "limits.memory = '10 MiB'");
    let text = shell.text("--simulate rk3588 --config small.toml explain --model m.gguf");
    ["takes 50%", "no room for 4.2 MiB more", "do not all fit"]
        .iter()
        .for_each(|it| assert_has(&text, it));
}

#[test]
fn without_a_daemon_inspect_still_gives_the_share() {
    let text = shell().text("inspect m.gguf");
    ["takes 75%", "add --standalone"].iter().for_each(|it| assert_has(&text, it));
}
