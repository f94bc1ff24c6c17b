//! The reference agrees with results that were worked out by hand. The kernels' conformance tests
//! cover the remaining operators, as two implementations that must agree.

use std::collections::HashMap;

use ork_graph::{
    Attention, DataType, Function, Graph, Layout, Memory, Operator, Pairing, Product, RegionId,
    Rope, Softmax, View, WeightId,
};
use ork_tensor::{Precision, WeightSpec, WeightType};

use DataType::{F16, F32, I32, Q4_0, Q8_0};

const WEIGHT: Product = Product { weight: WeightId(0), precision: Precision::Auto, backend: None };

fn view(region: usize, ty: DataType, sizes: &[usize]) -> View {
    let memory = Memory::Region(RegionId(region as u64));
    View { memory, offset: 0, layout: Layout::dense(ty, sizes) }
}

/// Runs one node. The weight's rows are `[1, 2]`, `[3, 4]`, and so on to 8.
fn run(
    operator: Operator,
    experts: usize,
    inputs: &[(DataType, &[usize], &[f64])],
    sizes: &[usize],
) -> Result<Vec<f64>, String> {
    let (mut graph, mut regions, mut views) = (Graph::default(), HashMap::new(), Vec::new());
    for (index, &(ty, sizes, values)) in inputs.iter().enumerate() {
        views.push(view(index, ty, sizes));
        let mut bytes = vec![0; views[index].layout.span()];
        ork_reference::write(&views[index], &mut bytes, values);
        regions.insert(RegionId(index as u64), bytes);
    }
    let result = graph.compute(operator, &views, sizes);
    let y = graph.add(Operator::Copy, &[result], view(9, F32, sizes));
    regions.insert(RegionId(9), vec![0; y.layout.span()]);
    let spec = WeightSpec::stacked(WeightType::I8, experts, 4 / experts, 2).unwrap();
    let weights = HashMap::from([(WEIGHT.weight, (spec, (1..=8).collect()))]);
    ork_reference::run(&graph, &mut regions, &weights)?;
    Ok(ork_reference::read(&y, &regions[&RegionId(9)]))
}

fn assert_close(found: Result<Vec<f64>, String>, expected: &[f64]) {
    let found = found.unwrap();
    assert!(ork_tensor::reference::relative_error(&found, expected) < 1e-7, "{found:?}");
}

#[test]
fn products_choose_their_matrices() {
    let x = (F32, &[2, 1, 2][..], &[1.0, 1.0, 1.0, -1.0][..]);
    assert_close(run(Operator::Matmul(WEIGHT), 2, &[x], &[2, 1, 2]), &[3.0, 7.0, -1.0, -1.0]);
    let ids = (I32, &[2, 2][..], &[1.0, 0.0, -1.0, 1.0][..]);
    let routed = run(Operator::MatmulId(WEIGHT), 2, &[x, ids], &[2, 2, 2]);
    assert_close(routed, &[11.0, 15.0, 3.0, 7.0, 0.0, 0.0, -1.0, -1.0]);
    let rows = |ids| run(Operator::GetRows(WEIGHT), 1, &[(I32, &[2], ids)], &[2, 2]);
    assert_close(rows(&[3.0, 0.0]), &[7.0, 8.0, 1.0, 2.0]);
    assert_eq!(rows(&[4.0, 0.0]).unwrap_err(), "node 0 (get_rows): index 4 is out of range");
    let inputs = [(F16, &[1, 1, 2][..], &[2.0, 3.0][..]), (F32, &[1, 1, 4], &[1.0; 4])];
    assert_close(run(Operator::MatmulViews, 1, &inputs, &[1, 1, 4]), &[2.0, 2.0, 3.0, 3.0]);
}

#[test]
fn attention_skips_masked_cells_and_counts_sinks() {
    let softmax = Softmax { scale: 0.5, alibi: 0.0, has_mask: true, has_sinks: true };
    let inputs = [
        (F32, &[1, 1, 2][..], &[0.0, 2.0][..]),
        (F32, &[1, 3], &[0.0, 2f64.ln(), f64::NAN]),
        (F32, &[1, 3], &[4.0, 8.0, f64::NAN]),
        (F16, &[3], &[0.0, 0.0, f64::NEG_INFINITY]),
        (F32, &[2], &[0.0, 0.0]),
    ];
    let attention = Operator::Attention(Attention { softmax, cap: 0.0, backend: None });
    assert_close(run(attention, 1, &inputs, &[1, 2]), &[12.0 / 3.0, 20.0 / 4.0]);
}

#[test]
fn rope_and_gelu_give_known_values() {
    let rope = Rope::plain(4, Pairing::Halves, 4.0);
    let inputs = [(F32, &[4][..], &[1.0, 0.0, 0.0, 1.0][..]), (I32, &[1], &[2.0])];
    let expected = [2f64.cos(), -1f64.sin(), 2f64.sin(), 1f64.cos()];
    assert_close(run(Operator::Rope(rope), 1, &inputs, &[4]), &expected);
    let gelu = run(Operator::Apply(Function::GeluErf), 1, &[(F32, &[2], &[1.0, -2.0])], &[2]);
    assert_close(gelu, &[0.841_344_746, -0.045_500_264]);
}

#[test]
fn quantising_scales_by_the_first_extreme() {
    let mut values = [0.0; 32];
    values[..4].copy_from_slice(&[127.0, -127.0, 2.5, 40.0]);
    for (ty, expected) in
        [(Q8_0, [127.0, -127.0, 2.0, 40.0]), (Q4_0, [127.0, -111.125, 0.0, 47.625])]
    {
        let (view, mut bytes) = (view(0, ty, &[32]), [0; 34]);
        ork_reference::write(&view, &mut bytes, &values);
        assert_eq!(ork_reference::read(&view, &bytes)[..4], expected);
    }
}

#[test]
fn a_tie_in_q8_0_goes_the_way_of_ggml_on_this_kind_of_cpu() {
    let mut values = [0.0; 32];
    values[..2].copy_from_slice(&[11.0, 5.5]);
    let mut bytes = [0; 34];
    ork_reference::write(&view(0, Q8_0, &[32]), &mut bytes, &values);
    assert_eq!(bytes[2..4], [127, if cfg!(target_arch = "x86_64") { 64 } else { 63 }]);
}
