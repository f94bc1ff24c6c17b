//! Timing rivals in turn, on one problem, with their results checked.

use std::time::Instant;

use ork_tensor::{WeightSpec, WeightType, reference, synthetic};

/// Seeded operands.
pub struct Problem {
    pub m: usize,
    pub spec: WeightSpec,
    pub blocks: Vec<u8>,
    pub floats: Vec<f32>,
    /// X for i8 weights.
    pub integers: Vec<i8>,
}

impl Problem {
    pub fn new(ty: WeightType, [m, k, n]: [usize; 3]) -> Self {
        let spec = WeightSpec::new(ty, n, k).expect("the benchmarks' shapes are valid");
        let (floats, integers) = (synthetic::floats(m * k, 1), synthetic::integers(m * k, 1));
        Self { m, spec, blocks: synthetic::weight(spec, 2), floats, integers }
    }

    pub fn operations(&self) -> f64 {
        2.0 * (self.m * self.spec.k * self.spec.n) as f64
    }

    /// Panics unless both ends of the first and last rows of `y` are the product with `x`.
    pub fn check<X: Copy + Into<f64>, Y: Copy + Into<f64>>(&self, x: &[X], y: &[Y], within: f64) {
        let WeightSpec { ty, n, k, .. } = self.spec;
        let end = WeightSpec::new(ty, n.min(192), k).expect("part of a weight is a weight");
        for (row, column) in [(0, 0), (y.len() / n - 1, n - end.n)] {
            let blocks = &self.blocks[column * end.row_bytes()..][..end.bytes()];
            let expected = reference::matmul(&x[row * k..][..k], end, blocks);
            let error = reference::relative_error(&y[row * n + column..][..end.n], &expected);
            assert!(error <= within, "{} is off by {error:.1e}", self.spec);
        }
    }
}

/// Something to time.
pub trait Rival {
    fn run(&mut self);
    /// Panics if the last run's result is wrong.
    fn check(&self);
}

/// Each rival's best time in seconds. They take turns, so that noise falls on all alike.
pub fn race(rounds: usize, rivals: &mut [&mut dyn Rival]) -> Vec<f64> {
    let mut best = vec![f64::MAX; rivals.len()];
    for _ in 0..rounds {
        for (rival, best) in rivals.iter_mut().zip(&mut best) {
            let start = Instant::now();
            rival.run();
            *best = best.min(start.elapsed().as_secs_f64());
        }
    }
    rivals.iter().for_each(|rival| rival.check());
    best
}
