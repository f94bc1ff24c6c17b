//! Values far outside the range of f16, which the matrix units compute in.

use half::{bf16, f16};
use ork_conformance::{Activations, Case, Harness};
use ork_driver_api::{Driver, Host, Inline, Input, Op, Output, PlainWeight, Residency, Task};
use ork_tensor::WeightType::{BF16, F16, F32, IQ3_XXS, MXFP4, NVFP4, PTQ1_0, Q4_K, Q8_0};
use ork_tensor::{Precision, WeightType, reference, synthetic};
use ork_vulkan::VulkanConfig;

const K: usize = 256;
const N: usize = 8;

#[test]
fn a_channel_of_1e5_keeps_high_precision() {
    let Some(vulkan) = crate::open(VulkanConfig::default()) else { return };
    for (ty, m) in [F16, Q4_K, PTQ1_0].into_iter().flat_map(|ty| [(ty, 1), (ty, 40)]) {
        let case =
            Case::matmul(ty, [m, 512, 100]).at(Precision::High).on(Activations::Outlier(1e5));
        Harness::new(&vulkan, &Inline).run(case).unwrap();
    }
}

/// Row `row` of a weight whose rows run from the smallest scale of the type to a very large one.
fn uneven_row(ty: WeightType, row: usize) -> Vec<u8> {
    let scale = [1e-30, 1e-20, 1e-9, 1e-5, 1.0, 1e5, 1e20, 1e30][row];
    let values = synthetic::floats(K, row as u64).into_iter().map(|value| value * scale);
    let mut blocks = bytemuck::cast_vec(synthetic::integers(ty.row_bytes(K), row as u64));
    let each_block = blocks.chunks_mut(ty.block_bytes());
    match ty {
        F32 => return values.flat_map(f32::to_le_bytes).collect(),
        BF16 => return values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        MXFP4 => each_block.for_each(|block| block[0] = [20, 60, 90, 110, 128, 145, 190, 225][row]),
        NVFP4 => each_block.for_each(|block| block[..4].fill([1, 7, 8, 30, 56, 90, 126, 255][row])),
        _ => each_block.for_each(|block| {
            block[..2].copy_from_slice(&f16::from_f32(scale.clamp(6e-8, 65504.0)).to_le_bytes());
        }),
    }
    blocks
}

#[test]
fn each_row_of_a_weight_keeps_high_precision_whatever_its_scale() {
    let Some(vulkan) = crate::open(VulkanConfig::default()) else { return };
    let host = Host::uninterrupted(&Inline);
    for (ty, m) in
        [F32, BF16, MXFP4, NVFP4, Q8_0, IQ3_XXS].into_iter().flat_map(|ty| [(ty, 7), (ty, 40)])
    {
        let shape = Case::matmul(ty, [m, K, N]).at(Precision::High).shape;
        let weight = PlainWeight {
            spec: shape.weight,
            bytes: (0..N).flat_map(|row| uneven_row(ty, row)).collect(),
        };
        let (x, mut y) = (synthetic::floats(m * K, 99), vec![f32::NAN; m * N]);
        let copy = vulkan.prepare(&weight, 0, &host).unwrap();
        let mut task = [Task::new(
            (shape, vulkan.plan(&shape, Residency::Resident).unwrap()),
            Op::Matmul { x: Input::dense(&x, K) },
            &weight,
            Some(&copy),
            Output::dense(&mut y, N),
        )];
        vulkan.run(&mut task, &host).unwrap();
        let expected = reference::matmul(&x, weight.spec, &weight.bytes);
        for column in 0..N {
            let (y, expected): (Vec<f32>, Vec<f64>) =
                y.iter().zip(&expected).skip(column).step_by(N).unzip();
            let error = reference::relative_error(&y, &expected);
            assert!(error < Precision::High.tolerance(), "{ty}, M = {m}, column {column}: {error}");
        }
    }
}
