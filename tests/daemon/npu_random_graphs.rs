//! Random prompts on both simulated kernels, in bands and in chunks that are too short for bands.
//!
//! A bound on the error would have to allow for many roundings to 8 bits, and a wrong row could hide
//! under it. But no token of these graphs depends on another, so both ways must give the same bits,
//! unless a row is redone.

use std::ops::Range;

use fastrand::Rng;
use ork_client::{GraphReport, Weight};

use crate::npu::{Rig, on_both_kernels, on_npu};
use crate::random_prompts::{Kind, MOST_TOKENS, Prompt, weights};

const SEEDS: Range<u64> = 0..150;
/// One token fewer than bands need.
const CHUNK: usize = 31;
/// The last bits of a redone row depend on how many are redone with it, and later products may then
/// round it otherwise. This is the most that `auto` allows one product.
const TOLERANCE_IF_REDONE: f64 = 0.05;

fn has_redone(report: &GraphReport) -> bool {
    report.backends.iter().any(|work| work.redone_rows > 0)
}

/// Returns the report of the run of all tokens at once.
fn check(rig: &Rig, weights: &[Weight], seed: u64) -> GraphReport {
    let mut rng = Rng::with_seed(seed);
    let edge = rng.choice([32, 33, 128, 129, 256, 257]).unwrap();
    let tokens = if rng.u8(..4) == 0 { edge } else { rng.usize(32..=MOST_TOKENS) };
    let kind = Kind { tokens, has_outliers: rng.bool(), rng };
    let [mut whole, mut chunked] =
        [(); 2].map(|()| Prompt::new(&rig.client, weights, on_npu(), kind.clone()));
    let report = whole.run(&rig.client, &whole.graph);
    for first in (0..chunked.tokens).step_by(CHUNK) {
        let graph = chunked.chunk(first..chunked.tokens.min(first + CHUNK));
        assert_eq!(chunked.run(&rig.client, &graph).banded_steps, 0);
    }
    let tolerance = if has_redone(&report) { TOLERANCE_IF_REDONE } else { 0.0 };
    whole.by_token.compare(&mut chunked.by_token, tolerance, seed);
    whole.shared.compare(&mut chunked.shared, tolerance, seed);
    report
}

#[test]
fn a_random_graph_gives_the_same_rows_in_bands_as_in_short_chunks() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let weights = weights(&rig.client);
        let reports = Vec::from_iter(SEEDS.map(|seed| check(&rig, &weights, seed)));
        let banded = Vec::from_iter(reports.iter().filter(|report| report.banded_steps > 0));
        let (all, redone) = (reports.len(), banded.iter().filter(|it| has_redone(it)).count());
        assert!(banded.len() > all / 2, "only {} of {all} ran in bands", banded.len());
        assert!(redone > all / 4, "only {redone} of {all} had bands and rows to redo");
        assert_eq!(rig.npu().faults, 0);
        drop(weights);
        rig.finish();
    });
}
