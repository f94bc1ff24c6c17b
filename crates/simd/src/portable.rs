//! Plain Rust, with vectors of one lane.

use half::f16;

use crate::{BIAS, Kernel, Simd};

/// Plain Rust, which runs anywhere and defines what each operation does.
#[derive(Clone, Copy)]
pub struct Portable;

#[inline]
fn float(bits: i32) -> f32 {
    f32::from_bits(bits.cast_unsigned())
}

#[inline]
fn map_bytes(a: i32, f: impl Fn(u8) -> u8) -> i32 {
    i32::from_ne_bytes(a.to_ne_bytes().map(f))
}

#[inline]
fn zip_shorts(a: i32, b: i32, f: impl Fn(i16, i16) -> i16) -> i32 {
    let ([a0, a1], [b0, b1]): ([i16; 2], [i16; 2]) = (bytemuck::cast(a), bytemuck::cast(b));
    bytemuck::cast([f(a0, b0), f(a1, b1)])
}

#[inline]
#[allow(clippy::cast_possible_truncation, reason = "the result is no larger than `a`")]
fn scale_short(a: i16, b: i16) -> i16 {
    ((i32::from(a) * i32::from(b) + (1 << 14)) >> 15) as i16
}

/// The product of two quads, with `bias` added to each signed weight.
///
/// Not inlined: its many copies would add much to the time that the CPU driver takes to compile.
#[inline(never)]
fn dot(w: i32, x: i32, bias: u8) -> i32 {
    let weight = |w: u8| i32::from((w ^ BIAS).cast_signed()) + i32::from(bias);
    let pairs = w.to_ne_bytes().into_iter().zip(x.to_ne_bytes());
    pairs.map(|(w, x)| weight(w) * i32::from(x.cast_signed())).sum()
}

macro_rules! scalar_operations {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) = $body:expr;)*) => {$(
        #[inline]
        fn $name(self, $($arg: $ty),*) -> i32 {
            $body
        }
    )*};
}

impl Simd for Portable {
    type Vector = i32;
    type Words<'a> = [i32; 4];
    type Products = i32;
    type Floats = [f32; 1];
    type Bytes = [i8; 4];

    const NAME: &str = "portable";
    const LANES: usize = 1;
    const HAS_DOT: bool = false;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    unsafe fn enter<K: Kernel>(args: &K::Args) {
        // SAFETY: the caller vouches for the arguments.
        unsafe { K::run(Self, args) }
    }

    accesses! {
        fn gather(table: *const i32, index: i32) -> i32 = table.add(index.cast_unsigned() as usize).read();
        fn load(from: *const u8) -> i32 = from.cast::<i32>().read_unaligned();
        fn load_u8(from: *const u8) -> i32 = from.read().into();
        fn load_i8(from: *const u8) -> i32 = from.cast::<i8>().read().into();
        fn load_u16(from: *const u8) -> i32 = from.cast::<u16>().read_unaligned().into();
        fn load_f16(from: *const u8) -> i32 =
            Self.splat_float(from.cast::<f16>().read_unaligned().to_f32());
        fn load_words<'a>(from: *const u8) -> Self::Words<'a> =
            from.cast::<[i32; 4]>().read_unaligned();
        fn store(to: *mut u8, a: i32) -> () = to.cast::<i32>().write_unaligned(a);
        fn store_u8(to: *mut u8, a: i32) -> () = to.write(a.to_le_bytes()[0]);
        fn store_u16(to: *mut u8, a: i32) -> () = {
            let [low, high, ..] = a.to_le_bytes();
            to.cast::<[u8; 2]>().write([low, high]);
        };
        fn store_f16(to: *mut u8, a: i32) -> () =
            to.cast::<f16>().write_unaligned(f16::from_f32(float(a)));
    }

    #[inline]
    unsafe fn load_first(self, _: *const u8, _: usize) -> i32 {
        0
    }

    #[inline]
    unsafe fn store_first(self, _: *mut u8, _: i32, _: usize) {}

    #[inline]
    fn interleave(self, a: i32, b: i32) -> [i32; 2] {
        [a, b]
    }

    #[inline]
    fn deinterleave(self, a: i32, b: i32) -> [i32; 2] {
        [a, b]
    }

    #[inline]
    fn largest_float(self, a: i32) -> f32 {
        float(a)
    }

    #[inline]
    fn sum_of_floats(self, a: i32) -> f32 {
        float(a)
    }

    #[inline]
    #[allow(clippy::cast_possible_truncation, reason = "that is the operation")]
    fn truncate(self, a: i32) -> i32 {
        float(a) as i32
    }

    #[inline]
    fn to_floats(self, a: i32) -> [f32; 1] {
        [float(a)]
    }

    #[inline]
    #[allow(clippy::cast_possible_truncation, reason = "the value is whole, and saturates")]
    fn round_to_bytes(self, a: [i32; 4]) -> [i8; 4] {
        a.map(|a| float(a).round_ties_even() as i8)
    }

    scalar_operations! {
        fn load_floats(from: &[f32; 1]) = Self.splat_float(from[0]);
        fn splat(value: i32) = value;
        fn and(a: i32, b: i32) = a & b;
        fn or(a: i32, b: i32) = a | b;
        fn xor(a: i32, b: i32) = a ^ b;
        fn add(a: i32, b: i32) = a.wrapping_add(b);
        fn sub(a: i32, b: i32) = a.wrapping_sub(b);
        fn mul(a: i32, b: i32) = a.wrapping_mul(b);
        fn max(a: i32, b: i32) = a.max(b);
        fn less(a: i32, b: i32) = -i32::from(a < b);
        fn select(mask: i32, yes: i32, no: i32) = (mask & yes) | (!mask & no);
        fn shl(a: i32, bits: usize) = a << bits;
        fn shr(a: i32, bits: usize) = (a.cast_unsigned() >> bits).cast_signed();
        fn shr_signed(a: i32, bits: usize) = a >> bits;
        fn largest_lane(a: i32) = a;
        fn sum_of_lanes(a: i32) = a;

        fn to_float(a: i32) = Self.splat_float(a as f32);
        fn fadd(a: i32, b: i32) = Self.splat_float(float(a) + float(b));
        fn fsub(a: i32, b: i32) = Self.splat_float(float(a) - float(b));
        fn fmul(a: i32, b: i32) = Self.splat_float(float(a) * float(b));
        fn fdiv(a: i32, b: i32) = Self.splat_float(float(a) / float(b));
        fn floor(a: i32) = Self.splat_float(float(a).floor());
        fn fma(sum: i32, a: i32, b: i32) = Self.fadd(sum, Self.fmul(a, b));
        fn fms(sum: i32, a: i32, b: i32) = Self.fsub(sum, Self.fmul(a, b));
        fn fsqrt(a: i32) = Self.splat_float(float(a).sqrt());
        fn fmax(a: i32, b: i32) = if float(a) > float(b) { a } else { b };
        fn fmin(a: i32, b: i32) = if float(a) < float(b) { a } else { b };
        fn fless(a: i32, b: i32) = -i32::from(float(a) < float(b));
        fn fequal(a: i32, b: i32) = -i32::from(float(a) == float(b));
        fn hadamard(a: i32) = a;

        fn add_shorts(a: i32, b: i32) = zip_shorts(a, b, i16::wrapping_add);
        fn sub_shorts(a: i32, b: i32) = zip_shorts(a, b, i16::wrapping_sub);
        fn max_shorts(a: i32, b: i32) = zip_shorts(a, b, i16::max);
        fn abs_shorts(a: i32) = zip_shorts(a, a, |a, _| a.wrapping_abs());
        fn scale_shorts(a: i32, b: i32) = zip_shorts(a, b, scale_short);

        fn shuffle_quads(a: i32, order: [u8; 4]) = map_bytes(i32::from_le_bytes(order), |i| {
            a.to_le_bytes().get(usize::from(i)).copied().unwrap_or(0)
        });
        fn add_bytes(a: i32, b: i32) =
            (a & 0x7f7f_7f7f).wrapping_add(b & 0x7f7f_7f7f) ^ ((a ^ b) & !0x7f7f_7f7f);
        fn look_up(table: [u8; 16], a: i32) = map_bytes(a, |code| table[usize::from(code & 15)]);
        fn leading_trit(a: i32) =
            map_bytes(a, |byte| (3 * u16::from(byte ^ (128 - BIAS))).to_be_bytes()[0]);

        fn pick(x: [i32; 4], i: usize) = x[i];
        fn dot(sum: i32, w: i32, x: [i32; 4], i: usize) = sum.wrapping_add(dot(w, x[i], BIAS));
        fn products(w: i32, x: [i32; 4], i: usize) = dot(w, x[i], BIAS);
        fn signed_products(w: i32, x: [i32; 4], i: usize) = dot(w, x[i], 0);
        fn add_products(a: i32, b: i32) = a + b;
        fn sum_products(sum: i32, products: i32) = sum.wrapping_add(products);
    }
}
