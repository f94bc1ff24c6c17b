//! The plug-in's own copy of a graph of ONNX Runtime's. It holds no weights.

use std::collections::BTreeMap;
use std::ffi::CString;

use crate::tensor::{Type, integer};

/// The most elements in a tensor whose values the plug-in computes with, such as a shape.
pub const MOST_NUMBERS: usize = 64;

/// An index into [`Model::values`].
pub type ValueId = usize;
/// An index into [`Model::nodes`].
pub type NodeId = usize;

#[derive(Default)]
pub struct Model {
    /// The name of its file, unless it came from memory.
    pub name: Option<String>,
    pub values: Vec<Value>,
    /// Each comes after those whose outputs it reads.
    pub nodes: Vec<Node>,
    /// The version of each domain of operators.
    pub operator_sets: Vec<(String, i64)>,
}

/// A tensor that nodes read or write.
#[derive(Default)]
pub struct Value {
    pub name: CString,
    pub ty: Type,
    /// The sizes that are known before a run. It is empty if not even their number is.
    pub sizes: Vec<Option<usize>>,
    pub is_constant: bool,
    /// The elements of a constant that has at most [`MOST_NUMBERS`].
    pub numbers: Option<Vec<f64>>,
    pub producer: Option<NodeId>,
    /// A node is listed once for each time that it reads the value.
    pub consumers: Vec<NodeId>,
    /// It is needed outside the graph.
    pub is_output: bool,
}

pub struct Node {
    pub operator: String,
    /// Empty for ONNX's own operators.
    pub domain: String,
    /// The operator set in which its definition last changed.
    pub version: i32,
    /// Optional ones may be absent.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    /// What its nested graphs read from this one.
    pub captured: Vec<ValueId>,
    pub attributes: Vec<(String, Attribute)>,
    /// A provider has it already.
    pub is_taken: bool,
}

pub enum Attribute {
    Integer(i64),
    Integers(Vec<i64>),
    Float(f32),
    Text(String),
    /// Of a type that no claimed operator has.
    Other,
}

impl Value {
    /// All of its sizes, if they are known. A constant's always are.
    pub fn shape(&self) -> Option<Vec<usize>> {
        self.sizes.iter().copied().collect()
    }

    /// Its size if it is a constant, and otherwise 0. A type that the plug-in does not handle is taken
    /// for f16, which is the usual one.
    pub fn constant_bytes(&self) -> usize {
        let each = if self.ty == Type::Other { 2 } else { self.ty.bytes() };
        self.shape()
            .filter(|_| self.is_constant)
            .map_or(0, |shape| each * shape.iter().product::<usize>())
    }

    /// The element of a constant that has only one.
    pub fn scalar(&self) -> Option<f64> {
        self.numbers.as_ref().filter(|numbers| numbers.len() == 1).map(|numbers| numbers[0])
    }

    /// The elements of a small constant.
    pub fn integers(&self) -> Option<Vec<i64>> {
        Some(self.numbers.as_ref()?.iter().copied().map(integer).collect())
    }
}

impl Node {
    /// Whether it is this one of ONNX's own operators, and free to be claimed.
    pub fn is(&self, operator: &str) -> bool {
        self.operator == operator && self.domain.is_empty() && !self.is_taken
    }

    pub fn input(&self, index: usize) -> Option<ValueId> {
        *self.inputs.get(index)?
    }

    pub fn output(&self, index: usize) -> Option<ValueId> {
        *self.outputs.get(index)?
    }

    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().flatten().chain(&self.captured).copied()
    }

    pub fn writes(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().copied()
    }

    pub fn integer(&self, name: &str) -> Option<i64> {
        if let Attribute::Integer(integer) = self.attribute(name)? { Some(*integer) } else { None }
    }

    pub fn flag(&self, name: &str) -> bool {
        self.integer(name).is_some_and(|integer| integer != 0)
    }

    pub fn integers(&self, name: &str) -> Option<Vec<i64>> {
        if let Attribute::Integers(list) = self.attribute(name)? {
            Some(list.clone())
        } else {
            None
        }
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        if let Attribute::Float(float) = self.attribute(name)? { Some(*float) } else { None }
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        if let Attribute::Text(text) = self.attribute(name)? { Some(text) } else { None }
    }

    fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(known, _)| known == name).map(|(_, attribute)| attribute)
    }
}

/// How many of these nodes have each operator.
pub fn count_operators<'a>(nodes: impl Iterator<Item = &'a Node>) -> BTreeMap<String, i64> {
    let mut counts = BTreeMap::new();
    nodes.for_each(|node| *counts.entry(node.operator.clone()).or_default() += 1);
    counts
}
