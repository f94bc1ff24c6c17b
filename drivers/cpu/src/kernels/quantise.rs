//! Quantising activations to eight bits, with one scale for every 32, as llama.cpp does.

use std::mem::offset_of;

use ork_simd::{Kernel, ROUNDER, Simd};

use crate::layout::GROUP;

/// 32 activations, with the sums that spare the kernels from centring the weights' codes.
///
/// The halves lie apart, or Arm would always load both at once and run out of registers.
#[repr(C)]
pub struct Group {
    /// Codes run from -127 to 127.
    first_codes: [i8; 16],
    /// Not a number, if any of the activations is not finite.
    scale: f32,
    /// The scale times the sum of the codes.
    sum: f32,
    /// -128 times the sum of the codes.
    bias: i32,
    /// The same for the first 16.
    first_bias: i32,
    second_codes: [i8; 16],
}

/// Loads the parts of a [`Group`] into vectors.
#[derive(Clone, Copy)]
pub struct Reader<'a, S> {
    pub s: S,
    group: &'a Group,
    at_once: bool,
}

impl<'a, S: Simd> Reader<'a, S> {
    /// Reads group `index` of a converted row.
    ///
    /// # Safety
    /// The row has that group, and lives for `'a`.
    #[inline(always)]
    pub unsafe fn new(s: S, row: *const u8, index: usize) -> Self {
        // SAFETY: passed on to the caller.
        Self { s, group: unsafe { &*row.cast::<Group>().add(index) }, at_once: false }
    }

    /// Has Arm load all the parts with one instruction. That takes three registers in a row.
    #[inline(always)]
    pub fn at_once(self) -> Self {
        Self { at_once: true, ..self }
    }

    #[inline(always)]
    fn words(self, third: usize) -> S::Words<'a> {
        let start = std::ptr::from_ref(self.group).cast::<u8>();
        // SAFETY: a group is three times 16 bytes, and the result borrows it.
        unsafe {
            if self.at_once {
                self.s.load_nth_words(start, third)
            } else {
                self.s.load_words(start.add(16 * third))
            }
        }
    }

    /// The field at this offset, in every lane.
    #[inline(always)]
    fn field(self, offset: usize) -> S::Vector {
        self.s.pick(self.words(1), offset % 16 / 4)
    }

    /// The 16 codes of one half.
    #[inline(always)]
    pub fn codes(self, half: usize) -> S::Words<'a> {
        self.words(2 * half)
    }

    #[inline(always)]
    pub fn scale(self) -> S::Vector {
        self.field(offset_of!(Group, scale))
    }

    /// `-zero` times the sum of the codes, or of one half of them. `zero` is 0 or a power of two.
    #[inline(always)]
    pub fn correction(self, zero: u8, half: Option<usize>) -> S::Vector {
        let s = self.s;
        let (all, first) =
            (self.field(offset_of!(Group, bias)), self.field(offset_of!(Group, first_bias)));
        let bias = match half {
            None => all,
            Some(0) => first,
            Some(_) => s.sub(all, first),
        };
        if zero == 0 { s.splat(0) } else { s.shr_signed(bias, zero.leading_zeros() as usize) }
    }

    /// The sum of the activations, or of one half of them.
    #[inline(always)]
    pub fn total(self, half: Option<usize>) -> S::Vector {
        let (s, all) = (self.s, self.field(offset_of!(Group, sum)));
        let minus_first = s.fmul(s.to_float(self.correction(1, Some(0))), self.scale());
        match half {
            None => all,
            Some(0) => s.fsub(s.splat(0), minus_first),
            Some(_) => s.fadd(all, minus_first),
        }
    }
}

/// Whole groups of one row.
pub struct Row {
    pub values: *const f32,
    pub groups: usize,
    /// Each pass after the first quantises what rounding has lost so far.
    pub passes: usize,
    pub out: *mut Group,
    /// Bytes from one pass's groups to the next's.
    pub pass_bytes: usize,
}

pub struct Quantise;

impl Kernel for Quantise {
    type Args = Row;

    #[inline(always)]
    unsafe fn run<S: Simd>(s: S, row: &Row) {
        for g in 0..row.groups {
            // SAFETY: the caller vouches for this many groups behind each pointer.
            unsafe {
                let mut values = [s.splat(0); GROUP];
                for v in 0..GROUP / S::LANES {
                    values[v] = s.load(row.values.add(GROUP * g + v * S::LANES).cast());
                }
                for pass in 0..row.passes {
                    quantise(s, &mut values, &mut *row.out.byte_add(pass * row.pass_bytes).add(g));
                }
            }
        }
    }
}

/// Leaves in `values`, of which the first `32 / LANES` are used, what rounding lost.
#[inline(always)]
fn quantise<S: Simd>(s: S, values: &mut [S::Vector; GROUP], out: &mut Group) {
    let vectors = GROUP / S::LANES;
    let mut largest = s.magnitude(values[0]);
    for v in 1..vectors {
        largest = s.max(largest, s.magnitude(values[v]));
    }
    let largest = f32::from_bits(s.largest_lane(largest).cast_unsigned());
    let scale = (largest * (1.0 / 127.0)).max(f32::MIN_POSITIVE);
    let (inverse, rounder) = (s.splat_float(1.0 / scale), s.splat_float(ROUNDER));
    let mut sums = [s.splat(0); 2];
    for v in 0..vectors {
        let codes = s.sub(s.fma(rounder, values[v], inverse), rounder);
        let half = 2 * v / vectors;
        let to = if half == 0 { &mut out.first_codes } else { &mut out.second_codes };
        // SAFETY: a half is a whole number of vectors.
        unsafe { s.store_u8(to[v * S::LANES % 16..].as_mut_ptr().cast(), codes) };
        sums[half] = s.add(sums[half], codes);
        values[v] = s.fma(values[v], s.to_float(codes), s.splat_float(-scale));
    }
    let (first, all) = (s.sum_of_lanes(sums[0]), s.sum_of_lanes(s.add(sums[0], sums[1])));
    out.scale = if largest.is_finite() { scale } else { f32::NAN };
    out.sum = out.scale * all as f32;
    (out.bias, out.first_bias) = (all.wrapping_mul(-128), first.wrapping_mul(-128));
}
