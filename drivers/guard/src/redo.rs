//! Rows that missed, gathered into a small product of their own so that they share a pass over the
//! weight.

use ork_cpu::RowSource;
use ork_driver_api::{DeviceCopy, Input, Op, Output, Plan, Routes, Shape, Task, WeightSource};
use ork_tensor::{ElementType, Precision, WeightSpec};

/// The most memory for the gathered rows of X and Y, unless one row needs more.
const MOST_BYTES: usize = 4 << 20;

/// Some rows of a product, in private memory.
pub struct Redo {
    original: Shape,
    /// Their numbers in the original Y.
    rows: Vec<usize>,
    x: Vec<f32>,
    ids: Option<Vec<i32>>,
    y: Vec<f32>,
}

impl Redo {
    /// The most rows to gather at once.
    pub fn most_rows(weight: WeightSpec) -> usize {
        (MOST_BYTES / (size_of::<f32>() * (weight.k + weight.n))).max(1)
    }

    /// Gathers some rows of a product whose X comes from `source`.
    ///
    /// # Safety
    /// No other thread is using the source.
    pub unsafe fn gather(
        original: Shape,
        source: &dyn RowSource,
        routes: Option<Routes>,
        rows: &[usize],
    ) -> Self {
        let WeightSpec { k, n, .. } = original.weight;
        let (mut x, mut widened) = (Vec::with_capacity(rows.len() * k), Vec::new());
        for row in rows.iter().map(|&row| routes.map_or(row, |routes| routes.input_row(row))) {
            let mut take = |one: &Input| x.extend_from_slice(one.row_as_f32(0, &mut widened));
            // SAFETY: passed on to the caller.
            unsafe { source.produce(row..row + 1, &mut take) };
        }
        let ids = routes.map(|routes| rows.iter().map(|&row| routes.ids[row]).collect());
        Self { original, rows: rows.to_vec(), x, ids, y: vec![0.0; rows.len() * n] }
    }

    /// The rows that are still to be done, at the higher precision. There may be none.
    pub fn shape(&self) -> Shape {
        let (m, input, precision) = (self.rows.len(), ElementType::F32, Precision::High);
        Shape { m, input, precision, ..self.original }
    }

    /// The task that computes them, by a plan for [`Redo::shape`].
    pub fn task<'t>(
        &'t mut self,
        plan: Plan,
        weight: &'t dyn WeightSource,
        copy: Option<&'t DeviceCopy>,
    ) -> Task<'t> {
        let shape = self.shape();
        let x = Input::dense(&self.x, shape.weight.k);
        let op = match &self.ids {
            Some(ids) => Op::MatmulId { x, routes: Routes { ids, outputs_per_input: 1 } },
            None => Op::Matmul { x },
        };
        Task::new((shape, plan), op, weight, copy, Output::dense(&mut self.y, shape.weight.n))
    }

    /// Writes the task's results to the original Y, and keeps only its rows that `missed` again.
    pub fn deliver(&mut self, y: &mut Output, missed: &[usize]) {
        let WeightSpec { k, n, .. } = self.original.weight;
        for (&row, result) in self.rows.iter().zip(self.y.chunks_exact(n)) {
            y.row_mut(row).copy_from(result);
        }
        keep_rows(&mut self.rows, 1, missed);
        keep_rows(&mut self.x, k, missed);
        self.ids.iter_mut().for_each(|ids| keep_rows(ids, 1, missed));
        self.y.truncate(missed.len() * n);
    }
}

/// `kept` is in order.
fn keep_rows<T: Copy>(matrix: &mut Vec<T>, columns: usize, kept: &[usize]) {
    for (to, &from) in kept.iter().enumerate() {
        matrix.copy_within(from * columns..(from + 1) * columns, to * columns);
    }
    matrix.truncate(kept.len() * columns);
}
