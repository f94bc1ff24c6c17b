//! The lists of cases.

use std::collections::BTreeMap;

use ork_driver_api::{Claim, Shape};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, WeightType};

use crate::{Activations, Case, Harness};

/// What a suite ran. Every case passed.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// How many cases.
    pub cases: usize,
    /// How many of them ran with each tactic.
    pub tactics: BTreeMap<&'static str, usize>,
}

impl Harness<'_> {
    /// Every claimed operation, weight type, input type and precision, over ragged shapes.
    pub fn every_claim(&self) -> Report {
        self.claims_of(WeightType::ALL)
    }

    /// [`Harness::every_claim`] for some weight types, so that a slow device can split the work.
    pub fn claims_of(&self, types: &[WeightType]) -> Report {
        self.all(
            types.iter().flat_map(|&ty| claims(ty)).flat_map(ragged_cases).map(|case| vec![case]),
        )
    }

    /// Sizes at which tiles, register fields and slices have gone wrong in other runtimes.
    pub fn awkward_sizes(&self) -> Report {
        let m = [1, 2, 3, 15, 16, 17, 31, 33, 511, 512, 513, 1500, 2048].map(|m| [m, 64, 48]);
        let k = [1, 31, 33, 896, 1536, 2560, 2880, 4304, 6144, 8192, 8224, 10784, 18944]
            .map(|k| [5, k, 24]);
        let n = [1, 15, 17, 8192, 8224, 51865, 151_936].map(|n| [2, 32, n]);
        let tiles = [
            [144, 672, 32],
            [192, 160, 32],
            [240, 544, 32],
            [128, 1024, 16],
            [144, 1024, 16],
            [176, 1024, 16],
        ];
        let sizes = m.into_iter().chain(k).chain(n).chain(tiles);
        self.all(sizes.flat_map(|size| {
            let f16 = Case::matmul(WeightType::F16, size);
            [Case::matmul(WeightType::I8, size), f16, f16.at(Precision::High)]
                .map(|case| vec![case])
        }))
    }

    /// Outliers, rows far outside fp16's range, rows of zeros, NaN, infinity and -128.
    pub fn awkward_values(&self) -> Report {
        use Activations::{Extreme, Outlier, Poisoned, UnevenRows};
        let mut cases = vec![
            Case::matmul(WeightType::I8, [1, 4096, 33]),
            Case::matmul(WeightType::I8, [33, 4096, 33]),
        ];
        cases.iter_mut().for_each(|case| case.activations = Extreme);
        for ty in [
            WeightType::F16,
            WeightType::BF16,
            WeightType::Q8_0,
            WeightType::Q4_K,
            WeightType::PTQ1_0,
        ] {
            for activations in
                [Outlier(1000.0), UnevenRows, Poisoned(f32::NAN), Poisoned(f32::INFINITY)]
            {
                for (m, precision) in [3, 40].into_iter().flat_map(|m| PRECISIONS.map(|p| (m, p))) {
                    cases.push(Case::matmul(ty, [m, 256, 100]).at(precision).on(activations));
                }
            }
        }
        self.all(cases.into_iter().map(|case| vec![case]))
    }

    /// Several tasks in one call: weights of different types on one input, and unrelated ones.
    pub fn batches(&self) -> Report {
        use WeightType::{F16, I8, Q4_0, Q4_K, Q6_K, Q8_0};
        self.all([1, 4, 37].into_iter().map(|m| {
            let shared = [(Q8_0, 96), (Q8_0, 33), (Q4_0, 40), (Q4_K, 64), (Q6_K, 17), (F16, 50)];
            let mut batch = shared.map(|(ty, n)| Case::matmul(ty, [m, 256, n])).to_vec();
            batch.push(batch[0].at(Precision::High));
            batch.push(Case { seed: 2, ..batch[0] });
            batch.push(Case::matmul(I8, [m + 1, 100, 20]));
            batch
        }))
    }

    /// Runs what is claimed of each batch. To decline a claimed case is to fail it.
    fn all(&self, batches: impl Iterator<Item = Vec<Case>>) -> Report {
        let mut report = Report::default();
        for mut batch in batches {
            batch.retain(|case| self.driver.claims(case.shape.claim()));
            if batch.is_empty() {
                continue;
            }
            let outcomes = self
                .run_together(&batch)
                .unwrap_or_else(|why| panic!("claimed, but {why}: {batch:?}"));
            for outcome in outcomes {
                report.cases += 1;
                *report.tactics.entry(outcome.plan.tactic).or_default() += 1;
            }
        }
        report
    }
}

const PRECISIONS: [Precision; 2] = [Precision::Auto, Precision::High];

/// Everything that the daemon can ask of a weight type.
fn claims(weight: WeightType) -> Vec<Claim> {
    let spec = WeightSpec::new(weight, 1, weight.block_weights()).expect("one block is a weight");
    let claim = |op, input, precision| Shape::new(op, spec, 1, input, precision).claim();
    let mut claims = vec![claim(OpKind::GetRows, ElementType::F32, Precision::High)];
    for op in [OpKind::Matmul, OpKind::MatmulId] {
        let integers = (weight == WeightType::I8).then_some(ElementType::I8);
        for input in
            [ElementType::F32, ElementType::F16, ElementType::BF16].into_iter().chain(integers)
        {
            claims.extend(PRECISIONS.map(|precision| claim(op, input, precision)));
        }
    }
    claims.dedup();
    claims
}

fn ragged_cases(Claim { op, weight: ty, input, precision }: Claim) -> Vec<Case> {
    // Each is M, K before it is rounded up to whole blocks, N, and rows of Y per row of X.
    let sizes: &[[usize; 4]] = match (op, input) {
        (OpKind::GetRows, _) => &[[1, 1, 1, 1], [19, 300, 70, 1]],
        (OpKind::Matmul, ElementType::F32 | ElementType::I8) => &[
            [1, 31, 97, 1],
            [1, 700, 131, 1],
            [3, 259, 33, 1],
            [7, 65, 15, 1],
            [17, 515, 47, 1],
            [67, 97, 81, 1],
        ],
        (_, ElementType::F32 | ElementType::I8) => {
            &[[3, 270, 37, 3], [2, 33, 50, 1], [90, 130, 21, 2]]
        }
        _ => &[[6, 45, 19, 1]],
    };
    let experts = if op == OpKind::MatmulId { 4 } else { 1 };
    let case = |&[m, k, n, outputs_per_input]: &[usize; 4]| {
        let weight = WeightSpec::stacked(ty, experts, n, k.next_multiple_of(ty.block_weights()));
        let shape = Shape::new(op, weight.expect("K is whole blocks"), m, input, precision);
        Case { outputs_per_input, ..Case::of(shape) }
    };
    sizes.iter().map(case).collect()
}
