//! Checks on every job in service.
//!
//! They compare the NPU's raw sums with the very operands that it was given, so neither rounding
//! nor a client's values can fail them. Operands used in place are the exception, and a product that
//! fails with those is run again on copies before the NPU is blamed.

use std::ops::Range;
use std::slice;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Stop;
use super::activations::Activations;
use super::pass::Product;
use super::stage::{Buffers, MARKER};
use crate::host;
use crate::plan::Task;
use crate::program::{Dialect, Format, K_STEP};

/// Of the terms' total magnitude. Adding 1024 terms in fp32 can be off by 6e-5 of it at worst.
const FP16_TOLERANCE: f32 = 1e-3;
const RANDOM_SAMPLES: usize = 3;

/// A row of int8 results adds up to that row of X times the sum of the weights, exactly.
pub fn check_total(total: i32, x: &[i8], weight_sum: &[i32]) -> Result<(), Stop> {
    match host::dot(x, weight_sum) {
        expected if expected == total => Ok(()),
        expected => {
            Err(Stop::Wrong(format!("a row of int8 results adds up to {total}, not {expected}")))
        }
    }
}

/// A row of a Y that the NPU has written in place.
pub fn y_row<'a>(product: &'a Product, row: usize) -> &'a [i32] {
    let (layout, row) = (product.y.layout(), product.rows[row]);
    assert!(row < layout.rows);
    // SAFETY: the row is in Y, whose elements are four bytes, and the daemon does not write to it.
    unsafe {
        slice::from_raw_parts(
            product.y.as_mut_ptr().add(row * layout.stride).cast(),
            layout.columns,
        )
    }
}

/// What one task wrote.
pub struct Results<'a> {
    task: &'a Task,
    words: &'a [u32],
}

impl<'a> Results<'a> {
    /// `outputs` is absent if the task wrote to Y.
    pub fn new(task: &'a Task, outputs: Option<&'a Buffers>) -> Self {
        let len = task.matmul.m * task.matmul.n;
        let words = match outputs {
            // SAFETY: the job is over, and the buffer is still its own.
            Some(outputs) => bytemuck::cast_slice(unsafe {
                outputs.of(task.window).memory().bytes(task.c..task.c + 4 * len)
            }),
            None => &[],
        };
        Self { task, words }
    }

    pub fn check_marker(&self) -> Result<(), Stop> {
        match self.words.last() {
            Some(&MARKER) => {
                Err(Stop::Wrong("its output is unwritten: the job timed out or was dropped".into()))
            }
            _ => Ok(()),
        }
    }

    /// Recomputes the first fp16 result, the last, and a few others.
    pub fn check_samples(
        &self,
        product: &Product,
        x: &Activations,
        slice: &Range<usize>,
    ) -> Result<(), Stop> {
        let (rows, n) = (self.task.rows.len(), self.task.matmul.n);
        let random = (0..RANDOM_SAMPLES).map(|_| (fastrand::usize(..rows), fastrand::usize(..n)));
        [(0, 0), (rows - 1, n - 1)].into_iter().chain(random).try_for_each(|(row, column)| {
            let x: &[f16] =
                bytemuck::cast_slice(x.row(product.input_row(self.task.rows.start + row)));
            let (expected, allowance) = self.recompute(product, &x[slice.clone()], column);
            match self.get(product, row, column) {
                result if (result - expected).abs() <= allowance => Ok(()),
                result => Err(Stop::Wrong(format!("an fp16 result is {result}, not {expected}"))),
            }
        })
    }

    fn get(&self, product: &Product, row: usize, column: usize) -> f32 {
        let (m, n) = (self.task.matmul.m, self.task.matmul.n);
        f32::from_bits(match self.task.matmul.dialect {
            _ if self.words.is_empty() => {
                y_row(product, self.task.rows.start + row)[column].cast_unsigned()
            }
            Dialect::RowMajor { .. } => self.words[row * n + column],
            Dialect::CubeRdma => self.words[(column / 4 * m + row) * 4 + column % 4],
        })
    }

    /// One result, and how far from it the NPU may fairly be. It may treat subnormals as zero.
    fn recompute(&self, product: &Product, x: &[f16], column: usize) -> (f32, f32) {
        const GROUP: usize = Format::Fp16.group();
        let weights = &product.panels[self.task.panel].memory;
        let bytes = 2 * GROUP * x.len();
        let range = weights.locate(self.task.b + column / GROUP * bytes, bytes);
        // SAFETY: a panel never changes once it is filled.
        let group: &[f16] = bytemuck::cast_slice(unsafe { weights.buffer().memory().bytes(range) });
        let runs = group.as_chunks::<K_STEP>().0.iter().skip(column % GROUP).step_by(GROUP);

        let (mut sums, mut allowances) = ([0.0; K_STEP], [0.0; K_STEP]);
        let (mut wide_x, mut wide_w) = ([0.0; K_STEP], [0.0; K_STEP]);
        for (x, w) in x.as_chunks::<K_STEP>().0.iter().zip(runs) {
            x.convert_to_f32_slice(&mut wide_x);
            w.convert_to_f32_slice(&mut wide_w);
            for lane in 0..K_STEP {
                let (x, w) = (wide_x[lane], wide_w[lane]);
                let is_subnormal = x.abs().min(w.abs()) < f16::MIN_POSITIVE.to_f32_const();
                sums[lane] += x * w;
                allowances[lane] += (x * w).abs() * (f32::from(is_subnormal) + FP16_TOLERANCE);
            }
        }
        (sums.iter().sum(), allowances.iter().sum())
    }
}
