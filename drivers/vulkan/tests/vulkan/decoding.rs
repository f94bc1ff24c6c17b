//! Rows come back bit for bit as the reference decodes them.

use ork_driver_api::{Driver, Host, Inline, Op, Output, PlainWeight, Residency, Shape, Task};
use ork_tensor::WeightType::{IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS, NVFP4};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, synthetic};
use ork_vulkan::VulkanConfig;

/// With these, each entry of the largest code book turns up about 20 times.
const N: usize = 250;
const K: usize = 1280;

/// The conformance suite allows for rounding, and its weights have only ordinary scales.
#[test]
fn random_bytes_of_the_code_book_types_and_nvfp4_decode_exactly() {
    let Some(vulkan) = crate::open(VulkanConfig::default()) else { return };
    let host = Host::uninterrupted(&Inline);
    let rows = Vec::from_iter((0..).take(N));
    for ty in [IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, NVFP4] {
        let spec = WeightSpec::new(ty, N, K).unwrap();
        let bytes = bytemuck::cast_vec(synthetic::integers(spec.bytes(), 1));
        let weight = PlainWeight { spec, bytes };
        let copy = vulkan.prepare(&weight, 0, &host).unwrap();
        let shape = Shape::new(OpKind::GetRows, spec, N, ElementType::F32, Precision::High);
        let plan = vulkan.plan(&shape, Residency::Resident).unwrap();
        let mut found = vec![f32::NAN; N * K];
        let (op, y) = (Op::GetRows { rows: &rows }, Output::dense(&mut found, K));
        vulkan.run(&mut [Task::new((shape, plan), op, &weight, Some(&copy), y)], &host).unwrap();

        // A few of the random scales are infinite or NaN, which Vulkan need not preserve.
        let expected = ty.decode_to_vec(&weight.bytes);
        for at in (0..N * K).filter(|&at| expected[at].is_finite()) {
            assert_eq!(found[at].to_bits(), expected[at].to_bits(), "{ty}, weight {at}");
        }
    }
}
