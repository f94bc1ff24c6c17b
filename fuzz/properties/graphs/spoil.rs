//! Mistakes in a graph, and in its encoding.

use ork_graph::DataType::{BF16, F16, F32, I8, I32, I64, Q4_0, Q8_0};
use ork_graph::{Graph, MAX_INPUTS, Memory, Operator, RegionId};

use super::super::choices::Choices;
use super::generate::REGION_BYTES;

/// The description of a graph with a few mistakes, which may happen to leave it valid.
pub fn description(mut graph: Graph, choices: &mut Choices) -> Vec<u8> {
    for _ in 0..choices.below(4).min(graph.nodes.len()) {
        spoil_a_node(&mut graph, choices);
    }
    let mut bytes = rmp_serde::to_vec_named(&graph).unwrap();
    for _ in 0..choices.of(&[0, 0, 1, 3]) {
        let at = (choices.below(256) * 256 + choices.below(256)) % bytes.len();
        let (replaced, inserted) = (choices.below(3), choices.below(12));
        bytes.splice(at..bytes.len().min(at + replaced), choices.bytes(inserted).iter().copied());
    }
    bytes
}

fn spoil_a_node(graph: &mut Graph, choices: &mut Choices) {
    let edges = [4, 4, 32, REGION_BYTES, 1 << 24, 1 << 32, 1 << 40, 1 << 62, 1 << 63, 0];
    let number = choices.of(&edges).wrapping_add(choices.below(12)).wrapping_sub(4);
    let [index, other] = [(); 2].map(|()| choices.below(graph.nodes.len()));
    let other = graph.nodes[other].clone();
    let (node, axis) = (&mut graph.nodes[index], choices.below(4));
    let view = node.inputs.get_mut(choices.below(4)).unwrap_or(&mut node.output);
    match choices.below(14) {
        0 => view.memory = Memory::Region(RegionId(number as u64)),
        1 => view.memory = Memory::Temporary(number),
        2 => view.offset = number,
        3 => view.layout.sizes[axis] = number,
        4 => view.layout.strides[axis] = number,
        5 => (view.layout.sizes[axis], view.layout.strides[axis]) = (number, 0),
        6 => view.layout.ty = choices.of(&[F32, F16, BF16, I8, I32, I64, Q8_0, Q4_0]),
        7 => *view = other.output,
        8 => node.inputs.resize(choices.below(MAX_INPUTS + 3), other.output),
        9 => node.operator = other.operator,
        10 => {
            node.operator = choices.of(&[
                Operator::Pad { before: [number, 0, axis, 0] },
                Operator::Concat { axis: number },
                Operator::Repeat,
                Operator::AddId,
                Operator::Copy,
                Operator::SsmConv,
                Operator::SsmScan,
                Operator::GatedDelta,
            ]);
        }
        12 => {
            if let Operator::Windows(it) = &mut node.operator {
                let all = [&mut it.sizes, &mut it.strides, &mut it.dilations, &mut it.before];
                all[choices.below(4)][axis % 3] = number;
            }
        }
        11 => graph.temporaries.iter_mut().skip(axis).take(1).for_each(|bytes| *bytes = number),
        _ => graph.nodes.swap(index, 0),
    }
}
