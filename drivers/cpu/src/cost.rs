//! How long products take, in nanoseconds. The self-test measures the rates.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use ork_driver_api::Shape;
use ork_tensor::{OpKind, WeightSpec, WeightType};
use strum::EnumCount;

use crate::kernels::Method;
use crate::layout::PANEL;
use crate::tactic::{Form, spread};

/// A call with nothing to do.
const CALL: f32 = 300.0;
/// Converting an element of X, or writing one of Y.
pub const ELEMENT: f32 = 0.2;
/// Decoding an element for `get_rows`.
pub const DECODE: f32 = 2.0;
/// Rotating a weight takes about as long as multiplying this many rows by it.
const ROTATING_IN_ROWS: usize = 32;

/// The rows whose multiplication takes as long as a product of `rows`.
pub fn equivalent_rows(form: Form, rows: usize) -> usize {
    rows * form.passes() + if form == Form::Rotated { ROTATING_IN_ROWS } else { 0 }
}

/// A time that one thread may change while others read it.
pub struct Rate(AtomicU32);

impl Rate {
    fn new(nanoseconds: f32) -> Self {
        Self(AtomicU32::new(nanoseconds.to_bits()))
    }

    pub fn get(&self) -> f32 {
        f32::from_bits(self.0.load(Relaxed))
    }

    pub fn set(&self, nanoseconds: f32) {
        self.0.store(nanoseconds.to_bits(), Relaxed);
    }
}

pub struct Costs {
    /// For one weight and one row, on one thread and from the cache; by type and method.
    rates: Vec<[Rate; Method::COUNT]>,
    /// For one thread to read a byte of memory.
    pub read: Rate,
    /// For all threads together to read one.
    pub read_together: Rate,
}

impl Costs {
    /// Guesses, about halfway between a board and a server.
    pub fn new() -> Self {
        let guesses = || [0.005, 0.02, 0.02, 0.01, 0.007, 0.005, 0.1].map(Rate::new);
        let rates = WeightType::ALL.iter().map(|_| guesses()).collect();
        Self { rates, read: Rate::new(0.05), read_together: Rate::new(0.03) }
    }

    pub fn rate(&self, ty: WeightType, method: Method) -> &Rate {
        &self.rates[ty as usize][method as usize]
    }

    /// Some rows against one matrix, on one thread.
    pub fn product(&self, spec: WeightSpec, form: Form, rows: usize) -> f32 {
        let columns = spec.n.next_multiple_of(PANEL) as f32;
        let rate = self.rate(spec.ty, form.method(spec.ty, rows)).get();
        let arithmetic = rate * (spec.k.max(32) * equivalent_rows(form, rows)) as f32;
        let reading = self.read.get() * spec.row_bytes() as f32;
        let overlapped = if rows == 1 { arithmetic.max(reading) } else { arithmetic + reading };
        columns * (overlapped + ELEMENT * rows as f32)
    }

    /// A whole operation.
    pub fn operation(&self, shape: &Shape, form: Form, threads: usize) -> f32 {
        let (spec, elements) = (shape.weight, (shape.m * shape.weight.k) as f32);
        if shape.op == OpKind::GetRows {
            return CALL + DECODE * elements / threads.min(shape.m).max(1) as f32;
        }
        let (experts, rows) = spread(shape);
        let work = experts as f32 * self.product(spec, form, rows) + ELEMENT * elements;
        let reading = self.read_together.get() * (experts * spec.n * spec.row_bytes()) as f32;
        CALL + (work / threads as f32).max(reading)
    }
}
