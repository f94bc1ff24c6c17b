//! Grouping nodes into steps.
//!
//! Each step wakes the threads or calls a device, so fewer are better.

use ork_graph::Graph;

use crate::access::{Accesses, is_row_operator};
use crate::{Chain, Step};

/// Each product that joins a step is compared with all the others.
const MAX_PRODUCTS: usize = 1024;
/// How many nodes a product may overtake.
const MAX_OVERTAKEN: usize = 48;

/// Groups the nodes, which come in `order`.
pub fn steps(graph: &Graph, accesses: &Accesses, order: &[usize]) -> Vec<Step> {
    let mut steps = Vec::new();
    for &index in order {
        let operator = &graph.nodes[index].operator;
        if operator.product().is_some() {
            match step_to_join(graph, accesses, &mut steps, index) {
                Some(products) => products.push(index),
                None => steps.push(Step::Products { source: None, nodes: vec![index] }),
            }
        } else if !is_row_operator(operator) {
            steps.push(Step::Single(index));
        } else if !join_last_chain(graph, accesses, &mut steps, index) {
            steps.push(Step::Rows(Chain::new(graph, index)));
        }
    }
    attach_sources(graph, accesses, steps)
}

fn join_last_chain(graph: &Graph, accesses: &Accesses, steps: &mut [Step], index: usize) -> bool {
    let [.., Step::Rows(chain)] = steps else { return false };
    chain.try_push(graph, accesses, index)
}

/// The products with which this one can run: those just before it, or earlier ones with its X.
///
/// llama.cpp lists Q's product, norm and RoPE before K's product. But the three products of Q, K
/// and V should quantise X once and wake the threads once, so K's overtakes what it does not need.
fn step_to_join<'a>(
    graph: &Graph,
    accesses: &Accesses,
    steps: &'a mut [Step],
    product: usize,
) -> Option<&'a mut Vec<usize>> {
    let x = |node: usize| &graph.nodes[node].inputs[0];
    let mut overtaken = 0;
    for step in steps.iter_mut().rev() {
        if overtaken > MAX_OVERTAKEN || step.nodes().any(|node| accesses.conflict(node, product)) {
            break;
        }
        let count = step.nodes().count();
        if let Step::Products { nodes, .. } = step
            && count < MAX_PRODUCTS
            && (overtaken == 0 || x(nodes[0]).is_same(x(product)))
        {
            return Some(nodes);
        }
        overtaken += count;
    }
    None
}

/// Merges each chain that computes the X of the next step into that step.
fn attach_sources(graph: &Graph, accesses: &Accesses, steps: Vec<Step>) -> Vec<Step> {
    let mut merged = Vec::with_capacity(steps.len());
    for mut step in steps {
        if let Step::Products { source, nodes } = &mut step
            && let Some(Step::Rows(chain)) = merged.pop_if(|last| match last {
                Step::Rows(chain) => chain.try_feed(graph, accesses, nodes),
                _ => false,
            })
        {
            *source = Some(chain);
        }
        merged.push(step);
    }
    merged
}
