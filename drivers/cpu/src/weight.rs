//! The master copy of a weight.

use std::ops::Range;

use ork_driver_api::{Inline, SharedSlice, WeightSource, Workers};
use ork_tensor::WeightSpec;
use parking_lot::Mutex;

use crate::kernels::SPAN;
use crate::layout::{Layout, PANEL, pack, unpack};
use crate::memory::Memory;

/// The fewest bytes that are worth another thread.
const JOB_BYTES: usize = 64 << 10;

/// A weight in the CPU's layout, from which its source can be read back byte for byte.
///
/// The layout depends on the type and the shape alone, so any kernel set can run on it.
pub struct PackedWeight {
    spec: WeightSpec,
    panel_bytes: usize,
    memory: Memory,
}

fn panel_bytes(spec: WeightSpec) -> usize {
    with_format!(spec.ty, F => spec.k.div_ceil(F::WEIGHTS) * F::BYTES * PANEL)
}

/// Each expert starts a new panel.
pub(crate) fn packed_bytes(spec: WeightSpec) -> usize {
    spec.experts * spec.n.div_ceil(PANEL) * panel_bytes(spec)
}

/// The rows of one panel, out of a longer run.
struct PanelRows {
    /// Their place in the run, in bytes.
    source: Range<usize>,
    /// The panel's place in the packed weight.
    panel: Range<usize>,
    lanes: Range<usize>,
}

impl PackedWeight {
    /// Bytes from one panel to the next.
    pub(crate) fn panel_bytes(&self) -> usize {
        self.panel_bytes
    }

    /// The panels of one expert.
    pub(crate) fn panels(&self, expert: usize) -> &[u8] {
        let bytes = self.spec.n.div_ceil(PANEL) * self.panel_bytes;
        &self.memory[expert * bytes..][..bytes]
    }

    pub(crate) fn panel(&self, expert: usize, panel: usize) -> &[u8] {
        &self.panels(expert)[panel * self.panel_bytes..][..self.panel_bytes]
    }

    /// The columns of a span, which must exist.
    pub(crate) fn span(&self, span: usize) -> Range<usize> {
        assert!(span < self.spec.k.div_ceil(SPAN));
        span * SPAN..self.spec.k.min((span + 1) * SPAN)
    }

    /// Cuts `bytes` of rows, from row `first` on, at the edges of panels.
    fn pieces(&self, first: usize, bytes: usize) -> impl Iterator<Item = PanelRows> + use<> {
        let Self { spec, panel_bytes, .. } = *self;
        let row_bytes = spec.row_bytes();
        let end = first + bytes / row_bytes;
        assert!(
            bytes.is_multiple_of(row_bytes) && end <= spec.rows(),
            "{bytes} bytes from row {first} on are not whole rows of {spec}"
        );
        let mut next = first;
        std::iter::from_fn(move || {
            let (expert, row) = (next / spec.n, next % spec.n);
            let rows = (PANEL - row % PANEL).min(spec.n - row).min(end - next);
            let source = (next - first) * row_bytes;
            let panel = (expert * spec.n.div_ceil(PANEL) + row / PANEL) * panel_bytes;
            next += rows;
            (rows > 0).then_some(PanelRows {
                source: source..source + rows * row_bytes,
                panel: panel..panel + panel_bytes,
                lanes: row % PANEL..row % PANEL + rows,
            })
        })
    }
}

impl PartialEq for PackedWeight {
    fn eq(&self, other: &Self) -> bool {
        let bytes = ..packed_bytes(self.spec);
        self.spec == other.spec && self.memory[bytes] == other.memory[bytes]
    }
}

impl WeightSource for PackedWeight {
    fn spec(&self) -> WeightSpec {
        self.spec
    }

    fn read_rows(&self, first: usize, out: &mut [u8]) {
        let unpack: fn(&[u8], Range<usize>, &mut [u8]) =
            with_format!(self.spec.ty, F => unpack::<F>);
        for PanelRows { source, panel, lanes } in self.pieces(first, out.len()) {
            unpack(&self.memory[panel], lanes, &mut out[source]);
        }
    }
}

/// Packs a weight as its rows arrive.
pub struct Packer {
    weight: PackedWeight,
    rows: usize,
}

impl Packer {
    pub(crate) fn new(spec: WeightSpec, memory: Memory) -> Self {
        assert!(memory.len() >= packed_bytes(spec));
        Self { weight: PackedWeight { spec, panel_bytes: panel_bytes(spec), memory }, rows: 0 }
    }

    /// The weight of these blocks.
    pub(crate) fn fill(mut self, blocks: &[u8]) -> PackedWeight {
        self.push(blocks);
        self.finish()
    }

    /// Adds the next rows.
    ///
    /// # Panics
    /// If they are not whole rows, or are more than the weight has left.
    pub fn push(&mut self, rows: &[u8]) {
        self.push_shared(rows.into(), &Inline, &|_, _| {});
    }

    /// The same on several threads, for rows that may change meanwhile. `see` gets the very bytes
    /// that are packed, a few rows at a time and in any order, with the number of the first.
    pub fn push_shared(
        &mut self,
        rows: SharedSlice<u8>,
        workers: &dyn Workers,
        see: &(dyn Fn(usize, &[u8]) + Sync),
    ) {
        let (spec, first, panel_bytes) = (self.weight.spec, self.rows, self.weight.panel_bytes);
        let pack: fn(&[u8], Range<usize>, &mut [u8]) = with_format!(spec.ty, F => pack::<F>);
        let mut pieces = self.weight.pieces(first, rows.len()).peekable();
        let start = pieces.peek().map_or(0, |piece| piece.panel.start);
        let work = Mutex::new(pieces.zip(self.weight.memory[start..].chunks_mut(panel_bytes)));
        let next = || work.lock().next();
        workers.run(workers.threads().min(rows.len().div_ceil(JOB_BYTES)), &|_| {
            let mut private = Vec::new();
            while let Some((PanelRows { source, lanes, .. }, panel)) = next() {
                private.resize(source.len(), 0);
                rows.part(source.clone()).copy_to(&mut private);
                see(first + source.start / spec.row_bytes(), &private);
                pack(&private, lanes, panel);
            }
        });
        self.rows += rows.len() / spec.row_bytes();
    }

    /// The weight.
    ///
    /// # Panics
    /// If rows are missing.
    pub fn finish(self) -> PackedWeight {
        assert_eq!(self.rows, self.weight.spec.rows(), "rows are missing");
        self.weight
    }
}
