//! `ggml_tensor`, which is the same in every known layout.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use super::Handle;

/// The operators that the plug-in tells apart. Their numbers differ between versions of ggml.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// A leaf or a view: nothing to compute.
    Nothing,
    MulMat,
    MulMatId,
    Other,
}

/// A tensor, which is also the graph node that computes it. Only ggml makes these.
#[repr(C)]
pub struct Tensor {
    pub ty: u32,
    pub buffer: Handle,
    /// Sizes, fastest first. ggml keeps them as non-negative `int64_t`.
    pub ne: [usize; 4],
    /// Strides, in bytes.
    pub nb: [usize; 4],
    pub op: u32,
    pub op_params: [i32; 16],
    flags: i32,
    sources: [Option<NonNull<Tensor>>; 10],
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

    /// The operand at `index`.
    pub fn source(&self, index: usize) -> Option<&Self> {
        // SAFETY: ggml keeps a node's operands alive as long as the node.
        self.sources[index].map(|source| unsafe { source.as_ref() })
    }

    /// The tensor whose memory this one views, or itself.
    pub fn owner(&self) -> &Self {
        // SAFETY: ggml keeps a viewed tensor alive as long as its views.
        self.viewed.map_or(self, |owner| unsafe { owner.as_ref() })
    }

    /// Where this tensor starts in [`Tensor::owner`], in bytes.
    pub fn offset_in_owner(&self) -> usize {
        self.view_offset
    }

    pub fn name(&self) -> String {
        CStr::from_bytes_until_nul(&self.name).unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn is_empty(&self) -> bool {
        self.ne.contains(&0)
    }

    /// Whether the program reads this node once the graph has run.
    pub fn is_graph_output(&self) -> bool {
        self.flags & 2 != 0
    }

    /// Whether the node is on a branch that the graph takes. Old versions never say so.
    pub(super) fn is_marked_for_compute(&self) -> bool {
        self.flags & 16 != 0
    }
}
