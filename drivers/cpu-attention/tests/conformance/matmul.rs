//! Cases of the product of two views.

use fastrand::Rng;
use ork_graph::DataType::{self, BF16, F16, F32};
use ork_graph::Operator;

use ork_conformance::nodes::{CACHE_TYPES, Case};

/// The operands' types, `[K, N, M]`, and the planes of each operand.
fn check(seed: u64, types: [DataType; 2], [k, n, m]: [usize; 3], [a, b]: [[usize; 2]; 2]) {
    let mut case = Case::new(seed);
    case.input(types[0], [k, n, a[0], a[1]], |_, x| x);
    case.input(types[1], [k, m, b[0], b[1]], |_, x| x);
    let name = format!("{types:?} {k}x{n}x{m} in {a:?} and {b:?}");
    case.check(&crate::sets::all(), &name, Operator::MatmulViews, [n, m, b[0], b[1]]);
}

#[test]
fn every_pair_of_types() {
    let pairs = CACHE_TYPES.into_iter().flat_map(|a| [F32, F16, BF16].map(|b| [a, b]));
    let cases = pairs.flat_map(|types| [1, 20].map(|m| (types, m))).zip(0..);
    let checked =
        cases.map(|((types, m), seed)| check(seed, types, [160, 70, m], [[2, 1], [4, 1]]));
    assert_eq!(checked.count(), 30);
}

#[test]
fn shapes() {
    let shapes = [
        [1, 1, 1],
        [1, 17, 40],
        [5, 1, 300],
        [128, 1000, 1],
        [128, 300, 270],
        [3000, 64, 1],
        [3001, 33, 8],
        [3000, 64, 40],
        [70_000, 17, 8],
    ];
    let checked = shapes
        .into_iter()
        .zip(0..)
        .map(|(shape, seed)| check(seed, [F16, F32], shape, [[1, 1], [2, 1]]));
    assert_eq!(checked.count(), 9);
}

#[test]
fn random_mixtures() {
    let mut rng = Rng::with_seed(11);
    for seed in 0..60 {
        let ty = rng.choice(CACHE_TYPES).unwrap();
        let k = rng.usize(1..=300).next_multiple_of(ty.block_elements());
        let m = if rng.bool() { rng.usize(1..=5) } else { rng.usize(6..=40) };
        let a = [rng.usize(1..=2), rng.usize(1..=2)];
        let planes = [a, a.map(|planes| planes * rng.usize(1..=2))];
        check(seed, [ty, F32], [k, rng.usize(1..=140), m], planes);
    }
}
