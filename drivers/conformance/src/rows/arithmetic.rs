//! Cases for the row operators that compute.

#![allow(missing_docs, reason = "each list's name says what it has")]

use ork_driver_api::BadIndex;
use ork_graph::DataType::{F16, F32, I32};
use ork_graph::SectionOrder::{Consecutive, Interleaved, Restarting};
use ork_graph::{
    Arithmetic, Function, Gate, Norm, Operator, Pairing, Rope, Sections, Softmax, Yarn,
};

use super::{PLAIN, Runner, Spacing, Suite};

/// Rows that are less than a vector, ragged, whole vectors, and longer than a conversion's buffer.
const SHAPES: [[usize; 4]; 5] =
    [[1, 5, 2, 1], [3, 2, 3, 2], [83, 3, 2, 1], [128, 4, 1, 2], [2101, 2, 1, 1]];

const INFINITY: f64 = f64::INFINITY;

/// Checks an operator whose `N - 1` inputs have the output's sizes, in every shape and form.
fn in_all_shapes<const N: usize>(suite: &mut Suite, operator: Operator) {
    for sizes in SHAPES {
        for forms in suite.forms::<N>() {
            forms[1..].iter().for_each(|&form| _ = suite.input(form, &sizes));
            suite.check(operator, forms[0], &sizes);
        }
    }
}

pub fn functions_of_one_element(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    for &function in Function::ALL {
        in_all_shapes::<2>(suite, Operator::Apply(function));
    }
    in_all_shapes::<2>(suite, Operator::Scale { factor: -1.5, offset: 0.25 });
    for (min, max) in [(-1.0, 2.0), (f32::NEG_INFINITY, 0.5), (1.0, -1.0)] {
        in_all_shapes::<2>(suite, Operator::Clamp { min, max });
    }
    assert_eq!(suite.count, 20 * (Function::ALL.len() + 4));
}

pub fn functions_over_their_whole_range(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    let special = [0.0, 1e-40, 1e-30, 1.0, 20.0, 87.0, 88.72, 88.73, 150.0, 1e30, 3e38, INFINITY];
    for operator in Function::ALL.iter().copied().map(Operator::Apply) {
        for limit in [1e-3, 1.0, 12.0, 150.0] {
            suite.input_in(PLAIN, &[999], -limit..limit).check(operator, PLAIN, &[999]);
        }
        // Each is a case of its own, so that no large result hides an error in a small one.
        for value in special.into_iter().flat_map(|value| [value, -value]).chain([f64::NAN]) {
            suite.input_with(PLAIN, &[1], |_, _| value).check(operator, PLAIN, &[1]);
        }
    }
    assert_eq!(suite.count, 29 * Function::ALL.len());
}

pub fn gates(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    let plain =
        [Function::Silu, Function::Gelu, Function::GeluErf, Function::Relu].map(Gate::Plain);
    let limited = [Gate::Shifted { alpha: 1.702, limit: 3.0 }, Gate::Clamped { limit: 2.0 }];
    for operator in plain.into_iter().chain(limited).map(Operator::Gate) {
        in_all_shapes::<3>(suite, operator);
        suite.input_in(PLAIN, &[500], -150.0..150.0).input_in(PLAIN, &[500], -150.0..150.0);
        suite.check(operator, PLAIN, &[500]);
    }
    assert_eq!(suite.count, 126);
}

pub fn arithmetic_with_tiling(runner: &dyn Runner) {
    use Arithmetic::{Add, Divide, Multiply, Subtract};
    let suite = &mut Suite::new(runner);
    for operator in [Add, Subtract, Multiply, Divide].map(Operator::Arithmetic) {
        in_all_shapes::<3>(suite, operator);
        for (sizes, tile) in [
            ([40, 4, 6, 2], [40, 1, 1, 1]),
            ([40, 4, 6, 2], [1, 4, 6, 2]),
            ([40, 4, 6, 2], [5, 2, 3, 1]),
            ([2200, 2, 1, 1], [1, 1, 1, 1]),
            ([2200, 2, 1, 1], [1100, 1, 1, 1]),
        ] {
            for [x, b, y] in suite.forms() {
                suite.input(x, &sizes).input(b, &tile).check(operator, y, &sizes);
            }
        }
    }
    assert_eq!(suite.count, 160);
}

pub fn added_rows_of_a_table(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    for len in [1, 37, 1500] {
        for [x, table, y] in suite.forms() {
            suite.input(x, &[len, 3, 4]).input(table, &[len, 5]).indices(&[3, 4], -1..5);
            suite.check(Operator::AddId, y, &[len, 3, 4]);
        }
    }
    for index in [-2, 5] {
        suite.input(PLAIN, &[8, 2]).input(PLAIN, &[8, 5]).indices(&[2], index..index + 1);
        let bad = BadIndex { index: index.into(), allowed: -1..5 };
        suite.check_refused(Operator::AddId, &[8, 2], bad);
    }
    assert_eq!(suite.count, 14);
}

pub fn norms_and_sums(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    for kind in [Norm::Rms, Norm::Layer, Norm::L2] {
        for epsilon in [1e-6, 10.0] {
            in_all_shapes::<2>(suite, Operator::Norm { kind, epsilon });
        }
        // Zeros, and a mean that is large beside the spread.
        for range in [0.0..0.0, 20.0..28.0] {
            suite.input_in(PLAIN, &[77], range);
            suite.check(Operator::Norm { kind, epsilon: 1e-6 }, PLAIN, &[77]);
        }
    }
    for sizes @ [_, a, b, c] in SHAPES {
        for [x, y] in suite.forms() {
            suite.input(x, &sizes).check(Operator::SumRows, y, &[1, a, b, c]);
        }
    }
    assert_eq!(suite.count, 146);
}

pub fn softmax(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    for (has_mask, has_sinks, alibi) in
        [(false, false, 0.0), (true, false, 0.0), (false, true, 0.0), (true, true, 8.0)]
    {
        let operator = Operator::Softmax(Softmax { scale: 0.7, alibi, has_mask, has_sinks });
        for len in [1, 5, 83, 128, 2101] {
            for [x, y] in suite.forms() {
                let sizes = [len, 2, 6, if len < 1000 { 2 } else { 1 }];
                suite.input_in(x, &sizes, -20.0..20.0);
                if has_mask {
                    // The first row is all masked.
                    let form = (suite.choose(&[F32, F16]), suite.choose(&Spacing::DENSE_ROWS));
                    suite.input_with(form, &[len, 2, 3], |rng, n| {
                        if n < len || rng.bool() { -INFINITY } else { -10.0 * rng.f64() }
                    });
                }
                if has_sinks {
                    suite.input_in(PLAIN, &[6], 0.0..20.0);
                }
                suite.check(operator, y, &sizes);
            }
        }
    }
    // Logits whose exponentials overflow, and ones whose exponentials all vanish.
    let plain = Softmax { scale: 1.0, alibi: 0.0, has_mask: false, has_sinks: false };
    for range in [9000.0..9010.0, -9010.0..-9000.0] {
        suite.input_in(PLAIN, &[50], range).check(Operator::Softmax(plain), PLAIN, &[50]);
    }
    // A NaN spoils its row, even among masked cells, and no other.
    for others in [1.0, -INFINITY] {
        suite.input_with(PLAIN, &[50, 2], |_, n| if n == 20 { f64::NAN } else { others });
        suite.check(Operator::Softmax(plain), PLAIN, &[50, 2]);
    }
    assert_eq!(suite.count, 84);
}

/// Qwen 3's.
pub const ROPE: Rope = Rope::plain(128, Pairing::Halves, 1e6);

pub fn rope(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    let yarn = Some(Yarn { mix: 0.75, low: 8.0, high: 18.0 });
    let sections = |sizes, order| Some(Sections { sizes, order });
    for (len, rope) in [
        (128, ROPE),
        (2, Rope { channels: 2, ..ROPE }),
        (80, Rope { channels: 38, base: 1e4, ..ROPE }),
        (1200, Rope { first: 7, channels: 1102, ..ROPE }),
        (128, Rope { has_factors: true, scale: 0.25, ..ROPE }),
        (64, Rope { channels: 64, yarn, scale: 0.031_25, magnitude: 1.35, ..ROPE }),
        (128, Rope { sections: sections([16, 24, 24, 0], Consecutive), ..ROPE }),
        (128, Rope { sections: sections([3, 0, 5, 2], Consecutive), ..ROPE }),
        (80, Rope { channels: 80, sections: sections([20; 4], Restarting), ..ROPE }),
        (128, Rope { sections: sections([3, 0, 5, 2], Restarting), ..ROPE }),
        (256, Rope { channels: 64, sections: sections([11, 11, 8, 2], Interleaved), ..ROPE }),
    ] {
        for pairing in [Pairing::Halves, Pairing::Adjacent] {
            for [x, y] in suite.forms() {
                let form = (I32, suite.choose(&Spacing::ALL));
                let (runs, limit) = (rope.sections.map_or(1, |_| 4), suite.choose(&[4, 1 << 20]));
                suite.input(x, &[len, 3, 4, 2]);
                suite.input_with(form, &[4, runs], |rng, _| rng.i32(-limit / 4..limit).into());
                if rope.has_factors {
                    suite.input_in(PLAIN, &[rope.channels / 2], 1.0..8.0);
                }
                suite.check(Operator::Rope(Rope { pairing, ..rope }), y, &[len, 3, 4, 2]);
            }
        }
    }
    assert_eq!(suite.count, 88);
}

pub fn hadamard(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    for len in [1, 2, 4, 8, 16, 64, 128, 4096] {
        for [x, y] in suite.forms() {
            suite.input(x, &[len, 3]).check(Operator::Hadamard, y, &[len, 3]);
        }
    }
    assert_eq!(suite.count, 32);
}

pub fn sorts(runner: &dyn Runner) {
    let suite = &mut Suite::new(runner);
    let ties = [0.0, -0.0, 1.0, -1.0, INFINITY, -INFINITY, f64::NAN];
    for operator in [false, true].map(|descending| Operator::Argsort { descending }) {
        for (len, kept) in
            [(1, 1), (32, 4), (128, 8), (128, 128), (300, 40), (1500, 1), (1500, 1499)]
        {
            for [x, (_, spacing)] in suite.forms() {
                suite.input(x, &[len, 3, 2]).check(operator, (I32, spacing), &[kept, 3, 2]);
            }
            suite.input_with(PLAIN, &[len, 2], |rng, _| rng.choice(ties).unwrap());
            suite.check(operator, (I32, Spacing::Dense), &[kept, 2]);
        }
    }
    assert_eq!(suite.count, 70);
}
