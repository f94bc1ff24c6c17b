//! Each instruction set that this machine has does, lane by lane, what the portable one does.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::{cast_slice, pod_read_unaligned};
use fastrand::Rng;
use half::{bf16, f16};
use ork_simd::{Exponential, Portable, Simd};

/// The lanes of the widest set.
const LANES: usize = 16;

macro_rules! on_every_set {
    ($check:ident) => {{
        fn on<S: Simd>() {
            let name = std::any::type_name::<S>();
            match S::detect() {
                Some(s) => (0..50).for_each(|seed| $check(s, &mut Rng::with_seed(seed))),
                // Not `eprintln!`, whose output the test runner hides.
                None => {
                    writeln!(std::io::stderr(), "skipped {name}: this machine lacks it").unwrap()
                }
            }
        }
        on::<Portable>();
        #[cfg(target_arch = "x86_64")]
        let () = {
            on::<ork_simd::Avx2<false>>();
            on::<ork_simd::Avx2<true>>();
            on::<ork_simd::Avx512<false>>();
            on::<ork_simd::Avx512<true>>();
        };
        #[cfg(target_arch = "aarch64")]
        let () = {
            on::<ork_simd::Neon<false>>();
            on::<ork_simd::Neon<true>>();
        };
    }};
}

fn load<S: Simd>(s: S, lanes: &[i32]) -> S::Vector {
    s.load_floats(&pod_read_unaligned(cast_slice(&lanes[..S::LANES])))
}

fn lanes<S: Simd>(s: S, vector: S::Vector) -> Vec<i32> {
    cast_slice(&[s.to_floats(vector)]).to_vec()
}

/// Multiples of a half, so that sums and products are exact and rounding has ties.
fn halves(rng: &mut Rng) -> [f32; LANES] {
    [(); LANES].map(|()| f32::from(rng.i16(-300..300)) / 2.0)
}

/// The result of each operation that treats its lanes alike. `f` and `g` hold floats.
fn lane_by_lane<S: Simd>(s: S, [a, b, f, g]: [S::Vector; 4], x: &[i8; 16]) -> Vec<S::Vector> {
    // SAFETY: `x` has 16 bytes, and outlives the words.
    let words = unsafe { s.load_words(x.as_ptr().cast()) };
    let (nibbles, small) = (s.byte_bits(a, 4, 4, 0), s.byte_bits(b, 0, 5, 0));
    let (table, sum) = (*b"0123456789abcdef", s.shr_signed(b, 12));
    vec![
        s.and(a, b),
        s.or(a, b),
        s.add(a, b),
        s.sub(a, b),
        s.mul(a, b),
        // SAFETY: the indices are below 4.
        unsafe { s.gather([7, -1, 0, 9].as_ptr(), s.and(a, s.splat(3))) },
        s.max(a, b),
        s.less(a, b),
        s.shl(a, 5),
        s.shr(a, 5),
        s.byte(a, 2),
        s.to_float(a),
        s.fadd(f, g),
        s.fsub(f, g),
        s.fmul(f, g),
        s.fdiv(f, s.splat_float(3.0)),
        s.floor(f),
        s.fma(f, f, g),
        s.fms(f, f, g),
        s.fsqrt(s.magnitude(f)),
        s.fmax(f, g),
        s.fmin(f, g),
        s.fequal(f, s.floor(f)),
        s.select(s.fless(f, g), a, s.xor(a, b)),
        s.truncate(f),
        s.add_bytes(a, b),
        s.look_up(table, nibbles),
        s.leading_trit(a),
        s.topped_nibbles(a, 0, b, 2, 2),
        s.topped_nibbles(a, 1, b, 7, 1),
        s.join_byte_bits([(a, 5, 3), (b, 5, 1), (f, 6, 2)]),
        s.join_byte_bits([(a, 2, 2), (b, 0, 0), (f, 0, 0)]),
        s.pick(words, 3),
        s.dot(sum, a, words, 1),
        s.sum_products(
            sum,
            s.add_products(s.products(small, words, 0), s.products(nibbles, words, 2)),
        ),
        s.sum_products(sum, s.signed_products(a, words, 3)),
        s.add_shorts(a, b),
        s.sub_shorts(a, b),
        s.max_shorts(a, b),
        s.abs_shorts(a),
        s.scale_shorts(a, s.or(b, s.splat(0x0001_0001))),
        s.transpose_shorts(a, b)[0],
        s.transpose_shorts(a, b)[1],
        s.merge_low_bytes(a, b),
        s.shuffle_quads(a, [4, 3, 0, 1]),
        s.close_sum(s.add(s.open_sum(), sum)),
    ]
}

#[test]
fn operations_within_lanes_agree() {
    fn check<S: Simd>(s: S, rng: &mut Rng) {
        let [a, b] = [(); 2].map(|()| [(); LANES].map(|()| rng.i32(..)));
        let inputs = [a, b, bytemuck::cast(halves(rng)), bytemuck::cast(halves(rng))];
        let x = [(); 16].map(|()| rng.i8(-127..));
        let results = lane_by_lane(s, inputs.map(|input| load(s, &input)), &x);
        for lane in 0..S::LANES {
            let found = Vec::from_iter(results.iter().map(|&result| lanes(s, result)[lane]));
            assert_eq!(found, lane_by_lane(Portable, inputs.map(|input| input[lane]), &x));
        }
    }
    on_every_set!(check);
}

#[test]
fn operations_across_lanes_give_their_definitions() {
    fn check<S: Simd>(s: S, rng: &mut Rng) {
        let integers = Vec::from_iter((0..S::LANES).map(|_| rng.i32(-1 << 20..1 << 20)));
        assert_eq!(s.sum_of_lanes(load(s, &integers)), integers.iter().sum());
        assert_eq!(Some(&s.largest_lane(load(s, &integers))), integers.iter().max());

        let floats = [(); 4].map(|()| halves(rng));
        let vectors = floats.map(|floats| load(s, cast_slice(&floats)));
        let first = floats[0][..S::LANES].iter().copied();
        assert_eq!(s.sum_of_floats(vectors[0]), first.clone().sum());
        assert_eq!(Some(s.largest_float(vectors[0])), first.reduce(f32::max));
        let [a, b] = [lanes(s, vectors[0]), lanes(s, vectors[1])];
        let mixed = s.interleave(vectors[0], vectors[1]);
        let expected = a.iter().zip(&b).flat_map(|(&a, &b)| [a, b]);
        assert!(mixed.iter().flat_map(|&half| lanes(s, half)).eq(expected));
        assert_eq!(s.deinterleave(mixed[0], mixed[1]).map(|half| lanes(s, half)), [a, b]);

        let term = |row: usize, lane: usize| {
            floats[0][lane] * if (row & lane).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
        };
        let expected = (0..S::LANES).map(|row| (0..S::LANES).map(|lane| term(row, lane)).sum());
        assert_eq!(
            cast_slice::<_, f32>(&lanes(s, s.hadamard(vectors[0]))),
            Vec::<f32>::from_iter(expected)
        );

        let in_order = floats.iter().flat_map(|floats| &floats[..S::LANES]);
        let expected = in_order.map(|value| value.round_ties_even().clamp(-128.0, 127.0));
        let bytes = [s.round_to_bytes(vectors)];
        assert!(cast_slice::<_, i8>(&bytes).iter().map(|&byte| f32::from(byte)).eq(expected));
    }
    on_every_set!(check);
}

#[test]
fn a_word_past_the_fourth_is_not_read() {
    fn check<S: Simd>(s: S, _: &mut Rng) {
        let memory = [1i32; 8];
        // SAFETY: `memory` has more than 16 bytes, and outlives the words.
        let words = unsafe { s.load_words(memory.as_ptr().cast()) };
        assert!(catch_unwind(AssertUnwindSafe(|| s.pick(words, 4))).is_err());
    }
    on_every_set!(check);
}

#[test]
fn narrow_and_partial_accesses_touch_only_their_elements() {
    fn check<S: Simd>(s: S, rng: &mut Rng) {
        let values = halves(rng).map(|value| value * rng.f32());
        let vector = load(s, cast_slice(&values));
        let bytes = [(); LANES].map(|()| rng.i8(..));
        let (mut short, mut brain) = ([f16::ONE; LANES + 1], [bf16::ONE; LANES + 1]);
        let (count, mut part) = (rng.usize(..S::LANES), [1f32; LANES]);
        // SAFETY: each array has an element for every lane.
        let loaded = unsafe {
            s.store_f16(short.as_mut_ptr().cast(), vector);
            s.store_bf16(brain.as_mut_ptr().cast(), vector);
            s.store_first(part.as_mut_ptr().cast(), vector, count);
            [
                s.load_f16(short.as_ptr().cast()),
                s.load_bf16(brain.as_ptr().cast()),
                s.to_float(s.load_i8(bytes.as_ptr().cast())),
                s.load_first(values.as_ptr().cast(), count),
            ]
        };
        assert_eq!((short[S::LANES], brain[S::LANES]), (f16::ONE, bf16::ONE));
        for (i, &value) in values[..S::LANES].iter().enumerate() {
            let (kept, stored) = if i < count { (value, value) } else { (0.0, 1.0) };
            let rounded = (f16::from_f32(value).to_f32(), bf16::from_f32(value).to_f32());
            let found = loaded.map(|vector| cast_slice::<_, f32>(&lanes(s, vector))[i]);
            assert_eq!(found, [rounded.0, rounded.1, bytes[i].into(), kept]);
            assert_eq!(part[i], stored);
        }
    }
    on_every_set!(check);
}

#[test]
fn exponentials_keep_their_stated_accuracy() {
    fn check<S: Simd>(s: S, rng: &mut Rng) {
        let exp = |x: f32| f64::from(s.largest_float(s.exp(s.splat_float(x))));
        let tanh = |x: f32| f64::from(s.largest_float(s.tanh(s.splat_float(x))));
        for _ in 0..200 {
            let x = rng.f32() * 175.6 - 86.9;
            assert!((exp(x) / f64::from(x).exp() - 1.0).abs() < 3e-7, "exp {x}");
            let x = x * 0.5f32.powi(rng.i32(0..16));
            let expected = f64::from(x).tanh();
            assert!((tanh(x) - expected).abs() <= (2e-6 * expected.abs()).min(2e-7), "tanh {x}");
        }
        let edges = [f32::NEG_INFINITY, -87.0, 0.0, 88.73, f32::INFINITY];
        assert_eq!(edges.map(exp), [0.0, 0.0, 1.0, f64::INFINITY, f64::INFINITY]);
        assert_eq!(edges.map(tanh), [-1.0, -1.0, 0.0, 1.0, 1.0]);
        assert!(exp(88.72).is_finite() && exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
    }
    on_every_set!(check);
}
