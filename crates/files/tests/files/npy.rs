use half::f16;
use ork_files::{Array, Error, Values};
use ork_tensor::{WeightSpec, WeightType};

use crate::{assert_fails, open};

fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    let length = u16::try_from(header.len()).unwrap().to_le_bytes();
    [b"\x93NUMPY\x01\0", &length[..], header.as_bytes(), data].concat()
}

fn read(bytes: &[u8]) -> Result<Array, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Array::read(file.path())
}

#[test]
fn every_way_of_saving_an_array_reads_the_same() {
    type Encode = fn(u8) -> Vec<u8>;
    let encodings: [(&str, Encode); 10] = [
        ("<f2", |value| f16::from(value).to_le_bytes().into()),
        ("<f4", |value| f32::from(value).to_le_bytes().into()),
        (">f4", |value| f32::from(value).to_be_bytes().into()),
        ("<f8", |value| f64::from(value).to_le_bytes().into()),
        (">f8", |value| f64::from(value).to_be_bytes().into()),
        ("|i1", |value| vec![value]),
        ("|u1", |value| vec![value]),
        (">i2", |value| i16::from(value).to_be_bytes().into()),
        ("<u4", |value| u32::from(value).to_le_bytes().into()),
        ("<i8", |value| i64::from(value).to_le_bytes().into()),
    ];
    let c_order = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11];
    let fortran_order = [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11];
    for (descr, encode) in encodings {
        for (fortran, order) in [("False", c_order), ("True", fortran_order)] {
            let array = read(&npy(descr, fortran, "(2, 3, 2)", &order.map(encode).concat()));
            let Array { shape, values } = array.unwrap();
            assert_eq!(shape, [2, 3, 2]);
            assert_eq!(values.to_i32().is_none(), descr.contains('f'));
            assert_eq!(values.into_f32(), c_order.map(f32::from), "{descr} {fortran}");
        }
    }
}

#[test]
fn what_is_written_reads_back() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (shape, values) in [
        (vec![2, 1], Values::I32(vec![i32::MIN, 7])),
        (vec![2], Values::F32(vec![0.5, f32::INFINITY])),
        (vec![0, 3], Values::F32(vec![])),
    ] {
        let array = Array { shape, values };
        array.write(file.path()).unwrap();
        assert_eq!(Array::read(file.path()).unwrap(), array);
    }
}

#[test]
fn a_full_disk_is_an_error() {
    let array = Array { shape: vec![1], values: Values::F32(vec![1.0]) };
    assert_fails(array.write("/dev/full".as_ref()), "No space left");
}

#[test]
fn default_integers_that_fit_are_i8_weights() {
    let file =
        |values: [i64; 2]| npy("<i8", "False", "(1, 2)", &values.map(i64::to_le_bytes).concat());
    let model = open(&file([-128, 127])).unwrap();
    let weight = model.tensors()[0].weight().unwrap();
    assert_eq!(weight.spec, WeightSpec::new(WeightType::I8, 1, 2).unwrap());
    assert_eq!(weight.bytes, [128, 127]);
    assert_fails(open(&file([0, 128])).unwrap().tensors()[0].weight(), "from -128 to 127");
}

#[test]
fn arrays_that_cannot_be_read_say_why() {
    let fails = |descr, shape, data: &[u8], cause| {
        assert_fails(read(&npy(descr, "False", shape, data)), cause);
    };
    fails("<f4", "(2, 2)", &[0; 15], "cut short");
    fails("<f4", "(4294967296, 4294967296)", &[], "cut short");
    fails("<c8", "(1,)", &[0; 8], "'<c8' are not supported");
    fails("|O", "(1,)", &[0; 8], "not supported");
    fails("<i8", "(1,)", &(1i64 << 32).to_le_bytes(), "4294967296 does not fit");
    fails("<f8", "(1,)", &1e300f64.to_le_bytes(), "1e300 does not fit");
    fails("<f4", "(1", &[], "bad npy header");
    assert_fails(read(b"GGUF"), "where an npy file is needed");
}
