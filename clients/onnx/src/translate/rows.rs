//! Operations on whole rows: norms, softmax and sums.

use anyhow::{Result, ensure};
use ork_client::graph::{Arithmetic, Function, Norm, Operator, Softmax};

use super::Translator;
use super::array::Array;
use crate::steps::{Along, Step};
use crate::tensor::Type;

pub const PLAIN_SOFTMAX: Softmax =
    Softmax { scale: 1.0, alibi: 0.0, has_mask: false, has_sinks: false };

impl Translator<'_> {
    pub(super) fn norm(
        &mut self,
        step: &Step,
        x: &Array,
        kind: Norm,
        epsilon: f32,
        along: Along,
    ) -> Result<Vec<Array>> {
        let mut result = self.map_rows(Operator::Norm { kind, epsilon }, x, along)?;
        for (input, kind) in [(1, Arithmetic::Multiply), (2, Arithmetic::Add)] {
            if let Some(operand) = self.optional(step, input)? {
                result = self.combine(kind, &result, &operand)?;
            }
        }
        let mut outputs = vec![result];
        if let (Along::AxesFrom(first), 2..) = (along, step.outputs.len()) {
            let axes = Vec::from_iter((first..).take(x.rank() - x.axis(first)?));
            let mean = self.sum(x, &axes, true, true)?;
            let deviations = self.combine(Arithmetic::Subtract, x, &mean)?;
            let squares = self.apply(Function::Square, &deviations)?;
            let variance = self.sum(&squares, &axes, true, true)?;
            let variance = self.scale(&variance, 1.0, epsilon)?;
            let (one, root) =
                (Array::known(vec![1.0], &[]), self.apply(Function::Sqrt, &variance)?);
            outputs.extend([mean, self.arithmetic(Arithmetic::Divide, &one, &root, Type::F32)?]);
        }
        Ok(outputs)
    }

    pub(super) fn softmax(&mut self, x: &Array, along: Along) -> Result<Array> {
        self.map_rows(Operator::Softmax(PLAIN_SOFTMAX), x, along)
    }

    pub(super) fn sum(
        &mut self,
        x: &Array,
        axes: &[i64],
        keeps_axes: bool,
        is_mean: bool,
    ) -> Result<Array> {
        let named = axes.iter().map(|&axis| x.axis(axis)).collect::<Result<Vec<_>>>()?;
        let is_summed = |axis: &usize| axes.is_empty() || named.contains(axis);
        let (summed, kept): (Vec<_>, Vec<_>) = (0..x.rank()).partition(is_summed);
        let sizes = |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| x.axes[axis].size));
        let (kept_shape, count) = (sizes(&kept), sizes(&summed).iter().product::<usize>());

        let rows = x.transposed(&[&kept[..], &summed].concat());
        let rows = self.reshape(&rows, &[&kept_shape[..], &[count]].concat())?;
        let sums = self.dense_temporary(&[&kept_shape[..], &[1]].concat());
        self.add_by_row(Operator::SumRows, &[&rows], &sums, Some(kept.len()))?;

        let with_ones =
            (0..x.rank()).map(|axis| if is_summed(&axis) { 1 } else { x.axes[axis].size });
        let sums =
            self.reshape(&sums, &if keeps_axes { with_ones.collect() } else { kept_shape })?;
        if !is_mean {
            return Ok(sums);
        }
        self.combine(Arithmetic::Divide, &sums, &Array::known(vec![count as f64], &[]))
    }

    fn map_rows(&mut self, operator: Operator, x: &Array, along: Along) -> Result<Array> {
        let shape = x.shape();
        ensure!(x.elements() > 0, "a tensor of {shape:?} is empty");
        let (rows, axis) = match along {
            Along::Axis(axis) => (x.clone(), x.axis(axis)?),
            Along::AxesFrom(axis) => {
                let (outer, row) = shape.split_at(x.axis(axis)?);
                (self.reshape(x, &[outer, &[row.iter().product()]].concat())?, outer.len())
            }
        };
        // What follows a norm or a softmax is nearly always a product along the same rows.
        let order = [axis].into_iter().chain(rows.order().into_iter().filter(|&it| it != axis));
        let result = self.temporary(&rows.shape(), order);
        self.add_by_row(operator, &[&rows], &result, Some(axis))?;
        self.reshape(&result, &shape)
    }
}
