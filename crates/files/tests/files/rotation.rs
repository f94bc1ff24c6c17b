use ork_files::Rotation;

use crate::writer::{Gguf, Value};
use crate::{assert_fails, open};

const SIGNS: [i32; 12] = [1, -1, -1, 1, 1, 1, -1, 1, -1, -1, 1, -1];
const PROJECTION: &str = "blk.0.ssm_out.weight";

fn file() -> Gguf {
    let tensor = |file: Gguf, name| file.tensor(name, &[12, 1], 0, &[0; 48]);
    let file = [PROJECTION, "token_embd.weight", "plain"].into_iter().fold(Gguf::new(), tensor);
    file.rotated(&[PROJECTION], 4, &SIGNS)
}

fn grouped() -> Gguf {
    file()
        .key("prism.hadamard.gdn_v_grouped", Value::Bool(true))
        .key("general.architecture", Value::Text("q"))
        .key("q.ssm.time_step_rank", Value::U32(6))
        .key("q.ssm.group_count", Value::U32(2))
}

fn rotation(file: &Gguf, name: &str) -> Option<Rotation> {
    open(&file.bytes()).unwrap().tensor(name).unwrap().weight().unwrap().rotation.cloned()
}

/// Checks both directions against the definition, on two rows. `order` gives each element's source.
#[track_caller]
fn check(rotation: Option<Rotation>, order: [u8; 12], signs: [i32; 12]) {
    let input: Vec<f32> = (0..12u8).map(|index| f32::from(index * index)).collect();
    let expected: Vec<f32> = (0..12usize)
        .map(|row| {
            let term = |column: usize| {
                let at = row / 4 * 4 + column;
                let h = [0.5, -0.5][(row & column).count_ones() as usize % 2];
                h * signs[at] as f32 * input[usize::from(order[at])]
            };
            (0..4).map(term).sum()
        })
        .collect();
    let (rotation, mut rows) = (rotation.unwrap(), input.repeat(2));
    rotation.rotate(&mut rows);
    assert_eq!(rows, expected.repeat(2));
    rotation.restore(&mut rows);
    assert_eq!(rows, input.repeat(2));
}

#[test]
fn rotations_match_their_definition() {
    let in_order = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11];
    check(rotation(&file(), PROJECTION), in_order, SIGNS);
    assert_eq!(rotation(&file(), "plain"), None);
    assert_eq!(rotation(&file(), "token_embd.weight"), None);

    let identity = file().key("prism.hadamard.sign_mode", Value::Text("identity"));
    check(rotation(&identity, PROJECTION), in_order, [1; 12]);

    let tied = grouped()
        .key("prism.hadamard.version", Value::U32(2))
        .key("prism.hadamard.tied_output", Value::Bool(true))
        .key("prism.hadamard.inverse_weight_names", Value::Texts(&["token_embd.weight"]));
    check(rotation(&tied, PROJECTION), [0, 1, 4, 5, 8, 9, 2, 3, 6, 7, 10, 11], SIGNS);
    check(rotation(&tied, "token_embd.weight"), in_order, SIGNS);
}

#[test]
fn keys_that_cannot_be_honoured_fail_the_file() {
    for (key, value, cause) in [
        ("version", Value::U32(3), "version is 3"),
        ("version", Value::U32(2), "tied_output is false"),
        ("block_size", Value::U32(3), "not a power of two"),
        ("block_size", Value::U32(8), "does not divide K"),
        ("transform", Value::Text("dct"), "\"dct\""),
        ("axis", Value::Text("output"), "\"output\""),
        ("sign_mode", Value::Text("seeded"), "\"seeded\""),
        ("sign_widths", Value::Integers(&[4, 8]), "no signs of width 12"),
        ("sign_widths", Value::Integers(&[8]), "not as long"),
        ("sign_widths", Value::Integers(&[-4]), "it is -4"),
        ("sign_values", Value::Integers(&[0; 12]), "+1 or -1"),
        ("weight_names", Value::Texts(&[]), "is empty"),
        ("weight_names", Value::Texts(&["gone"]), "not in the file"),
        ("inverse_weight_names", Value::Texts(&["plain"]), "may not hold"),
        ("gdn_v_grouped", Value::Bool(true), "general.architecture"),
        ("novelty", Value::U32(1), "does not know the key"),
    ] {
        assert_fails(open(&file().key(&format!("prism.hadamard.{key}"), value).bytes()), cause);
    }
    assert_fails(open(&file().without("prism.hadamard.version").bytes()), "no prism.hadamard.ver");
    assert_fails(open(&grouped().key("q.ssm.group_count", Value::U32(0)).bytes()), "in 0 groups");
    assert_fails(open(&grouped().key("q.ssm.time_step_rank", Value::U32(8)).bytes()), "of heads");
}
