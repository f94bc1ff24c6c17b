//! Cases for the operators of recurrent layers.

use std::cell::Cell;

use ork_cpu_operators::Operators;
use ork_driver_api::{BadIndex, Cancelled, Host, Inline};
use ork_graph::DataType::F32;
use ork_graph::Operator;

use crate::case::{OnCpu, Sets};
use ork_conformance::rows::{Form, PLAIN, Spacing, Suite};

#[test]
fn convolutions() {
    let sets = Sets::all();
    let suite = &mut Suite::new(&sets);
    for width in [1, 3, 4, 9] {
        for (channels, tokens) in [(1, 1), (150, 1), (70, 2), (5, 20), (150, 83)] {
            for forms in suite.forms() {
                let [x, taps, y] = forms.map(|(_, spacing)| (F32, spacing));
                suite.input(x, &[width - 1 + tokens, channels, 2]).input(taps, &[width, channels]);
                suite.check(Operator::SsmConv, y, &[channels, tokens, 2]);
            }
        }
    }
    assert_eq!(suite.count, 80);
}

/// A state's rows and columns, and then heads, groups, tokens and sequences.
type Sizes = [usize; 6];

/// Adds all inputs but the slots, of which there are three, and returns the output's size.
fn scan_inputs(suite: &mut Suite, form: Form, sizes: Sizes, has_one_decay: bool) -> usize {
    let [rows, width, heads, groups, tokens, sequences] = sizes;
    suite.input(form, &[width, rows, heads, 3]).input(form, &[rows, heads, tokens, sequences]);
    suite.input(form, &[heads, tokens, sequences]);
    suite.input_in(form, &[if has_one_decay { 1 } else { width }, heads], -2.0..-0.1);
    for _ in ["b", "c"] {
        suite.input_in(form, &[width, groups, tokens, sequences], -0.3..0.3);
    }
    rows * heads * sequences * (tokens + width)
}

fn delta_inputs(suite: &mut Suite, form: Form, sizes: Sizes, has_one_decay: bool) -> usize {
    let [_, width, heads, groups, tokens, sequences] = sizes;
    // Models give keys a length of 1, without which the state would grow without bound.
    let limit = (width as f64).sqrt().recip();
    suite.input(form, &[width, groups, tokens, sequences]);
    suite.input_in(form, &[width, groups, tokens, sequences], -limit..limit);
    suite.input(form, &[width, heads, tokens, sequences]);
    let decays = if has_one_decay { 1 } else { width };
    suite.input_in(form, &[decays, heads, tokens, sequences], -0.5..0.0);
    suite.input_in(form, &[1, heads, tokens, sequences], 0.0..1.0);
    suite.input(form, &[width, width, heads, sequences]);
    width * heads * sequences * (tokens + width)
}

/// The last has so many tokens that they are cut into spans.
const SIZES: [Sizes; 6] = [
    [1, 16, 12, 1, 5, 2],
    [1, 1, 1, 1, 1, 1],
    [7, 7, 2, 2, 2, 70],
    [64, 128, 4, 2, 1, 2],
    [39, 39, 6, 3, 9, 2],
    [32, 64, 1, 1, 2600, 1],
];

fn variants(sizes: Sizes) -> Vec<(Form, bool)> {
    let all = Spacing::DENSE_ROWS.into_iter().flat_map(|s| [((F32, s), true), ((F32, s), false)]);
    all.take(if sizes[4] > 1000 { 1 } else { 6 }).collect()
}

#[test]
fn scans() {
    let sets = Sets::all();
    let suite = &mut Suite::new(&sets);
    for sizes in SIZES {
        for (form, has_one_decay) in variants(sizes) {
            let len = scan_inputs(suite, form, sizes, has_one_decay);
            suite.indices(&[sizes[5]], 0..3).check(Operator::SsmScan, PLAIN, &[len]);
        }
    }
    for index in [-1, 3] {
        let len = scan_inputs(suite, PLAIN, SIZES[0], true);
        let bad = BadIndex { index: index.into(), allowed: 0..3 };
        suite.indices(&[2], index..index + 1).check_refused(Operator::SsmScan, &[len], bad);
    }
    assert_eq!(suite.count, 33);
}

#[test]
fn gated_deltas() {
    let sets = Sets::all();
    let suite = &mut Suite::new(&sets);
    for sizes in SIZES {
        for (form, has_one_decay) in variants(sizes) {
            let len = delta_inputs(suite, form, sizes, has_one_decay);
            suite.check(Operator::GatedDelta, PLAIN, &[sizes[1], len / sizes[1]]);
        }
    }
    assert_eq!(suite.count, 31);
}

#[test]
fn a_long_prompt_for_one_band_can_be_cancelled() {
    let sets = Sets::all();
    let suite = &mut Suite::new(&sets);
    let len = delta_inputs(suite, PLAIN, [32, 32, 1, 1, 12_000, 1], true);
    let (case, checkpoints) = (suite.finish(Operator::GatedDelta, PLAIN, &[len]), Cell::new(0));
    let cancel = || {
        checkpoints.set(checkpoints.get() + 1);
        Err(Cancelled)
    };
    assert!(OnCpu(&case).run_recurrence(Operators::best(), &Host::new(&Inline, &cancel)).is_none());
    assert_eq!(checkpoints.get(), 1);
}
