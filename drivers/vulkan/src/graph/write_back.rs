//! Copies what a run has written to the client's memory.

use std::collections::HashMap;
use std::sync::Arc;

use ork_driver_api::{Fault, Tensor};
use ork_graph::{Layout, View};
use ork_planner::ByteSet;

use super::exchange::{Exchange, Run};
use super::launch::bytes_view;
use super::mirrors::{Allocation, Piece};
use crate::copying::{SHARE_BYTES, share_out};
use crate::weights::cut;

/// No page is smaller.
const PAGE_BYTES: usize = 4096;

/// A prompt's rows go to pages that the host has never touched, and the faults can take as long as the
/// whole run. So the host reads those pages while it waits for the device.
///
/// # Safety
/// As [`ork_driver_api::RunsGraphs::replay`].
pub unsafe fn fault_in_new_rows(exchanges: &[(Arc<Piece>, Exchange)], run: &Run) {
    let mut ranges = Vec::new();
    for (_, exchange) in exchanges {
        if let Exchange::Scatter(scatter) = exchange
            && scatter.rows.span() > 4 * PAGE_BYTES
        {
            let written = scatter.written(run.ids).unwrap_or_default().into_iter();
            ranges.extend(written.map(|bytes| (run.bind)(&bytes_view(scatter.y.memory, bytes))));
        }
    }
    let bytes = ranges.iter().map(|range| range.layout().span()).sum();
    share_out(run.host, bytes, ranges, |range| {
        for offset in (0..range.layout().span()).step_by(PAGE_BYTES) {
            // SAFETY: the byte is in a row of the scatter's output, for which the caller vouches.
            unsafe { range.row_at([0; 3]).add(offset).read_volatile() };
        }
    });
}

/// If this fails, it has written nothing.
///
/// # Safety
/// As [`ork_driver_api::RunsGraphs::replay`].
pub unsafe fn write_back(
    exchanges: &[(Arc<Piece>, Exchange)],
    download: &Allocation,
    run: &Run,
) -> Result<(), Fault> {
    let read_in_place = exchanges.iter().filter_map(|(piece, exchange)| match exchange {
        Exchange::Write { download_offset: None, .. } => {
            Some((Arc::as_ptr(piece), piece.allocation()?))
        }
        _ => None,
    });
    let read_in_place = HashMap::<_, _>::from_iter(read_in_place);
    let mut locks =
        Vec::from_iter(read_in_place.iter().map(|(&piece, it)| (piece, it.buffer.lock())));
    let mirrors = locks.iter_mut().map(|(piece, buffer)| Ok((*piece, buffer.downloaded()?)));
    let mirrors: HashMap<_, _> = mirrors.collect::<Result<_, Fault>>()?;
    let mut download = download.buffer.lock();
    let results = download.downloaded()?;

    let (mut scatters, mut writes, ids) = (Vec::new(), Vec::new(), run.ids);
    for (piece, exchange) in exchanges {
        match exchange {
            Exchange::Read(_) => {}
            Exchange::Scatter(scatter) => scatters.push((scatter, (run.bind)(&scatter.y))),
            Exchange::Write { view, download_offset } => {
                let result = match download_offset {
                    Some(offset) => &results[*offset..],
                    None => &mirrors[&Arc::as_ptr(piece)][piece.offset_of(view.offset)..],
                };
                writes.extend(
                    shares(*view).map(|it| (&result[it.offset - view.offset..], (run.bind)(&it))),
                );
            }
        }
    }
    // A later node may overwrite a scattered row, and the scatter's copy does not show that. So
    // scatters go first, and in order if they overlap.
    let bytes = scatters.iter().map(|(scatter, _)| scatter.rows.span()).sum();
    let bytes =
        if bytes > SHARE_BYTES && are_apart(scatters.iter().map(|it| it.1)) { bytes } else { 0 };
    share_out(run.host, bytes, scatters, |(scatter, y)| {
        let rows = results[scatter.download_offset..].chunks(scatter.rows.strides[1]);
        for (position, row) in scatter.destinations(ids).zip(rows) {
            // SAFETY: the ids have been checked, and the caller vouches for the view.
            unsafe { write_row(row, &scatter.rows, &y, position) };
        }
    });
    // These have the final values, so any that overlap agree.
    let bytes = writes.iter().map(|(_, y)| y.layout().span()).sum();
    share_out(run.host, bytes, writes, |(result, y)| {
        let layout = y.layout();
        for position in (0..layout.rows()).map(|row| layout.row_position(row)) {
            // SAFETY: the caller vouches for the view.
            unsafe { write_row(&result[layout.row_offset(position)..], layout, &y, position) };
        }
    });
    Ok(())
}

/// Cuts a dense view into single long rows.
fn shares(view: View) -> Box<dyn Iterator<Item = View>> {
    if !view.layout.is_dense() {
        return Box::new([view].into_iter());
    }
    let (count, each) = (view.layout.elements(), SHARE_BYTES / view.layout.ty.block_bytes());
    Box::new(cut(0..count, each).map(move |elements| view.reshaped(&[count]).part(0, elements)))
}

fn are_apart<'t>(mut tensors: impl Iterator<Item = Tensor<'t>>) -> bool {
    let mut seen = ByteSet::default();
    tensors.all(|tensor| {
        let start = tensor.row_at([0; 3]).addr();
        let is_apart = !seen.overlaps(&(start..start + tensor.layout().span()));
        seen.insert(start..start + tensor.layout().span());
        is_apart
    })
}

/// Copies a row whose elements are spaced as in `layout`.
///
/// # Safety
/// That row of `y` is valid.
unsafe fn write_row(row: &[u8], layout: &Layout, y: &Tensor, position: [usize; 3]) {
    let (size, len) = (layout.ty.block_bytes(), layout.sizes[0]);
    let is_dense = layout.has_dense_rows() && y.layout().has_dense_rows();
    let (runs, bytes) = if is_dense { (1, size * len) } else { (len, size) };
    for index in 0..runs {
        let from = &row[index * layout.strides[0]..][..bytes];
        // SAFETY: these are elements of the row.
        unsafe {
            y.row_at(position)
                .add(index * y.layout().strides[0])
                .copy_from_nonoverlapping(from.as_ptr(), bytes)
        };
    }
}
