//! The operands of attention, and where their rows are.

use std::ops::Range;

use ork_driver_api::Tensor;
use ork_graph::{Attention, DataType, Layout};

use crate::Kernels;
use crate::ahead::Ahead;
use crate::fp16::{self, Fp16};
use crate::rows::{RowList, Rows, bytes_of};

/// The queries of one job: some heads of some tokens. They are numbered by token, and then by head.
#[derive(Clone)]
pub struct Block {
    pub stream: usize,
    pub tokens: Range<usize>,
    pub heads: Range<usize>,
}

impl Block {
    pub fn queries(&self) -> usize {
        self.tokens.len() * self.heads.len()
    }

    /// A query's token and head. Lanes past the last query repeat it.
    pub fn locate(&self, query: usize) -> (usize, usize) {
        let query = query.min(self.queries() - 1);
        (self.tokens.start + query / self.heads.len(), self.heads.start + query % self.heads.len())
    }
}

/// A checked node. Its methods check the positions that they are given, and so are safe.
pub struct Node<'a> {
    parameters: Attention,
    q: Tensor<'a>,
    mask: Option<Tensor<'a>>,
    sinks: Option<Tensor<'a>>,
    output: Tensor<'a>,
    pub keys: Cache<'a>,
    pub values: Cache<'a>,
    pub cells: usize,
    pub tokens: usize,
    pub heads: usize,
    pub streams: usize,
}

impl<'a> Node<'a> {
    /// # Safety
    /// As [`Kernels::run`](crate::Kernels::run).
    pub unsafe fn new(parameters: Attention, inputs: &[Tensor<'a>], output: &Tensor<'a>) -> Self {
        let (mask, sinks) = parameters.softmax.mask_and_sinks(&inputs[3..]);
        let [_, tokens, heads, streams] = inputs[0].layout().sizes;
        let [_, cells, cache_heads, cache_streams] = inputs[1].layout().sizes;
        let cache =
            |tensor| Cache { tensor, sharing: [heads / cache_heads, streams / cache_streams] };
        Self {
            parameters,
            q: inputs[0],
            mask: mask.copied(),
            sinks: sinks.copied(),
            output: *output,
            keys: cache(inputs[1]),
            values: cache(inputs[2]),
            cells,
            tokens,
            heads,
            streams,
        }
    }

    /// The number of neighbouring heads that have the same keys, values and mask.
    pub fn heads_alike(&self) -> usize {
        if self.mask_varies_by_head() { 1 } else { self.keys.sharing[0] }
    }

    pub fn mask_varies_by_head(&self) -> bool {
        self.mask.is_some_and(|mask| mask.layout().sizes[2] > 1)
    }

    /// The soft cap, if there is one.
    pub fn cap(&self) -> Option<f32> {
        Some(self.parameters.cap).filter(|&cap| cap != 0.0)
    }

    pub fn scale(&self) -> f32 {
        self.parameters.softmax.scale
    }

    pub fn slope(&self, head: usize) -> f32 {
        self.parameters.softmax.slope(head, self.heads)
    }

    pub fn sink(&self, head: usize) -> Option<f32> {
        assert!(head < self.heads);
        // SAFETY: there is a sink for each head.
        self.sinks.map(|sinks| unsafe { sinks.row_at([0; 3]).cast::<f32>().add(head).read() })
    }

    /// Some queries of a block.
    pub fn queries<'l>(
        &'l self,
        list: &'l mut RowList,
        block: &Block,
        queries: Range<usize>,
    ) -> Rows<'l> {
        self.check(block);
        let start = |query| {
            let (token, head) = block.locate(query);
            self.q.row_at([token, head, block.stream])
        };
        // SAFETY: the block is within the node.
        unsafe { list.fill(DataType::F32, self.keys.len(), queries.map(start)) }
    }

    /// The mask over some cells, if there is one, for some tokens of a block's first head.
    pub fn mask<'l>(
        &'l self,
        list: &'l mut RowList,
        block: &Block,
        tokens: impl Iterator<Item = usize>,
        cells: Range<usize>,
    ) -> Option<Rows<'l>> {
        let (first, stride) = self.mask_plane(block)?;
        let starts = tokens.map(|token| first.wrapping_add(token.min(self.tokens - 1) * stride));
        // SAFETY: each position is within the mask.
        Some(unsafe { list.fill(DataType::F16, self.cells, starts) }.columns(cells))
    }

    /// The same part of the mask, to be prefetched.
    pub fn mask_ahead(&self, block: &Block, tokens: Range<usize>, cells: Range<usize>) -> Ahead {
        self.mask_plane(block).map_or(Ahead::NOTHING, |(first, stride)| Ahead {
            start: first.wrapping_add(tokens.start * stride + 2 * cells.start),
            stride,
            rows: tokens.len(),
            bytes: 2 * cells.len(),
        })
    }

    /// The first token's row of the mask, and the bytes to the next one's.
    fn mask_plane(&self, block: &Block) -> Option<(*mut u8, usize)> {
        let mask = self.mask.as_ref()?;
        let Layout { sizes: [_, tokens, heads, streams], strides, .. } = *mask.layout();
        let first = mask.row_at([0, block.heads.start % heads, block.stream % streams]);
        Some((first, if tokens > 1 { strides[1] } else { 0 }))
    }

    /// Writes one query's result, which is the start of `row`.
    pub fn write(&self, block: &Block, query: usize, row: &[f32]) {
        self.check(block);
        let ((token, head), row) = (block.locate(query), &row[..self.values.len()]);
        let to = self.output.row_at([head, token, block.stream]).cast::<f32>();
        // SAFETY: the block is within the node, and no other has this query.
        unsafe { to.copy_from_nonoverlapping(row.as_ptr(), row.len()) };
    }

    fn check(&self, Block { stream, tokens, heads }: &Block) {
        assert!(*stream < self.streams && tokens.end <= self.tokens && heads.end <= self.heads);
    }
}

/// The keys, or the values. Heads and streams are numbered as the queries' are.
pub struct Cache<'a> {
    tensor: Tensor<'a>,
    /// The queries' heads to one of the cache's, and the same for streams.
    sharing: [usize; 2],
}

impl Cache<'_> {
    /// The elements in a row.
    pub fn len(&self) -> usize {
        self.tensor.layout().sizes[0]
    }

    /// The bytes in a row.
    pub fn bytes(&self) -> usize {
        bytes_of(self.tensor.layout().ty, self.len())
    }

    /// The set's fp16 arithmetic, if it has that and these rows suit it.
    pub fn fp16(&self, kernels: &Kernels) -> Option<&'static dyn Fp16> {
        kernels.fp16.filter(|_| fp16::suits(self.tensor.layout().ty, self.len()))
    }

    fn position(&self, cell: usize, head: usize, stream: usize) -> [usize; 3] {
        [cell, head / self.sharing[0], stream / self.sharing[1]]
    }

    /// The rows of some cells of a stream.
    #[inline]
    pub fn cells<'l>(
        &'l self,
        list: &'l mut RowList,
        cells: impl Iterator<Item = usize>,
        stream: usize,
    ) -> Cells<'l> {
        let (layout, position) = (self.tensor.layout(), self.position(0, 0, stream));
        assert!(position[2] < layout.sizes[3]);
        let (first, last) = (self.tensor.row_at(position), layout.sizes[1] - 1);
        let starts = cells.map(|cell| first.wrapping_add(cell.min(last) * layout.strides[1]));
        // SAFETY: each position is within the cache.
        Cells { cache: self, first_head: unsafe { list.fill(layout.ty, self.len(), starts) } }
    }

    /// One head's rows for some cells, to be prefetched.
    pub fn ahead(&self, cells: Range<usize>, head: usize, stream: usize) -> Ahead {
        if cells.is_empty() {
            return Ahead::NOTHING;
        }
        Ahead {
            start: self.tensor.row_at(self.position(cells.start, head, stream)),
            stride: self.tensor.layout().strides[1],
            rows: cells.len(),
            bytes: self.bytes(),
        }
    }
}

/// Some cells of a cache. One list of them serves every head.
pub struct Cells<'a> {
    cache: &'a Cache<'a>,
    first_head: Rows<'a>,
}

impl<'a> Cells<'a> {
    pub fn of_head(&self, head: usize) -> Rows<'a> {
        let (layout, head) = (self.cache.tensor.layout(), head / self.cache.sharing[0]);
        assert!(head < layout.sizes[2]);
        // SAFETY: the cache has that head.
        unsafe { self.first_head.shifted(head * layout.strides[2]) }
    }
}
