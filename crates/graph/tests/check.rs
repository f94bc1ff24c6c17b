//! A well-formed graph passes, and each refusal names the node and the cause.

use ork_graph::DataType::{self, F16, F32, I8, I32, Q8_0};
use ork_graph::check::{self, Handles, MAX_ELEMENTS, MAX_SIZE};
use ork_graph::{
    Arithmetic, Attention, Function, Gate, Graph, Layout, MAX_NODES, Memory, Node, Norm, Operator,
    Pairing, Product, RegionId, Rope, SectionOrder, Sections, Softmax, View, WeightId, Windows,
};
use ork_tensor::{Precision, WeightSpec, WeightType};

const REGION_BYTES: usize = 1 << 20;

/// Regions 0 to 9, and weight `n`, which has `n` experts of 8 rows of 32.
struct Session;

impl Handles for Session {
    fn region_bytes(&self, RegionId(id): RegionId) -> Result<usize, String> {
        if id < 10 { Ok(REGION_BYTES) } else { Err(format!("no region {id}")) }
    }

    fn weight_spec(&self, WeightId(id): WeightId) -> Result<WeightSpec, String> {
        let experts = usize::try_from(id).unwrap();
        WeightSpec::stacked(WeightType::Q8_0, experts, 8, 32).map_err(|_| format!("no weight {id}"))
    }
}

fn product(weight: u64) -> Product {
    Product { weight: WeightId(weight), precision: Precision::Auto, backend: None }
}

/// A node whose operands, with the output last, are dense and each in a region of its own.
fn node(operator: Operator, operands: &[(DataType, &[usize])]) -> Node {
    let mut inputs = Vec::from_iter((0..).zip(operands).map(|(region, &(ty, sizes))| View {
        memory: Memory::Region(RegionId(region)),
        offset: 0,
        layout: Layout::dense(ty, sizes),
    }));
    let output = inputs.pop().unwrap();
    Node { operator, inputs, output }
}

fn add() -> Node {
    node(Operator::Arithmetic(Arithmetic::Add), &[(F32, &[8, 4]), (F32, &[8]), (F32, &[8, 4])])
}

const MASKED: Softmax = Softmax { scale: 1.0, alibi: 0.0, has_mask: true, has_sinks: true };
const WINDOWS: Windows = Windows {
    sizes: [3, 4, 1],
    strides: [2, 1, 1],
    dilations: [1; 3],
    before: [1, 0, 0],
    counts: [4, 1, 1],
};
const ROPE: Rope = Rope {
    first: 2,
    channels: 6,
    pairing: Pairing::Halves,
    base: 1e4,
    scale: 1.0,
    magnitude: 1.0,
    has_factors: true,
    yarn: None,
    sections: None,
};

/// A well-formed node of each operator.
#[rustfmt::skip]
fn examples() -> Vec<Node> {
    let rows = (F32, &[8, 4][..]);
    vec![
        node(Operator::Matmul(product(2)), &[(F16, &[32, 3, 4]), (F32, &[8, 3, 4])]),
        node(Operator::MatmulId(product(4)), &[(F32, &[32, 1, 3]), (I32, &[2, 3]), (F32, &[8, 2, 3])]),
        node(Operator::GetRows(product(1)), &[(I32, &[3]), (F32, &[32, 3])]),
        node(Operator::MatmulViews, &[(Q8_0, &[32, 5, 2]), (F32, &[32, 3, 4]), (F32, &[5, 3, 4])]),
        node(Operator::Attention(Attention { softmax: MASKED, cap: 0.0, backend: None }), &[
            (F32, &[32, 3, 4]), (Q8_0, &[32, 7, 2]), (F16, &[16, 7, 2]), (F16, &[7, 3]), (F32, &[4]),
            (F32, &[16, 4, 3]),
        ]),
        node(Operator::Norm { kind: Norm::Rms, epsilon: 1e-6 }, &[rows, rows]),
        add(),
        node(Operator::AddId, &[(F32, &[8, 2, 3]), rows, (I32, &[2, 3]), (F32, &[8, 2, 3])]),
        node(Operator::Scale { factor: 2.0, offset: 0.0 }, &[rows, rows]),
        node(Operator::Clamp { min: 0.0, max: f32::INFINITY }, &[rows, rows]),
        node(Operator::Apply(Function::Silu), &[rows, rows]),
        node(Operator::Gate(Gate::Plain(Function::Silu)), &[rows, rows, rows]),
        node(Operator::Rope(ROPE), &[(F32, &[8, 4, 2]), (I32, &[2]), (F32, &[3]), (F16, &[8, 4, 2])]),
        node(Operator::Softmax(MASKED), &[(F32, &[8, 4, 2]), rows, (F32, &[2]), (F32, &[8, 4, 2])]),
        node(Operator::Hadamard, &[rows, rows]),
        node(Operator::SumRows, &[rows, (F32, &[1, 4])]),
        node(Operator::Argsort { descending: true }, &[rows, (I32, &[2, 4])]),
        node(Operator::Copy, &[(F32, &[32, 2]), (Q8_0, &[64])]),
        node(Operator::Gather, &[rows, (I32, &[3]), (F32, &[8, 3])]),
        node(Operator::Scatter, &[rows, (I32, &[4]), (F16, &[8, 9])]),
        node(Operator::Concat { axis: 1 }, &[rows, (F32, &[8, 2]), (F32, &[8, 6])]),
        node(Operator::Repeat, &[rows, (F32, &[16, 4, 3])]),
        node(Operator::Pad { before: [1, 0, 0, 0] }, &[rows, (F32, &[9, 4])]),
        node(Operator::Windows(WINDOWS), &[rows, (F16, &[12, 4])]),
        node(Operator::SsmConv, &[rows, (F32, &[3, 4]), (F32, &[4, 6])]),
        node(Operator::SsmScan, &[
            (F32, &[8, 2, 4, 5]), (F32, &[2, 4, 3]), (F32, &[4, 3]), (F32, &[1, 4]), (F32, &[8, 2, 3]),
            (F32, &[8, 2, 3]), (I32, &[1]), (F32, &[24 + 64]),
        ]),
        node(Operator::GatedDelta, &[
            (F32, &[8, 2, 3]), (F32, &[8, 2, 3]), (F32, &[8, 4, 3]), (F32, &[1, 4, 3]), (F32, &[1, 4, 3]),
            (F32, &[8, 8, 4]), (F32, &[96 + 256]),
        ]),
    ]
}

fn example(name: &str) -> Node {
    examples().into_iter().find(|node| node.operator.name() == name).unwrap()
}

/// Checks a node as the second of a graph, and returns the cause if it is refused.
fn cause(node: Node) -> Option<String> {
    let prefix = format!("node 1 ({}): ", node.operator.name());
    let graph = Graph { temporaries: vec![64], nodes: vec![add(), node] };
    let message = check::graph(&graph, &Session).err()?.to_string();
    Some(message.strip_prefix(&prefix).unwrap_or_else(|| panic!("{message}")).to_owned())
}

/// Changes an operator's example, and expects a refusal whose cause contains some words.
#[track_caller]
fn refuses(name: &str, words: &str, change: impl FnOnce(&mut Node)) {
    let mut node = example(name);
    change(&mut node);
    let cause = cause(node).expect("it was accepted");
    assert!(cause.contains(words), "the cause is: {cause}");
}

fn resize(view: &mut View, sizes: &[usize]) {
    view.layout = Layout::dense(view.layout.ty, sizes);
}

fn retype(view: &mut View, ty: DataType) {
    view.layout = Layout::dense(ty, &view.layout.sizes);
}

#[test]
fn every_operator_has_a_node_that_passes() {
    assert_eq!(Vec::from_iter(examples().iter().map(|node| node.operator.name())), Operator::NAMES);
    for node in examples() {
        assert_eq!(cause(node), None);
    }
}

#[test]
fn every_operator_counts_its_inputs() {
    for name in Operator::NAMES {
        refuses(name, "inputs", |node| node.inputs.clear());
        refuses(name, "inputs", |node| _ = node.inputs.pop());
        refuses(name, "inputs", |node| node.inputs.push(node.inputs[0]));
    }
}

/// A size that nothing constrains would let a kernel leave an operand, so these are all listed.
#[test]
fn only_free_sizes_can_change_alone() {
    let mut free = Vec::new();
    for node in examples() {
        for (operand, axis) in
            (0..=node.inputs.len()).flat_map(|n| (0..4).map(move |axis| (n, axis)))
        {
            let mut changed = node.clone();
            let view = changed.inputs.get_mut(operand).unwrap_or(&mut changed.output);
            let mut sizes = view.layout.sizes;
            sizes[axis] = if view.layout.ty.is_quantised() && axis == 0 { 32 * 11 } else { 11 };
            resize(view, &sizes);
            if cause(changed).is_none() {
                free.push((node.operator.name(), operand, axis));
            }
        }
    }
    // The rows of tables and caches; the rows that are summed or sorted; what is tiled or padded;
    // an image, which windows may reach past.
    let expected = [
        ("add_id", 1, 1),
        ("sum_rows", 0, 0),
        ("argsort", 0, 0),
        ("gather", 0, 1),
        ("scatter", 2, 1),
        ("repeat", 1, 2),
        ("repeat", 1, 3),
        ("pad", 1, 0),
        ("pad", 1, 1),
        ("pad", 1, 2),
        ("pad", 1, 3),
        ("windows", 0, 0),
        ("windows", 0, 1),
        ("windows", 0, 2),
        ("ssm_scan", 0, 3),
    ];
    assert_eq!(free, expected);
}

#[test]
fn views_stay_inside_their_memory() {
    let refuses = |words, change: fn(&mut Node)| refuses("arithmetic", words, change);
    let mut last = add();
    last.output.offset = REGION_BYTES - 128;
    assert_eq!(cause(last), None);
    refuses("the output: 128 bytes at offset 1048452 lie outside a region of 1048576", |node| {
        node.output.offset = REGION_BYTES - 124;
    });
    refuses("input 1: 32 bytes at offset", |node| node.inputs[1].offset = usize::MAX - 3);
    refuses("lie outside a region", |node| node.inputs[0].layout.strides[1] = usize::MAX / 3 + 3);
    refuses("input 0: no region 10", |node| node.inputs[0].memory = Memory::Region(RegionId(10)));
    refuses("outside a temporary of 64", |node| node.output.memory = Memory::Temporary(0));
    refuses("the graph has no temporary 1", |node| node.output.memory = Memory::Temporary(1));
    refuses("input 1 is a temporary that nothing has written", |node| {
        node.inputs[1].memory = Memory::Temporary(0);
    });
}

#[test]
fn layouts_are_aligned_and_bounded() {
    let refuses = |words, change: fn(&mut Node)| refuses("copy", words, change);
    refuses("input 0 is f32, so its offset must be a multiple of 4", |node| {
        node.inputs[0].offset = 2
    });
    refuses("are not all multiples of 4", |node| node.inputs[0].layout.strides[1] = 130);
    refuses("each size must be from 1", |node| node.inputs[0].layout.sizes[2] = 0);
    refuses("each size must be from 1", |node| node.inputs[0].layout.sizes[2] = MAX_SIZE + 1);
    refuses("the limit is", |node| node.inputs[0].layout.sizes = [MAX_SIZE; 4]);
    refuses("whole blocks of 32", |node| node.output.layout.sizes[0] = 48);
    refuses("its rows must be dense", |node| node.output.layout.strides[0] = 68);
}

#[test]
fn an_output_may_only_overlap_by_being_an_input_that_is_read_by_row() {
    let mut in_place = add();
    in_place.output = in_place.inputs[0];
    assert_eq!(cause(in_place), None);
    refuses("arithmetic", "the output overlaps input 0", |node| {
        node.output = View { offset: 4, ..node.inputs[0] };
    });
    refuses("arithmetic", "overlaps input 1", |node| node.output.memory = node.inputs[1].memory);
    refuses("apply", "overlaps input 0", |node| {
        node.output = node.inputs[0];
        retype(&mut node.output, F16);
    });
    refuses("repeat", "overlaps input 0", |node| node.output = node.inputs[0]);
    for stride in [0, 28] {
        refuses("apply", "overlaps itself", |node| node.output.layout.strides[1] = stride);
    }
}

#[test]
fn types_and_sizes_suit_the_operator() {
    refuses("matmul", "no weight 0", |node| node.operator = Operator::Matmul(product(0)));
    refuses("matmul", "4 planes for 3 matrices", |node| {
        node.operator = Operator::Matmul(product(3))
    });
    refuses("matmul", "needs rows of 32", |node| resize(&mut node.inputs[0], &[64, 3, 4]));
    refuses("matmul", "x is i8, but must be", |node| retype(&mut node.inputs[0], I8));
    refuses("matmul", "the rows of x overlap", |node| node.inputs[0].layout.strides[1] = 0);
    refuses("get_rows", "not 2 experts", |node| node.operator = Operator::GetRows(product(2)));
    refuses("attention", "the mask is f32, but must be f16", |node| {
        retype(&mut node.inputs[3], F32)
    });
    refuses("attention", "the rows of q must be dense", |node| {
        node.inputs[0].layout.strides[0] = 8
    });
    refuses("attention", "its rows may have 1024", |node| {
        resize(&mut node.inputs[0], &[2048, 3, 4])
    });
    refuses("arithmetic", "must divide [8, 4, 1, 1]", |node| resize(&mut node.inputs[1], &[3]));
    refuses("gather", "ids is f32, but must be i32 or i64", |node| {
        retype(&mut node.inputs[1], F32)
    });
    refuses("copy", "it cannot convert i32 to q8_0", |node| retype(&mut node.inputs[0], I32));
    refuses("copy", "the rows of x are not blocks", |node| resize(&mut node.inputs[0], &[16, 4]));
    refuses("hadamard", "a power of two", |node| resize(&mut node.inputs[0], &[6, 4]));
    refuses("argsort", "its rows may have 8", |node| resize(&mut node.output, &[9, 4]));
    refuses("ssm_scan", "88 elements end to end", |node| node.output.layout.strides[0] = 8);
}

#[test]
fn parameters_suit_the_operands() {
    let huge = Some(Sections { sizes: [usize::MAX, 2, 0, 0], order: SectionOrder::Consecutive });
    let empty = Some(Sections { sizes: [0; 4], order: SectionOrder::Consecutive });
    for (words, rope) in [
        ("no pairs in 5 channels", Rope { channels: 5, ..ROPE }),
        ("no pairs in 6 channels from 3 on", Rope { first: 3, ..ROPE }),
        ("no pairs", Rope { first: usize::MAX, ..ROPE }),
        ("base is 0", Rope { base: 0.0, ..ROPE }),
        ("do not suit rows of 8", Rope { sections: huge, ..ROPE }),
        ("sections of 0", Rope { sections: empty, ..ROPE }),
    ] {
        refuses("rope", words, |node| {
            node.operator = Operator::Rope(rope);
            resize(&mut node.inputs[1], &[2, rope.sections.map_or(1, |_| 4)]);
        });
    }
    for (words, operator) in [
        ("there is no axis 4", Operator::Concat { axis: 4 }),
        ("too small", Operator::Pad { before: [usize::MAX, 0, 0, 0] }),
        ("must be 5 rows of 12", Operator::Windows(Windows { counts: [5, 1, 1], ..WINDOWS })),
        ("only `before` may be 0", Operator::Windows(Windows { dilations: [0; 3], ..WINDOWS })),
        ("must be at most", Operator::Windows(Windows { before: [usize::MAX; 3], ..WINDOWS })),
        ("epsilon is -1", Operator::Norm { kind: Norm::Rms, epsilon: -1.0 }),
        ("min is not a number", Operator::Clamp { min: f32::NAN, max: 0.0 }),
        ("scale is inf", Operator::Softmax(Softmax { scale: f32::INFINITY, ..MASKED })),
    ] {
        refuses(operator.name(), words, |node| node.operator = operator);
    }
}

#[test]
fn graphs_have_limits() {
    let check = |temporaries, nodes| check::graph(&Graph { temporaries, nodes }, &Session);
    assert_eq!(check(vec![MAX_ELEMENTS; MAX_NODES], vec![add(); MAX_NODES]), Ok(()));
    assert_eq!(check(vec![], vec![add(); MAX_NODES + 1]), Err(check::Error::TooLarge));
    assert_eq!(check(vec![0; MAX_NODES + 1], vec![]), Err(check::Error::TooLarge));
    let huge = check::Error::HugeTemporary { index: 1, bytes: MAX_ELEMENTS + 1 };
    assert_eq!(check(vec![0, MAX_ELEMENTS + 1], vec![]), Err(huge));
}
