//! Copying a row to one of another type or stride.

use ork_graph::DataType::{self, BF16, F16, F32, I32, Q4_0, Q8_0};
use ork_simd::{Portable, Simd};

use super::{Buffer, Floats, Row, blocks, chunks};

impl Row<'_> {
    /// Copies a row of the same length, converting its elements. Within one type every bit stays.
    #[inline]
    pub fn copy_from<S: Simd>(self, s: S, from: Row) {
        assert!(self.len == from.len);
        if self.ty == from.ty {
            move_elements(from, self);
        } else if self.is_dense() && from.is_dense() && (self.ty == F32 || from.ty == F32) {
            convert_dense(s, from, self);
        } else {
            convert_in_steps(s, from, self);
        }
    }
}

/// Both have one type and length.
#[inline(never)]
fn move_elements(from: Row, to: Row) {
    #[inline(always)]
    unsafe fn one_by_one<T: Copy>(from: Row, to: Row) {
        // SAFETY: the caller vouches that `T` has the size of an element.
        unsafe {
            if from.stride == 0 && to.stride == size_of::<T>() && to.len > 0 {
                // With the value and the stride known, this loop becomes vector stores.
                let value = from.start.cast::<T>().read();
                (0..to.len).for_each(|i| to.start.cast::<T>().add(i).write(value));
                return;
            }
            for i in 0..to.len {
                let value = from.start.add(i * from.stride).cast::<T>().read();
                to.start.add(i * to.stride).cast::<T>().write(value);
            }
        }
    }

    // SAFETY: both rows are valid, and quantised ones are dense.
    unsafe {
        match to.ty.block_bytes() {
            _ if from.is_dense() && to.is_dense() => {
                std::ptr::copy(from.start, to.start, to.distance(to.len));
            }
            1 => one_by_one::<u8>(from, to),
            2 => one_by_one::<u16>(from, to),
            4 => one_by_one::<u32>(from, to),
            _ => one_by_one::<u64>(from, to),
        }
    }
}

/// Vectors convert only between dense f32 and another dense type. Anything else is a chain of up to
/// four such steps: make dense, widen, narrow, spread out.
#[inline(never)]
fn convert_in_steps<S: Simd>(s: S, from: Row, to: Row) {
    let mut buffers = [Buffer::new(), Buffer::new(), Buffer::new()];
    let steps = [
        (!from.is_dense()).then_some(from.ty),
        (from.ty != F32 && to.ty != F32).then_some(F32),
        (!to.is_dense()).then_some(to.ty),
    ];
    for chunk in chunks(to.len) {
        let mut latest = from.part(chunk.clone());
        for (ty, buffer) in steps.into_iter().flatten().zip(&mut buffers) {
            let next = buffer.row(ty, chunk.len());
            next.copy_from(s, latest);
            latest = next;
        }
        to.part(chunk).copy_from(s, latest);
    }
}

/// Both are dense and of one length, and exactly one is f32.
#[inline(never)]
fn convert_dense<S: Simd>(s: S, from: Row, to: Row) {
    let (wide, narrow, is_widening) =
        if to.ty == F32 { (to, from, true) } else { (from, to, false) };
    let (floats, bytes) = (wide.floats(), narrow.start);
    // SAFETY: `narrow` is as long as `floats`, is dense, and has the type that each arm takes.
    unsafe {
        match (narrow.ty, is_widening) {
            (F16 | BF16, _) => {
                let whole = floats.len() / S::LANES * S::LANES;
                let (ty, rest) = (narrow.ty, floats.part(whole..floats.len()));
                with_instructions!(s, halves(s, floats.part(0..whole), ty, bytes, is_widening));
                if rest.len() > 0 {
                    halves(Portable, rest, ty, bytes.add(2 * whole), is_widening);
                }
            }
            (Q8_0, true) => with_instructions!(s, blocks::decode_q8_0(s, bytes, floats)),
            (Q8_0, false) => with_instructions!(s, blocks::encode_q8_0(s, floats, bytes)),
            (Q4_0, true) => with_instructions!(s, blocks::decode_q4_0(s, bytes, floats)),
            (Q4_0, false) => with_instructions!(s, blocks::encode_q4_0(s, floats, bytes)),
            (I32, true) => (0..to.len).for_each(|i| floats.set(i, from.integer(i) as f32)),
            #[allow(clippy::cast_possible_truncation, reason = "it goes towards zero")]
            (I32, false) => (0..to.len).for_each(|i| to.set_integer(i, floats.get(i) as i32)),
            (ty, _) => unreachable!("the operator was checked not to convert {ty}"),
        }
    }
}

/// Converts whole vectors from or to as many f16 or bf16 at `bytes`.
#[inline(always)]
unsafe fn halves<S: Simd>(s: S, floats: Floats, ty: DataType, bytes: *mut u8, is_widening: bool) {
    let vectors = (0..floats.len() / S::LANES).map(|vector| vector * S::LANES);
    let wide = floats.row().start;
    // SAFETY: the caller vouches for `bytes`, and each vector is within `floats`.
    unsafe {
        macro_rules! each {
            (|$wide:ident, $narrow:ident| $convert:expr) => {
                for first in vectors {
                    let ($wide, $narrow) = (wide.add(4 * first), bytes.add(2 * first));
                    $convert;
                }
            };
        }
        match (ty, is_widening) {
            (F16, true) => each!(|wide, narrow| s.store(wide, s.load_f16(narrow))),
            (F16, false) => each!(|wide, narrow| s.store_f16(narrow, s.load(wide))),
            (_, true) => each!(|wide, narrow| s.store(wide, s.load_bf16(narrow))),
            (_, false) => each!(|wide, narrow| s.store_bf16(narrow, s.load(wide))),
        }
    }
}
