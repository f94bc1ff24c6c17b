//! Row operators that run together, a few rows at a time.
//!
//! A norm, its gains and a residual do almost no arithmetic, so one by one they would spend their time on memory
//! and on waking threads. But each row of their results comes from the same row of their inputs. So a thread can
//! take a few rows through all of them while those stay in its cache.

use ork_graph::{Graph, Operator};

use crate::access::{Accesses, elements, rows};

/// Each node that joins is compared with all the others.
const MAX_NODES: usize = 32;
/// A unit is the least that a thread takes, so it must stay short, and within the L2 cache.
const MAX_UNIT_ELEMENTS: usize = 1 << 17;

/// Row operators whose work falls into *units* that do not depend on each other.
///
/// Unit `u` of `units` is that share of each node's [`rows`]. Take a prompt of 512 tokens: the norm
/// of Q has 16 rows for each token, that of K has 8, and the write to the cache has one. That makes
/// 512 units, and a thread takes a token through all the nodes while it is in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    /// The nodes, in order.
    pub nodes: Vec<usize>,
    /// It divides every node's rows.
    pub units: usize,
    /// The scratch memory that a unit needs for its [`Slot`](crate::Slot)s.
    pub unit_bytes: usize,
    /// The same for the results of the step before it. See [`Place`](crate::Place).
    pub result_bytes: usize,
    elements: usize,
}

impl Chain {
    pub(crate) fn new(graph: &Graph, index: usize) -> Self {
        let node = &graph.nodes[index];
        Self {
            nodes: vec![index],
            units: rows(node),
            unit_bytes: 0,
            result_bytes: 0,
            elements: elements(node),
        }
    }

    /// Adds a node, if the units then still do not depend on each other, and are still short.
    pub(crate) fn try_push(&mut self, graph: &Graph, accesses: &Accesses, index: usize) -> bool {
        let node = &graph.nodes[index];
        let (units, total) = (gcd(self.units, rows(node)), self.elements + elements(node));
        // Two nodes may share bytes if each unit gets the same part of them from both.
        let keeps_units_apart = || {
            self.nodes.iter().flat_map(|&member| &accesses[member]).all(|old| {
                let mut conflicts = accesses[index].iter().filter(|new| new.conflicts_with(old));
                conflicts.all(|new| new.is_in_order && old.is_in_order && new.bytes == old.bytes)
            })
        };
        let fits = self.nodes.len() < MAX_NODES
            && total / units <= MAX_UNIT_ELEMENTS
            && keeps_units_apart();
        if fits {
            self.nodes.push(index);
            (self.units, self.elements) = (units, total);
        }
        fits
    }

    /// Makes each unit one row of the X of these products, if the chain can be their source.
    pub(crate) fn try_feed(
        &mut self,
        graph: &Graph,
        accesses: &Accesses,
        products: &[usize],
    ) -> bool {
        let (x, x_access) = (&graph.nodes[products[0]].inputs[0], &accesses[products[0]][0]);
        let own_accesses = || self.nodes.iter().flat_map(|&member| &accesses[member]);
        let computes_x = x.layout.ty.is_float()
            && x.layout.is_dense()
            && self.can_have_units(x.layout.rows())
            && self.nodes.iter().map(|&member| accesses.output(member)).any(|output| {
                output.is_in_order && (output.memory, &output.bytes) == (x.memory, &x_access.bytes)
            });
        // The first rows may be multiplied before the last have been computed.
        let shares_only_x = |&product: &usize| {
            graph.nodes[product].inputs[0].is_same(x)
                && accesses[product][1..]
                    .iter()
                    .all(|theirs| own_accesses().all(|own| !own.conflicts_with(theirs)))
        };
        // A scatter runs on one thread when its ids repeat, and a source cannot choose that.
        let scatters =
            self.nodes.iter().any(|&node| graph.nodes[node].operator == Operator::Scatter);
        let feeds = computes_x
            && !scatters
            && self.is_repeatable(accesses)
            && products.iter().all(shares_only_x);
        if feeds {
            self.units = x.layout.rows();
        }
        feeds
    }

    /// Whether its units can be merged into this many.
    pub(crate) fn can_have_units(&self, units: usize) -> bool {
        self.units.is_multiple_of(units) && self.elements / units <= MAX_UNIT_ELEMENTS
    }

    /// A row whose product misses its precision is computed again, so a source must leave what it
    /// reads as it was, unless it wrote that itself.
    pub(crate) fn is_repeatable(&self, accesses: &Accesses) -> bool {
        self.nodes.iter().enumerate().all(|(position, &node)| {
            let (earlier, later) = self.nodes.split_at(position);
            let is_written = |input, nodes: &[usize]| {
                nodes.iter().any(|&writer| accesses.output(writer).overlaps(input))
            };
            // Nodes of one chain that share any bytes share them all.
            let mut inputs = accesses[node].iter().filter(|access| !access.writes);
            inputs.all(|input| is_written(input, earlier) || !is_written(input, later))
        })
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
