//! A recording's uses of the client's memory.

use std::ops::Range;

use ork_driver_api::{Host, Tensor};
use ork_graph::{Layout, View};

use super::builder::has_tracked_rows;
use crate::gpu::Submissions;

/// A use of the host's memory.
pub enum Exchange {
    Read(View),
    /// Without an offset, the host reads the result in the mirror.
    Write {
        view: View,
        download_offset: Option<usize>,
    },
    Scatter(Scatter),
}

/// A cache is far larger than a run's new rows, so only a dense copy of those comes back.
pub struct Scatter {
    pub y: View,
    /// Where the part of `y` that the device stores ends.
    pub stored_end: usize,
    pub rows: Layout,
    pub download_offset: usize,
    /// Among the run's indices.
    pub ids: Range<usize>,
    pub id_sizes: [usize; 4],
}

/// What a run is given.
pub struct Run<'a, 't> {
    pub submissions: &'a Submissions,
    pub ids: &'a [i32],
    pub bind: &'a dyn Fn(&View) -> Tensor<'t>,
    pub host: &'a Host<'a>,
}

impl Scatter {
    /// Where each of its rows goes along axes 1, 2 and 3. `ids` are all of the run's.
    pub fn destinations(&self, ids: &[i32]) -> impl Iterator<Item = [usize; 3]> {
        let (ids, [across, down, deep, _]) = (&ids[self.ids.clone()], self.id_sizes);
        (0..self.rows.rows()).map(move |row| {
            let [a, b, c] = self.rows.row_position(row);
            [ids[(c % deep * down + b % down) * across + a].cast_unsigned() as usize, b, c]
        })
    }

    /// The bytes that it overwrites, in few ranges, unless its rows are not tracked.
    pub fn written(&self, ids: &[i32]) -> Option<Vec<Range<usize>>> {
        let (View { offset, layout, .. }, len) = (self.y, self.rows.strides[1]);
        if !has_tracked_rows(&self.y) {
            return None;
        }
        let starts = self.destinations(ids).map(|position| offset + layout.row_offset(position));
        let mut rows = Vec::from_iter(starts.map(|start| start..start + len));
        rows.dedup_by(|next, last| {
            let follows = next.start == last.end && last.end != self.stored_end;
            last.end += if follows { len } else { 0 };
            follows
        });
        Some(rows)
    }
}
