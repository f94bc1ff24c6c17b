//! Operands that rounding spoils, and checks that a backend keeps its precision on them.

use std::f64::consts::TAU;

use fastrand::Rng;
use ork_client::graph::{DataType, Layout, Memory, View};
use ork_client::{Client, OpReport, Options, WeightSpec, WeightType};
use ork_tensor::Precision::{self, Auto, High};
use ork_tensor::{reference, synthetic};

pub struct Case {
    pub spec: WeightSpec,
    pub weight: Vec<u8>,
    pub x: Vec<f32>,
}

/// A matrix of f64, which is shaped before it is rounded.
struct Matrix {
    values: Vec<f64>,
    columns: usize,
}

impl Matrix {
    fn normal(rng: &mut Rng, rows: usize, columns: usize) -> Self {
        let mut draw = || (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
        Self { values: (0..rows * columns).map(|_| draw()).collect(), columns }
    }

    /// `change` gets each row, column and value.
    fn change(&mut self, mut change: impl FnMut(usize, usize, f64) -> f64) {
        for (index, value) in self.values.iter_mut().enumerate() {
            *value = change(index / self.columns, index % self.columns, *value);
        }
    }

    fn centre_rows(&mut self) {
        for row in self.values.chunks_mut(self.columns) {
            let mean = row.iter().sum::<f64>() / row.len() as f64;
            row.iter_mut().for_each(|value| *value -= mean);
        }
    }

    fn encode(&self, ty: DataType) -> Vec<u8> {
        let layout = Layout::dense(ty, &[self.values.len()]);
        let (view, mut bytes) =
            (View { memory: Memory::Temporary(0), offset: 0, layout }, vec![0; layout.span()]);
        ork_reference::write(&view, &mut bytes, &self.values);
        bytes
    }
}

impl Case {
    fn new(x: &Matrix, w: &Matrix, ty: WeightType) -> Self {
        let spec = WeightSpec::new(ty, w.values.len() / w.columns, w.columns).unwrap();
        let weight = w.encode(match ty {
            WeightType::F32 => DataType::F32,
            WeightType::F16 => DataType::F16,
            WeightType::BF16 => DataType::BF16,
            WeightType::Q8_0 => DataType::Q8_0,
            _ => DataType::Q4_0,
        });
        Self { spec, weight, x: bytemuck::pod_collect_to_vec(&x.encode(DataType::F32)) }
    }

    fn shaped(
        ty: WeightType,
        [m, n]: [usize; 2],
        shape: impl Fn(&mut Matrix, &mut Matrix),
    ) -> Self {
        let rng = &mut Rng::with_seed(3);
        let (mut x, mut w) = (Matrix::normal(rng, m, 1024), Matrix::normal(rng, n, 1024));
        shape(&mut x, &mut w);
        Self::new(&x, &w, ty)
    }

    /// Readings near `offset`, against weights whose rows add up to zero.
    pub fn offset(ty: WeightType, size: [usize; 2], offset: f64) -> Self {
        Self::shaped(ty, size, |x, w| {
            x.change(|_, _, value| value + offset);
            w.centre_rows();
        })
    }

    /// One channel is in a unit that is `factor` times smaller.
    pub fn outlier(ty: WeightType, size: [usize; 2], factor: f64) -> Self {
        Self::shaped(ty, size, |x, w| {
            x.change(|_, column, value| if column == 7 { value * factor } else { value });
            w.change(|_, column, value| if column == 7 { value / factor } else { value });
        })
    }

    /// Each group has one large reading, beside which its small ones all round down to zero. The
    /// weights are positive, so those errors add up.
    fn one_sided(ty: WeightType, size: [usize; 2]) -> Self {
        Self::shaped(ty, size, |x, w| {
            x.change(
                |_, column, value| if column % 32 == 0 { 280.0 * value.signum() } else { 1.0 },
            );
            w.change(|_, _, value| 1.0 + value / 4.0);
        })
    }

    /// One column in 256 is in a unit that is `factor` times smaller, and is alone in its group of
    /// weights or, with `in_x`, of X. So is the column that matters. Such groups rotate to equal magnitudes.
    fn sparse(ty: WeightType, size: [usize; 2], factor: f64, in_x: bool) -> Self {
        let shape = |column: usize, value: f64, scale: f64, is_sparse: bool| match column % 256 {
            0 => value * scale,
            32 => value,
            _ if is_sparse => 0.0,
            _ => value,
        };
        Self::shaped(ty, size, |x, w| {
            x.change(|_, column, value| shape(column, value, factor, in_x));
            w.change(|_, column, value| shape(column, value, 1.0 / factor, true));
        })
    }

    /// Equal weights round alike beside a large one that X ignores, and X is positive.
    fn flat(ty: WeightType, size: [usize; 2]) -> Self {
        Self::shaped(ty, size, |x, w| {
            x.change(|_, column, value| if column % 256 < 32 { 0.0 } else { value.abs() });
            w.change(
                |row, column, _| {
                    if column % 256 == 0 { 350.0 } else { 1.0 + (row as f64 * 0.618).fract() }
                },
            );
        })
    }

    fn tiny(ty: WeightType, size: [usize; 2]) -> Self {
        Self::shaped(ty, size, |x, _| x.change(|_, _, value| value * 1e-36))
    }

    /// Up to three kinds of trouble at once, each of a random strength.
    pub fn random(rng: &mut Rng) -> Self {
        use WeightType::{BF16, F16, F32, Q4_0, Q8_0};
        let ty = rng.choice([F32, F16, BF16, Q8_0, Q4_0]).unwrap();
        let (m, n) =
            (rng.choice([1, 3, 17, 32, 64]).unwrap(), rng.choice([1, 5, 16, 100]).unwrap());
        let is_ragged = ty.block_weights() == 1 && rng.bool();
        let k = rng.choice([32, 256, 576, 1280]).unwrap()
            - rng.choice([7, 31]).unwrap() * usize::from(is_ragged);
        let (mut x, mut w) = (Matrix::normal(rng, m, k), Matrix::normal(rng, n, k));
        for _ in 0..rng.usize(1..=3) {
            let (size, every) = (10f64.powf(4.0 * rng.f64()), rng.choice([2, 33, 4000]).unwrap());
            let factor = |index: usize| if index.is_multiple_of(every) { size } else { 1.0 };
            match rng.u8(..12) {
                0 => {
                    x.change(|_, _, value| value + size);
                    w.centre_rows();
                }
                1 => {
                    x.centre_rows();
                    w.change(|_, _, value| value + size.sqrt());
                }
                2 => {
                    x.change(|_, _, value| value.abs());
                    w.change(|_, _, value| value.abs());
                }
                3 => {
                    x.change(|_, column, value| value * factor(column).powi(2));
                    w.change(|_, column, value| value / factor(column).powi(2));
                }
                4 => {
                    x.change(|_, column, value| value / factor(column));
                    w.change(|_, column, value| value * factor(column));
                }
                5 => x.change(|_, column, value| value * factor(column)),
                6 => {
                    x.change(|row, _, value| value * factor(row));
                    w.change(|row, _, value| value * factor(row));
                }
                7 => {
                    let (firsts, twins, half) =
                        (x.values.clone(), w.values.clone(), (k / 2).max(1));
                    let twin = |row, column| row * k + column % half;
                    x.change(|row, column, value| match column < half {
                        true => value,
                        false => value / size - firsts[twin(row, column)],
                    });
                    w.change(|row, column, _| twins[twin(row, column)]);
                }
                8 => {
                    let magnitude = 10f64.powi(rng.i32(-36..34));
                    x.change(|_, _, value| value * magnitude);
                }
                9 => x.change(|_, _, value| if rng.u8(..16) == 0 { value } else { 0.0 }),
                10 => w.change(|_, _, value| if rng.u8(..16) == 0 { value } else { 0.0 }),
                _ => {
                    let magnitude = 10f64.powi(rng.i32(-33..33));
                    x.change(|_, _, value| value * magnitude);
                    if matches!(ty, F32 | BF16) {
                        w.change(|_, _, value| value / magnitude);
                    }
                }
            }
        }
        let mut case = Self::new(&x, &w, ty);
        let other = WeightSpec::new(*rng.choice(WeightType::ALL).unwrap(), n, k);
        if let Some(spec) = other.ok().filter(|_| rng.u8(..4) == 0) {
            (case.spec, case.weight) = (spec, synthetic::weight(spec, rng.u64(..)));
        }
        case
    }

    /// The error of each row of a result.
    pub fn errors(&self, y: &[f32]) -> Vec<f64> {
        let (exact, n) = (reference::matmul(&self.x, self.spec, &self.weight), self.spec.n);
        y.chunks(n).zip(exact.chunks(n)).map(|(y, it)| reference::relative_error(y, it)).collect()
    }

    /// The worst error among the rows on which plain f32 arithmetic stays under 0.05%.
    pub fn worst_error(&self, y: &[f32]) -> f64 {
        let (weight, k) = (self.spec.ty.decode_to_vec(&self.weight), self.spec.k);
        let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(x, w)| x * w).sum::<f32>();
        let plain = self.x.chunks(k).flat_map(|x| weight.chunks(k).map(move |w| dot(x, w)));
        let errors = self.errors(y).into_iter().zip(self.errors(&Vec::from_iter(plain)));
        errors.filter(|&(_, plain)| plain < 5e-4).map(|(error, _)| error).fold(0.0, f64::max)
    }

    pub fn multiply(&self, client: &Client, options: Options) -> (Vec<f32>, OpReport) {
        let weight = client.load(self.spec, &self.weight).unwrap();
        let y = weight.matmul_with(&self.x, options).unwrap();
        (y.values, y.report)
    }
}

pub fn redone_rows(report: &OpReport) -> u64 {
    report.redone.iter().map(|redone| redone.rows).sum()
}

/// Inputs on which some backend's first attempt is 10% wrong or more, or misses `high`.
pub fn known_cases(size: [usize; 2]) -> [(&'static str, Case); 11] {
    use WeightType::{F16, F32, Q8_0};
    [
        ("an offset of 10", Case::offset(F32, size, 10.0)),
        ("an offset of 300", Case::offset(F32, size, 300.0)),
        ("an offset against f16", Case::offset(F16, size, 300.0)),
        ("an outlier against f16", Case::outlier(F16, size, 1000.0)),
        ("an outlier against q8_0", Case::outlier(Q8_0, size, 1000.0)),
        ("errors of one sign", Case::one_sided(Q8_0, size)),
        ("sparse weights", Case::sparse(Q8_0, size, 25.0, false)),
        ("sparse operands", Case::sparse(F16, size, 60.0, true)),
        ("equal weights", Case::flat(Q8_0, size)),
        ("tiny values against f32", Case::tiny(F32, size)),
        ("tiny values against q8_0", Case::tiny(Q8_0, size)),
    ]
}

pub fn known_cases_keep_their_precision(client: &Client, options: Options, size: [usize; 2]) {
    for (name, case) in known_cases(size) {
        for precision in [Auto, High] {
            let (y, report) = case.multiply(client, options.precision(precision));
            let limit =
                if precision == High || case.spec.ty == WeightType::F32 { 0.002 } else { 0.06 };
            let worst = case.errors(&y).into_iter().fold(0.0, f64::max);
            assert!(worst < limit, "{name} at {precision}: {worst}, {report:?}");
        }
    }
}

pub fn row_limit(precision: Precision, ty: WeightType) -> f64 {
    if precision == High || ty == WeightType::F32 { 0.003 } else { 0.08 }
}

pub fn random_cases_keep_their_precision(client: &Client, options: Options, count: u64) {
    let (mut rows, mut redone) = (0, 0);
    for seed in 0..count {
        let case = Case::random(&mut Rng::with_seed(seed));
        for precision in [Auto, High] {
            let (y, report) = case.multiply(client, options.precision(precision));
            let (worst, spec) = (case.worst_error(&y), case.spec);
            let limit = row_limit(precision, spec.ty);
            assert!(worst < limit, "seed {seed}, {spec} at {precision}: {worst}, {report:?}");
            rows += (y.len() / spec.n) as u64;
            redone += redone_rows(&report);
        }
    }
    assert!((1..rows).contains(&redone), "{redone} of {rows} rows were redone");
}
