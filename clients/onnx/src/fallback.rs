//! The last resort: a partition as a model of its own, in a session on ONNX Runtime's CPU provider.
//!
//! ONNX Runtime cannot take back a node that it has handed out. But a daemon may stay away or have
//! no room, and some shapes have no graph. The session is made only when that first happens.

use std::sync::OnceLock;

use anyhow::Result;

use crate::abi::CpuSession;
use crate::model::{Attribute, Node, Value, ValueId};
use crate::partition::Run;
use crate::tensor::Tensor;

/// The version of ONNX's format from which initializers need not be listed as inputs.
const IR_VERSION: i64 = 8;

#[derive(Default)]
pub struct Fallback(OnceLock<CpuSession>);

impl Fallback {
    pub fn compute(&self, run: Run) -> Result<()> {
        let Run { partition, context } = run;
        let values = &partition.model.values;
        let bindings = |is_wanted: fn(&Value) -> bool| {
            let wanted = partition.inputs.iter().filter(|&(&value, _)| is_wanted(&values[value]));
            Vec::from_iter(wanted.map(|(&value, &index)| (values[value].name.as_c_str(), index)))
        };
        let session = match self.0.get() {
            Some(session) => session,
            None => {
                // Made outside the lock, which a forked child could otherwise find held for ever.
                let (external, threads) = (bindings(is_external), partition.settings.threads);
                let session = CpuSession::new(&model(run)?.0, context, &external, threads)?;
                self.0.get_or_init(|| session)
            }
        };
        let outputs =
            Vec::from_iter(partition.outputs.iter().map(|&it| values[it].name.as_c_str()));
        session.run(context, &bindings(|value| !value.is_constant), &outputs)
    }
}

/// Large constants go to the session by reference. Its shape inference needs the small ones inline.
fn is_external(value: &Value) -> bool {
    value.is_constant && value.numbers.is_none()
}

/// An encoded protocol buffer. The numbers of the fields below are those of `onnx.proto`.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number.to_le_bytes()[0] | 0x80);
            number >>= 7;
        }
        self.0.push(number.to_le_bytes()[0]);
    }

    fn integer(mut self, field: u64, integer: i64) -> Self {
        self.varint(field << 3);
        self.varint(integer.cast_unsigned());
        self
    }

    fn integers(self, field: u64, integers: impl IntoIterator<Item = i64>) -> Self {
        integers.into_iter().fold(self, |message, integer| message.integer(field, integer))
    }

    fn float(mut self, field: u64, float: f32) -> Self {
        self.varint(field << 3 | 5);
        self.0.extend(float.to_le_bytes());
        self
    }

    /// Text, bytes or another message.
    fn part(mut self, field: u64, part: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | 2);
        self.varint(part.as_ref().len() as u64);
        self.0.extend(part.as_ref());
        self
    }

    fn parts(self, field: u64, parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        parts.into_iter().fold(self, |message, part| message.part(field, part))
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// `ModelProto`, with its `GraphProto`.
fn model(run: Run) -> Result<Message> {
    let (model, values) = (&run.partition.model, &run.partition.model.values);
    let (constants, variables): (Vec<ValueId>, _) =
        run.partition.inputs.keys().partition(|&&value| values[value].is_constant);
    let initializers = constants.iter().map(|&it| Ok(initializer(&values[it], run.input(it)?)));
    let graph = Message::default()
        .parts(1, model.nodes.iter().map(|it| node(it, values)))
        .part(2, "partition")
        .parts(5, initializers.collect::<Result<Vec<_>>>()?)
        .parts(11, variables.iter().map(|&input| declaration(&values[input])))
        .parts(12, run.partition.outputs.iter().map(|&output| declaration(&values[output])));
    let is_used = |domain: &String| model.nodes.iter().any(|node| node.domain == *domain);
    let sets =
        model.operator_sets.iter().filter(|(domain, _)| domain.is_empty() || is_used(domain));
    let sets =
        sets.map(|(domain, version)| Message::default().part(1, domain).integer(2, *version));
    Ok(Message::default().integer(1, IR_VERSION).part(7, graph).parts(8, sets))
}

/// `NodeProto`, with an `AttributeProto` for each attribute.
fn node(node: &Node, values: &[Value]) -> Message {
    let name = |operand: &Option<ValueId>| operand.map_or(&[][..], |it| values[it].name.as_bytes());
    let attributes = node.attributes.iter().filter_map(|(name, attribute)| {
        let named = Message::default().part(1, name);
        let (message, ty) = match attribute {
            Attribute::Float(float) => (named.float(2, *float), 1),
            Attribute::Integer(integer) => (named.integer(3, *integer), 2),
            Attribute::Text(text) => (named.part(4, text), 3),
            Attribute::Integers(integers) => (named.integers(8, integers.iter().copied()), 7),
            Attribute::Other => return None,
        };
        Some(message.integer(20, ty))
    });
    Message::default()
        .parts(1, node.inputs.iter().map(name))
        .parts(2, node.outputs.iter().map(name))
        .part(4, &node.operator)
        .parts(5, attributes)
        .part(7, &node.domain)
}

/// `TensorProto`.
fn initializer(value: &Value, tensor: Tensor) -> Message {
    let sizes = tensor.shape.iter().map(|&size| size.cast_signed() as i64);
    let message = Message::default().integers(1, sizes).integer(2, tensor.ty as i64);
    let message = message.part(8, value.name.as_bytes());
    if is_external(value) {
        message.part(13, Message::default().part(1, "location").part(2, "memory")).integer(14, 1)
    } else {
        message.part(9, tensor.bytes)
    }
}

/// `ValueInfoProto`, for a tensor of any shape.
fn declaration(value: &Value) -> Message {
    let ty = Message::default().part(1, Message::default().integer(1, value.ty as i64));
    Message::default().part(1, value.name.as_bytes()).part(2, ty)
}
