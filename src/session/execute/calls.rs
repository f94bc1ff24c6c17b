//! Cutting operations into calls to a driver.
//!
//! The guard and the drivers keep a record for each row of a result, and a legal batch has millions.
//! So a call gets at most [`MAX_CALL_ROWS`] of them, and an operation with more is cut.
//! Drivers also take only evenly spaced rows, so an operand whose planes lie apart is cut into those.

use std::ops::Range;

use ork_driver_api::MAX_CALL_ROWS;

/// The most parts in one call.
const MAX_PARTS: usize = 1024;

/// What matters here of an operation.
#[derive(Clone, Copy, Debug)]
pub struct OpRows {
    /// Rows of its result.
    pub rows: usize,
    /// How many of them at a time are evenly spaced: all, or those of one plane.
    pub evenly_spaced: usize,
    /// How many consecutive ones come from one row of X.
    pub outputs_per_input: usize,
}

/// Some rows of the result of one operation. They come from whole rows of X, or from just one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub op: usize,
    pub rows: Range<usize>,
}

/// The parts of each call, in order.
pub fn cut(ops: impl Iterator<Item = OpRows>) -> impl Iterator<Item = Vec<Part>> {
    let parts =
        ops.enumerate().flat_map(|(op, size)| size.cut().map(move |rows| Part { op, rows }));
    let mut parts = parts.peekable();
    std::iter::from_fn(move || {
        let (mut call, mut room) = (Vec::new(), MAX_CALL_ROWS);
        while let Some(part) =
            parts.next_if(|part| part.rows.len() <= room && call.len() < MAX_PARTS)
        {
            room -= part.rows.len();
            call.push(part);
        }
        (!call.is_empty()).then_some(call)
    })
}

/// Whether all the operations fit whole in one call.
pub fn fit_in_one(mut ops: impl ExactSizeIterator<Item = OpRows>) -> bool {
    let mut rows = 0;
    ops.len() <= MAX_PARTS
        && ops.all(|op| {
            rows += op.rows;
            op.evenly_spaced == op.rows && rows <= MAX_CALL_ROWS
        })
}

impl OpRows {
    /// Whether the rows are evenly spaced, and each has its own row of X. Alone, such an operation
    /// has one part in each call.
    pub fn is_plain(self) -> bool {
        self.evenly_spaced == self.rows && self.outputs_per_input == 1
    }

    fn cut(self) -> impl Iterator<Item = Range<usize>> {
        let Self { rows, evenly_spaced, outputs_per_input: per_input } = self;
        let mut start = 0;
        std::iter::from_fn(move || {
            let len = match per_input <= MAX_CALL_ROWS {
                true => MAX_CALL_ROWS / per_input * per_input,
                false => MAX_CALL_ROWS.min(per_input - start % per_input),
            };
            let part = start..rows.min(start + len.min(evenly_spaced - start % evenly_spaced));
            start = part.end;
            (!part.is_empty()).then_some(part)
        })
    }
}

#[test]
fn every_row_is_in_one_call_and_no_call_has_too_many() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut op = || {
            let outputs_per_input = [1, 3, 4096, MAX_CALL_ROWS, 40_000][rng.usize(..5)];
            let rows = outputs_per_input * rng.usize(1..=100_000 / outputs_per_input);
            OpRows { rows, evenly_spaced: rows, outputs_per_input }
        };
        let (ops, mut done) = ([op(), op(), op()], [0; 3]);
        for call in cut(ops.into_iter()) {
            assert!(call.iter().map(|part| part.rows.len()).sum::<usize>() <= MAX_CALL_ROWS);
            for Part { op, rows } in call {
                let per_input = ops[op].outputs_per_input;
                let has_whole_inputs = rows.start % per_input == 0 && rows.end % per_input == 0;
                assert!(has_whole_inputs || rows.start / per_input == (rows.end - 1) / per_input);
                assert_eq!(std::mem::replace(&mut done[op], rows.end), rows.start);
            }
        }
        assert_eq!(done, ops.map(|op| op.rows));
    }
}
