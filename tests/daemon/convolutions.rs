//! A convolution is windows and a product, and its windows are never stored.

use std::collections::HashMap;

use ork_client::Backend::{Cpu, Npu};
use ork_client::graph::DataType::F32;
use ork_client::graph::{Graph, Operator, Windows};
use ork_client::{Backend, Client, GraphReport, Precision, WeightSpec, WeightType, f16};
use ork_tensor::{reference, synthetic};

use crate::npu::{Rig, on_both_kernels};
use crate::support::{connect, cpu_daemon, on};

const CHANNELS: usize = 8;
const OUTPUTS: usize = 16;

/// Convolves a square image, whose last line has an offset, with 3 by 3 kernels that each sum to 0.
fn convolve(client: &Client, side: usize, backend: Backend) -> GraphReport {
    let (len, pixels) = (9 * CHANNELS, side * side);
    let spec = WeightSpec::new(WeightType::F16, OUTPUTS, len).unwrap();
    let taps = synthetic::floats(OUTPUTS * len / 2, 1).into_iter().flat_map(|tap| [tap, -tap]);
    let kernels: Vec<u8> = bytemuck::pod_collect_to_vec(&Vec::from_iter(taps.map(f16::from_f32)));
    let weight = client.load(spec, &kernels).unwrap();
    let mut image = synthetic::floats(CHANNELS * pixels, 2);
    image[CHANNELS * (pixels - side)..].iter_mut().for_each(|value| *value += 100.0);
    let (mut x, mut y) =
        (client.region(4 * image.len()).unwrap(), client.region(4 * OUTPUTS * pixels).unwrap());
    x.as_mut_slice().copy_from_slice(&image);

    let windows = Windows {
        sizes: [CHANNELS, 3, 3],
        strides: [1; 3],
        dilations: [1; 3],
        before: [0, 1, 1],
        counts: [1, side, side],
    };
    let mut graph = Graph::default();
    let input = x.view(F32, 0, &[CHANNELS, side, side]);
    let rows = graph.compute(Operator::Windows(windows), &[input], &[len, pixels]);
    let product = Operator::Matmul(weight.product(on(backend)));
    graph.add(product, &[rows], y.view(F32, 0, &[OUTPUTS, pixels]));

    let mut regions =
        HashMap::from([&mut x, &mut y].map(|it| (it.id(), it.as_mut_slice().to_vec())));
    ork_reference::run(&graph, &mut regions, &HashMap::from([(weight.id(), (spec, kernels))]))
        .unwrap();
    let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&regions[&y.id()]);
    let expected = Vec::from_iter(expected.into_iter().map(f64::from));
    let report = client.prepare(&graph).unwrap().run(&[&x, &y]).unwrap();
    let error = reference::relative_error(y.as_mut_slice::<f32>(), &expected);
    assert!(error < Precision::Auto.tolerance(), "{error}");
    report
}

#[test]
fn on_the_cpu_even_with_more_rows_than_one_call_takes() {
    let daemon = cpu_daemon("");
    for side in [5, 130] {
        let report = convolve(&connect(&daemon), side, Cpu);
        assert_eq!((report.steps, report.fused), (1, 1));
        assert!(side < 130 || report.backends[0].redone_rows > 0, "{report:?}");
    }
}

#[test]
fn on_the_npu_in_bands() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let report = convolve(&rig.client, 40, Npu);
        assert_eq!((report.banded_steps, report.fused), (1, 1));
        rig.finish();
    });
}
