//! Which weights and nodes the plug-in takes.
//!
//! ggml has one question for both: does the device support this node? The model loader asks it of a
//! *trial* node, whose weight has an empty buffer of the type that it is thinking of. The scheduler
//! asks it of every node of each new graph, so that answer never needs the daemon.

use std::iter::successors;

use crate::abi::{Node, Tensor, Usage};
use crate::buffers::{self, Kind};
use crate::notices::{Topic, left_to_ggml};
use crate::translate::weight_spec;
use crate::{plugin, session};

/// llama.cpp's name for the table that each graph starts by looking tokens up in.
const TOKEN_EMBEDDING: &str = "token_embd.weight";
/// How far a norm may be from the product that it follows. Each expert in use adds a node.
const MOST_NODES_TO_PRODUCT: usize = 24;

pub fn takes(tensor: &Tensor) -> bool {
    let node = &plugin().ggml.node(tensor, None);
    let is_on_trial = |source: &&Tensor| {
        !source.is_view() && plugin().ggml.buffer_of(source).is_some_and(|buffer| buffer.is_trial)
    };
    match tensor.sources().find(is_on_trial) {
        _ if node.is_leaf_or_view() => true,
        // `--fit` gives its KV cache an empty buffer too.
        Some(weight) if node.operator != "SET_ROWS" => takes_weight(node, weight),
        _ if plugin().settings.strict_claims => daemon_runs(node),
        _ => takes_node(node),
    }
}

fn daemon_runs(node: &Node) -> bool {
    session::target(&plugin().operators).supports(node, buffers::role)
}

/// The plug-in also takes nodes that it will give to ggml's CPU code. If it declined them, llama.cpp
/// would switch fused operators off for the whole model, and ggml would abort on a write to the KV
/// cache, or copy operands out for every graph.
fn takes_node(node: &Node) -> bool {
    // llama.cpp probes for attention with a list of cells, and does without if that is declined.
    let is_optional = node.operator == "FLASH_ATTN_EXT" && node.tensor.source(5).is_some();
    let stays_with_ggml =
        has_foreign_weight(node) || is_norm_of_foreign_product(node) || is_optional;
    !stays_with_ggml && (plugin().cpu.supports(node.tensor) || daemon_runs(node))
}

/// Whether a product's weight is in another backend's buffer. ggml would copy it in for every graph.
fn has_foreign_weight(node: &Node) -> bool {
    let buffer = || plugin().ggml.buffer_of(node.tensor.source(0)?);
    node.is_product()
        && buffer().is_some_and(|buffer| {
            buffer.usage == Usage::Weights && plugin().objects.kind(buffer.buffer_type).is_none()
        })
}

/// llama.cpp gives every norm to its layer's device, if that takes it. Between products that ggml
/// computes, each would be a call of its own, which takes far longer than the norm. One that
/// writes to the plug-in's own memory is still taken, since ggml aborts if that is declined.
fn is_norm_of_foreign_product(node: &Node) -> bool {
    let earlier = successors(node.tensor.source(0), |tensor| tensor.source(0));
    let mut earlier = earlier.take(MOST_NODES_TO_PRODUCT).map(|it| plugin().ggml.node(it, None));
    matches!(node.operator, "RMS_NORM" | "NORM")
        && buffers::kind_of(node.tensor).is_none()
        && earlier.find(Node::is_product).is_some_and(|product| has_foreign_weight(&product))
}

fn takes_weight(trial: &Node, weight: &Tensor) -> bool {
    // The loader tries a matrix's `.scale` vector as if it were the matrix.
    let is_vector = weight.ne[1..] == [1; 3];
    let is_matrix = trial.is_product() && !is_vector;
    match buffers::kind_of(weight) {
        Some(Kind::Weights) => is_matrix && takes_matrix(weight),
        Some(Kind::Device) => {
            !is_matrix
                && plugin().session().allowance.took_last_matrix()
                && (is_vector || daemon_runs(trial))
        }
        // The loader moves this one to the mapped file, if there is one. Otherwise it is the only
        // way to keep an embedding that is also the output matrix from being held twice.
        Some(Kind::Host) => trial.operator == "GET_ROWS" && weight.name() == TOKEN_EMBEDDING,
        None => false,
    }
}

fn takes_matrix(weight: &Tensor) -> bool {
    let (mut session, name) = (plugin().session(), weight.name());
    let spec = weight_spec(weight).map_err(|reason| (Topic::Weight, reason));
    let promised = spec
        .and_then(|spec| session.promise(&name, spec).map_err(|reason| (Topic::Memory, reason)));
    session.allowance.note_matrix(promised.is_ok());
    promised
        .map_err(|(topic, reason)| left_to_ggml(topic, format_args!("{name:?}"), reason))
        .is_ok()
}
