//! The encoder against programs from generators that ran on boards.

use std::path::Path;

use ork_npu::program::{Addresses, Dialect, Format, Iova, Matmul, Program, check};
use serde_json::Value;

fn vectors(file: &str) -> Vec<Value> {
    let folder = std::env::var("ORK_VECTORS").expect("ORK_VECTORS names the golden vectors");
    let text = std::fs::read(Path::new(&folder).join(format!("npu/{file}.json"))).unwrap();
    serde_json::from_slice::<Value>(&text).unwrap()["vectors"].as_array().unwrap().clone()
}

fn hex(value: &Value) -> u64 {
    u64::from_str_radix(value.as_str().unwrap().trim_start_matches("0x"), 16).unwrap()
}

fn words(task: &Value) -> Vec<u64> {
    task["words"].as_array().unwrap().iter().map(hex).collect()
}

/// Encodes one task of a vector, if it has a type and layout that the driver emits.
fn encode(vector: &Value, task: &Value) -> Option<Vec<u64>> {
    let format = match vector["out"].as_str().unwrap() {
        "int32" => Format::Int8,
        "fp32" => Format::Fp16,
        _ => return None,
    };
    let dialect = match words(task).len() {
        126 => Dialect::CubeRdma,
        _ if vector["layout"] == "rowmajor" => {
            Dialect::RowMajor { scheduled: vector["sched"] == 1 }
        }
        _ => return None,
    };
    let size = |value: &Value| usize::try_from(value.as_u64().unwrap()).unwrap();
    let (m, k, n) = (size(&task["m"]), size(&vector["k"]), size(&vector["n"]));
    let iova = |value| Iova(hex(value).try_into().unwrap());
    let program = Program::new(&Matmul { format, dialect, m, k, n }).unwrap();
    Some(program.words(Addresses {
        a: iova(&task["a_addr"]),
        b: iova(&vector["b_addr"]),
        c: iova(&task["c_addr"]),
        next: task.get("next_addr").map(iova).filter(|next| next.0 != 0),
    }))
}

#[test]
#[ignore = "needs ORK_VECTORS, the folder of golden vectors"]
fn the_encoder_matches_the_golden_programs_word_for_word() {
    let mut matched = 0;
    let files =
        ["rowmajor-int8", "rowmajor-fp16", "rowmajor-chains", "vendor-captures", "cube-rocket"];
    for vector in files.into_iter().flat_map(vectors) {
        let tasks = vector["tasks"].as_array().cloned().unwrap_or_else(|| vec![vector.clone()]);
        for task in tasks {
            if let Some(encoded) = encode(&vector, &task) {
                assert_eq!(encoded, words(&task), "{}", vector["name"]);
                matched += 1;
            }
        }
    }
    assert_eq!(matched, 155 + 2 + 11);
}

#[test]
#[ignore = "needs ORK_VECTORS, the folder of golden vectors"]
fn programs_that_go_wrong_on_boards_are_refused_for_the_right_reason() {
    let bad = vectors("must-reject");
    assert_eq!(bad.len(), 18);
    for vector in bad {
        assert_eq!(check(&words(&vector)).unwrap_err().rule, vector["rule"], "{}", vector["name"]);
    }
}
