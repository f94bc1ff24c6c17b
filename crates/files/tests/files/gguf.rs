use std::fs;

use fastrand::Rng;
use ork_files::{Model, gguf};
use ork_tensor::{WeightSpec, WeightType, synthetic};

use crate::writer::{Entry, Gguf, Value};
use crate::{assert_fails, open};

fn small() -> Gguf {
    Gguf::new().tensor("w", &[32, 2], WeightType::Q8_0.gguf_id(), &[1; 68])
}

fn random_file(rng: &mut Rng) -> (Gguf, Vec<(WeightSpec, Vec<u8>)>) {
    let alignment = 1u32 << rng.u32(0..7);
    let mut file = Gguf { alignment: alignment as usize, ..Gguf::new() }
        .key("general.alignment", Value::U32(alignment))
        .key("tokenizer.ggml.tokens", Value::Texts(&["a", "", "\u{1b}"]));
    let mut weights = vec![];
    for index in 0..rng.usize(1..5) {
        let ty = *rng.choice(WeightType::ALL).unwrap();
        let spec = WeightSpec::stacked(ty, rng.usize(1..3), rng.usize(16..20), 256).unwrap();
        let bytes = synthetic::weight(spec, rng.u64(..));
        file = file.weight(&format!("blk.{index}"), spec, &bytes);
        weights.push((spec, bytes));
    }
    if rng.bool() {
        file = file.rotated(&["blk.0"], 64, &[-1; 256]);
    }
    (file, weights)
}

#[test]
fn random_files_read_back_as_written() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..200 {
        let (file, weights) = random_file(&mut rng);
        let tensors = gguf::parse(file.bytes()).unwrap();
        let read = tensors.iter().map(|tensor| tensor.weight().unwrap());
        assert!(read.map(|weight| (weight.spec, weight.bytes.to_vec())).eq(weights));
    }
}

#[test]
fn damaged_headers_give_an_error_or_weights_of_the_right_length() {
    let mut rng = Rng::with_seed(2);
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..50 {
        let (file, _) = random_file(&mut rng);
        let good = file.bytes();
        for _ in 0..100 {
            let (mut bytes, at) = (good.clone(), rng.usize(..good.len() - file.data.len()));
            match rng.u8(..4) {
                0 => bytes.truncate(at),
                1 => bytes[at..at + 8].fill(*rng.choice(&[0, 0x7f, 0xff]).unwrap()),
                _ => bytes[at] ^= 1 << rng.u8(..8),
            }
            match gguf::parse(bytes) {
                Ok(tensors) => {
                    accepted += 1;
                    let mut weights = tensors.iter().filter_map(|tensor| tensor.usable().ok());
                    assert!(weights.all(|weight| weight.bytes.len() == weight.spec.bytes()));
                }
                Err(error) => {
                    refused += 1;
                    assert!(!error.to_string().contains(char::is_control), "{error:?}");
                }
            }
        }
    }
    assert!(accepted > 100 && refused > 100, "{accepted} accepted, {refused} refused");
}

#[test]
fn an_unknown_type_fails_only_its_tensor() {
    let file = small().tensor("old", &[256, 1], 15, &[0; 292]).tensor("new", &[8, 1], 145, &[0; 8]);
    let model = open(&file.tensor("norm", &[2], 0, &[0; 8]).bytes()).unwrap();
    let weight = |name| model.tensor(name).and_then(|tensor| tensor.weight());
    assert_eq!(weight("w").unwrap().bytes, [1; 68]);
    assert_fails(weight("old"), "no kernels for q8_k");
    assert_fails(weight("new"), "no kernels for type 145");
    assert_fails(weight("norm"), "not a matrix");
    assert_fails(weight("other"), "no tensor named \"other\"");
}

#[test]
fn type_42_is_told_apart_by_its_size() {
    for ty in [WeightType::Q2_0, WeightType::PQ2_0] {
        let add = |file: Gguf, name, n: usize| {
            file.tensor(name, &[128, n as u64], 42, &vec![7; n * ty.row_bytes(128)])
        };
        // One row takes 64 bytes with its padding in both layouts, so the other tensor decides.
        let tiny = add(Gguf::new(), "tiny", 1);
        let mut unpadded = add(tiny.clone(), "large", 33);
        unpadded.data.truncate(64 + 33 * ty.row_bytes(128));
        for file in [unpadded, add(add(Gguf::new(), "large", 33), "tiny", 1)] {
            let model = open(&file.bytes()).unwrap();
            assert!(model.tensors().iter().all(|tensor| tensor.weight().unwrap().spec.ty == ty));
        }
        assert_fails(open(&tiny.bytes()).unwrap().tensors()[0].weight(), "two layouts");
    }
    let mixed = Gguf::new().tensor("a", &[128, 32], 42, &[0; 32 * 34]);
    assert_fails(open(&mixed.tensor("b", &[128, 32], 42, &[0; 32 * 36]).bytes()), "neither");
}

#[test]
fn an_empty_or_five_dimensional_tensor_fails_alone() {
    let ones = 1f32.to_le_bytes().repeat(8);
    let file = Gguf::new()
        .tensor("first", &[0, 4], 0, &[])
        .tensor("before", &[4, 2], 0, &ones)
        .tensor("empty", &[32, 0], 42, &[])
        .tensor("video", &[1, 2, 1, 2, 2], 0, &ones)
        .tensor("after", &[4, 2], 0, &ones)
        .tensor("last", &[0], 0, &[]);
    let model = open(&file.bytes()).unwrap();
    let weight = |name| model.tensor(name).unwrap().weight();
    assert_eq!([weight("before").unwrap().bytes, weight("after").unwrap().bytes], [&ones; 2]);
    assert_fails(weight("video"), "5 dimensions");
    for name in ["first", "empty", "last"] {
        assert_fails(weight(name), "it is empty");
    }
}

#[test]
fn malformed_entries_are_named() {
    let fails = |damage: fn(&mut Entry), cause| {
        let mut file = small();
        damage(&mut file.entries[0]);
        assert_fails(open(&file.bytes()), cause);
    };
    fails(|entry| entry.sizes = vec![1 << 32, 1 << 32], "overflows");
    fails(|entry| entry.sizes = vec![u64::MAX - 31], "the file leaves it 96");
    fails(|entry| entry.sizes[0] = 33, "a multiple of 32");
    fails(|entry| entry.sizes = vec![1; 65], "65 dimensions");
    fails(|entry| entry.offset = u64::MAX - 31, "past the end");
    fails(|entry| entry.offset = 8, "not a multiple of 32");
    fails(|entry| entry.name = "n".repeat(513), "limit of 512 bytes");

    let mut overlapping = small().tensor("v", &[1, 1], 0, &[0; 4]);
    overlapping.entries[1].offset = 32;
    assert_fails(open(&overlapping.bytes()), "\"w\" needs 68 bytes");
    assert_fails(open(&small().tensor("w", &[1], 0, &[0; 4]).bytes()), "two tensors are named");
}

#[test]
fn malformed_keys_are_named() {
    let fails = |key, value, cause| assert_fails(open(&small().key(key, value).bytes()), cause);
    fails("general.alignment", Value::U32(0), "alignment is 0");
    fails("general.alignment", Value::U32(3), "alignment is 3");
    fails("general.alignment", Value::Text("32"), "its type is string");
    let huge = (1u64 << 40).to_le_bytes();
    fails("name", Value::Raw(8, &huge), "a string of 1099511627776 bytes");
    let doubles = [&12u32.to_le_bytes()[..], &u64::MAX.to_le_bytes()].concat();
    fails("list", Value::Raw(9, &doubles), "ends inside its header");
    let nested = [9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(100_000);
    fails("nest", Value::Raw(9, &nested), "nested");
    fails("odd", Value::Raw(13, &[]), "unknown value type 13");
}

#[test]
fn malformed_preambles_are_named() {
    let patched = |at: usize, patch: &[u8]| {
        let mut bytes = small().bytes();
        bytes[at..at + patch.len()].copy_from_slice(patch);
        open(&bytes)
    };
    assert!(patched(4, &[2]).is_ok());
    assert_fails(patched(4, &[1]), "version 1");
    assert_fails(patched(4, &[0, 0, 0, 3]), "big-endian");
    assert_fails(patched(8, &[255; 8]), "over the limit");
    assert_fails(patched(16, &[255; 8]), "over the limit");
}

#[test]
fn any_part_of_a_split_model_opens_all_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = |index: u16| folder.path().join(format!("m-0000{}-of-00003.gguf", index + 1));
    let part = |index, file: Gguf| {
        let file = file.key("split.no", Value::U16(index)).key("split.count", Value::U16(3));
        file.key("split.tensors.count", Value::U32(2)).bytes()
    };
    // The first part has only keys, and they rotate a tensor of the last.
    fs::write(path(0), part(0, Gguf::new().rotated(&["v"], 2, &[1, -1]))).unwrap();
    fs::write(path(1), part(1, small())).unwrap();
    assert_fails(Model::open(&path(0)), "m-00003-of-00003.gguf: No such file");
    fs::write(path(2), part(2, Gguf::new())).unwrap();
    assert_fails(Model::open(&path(0)), "should hold 2");
    fs::write(path(2), part(1, small())).unwrap();
    assert_fails(Model::open(&path(0)), "do not match the file's name");
    fs::write(path(2), part(2, Gguf::new().tensor("v", &[2, 1], 0, &[2; 8]))).unwrap();
    for index in 0..3 {
        let model = Model::open(&path(index)).unwrap();
        let weight = |name| model.tensor(name).unwrap().weight().unwrap();
        assert_eq!((weight("w").bytes, weight("v").bytes), (&[1; 68][..], &[2; 8][..]));
        assert!(weight("w").rotation.is_none() && weight("v").rotation.is_some());
    }
    assert_fails(open(&part(1, small())), "must end in -00002-of-00003.gguf");
}
