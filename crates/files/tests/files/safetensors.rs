use std::fs;

use ork_files::{Format, Model};
use ork_tensor::{WeightSpec, WeightType};

use crate::{assert_fails, open};

fn file() -> Vec<u8> {
    let header = r#"{"mask":{"dtype":"BOOL","shape":[2,2],"data_offsets":[12,16]},
        "__metadata__":{"format":"pt"},"w":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]}}"#;
    assemble(header, &Vec::from_iter(0..16))
}

fn assemble(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

#[test]
fn float64_is_read_as_float32_if_it_fits() {
    let header = r#"{"w":{"dtype":"F64","shape":[1,1],"data_offsets":[0,8]}}"#;
    let model = |value: f64| open(&assemble(header, &value.to_le_bytes())).unwrap();
    assert_eq!(model(0.1).tensors()[0].weight().unwrap().bytes, 0.1f32.to_le_bytes());
    assert_fails(model(1e300).tensors()[0].weight(), "does not fit in float32");
}

#[test]
fn tensors_come_in_file_order_and_a_foreign_type_fails_alone() {
    let model = open(&file()).unwrap();
    assert_eq!(model.format(), Format::Safetensors);
    let [w, mask] = model.tensors() else { panic!("not two tensors") };
    assert_eq!(w.weight().unwrap().spec, WeightSpec::new(WeightType::BF16, 2, 3).unwrap());
    assert!(w.weight().unwrap().bytes.iter().copied().eq(0..12));
    assert_fails(mask.weight(), "no kernels for bool");
}

#[test]
fn a_file_that_is_cut_short_says_so() {
    let file = file();
    assert_fails(open(&file[..file.len() - 1]), "download it again");
    assert_fails(open(&file[..20]), "download it again");
}

#[test]
fn an_index_is_read_as_the_sharded_model() {
    let folder = tempfile::tempdir().unwrap();
    // A header of 123 bytes makes the file's first byte a brace.
    let header = format!("{:123}", r#"{"v":{"dtype":"I8","shape":[1,2],"data_offsets":[0,2]}}"#);
    fs::write(folder.path().join("1.safetensors"), file()).unwrap();
    fs::write(folder.path().join("2.safetensors"), assemble(&header, &[7, 8])).unwrap();
    assert_eq!(Model::open(&folder.path().join("2.safetensors")).unwrap().tensors().len(), 1);
    let open_index = |text: &str| {
        let path = folder.path().join("model.safetensors.index.json");
        fs::write(&path, text).unwrap();
        Model::open(&path)
    };
    let index = r#"{
        "metadata": {"total_size": 18},
        "weight_map": {"v": "2.safetensors", "w": "1.safetensors", "mask": "1.safetensors"}}"#;
    for text in [index.into(), format!("\u{feff}\r\n{}", index.replace('\n', "\r\n"))] {
        let model = open_index(&text).unwrap();
        assert_eq!(model.format(), Format::Safetensors);
        assert!(model.tensors().iter().map(|tensor| &tensor.name).eq(["w", "mask", "v"]));
        assert_eq!(model.tensor("v").unwrap().weight().unwrap().bytes, [7, 8]);
    }
    for (from, to, cause) in [
        ("2.safe", "3.safe", "3.safetensors: No such file"),
        ("2.safe", "../2.safe", "not a file in the index's folder"),
        ("\"v\"", "\"u\"", "it has 0 of the 1 tensors"),
        ("weight_map", "architectures", "no index of safetensors shards"),
    ] {
        assert_fails(open_index(&index.replace(from, to)), cause);
    }
}
