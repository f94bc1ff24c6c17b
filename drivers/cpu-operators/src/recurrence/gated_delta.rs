//! The gated delta rule.

use ork_driver_api::{Cancelled, Pacer};
use ork_simd::{Exponential, Simd};

use super::state::Token;
use super::{Band, Recurrence};
use crate::memory::{Buffer, Operands, transform};

pub fn run<S: Simd + Sync>(s: S, operands: Operands, pacer: &mut Pacer) -> Result<(), Cancelled> {
    let v = operands.input(2);
    let recurrence = Recurrence::new(v.sizes()[0], v, operands.output());
    recurrence.for_each_band(0..recurrence.sequences, 2, pacer, &|band| {
        with_instructions!(s, advance(s, &recurrence, operands, band));
    })
}

#[inline(always)]
fn advance<S: Simd>(s: S, recurrence: &Recurrence, operands: Operands, band: &Band) {
    let [q, k, v, g, beta, initial] = std::array::from_fn(|index| operands.input(index));
    let (mut states, output) =
        (recurrence.states(band, initial, band.sequence), recurrence.output.all_floats());
    let (decay, amounts) = (&mut Buffer::new(), &mut Buffer::new());
    let (decay, amounts) = (decay.floats(recurrence.width), amounts.floats(band.rows.len()));
    let (group, scale) = (band.head % q.sizes()[1], (recurrence.width as f32).sqrt().recip());
    for index in band.tokens.clone() {
        // A head's tokens lie too far apart for the processor to foresee.
        if index + 1 < band.tokens.end {
            let next = |head| [head, index + 1, band.sequence];
            q.row(next(group)).floats().prefetch();
            k.row(next(group)).floats().prefetch();
            v.row(next(band.head)).floats().part(band.rows.clone()).prefetch();
            recurrence.results(output, band, index + 1).prefetch();
        }
        let (own, shared) = ([band.head, index, band.sequence], [group, index, band.sequence]);
        let (g, beta) = (g.row(own).floats(), s.splat_float(beta.row(own).floats().get(0)));
        if g.len() == 1 {
            let factor = s.exp(s.splat_float(g.get(0)));
            transform(s, [], [decay], inlined!(|[]| [factor]));
        } else {
            transform(s, [g], [decay], inlined!(|[g]| [s.exp(g)]));
        }
        let token = Token { decay, key: k.row(shared).floats(), query: q.row(shared).floats() };

        states.recall(s, token, amounts);
        let v = v.row(own).floats().part(band.rows.clone());
        let correction = inlined!(|[v, recalled]: [_; 2]| [s.fmul(s.fsub(v, recalled), beta)]);
        transform(s, [v, amounts], [amounts], correction);

        let y = recurrence.results(output, band, index);
        states.update(s, token, amounts, y);
        transform(s, [y], [y], inlined!(|[y]| [s.fmul(y, s.splat_float(scale))]));
    }
}
