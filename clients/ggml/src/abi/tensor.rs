//! `ggml_tensor`, which is the same in every known layout.

use std::ffi::{CStr, c_void};
use std::hash::{Hash, Hasher};
use std::ptr::{self, NonNull, null, null_mut};

use ork_client::graph::Layout;

use super::Handle;

const INPUT: i32 = 1;
const OUTPUT: i32 = 2;
const COMPUTE: i32 = 16;

/// A tensor, which is also the graph node that computes it.
#[repr(C)]
pub struct Tensor {
    pub ty: u32,
    pub(super) buffer: Handle,
    /// Sizes, fastest first. ggml keeps them as non-negative `int64_t`.
    pub ne: [usize; 4],
    /// Strides, in bytes.
    pub nb: [usize; 4],
    op: u32,
    pub op_params: [i32; 16],
    flags: i32,
    pub(super) sources: [Option<NonNull<Tensor>>; 10],
    viewed: Option<NonNull<Tensor>>,
    view_offset: usize,
    pub data: *mut u8,
    name: [u8; 64],
    extra: *mut c_void,
    padding: [u8; 8],
}

const _: () = assert!(size_of::<Tensor>() == 336, "the plug-in needs a 64-bit target");

impl Tensor {
    /// `ggml_tensor_overhead()` in a ggml whose tensors are this structure.
    pub const OVERHEAD: usize = 368;

    /// The operand at `index`. Optional operands leave gaps.
    pub fn source(&self, index: usize) -> Option<&Self> {
        // SAFETY: ggml keeps a node's operands alive as long as the node.
        self.sources[index].map(|source| unsafe { source.as_ref() })
    }

    /// The operands from `first` on.
    pub fn sources_from(&self, first: usize) -> impl Iterator<Item = &Self> {
        (first..self.sources.len()).filter_map(|index| self.source(index))
    }

    pub fn sources(&self) -> impl Iterator<Item = &Self> {
        self.sources_from(0)
    }

    /// The tensor whose memory this one views, or itself.
    pub fn owner(&self) -> &Self {
        // SAFETY: ggml keeps a viewed tensor alive as long as its views.
        self.viewed.map_or(self, |owner| unsafe { owner.as_ref() })
    }

    /// Whether its memory is another tensor's. So is that of a node that works in place.
    pub fn is_view(&self) -> bool {
        self.viewed.is_some()
    }

    /// What tells it from every other live tensor. Their data may be at the same address.
    pub fn id(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Where its data starts.
    pub fn address(&self) -> usize {
        self.data.expose_provenance()
    }

    pub fn name(&self) -> String {
        CStr::from_bytes_until_nul(&self.name).unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn is_empty(&self) -> bool {
        self.ne.contains(&0)
    }

    /// Whether no node computes it. `GGML_OP_NONE` is 0 in every version.
    pub fn is_leaf(&self) -> bool {
        self.op == 0
    }

    /// Whether the program fills it before each run of the graph.
    pub fn is_graph_input(&self) -> bool {
        self.flags & INPUT != 0
    }

    /// Whether the program reads it once the graph has run.
    pub fn is_graph_output(&self) -> bool {
        self.flags & OUTPUT != 0
    }

    pub(super) fn is_marked_for_compute(&self) -> bool {
        self.flags & COMPUTE != 0
    }

    /// Hashes all that a node's translation depends on.
    pub(super) fn describe(&self, hasher: &mut impl Hasher) {
        (self.op, self.op_params, self.flags).hash(hasher);
        self.describe_memory(hasher);
        for (index, source) in (0..self.sources.len()).filter_map(|i| Some((i, self.source(i)?))) {
            (index, source.flags).hash(hasher);
            source.describe_memory(hasher);
        }
    }

    fn describe_memory(&self, hasher: &mut impl Hasher) {
        let ([a, b, c, d], [e, f, g, h]) = (self.ne, self.nb);
        let (id, owner, ty) = (self.id(), self.owner().id(), self.ty as usize);
        [id, owner, ty, self.address(), a, b, c, d, e, f, g, h].hash(hasher);
    }

    /// The same memory with other sizes and strides, to ask about.
    pub fn with_layout(&self, Layout { sizes, strides, .. }: Layout) -> Self {
        Self { ne: sizes, nb: strides, ..*self }
    }

    /// The same node, as a value of the plug-in's own.
    pub(super) fn duplicate(&self) -> Self {
        Self { ..*self }
    }

    /// A leaf of the same type and shape, which has no memory yet.
    pub(super) fn unplaced(&self) -> Self {
        let (buffer, data, extra) = (null(), null_mut(), null_mut());
        Self { buffer, data, extra, op: 0, sources: [None; 10], viewed: None, ..*self }
    }
}

#[cfg(test)]
impl Tensor {
    /// A tensor for a test, which lasts as long as the process. It is a leaf if it has no sources.
    pub fn example(
        layout: (u32, [usize; 4], [usize; 4]),
        address: usize,
        sources: &[&'static Self],
        viewed: Option<&'static Self>,
    ) -> &'static mut Self {
        let (ty, ne, nb) = layout;
        Box::leak(Box::new(Self {
            ty,
            buffer: null(),
            ne,
            nb,
            op: u32::from(!sources.is_empty()),
            op_params: [0; 16],
            flags: 0,
            sources: std::array::from_fn(|index| sources.get(index).copied().map(NonNull::from)),
            viewed: viewed.map(|viewed| viewed.owner().into()),
            view_offset: 0,
            data: ptr::without_provenance_mut(address),
            name: [0; 64],
            extra: null_mut(),
            padding: [0; 8],
        }))
    }

    pub fn mark_as_output(&mut self) {
        self.flags |= OUTPUT;
    }
}
