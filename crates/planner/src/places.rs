//! Where temporaries lie.
//!
//! Most are needed for a step or two, so they share one arena, and a model of thirty layers needs
//! no more of it than a model of one. Those that never leave a chain are *fused away*: a thread
//! keeps the rows that it is working on in scratch memory of its own.

use ork_graph::{Graph, Memory};

use crate::access::Accesses;
use crate::{Lifetime, Segment, Step, pack};

/// Every place starts on a cache line.
const ALIGNMENT: usize = 64;
/// The most scratch memory for one unit of a chain.
const MAX_UNIT_BYTES: usize = 256 << 10;

/// Where a temporary lies. One that no node uses has no place.
///
/// A source's X may have a slot and lie in the arena too. The slot serves when it is multiplied row by
/// row, and the arena when a device wants it whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// Its offset in the arena.
    pub arena: Option<usize>,
    /// Its part of a thread's scratch memory.
    pub slot: Option<Slot>,
    /// The same for a product's result that only the next step's chain reads. It serves when both
    /// steps run in bands, and counts from the start of that chain's room for results.
    pub result_slot: Option<Slot>,
}

/// Room for some units' share of a temporary. For `n` units, it starts at `n * offset`.
///
/// Every node that uses it goes through all of it in order, and the first writes it. So no node
/// reads what the scratch memory held before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The chain's bytes for one unit that come before it.
    pub offset: usize,
    /// The temporary's bytes for one unit.
    pub unit_bytes: usize,
}

/// How the steps use a temporary.
#[derive(Clone, Copy)]
struct Usage {
    first_step: usize,
    last_step: usize,
    /// Its first use is as a product's result.
    is_result: bool,
    /// Each use is of all of it: as that, by a chain, in order, or as the X that the chain computes.
    is_by_unit: bool,
    is_multiplied: bool,
}

/// Places every temporary, and returns the size of the arena too.
pub fn assign(
    graph: &Graph,
    accesses: &Accesses,
    segments: &[Segment],
    steps: &mut [Step],
) -> (Vec<Place>, usize) {
    // The steps of a step's segment, or else just itself.
    let segment_of = |step: usize| {
        let next = segments.get(segments.partition_point(|segment| segment.steps.end <= step));
        next.map(|it| it.steps.clone()).filter(|it| it.contains(&step)).unwrap_or(step..step + 1)
    };
    let mut places = vec![Place::default(); graph.temporaries.len()];
    let (mut stored, mut lifetimes) = (Vec::new(), Vec::new());
    for (temporary, usage) in usages(graph, accesses, steps).into_iter().enumerate() {
        let Some(Usage { first_step, last_step, is_result, is_by_unit, is_multiplied }) = usage
        else {
            continue;
        };
        let place = &mut places[temporary];
        if let Step::Rows(chain) | Step::Products { source: Some(chain), .. } =
            &mut steps[last_step]
            && is_by_unit
        {
            let unit_bytes = graph.temporaries[temporary] / chain.units;
            if !is_result && first_step == last_step {
                place.slot = add_slot(&mut chain.unit_bytes, unit_bytes);
            } else if is_result
                && first_step + 1 == last_step
                && segment_of(first_step).contains(&last_step)
            {
                place.result_slot = add_slot(&mut chain.result_bytes, unit_bytes);
            }
        }
        // Bands are at different steps of a segment at once, so there no memory is used twice. They
        // never store an X that has a slot.
        let (begin, end) = match place.slot {
            None => (segment_of(first_step).start, segment_of(last_step).end - 1),
            Some(_) if is_multiplied => (first_step, last_step),
            Some(_) => continue,
        };
        let bytes = graph.temporaries[temporary].next_multiple_of(ALIGNMENT);
        stored.push(temporary);
        lifetimes.push(Lifetime { bytes, first: begin, last: end });
    }
    let (offsets, arena_bytes) = pack(&lifetimes);
    for (temporary, offset) in stored.into_iter().zip(offsets) {
        places[temporary].arena = Some(offset);
    }
    (places, arena_bytes)
}

/// A slot after those that take `used` bytes, if there is room.
fn add_slot(used: &mut usize, unit_bytes: usize) -> Option<Slot> {
    let offset = *used;
    (offset + unit_bytes <= MAX_UNIT_BYTES).then(|| {
        *used += unit_bytes.next_multiple_of(ALIGNMENT);
        Slot { offset, unit_bytes }
    })
}

fn usages(graph: &Graph, accesses: &Accesses, steps: &[Step]) -> Vec<Option<Usage>> {
    let mut usages: Vec<Option<Usage>> = vec![None; graph.temporaries.len()];
    for (index, step) in steps.iter().enumerate() {
        for node in step.nodes() {
            let is_product = graph.nodes[node].operator.product().is_some();
            for (operand, access) in accesses[node].iter().enumerate() {
                let Memory::Temporary(temporary) = access.memory else { continue };
                let is_result = is_product && access.writes && usages[temporary].is_none();
                let usage = usages[temporary].get_or_insert(Usage {
                    first_step: index,
                    last_step: index,
                    is_result,
                    is_by_unit: true,
                    is_multiplied: false,
                });
                let is_x = is_product && step.chain().is_some() && operand == 0;
                usage.last_step = index;
                usage.is_multiplied |= is_x;
                usage.is_by_unit &= (access.is_in_order || is_x || is_result)
                    && access.bytes == (0..graph.temporaries[temporary]);
            }
        }
    }
    usages
}
