//! Cases for the operators that move elements. Every bit of their results must match.

#![allow(missing_docs, reason = "each list's name says what it has")]

use ork_driver_api::BadIndex;
use ork_graph::DataType::{self, BF16, F16, F32, I8, I32, I64, Q4_0, Q8_0};
use ork_graph::{Operator, Windows};

use super::{Form, PLAIN, Runner, Spacing, Suite};

const UNQUANTISED: [DataType; 6] = [F32, F16, BF16, I8, I32, I64];

/// Every pair of types that a copy takes.
fn conversions() -> Vec<[DataType; 2]> {
    let types = [F32, F16, BF16, Q8_0, Q4_0];
    let pairs = types.into_iter().flat_map(|from| types.map(|to| [from, to]));
    let pairs = pairs.filter(|[from, to]| from == to || from.is_float() || to.is_float());
    pairs.chain([[F32, I32], [I32, F32], [I8, I8], [I32, I32], [I64, I64]]).collect()
}

/// Dense on both sides, and then at random.
fn forms(suite: &mut Suite, types: [DataType; 2]) -> [[Form; 2]; 3] {
    let has_blocks = types.iter().any(|ty| ty.is_quantised());
    let spacings = if has_blocks { &Spacing::DENSE_ROWS[..] } else { &Spacing::ALL };
    let mut random = || types.map(|ty| (ty, suite.choose(spacings)));
    [types.map(|ty| (ty, Spacing::Dense)), random(), random()]
}

/// Row lengths that suit both types.
fn lengths(types: [DataType; 2]) -> [usize; 3] {
    if types.iter().any(|ty| ty.is_quantised()) { [32, 96, 1120] } else { [1, 37, 1101] }
}

pub fn copies_between_types(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    for types in conversions() {
        for len in lengths(types) {
            for [x, y] in forms(suite, types) {
                suite.input_in(x, &[len, 3, 2], -120.0..120.0).check(
                    Operator::Copy,
                    y,
                    &[len, 3, 2],
                );
            }
        }
    }
    assert_eq!(suite.count, 252);
}

pub fn copies_between_shapes_and_spacings(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    for (from, to) in [
        ([35, 18, 2, 1], [35, 18, 2, 1]),
        ([64, 32, 1, 1], [64, 32, 1, 1]),
        ([3, 300, 2, 1], [900, 2, 1, 1]),
        ([900, 1, 1, 2], [3, 300, 1, 2]),
        ([6, 5, 4, 3], [4, 9, 2, 5]),
        ([1, 20, 1, 18], [18, 1, 20, 1]),
    ] {
        for (x, y) in Spacing::ALL.into_iter().flat_map(|x| Spacing::ALL.map(|y| (x, y))) {
            for ty in [F32, F16] {
                suite.input((F32, x), &from).check(Operator::Copy, (ty, y), &to);
            }
        }
    }
    for types in [[F32, Q8_0], [Q4_0, F16], [Q8_0, Q8_0]] {
        for [x, y] in forms(suite, types) {
            suite.input(x, &[96, 2, 2]).check(Operator::Copy, y, &[64, 3, 2]);
        }
    }
    assert_eq!(suite.count, 309);
}

pub fn rounding_of_special_values(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    // Ties for each type, the edges of f16, and what no type can hold.
    let values =
        [0.0, 1.000_488_281_25, 1.003_906_25, 1.011_718_75, 3e-8, 1e-6, 65520.0, 3e9, 1e39];
    for ty in [F16, BF16, I32] {
        let signed = |n: usize| values[n / 2 % values.len()] * [1.0, -1.0][n % 2];
        suite.input_with(PLAIN, &[54], |_, n| signed(n));
        suite.check(Operator::Copy, (ty, Spacing::Dense), &[54]);
    }
    // Blocks of zeros, blocks whose extremes tie, and values halfway between codes.
    for ty in [Q8_0, Q4_0] {
        for limit in [0, 2, 16, 254] {
            suite.input_with(PLAIN, &[640], |rng, n| match n % 32 {
                9 => f64::from(limit) / 2.0,
                _ => f64::from(rng.i32(-limit..=limit)) / 2.0,
            });
            suite.check(Operator::Copy, (ty, Spacing::Dense), &[640]);
        }
    }
    assert_eq!(suite.count, 11);
}

pub fn gathers_and_scatters(runner: &dyn Runner) {
    let distinct = |_: &mut _, n: usize| ((5 * n + 1) % 6) as f64;
    let suite = &mut Suite::new(runner);
    for types in conversions() {
        for len in lengths(types).into_iter().take(2) {
            for [x, y] in forms(suite, types) {
                suite.input(x, &[len, 6, 2, 2]).indices(&[4, 2, 2], 0..6);
                suite.check(Operator::Gather, y, &[len, 4, 2, 2]);
                // Some ids repeat, and some rows get none.
                suite.input(x, &[len, 5, 4, 2]).indices(&[5, 2], 0..6);
                suite.check(Operator::Scatter, y, &[len, 6, 4, 2]);
                suite.input(x, &[len, 5, 4, 2]).input_with(
                    (I32, Spacing::Dense),
                    &[5, 2],
                    distinct,
                );
                suite.check(Operator::Scatter, y, &[len, 6, 4, 2]);
            }
        }
    }
    // A transposed V cache.
    suite.input(PLAIN, &[1, 2500]).indices(&[2500], 0..9000);
    suite.check(Operator::Scatter, (F16, Spacing::Dense), &[1, 9000]);
    assert_eq!(suite.count, 505);
}

pub fn indices_out_of_range_are_refused(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    // The last would be in range if it were cut to 32 bits.
    for (ty, index) in [(I32, -1), (I32, 6), (I32, i32::MIN.into()), (I64, -1), (I64, 1 << 32)] {
        let ids = |_: &mut _, n| if n == 2 { index as f64 } else { 0.0 };
        let bad = BadIndex { index, allowed: 0..6 };
        for len in [1, 8] {
            suite.input(PLAIN, &[len, 6]).input_with((ty, Spacing::Dense), &[4], ids);
            suite.check_refused(Operator::Gather, &[len, 4], bad.clone());
            suite.input(PLAIN, &[len, 4]).input_with((ty, Spacing::Dense), &[4], ids);
            suite.check_refused(Operator::Scatter, &[len, 6], bad.clone());
        }
    }
    assert_eq!(suite.count, 20);
}

pub fn concatenations(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    for (ty, axis) in UNQUANTISED.into_iter().flat_map(|ty| (0..4).map(move |axis| (ty, axis))) {
        for [x, b] in forms(suite, [ty; 2]) {
            let [first, mut second, mut both] = [[9, 3, 2, 2]; 3];
            (second[axis], both[axis]) = (4, first[axis] + 4);
            suite.input(x, &first).input(b, &second).check(Operator::Concat { axis }, x, &both);
        }
    }
    // A convolution's state, and then its new tokens.
    for tokens in [1, 2, 16, 41] {
        suite.input(PLAIN, &[3, 300, 2]).input((F32, Spacing::Transposed), &[tokens, 300, 2]);
        suite.check(Operator::Concat { axis: 0 }, PLAIN, &[3 + tokens, 300, 2]);
    }
    assert_eq!(suite.count, 76);
}

pub fn repeats_and_padding(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    for ty in UNQUANTISED {
        for tile in [[1, 2, 1, 2], [3, 1, 3, 1], [20, 4, 1, 1], [60, 2, 3, 2]] {
            for [x, y] in forms(suite, [ty; 2]) {
                suite.input(x, &tile).check(Operator::Repeat, y, &[60, 4, 3, 2]);
            }
        }
    }
    for (before, sizes) in [
        ([0; 4], [19, 3, 2, 1]),
        ([0; 4], [1100, 4, 2, 1]),
        ([2, 1, 0, 1], [21, 4, 2, 2]),
        ([20, 0, 1, 0], [50, 5, 4, 2]),
    ] {
        for [x, y] in suite.forms() {
            suite.input(x, &[19, 3, 2, 1]).check(Operator::Pad { before }, y, &sizes);
        }
    }
    assert_eq!(suite.count, 88);
}

pub fn windows(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    // The sizes of `x`, and a window's sizes, strides, dilations, zeros before and positions.
    for (x_sizes, [sizes, strides, dilations, before, counts]) in [
        // Speech: a row for each channel.
        ([21, 40, 1, 2], [[3, 40, 1], [2, 1, 1], [1; 3], [1, 0, 0], [11, 1, 1]]),
        // Patches of an image, and an image of many planes.
        ([32, 16, 3, 1], [[16, 8, 3], [16, 8, 1], [1; 3], [0; 3], [2, 2, 1]]),
        ([6, 5, 20, 2], [[3, 3, 20], [1; 3], [2, 1, 1], [2, 1, 0], [6, 5, 1]]),
        // Channels first in each row.
        ([20, 7, 6, 2], [[20, 3, 3], [1, 2, 2], [1; 3], [0, 1, 1], [1, 4, 3]]),
        ([20, 7, 6, 1], [[20, 2, 3], [1; 3], [1, 3, 2], [0, 4, 2], [1, 9, 6]]),
        // Small windows, which are moved many at a time: a pool, and a depthwise convolution.
        ([301, 3, 2, 1], [[2, 1, 1], [2, 1, 1], [1; 3], [0; 3], [150, 3, 2]]),
        ([23, 6, 3, 2], [[3, 3, 2], [2, 1, 1], [3, 2, 1], [5, 2, 1], [16, 6, 4]]),
        // Windows that miss `x`, or step over it.
        ([2, 2, 2, 1], [[2; 3], [3; 3], [5; 3], [4; 3], [4; 3]]),
    ] {
        let operator = Operator::Windows(Windows { sizes, strides, dilations, before, counts });
        let y_sizes = [sizes.iter().product(), counts[0], counts[1] * counts[2], x_sizes[3]];
        for [x, y] in suite.forms() {
            suite.input(x, &x_sizes).check(operator, y, &y_sizes);
        }
    }
    assert_eq!(suite.count, 32);
}
