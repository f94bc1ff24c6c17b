//! `ggml_cgraph`. What a backend is given is a *split*: consecutive nodes of the program's graph.

use std::ffi::c_int;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Range;
use std::slice;

use super::{Ggml, Handle, Tensor};

/// The fields that every known version has. From ggml 0.10 a `u64` follows: the graph's number.
#[repr(C)]
struct Fields<'graph> {
    capacity: c_int,
    node_count: u32,
    leaf_count: c_int,
    nodes: *const &'graph Tensor,
    gradients_and_leaves: [Handle; 3],
    use_counts: *const u32,
    slots: usize,
    used_slots: *const u32,
    keys: *const *const Tensor,
    order: c_int,
}

/// A split, or the end of one.
#[derive(Clone, Copy)]
pub struct Graph<'graph> {
    ggml: &'graph Ggml,
    tensors: &'graph [&'graph Tensor],
    /// The same number means the same nodes at the same addresses. There is none under an
    /// evaluation callback, in a direct call, or before ggml 0.10.
    pub number: Option<u64>,
    whole: TensorSet<'graph>,
}

/// ggml's hash set of the whole graph's tensors, with linear probing. It may be empty.
#[derive(Clone, Copy, Default)]
struct TensorSet<'graph> {
    slots: usize,
    /// A bit for each slot.
    used: &'graph [u32],
    /// These two are by slot, and hold nothing where it is unused.
    entries: Option<(*const *const Tensor, *const u32)>,
}

/// A tensor, and what its graph says of it.
#[derive(Clone, Copy)]
pub struct Node<'graph> {
    pub tensor: &'graph Tensor,
    /// ggml's name for its operator.
    pub operator: &'static str,
    /// How often it is a source in the whole graph, if ggml says.
    pub uses: Option<u32>,
    /// Whether it is on a branch that the graph takes.
    pub is_taken: bool,
}

impl Node<'_> {
    /// Whether it only names memory.
    pub fn is_leaf_or_view(&self) -> bool {
        matches!(self.operator, "NONE" | "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
    }

    pub fn is_product(&self) -> bool {
        matches!(self.operator, "MUL_MAT" | "MUL_MAT_ID")
    }

    /// Whether there is anything to compute.
    pub fn has_work(&self) -> bool {
        self.is_taken && !self.is_leaf_or_view() && !self.tensor.is_empty()
    }
}

impl<'graph> Graph<'graph> {
    /// # Safety
    /// `graph` must be a graph of `ggml`'s that stays as it is for `'graph`.
    pub unsafe fn new(ggml: &'graph Ggml, graph: Handle) -> Self {
        let fields = graph.cast::<Fields>();
        // SAFETY: the caller's promise. Each array has the length that its neighbour gives.
        unsafe {
            let Fields { node_count, nodes, use_counts, slots, used_slots, keys, .. } = *fields;
            let number = ggml.numbers_graphs.then(|| fields.add(1).cast::<u64>().read());
            let whole = match slots == 0 || use_counts.is_null() {
                true => TensorSet::default(),
                false => TensorSet {
                    slots,
                    used: slice::from_raw_parts(used_slots, slots.div_ceil(32)),
                    entries: Some((keys, use_counts)),
                },
            };
            let tensors = if node_count == 0 {
                &[]
            } else {
                slice::from_raw_parts(nodes, node_count as usize)
            };
            Self { ggml, tensors, number: number.filter(|&number| number != 0), whole }
        }
    }

    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Some of its nodes.
    pub fn part(self, range: Range<usize>) -> Self {
        Self { tensors: &self.tensors[range], number: None, ..self }
    }

    pub fn nodes(self) -> impl Iterator<Item = Node<'graph>> {
        self.tensors.iter().map(move |tensor| self.ggml.node(tensor, self.whole.uses(tensor)))
    }

    /// The nodes and leaves of the program's whole graph, in no order.
    pub fn whole(self) -> impl Iterator<Item = Node<'graph>> {
        let entries = (0..self.whole.slots).filter_map(move |slot| self.whole.entry(slot));
        entries.map(move |(tensor, uses)| self.ggml.node(tensor, Some(uses)))
    }

    /// A hash of the nodes, their operands and their addresses, which a rebuilt graph shares.
    pub fn fingerprint(self) -> u64 {
        let mut hasher = foldhash::quality::FixedState::default().build_hasher();
        for tensor in self.tensors {
            tensor.describe(&mut hasher);
            self.whole.uses(tensor).hash(&mut hasher);
        }
        self.number.is_some().hash(&mut hasher);
        hasher.finish()
    }
}

impl<'graph> TensorSet<'graph> {
    fn entry(&self, slot: usize) -> Option<(&'graph Tensor, u32)> {
        let (keys, counts) =
            self.entries.filter(|_| self.used[slot / 32] >> (slot % 32) & 1 != 0)?;
        // SAFETY: a used slot has a live tensor and a count.
        Some(unsafe { (&**keys.add(slot), *counts.add(slot)) })
    }

    fn uses(&self, tensor: &Tensor) -> Option<u32> {
        let first = (tensor.id() >> 4).checked_rem(self.slots)?;
        let mut probes = (first..self.slots).chain(0..first).map_while(|slot| self.entry(slot));
        probes.find(|(key, _)| key.id() == tensor.id()).map(|(_, uses)| uses)
    }
}

impl Ggml {
    /// A tensor as a node of a graph that has `uses` readers of it.
    pub fn node<'graph>(&self, tensor: &'graph Tensor, uses: Option<u32>) -> Node<'graph> {
        let is_taken = tensor.is_marked_for_compute() || !self.marks_nodes_for_compute;
        Node { tensor, operator: self.operator(tensor), uses, is_taken }
    }
}
