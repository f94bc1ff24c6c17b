//! Packing the cache's tiles as the panels of two products.
//!
//! They are packed for each call, since the cache is the client's to change. A key is a column of the
//! first product. In the second the cells are the depth, so the values are transposed.

use std::cell::RefCell;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use ork_driver_api::{Cache, Host};
use ork_graph::DataType;
use ork_simd::scaling::exponent;
use ork_tensor::WeightType;
use ork_timeline::{Load, cycles};

use super::sizes::Sizes;
use super::survey::TileId;
use super::{Call, for_each, unsuited};
use crate::checksum::Checksum;
use crate::host;
use crate::memory::{Lease, Role};
use crate::plan::{Arithmetic, Depth, Recipe};
use crate::program::Format;
use crate::run::Stop;
use crate::weight::Panel;

/// A tile is scaled so that its largest value has this exponent, the last but one of fp16.
const EXPONENT: i32 = 14;
/// A larger gain would leave the factors that undo it too small for f32.
const LARGEST_GAIN_EXPONENT: i32 = 60;
/// A row whose largest value is scaled to less than this would lose too much to subnormals.
const SMALLEST_ROW: f32 = 0.25;
/// Cells between the one that is copied and the one that is being fetched.
const CELLS_AHEAD: usize = 8;

thread_local! {
    static SPACE: RefCell<TileBuffers> = RefCell::default();
}

#[derive(Default)]
struct TileBuffers {
    /// A private copy of a tile's rows. It is of words, to be aligned for any type.
    stored: Vec<u32>,
    rows: Vec<f32>,
    transposed: Vec<f32>,
}

pub struct CacheTile {
    pub id: TileId,
    pub keys: Packed,
    pub values: Packed,
}

pub struct Packed {
    pub panel: Arc<Panel>,
    /// What its results must be multiplied by.
    pub scale: f32,
}

/// The work of packing some tiles.
pub fn load(sizes: &Sizes, tiles: usize) -> Load {
    // fp16 is the usual type of a cache.
    let (elements, written) = (sizes.tile_elements(), sizes.tile_bytes().iter().sum::<usize>());
    Load::of(tiles * elements, cycles::PACK) + Load::traffic(tiles * (2 * elements + written))
}

impl Call<'_> {
    /// Packs some tiles into one buffer for each window, since the vendor kernel cannot be trusted
    /// with an fp16 job whose weights lie in several.
    pub(super) fn pack(&self, ids: &[TileId], host: &Host) -> Result<Vec<Arc<CacheTile>>, Stop> {
        let (sizes, engine) = (&self.sizes, self.scoring.engine);
        let windows = Recipe::new(Arithmetic::Half, &self.scoring.settings.modes).windows;
        let [key_bytes, value_bytes] = sizes.tile_bytes();
        let bytes = key_bytes + value_bytes;
        let used = |window: usize| (ids.len() - window).div_ceil(windows) * bytes;
        let take = |window| engine.scratch.take(window, Role::Input, used(window));
        let buffers = (0..windows.min(ids.len())).map(take).collect::<Result<Vec<_>, _>>()?;

        let mut tiles = Vec::from_iter((0..ids.len()).map(|index| (index, None)));
        for_each(host, &mut tiles, sizes.tile_elements(), |(index, tile)| {
            let (id, window, start) = (ids[*index], *index % windows, *index / windows * bytes);
            let place = |range| (Lease::within(&buffers[window], range), window);
            SPACE.with_borrow_mut(|space| {
                let gain = self.read(&self.task.keys, id, sizes.key_width, space)?;
                // SAFETY: the buffer is this call's, and each tile has its own part of it.
                let keys = unsafe {
                    pack(
                        &space.rows,
                        sizes.key_width,
                        self.scoring.depth,
                        gain,
                        place(start..start + key_bytes),
                    )
                };
                let gain = self.read(&self.task.values, id, sizes.value_width, space)?;
                space.transposed.resize(space.rows.len(), 0.0);
                host::transpose(&space.rows, sizes.value_width, &mut space.transposed);
                // SAFETY: as above.
                let values = unsafe {
                    pack(
                        &space.transposed,
                        sizes.tile_cells,
                        self.summing.depth,
                        gain,
                        place(start + key_bytes..start + bytes),
                    )
                };
                *tile = Some(Arc::new(CacheTile { id, keys, values }));
                Ok(())
            })
        })?;
        host.note(load(sizes, ids.len()));
        engine.flush(
            buffers.iter().enumerate().map(|(window, buffer)| (&**buffer, used(window))),
            host,
        )?;
        Ok(tiles.into_iter().filter_map(|(_, tile)| tile).collect())
    }

    /// Decodes a tile into the space's rows, padded to `width`, and returns the gain for it.
    fn read(
        &self,
        cache: &Cache,
        id: TileId,
        width: usize,
        space: &mut TileBuffers,
    ) -> Result<f32, Stop> {
        let (ty, sizes) = (cache.ty(), &self.sizes);
        let row_bytes = width / ty.block_elements() * ty.block_bytes();
        space.stored.resize(sizes.tile_cells * row_bytes / 4, 0);
        let (head, stream) = sizes.head_and_stream(id.stack);
        let (seen, cells) = (&self.survey.tile(sizes, id).seen, sizes.cells_of(id.tile));
        let stored: &mut [u8] = cast_slice_mut(&mut space.stored);
        for ((cell, row), &seen) in
            (cells.start..).zip(stored.chunks_exact_mut(row_bytes)).zip(seen)
        {
            let (real, padding) = row.split_at_mut(if seen == 0 { 0 } else { cache.row_bytes() });
            if cell + CELLS_AHEAD < cells.end {
                host::prefetch_row(cache.row(cell + CELLS_AHEAD, head, stream));
            }
            if seen != 0 {
                cache.row(cell, head, stream).copy_to(real);
            }
            padding.fill(0);
        }
        space.rows.resize(sizes.tile_cells * width, 0.0);
        match ty {
            DataType::F16 => host::widen(cast_slice(stored), &mut space.rows),
            DataType::BF16 => WeightType::BF16.decode(stored, &mut space.rows),
            DataType::Q8_0 => WeightType::Q8_0.decode(stored, &mut space.rows),
            DataType::Q4_0 => WeightType::Q4_0.decode(stored, &mut space.rows),
            _ => space.rows.copy_from_slice(cast_slice(stored)),
        }

        let [least, greatest] = host::range_of_rows(&space.rows, width);
        let gain = 2f32.powi((EXPONENT - exponent(greatest)).min(LARGEST_GAIN_EXPONENT));
        if !greatest.is_finite() {
            Err(unsuited("a visible cell that is not finite"))
        } else if least * gain < SMALLEST_ROW {
            Err(unsuited("cells that differ in size by more than fp16 spans"))
        } else {
            Ok(gain)
        }
    }
}

/// Makes a panel of some columns, each `width` long. They are repeated to fill the depth.
///
/// # Safety
/// Nothing else uses the leased memory.
unsafe fn pack(
    columns: &[f32],
    width: usize,
    depth: &Depth,
    gain: f32,
    (memory, window): (Lease, usize),
) -> Packed {
    let (count, repeats, group) =
        (columns.len() / width, depth.k / width, Format::Fp16.group() * width);
    // SAFETY: passed on to the caller.
    let out =
        unsafe { memory.buffer().memory().bytes_mut(memory.locate(0, count * depth.row_bytes())) };
    let out: &mut [f16] = cast_slice_mut(out);
    // A repeat is the next part of a group, unless it has a slice of its own.
    let (group_step, repeat_step) =
        if depth.slices.len() == 1 { (repeats * group, group) } else { (group, columns.len()) };
    let (mut sums, mut squares) = (vec![0.0; width], 0.0);
    for (start, columns) in (0..).step_by(group_step).zip(columns.chunks_exact(group)) {
        squares +=
            f64::from(host::pack_group(columns, gain, &mut out[start..][..group], &mut sums));
        (1..repeats)
            .for_each(|repeat| out.copy_within(start..start + group, start + repeat * repeat_step));
    }
    let checksum = Checksum::of_scaled(sums.repeat(repeats), repeats as f64 * squares, count);
    let panel = Panel {
        memory,
        window,
        columns: 0..count,
        scales: Vec::new(),
        variance: Default::default(),
        checksum,
    };
    Packed { panel: Arc::new(panel), scale: gain.recip() }
}
