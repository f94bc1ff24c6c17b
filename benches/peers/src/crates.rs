//! The peers that are Rust crates.

use faer::{Accum, MatMut, MatRef, Par};
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions, PackedBMatrix};
use rten_tensor::NdTensorView;

use crate::race::{Problem, Rival};

/// rten-gemm's u8 by i8 product, on prepacked weights.
pub struct Rten<'a> {
    problem: &'a Problem,
    executor: GemmExecutor<u8, i8, i32>,
    weights: PackedBMatrix<i8>,
    y: Vec<i32>,
}

impl<'a> Rten<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let (executor, spec) = (GemmExecutor::new(), problem.spec);
        let rows = NdTensorView::from_data([spec.n, spec.k], bytemuck::cast_slice(&problem.blocks));
        let weights = executor.prepack_b(rows.transposed());
        Self { problem, executor, weights, y: vec![0; problem.m * spec.n] }
    }

    fn x(&self) -> &'a [u8] {
        bytemuck::cast_slice(&self.problem.integers)
    }
}

impl Rival for Rten<'_> {
    fn run(&mut self) {
        let x = NdTensorView::from_data([self.problem.m, self.problem.spec.k], self.x());
        let (x, weights) = (GemmInputA::Unpacked(x), GemmInputB::Packed(&self.weights));
        self.executor.gemm(&mut self.y, x, weights, GemmOptions::default()).expect("shapes agree");
    }

    fn check(&self) {
        self.problem.check(self.x(), &self.y, 0.0);
    }
}

/// faer's f32 product.
pub struct Faer<'a> {
    problem: &'a Problem,
    y: Vec<f32>,
}

impl<'a> Faer<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        Self { problem, y: vec![0.0; problem.m * problem.spec.n] }
    }
}

impl Rival for Faer<'_> {
    fn run(&mut self) {
        let Problem { m, spec, blocks, floats, .. } = self.problem;
        let x = MatRef::from_row_major_slice(floats, *m, spec.k);
        let weights = MatRef::from_column_major_slice(
            bytemuck::cast_slice::<u8, f32>(blocks),
            spec.k,
            spec.n,
        );
        let y = MatMut::from_row_major_slice_mut(&mut self.y, *m, spec.n);
        faer::linalg::matmul::matmul(y, Accum::Replace, x, weights, 1.0f32, Par::Seq);
    }

    fn check(&self) {
        self.problem.check(&self.problem.floats, &self.y, 1e-5);
    }
}
