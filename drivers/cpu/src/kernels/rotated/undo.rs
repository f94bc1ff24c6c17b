//! Undoing the rotation of staged weights, to see what rounding has made of them.

use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use ork_simd::{BIAS, Portable, butterflies};

use super::is_negated;
use crate::kernels::Routine;
use crate::kernels::tile::{Filling, MAX_TILE_VECTORS};
use crate::kernels::widen::Column;
use crate::layout::{GROUP, PANEL, SPAN};
use crate::memory::CacheLine;

/// Stages one span of a panel, and takes the weights that result from those in `columns`.
///
/// # Safety
/// The routine is a rotated one for the weights' type, and `depth` is a span of the panel or its end.
pub unsafe fn subtract_staged(
    routine: Routine,
    panel: &[u8],
    depth: Range<usize>,
    columns: &mut [Column],
) {
    const BYTES: usize = MAX_TILE_VECTORS * PANEL * (SPAN + 4);
    let stage = routine.stage.expect("a rotated routine stages");
    let mut staged = MaybeUninit::<[CacheLine; BYTES / size_of::<CacheLine>()]>::uninit();
    let (out, quads) = (staged.as_mut_ptr().cast(), depth.len() / 4);
    let (panels, panel_bytes, decoder) = (panel.as_ptr(), panel.len(), stage.decoder);
    // SAFETY: the caller vouches for the weights. There is room for the widest tile, and these
    // words are those of the whole tiles that are filled.
    let words: &[[u8; 4]] = unsafe {
        (stage.fill)(&Filling { panels, panel_bytes, columns: PANEL, depth, decoder, out });
        std::slice::from_raw_parts(
            out.cast(),
            PANEL.next_multiple_of(routine.columns) * (quads + 1),
        )
    };
    for row in 0..PANEL {
        let (tile, lane) = (row / routine.columns, row % routine.columns);
        let word = |quad: usize| words[(tile * (quads + 1) + quad) * routine.columns + lane];
        let scale = f32::from_ne_bytes(word(quads));
        for (g, columns) in columns.chunks_mut(GROUP).enumerate() {
            let code = |e: usize| (word(8 * g + e / 4)[e % 4] ^ BIAS).cast_signed();
            let mut group: [f32; GROUP] = std::array::from_fn(|e| code(e).into());
            butterflies(Portable, cast_slice_mut(&mut group));
            for (e, (column, sum)) in columns.iter_mut().zip(group).enumerate() {
                column.0[row] -= sum * if is_negated(e) { -scale } else { scale };
            }
        }
    }
}
