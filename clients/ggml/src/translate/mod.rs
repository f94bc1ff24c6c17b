//! Turns ggml's nodes into graphs for the daemon. Nothing here calls ggml or the daemon.

mod liveness;
mod operators;
mod preludes;
mod reading;
mod reuse;
mod rope;
#[cfg(test)]
mod tests;
mod windows;

use std::ops::Range;

use ork_client::graph::{self, Graph, Memory, Operator, Product, RegionId, View, WeightId};
use ork_client::{Backend, Precision, WeightSpec};

pub use self::reading::weight_spec;
use self::reading::{Operand, Reading};
pub use self::reuse::{InputCopy, SPARE_BYTES};
use crate::abi::{Node, Tensor};

/// Few enough that their description stays within the daemon's limit.
const MOST_NODES: usize = graph::MAX_NODES / 3;

/// What the program keeps in a tensor's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Weights that the daemon can use only in packed form.
    Packed,
    /// Weights that the daemon can read where they lie, too.
    Weight,
    /// The same for a matrix that only the daemon has at present, so that reading it where it lies
    /// would make a second copy.
    Sent,
    /// The inputs and results of graphs.
    Scratch,
    /// It has not said.
    Unstated,
}

impl Role {
    pub fn is_weight(self) -> bool {
        matches!(self, Self::Packed | Self::Weight | Self::Sent)
    }
}

/// Why a node is left to ggml.
#[derive(Clone, Debug)]
pub enum Decline {
    /// The daemon cannot compute it.
    Unsupported(String),
    /// The daemon did not take its weight or its memory.
    Refused(ork_client::Error),
}

/// The daemon's names for the program's tensors.
pub trait Handles {
    fn role(&self, tensor: &Tensor) -> Role;
    /// The region that a tensor lies in, and its offset there.
    fn locate(&mut self, tensor: &Tensor) -> Result<(RegionId, usize), Decline>;
    fn weight(&mut self, tensor: &Tensor, spec: WeightSpec) -> Result<WeightId, Decline>;
    /// A region of [`SPARE_BYTES`] that holds no tensor.
    fn spare_region(&mut self) -> Option<RegionId>;
}

/// What the daemon can do, and what the user asks of it.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub operators: &'a [String],
    /// Where every product must run, if the daemon is not to choose.
    pub backend: Option<Backend>,
    /// The precision of products that do not ask for `high` themselves.
    pub precision: Precision,
}

/// Consecutive nodes that run in one place.
#[derive(Debug)]
pub struct Portion {
    pub nodes: Range<usize>,
    /// What the daemon does, or the reasons for which each node, by its index, is left to ggml.
    pub work: Result<Translation, Vec<(usize, Decline)>>,
}

/// A graph for the daemon, and the inputs that it reads from the spare region.
#[derive(Debug)]
pub struct Translation {
    pub graph: Graph,
    pub copies: Vec<InputCopy>,
}

/// A node, and the tensors that its views belong to.
struct Placed<'graph> {
    node: graph::Node,
    reading: Reading<'graph>,
}

impl Target<'_> {
    /// Whether the daemon can run a node, wherever its operands come to lie.
    pub fn supports(&self, node: &Node, role: impl Fn(&Tensor) -> Role) -> bool {
        self.read(node, role).is_ok_and(|Reading { preludes, operator, inputs, output, weight }| {
            let inputs = inputs.iter().map(|input| input.layout).collect();
            let weight = weight.map(|(_, spec)| spec);
            preludes::check_layouts(&preludes, &operator, inputs, &output.layout, weight).is_ok()
        })
    }

    /// Cuts nodes into portions, as few as the daemon's abilities allow. `may_be_watched` is whether
    /// an evaluation callback may follow the last node.
    pub fn translate(
        &self,
        nodes: &[Node],
        may_be_watched: bool,
        handles: &mut impl Handles,
    ) -> Vec<Portion> {
        let work = nodes.iter().enumerate().filter(|(_, node)| node.has_work());
        let work: Vec<_> = work.map(|(index, node)| (index, self.place(node, handles))).collect();
        let mut work = work.into_iter().peekable();
        let (mut portions, mut start) = (Vec::new(), 0);
        while let Some((_, first)) = work.peek() {
            let (is_declined, mut placed, mut declines) = (first.is_err(), Vec::new(), Vec::new());
            while placed.len() < MOST_NODES
                && let Some((index, next)) = work.next_if(|(_, next)| next.is_err() == is_declined)
            {
                match next {
                    Ok(next) => placed.push(next),
                    Err(decline) => declines.push((index, decline)),
                }
            }
            let end = work.peek().map_or(nodes.len(), |(index, _)| *index);
            let is_watched = may_be_watched && end == nodes.len();
            let work = match is_declined {
                true => Err(declines),
                false => Ok(translation(placed, &nodes[start..end], is_watched, handles)),
            };
            portions.push(Portion { nodes: start..end, work });
            start = end;
        }
        portions
    }

    fn read<'graph>(
        &self,
        node: &Node<'graph>,
        role: impl Fn(&Tensor) -> Role,
    ) -> Result<Reading<'graph>, Decline> {
        let reading =
            operators::read(node.operator, node.tensor, role).map_err(Decline::Unsupported)?;
        let operators = reading.preludes.iter().map(|prelude| &prelude.operator);
        let is_unknown = |name: &&str| self.operators.iter().all(|known| known != name);
        let unknown = operators.chain([&reading.operator]).map(Operator::name).find(is_unknown);
        match unknown {
            None => Ok(reading),
            Some(name) => Err(Decline::Unsupported(format!("this daemon has no operator {name}"))),
        }
    }

    fn place<'graph>(
        &self,
        node: &Node<'graph>,
        handles: &mut impl Handles,
    ) -> Result<Placed<'graph>, Decline> {
        let mut reading = self.read(node, |tensor| handles.role(tensor))?;
        let mut view = |&Operand { tensor, offset, layout }: &Operand| {
            let (region, start) = handles.locate(tensor)?;
            Ok(View { memory: Memory::Region(region), offset: start + offset, layout })
        };
        let inputs = reading.inputs.iter().map(&mut view).collect::<Result<_, _>>()?;
        let mut node =
            graph::Node { operator: reading.operator, inputs, output: view(&reading.output)? };
        preludes::check(&reading.preludes, &node, reading.weight.map(|(_, spec)| spec))
            .map_err(Decline::Unsupported)?;
        if let Some((tensor, spec)) = reading.weight {
            let weight = handles.weight(tensor, spec)?;
            let earlier = reading.preludes.iter_mut().map(|prelude| &mut prelude.operator);
            earlier.chain([&mut node.operator]).for_each(|operator| self.bind(operator, weight));
        }
        if let Operator::Attention(attention) = &mut node.operator {
            attention.backend = self.backend;
        }
        Ok(Placed { node, reading })
    }

    /// Gives a product its weight, and the user's choices. A look-up may run anywhere.
    fn bind(&self, operator: &mut Operator, weight: WeightId) {
        match operator {
            Operator::Matmul(product) | Operator::MatmulId(product) => {
                let is_high = product.precision == Precision::High;
                let precision = if is_high { Precision::High } else { self.precision };
                *product = Product { weight, precision, backend: self.backend };
            }
            Operator::GetRows(product) => product.weight = weight,
            _ => {}
        }
    }
}

/// `placed` is the work in `nodes`.
fn translation(
    mut placed: Vec<Placed>,
    nodes: &[Node],
    may_be_watched: bool,
    handles: &mut impl Handles,
) -> Translation {
    let temporaries =
        reuse::use_temporaries(&mut placed, &liveness::dead_results(nodes, may_be_watched));
    let copies = reuse::use_copies(&mut placed, || handles.spare_region());
    let mut graph = Graph { temporaries, nodes: Vec::with_capacity(placed.len()) };
    for Placed { node, reading } in placed {
        preludes::add(&mut graph, &reading.preludes, node);
    }
    reuse::copy_states_early(&mut graph);
    Translation { graph, copies }
}
