//! The addresses of a program's views during one run.
//!
//! A view names a region or a temporary, and holds no address: a region may be released between runs, and the
//! arena may move. A temporary that has been fused away has no fixed place at all, and lies in the scratch memory
//! of whichever thread has its rows.

use std::cell::RefCell;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::thread::LocalKey;

use ork_driver_api::{DmaBufRange, Layout, Tensor};
use ork_graph::{DataType, MAX_INPUTS, Memory, View};
use ork_planner::Slot;

use super::arena::Arena;
use crate::mapping::Mapping;
use crate::session::program::Program;
use crate::session::region::Region;

pub struct Bindings<'r> {
    program: &'r Program,
    /// In the order of the program's.
    regions: Vec<BoundRegion<'r>>,
    arena: *mut u8,
}

struct BoundRegion<'r> {
    start: *mut u8,
    dma_buf: Option<DmaBufRange<'r>>,
    mapping: &'r Arc<Mapping>,
}

// SAFETY: it only computes addresses. Whoever goes through one vouches for that.
unsafe impl Sync for Bindings<'_> {}

/// A thread's memory for the slots of some consecutive units.
#[derive(Clone, Copy)]
pub struct Scratch {
    pub start: *mut u8,
    pub first_unit: usize,
    pub units: usize,
}

/// Where the temporaries are that are fused away. By default, all are stored.
#[derive(Clone, Copy, Default)]
pub struct Fusion {
    /// For those that pass within a chain.
    pub chain: Option<Scratch>,
    /// The chain's X is multiplied row by row, so it need not be stored either.
    pub is_source: bool,
    /// For the results of the products before the chain.
    pub results: Option<Scratch>,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct CacheLine(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

impl Scratch {
    /// Lends `work` some of a thread's memory, with room for some units of `unit_bytes` each.
    pub fn lend<T>(
        memory: &'static LocalKey<RefCell<Vec<CacheLine>>>,
        units: &Range<usize>,
        unit_bytes: usize,
        work: impl FnOnce(Self) -> T,
    ) -> T {
        memory.with_borrow_mut(|memory| {
            let lines = (units.len() * unit_bytes).div_ceil(size_of::<CacheLine>());
            memory.resize(lines.max(memory.len()), CacheLine([0; 64]));
            work(Self {
                start: memory.as_mut_ptr().cast(),
                first_unit: units.start,
                units: units.len(),
            })
        })
    }

    /// Where a temporary would start, if all its units were here.
    fn start_of(self, Slot { offset, unit_bytes }: Slot) -> *mut u8 {
        self.start.wrapping_add(self.units * offset).wrapping_sub(self.first_unit * unit_bytes)
    }
}

impl<'r> Bindings<'r> {
    pub fn new(program: &'r Program, regions: &[&'r Region], arena: &'r Arena) -> Self {
        assert!(arena.size() >= program.plan.arena_bytes && regions.len() == program.regions.len());
        let bind = |region: &&'r Region| BoundRegion {
            start: region.start_of(&(0..0)).as_ptr(),
            dma_buf: region.dma_buf_at(0),
            mapping: region.mapping(),
        };
        Self { program, regions: regions.iter().map(bind).collect(), arena: arena.start() }
    }

    fn region(&self, view: &View) -> Option<&BoundRegion<'r>> {
        let Memory::Region(id) = view.memory else { return None };
        Some(&self.regions[self.program.regions.partition_point(|&(other, _)| other < id)])
    }

    /// The client's memory in which a view lies, unless it is a temporary.
    pub fn mapping(&self, view: &View) -> Option<Arc<Mapping>> {
        self.region(view).map(|region| Arc::clone(region.mapping))
    }

    /// The view's slot, if its temporary is fused away.
    pub fn slot(&self, view: &View, is_source: bool) -> Option<Slot> {
        let Memory::Temporary(index) = view.memory else { return None };
        let place = self.program.plan.places[index];
        place.slot.filter(|_| is_source || place.arena.is_none())
    }

    /// The same for a product's result, if the next step can take it row by row.
    pub fn result_slot(&self, view: &View) -> Option<Slot> {
        let Memory::Temporary(index) = view.memory else { return None };
        self.program.plan.places[index].result_slot
    }

    /// A view of a temporary that is fused away is valid only for the units in its scratch.
    #[inline]
    pub fn tensor(&self, view: &View, fusion: &Fusion) -> Tensor<'r> {
        let in_chain =
            fusion.chain.and_then(|it| Some(it.start_of(self.slot(view, fusion.is_source)?)));
        let fused = in_chain.or_else(|| Some(fusion.results?.start_of(self.result_slot(view)?)));
        let start = match (view.memory, fused) {
            (_, Some(start)) => start,
            (Memory::Temporary(index), None) => {
                let offset = self.program.plan.places[index].arena;
                self.arena
                    .wrapping_add(offset.expect("a temporary without a slot lies in the arena"))
            }
            (Memory::Region(_), None) => self.region(view).expect("it is a region").start,
        };
        Tensor::new(start.wrapping_add(view.offset), view.layout)
    }

    /// Lends a node's inputs and output. Its indices, if it has any, are the private copy in `ids`.
    #[inline]
    pub fn with_operands<T>(
        &self,
        index: usize,
        ids: &[i32],
        fusion: &Fusion,
        work: impl FnOnce(&[Tensor<'r>], &Tensor<'r>) -> T,
    ) -> T {
        let node = &self.program.graph.nodes[index];
        let output = self.tensor(&node.output, fusion);
        let mut inputs = [output; MAX_INPUTS];
        inputs
            .iter_mut()
            .zip(&node.inputs)
            .for_each(|(input, view)| *input = self.tensor(view, fusion));
        if let Some(input) = node.operator.index_input() {
            let layout = ork_graph::Layout::dense(DataType::I32, &node.inputs[input].layout.sizes);
            inputs[input] = Tensor::new(ids.as_ptr().cast_mut().cast(), layout);
        }
        work(&inputs[..node.inputs.len()], &output)
    }

    /// Evenly spaced rows of a product's operand, as the parts of a driver's matrix.
    pub fn matrix(
        &self,
        view: &View,
        rows: Range<usize>,
        fusion: &Fusion,
    ) -> (NonNull<u8>, Layout, Option<DmaBufRange<'r>>) {
        let (layout, columns) = (&view.layout, view.layout.sizes[0]);
        let element = layout.ty.element().expect("a product's types are checked");
        let position = layout.row_position(rows.start);
        let stride = match layout.row_stride() {
            Some(stride) => stride,
            None if rows.len() == 1 => columns * element.bytes(),
            None => layout.strides[1],
        };
        let start =
            NonNull::new(self.tensor(view, fusion).row_at(position)).expect("the row exists");
        let offset = view.offset + layout.row_offset(position);
        let dma_buf = self.region(view).and_then(|region| region.dma_buf);
        let dma_buf = dma_buf.map(|whole| DmaBufRange { offset, ..whole });
        (start, Layout { element, rows: rows.len(), columns, stride }, dma_buf)
    }
}
