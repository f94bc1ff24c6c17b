//! The windows of a convolution or a pool, one to a row.

use std::array;
use std::ops::Range;

use ork_graph::Windows;
use ork_simd::Simd;

use crate::memory::{Grid, Operand, Row};

pub fn gather<S: Simd>(s: S, windows: &Windows, x: Operand, y: Operand, rows: Range<usize>) {
    let Windows { sizes, dilations, .. } = *windows;
    for (number, at) in rows.clone().zip(y.positions(rows)) {
        let ([a, b, c, image], row) = (windows.position(number), y.row(at));
        let inside: [Inside; 3] =
            array::from_fn(|axis| Inside::of(windows, axis, [a, b, c][axis], x.sizes()[axis]));
        let lens: [usize; 3] = array::from_fn(|axis| inside[axis].taps.len());
        if lens != sizes {
            row.copy_from(s, Row::zeros(row.len()));
        }
        if lens.contains(&0) {
            continue;
        }
        // Starting a grid costs more than moving a 3 by 3 plane does. So grids run along the longer
        // of axes 1 and 2, unless the rows along axis 1 may join into one.
        let (along, across) = if lens[2] > lens[1] * lens[0] { (2, 1) } else { (1, 2) };
        let (lines, line_steps) =
            (Grid::cut_from(row, sizes[0], sizes[1] * sizes[2]), [0, 1, sizes[1]]);
        for plane in 0..lens[across] {
            let mut first = [inside[1].first, inside[2].first, image];
            first[across - 1] += plane * dilations[across];
            let from = x
                .grid_along(along, first, (lens[along] - 1) * dilations[along] + 1)
                .spaced_rows(0, dilations[along], lens[along])
                .spaced_columns(inside[0].first, dilations[0], lens[0]);
            let line =
                inside[1].taps.start + inside[2].taps.start * sizes[1] + plane * line_steps[across];
            let to = lines
                .spaced_rows(line, line_steps[along], lens[along])
                .columns(inside[0].taps.clone());
            match (from.as_floats(), to.as_floats()) {
                (Some(from), Some(to)) => to.row().copy_from(s, from.row()),
                _ => to.copy_from(s, from),
            }
        }
    }
}

/// The part of a window that lies within `x`, along one axis.
struct Inside {
    /// Which of the window's elements those are.
    taps: Range<usize>,
    /// Where in `x` the first of them is.
    first: usize,
}

impl Inside {
    #[inline]
    fn of(windows: &Windows, axis: usize, position: usize, len: usize) -> Self {
        let (start, dilation) = (position * windows.strides[axis], windows.dilations[axis]);
        let (before, size) = (windows.before[axis], windows.sizes[axis]);
        // Nearly all windows are whole and undilated, and need no division.
        let taps_below = |limit: usize| match limit.saturating_sub(start) {
            distance if dilation == 1 => distance.min(size),
            distance => distance.div_ceil(dilation).min(size),
        };
        let taps = taps_below(before)..taps_below(before + len);
        Self { first: (start + taps.start * dilation).saturating_sub(before), taps }
    }
}
