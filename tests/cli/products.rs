use ork_files::{Array, Values};
use ork_tensor::{Precision, WeightSpec, WeightType, hadamard, reference, synthetic};

use crate::writer::Gguf;
use crate::{Shell, assert_has, find};

pub const MATMUL: &str = "matmul --input x.npy --output y.npy --weights";

/// Saves a random weight as the only tensor of w.gguf.
pub fn save_weight(shell: &Shell, spec: WeightSpec) -> Vec<u8> {
    let bytes = synthetic::weight(spec, 1);
    shell.write("w.gguf", Gguf::new().weight("w", spec, &bytes).bytes());
    bytes
}

pub fn save_input(shell: &Shell, shape: &[usize]) -> Vec<f32> {
    let x = synthetic::floats(shape.iter().product(), 2);
    shell.save("x.npy", shape, Values::F32(x.clone()));
    x
}

#[track_caller]
pub fn assert_result(shell: &Shell, shape: &[usize], expected: &[f64], precision: Precision) {
    let y = shell.load("y.npy");
    assert_eq!(y.shape, shape);
    let error = reference::relative_error(&y.values.into_f32(), expected);
    assert!(error < precision.tolerance(), "error {error}");
}

#[test]
fn every_type_multiplies_and_decodes() {
    let shell = Shell::with_daemon();
    let x = save_input(&shell, &[2, 3, 256]);
    shell.save("ids.npy", &[1, 2], Values::I32(vec![16, 0]));
    for &ty in WeightType::ALL {
        let spec = WeightSpec::new(ty, 17, 256).unwrap();
        let bytes = save_weight(&shell, spec);
        shell.text(&format!("{MATMUL} w.gguf:w --precision high"));
        assert_result(&shell, &[2, 3, 17], &reference::matmul(&x, spec, &bytes), Precision::High);

        shell.text("rows --weights w.gguf --ids ids.npy --output y.npy");
        let table = ty.decode_to_vec(&bytes);
        let values = Values::F32([&table[16 * 256..], &table[..256]].concat());
        assert_eq!(shell.load("y.npy"), Array { shape: vec![1, 2, 256], values }, "{ty}");
    }
}

#[test]
fn integers_are_exact_and_the_route_is_reported() {
    let shell = Shell::new();
    shell.save("w.npy", &[2, 2], Values::I8(vec![-128, 127, 1, 0]));
    shell.save("x.npy", &[2], Values::I32(vec![-128, 3]));
    let report = shell.json(&format!("--standalone {MATMUL} w.npy --backend cpu"));
    assert_eq!(
        shell.load("y.npy"),
        Array { shape: vec![2], values: Values::I32(vec![16765, -128]) }
    );
    assert!(report["backend"] == "cpu" && report["tactic"].is_string());
    assert!(report["declined"].is_array());
}

#[test]
fn experts_take_a_row_for_each_token_or_for_each_id() {
    let (shell, spec) =
        (Shell::with_daemon(), WeightSpec::stacked(WeightType::Q4_0, 4, 9, 64).unwrap());
    let (bytes, ids) = (save_weight(&shell, spec), [3, 0, 1, -1, 1, 1]);
    shell.save("ids.npy", &[3, 2], Values::I32(ids.into()));
    for shape in [&[3, 64][..], &[3, 1, 64], &[3, 2, 64]] {
        let x = save_input(&shell, shape);
        shell.text(&format!("{MATMUL} w.gguf --ids ids.npy"));
        let expected = reference::matmul_id(&x, &ids, 2, spec, &bytes);
        assert_result(&shell, &[3, 2, 9], &expected, Precision::Auto);
    }
    shell.fails(&format!("{MATMUL} w.gguf"), 1, "--ids");
    save_input(&shell, &[6, 64]);
    shell.fails(&format!("{MATMUL} w.gguf --ids ids.npy"), 1, "need [3, 64] or [3, 2, 64]");
}

#[test]
fn a_rotated_file_gives_the_results_of_the_plain_model() {
    let (shell, spec) = (Shell::with_daemon(), WeightSpec::new(WeightType::F32, 5, 64).unwrap());
    let plain = synthetic::floats(5 * 64, 3);
    let signs: Vec<i32> = (0..64).map(|at| if at % 3 == 0 { -1 } else { 1 }).collect();
    let mut stored: Vec<f32> =
        plain.iter().zip(signs.iter().cycle()).map(|(w, &sign)| w * sign as f32).collect();
    hadamard::transform(&mut stored, 16);
    let file = Gguf::new().weight("w", spec, bytemuck::cast_slice(&stored));
    shell.write("w.gguf", file.rotated(&["w"], 16, &signs).bytes());

    let x = save_input(&shell, &[3, 64]);
    shell.text(&format!("{MATMUL} w.gguf"));
    let expected = reference::matmul(&x, spec, bytemuck::cast_slice(&plain));
    assert_result(&shell, &[3, 5], &expected, Precision::High);

    shell.save("ids.npy", &[], Values::I32(vec![4]));
    shell.text("rows --weights w.gguf --ids ids.npy --output y.npy");
    let expected: Vec<f64> = plain[4 * 64..].iter().map(|&value| value.into()).collect();
    assert_result(&shell, &[64], &expected, Precision::High);
}

#[test]
fn files_and_tensors_may_have_colons_in_their_names() {
    let shell = Shell::with_daemon();
    let one = |file: Gguf, name, value: f32| file.tensor(name, &[1, 1], 0, &value.to_le_bytes());
    shell.write("a:b.gguf", one(one(Gguf::new(), "dense", 2.0), "dense:0", 3.0).bytes());
    shell.save("x.npy", &[1], Values::F32(vec![1.0]));
    shell.text(&format!("{MATMUL} a:b.gguf:dense:0"));
    assert_eq!(shell.load("y.npy").values, Values::F32(vec![3.0]));
    shell.fails(&format!("{MATMUL} a:b.gguf"), 1, "choose one as FILE:TENSOR");
    shell.fails(&format!("{MATMUL} a:b.gguf:other"), 1, "no tensor named \"other\"");
    shell.fails(&format!("{MATMUL} absent.gguf:dense"), 1, "cannot read absent.gguf: ");
}

#[test]
fn bad_operands_name_the_cause_and_lose_nothing() {
    let shell = Shell::with_daemon();
    save_weight(&shell, WeightSpec::new(WeightType::I8, 3, 8).unwrap());
    shell.write("y.npy", "earlier");
    let matmul = format!("{MATMUL} w.gguf");
    save_input(&shell, &[2, 7]);
    shell.fails(&matmul, 1, "must be K, which is 8");
    save_input(&shell, &[2, 3]);
    shell.fails(&matmul, 1, "transpose it");
    shell.fails("rows --weights w.gguf --ids x.npy --output y.npy", 1, "ids are integers");
    shell.save("x.npy", &[8], Values::I32(vec![777; 8]));
    shell.fails(&matmul, 1, "from -128 to 127");
    shell.fails("rows --weights w.gguf --ids x.npy --output y.npy", 1, "777");
    save_input(&shell, &[8]);
    shell.fails("matmul --weights w.gguf --input x.npy --output ./w.gguf", 1, "also an input");
    shell.fails("matmul --weights w.gguf --input x.npy --output no/y.npy", 1, "cannot write");
    assert_eq!(std::fs::read(shell.path("y.npy")).unwrap(), b"earlier");

    save_input(&shell, &[0, 8]);
    shell.text(&matmul);
    assert_eq!(shell.load("y.npy").shape, [0, 3]);
}

#[test]
fn explain_shows_each_plan_and_each_decline() {
    let shell = Shell::with_daemon();
    let report = shell.json("explain --shape 1x256x8 --type q4_k");
    assert!(find(&report["candidates"], "backend", "cpu")["seconds"].as_f64().unwrap() > 0.0);
    let text = shell.text("explain --shape 1x256x8 --type q4_k");
    assert_has(&text, "(chosen)");
    for decline in report["declined"].as_array().unwrap() {
        assert_has(&text, decline["clause"].as_str().unwrap());
    }
}
