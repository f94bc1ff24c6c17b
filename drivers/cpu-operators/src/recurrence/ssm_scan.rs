//! Mamba's selective scan.

use ork_driver_api::{BadIndex, Cancelled, Pacer};
use ork_simd::{Exponential, Simd};

use super::state::Token;
use super::{Band, Recurrence};
use crate::functions::Functions;
use crate::memory::{Buffer, Operands, transform};

/// The sequences that run together. Their slots are read once, and kept on the stack.
const BATCH: usize = 64;

pub fn run<S: Simd + Sync>(
    s: S,
    operands: Operands,
    pacer: &mut Pacer,
) -> Result<Result<(), BadIndex>, Cancelled> {
    let ([width, .., slot_count], ids) = (operands.input(0).sizes(), operands.input(6).row([0; 3]));
    let recurrence = Recurrence::new(width, operands.input(1), operands.output());
    for first in (0..recurrence.sequences).step_by(BATCH) {
        let (sequences, mut slots) = (first..recurrence.sequences.min(first + BATCH), [0; BATCH]);
        for (slot, sequence) in slots.iter_mut().zip(sequences.clone()) {
            match ids.index(sequence, slot_count) {
                Ok(index) => *slot = index,
                Err(bad) => return Ok(Err(bad)),
            }
        }
        recurrence.for_each_band(sequences, 1, pacer, &|band| {
            let slot = slots[band.sequence - first];
            with_instructions!(s, advance(s, &recurrence, operands, band, slot));
        })?;
    }
    Ok(Ok(()))
}

#[inline(always)]
fn advance<S: Simd>(s: S, recurrence: &Recurrence, operands: Operands, band: &Band, slot: usize) {
    let [initial, x, dt, a, b, c] = std::array::from_fn(|index| operands.input(index));
    let (mut states, output) =
        (recurrence.states(band, initial, slot), recurrence.output.all_floats());
    let (decay, amounts) = (&mut Buffer::new(), &mut Buffer::new());
    let (decay, amounts) = (decay.floats(recurrence.width), amounts.floats(band.rows.len()));
    let (a, group) = (a.row([band.head, 0, 0]).floats(), band.head / (x.sizes()[1] / b.sizes()[1]));
    for index in band.tokens.clone() {
        // A head's tokens lie too far apart for the processor to foresee.
        if index + 1 < band.tokens.end {
            x.row([band.head, index + 1, band.sequence])
                .floats()
                .part(band.rows.clone())
                .prefetch();
            recurrence.results(output, band, index + 1).prefetch();
        }
        let dt = dt.row([index, band.sequence, 0]).floats().get(band.head);
        let step = s.softplus(s.splat_float(dt));
        if a.len() == 1 {
            let factor = s.exp(s.fmul(step, s.splat_float(a.get(0))));
            transform(s, [], [decay], inlined!(|[]| [factor]));
        } else {
            transform(s, [a], [decay], inlined!(|[a]| [s.exp(s.fmul(step, a))]));
        }
        let x = x.row([band.head, index, band.sequence]).floats().part(band.rows.clone());
        transform(s, [x], [amounts], inlined!(|[x]| [s.fmul(x, step)]));

        let shared = [group, index, band.sequence];
        let token = Token { decay, key: b.row(shared).floats(), query: c.row(shared).floats() };
        states.update(s, token, amounts, recurrence.results(output, band, index));
    }
}
