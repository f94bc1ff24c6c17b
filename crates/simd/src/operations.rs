//! What every instruction set provides.

use bytemuck::Pod;

/// What is added to a signed weight before [`Simd::dot`] reads it: x86 multiplies unsigned bytes
/// by signed ones, and Arm signed by signed.
pub const BIAS: u8 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

/// Adding this rounds a float below 2^22 to an integer, which the sum's low bits then hold.
pub const ROUNDER: f32 = 12_582_912.0;

/// Code that is compiled once for each instruction set.
pub trait Kernel {
    /// What it works on.
    type Args;

    /// Must be `#[inline(always)]`, like all that it calls, to get [`Simd::enter`]'s instructions.
    ///
    /// # Safety
    /// The pointers in `args` are valid as its type describes.
    unsafe fn run<S: Simd>(s: S, args: &Self::Args);
}

/// An instruction set. A value is proof that the machine has it.
///
/// Loads and stores need no alignment, and are unsafe only in that the memory must be valid.
#[allow(missing_docs, reason = "the plain operations are named after what they do to each lane")]
#[allow(clippy::missing_safety_doc, reason = "the rule for loads and stores is given above")]
pub trait Simd: Copy {
    type Vector: Copy;
    /// Four words of X, from which an operation picks one for all lanes.
    type Words<'a>: Copy;
    /// Products of bytes, in 16-bit sums that belong to the lanes of one vector.
    type Products: Copy;
    /// `[f32; LANES]`. A slice of floats can be cast to a slice of these.
    type Floats: Pod;
    /// `[i8; 4 * LANES]`.
    type Bytes: Pod;

    /// What settings and reports call the set.
    const NAME: &str;
    const LANES: usize;
    /// Whether [`Simd::dot`] is one instruction.
    const HAS_DOT: bool;

    /// A value, if this machine has the instructions.
    fn detect() -> Option<Self>;

    /// Runs a kernel with this set's instructions enabled.
    ///
    /// # Safety
    /// The machine has them, and [`Kernel::run`]'s conditions hold.
    unsafe fn enter<K: Kernel>(args: &K::Args);

    unsafe fn load(self, from: *const u8) -> Self::Vector;
    unsafe fn load_u8(self, from: *const u8) -> Self::Vector;
    unsafe fn load_i8(self, from: *const u8) -> Self::Vector;
    unsafe fn load_u16(self, from: *const u8) -> Self::Vector;
    unsafe fn load_f16(self, from: *const u8) -> Self::Vector;
    /// The 16 bytes must stay valid and unchanged for `'a`.
    unsafe fn load_words<'a>(self, from: *const u8) -> Self::Words<'a>;
    unsafe fn store(self, to: *mut u8, a: Self::Vector);
    /// Stores each lane's low byte.
    unsafe fn store_u8(self, to: *mut u8, a: Self::Vector);
    /// Stores each lane's low half.
    unsafe fn store_u16(self, to: *mut u8, a: Self::Vector);
    /// Rounds floats to the nearest f16, ties to even.
    unsafe fn store_f16(self, to: *mut u8, a: Self::Vector);
    /// Reads only the first `lanes`, which are fewer than all. The others are zero.
    unsafe fn load_first(self, from: *const u8, lanes: usize) -> Self::Vector;
    /// Writes only the first `lanes`, which are fewer than all.
    unsafe fn store_first(self, to: *mut u8, a: Self::Vector, lanes: usize);

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u8) -> Self::Vector {
        // SAFETY: the caller vouches for the memory.
        self.shl(unsafe { self.load_u16(from) }, 16)
    }

    /// Rounds floats to the nearest bf16, ties to even.
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8, a: Self::Vector) {
        let rounded = self.add(a, self.add(self.splat(0x7fff), self.lane_bits(a, 16, 1)));
        // Rounding could carry a NaN into an infinity or a zero, so it is only made quiet.
        let quiet = self.or(a, self.splat(1 << 22));
        let bits = self.select(self.fequal(a, a), rounded, quiet);
        // SAFETY: the caller vouches for the memory.
        unsafe { self.store_u16(to, self.shr(bits, 16)) }
    }

    /// Four vectors in a row, which Arm loads with one instruction. They should be used up before
    /// the next four are loaded.
    #[inline(always)]
    unsafe fn load_four(self, from: *const u8) -> [Self::Vector; 4] {
        let mut four = [self.splat(0); 4];
        for (i, vector) in four.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the memory.
            *vector = unsafe { self.load(from.add(i * 4 * Self::LANES)) };
        }
        four
    }

    /// The reverse of [`Simd::load_four`].
    #[inline(always)]
    unsafe fn store_four(self, to: *mut u8, four: [Self::Vector; 4]) {
        for (i, vector) in four.into_iter().enumerate() {
            // SAFETY: the caller vouches for the memory.
            unsafe { self.store(to.add(i * 4 * Self::LANES), vector) };
        }
    }

    /// `a`, which the compiler must have computed before it loads or settles anything more. It costs
    /// no instruction. Left alone, the compiler reorders a tile's sums until they spill.
    #[inline(always)]
    fn settle(self, a: Self::Vector) -> Self::Vector {
        a
    }

    /// The same for products.
    #[inline(always)]
    fn settle_products(self, a: Self::Products) -> Self::Products {
        a
    }

    /// Words `i` of three in a row that are all needed, which Arm loads with one instruction.
    #[inline(always)]
    unsafe fn load_nth_words<'a>(self, array: *const u8, i: usize) -> Self::Words<'a> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.load_words(array.add(16 * i)) }
    }

    /// Word `i` of the table for each lane's `i`, all of which must be in it.
    unsafe fn gather(self, table: *const i32, indices: Self::Vector) -> Self::Vector;

    fn load_floats(self, from: &Self::Floats) -> Self::Vector;
    fn to_floats(self, a: Self::Vector) -> Self::Floats;

    fn splat(self, value: i32) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The low half of the product.
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// All ones where `a` is less than `b`, and otherwise zero.
    fn less(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `yes` in the lanes where `mask` is all ones, and `no` where it is zero.
    fn select(self, mask: Self::Vector, yes: Self::Vector, no: Self::Vector) -> Self::Vector;
    fn shl(self, a: Self::Vector, bits: usize) -> Self::Vector;
    fn shr(self, a: Self::Vector, bits: usize) -> Self::Vector;
    fn shr_signed(self, a: Self::Vector, bits: usize) -> Self::Vector;
    fn largest_lane(self, a: Self::Vector) -> i32;
    fn sum_of_lanes(self, a: Self::Vector) -> i32;
    /// The lanes `a0, b0, a1, b1` and so on, which fill two vectors.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// The even lanes of `a` and then of `b`; and their odd lanes. It undoes [`Simd::interleave`].
    fn deinterleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    fn to_float(self, a: Self::Vector) -> Self::Vector;
    fn fadd(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn fsub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn fmul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn fdiv(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn floor(self, a: Self::Vector) -> Self::Vector;
    /// `sum + a * b`.
    fn fma(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `sum - a * b`.
    fn fms(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn fsqrt(self, a: Self::Vector) -> Self::Vector;
    /// NaN where `b` is. Where only `a` is NaN the sets differ, so put a constant first.
    fn fmax(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// NaN is treated as by [`Simd::fmax`].
    fn fmin(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// All ones where `a` is less than `b`, and otherwise, as for NaN, zero.
    fn fless(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// All ones where `a` equals `b`, and otherwise, as for NaN, zero.
    fn fequal(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Rounds floats below 2^31 to integers, towards zero.
    fn truncate(self, a: Self::Vector) -> Self::Vector;
    /// Whether a NaN lane counts differs among the sets.
    fn largest_float(self, a: Self::Vector) -> f32;
    fn sum_of_floats(self, a: Self::Vector) -> f32;
    /// The Walsh-Hadamard transform across the lanes, not normalised.
    fn hadamard(self, a: Self::Vector) -> Self::Vector;
    /// Rounds floats below 2^31 to the nearest i8, ties to even.
    fn round_to_bytes(self, a: [Self::Vector; 4]) -> Self::Bytes;

    fn add_shorts(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub_shorts(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max_shorts(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn abs_shorts(self, a: Self::Vector) -> Self::Vector;
    /// `a * b / 32768`, rounded. `b` holds no -32768.
    fn scale_shorts(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Byte `i` of each lane becomes its byte `order[i]`, or zero where that is above 3.
    fn shuffle_quads(self, a: Self::Vector, order: [u8; 4]) -> Self::Vector;
    fn add_bytes(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Each byte, which is below 16, becomes that entry of the table.
    fn look_up(self, table: [u8; 16], a: Self::Vector) -> Self::Vector;
    /// The first digit of each byte as a base-3 fraction of 256. The bytes have had `128 - BIAS`
    /// added, so that [`Simd::dot`] reads them in order.
    fn leading_trit(self, a: Self::Vector) -> Self::Vector;

    /// Word `i`, which is below 4, in every lane.
    fn pick(self, x: Self::Words<'_>, i: usize) -> Self::Vector;
    /// Adds to each lane of `sum` the product of its quad of `w` with quad `i` of `x`.
    fn dot(self, sum: Self::Vector, w: Self::Vector, x: Self::Words<'_>, i: usize) -> Self::Vector;

    /// The first part of [`Simd::dot`] on a set without that instruction. It is right only while
    /// every two products, and every two of all that are added to them, sum to an i16.
    fn products(self, w: Self::Vector, x: Self::Words<'_>, i: usize) -> Self::Products;
    /// The same for any `w`, from which it takes [`BIAS`] first. `x` holds no -128.
    fn signed_products(self, w: Self::Vector, x: Self::Words<'_>, i: usize) -> Self::Products;
    fn add_products(self, a: Self::Products, b: Self::Products) -> Self::Products;
    /// The last part: it adds each lane's products to that lane of `sum`.
    fn sum_products(self, sum: Self::Vector, products: Self::Products) -> Self::Vector;

    /// The low shorts of `a` and `b` as pairs, and their high shorts.
    #[inline(always)]
    fn transpose_shorts(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        [
            self.or(self.lane_bits(a, 0, 16), self.shl(b, 16)),
            self.or(self.shr(a, 16), self.and(b, self.splat(-1 << 16))),
        ]
    }

    /// The low byte of each short of `even`, followed by that of `odd`.
    #[inline(always)]
    fn merge_low_bytes(self, even: Self::Vector, odd: Self::Vector) -> Self::Vector {
        let (low, high) = (self.splat(0x00ff_00ff), self.splat(!0x00ff_00ff));
        self.or(self.and(even, low), self.and(self.shl(odd, 8), high))
    }

    /// The start of a sum that stays below 2^22 and ends in [`Simd::close_sum`].
    #[inline(always)]
    fn open_sum(self) -> Self::Vector {
        self.splat(0)
    }

    /// Such a sum as a float.
    #[inline(always)]
    fn close_sum(self, sum: Self::Vector) -> Self::Vector {
        self.to_float(sum)
    }

    /// The `width` bits of each byte from bit `from` on, moved to bit `to`.
    #[inline(always)]
    fn byte_bits(self, a: Self::Vector, from: usize, width: usize, to: usize) -> Self::Vector {
        let moved = if from > to { self.shr(a, from - to) } else { self.shl(a, to - from) };
        self.and(moved, self.splat_byte(((1 << width) - 1) << to))
    }

    /// Fields of bytes, side by side from the lowest bit up. Each is a vector, its first bit and its
    /// width. All but the first are at most two bits wide, and may be empty.
    #[inline(always)]
    fn join_byte_bits(self, fields: [(Self::Vector, usize, usize); 3]) -> Self::Vector {
        let [(a, from, width), second, third] = fields;
        let joined = self.byte_bits(a, from, width, 0);
        let joined = self.or(joined, self.byte_bits(second.0, second.1, second.2, width));
        self.or(joined, self.byte_bits(third.0, third.1, third.2, width + second.2))
    }

    /// The low (0) or high (1) nibble of each byte of `a`, with bits of `top`'s bytes above it.
    #[inline(always)]
    fn topped_nibbles(
        self,
        a: Self::Vector,
        nibble: usize,
        top: Self::Vector,
        from: usize,
        width: usize,
    ) -> Self::Vector {
        self.or(self.byte_bits(a, 4 * nibble, 4, 0), self.byte_bits(top, from, width, 4))
    }

    /// Byte `i` of each lane.
    #[inline(always)]
    fn byte(self, a: Self::Vector, i: usize) -> Self::Vector {
        self.lane_bits(a, 8 * i, 8)
    }

    /// The `width` bits of each lane from bit `from` on.
    #[inline(always)]
    fn lane_bits(self, a: Self::Vector, from: usize, width: usize) -> Self::Vector {
        self.and(self.shr(a, from), self.splat((1 << width) - 1))
    }

    /// The bits of a float's magnitude. As integers these are in order, with NaN the largest.
    #[inline(always)]
    fn magnitude(self, a: Self::Vector) -> Self::Vector {
        self.and(a, self.splat(i32::MAX))
    }

    /// The polynomial in `x` with these coefficients, from the constant up.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N], x: Self::Vector) -> Self::Vector {
        let mut sum = self.splat_float(coefficients[N - 1]);
        for i in (0..N - 1).rev() {
            sum = self.fma(self.splat_float(coefficients[i]), sum, x);
        }
        sum
    }

    #[inline(always)]
    fn triple_bytes(self, a: Self::Vector) -> Self::Vector {
        self.add_bytes(a, self.add_bytes(a, a))
    }

    #[inline(always)]
    fn splat_byte(self, value: u8) -> Self::Vector {
        self.splat(i32::from_ne_bytes([value; 4]))
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Vector {
        self.splat(value.to_bits().cast_signed())
    }
}

/// The indices with which a shuffle of 16 bytes does what [`Simd::shuffle_quads`] describes.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
pub(crate) fn quad_indices(order: [u8; 4]) -> [u32; 4] {
    let index = |i: usize| if order[i] < 4 { order[i] } else { 128 };
    let first = u32::from_le_bytes([index(0), index(1), index(2), index(3)]);
    [first, first + 0x0404_0404, first + 0x0808_0808, first + 0x0c0c_0c0c]
}
