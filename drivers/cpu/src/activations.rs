//! Rows of X, converted to what the kernels read.
//!
//! Each row stands alone and is padded with zeros to whole groups. So any rows can form a tile,
//! which is how tokens are gathered by expert without a copy.

use std::ops::Range;
use std::slice::ChunksExactMut;

use ork_driver_api::{Cancelled, Input, Pacer, SharedSlice};
use ork_simd::BIAS;
use parking_lot::Mutex;

use crate::kernels::quantise::{Group, Row};
use crate::kernels::rotated::activations::{Rotation, Span};
use crate::kernels::ternary::Coefficients;
use crate::kernels::{INTEGER_HEADER, Kernels, SPAN};
use crate::layout::GROUP;
use crate::tactic::Form;
use crate::{RowSource, cost};

/// The nanoseconds that one job of converting should take.
const JOB_TIME: f32 = 6_000.0;

/// Some consecutive rows of X.
pub struct Activations<'a> {
    pub form: Form,
    pub k: usize,
    bytes: &'a [u8],
    first: usize,
    pass_bytes: usize,
}

impl Form {
    /// Bytes from one converted row to the next. Each pass has an equal part of them.
    pub fn stride(self, k: usize) -> usize {
        let groups = k.div_ceil(GROUP);
        let bytes = match self {
            Self::Integers => INTEGER_HEADER + groups * GROUP,
            Self::Floats => groups * GROUP * size_of::<f32>(),
            Self::Quantised | Self::Refined => groups * size_of::<Group>(),
            Self::Rotated => k.div_ceil(SPAN) * size_of::<Span>(),
            Self::Coefficients => k / 128 * size_of::<Coefficients>(),
        };
        // An odd number of cache lines keeps a tile's rows out of each other's cache sets.
        (bytes.div_ceil(64) | 1) * 64 * self.passes()
    }
}

/// X, and what to make of it.
pub struct Conversion<'a> {
    /// With a source, this gives only the shape.
    pub x: Input<'a>,
    pub source: Option<&'a dyn RowSource>,
    pub form: Form,
    pub kernels: &'a Kernels,
}

impl Conversion<'_> {
    /// Converts some rows into `scratch`, which starts on a cache line. Each row is converted once.
    pub fn run<'s>(
        &self,
        rows: Range<usize>,
        pacer: &mut Pacer,
        scratch: &'s mut [u8],
    ) -> Result<Activations<'s>, Cancelled> {
        let (form, k) = (self.form, self.x.layout().columns);
        let stride = form.stride(k);
        let bytes = &mut scratch[..rows.len() * stride];
        let row_time = k as f32 * cost::ELEMENT + self.source.map_or(0.0, RowSource::row_time);
        let rows_per_job = Pacer::count(JOB_TIME / row_time).min(rows.len());
        let jobs = Mutex::new(bytes.chunks_mut(rows_per_job * stride).enumerate());
        pacer.run(rows.len().div_ceil(rows_per_job), rows_per_job as f32 * row_time, &|_| {
            let (job, out) = jobs.lock().next().expect("there is a chunk for each job");
            let first = rows.start + job * rows_per_job;
            self.convert(first..first + out.len() / stride, out.chunks_exact_mut(stride));
        })?;
        Ok(Activations { form, k, bytes, first: rows.start, pass_bytes: stride / form.passes() })
    }

    fn convert(&self, rows: Range<usize>, mut outs: ChunksExactMut<u8>) {
        let mut widened = Vec::new();
        let mut take = |x: &Input, rows: Range<usize>| {
            for (row, out) in rows.zip(&mut outs) {
                match self.form {
                    Form::Integers => copy_integers(x.row(row), out),
                    form => convert_floats(x.floats(row, &mut widened), form, self.kernels, out),
                }
            }
        };
        match self.source {
            // SAFETY: each row belongs to one job of one chunk.
            Some(source) => unsafe { source.produce(rows, &mut |x| take(x, 0..x.layout().rows)) },
            None => take(&self.x, rows),
        }
    }
}

impl Activations<'_> {
    /// What a row of X gives to one pass.
    #[inline]
    pub fn row(&self, row: usize, pass: usize) -> &[u8] {
        let index = (row - self.first) * self.form.passes() + pass;
        &self.bytes[index * self.pass_bytes..][..self.pass_bytes]
    }
}

/// Fills `out` with zeros from `len` on, and returns the part before that.
fn pad(out: &mut [u8], len: usize) -> &mut [u8] {
    out[len..].fill(0);
    &mut out[..len]
}

fn copy_integers(values: SharedSlice<i8>, out: &mut [u8]) {
    let (header, copy) = out.split_at_mut(INTEGER_HEADER);
    values.copy_to(bytemuck::cast_slice_mut(pad(copy, values.len())));
    // Sums of 16 bits vectorise best, and 256 bytes cannot overflow one.
    let part = |bytes: &[u8]| bytes.iter().fold(0u16, |sum, &x| sum.wrapping_add((x ^ 128).into()));
    let biased: i64 = copy.chunks(256).map(|bytes| i64::from(part(bytes))).sum();
    let sum = biased - 128 * i64::try_from(copy.len()).expect("a row is short");
    header[..8].copy_from_slice(&(-i64::from(BIAS) * sum).to_le_bytes());
}

fn convert_floats(values: SharedSlice<f32>, form: Form, kernels: &Kernels, out: &mut [u8]) {
    match form {
        Form::Quantised | Form::Refined => quantise(values, form, kernels, out),
        Form::Rotated => rotate(values, kernels, out),
        Form::Coefficients => {
            let outs = out.chunks_exact_mut(size_of::<Coefficients>());
            for (values, out) in values.runs().zip(outs) {
                *bytemuck::from_bytes_mut(out) = Coefficients::new(&values);
            }
        }
        _ => values.copy_to(bytemuck::cast_slice_mut(pad(out, 4 * values.len()))),
    }
}

fn quantise(values: SharedSlice<f32>, form: Form, kernels: &Kernels, out: &mut [u8]) {
    let (passes, pass_bytes) = (form.passes(), out.len() / form.passes());
    let out = out.as_mut_ptr().cast::<Group>();
    assert!(out.is_aligned() && values.len().div_ceil(GROUP) * size_of::<Group>() <= pass_bytes);
    let run = |values: SharedSlice<f32>, at: usize| {
        let (groups, out) = (values.len() / GROUP, out.wrapping_add(at));
        // SAFETY: each pass was just found to have room for all the row's groups.
        unsafe {
            (kernels.quantise)(&Row { values: values.as_ptr(), groups, passes, out, pass_bytes })
        };
    };
    run(values, 0);
    let rest = values.remainder(GROUP);
    if !rest.is_empty() {
        let mut last = [0.0; GROUP];
        rest.copy_to(&mut last[..rest.len()]);
        run(last[..].into(), values.len() / GROUP);
    }
}

fn rotate(values: SharedSlice<f32>, kernels: &Kernels, out: &mut [u8]) {
    let spans = &mut out[..values.len().div_ceil(SPAN) * size_of::<Span>()];
    for (index, out) in bytemuck::cast_slice_mut::<_, Span>(spans).iter_mut().enumerate() {
        let mut span = values.part(index * SPAN..values.len().min((index + 1) * SPAN));
        let (groups, mut padded) = (span.len().div_ceil(GROUP), None);
        if !span.len().is_multiple_of(GROUP) {
            let padded = padded.insert([0.0; SPAN]);
            span.copy_to(&mut padded[..span.len()]);
            span = padded[..].into();
        }
        // SAFETY: the span has this many whole groups.
        unsafe { (kernels.rotate)(&Rotation { values: span.as_ptr(), groups, out }) };
    }
}
