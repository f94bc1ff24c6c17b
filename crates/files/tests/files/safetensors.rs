use ork_files::Format;
use ork_tensor::{WeightSpec, WeightType};

use crate::{assert_fails, open};

fn file() -> Vec<u8> {
    let header = r#"{"mask":{"dtype":"BOOL","shape":[2,2],"data_offsets":[12,16]},
        "__metadata__":{"format":"pt"},"w":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]}}"#;
    let data: Vec<u8> = (0..16).collect();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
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
