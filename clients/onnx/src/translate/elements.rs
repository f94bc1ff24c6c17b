//! Operations on single elements. Those on numbers that are known are computed here.

use anyhow::{Context, Result, ensure};
use ork_client::graph::{Arithmetic, Function, Operator};

use super::Translator;
use super::array::{Array, Storage, common_shape};
use crate::tensor::{Type, float};

/// Beyond this, an f64 no longer holds every integer.
const LARGEST_EXACT: f64 = (1u64 << 53) as f64;

impl Translator<'_> {
    /// Applies an operator to arrays of one shape. The result lies in memory as the first does, so an
    /// image that has its channels last keeps them there.
    pub(super) fn map(&mut self, operator: Operator, inputs: &[&Array]) -> Result<Array> {
        let result = self.temporary(&inputs[0].shape(), inputs[0].order());
        self.add_by_row(operator, inputs, &result, None)?;
        Ok(result)
    }

    pub(super) fn apply(&mut self, function: Function, x: &Array) -> Result<Array> {
        match (function, x.numbers()) {
            (Function::Sqrt, Some(numbers)) => {
                known(numbers.into_iter().map(f64::sqrt), x, Type::F32)
            }
            _ => self.map(Operator::Apply(function), &[x]),
        }
    }

    pub(super) fn arithmetic(
        &mut self,
        kind: Arithmetic,
        a: &Array,
        b: &Array,
        ty: Type,
    ) -> Result<Array> {
        use Arithmetic::{Add, Divide, Multiply, Subtract};
        let shape = common_shape(&a.shape(), &b.shape())?;
        let (a, b) = (a.broadcast(&shape)?, b.broadcast(&shape)?);
        if let Some((left, right)) = a.numbers().zip(b.numbers()) {
            let results = left.into_iter().zip(right).map(|(left, right)| match kind {
                Add => left + right,
                Subtract => left - right,
                Multiply => left * right,
                Divide => left / right,
            });
            return known(results, &a, ty);
        }
        ensure!(ty == Type::F32, "it has too many integers");
        // The daemon repeats only its second operand, and results follow the layout of the first.
        let merit = |it: &Array| (!it.repeats(), matches!(it.storage, Storage::Temporary(_)));
        let is_swapped = matches!(kind, Add | Multiply) && merit(&b) > merit(&a);
        let (a, b) = if is_swapped { (b, a) } else { (a, b) };
        match (kind, scalar(&a), scalar(&b)) {
            (Add, _, Some(number)) => self.scale(&a, 1.0, number),
            (Subtract, _, Some(number)) => self.scale(&a, 1.0, -number),
            (Subtract, Some(number), _) => self.scale(&b, -1.0, number),
            (Multiply, _, Some(number)) => self.scale(&a, number, 0.0),
            // A division is no scaling: 41 times its reciprocal is under 1, and a Floor may follow.
            _ => self.map(Operator::Arithmetic(kind), &[&a, &b]),
        }
    }

    /// Arithmetic on floats that leaves the shape of `x` as it is.
    pub(super) fn combine(&mut self, kind: Arithmetic, x: &Array, other: &Array) -> Result<Array> {
        self.arithmetic(kind, x, &other.broadcast(&x.shape())?, Type::F32)
    }

    pub(super) fn scale(&mut self, x: &Array, factor: f32, offset: f32) -> Result<Array> {
        if (factor, offset) == (1.0, 0.0) {
            return Ok(x.clone());
        }
        self.map(Operator::Scale { factor, offset }, &[x])
    }

    pub(super) fn leaky_relu(&mut self, x: &Array, alpha: f32) -> Result<Array> {
        let negative = self.map(Operator::Clamp { min: f32::NEG_INFINITY, max: 0.0 }, &[x])?;
        let negative = self.scale(&negative, alpha, 0.0)?;
        let positive = self.apply(Function::Relu, x)?;
        self.combine(Arithmetic::Add, &positive, &negative)
    }

    pub(super) fn hard_sigmoid(&mut self, x: &Array, alpha: f32, beta: f32) -> Result<Array> {
        let line = self.scale(x, alpha, beta)?;
        self.map(Operator::Clamp { min: 0.0, max: 1.0 }, &[&line])
    }
}

pub fn cast(x: &Array, ty: Type) -> Result<Array> {
    known(x.numbers().context("it depends on the daemon's results")?.into_iter(), x, ty)
}

/// The finite number that an array holds everywhere, if that is known.
fn scalar(array: &Array) -> Option<f32> {
    let Storage::Known(numbers) = &array.storage else { return None };
    let is_uniform = array.axes.iter().all(|axis| axis.size == 1 || axis.stride == 0);
    numbers.get(array.offset).map(|&it| float(it)).filter(|it| is_uniform && it.is_finite())
}

/// An array with the shape of `like`, whose numbers are rounded to a type as ONNX does it.
fn known(numbers: impl Iterator<Item = f64>, like: &Array, ty: Type) -> Result<Array> {
    let limit = if ty == Type::I32 { i32::MAX.into() } else { LARGEST_EXACT };
    let rounded = numbers.map(|number| {
        ensure!(ty == Type::F32 || number.abs() < limit, "{number} is too large for a size");
        Ok(if ty == Type::F32 { float(number).into() } else { number.trunc() })
    });
    Ok(Array::known(rounded.collect::<Result<_>>()?, &like.shape()))
}
