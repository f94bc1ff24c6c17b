//! What each operator of a graph should come to, in plain f64 arithmetic.
//!
//! Tests judge the kernels and the planner by this interpreter, so it shares no arithmetic with
//! them, and is written to be read beside [`Operator`]'s definitions and not to be fast.

mod array;
mod encoding;
mod functions;
mod memory;
mod movement;
mod products;
mod recurrences;
mod rope;
mod rows;

use std::collections::HashMap;

use ork_graph::{Graph, Memory, Node, Operator, RegionId, WeightId, check};
use ork_tensor::WeightSpec;

use crate::array::Array;
pub use crate::memory::{read, write};

type Regions = HashMap<RegionId, Vec<u8>>;
type Weights = HashMap<WeightId, (WeightSpec, Vec<u8>)>;

/// Runs the nodes in order, rounding each result to its view's type. Weights are in GGUF's bytes.
///
/// # Errors
/// If the graph fails [`check::graph`], or an index is out of range. The node that has that index
/// writes nothing.
pub fn run(graph: &Graph, regions: &mut Regions, weights: &Weights) -> Result<(), String> {
    let temporaries = Vec::new();
    let mut state = State { regions, temporaries, weights };
    check::graph(graph, &state).map_err(|error| error.to_string())?;
    state.temporaries.extend(graph.temporaries.iter().map(|&bytes| vec![0; bytes]));
    for (index, node) in graph.nodes.iter().enumerate() {
        state.run(node).map_err(|cause| check::Error::in_node(graph, index, cause).to_string())?;
    }
    Ok(())
}

/// All that a graph can refer to.
struct State<'a> {
    regions: &'a mut Regions,
    temporaries: Vec<Vec<u8>>,
    weights: &'a Weights,
}

impl State<'_> {
    fn bytes(&mut self, memory: Memory) -> &mut [u8] {
        match memory {
            Memory::Region(region) => self.regions.get_mut(&region).expect("it was checked"),
            Memory::Temporary(index) => &mut self.temporaries[index],
        }
    }

    fn run(&mut self, Node { operator, inputs, output }: &Node) -> Result<(), String> {
        let blocks = Vec::from_iter(inputs.iter().map(|x| memory::load(x, self.bytes(x.memory))));
        let result = if movement::moves(operator) {
            let before = memory::load(output, self.bytes(output.memory));
            movement::compute(operator, &blocks, before)?
        } else {
            let inputs = Vec::from_iter(blocks.iter().map(encoding::Encoded::decode));
            let values = self.compute(operator, &inputs, output.layout.sizes)?;
            encoding::Encoded::new(output.layout.ty, &values)
        };
        memory::store(output, self.bytes(output.memory), &result);
        Ok(())
    }

    /// The result of an operator that does arithmetic, which has these sizes.
    fn compute(
        &self,
        operator: &Operator,
        inputs: &[Array],
        sizes: [usize; 4],
    ) -> Result<Array, String> {
        let (x, rest) = (&inputs[0], &inputs[1..]);
        let weight = |id| products::Weight::new(&self.weights[&id]);
        Ok(match *operator {
            Operator::Matmul(product) => weight(product.weight).matmul(x, sizes),
            Operator::MatmulId(product) => weight(product.weight).matmul_id(x, &rest[0], sizes)?,
            Operator::GetRows(product) => weight(product.weight).get_rows(x, sizes)?,
            Operator::MatmulViews => products::matmul_views(x, &rest[0], sizes),
            Operator::Attention(attention) => products::attention(attention, inputs, sizes),
            Operator::Norm { kind, epsilon } => {
                x.map_rows(|_, row| rows::norm(kind, epsilon.into(), row))
            }
            Operator::Arithmetic(arithmetic) => Array::from_fn(sizes, |at| {
                functions::arithmetic(arithmetic, x.at(at), rest[0].tiled(at))
            }),
            Operator::AddId => rows::add_id(x, &rest[0], &rest[1])?,
            Operator::Scale { factor, offset } => {
                x.map(|x| x * f64::from(factor) + f64::from(offset))
            }
            Operator::Clamp { min, max } => x.map(|x| functions::clamp(x, min, max)),
            Operator::Apply(function) => x.map(|x| functions::apply(function, x)),
            Operator::Gate(gate) => {
                Array::from_fn(sizes, |at| functions::gate(gate, x.at(at), rest[0].at(at)))
            }
            Operator::Rope(parameters) => rope::rotate(parameters, x, &rest[0], rest.get(1)),
            Operator::Softmax(softmax) => {
                x.map_rows(|at, row| rows::softmax(softmax, rest, at, sizes[2], row))
            }
            Operator::Hadamard => x.map_rows(|_, row| rows::hadamard(row)),
            Operator::SumRows => x.map_rows(|_, row| vec![row.iter().sum()]),
            Operator::Argsort { descending } => {
                x.map_rows(|_, row| rows::argsort(row, descending)[..sizes[0]].to_vec())
            }
            Operator::Pad { before } => rows::pad(x, before, sizes),
            Operator::Windows(windows) => rows::windows(x, windows, sizes),
            Operator::SsmConv => recurrences::ssm_conv(x, &rest[0], sizes),
            Operator::SsmScan => Array::new(sizes, recurrences::ssm_scan(inputs)?),
            Operator::GatedDelta => Array::new(sizes, recurrences::gated_delta(inputs)),
            Operator::Copy
            | Operator::Gather
            | Operator::Scatter
            | Operator::Concat { .. }
            | Operator::Repeat => unreachable!("it only moves elements"),
        })
    }
}

impl check::Handles for State<'_> {
    fn region_bytes(&self, region: RegionId) -> Result<usize, String> {
        self.regions.get(&region).map(Vec::len).ok_or(format!("there is no region {}", region.0))
    }

    fn weight_spec(&self, weight: WeightId) -> Result<WeightSpec, String> {
        let found = self.weights.get(&weight);
        found.map(|(spec, _)| *spec).ok_or(format!("there is no weight {}", weight.0))
    }
}
