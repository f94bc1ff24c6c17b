//! What the planner makes of the patterns in real models.

use ork_graph::DataType::{self, F16, F32, I32};
use ork_graph::{
    Arithmetic, Attention, Function, Gate, Graph, Layout, Memory, Norm, Operator, Product,
    RegionId, Softmax, View, WeightId,
};
use ork_planner::{ByteSet, Plan, Step, plan};

const NORM: Operator = Operator::Norm { kind: Norm::Rms, epsilon: 1e-6 };
const ADD: Operator = Operator::Arithmetic(Arithmetic::Add);
const MULTIPLY: Operator = Operator::Arithmetic(Arithmetic::Multiply);

fn region(id: u64, ty: DataType, sizes: &[usize]) -> View {
    View { memory: Memory::Region(RegionId(id)), offset: 0, layout: Layout::dense(ty, sizes) }
}

fn matmul() -> Operator {
    Operator::Matmul(Product { weight: WeightId(1), precision: Default::default(), backend: None })
}

/// A layer with a norm of each head, in llama.cpp's order. Regions from `id` on hold its cache.
fn layer(graph: &mut Graph, x: View, id: u64) -> View {
    let tokens = x.layout.sizes[1];
    let normalise = |graph: &mut Graph, x: View| {
        let (sizes, gains) = (x.layout.sizes, region(1, F32, &x.layout.sizes[..1]));
        let normal = graph.compute(NORM, &[x], &sizes);
        graph.compute(MULTIPLY, &[normal, gains], &sizes)
    };
    let input = normalise(graph, x);
    let [q, k] = [4, 2].map(|heads| {
        let rows = graph.compute(matmul(), &[input], &[64 * heads, tokens]);
        normalise(graph, rows.reshaped(&[64, heads, tokens]))
    });
    let v = graph.compute(matmul(), &[input], &[128, tokens]);
    let [k, v] = [(k, id), (v, id + 1)].map(|(rows, id)| {
        let inputs = [rows.reshaped(&[128, tokens]), region(2, I32, &[tokens])];
        let cache = graph.add(Operator::Scatter, &inputs, region(id, F16, &[128, 1024]));
        cache.reshaped(&[64, 2, 1024]).transposed(1, 2)
    });
    let softmax = Softmax { scale: 1.0, alibi: 0.0, has_mask: false, has_sinks: false };
    let attention = Operator::Attention(Attention { softmax, cap: 0.0, backend: None });
    let mixed = graph.compute(attention, &[q.transposed(1, 2), k, v], &[64, 4, tokens]);
    let out = graph.compute(matmul(), &[mixed.reshaped(&[256, tokens])], &[256, tokens]);
    let x = graph.compute(ADD, &[out, x], &[256, tokens]);
    let input = normalise(graph, x);
    let halves = [(); 2].map(|()| graph.compute(matmul(), &[input], &[512, tokens]));
    let gated = graph.compute(Operator::Gate(Gate::Plain(Function::Silu)), &halves, &[512, tokens]);
    let down = graph.compute(matmul(), &[gated], &[256, tokens]);
    graph.compute(ADD, &[down, x], &[256, tokens])
}

fn model(layers: u64, tokens: usize) -> Graph {
    let mut graph = Graph::default();
    let x =
        (0..layers).fold(region(3, F32, &[256, tokens]), |x, it| layer(&mut graph, x, 10 + 2 * it));
    graph.add(Operator::Copy, &[x], region(4, F32, &[256, tokens]));
    graph
}

fn describe(graph: &Graph, plan: &Plan) -> Vec<String> {
    let names =
        |step: &Step| Vec::from_iter(step.nodes().map(|it| graph.nodes[it].operator.name()));
    plan.steps.iter().map(|step| names(step).join(" ")).collect()
}

#[test]
fn a_dense_layer_is_six_steps_for_one_token_and_for_many() {
    for tokens in [1, 7, 512] {
        let graph = model(2, tokens);
        let plan = plan(&graph);
        let layer = [
            "arithmetic norm arithmetic matmul matmul matmul",
            "norm arithmetic norm arithmetic scatter scatter",
            "attention",
            "matmul",
            "arithmetic norm arithmetic matmul matmul",
            "gate matmul",
        ];
        assert_eq!(describe(&graph, &plan)[6..12], layer);
        assert!(plan.steps.iter().filter_map(Step::chain).all(|chain| chain.units == tokens));
        assert_eq!(plan.commit, None);
        // Of each layer's rows, only Q and the two residuals are stored.
        assert_eq!(plan.places.iter().filter(|place| place.slot.is_some()).count(), 2 * 8 + 1);
    }
}

#[test]
fn the_arena_does_not_grow_with_the_layers() {
    let bytes = |layers| plan(&model(layers, 512)).arena_bytes;
    assert_eq!(bytes(40), bytes(4));
    assert!(bytes(40) <= 512 * 4 * 4096, "{}", bytes(40));
}

#[test]
fn a_prompts_segments_reach_from_one_attention_to_the_next() {
    let segments =
        |tokens| Vec::from_iter(plan(&model(2, tokens)).segments.into_iter().map(|it| it.steps));
    assert_eq!(segments(32), [0..2, 3..8, 9..13]);
    assert_eq!(segments(31), []);
    // None of a layer's seven results need be stored.
    let places = plan(&model(2, 32)).places;
    assert_eq!(places.iter().filter(|place| place.result_slot.is_some()).count(), 2 * 7);
}

#[test]
fn a_segment_ends_where_tokens_mix_or_an_input_is_overwritten() {
    let x = region(1, F32, &[32, 32]);
    for (is_mixed, output, has_segment) in [(false, 2, true), (true, 2, false), (false, 1, false)] {
        let mut graph = Graph::default();
        let y = graph.compute(matmul(), &[x], &[32, 32]);
        let input = if is_mixed { y.transposed(0, 1) } else { y };
        graph.add(NORM, &[input], region(output, F32, &[32, 32]));
        assert_eq!(plan(&graph).segments.len(), usize::from(has_segment));
    }
}

#[test]
fn a_result_that_is_read_across_rows_ends_its_chain() {
    let mut graph = Graph::default();
    let normal = graph.compute(NORM, &[region(1, F32, &[8, 8])], &[8, 8]);
    graph.add(ADD, &[normal, normal.transposed(0, 1)], region(2, F32, &[8, 8]));
    assert_eq!(describe(&graph, &plan(&graph)), ["norm", "arithmetic"]);
}

#[test]
fn a_small_node_does_not_put_a_large_chain_on_one_thread() {
    let mut graph = Graph::default();
    graph.add(NORM, &[region(1, F32, &[2048, 512])], region(2, F32, &[2048, 512]));
    graph.add(NORM, &[region(3, F32, &[8])], region(4, F32, &[8]));
    assert_eq!(plan(&graph).steps[0].chain().unwrap().units, 512);
}

#[test]
fn a_recurrent_state_is_written_back_last_unless_it_is_read_again() {
    for is_read_again in [false, true] {
        let (mut graph, state) = (Graph::default(), region(1, F32, &[32]));
        let next = graph.compute(matmul(), &[state], &[32]);
        graph.add(Operator::Copy, &[next], state);
        graph.add(matmul(), &[if is_read_again { state } else { next }], region(2, F32, &[32]));
        let plan = plan(&graph);
        let order = Vec::from_iter(plan.steps.iter().flat_map(Step::nodes));
        let expected = if is_read_again { ([0, 1, 2], 1) } else { ([0, 2, 1], 2) };
        assert_eq!((&order[..], plan.commit), (&expected.0[..], Some(expected.1)));
    }
}

#[test]
fn overwriting_what_the_graph_itself_wrote_commits_nothing() {
    let (mut graph, y) = (Graph::default(), region(2, F32, &[32]));
    graph.add(matmul(), &[region(1, F32, &[32])], y);
    graph.add(NORM, &[y], y);
    assert_eq!(plan(&graph).commit, None);
}

#[test]
fn clearing_a_state_in_place_commits_nothing() {
    for (factor, commit) in [(0.0, None), (0.5, Some(0))] {
        let (mut graph, state) = (Graph::default(), region(1, F32, &[32]));
        graph.add(Operator::Scale { factor, offset: 0.0 }, &[state], state);
        assert_eq!(plan(&graph).commit, commit);
    }
}

#[test]
fn a_chain_that_overwrites_what_it_reads_is_no_source() {
    for is_in_place in [false, true] {
        let (mut graph, x) = (Graph::default(), region(1, F32, &[32, 4]));
        let sum = graph.add(ADD, &[x, x], if is_in_place { x } else { region(2, F32, &[32, 4]) });
        graph.add(NORM, &[sum], sum);
        graph.add(matmul(), &[sum], region(3, F32, &[32, 4]));
        let expected: &[_] = match is_in_place {
            true => &["arithmetic norm", "matmul"],
            false => &["arithmetic norm matmul"],
        };
        assert_eq!(describe(&graph, &plan(&graph)), expected);
    }
}

#[test]
fn a_byte_set_agrees_with_a_list_of_flags() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let (mut set, mut flags) = (ByteSet::default(), [false; 80]);
        for _ in 0..30 {
            let start = rng.usize(..64);
            let bytes = start..start + rng.usize(1..16);
            let missing = flags[bytes.clone()].iter().filter(|&&flag| !flag).count();
            let answers = (set.missing(&bytes), set.contains(&bytes), set.overlaps(&bytes));
            assert_eq!(answers, (missing, missing == 0, missing < bytes.len()));
            if rng.u8(..3) == 0 {
                flags[bytes.clone()].fill(true);
                set.insert(bytes);
            }
        }
    }
}
