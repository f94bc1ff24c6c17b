//! Small graphs of many tokens, at the edges of the NPU's bands and attention.

use std::collections::HashMap;
use std::ops::Range;

use ork_client::Backend::{Cpu, Npu};
use ork_client::graph::DataType::{F32, I32};
use ork_client::graph::{Arithmetic, Attention, Graph, Operator, Softmax, View};
use ork_client::{
    BackendState, GraphReport, Options, Precision, Region, Weight, WeightSpec, WeightType, f16,
};
use ork_driver_api::MAX_CALL_ROWS;
use ork_npu_sim::{Board, Profile};
use ork_tensor::{reference, synthetic};

use crate::npu::{Rig, on_both_kernels, on_npu};
use crate::npu_layers::{products_on_npu, tactic};
use crate::support::{Known, eventually};

const WIDTH: usize = 256;
const TOKENS: usize = 300;

/// Three products, with an addend of its own before each. No weight uses the first channel.
struct Stack {
    weights: Vec<Weight>,
    /// X, the three addends, and Y.
    memory: Region,
}

impl Stack {
    /// `outliers` are the tokens whose addends have a huge first channel, for each product.
    fn new(rig: &Rig, outliers: [&[usize]; 3]) -> Self {
        let load = |seed| {
            let values = synthetic::floats(WIDTH * WIDTH, seed).into_iter().enumerate();
            let values =
                Vec::from_iter(values.map(|(at, value)| {
                    f16::from_f32(if at % WIDTH == 0 { 0.0 } else { value / 8.0 })
                }));
            rig.client
                .load(WeightSpec::new(WeightType::F16, WIDTH, WIDTH).unwrap(), &values)
                .unwrap()
        };
        let mut memory = rig.client.region(5 * 4 * WIDTH * TOKENS).unwrap();
        let values = memory.as_mut_slice::<f32>();
        values.copy_from_slice(&synthetic::floats(values.len(), 4));
        for (addend, tokens) in values.chunks_mut(WIDTH * TOKENS).skip(1).zip(outliers) {
            tokens.iter().for_each(|token| addend[token * WIDTH] = 1e4);
        }
        Self { weights: (1..=3).map(load).collect(), memory }
    }

    fn run(
        &mut self,
        rig: &Rig,
        tokens: Range<usize>,
        options: Options,
    ) -> (GraphReport, Vec<f32>) {
        let (mut graph, sizes) = (Graph::default(), [WIDTH, tokens.len()]);
        let start = |part: usize| WIDTH * (part * TOKENS + tokens.start);
        let part = |part| self.memory.view(F32, 4 * start(part), &sizes);
        let mut x = part(0);
        for (weight, addend) in self.weights.iter().zip(1..) {
            x = graph.compute(Operator::Arithmetic(Arithmetic::Add), &[x, part(addend)], &sizes);
            x = graph.compute(Operator::Matmul(weight.product(options)), &[x], &sizes);
        }
        graph.add(Operator::Scale { factor: 2.0, offset: 0.0 }, &[x], part(4));
        let report = rig.client.prepare(&graph).unwrap().run(&[&self.memory]).unwrap();
        let y = &mut self.memory.as_mut_slice::<f32>()[start(4)..][..WIDTH * tokens.len()];
        (report, y.iter_mut().map(|y| std::mem::replace(y, f32::NAN)).collect())
    }
}

#[test]
fn of_rows_that_are_scattered_to_one_place_the_last_wins() {
    let rig = Rig::plain(Board::new(Profile::Rk3588));
    let mut stack = Stack::new(&rig, [&[]; 3]);
    let mut ids = rig.client.region(4 * TOKENS).unwrap();
    let [x, y] =
        [0, 4].map(|part| stack.memory.view(F32, 4 * part * WIDTH * TOKENS, &[WIDTH, TOKENS]));
    let mut graph = Graph::default();
    let product =
        graph.compute(Operator::Matmul(stack.weights[0].product(on_npu())), &[x], &[WIDTH, TOKENS]);
    graph.add(Operator::Scatter, &[product, ids.view(I32, 0, &[TOKENS])], y);
    let graph = rig.client.prepare(&graph).unwrap();
    let [apart, together] = [1, 0].map(|step| {
        ids.as_mut_slice::<i32>().iter_mut().zip(0..).for_each(|(id, token)| *id = step * token);
        let banded_steps = graph.run(&[&stack.memory, &ids]).unwrap().banded_steps;
        (banded_steps, stack.memory.as_mut_slice::<f32>()[4 * WIDTH * TOKENS..].to_vec())
    });
    assert_eq!((apart.0, together.0), (2, 0));
    assert_eq!(together.1[..WIDTH], apart.1[(TOKENS - 1) * WIDTH..]);
    drop((graph, ids, stack));
    rig.finish();
}

#[test]
fn bands_change_no_bit() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let mut stack = Stack::new(&rig, [&[]; 3]);
        let (report, banded) = stack.run(&rig, 0..TOKENS, on_npu());
        assert_eq!(report.banded_steps, 4);
        for (first, banded) in (0..).step_by(30).zip(banded.chunks(30 * WIDTH)) {
            let (report, whole) = stack.run(&rig, first..first + 30, on_npu());
            assert!(report.banded_steps == 0 && whole == banded);
        }
        drop(stack);
        rig.finish();
    });
}

#[test]
fn a_row_that_misses_in_a_band_is_redone_before_the_next_step_uses_it() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let mut stack = Stack::new(&rig, [&[0, 5, 99, 299], &[5, 6, 100, 299], &[6, 201, 299]]);
        let (report, found) = stack.run(&rig, 0..TOKENS, on_npu());
        assert_eq!((report.banded_steps, report.backends[0].redone_rows), (4, 11));
        let (_, exact) =
            stack.run(&rig, 0..TOKENS, Options::default().backend(Cpu).precision(Precision::High));
        for (token, (found, exact)) in found.chunks(WIDTH).zip(exact.chunks(WIDTH)).enumerate() {
            let error = reference::relative_error(
                found,
                &Vec::from_iter(exact.iter().map(|&it| f64::from(it))),
            );
            assert!(error < 0.03, "{error} in token {token}");
        }
        drop(stack);
        rig.finish();
    });
}

/// Runs a graph with one region, and returns the relative error in `y`.
fn error_in(
    rig: &Rig,
    graph: &Graph,
    (memory, y): (&mut Region, View),
    weights: &[&Known],
) -> (GraphReport, f64) {
    let weights = weights.iter().map(|it| (it.weight.id(), (it.weight.spec(), it.bytes.clone())));
    let mut regions = HashMap::from([(memory.id(), memory.as_mut_slice::<u8>().to_vec())]);
    ork_reference::run(graph, &mut regions, &weights.collect()).unwrap();
    let expected = ork_reference::read(&y, &regions[&memory.id()]);
    let report = rig.client.prepare(graph).unwrap().run(&[memory]).unwrap();
    let found = bytemuck::cast_slice(&memory.as_mut_slice::<u8>()[y.bytes()]);
    (report, reference::relative_error::<f32>(found, &expected))
}

fn random_region(rig: &Rig, floats: usize) -> Region {
    let mut memory = rig.client.region(4 * floats).unwrap();
    memory.as_mut_slice::<f32>().copy_from_slice(&synthetic::floats(floats, 1));
    memory
}

#[test]
fn each_plane_of_a_prompt_meets_its_own_matrix_of_a_stack() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let spec = WeightSpec::stacked(WeightType::F16, 4, 64, 64).unwrap();
        let bytes = synthetic::weight(spec, 2);
        let stack = Known { weight: rig.client.load(spec, &bytes).unwrap(), bytes };
        let (sizes, floats) = ([64, 40, 4], 64 * 40 * 4);
        let mut memory = random_region(&rig, 2 * floats);
        let [x, y] = [0, 4 * floats].map(|offset| memory.view(F32, offset, &sizes));
        let mut graph = Graph::default();
        let product = graph.compute(Operator::Matmul(stack.weight.product(on_npu())), &[x], &sizes);
        graph.add(Operator::Scale { factor: 2.0, offset: 0.0 }, &[product], y);

        let (report, error) = error_in(&rig, &graph, (&mut memory, y), &[&stack]);
        assert!(error < 0.02 && products_on_npu(&report) == 1, "{error}: {report:?}");
        drop((stack, memory));
        rig.finish();
    });
}

#[test]
fn attention_is_right_with_any_scale_and_cap_and_the_npu_is_not_blamed() {
    let rig = Rig::plain(Board::new(Profile::Rk3588));
    eventually("the NPU is ready", || rig.npu().state == BackendState::Ready);
    let (tokens, cells) = (33, 300);
    let mut memory = random_region(&rig, 2 * 64 * (tokens + cells));
    let rows = |first: usize, sizes: &[usize]| memory.view(F32, 4 * 64 * first, sizes);
    let [keys, values] = [0, cells].map(|first| rows(first, &[64, cells]));
    let (queries, y) = (rows(2 * cells, &[64, tokens]), rows(2 * cells + tokens, &[64, 1, tokens]));
    let mut on_npu = 0;
    for scale in [0.0, -0.5, 1e-40, 1e-30, 0.5, 1e20] {
        for cap in [0.0, -3.0, 1e-30, 1e30, 1e36, 1e38, f32::MAX] {
            let softmax = Softmax { scale, alibi: 0.0, has_mask: false, has_sinks: false };
            let mut graph = Graph::default();
            let attention = Attention { softmax, cap, backend: Some(Npu) };
            graph.add(Operator::Attention(attention), &[queries, keys, values], y);
            let (report, error) = error_in(&rig, &graph, (&mut memory, y), &[]);
            assert!(error < 2e-3, "{error} with scale {scale:e} and cap {cap:e}");
            on_npu += tactic(&report, "npu-attention");
        }
    }
    assert!(on_npu > 30 && rig.npu().faults == 0, "{on_npu} ran on the NPU");
    drop(memory);
    rig.finish();
}

#[test]
fn bands_keep_records_of_no_more_rows_than_one_call_does() {
    let rig = Rig::plain(Board::new(Profile::Rk3588));
    let known = Known::load(&rig.client, WeightType::F16, 32, 32, 1);
    for (tokens, banded_steps) in [(MAX_CALL_ROWS, 2), (MAX_CALL_ROWS + 1, 0)] {
        let (sizes, mut memory) = ([32, tokens], random_region(&rig, 2 * 32 * tokens));
        let [x, y] = [0, 4 * 32 * tokens].map(|offset| memory.view(F32, offset, &sizes));
        let mut graph = Graph::default();
        let product = graph.compute(Operator::Matmul(known.weight.product(on_npu())), &[x], &sizes);
        graph.add(Operator::Scale { factor: 2.0, offset: 0.0 }, &[product], y);
        let (report, error) = error_in(&rig, &graph, (&mut memory, y), &[&known]);
        assert!(error < 0.02 && report.banded_steps == banded_steps, "{error}: {report:?}");
    }
    drop(known);
    rig.finish();
}
