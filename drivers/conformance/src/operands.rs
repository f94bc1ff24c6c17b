//! A case's data, and the right answer for it.

use half::{bf16, f16};
use ork_driver_api::{Input, Op, Output, PlainWeight, Routes};
use ork_tensor::{ElementType, OpKind, reference, synthetic};

use crate::{Activations, Case};

/// A NaN as f32, and far outside any test's sums as i32.
const POISON: i32 = 0x7fc0_dead;
/// Elements before, between and after the rows. Odd, so that no row is aligned for vectors.
const GUARD: usize = 3;

enum Values {
    I8(Vec<i8>),
    F16(Vec<f16>),
    BF16(Vec<bf16>),
    F32(Vec<f32>),
}

pub struct Inputs {
    case: Case,
    /// Rows of K, each followed by guards that would spoil any product that read them.
    x: Values,
    ids: Vec<i32>,
}

impl Inputs {
    pub fn new(case: Case) -> Self {
        let (shape, k) = (case.shape, case.shape.weight.k);
        let mut x = synthetic::floats(shape.m / case.outputs_per_input * (k + GUARD), case.seed);
        for (index, row) in x.chunks_exact_mut(k + GUARD).enumerate() {
            match case.activations {
                Activations::Outlier(times) => row[k / 3] *= times,
                Activations::UnevenRows => {
                    let size = [1e5, 0.0, 1e-6, 1.0, 300.0][index % 5];
                    row.iter_mut().for_each(|value| *value *= size);
                }
                Activations::Poisoned(value) if index == 1 => row[k / 2] = value,
                Activations::Extreme => row.fill(-1.0),
                _ => {}
            }
            row[k..].fill(f32::INFINITY);
        }
        #[allow(clippy::cast_possible_truncation, reason = "saturation is wanted")]
        let x = match shape.input {
            ElementType::I8 => {
                Values::I8(x.iter().map(|value| (value * 128.0).floor() as i8).collect())
            }
            ElementType::F16 => Values::F16(x.into_iter().map(f16::from_f32).collect()),
            ElementType::BF16 => Values::BF16(x.into_iter().map(bf16::from_f32).collect()),
            _ => Values::F32(x),
        };
        let choices =
            if shape.op == OpKind::GetRows { shape.weight.n } else { shape.weight.experts };
        let choices = i32::try_from(choices).expect("a weight's rows are bounded");
        let mut rng = fastrand::Rng::with_seed(case.seed);
        let is_skipped = |slot| shape.op == OpKind::MatmulId && slot % 11 == 5;
        let ids = (0..shape.m)
            .map(|slot| if is_skipped(slot) { -1 } else { rng.i32(0..choices) })
            .collect();
        Self { case, x, ids }
    }

    pub fn op(&self) -> Op<'_> {
        let Case { shape, outputs_per_input, .. } = self.case;
        let (rows, k) = (shape.m / outputs_per_input, shape.weight.k);
        let x = match &self.x {
            Values::I8(x) => Input::strided(x, rows, k, k + GUARD),
            Values::F16(x) => Input::strided(x, rows, k, k + GUARD),
            Values::BF16(x) => Input::strided(x, rows, k, k + GUARD),
            Values::F32(x) => Input::strided(x, rows, k, k + GUARD),
        };
        match shape.op {
            OpKind::MatmulId => {
                Op::MatmulId { x, routes: Routes { ids: &self.ids, outputs_per_input } }
            }
            OpKind::GetRows => Op::GetRows { rows: &self.ids },
            _ => Op::Matmul { x },
        }
    }

    pub fn expected(&self, PlainWeight { spec, bytes }: &PlainWeight) -> Vec<f64> {
        fn widen<T: Copy + Into<f64>>(x: &[T], k: usize) -> Vec<f64> {
            x.chunks_exact(k + GUARD).flat_map(|row| &row[..k]).map(|&value| value.into()).collect()
        }
        let x = match &self.x {
            Values::I8(x) => widen(x, spec.k),
            Values::F16(x) => widen(x, spec.k),
            Values::BF16(x) => widen(x, spec.k),
            Values::F32(x) => widen(x, spec.k),
        };
        let row =
            |id: i32| &bytes[id.unsigned_abs() as usize * spec.row_bytes()..][..spec.row_bytes()];
        match self.case.shape.op {
            OpKind::MatmulId => {
                reference::matmul_id(&x, &self.ids, self.case.outputs_per_input, *spec, bytes)
            }
            OpKind::GetRows => self
                .ids
                .iter()
                .flat_map(|&id| spec.ty.decode_to_vec(row(id)))
                .map(f64::from)
                .collect(),
            _ => reference::matmul(&x, *spec, bytes),
        }
    }
}

pub fn weight(case: &Case) -> PlainWeight {
    let spec = case.shape.weight;
    let bytes = match case.activations {
        Activations::Extreme => vec![0x80; spec.bytes()],
        _ => synthetic::weight(spec, case.seed),
    };
    PlainWeight { spec, bytes }
}

pub struct GuardedOutput {
    words: Vec<i32>,
    element: ElementType,
    rows: usize,
    pub columns: usize,
}

impl GuardedOutput {
    pub fn new(Case { shape, .. }: &Case) -> Self {
        let columns = if shape.op == OpKind::GetRows { shape.weight.k } else { shape.weight.n };
        // Whole spare rows catch a tile that runs past M.
        let words = vec![POISON; GUARD + (shape.m + 2) * (columns + GUARD)];
        Self { words, element: shape.input.product(), rows: shape.m, columns }
    }

    pub fn view(&mut self) -> Output<'_> {
        let (words, stride) = (&mut self.words[GUARD..], self.columns + GUARD);
        match self.element {
            ElementType::I32 => Output::strided(words, self.rows, self.columns, stride),
            _ => Output::strided::<f32>(
                bytemuck::cast_slice_mut(words),
                self.rows,
                self.columns,
                stride,
            ),
        }
    }

    /// The values, if all of them and nothing else were written.
    pub fn values(&self) -> Result<Vec<f64>, String> {
        let mut values = Vec::with_capacity(self.rows * self.columns);
        for (row, words) in self.words.chunks(self.columns + GUARD).enumerate() {
            for (position, &word) in words.iter().enumerate() {
                match (position.checked_sub(GUARD).filter(|_| row < self.rows), word, self.element)
                {
                    (None, POISON, _) => {}
                    (None, ..) => return Err(format!("a guard near row {row} was overwritten")),
                    (Some(column), POISON, _) => {
                        return Err(format!("Y[{row}, {column}] was not written"));
                    }
                    (_, _, ElementType::I32) => values.push(word.into()),
                    _ => values.push(f32::from_bits(word.cast_unsigned()).into()),
                }
            }
        }
        Ok(values)
    }
}
