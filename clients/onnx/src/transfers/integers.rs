//! MatMulInteger, from the daemon's exact product of signed bytes.
//!
//! With `x` and `w` made signed, and their zero points `a` and `b` moved likewise,
//!
//! ```text
//! Σ (x - a)(w - b) = Σ x w - a Σ w - b Σ (x - a)
//! ```
//!
//! The daemon gives the first sum. It gives `Σ w` too, as `x` is sent with one more row, of ones.

use anyhow::{Result, ensure};

use crate::model::ValueId;
use crate::partition::Run;
use crate::tensor::{Type, integer};
use crate::weight_source::midpoint;

/// Each pair is for `x` and for `w`.
pub struct IntegerProduct {
    pub operands: [ValueId; 2],
    pub zero_points: [Option<ValueId>; 2],
}

impl IntegerProduct {
    /// Writes the result, given the daemon's. It wraps around where ONNX Runtime's would.
    pub fn finish(&self, run: Run, sums: &[i32], result: &mut [i32]) -> Result<()> {
        let (x, w) = (run.input(self.operands[0])?, run.input(self.operands[1])?);
        let (k, n) = (w.shape[0], w.shape[1]);
        let (a, b) = (self.zeros(run, 0, x.ty)?, self.zeros(run, 1, w.ty)?);
        ensure!(a.len() == 1 && [1, n].contains(&b.len()), "it has the wrong zero points");
        let (a, b) = (a[0], b.repeat(n / b.len()));
        let weight_sums = &sums[result.len()..][..n];
        let rows = x.bytes.chunks(k).zip(sums.chunks(n)).zip(result.chunks_mut(n));
        for ((row, sums), result) in rows {
            let centred = |byte: &u8| i32::from((byte ^ midpoint(x.ty)).cast_signed()) - a;
            let row_sum: i32 = row.iter().map(centred).sum();
            for column in 0..n {
                let offsets =
                    (a * weight_sums[column]).wrapping_add(b[column].wrapping_mul(row_sum));
                result[column] = sums[column].wrapping_sub(offsets);
            }
        }
        Ok(())
    }

    fn zeros(&self, run: Run, operand: usize, ty: Type) -> Result<Vec<i32>> {
        let given =
            self.zero_points[operand].map_or(Ok(vec![0.0]), |it| run.input(it)?.numbers())?;
        let moved = |zero| Ok(i32::try_from(integer(zero))? - i32::from(midpoint(ty)));
        given.into_iter().map(moved).collect()
    }
}
