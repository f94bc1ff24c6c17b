//! Small valid graphs whose views alias, stride and transpose.

use ork_graph::DataType::{self, F16, F32, I32};
use ork_graph::{
    Arithmetic, Attention, Function, Gate, Graph, Layout, Memory, Node, Norm, Operator, Pairing,
    Product, RegionId, Rope, Softmax, View, WeightId, Windows, check,
};
use ork_tensor::{Precision, WeightSpec, WeightType};

use super::super::choices::Choices;

pub const REGION_BYTES: usize = 64 << 10;
/// The type that each region holds, from handle 1 on, so that aliasing leaves numbers sensible.
pub const REGION_TYPES: [DataType; 3] = [F32, F16, I32];
/// Another handle of the first region's memory.
pub const ALIAS: RegionId = RegionId(4);
pub const FIRST_WEIGHT: u64 = 6;
/// The region of ids holds numbers below this, which every table has as many rows for.
pub const IDS: usize = 4;
const WIDTH: usize = 32;

pub fn weights() -> [WeightSpec; 4] {
    let types = [
        (WeightType::Q8_0, 1),
        (WeightType::Q4_0, 1),
        (WeightType::F32, 1),
        (WeightType::Q8_0, IDS),
    ];
    types.map(|(ty, experts)| WeightSpec::stacked(ty, experts, WIDTH, WIDTH).unwrap())
}

pub fn graph(choices: &mut Choices) -> Graph {
    let sizes = [WIDTH, choices.of(&[1, 4, 4]), choices.of(&[1, 2, 4, 3, 24]), 1];
    let count = 2 + choices.below(14);
    let mut builder = Builder { choices, graph: Graph::default(), results: Vec::new(), sizes };
    (0..count).for_each(|_| builder.add_node());
    // What ends in a temporary would never be seen.
    if let Some(&last) = builder.results.last() {
        let y = builder.in_region(last.layout.ty, last.layout.sizes);
        builder.push(Operator::Copy, vec![last], y);
    }
    builder.graph
}

struct Builder<'a, 'b> {
    choices: &'a mut Choices<'b>,
    graph: Graph,
    results: Vec<View>,
    /// Those of most values: a head's size, heads and tokens.
    sizes: [usize; 4],
}

impl Builder<'_, '_> {
    fn add_node(&mut self) {
        let [width, heads, tokens, _] = self.sizes;
        let flat = [width * heads, tokens, 1, 1];
        let sizes = self.choices.of(&[self.sizes, self.sizes, flat]);
        let softmax = Softmax { scale: 0.2, alibi: 0.0, has_mask: false, has_sinks: false };
        let (operator, inputs, sizes) = match self.choices.below(21) {
            0..4 => {
                let operator = self.choices.of(&[
                    Operator::Norm { kind: Norm::Rms, epsilon: 1e-2 },
                    Operator::Norm { kind: Norm::Layer, epsilon: 1e-2 },
                    Operator::Scale { factor: 0.5, offset: 0.25 },
                    Operator::Apply(Function::Tanh),
                    Operator::Softmax(softmax),
                    Operator::Hadamard,
                    Operator::Copy,
                ]);
                (operator, vec![self.floats(sizes)], sizes)
            }
            4..7 => {
                let kind = self.choices.of(&[Arithmetic::Add, Arithmetic::Multiply]);
                let tile =
                    self.choices.of(&[sizes, sizes, [sizes[0], 1, 1, 1], [1, sizes[1], 1, 1]]);
                (Operator::Arithmetic(kind), vec![self.floats(sizes), self.floats(tile)], sizes)
            }
            7 => (
                Operator::Gate(Gate::Plain(Function::Silu)),
                vec![self.floats(sizes), self.floats(sizes)],
                sizes,
            ),
            8..11 => {
                (Operator::Matmul(self.product(0..4)), vec![self.floats(self.sizes)], self.sizes)
            }
            11 => {
                let (x, ids) = (self.floats(self.sizes), self.input(I32, [heads, tokens, 1, 1]));
                (Operator::MatmulId(self.product(3..4)), vec![x, ids], self.sizes)
            }
            12 => {
                let inputs = vec![self.floats(self.sizes), self.input(I32, [tokens, 1, 1, 1])];
                (
                    Operator::Rope(rope(self.choices.of(&[Pairing::Adjacent, Pairing::Halves]))),
                    inputs,
                    self.sizes,
                )
            }
            13 => {
                let inputs = vec![self.floats(flat), self.input(I32, [tokens, 1, 1, 1])];
                let ty = self.choices.of(&[F32, F16]);
                let cache = self.in_region(ty, [flat[0], IDS, 1, 1]);
                return self.push(Operator::Scatter, inputs, cache);
            }
            14 => {
                let table = self.floats([flat[0], IDS, 1, 1]);
                (Operator::Gather, vec![table, self.input(I32, [tokens, 1, 1, 1])], flat)
            }
            15 => {
                let x = self.floats(self.sizes).part(0, 0..IDS);
                let y = self.output(I32, [1, heads, tokens, 1], None);
                return self.push(Operator::Argsort { descending: true }, vec![x], y);
            }
            16 => {
                let q = self.input(F32, self.sizes).transposed(1, 2);
                let [k, v] = [(); 2].map(|()| self.floats([width, IDS, heads, 1]));
                (
                    Operator::Attention(Attention { softmax, cap: 0.0, backend: None }),
                    vec![q, k, v],
                    self.sizes,
                )
            }
            17 => (
                Operator::MatmulViews,
                vec![self.floats([width, width, 1, 1]), self.floats(self.sizes)],
                self.sizes,
            ),
            18 => (Operator::SumRows, vec![self.floats(sizes)], [1, sizes[1], sizes[2], 1]),
            19 => {
                let windows = Windows {
                    sizes: [width / 2, 2, 1],
                    strides: [1; 3],
                    dilations: [2, 1, 1],
                    before: [0, 1, 0],
                    counts: [1, heads, tokens],
                };
                (Operator::Windows(windows), vec![self.floats(self.sizes)], self.sizes)
            }
            _ => {
                let half = [sizes[0] / 2, sizes[1], sizes[2], 1];
                let (x, b) =
                    (self.input(F32, sizes).part(0, half[0]..sizes[0]), self.input(F32, half));
                (Operator::Concat { axis: 0 }, vec![x, b], sizes)
            }
        };
        let ty = self.choices.of(&[F32, F32, F32, F32, F32, F32, F32, F16]);
        let output = self.output(ty, sizes, Some(inputs[0]));
        self.push(operator, inputs, output);
    }

    /// Leaves out a node that overlaps itself, or whose strides do not suit its operator.
    fn push(&mut self, operator: Operator, inputs: Vec<View>, output: View) {
        let weight = operator
            .product()
            .map(|it| weights()[usize::try_from(it.weight.0 - FIRST_WEIGHT).unwrap()]);
        let node = Node { operator, inputs, output };
        if check::node(&node, weight).is_ok() {
            self.graph.nodes.push(node);
            self.results.push(output);
        }
    }

    fn product(&mut self, among: std::ops::Range<usize>) -> Product {
        let index = among.start + self.choices.below(among.len());
        Product {
            weight: WeightId(FIRST_WEIGHT + index as u64),
            precision: Precision::High,
            backend: None,
        }
    }

    fn floats(&mut self, sizes: [usize; 4]) -> View {
        let ty = self.choices.of(&[F32, F32, F32, F32, F32, F16]);
        self.input(ty, sizes)
    }

    /// Mostly a recent result, so that chains form.
    fn input(&mut self, ty: DataType, sizes: [usize; 4]) -> View {
        let skipped = self.choices.of(&[0, 0, 0, 0, 0, 1, 2, 99]);
        self.earlier(ty, sizes, skipped).unwrap_or_else(|| self.in_region(ty, sizes))
    }

    fn earlier(&self, ty: DataType, sizes: [usize; 4], skipped: usize) -> Option<View> {
        let fitting = self.results.iter().rev().filter_map(|&view| match view.layout {
            layout if layout.ty != ty || layout.elements() != sizes.iter().product::<usize>() => {
                None
            }
            layout if layout.sizes == sizes => Some(view),
            layout => layout.is_dense().then(|| view.reshaped(&sizes)),
        });
        fitting.take(skipped + 1).last().filter(|_| skipped < self.results.len())
    }

    /// A temporary is first written whole, so that nothing reads what the arena held before.
    fn output(&mut self, ty: DataType, sizes: [usize; 4], x: Option<View>) -> View {
        let old = match self.choices.below(10) {
            0 => x.filter(|x| x.layout.sizes == sizes),
            1 => self.earlier(ty, sizes, 2),
            2 | 3 => Some(self.in_region(ty, sizes)),
            4 => Some(self.graph.temporary(ty, &[sizes[0], sizes[2], sizes[1]]).transposed(1, 2)),
            _ => None,
        };
        old.unwrap_or_else(|| self.graph.temporary(ty, &sizes))
    }

    fn in_region(&mut self, ty: DataType, sizes: [usize; 4]) -> View {
        let order =
            self.choices.of(&[[0, 1, 2], [0, 1, 2], [0, 1, 2], [0, 1, 2], [0, 2, 1], [1, 0, 2]]);
        let gap = self.choices.of(&[0, 0, 0, 0, 1, 8]);
        let (mut layout, mut stride) = (Layout::dense(ty, &sizes), ty.block_bytes());
        for axis in order {
            layout.strides[axis] = stride;
            stride = stride * sizes[axis] + gap * ty.block_bytes();
        }
        // Offsets are few, so that views often coincide, or overlap by a row or by an element.
        let unit = Layout::dense(ty, &self.sizes).span();
        let shift = self.choices.of(&[0, 0, 0, 1, WIDTH]) * ty.block_bytes();
        let offset = (self.choices.below(4) * unit + shift).min(REGION_BYTES - layout.span());
        let region = REGION_TYPES.iter().position(|&other| other == ty).unwrap();
        View { memory: Memory::Region(RegionId(1 + region as u64)), offset, layout }
    }
}

fn rope(pairing: Pairing) -> Rope {
    let (base, scale, magnitude) = (100.0, 1.0, 1.0);
    Rope {
        first: 0,
        channels: 16,
        pairing,
        base,
        scale,
        magnitude,
        has_factors: false,
        yarn: None,
        sections: None,
    }
}
