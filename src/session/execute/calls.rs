//! Cutting operations into calls to a driver.
//!
//! A driver may keep a record for each id, and a legal batch has four million. So a call gets at
//! most [`MAX_CALL_IDS`] of them, and an operation with more is cut between rows of its result.
//! Drivers also take only evenly spaced rows, so an operand whose planes lie apart is cut into those.

use std::ops::Range;

use ork_driver_api::MAX_CALL_IDS;

/// The most parts in one call.
const MAX_PARTS: usize = 1024;

/// What matters here of an operation.
#[derive(Clone, Copy, Debug)]
pub struct OpRows {
    /// Rows of its result.
    pub rows: usize,
    /// How many of them at a time are evenly spaced: all, or those of one plane.
    pub evenly_spaced: usize,
    /// Whether each row has an id.
    pub has_ids: bool,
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
    let parts = ops.enumerate().flat_map(|(op, size)| {
        let ids = move |rows: &Range<usize>| if size.has_ids { rows.len() } else { 0 };
        size.cut().map(move |rows| (ids(&rows), Part { op, rows }))
    });
    let mut parts = parts.peekable();
    std::iter::from_fn(move || {
        let (mut call, mut room) = (Vec::new(), MAX_CALL_IDS);
        while let Some((ids, part)) =
            parts.next_if(|(ids, _)| *ids <= room && call.len() < MAX_PARTS)
        {
            room -= ids;
            call.push(part);
        }
        (!call.is_empty()).then_some(call)
    })
}

/// Whether all the operations fit whole in one call.
pub fn fit_in_one(mut ops: impl ExactSizeIterator<Item = OpRows>) -> bool {
    let mut ids = 0;
    ops.len() <= MAX_PARTS
        && ops.all(|op| {
            ids += if op.has_ids { op.rows } else { 0 };
            op.evenly_spaced == op.rows && ids <= MAX_CALL_IDS
        })
}

impl OpRows {
    fn cut(self) -> impl Iterator<Item = Range<usize>> {
        let Self { rows, evenly_spaced, has_ids, outputs_per_input: per_input } = self;
        let mut start = 0;
        std::iter::from_fn(move || {
            let len = match has_ids {
                false => rows,
                true if per_input <= MAX_CALL_IDS => MAX_CALL_IDS / per_input * per_input,
                true => MAX_CALL_IDS.min(per_input - start % per_input),
            };
            let part = start..rows.min(start + len.min(evenly_spaced - start % evenly_spaced));
            start = part.end;
            (!part.is_empty()).then_some(part)
        })
    }
}

#[test]
fn every_row_is_in_one_call_and_no_call_has_too_many_ids() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut op = || {
            let outputs_per_input = [1, 3, 4096, MAX_CALL_IDS, 40_000][rng.usize(..5)];
            let rows = outputs_per_input * rng.usize(1..=100_000 / outputs_per_input);
            OpRows { rows, evenly_spaced: rows, has_ids: rng.u8(..4) > 0, outputs_per_input }
        };
        let (ops, mut done) = ([op(), op(), op()], [0; 3]);
        for call in cut(ops.into_iter()) {
            let with_ids = call.iter().filter(|part| ops[part.op].has_ids);
            assert!(with_ids.map(|part| part.rows.len()).sum::<usize>() <= MAX_CALL_IDS);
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
