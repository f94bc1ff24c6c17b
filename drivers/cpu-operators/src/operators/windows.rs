//! The windows of a convolution or a pool, one to a row.

use std::array;
use std::ops::Range;

use ork_graph::Windows;
use ork_simd::Simd;

use crate::memory::{Grid, Operand, Row};

/// A small window costs far more to start than to move. It has at most this width and this many
/// elements, as those of pools and depthwise convolutions do.
const SMALL_WIDTH: usize = 8;
const SMALL_LEN: usize = 64;
/// How many small windows are moved together: enough to repay the start of each column, and few
/// enough to stay in the cache until the last.
const TOGETHER: Range<usize> = 4..128;

pub fn gather<S: Simd>(s: S, windows: &Windows, x: Operand, y: Operand, rows: Range<usize>) {
    let is_small = windows.sizes[0] <= SMALL_WIDTH && y.sizes()[0] <= SMALL_LEN;
    let mut next = rows.start;
    while next < rows.end {
        // These windows are neighbours along axis 0 of `x`, and their rows are evenly spaced.
        let (position @ [a, b, c, image], at) = (windows.position(next), y.position(next));
        let count = (rows.end - next).min(windows.counts[0] - a).min(y.sizes()[1] - at[0]);
        let to = y.grid(at, count.min(TOGETHER.end));
        if is_small && count >= TOGETHER.start {
            by_column(s, windows, x, position, to);
        } else {
            for row in 0..to.row_count() {
                one(s, windows, x, [a + row, b, c, image], to.row(row));
            }
        }
        next += to.row_count();
    }
}

/// Moves the window at this position.
#[inline]
fn one<S: Simd>(s: S, windows: &Windows, x: Operand, position: [usize; 4], row: Row) {
    let Windows { sizes, dilations, .. } = *windows;
    let inside: [Inside; 3] = array::from_fn(|axis| Inside::of_window(windows, x, axis, position));
    let lens: [usize; 3] = array::from_fn(|axis| inside[axis].steps.len());
    if lens != sizes {
        clear(s, row);
    }
    if lens.contains(&0) {
        return;
    }
    // Starting a grid costs more than moving a 3 by 3 plane does. So grids run along the longer
    // of axes 1 and 2, unless the rows along axis 1 may join into one.
    let (along, across) = if lens[2] > lens[1] * lens[0] { (2, 1) } else { (1, 2) };
    let (lines, line_steps) =
        (Grid::cut_from(row, sizes[0], sizes[1] * sizes[2]), [0, 1, sizes[1]]);
    for plane in 0..lens[across] {
        let mut first = [inside[1].first, inside[2].first, position[3]];
        first[across - 1] += plane * dilations[across];
        let from = x
            .grid_along(along, first, (lens[along] - 1) * dilations[along] + 1)
            .spaced_rows(0, dilations[along], lens[along])
            .spaced_columns(inside[0].first, dilations[0], lens[0]);
        let line =
            inside[1].steps.start + inside[2].steps.start * sizes[1] + plane * line_steps[across];
        let to = lines
            .spaced_rows(line, line_steps[along], lens[along])
            .columns(inside[0].steps.clone());
        match (from.as_floats(), to.as_floats()) {
            (Some(from), Some(to)) => to.row().copy_from(s, from.row()),
            _ => to.copy_from(s, from),
        }
    }
}

/// Moves the windows from this position on along axis 0: the first element of each, and so on.
fn by_column<S: Simd>(s: S, windows: &Windows, x: Operand, position: [usize; 4], to: Grid) {
    let Windows { sizes, strides, dilations, before, .. } = *windows;
    let [down, deep] = [1, 2].map(|axis| Inside::of_window(windows, x, axis, position));
    let (count, columns) = (to.row_count(), to.transposed());
    for i in 0..sizes[0] {
        let start = position[0] * strides[0] + i * dilations[0];
        let Inside { steps, first } = Inside::of(start, strides[0], count, before[0], x.sizes()[0]);
        for (j, k) in (0..sizes[2]).flat_map(|k| (0..sizes[1]).map(move |j| (j, k))) {
            let column = columns.row(i + sizes[0] * (j + sizes[1] * k));
            let line = down.place(j, dilations[1]).zip(deep.place(k, dilations[2]));
            let Some((b, c)) = line.filter(|_| !steps.is_empty()) else {
                clear(s, column);
                continue;
            };
            if steps.len() < count {
                clear(s, column.part(0..steps.start));
                clear(s, column.part(steps.end..count));
            }
            let from = x.grid([b, c, position[3]], 1);
            let from = from.spaced_columns(first, strides[0], steps.len()).row(0);
            column.part(steps.clone()).copy_from(s, from);
        }
    }
}

#[inline]
fn clear<S: Simd>(s: S, row: Row) {
    row.copy_from(s, Row::zeros(row.len()));
}

/// Those of some evenly spaced places along an axis that lie within `x`.
struct Inside {
    /// Which of the places those are.
    steps: Range<usize>,
    /// Where in `x` the first of them is.
    first: usize,
}

impl Inside {
    /// For `count` places from `start` on, along an axis with `before` zeros and then `len` elements.
    #[inline]
    fn of(start: usize, spacing: usize, count: usize, before: usize, len: usize) -> Self {
        // Nearly all windows are whole and undilated, and need no division.
        let steps_below = |limit: usize| match limit.saturating_sub(start) {
            distance if spacing == 1 => distance.min(count),
            distance => distance.div_ceil(spacing).min(count),
        };
        let steps = steps_below(before)..steps_below(before + len);
        Self { first: (start + steps.start * spacing).saturating_sub(before), steps }
    }

    /// For the elements of the window at this position.
    #[inline]
    fn of_window(windows: &Windows, x: Operand, axis: usize, position: [usize; 4]) -> Self {
        let Windows { sizes, strides, dilations, before, .. } = windows;
        let start = position[axis] * strides[axis];
        Self::of(start, dilations[axis], sizes[axis], before[axis], x.sizes()[axis])
    }

    /// Where in `x` one of the places is, if it is there.
    #[inline]
    fn place(&self, step: usize, spacing: usize) -> Option<usize> {
        self.steps.contains(&step).then(|| self.first + (step - self.steps.start) * spacing)
    }
}
