//! Attention on an accelerator.

use std::ptr::NonNull;
use std::slice;
use std::time::Duration;

use half::f16;
use ork_graph::{Attention, DataType};

use crate::{Decline, Fault, Host, SharedSlice, Tensor};

/// A device that has attention.
pub trait Attends {
    /// Chooses a tactic and estimates its cost, from the operands' sizes alone.
    fn plan_attention(&self, task: &AttentionTask) -> Result<AttentionPlan, Decline>;

    /// Runs a task that it has planned, and returns the device's time. The device itself never
    /// writes to the output, so any fault leaves the task fit to be run elsewhere.
    fn attend(&self, task: &AttentionTask, host: &Host) -> Result<Duration, Fault>;
}

/// How a driver would run attention.
#[derive(Clone, Copy, Debug)]
pub struct AttentionPlan {
    /// The tactic's name, which clients see.
    pub tactic: &'static str,
    /// Estimated wall time, with the host's work.
    pub cost: Duration,
}

/// A node of [`Attention`]. Its methods check the positions that they are given.
pub struct AttentionTask<'a> {
    /// The scale, the cap and ALiBi.
    pub parameters: Attention,
    /// The keys.
    pub keys: Cache<'a>,
    /// The values.
    pub values: Cache<'a>,
    queries: Tensor<'a>,
    mask: Option<Tensor<'a>>,
    sinks: Option<Tensor<'a>>,
    output: Tensor<'a>,
}

/// The keys, or the values.
#[derive(Clone, Copy)]
pub struct Cache<'a> {
    tensor: Tensor<'a>,
    /// The queries' streams to one of the cache's.
    sharing: usize,
}

impl<'a> AttentionTask<'a> {
    /// The task of a node with these operands.
    ///
    /// # Safety
    /// The node has passed [`ork_graph::check::node`], and all rows of its tensors are valid.
    pub unsafe fn new(parameters: Attention, inputs: &[Tensor<'a>], output: &Tensor<'a>) -> Self {
        let (mask, sinks) = parameters.softmax.mask_and_sinks(&inputs[3..]);
        let sharing = inputs[0].layout().sizes[3] / inputs[1].layout().sizes[3];
        let [keys, values] = [inputs[1], inputs[2]].map(|tensor| Cache { tensor, sharing });
        let (queries, mask, sinks) = (inputs[0], mask.copied(), sinks.copied());
        Self { parameters, keys, values, queries, mask, sinks, output: *output }
    }

    /// The tokens in each stream.
    pub fn tokens(&self) -> usize {
        self.queries.layout().sizes[1]
    }

    /// The queries' heads.
    pub fn heads(&self) -> usize {
        self.queries.layout().sizes[2]
    }

    /// The queries' streams.
    pub fn streams(&self) -> usize {
        self.queries.layout().sizes[3]
    }

    /// The cells in each stream.
    pub fn cells(&self) -> usize {
        self.keys.tensor.layout().sizes[1]
    }

    /// The cache's heads.
    pub fn cache_heads(&self) -> usize {
        self.keys.tensor.layout().sizes[2]
    }

    /// Whether heads have masks of their own.
    pub fn mask_varies_by_head(&self) -> bool {
        self.mask.is_some_and(|mask| mask.layout().sizes[2] > 1)
    }

    /// One query.
    pub fn query(&self, token: usize, head: usize, stream: usize) -> SharedSlice<'a, f32> {
        // SAFETY: queries are dense rows of f32.
        unsafe {
            SharedSlice::from_raw(row(&self.queries, [token, head, stream]), self.keys.size())
        }
    }

    /// What the first head's mask adds to each cell, if there is a mask.
    pub fn mask(&self, token: usize, stream: usize) -> Option<SharedSlice<'a, f16>> {
        let mask = self.mask.as_ref()?;
        let [cells, tokens, _, streams] = mask.layout().sizes;
        // SAFETY: a mask is dense rows of f16.
        Some(unsafe {
            SharedSlice::from_raw(row(mask, [token % tokens, 0, stream % streams]), cells)
        })
    }

    /// A head's sink, if there are sinks.
    pub fn sink(&self, head: usize) -> Option<f32> {
        // SAFETY: the sinks are one dense row of f32.
        let sinks =
            unsafe { SharedSlice::from_raw(row(self.sinks.as_ref()?, [0; 3]), self.heads()) };
        sinks.part(head..head + 1).values().next()
    }

    /// One query's result.
    ///
    /// # Safety
    /// As [`Output::segment_mut`](crate::Output::segment_mut).
    #[allow(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    pub unsafe fn result(&self, token: usize, head: usize, stream: usize) -> &mut [f32] {
        let start = row(&self.output, [head, token, stream]).as_ptr();
        // SAFETY: results are dense rows of f32, and the caller vouches for exclusive use.
        unsafe { slice::from_raw_parts_mut(start, self.values.size()) }
    }

    /// Roughly the share of the cells that a token sees, from a sample of the mask.
    pub fn visible_share(&self) -> f64 {
        const TOKENS: usize = 8;
        const CELLS: usize = 64;
        let middle = |part: usize, parts: usize, all: usize| (2 * part + 1) * all / (2 * parts);
        let visible = |part: usize| {
            let Some(mask) = self.mask(middle(part, TOKENS, self.tokens()), 0) else {
                return CELLS;
            };
            let cells = (0..CELLS).map(|part| middle(part, CELLS, mask.len()));
            let biases = cells.flat_map(|cell| mask.part(cell..cell + 1).values());
            biases.filter(|&bias| bias != f16::NEG_INFINITY).count()
        };
        (0..TOKENS).map(visible).sum::<usize>() as f64 / (TOKENS * CELLS) as f64
    }
}

impl<'a> Cache<'a> {
    /// The elements' type.
    pub fn ty(&self) -> DataType {
        self.tensor.layout().ty
    }

    /// The elements in a row.
    pub fn size(&self) -> usize {
        self.tensor.layout().sizes[0]
    }

    /// The bytes in a row.
    pub fn row_bytes(&self) -> usize {
        self.size() / self.ty().block_elements() * self.ty().block_bytes()
    }

    /// One cell of one of the cache's heads, for one of the queries' streams.
    pub fn row(&self, cell: usize, head: usize, stream: usize) -> SharedSlice<'a, u8> {
        let start = row(&self.tensor, [cell, head, stream / self.sharing]);
        // SAFETY: a cache has dense rows.
        unsafe { SharedSlice::from_raw(start, self.row_bytes()) }
    }
}

/// The start of a row, which must exist.
#[inline]
fn row<T>(tensor: &Tensor, position: [usize; 3]) -> NonNull<T> {
    assert!(position.iter().zip(&tensor.layout().sizes[1..]).all(|(index, size)| index < size));
    NonNull::new(tensor.row_at(position).cast()).expect("the row is valid")
}
