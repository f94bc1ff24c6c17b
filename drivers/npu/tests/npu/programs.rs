//! The encoder against programs from generators that ran on boards.

use std::path::Path;

use ork_npu::program::{Addresses, Dialect, Format, Iova, Matmul, Program, check};
use serde_json::Value;

const PLAIN: Dialect = Dialect::RowMajor { scheduled: false };
const SCHEDULED: Dialect = Dialect::RowMajor { scheduled: true };

/// The CRC-32s are of ork-driver's and rocket-userspace's programs, with all addresses zero.
#[test]
fn programs_keep_their_checksums() {
    use Dialect::CubeRdma;
    use Format::{Fp16, Int8};
    let fixtures = [
        (Int8, SCHEDULED, [1, 512, 64], 0xfd31_6a8e),
        (Int8, SCHEDULED, [640, 512, 64], 0x7b02_440e),
        (Int8, SCHEDULED, [256, 1024, 256], 0xa92f_7589),
        (Int8, SCHEDULED, [2, 2048, 128], 0xf030_9c3d),
        (Int8, SCHEDULED, [128, 2048, 2048], 0x80ab_f018),
        (Int8, SCHEDULED, [17, 3584, 256], 0x641e_9d56),
        (Int8, PLAIN, [1, 32, 32], 0x1d89_f15c),
        (Int8, PLAIN, [3, 96, 32], 0xaf19_c0b3),
        (Int8, PLAIN, [42, 768, 64], 0xb437_5248),
        (Int8, PLAIN, [8, 4096, 64], 0xeed3_dff3),
        (Int8, PLAIN, [1, 32, 8192], 0x3f7b_7741),
        (Fp16, SCHEDULED, [1, 256, 16], 0x3854_546f),
        (Fp16, SCHEDULED, [640, 256, 64], 0x0d78_79f4),
        (Fp16, SCHEDULED, [4, 1024, 1024], 0xef3b_30f2),
        (Fp16, PLAIN, [1, 32, 16], 0xfe78_497b),
        (Fp16, PLAIN, [4, 96, 16], 0xaae8_e2a5),
        (Fp16, PLAIN, [1, 768, 768], 0x70a1_f823),
        (Fp16, PLAIN, [4, 4096, 512], 0x5920_ceb9),
        (Int8, CubeRdma, [4, 32, 32], 0x96d7_3644),
        (Int8, CubeRdma, [144, 672, 64], 0xffdc_12e4),
        (Fp16, CubeRdma, [4, 32, 16], 0x8895_6f08),
        (Fp16, CubeRdma, [256, 384, 256], 0x058a_fe07),
    ];
    for (format, dialect, [m, k, n], crc) in fixtures {
        let matmul = Matmul { format, dialect, m, k, n };
        let at = Addresses { a: Iova(0), b: Iova(0), c: Iova(0), next: None };
        let words = Program::new(&matmul).unwrap().words(at);
        assert_eq!(crc32fast::hash(bytemuck::cast_slice(&words)), crc, "{matmul:?}");
    }
}

#[test]
fn tasks_that_would_go_wrong_are_never_encoded() {
    use Format::{Fp16, Int8};
    let cases = [
        (Int8, SCHEDULED, [8, 6144, 256], "bank-sum"),
        (Int8, SCHEDULED, [129, 2048, 64], "bank-sum"),
        (Int8, SCHEDULED, [128, 2560, 64], "weight-banks"),
        (Int8, PLAIN, [224, 256, 32], "data-banks"),
        (Int8, PLAIN, [1, 11008, 64], "weight-margin"),
        (Fp16, SCHEDULED, [8, 512, 8208], "field-range"),
        (Int8, PLAIN, [4, 32, 16], "field-range"),
        (Int8, PLAIN, [0, 32, 32], "field-range"),
        (Fp16, Dialect::CubeRdma, [176, 1024, 16], "weight-margin"),
        (Fp16, Dialect::CubeRdma, [17, 256, 64], "field-range"),
    ];
    for (format, dialect, [m, k, n], rule) in cases {
        let matmul = Matmul { format, dialect, m, k, n };
        assert_eq!(Program::new(&matmul).unwrap_err().rule, rule, "{matmul:?}");
    }
}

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
