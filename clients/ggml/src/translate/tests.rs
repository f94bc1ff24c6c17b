//! Translates graphs that are built here as ggml would build and place them.

use ork_client::WeightType;
use ork_client::graph::{Attention, DataType, Function, Gate, Layout, Pairing, Rope, Yarn};

use super::*;

const F32: u32 = 0;
const F16: u32 = 1;
const Q8_0: u32 = 8;
const I32: u32 = 26;

/// One region has the addresses below this, and packed weights those from here on.
const PACKED: usize = 1 << 30;
const REGION: Memory = Memory::Region(RegionId(1));

type Ref = &'static Tensor;

fn dense(ty: u32, sizes: &[usize]) -> (u32, [usize; 4], [usize; 4]) {
    let data_type = match ty {
        F16 => DataType::F16,
        Q8_0 => DataType::Q8_0,
        _ => DataType::F32,
    };
    let Layout { sizes, strides, .. } = Layout::dense(data_type, sizes);
    (ty, sizes, strides)
}

fn leaf(ty: u32, sizes: &[usize], address: usize) -> Ref {
    Tensor::example(dense(ty, sizes), address, &[], None)
}

fn word(value: f32) -> i32 {
    value.to_bits().cast_signed()
}

/// A program's whole graph.
#[derive(Default)]
struct Program(Vec<(&'static str, Ref)>);

impl Program {
    fn push(&mut self, operator: &'static str, tensor: Ref) -> Ref {
        self.0.push((operator, tensor));
        tensor
    }

    /// An f32 node at `address`, with its first parameter words.
    fn add(
        &mut self,
        operator: &'static str,
        sources: &[Ref],
        sizes: &[usize],
        address: usize,
        words: &[i32],
    ) -> Ref {
        let tensor = Tensor::example(dense(F32, sizes), address, sources, None);
        tensor.op_params[..words.len()].copy_from_slice(words);
        self.push(operator, tensor)
    }

    /// A node with the sizes of its first source.
    fn map(&mut self, operator: &'static str, sources: &[Ref], address: usize) -> Ref {
        self.add(operator, sources, &sources[0].ne, address, &[])
    }

    fn view(&mut self, of: Ref, sizes: &[usize], offset: usize) -> Ref {
        self.push(
            "VIEW",
            Tensor::example(dense(of.ty, sizes), of.address() + offset, &[of], Some(of)),
        )
    }

    fn in_place(&mut self, operator: &'static str, sources: &[Ref], on: Ref) -> Ref {
        self.push(operator, Tensor::example((on.ty, on.ne, on.nb), on.address(), sources, Some(on)))
    }

    fn nodes(&self) -> Vec<Node<'static>> {
        let sources = || self.0.iter().flat_map(|(_, tensor)| tensor.sources());
        let node = |&(operator, tensor): &(&'static str, Ref)| {
            let uses = sources().filter(|source| source.id() == tensor.id()).count();
            Node { tensor, operator, uses: uses.try_into().ok(), is_taken: true }
        };
        self.0.iter().map(node).collect()
    }

    fn graph(&self) -> Graph {
        only_graph(translate(&self.nodes(), false))
    }

    fn last_node(&self) -> graph::Node {
        self.graph().nodes.pop().unwrap()
    }
}

struct Daemon;

impl Handles for Daemon {
    fn role(&self, tensor: &Tensor) -> Role {
        if tensor.address() >= PACKED { Role::Packed } else { Role::Unstated }
    }

    fn locate(&mut self, tensor: &Tensor) -> Result<(RegionId, usize), Decline> {
        let unshared = Decline::Unsupported("not shared".to_owned());
        (tensor.address() < PACKED).then_some((RegionId(1), tensor.address())).ok_or(unshared)
    }

    fn weight(&mut self, tensor: &Tensor, _: WeightSpec) -> Result<WeightId, Decline> {
        Ok(WeightId(tensor.address() as u64))
    }

    fn spare_region(&mut self) -> Option<RegionId> {
        Some(RegionId(2))
    }
}

fn translate(nodes: &[Node], may_be_watched: bool) -> Vec<Portion> {
    let operators = Operator::NAMES.iter().filter(|&&name| name != "sum_rows");
    let operators: Vec<_> = operators.map(ToString::to_string).collect();
    let target =
        Target { operators: &operators, backend: Some(Backend::Npu), precision: Precision::Auto };
    target.translate(nodes, may_be_watched, &mut Daemon)
}

fn only_graph(mut portions: Vec<Portion>) -> Graph {
    assert_eq!(portions.len(), 1, "{portions:?}");
    portions.remove(0).work.unwrap().graph
}

/// For each node, whether its output is a temporary.
fn are_temporary(graph: &Graph) -> Vec<bool> {
    graph.nodes.iter().map(|node| node.output.memory != REGION).collect()
}

fn reason(program: &Program) -> String {
    match &translate(&program.nodes(), false).pop().unwrap().work.unwrap_err()[..] {
        [(_, Decline::Unsupported(reason))] => reason.clone(),
        declines => panic!("{declines:?}"),
    }
}

/// A norm, its weight and a product, each of the first two in the memory of its source.
fn head() -> Program {
    let mut program = Program::default();
    let normed = program.map("RMS_NORM", &[leaf(F32, &[64, 2], 0)], 0);
    let scaled = program.map("MUL", &[normed, leaf(F32, &[64], 4096)], 0);
    program.add("MUL_MAT", &[leaf(Q8_0, &[64, 8], PACKED), scaled], &[8, 2], 1024, &[]);
    program
}

#[test]
fn results_that_reuse_an_inputs_memory_get_their_own() {
    let graph = head().graph();
    let memories = |node: &graph::Node| Vec::from_iter(node.views().map(|view| view.memory));
    let [first, second] = [0, 1].map(Memory::Temporary);
    assert_eq!(
        Vec::from_iter(graph.nodes.iter().map(memories)),
        [vec![REGION, first], vec![first, REGION, second], vec![second, REGION]]
    );
    assert_eq!(graph.temporaries, [512, 512]);
}

#[test]
fn an_input_that_the_logits_overwrite_is_read_from_a_copy() {
    let (mut program, x) = (Program::default(), leaf(F32, &[8], 64));
    let squares = program.map("SQR", &[x], 256);
    let sums = program.map("ADD", &[x, squares], 256);
    program.add("CONCAT", &[sums, leaf(F32, &[8], 512)], &[16], 16, &[]);

    let Translation { graph, copies } = translate(&program.nodes(), false).remove(0).work.unwrap();
    assert_eq!(copies, [InputCopy { addresses: 64..96, offset: 0 }]);
    let inputs = graph.nodes.iter().flat_map(|node| &node.inputs).map(|view| view.memory);
    let (spare, [first, second]) = (Memory::Region(RegionId(2)), [0, 1].map(Memory::Temporary));
    assert_eq!(Vec::from_iter(inputs), [spare, spare, first, second, REGION]);
}

#[test]
fn a_result_stays_in_its_region_unless_it_is_proved_dead() {
    let mut program = head();
    let temporaries =
        |nodes: &[Node], is_watched| are_temporary(&only_graph(translate(nodes, is_watched)));
    assert_eq!(temporaries(&program.nodes(), true), [true, false, false]);
    assert_eq!(temporaries(&program.nodes()[..2], true), [true, false]);

    let uncounted: Vec<_> =
        program.nodes().into_iter().map(|node| Node { uses: None, ..node }).collect();
    assert_eq!(temporaries(&uncounted, false), [false; 3]);

    // A later split reads the norm.
    program.map("SQR", &[program.0[0].1], 2048);
    assert_eq!(temporaries(&program.nodes()[..3], false), [false, true, false]);
}

#[test]
fn an_output_stays_in_its_region_even_if_only_its_view_is_marked() {
    let mut program = Program::default();
    let squares = program.map("SQR", &[leaf(F32, &[8], 0)], 64);
    let view = Tensor::example(dense(F32, &[4]), 64, &[squares], Some(squares));
    view.mark_as_output();
    let view = program.push("VIEW", view);
    program.map("SQRT", &[view], 128);
    assert_eq!(are_temporary(&program.graph()), [false, false]);
}

#[test]
fn views_follow_their_result_and_keep_it_alive() {
    let mut program = Program::default();
    let squares = program.map("SQR", &[leaf(F32, &[16], 0)], 256);
    let [front, back] = [0, 32].map(|offset| program.view(squares, &[8], offset));
    program.map("ADD", &[front, back], 512);
    let places = program.last_node().inputs.into_iter().map(|view| (view.memory, view.offset));
    assert_eq!(Vec::from_iter(places), [(Memory::Temporary(0), 0), (Memory::Temporary(0), 32)]);

    program.map("SQRT", &[back], 768);
    assert_eq!(are_temporary(&only_graph(translate(&program.nodes()[..4], false))), [false, false]);
}

#[test]
fn work_in_place_gets_a_new_temporary_only_if_it_replaces_the_whole() {
    let mut program = Program::default();
    let squares = program.map("SQR", &[leaf(F32, &[16], 0)], 256);
    let whole = program.in_place("SQRT", &[squares], squares);
    let half = program.view(whole, &[8], 32);
    let half = program.in_place("LOG", &[half], half);
    program.map("ADD", &[whole, half], 512);
    let outputs =
        program.graph().nodes.into_iter().map(|node| (node.output.memory, node.output.offset));
    let [first, second] = [0, 1].map(Memory::Temporary);
    assert_eq!(Vec::from_iter(outputs), [(first, 0), (second, 0), (second, 32), (REGION, 512)]);
}

#[test]
fn a_cache_is_written_where_it_lies() {
    let (mut program, cache) = (Program::default(), leaf(F16, &[8, 32], 4096));
    let keys = program.map("SQR", &[leaf(F32, &[8, 2], 0)], 256);
    program.in_place("SET_ROWS", &[keys, leaf(I32, &[2], 128), cache], cache);
    let graph::Node { operator, inputs, output } = program.last_node();
    assert_eq!((operator, inputs.len()), (Operator::Scatter, 2));
    assert_eq!(
        (inputs[0].memory, output.memory, output.offset),
        (Memory::Temporary(0), REGION, 4096)
    );
}

#[test]
fn a_state_does_not_keep_the_large_result_that_it_is_part_of() {
    for (tokens, temporaries) in [(1, &[128][..]), (63, &[4096, 64])] {
        let (mut program, state) = (Program::default(), leaf(F32, &[16], 1 << 16));
        let result = program.map("SQR", &[leaf(F32, &[16, tokens + 1], 0)], 8192);
        let part = program.view(result, &[16], 64 * tokens);
        program.in_place("CPY", &[part, state], state);
        let graph = program.graph();
        assert_eq!(graph.temporaries, temporaries);
        let last = Memory::Temporary(temporaries.len() - 1);
        assert_eq!(graph.nodes.last().unwrap().inputs[0].memory, last);
    }
}

#[test]
fn an_unknown_node_is_a_portion_of_its_own_whose_operands_stay_in_regions() {
    let (mut program, mut x) = (Program::default(), leaf(F32, &[8], 0));
    for (index, operator) in ["SQR", "SQRT", "SIN", "COS", "SQR", "SQRT"].into_iter().enumerate() {
        x = program.map(operator, &[x], 64 * (index + 1));
    }
    let outline = |Portion { nodes, work }| {
        (
            nodes,
            work.as_ref().map(|translation| are_temporary(&translation.graph)).map_err(Vec::len),
        )
    };
    assert_eq!(
        Vec::from_iter(translate(&program.nodes(), false).into_iter().map(outline)),
        [(0..2, Ok(vec![true, false])), (2..4, Err(2)), (4..6, Ok(vec![true, false]))]
    );
}

#[test]
fn nodes_without_work_are_left_out() {
    let mut program = head();
    program.add("SIN", &[leaf(F32, &[8, 0], 0)], &[8, 0], 0, &[]);
    program.map("COS", &[leaf(F32, &[8], 0)], 0);
    let mut nodes = program.nodes();
    nodes[4].is_taken = false;
    assert_eq!(only_graph(translate(&nodes, false)), head().graph());
}

#[test]
fn a_decline_names_what_is_unknown() {
    let x = leaf(F32, &[8], 0);
    let reason_for = |operator, sources: &[Ref], words: &[i32]| {
        let mut program = Program::default();
        program.add(operator, sources, &[8], 64, words);
        reason(&program)
    };
    assert_eq!(reason_for("RMS_NORM", &[x], &[0, 5]), "its parameter 1 is 5");
    assert_eq!(reason_for("RMS_NORM", &[x, x], &[]), "it has more than 1 sources");
    assert_eq!(reason_for("MUL_MAT", &[x, x], &[0, 2]), "its parameter 1 is 2");
    assert_eq!(reason_for("ROPE", &[x, x], &[0, 8, 56]), "its parameter 2 is 56");
    let vision = [0, 4, 24, 0, 0, word(1e4), word(1.0), 0, word(1.0), 0, 0, 2, 0, 2, 0];
    assert_eq!(reason_for("ROPE", &[x, x], &vision), "its sections [2, 0, 2, 0] have a gap");
    assert_eq!(reason_for("SUM_ROWS", &[x], &[]), "this daemon has no operator sum_rows");
    assert_eq!(reason_for("SQR", &[leaf(F32, &[8], 48)], &[]), "the output overlaps input 0");
    assert_eq!(reason_for("SQR", &[leaf(21, &[8], 0)], &[]), "an operand is of GGUF type 21");
    let weight = leaf(43, &[8, 8], PACKED);
    assert_eq!(reason_for("MUL_MAT", &[weight, x], &[]), "Ork has no kernel for GGUF type 43");
}

#[test]
fn a_product_is_packed_only_if_its_matrix_is_constant() {
    let operator = |matrix: fn(&mut Program) -> Ref, words: &[i32]| {
        let mut program = Program::default();
        let sources = [matrix(&mut program), leaf(F32, &[64, 3], 0)];
        program.add("MUL_MAT", &sources, &[64, 3], 1024, words);
        program.last_node().operator
    };
    let packed = |address: usize, precision| {
        Operator::Matmul(Product {
            weight: WeightId(address as u64),
            precision,
            backend: Some(Backend::Npu),
        })
    };
    assert_eq!(operator(|_| leaf(F16, &[64, 64], PACKED), &[]), packed(PACKED, Precision::Auto));
    assert_eq!(operator(|_| leaf(F16, &[64, 64], PACKED), &[10]), packed(PACKED, Precision::High));
    assert_eq!(operator(|_| leaf(Q8_0, &[64, 64], 4096), &[]), packed(4096, Precision::Auto));
    assert_eq!(operator(|_| leaf(F16, &[64, 64], 4096), &[]), Operator::MatmulViews);
    let cache = |program: &mut Program| program.view(leaf(Q8_0, &[64, 256], 4096), &[64, 64], 0);
    assert_eq!(operator(cache, &[]), Operator::MatmulViews);
    assert_eq!(operator(|_| leaf(F32, &[64, 64], 4096), &[0, 1]), Operator::Hadamard);
}

#[test]
fn a_convolution_is_windows_and_a_product_whose_result_is_transposed() {
    let mut program = Program::default();
    let (kernel, signal) = (leaf(F16, &[3, 8, 5], PACKED), leaf(F32, &[20, 8], 0));
    let rows = program.add("IM2COL", &[kernel, signal], &[24, 10], 1024, &[2, 0, 1, 0, 1]);
    let matrix = program.view(kernel, &[24, 5], 0);
    program.add("MUL_MAT", &[rows, matrix], &[10, 5], 4096, &[]);

    let graph = program.graph();
    let [windows, product, copy] = &graph.nodes[..] else { panic!("{graph:?}") };
    let expected = graph::Windows {
        sizes: [3, 8, 1],
        strides: [2, 1, 1],
        dilations: [1; 3],
        before: [1, 0, 0],
        counts: [10, 1, 1],
    };
    assert_eq!(windows.operator, Operator::Windows(expected));
    assert_eq!(product.operator.product().unwrap().weight, WeightId(PACKED as u64));
    assert_eq!(product.inputs, [windows.output]);
    assert_eq!(copy.inputs, [product.output.transposed(0, 1)]);
    assert_eq!(are_temporary(&graph), [true, true, false]);
}

#[test]
fn a_depthwise_convolution_has_its_windows_for_the_matrix() {
    let mut program = Program::default();
    let sources = [leaf(F16, &[9, 1, 4], 0), leaf(F16, &[9, 20, 4, 2], 1024)];
    program.add("MUL_MAT", &sources, &[1, 20, 4, 2], 8192, &[]);
    let graph::Node { operator, inputs, output } = program.last_node();
    assert_eq!((operator, inputs[0].offset), (Operator::MatmulViews, 1024));
    assert_eq!((inputs[1].layout.sizes, inputs[1].layout.strides[3]), ([9, 1, 4, 2], 0));
    assert!(output.layout.sizes == [20, 1, 4, 2] && output.layout.is_dense());
}

#[test]
fn a_weight_is_a_dense_stack_of_known_blocks() {
    let per_head = weight_spec(leaf(Q8_0, &[64, 8, 4], 0));
    assert_eq!(per_head.ok(), WeightSpec::stacked(WeightType::Q8_0, 4, 8, 64).ok());
    assert!(weight_spec(leaf(Q8_0, &[64, 8, 4, 2], 0)).is_err());
    let larger_blocks = Tensor::example((Q8_0, [64, 8, 1, 1], [34, 34, 272, 272]), 0, &[], None);
    assert!(weight_spec(larger_blocks).is_err());
}

#[test]
fn a_gate_with_one_source_takes_the_halves_of_its_rows() {
    for (is_swapped, offsets) in [(0, [0, 32]), (1, [32, 0])] {
        let mut program = Program::default();
        program.add("SWIGLU", &[leaf(F32, &[16, 3], 0)], &[8, 3], 1024, &[2, is_swapped]);
        let graph::Node { operator, inputs, .. } = program.last_node();
        assert_eq!(operator, Operator::Gate(Gate::Plain(Function::Silu)));
        assert_eq!([inputs[0].offset, inputs[1].offset], offsets);
        assert_eq!((inputs[1].layout.sizes, inputs[1].layout.strides[1]), ([8, 3, 1, 1], 64));
    }
}

#[test]
fn attention_drops_the_padding_of_its_mask() {
    let mut program = Program::default();
    let (q, cache) = (leaf(F32, &[16, 3, 4], 0), leaf(F16, &[16, 32, 2], 4096));
    let sources = [q, cache, cache, leaf(F16, &[32, 64], 8192)];
    program.add("FLASH_ATTN_EXT", &sources, &[16, 4, 3], 1024, &[word(0.25), 0, word(50.0), 10]);
    let graph::Node { operator, inputs, .. } = program.last_node();
    let softmax = graph::Softmax { scale: 0.25, alibi: 0.0, has_mask: true, has_sinks: false };
    assert_eq!(
        operator,
        Operator::Attention(Attention { softmax, cap: 50.0, backend: Some(Backend::Npu) })
    );
    assert_eq!(inputs[3].layout.sizes, [32, 3, 1, 1]);
}

#[test]
fn yarn_has_gpt_oss_bounds_and_magnitude() {
    let floats = [150_000.0, 1.0 / 32.0, 1.0, 1.0, 32.0, 1.0].map(word);
    let mut program = Program::default();
    let sources = [leaf(F32, &[64, 2, 3], 0), leaf(I32, &[3], 4096)];
    program.add("ROPE", &sources, &[64, 2, 3], 0, &[&[0, 64, 2, 0, 4096], &floats[..]].concat());
    let Operator::Rope(Rope { pairing, yarn, magnitude, .. }) = program.last_node().operator else {
        panic!()
    };
    assert_eq!((pairing, yarn), (Pairing::Halves, Some(Yarn { mix: 1.0, low: 8.0, high: 18.0 })));
    assert!((magnitude - 1.346_574).abs() < 1e-5, "{magnitude}");
}
