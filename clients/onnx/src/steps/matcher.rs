//! Walks back from a node through the nodes that compute its inputs, to recognise a pattern.

use super::{Operation, Step};
use crate::model::{Model, Node, NodeId, ValueId};

/// What a pattern computes, and from which values.
pub type Match = (Operation, Vec<Option<ValueId>>);

#[derive(Clone)]
pub struct Matcher<'a> {
    pub model: &'a Model,
    /// The nodes that have been passed through.
    nodes: Vec<NodeId>,
}

impl<'a> Matcher<'a> {
    /// Tries a pattern on a node's result.
    pub fn attempt(
        model: &'a Model,
        node: NodeId,
        pattern: impl Fn(&mut Self, ValueId) -> Option<Match>,
    ) -> Option<Step> {
        let (mut matcher, result) = (Self::new(model), model.nodes[node].output(0)?);
        let (operation, inputs) = pattern(&mut matcher, result)?;
        let step = Step { operation, inputs, outputs: vec![result], nodes: matcher.into_nodes() };
        let is_inner = |value: ValueId| {
            model.values[value].producer.is_some_and(|it| step.nodes.contains(&it))
        };
        let is_whole = !step.reads().any(is_inner) && is_closed(model, &step.nodes, &step.outputs);
        is_whole.then_some(step)
    }

    pub fn new(model: &'a Model) -> Self {
        Self { model, nodes: Vec::new() }
    }

    pub fn into_nodes(mut self) -> Vec<NodeId> {
        self.nodes.sort_unstable();
        self.nodes.dedup();
        self.nodes
    }

    /// Tries a part of a pattern. If that fails, the nodes that it passed through do not count.
    pub fn optional<T>(&mut self, part: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let count = self.nodes.len();
        part(self).or_else(|| {
            self.nodes.truncate(count);
            None
        })
    }

    /// The node that computes a value, if it has this operator.
    pub fn node(&mut self, value: ValueId, operator: &str) -> Option<&'a Node> {
        let id =
            self.model.values[value].producer.filter(|&id| self.model.nodes[id].is(operator))?;
        self.nodes.push(id);
        Some(&self.model.nodes[id])
    }

    pub fn unary(&mut self, value: ValueId, operator: &str) -> Option<ValueId> {
        self.node(value, operator)?.input(0)
    }

    pub fn binary(&mut self, value: ValueId, operator: &str) -> Option<[ValueId; 2]> {
        let node = self.node(value, operator)?;
        Some([node.input(0)?, node.input(1)?])
    }

    /// Tries a part of a pattern on two values, in one order and then in the other.
    pub fn either_way<T>(
        &mut self,
        [first, second]: [ValueId; 2],
        part: impl Fn(&mut Self, ValueId, ValueId) -> Option<T>,
    ) -> Option<T> {
        self.optional(|it| part(it, first, second))
            .or_else(|| self.optional(|it| part(it, second, first)))
    }

    /// The number in a constant, if combining it with `other` leaves that one's shape as it is.
    pub fn scalar(&self, constant: ValueId, other: ValueId) -> Option<f64> {
        let [constant, other] = [constant, other].map(|id| &self.model.values[id]);
        constant.scalar().filter(|_| constant.sizes.len() <= other.sizes.len())
    }

    /// Reads a value as the sum of another and a number.
    pub fn plus_number(&mut self, value: ValueId) -> Option<(ValueId, f64)> {
        let terms = self.binary(value, "Add")?;
        self.either_way(terms, |it, other, number| Some((other, it.scalar(number, other)?)))
    }

    /// Reads a value as a number times other values, however the multiplications are grouped.
    pub fn factors(&mut self, value: ValueId) -> (f64, Vec<ValueId>) {
        if let Some((other, number)) = self.optional(|it| it.times_number(value)) {
            let (inner, factors) = self.inner_factors(other);
            (number * inner, factors)
        } else if let Some(pair) = self.binary(value, "Mul") {
            let [(first, factors), (second, more)] = pair.map(|it| self.inner_factors(it));
            (first * second, [factors, more].concat())
        } else {
            (1.0, vec![value])
        }
    }

    /// Reads a value that nothing else needs as a number times one other value.
    pub fn scaled(&mut self, value: ValueId) -> (f64, ValueId) {
        let parts = self.optional(|it| it.times_number(value).filter(|_| it.is_used_once(value)));
        parts.map_or((1.0, value), |(other, number)| {
            let (inner, rest) = self.scaled(other);
            (number * inner, rest)
        })
    }

    fn times_number(&mut self, value: ValueId) -> Option<(ValueId, f64)> {
        if let Some([other, divisor]) = self.binary(value, "Div") {
            return Some((other, 1.0 / self.scalar(divisor, other)?));
        }
        let pair = self.binary(value, "Mul")?;
        self.either_way(pair, |it, other, number| Some((other, it.scalar(number, other)?)))
    }

    fn inner_factors(&mut self, value: ValueId) -> (f64, Vec<ValueId>) {
        // Patterns are short, and a long run of products must not exhaust the stack.
        let goes_on = self.is_used_once(value) && self.nodes.len() < 32;
        if goes_on { self.factors(value) } else { (1.0, vec![value]) }
    }

    fn is_used_once(&self, value: ValueId) -> bool {
        let value = &self.model.values[value];
        value.consumers.len() == 1 && !value.is_output
    }
}

/// Whether nothing else needs what these nodes compute, apart from their results.
pub fn is_closed(model: &Model, nodes: &[NodeId], results: &[ValueId]) -> bool {
    let written = nodes.iter().flat_map(|&node| model.nodes[node].writes());
    let mut inner = written.filter(|id| !results.contains(id)).map(|id| &model.values[id]);
    inner.all(|value| !value.is_output && value.consumers.iter().all(|it| nodes.contains(it)))
}
