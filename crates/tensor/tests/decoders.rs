//! The decoders against golden vectors, and against checksums taken from decoders that passed them.

use ork_tensor::{WeightSpec, WeightType, synthetic};
use serde_json::Value;

#[test]
#[ignore = "needs ORK_VECTORS, a folder that holds quant/TYPE.json"]
fn decoders_equal_the_golden_vectors() {
    let folder = std::env::var("ORK_VECTORS").unwrap();
    let mut cases = 0;
    // The plug-in's checks compare the later types with the `gguf` package.
    for ty in
        WeightType::ALL.iter().filter(|ty| (WeightType::F16..=WeightType::PTQ1_0).contains(ty))
    {
        let file: Value =
            serde_json::from_slice(&std::fs::read(format!("{folder}/quant/{ty}.json")).unwrap())
                .unwrap();
        assert_eq!(file["type_id"], ty.gguf_id());
        for case in file["cases"].as_array().unwrap() {
            let hex = case["hex"].as_str().unwrap();
            let bytes: Vec<u8> = (0..hex.len())
                .step_by(2)
                .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
                .collect();
            let expected: Vec<f32> = serde_json::from_value(case["values"].clone()).unwrap();
            assert_eq!(ty.decode_to_vec(&bytes), expected, "{ty} {}", case["name"]);
            cases += 1;
        }
    }
    assert_eq!(cases, 68);
}

#[test]
fn decoders_keep_their_checksums() {
    let checksum = |&ty: &WeightType| {
        let weights = ty.decode_to_vec(&synthetic::weight(WeightSpec::new(ty, 4, 512).unwrap(), 1));
        assert!(weights.iter().all(|weight| weight.abs() <= 128.0), "{ty}");
        weights
            .iter()
            .fold(0u32, |sum, weight| sum.rotate_left(5).wrapping_add((weight + 0.0).to_bits()))
    };
    let expected = [
        3290570426, 475975616, 2455320896, 2548735242, 3033436220, 260898351, 4069574554,
        1357923022, 691674170, 3673471381, 1827742145, 3325979703, 588990283, 3319579329,
        1938451433, 2053863433, 2711411143, 672792293, 3850822948, 2988977479, 1594464817,
        360563466, 1937420069, 2871148425, 2946656042, 3937909105, 1521815125, 2269721236,
        2891017809, 29288324, 936765482,
    ];
    assert_eq!(WeightType::ALL.iter().map(checksum).collect::<Vec<_>>(), expected);
}
