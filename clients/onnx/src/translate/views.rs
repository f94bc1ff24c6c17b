//! Operations that rearrange elements. Most of them copy none.

use anyhow::{Context, Result, bail, ensure};
use ork_client::graph::Operator;

use super::Translator;
use super::array::{Array, Axis, Storage, common_shape, index_among};
use crate::steps::{Step, View};

impl Translator<'_> {
    pub(super) fn view(&mut self, step: &Step, mut x: Array, view: &View) -> Result<Array> {
        let list = |index| self.integers(step, index)?.context("it lacks an input");
        match view {
            View::Identity => {}
            &View::Reshape { allows_zero } => {
                let shape = resolved_shape(&x, &list(1)?, allows_zero)?;
                x = self.reshape(&x, &shape)?;
            }
            &View::Flatten { axis } => {
                let shape = x.shape();
                let is_end = usize::try_from(axis) == Ok(x.rank());
                let (outer, inner) = shape.split_at(if is_end { x.rank() } else { x.axis(axis)? });
                x = self.reshape(&x, &[outer.iter().product(), inner.iter().product()])?;
            }
            View::Squeeze(None) => x.axes.retain(|axis| axis.size != 1),
            View::Squeeze(Some(axes)) => {
                for axis in distinct(axes, x.rank())?.into_iter().rev() {
                    ensure!(x.axes.remove(axis).size == 1, "axis {axis} is not of size 1");
                }
            }
            View::Unsqueeze(axes) => {
                let axes = distinct(axes, x.rank() + axes.len())?;
                axes.into_iter().for_each(|axis| x.axes.insert(axis, Axis::UNIT));
            }
            View::Transpose(None) => x.axes.reverse(),
            View::Transpose(Some(order)) => {
                ensure!(distinct(order, x.rank())?.len() == x.rank(), "{order:?} lacks an axis");
                x = x.transposed(&order.iter().map(|&it| x.axis(it)).collect::<Result<Vec<_>>>()?);
            }
            View::Slice => {
                let (axes, steps) = (self.integers(step, 3)?, self.integers(step, 4)?);
                x = slice(x, &list(1)?, &list(2)?, axes, steps)?;
            }
            &View::Gather { axis } => {
                let (axis, mut shape) = (x.axis(axis)?, x.shape());
                let slices = list(1)?.into_iter().map(|index| {
                    Ok(x.clone().sliced(axis, index_among(index, shape[axis])?, 1, 1))
                });
                let gathered = self.join(&slices.collect::<Result<Vec<_>>>()?, axis)?;
                shape.splice(axis..=axis, self.required(step, 1)?.shape());
                x = self.reshape(&gathered, &shape)?;
            }
            View::Expand => x = x.broadcast(&common_shape(&x.shape(), &sizes(&list(1)?)?)?)?,
        }
        Ok(x)
    }

    pub(super) fn split(
        &self,
        step: &Step,
        x: &Array,
        axis: i64,
        given: Option<Vec<i64>>,
    ) -> Result<Vec<Array>> {
        let (axis, count) = (x.axis(axis)?, step.outputs.len());
        let total = x.axes[axis].size;
        let sizes = match self.integers(step, 1)?.or(given).filter(|sizes| !sizes.is_empty()) {
            Some(given) => sizes(&given)?,
            None => {
                // From version 18 the last part may be shorter.
                let (size, node) =
                    (total.div_ceil(count), &self.run.partition.model.nodes[step.nodes[0]]);
                let last = total.saturating_sub(size * (count - 1));
                let last = if node.version >= 18 && last > 0 { last } else { size };
                [vec![size; count - 1], vec![last]].concat()
            }
        };
        ensure!(
            sizes.len() == count && sizes.iter().sum::<usize>() == total,
            "{total} is not {sizes:?}"
        );
        Ok(parts(x, axis, &sizes))
    }

    pub(super) fn concat(&mut self, step: &Step, axis: i64) -> Result<Array> {
        let inputs = step.reads().map(|value| self.array(value)).collect::<Result<Vec<_>>>()?;
        self.join(&inputs, inputs.first().context("it has no inputs")?.axis(axis)?)
    }

    fn join(&mut self, inputs: &[Array], axis: usize) -> Result<Array> {
        let merit = |it: &&Array| (it.elements(), matches!(it.storage, Storage::Temporary(_)));
        let largest = inputs.iter().max_by_key(merit).context("it has nothing to join")?;
        if inputs.len() == 1 {
            return Ok(largest.clone());
        }
        let (mut shape, mut sizes) = (inputs[0].shape(), Vec::new());
        for input in inputs {
            shape[axis] = input.axes.get(axis).map_or(0, |axis| axis.size);
            ensure!(input.shape() == shape, "{:?} does not suit {shape:?}", input.shape());
            sizes.push(shape[axis]);
        }
        shape[axis] = sizes.iter().sum();
        if let Some(known) = Option::<Vec<_>>::from_iter(inputs.iter().map(Array::numbers)) {
            let mut numbers = vec![0.0; known.iter().map(Vec::len).sum()];
            let targets = parts(&Array::known(Vec::new(), &shape), axis, &sizes);
            let offsets = targets.iter().flat_map(Array::offsets);
            offsets.zip(known.concat()).for_each(|(offset, number)| numbers[offset] = number);
            return Ok(Array::known(numbers, &shape));
        }
        // The result lies in memory as the parts do, unless they are too thin to show that.
        let result = match largest.axes[axis].size {
            1 => self.dense_temporary(&shape),
            _ => self.temporary(&shape, largest.order()),
        };
        for (input, part) in inputs.iter().zip(parts(&result, axis, &sizes)) {
            if input.elements() > 0 {
                self.add_by_row(Operator::Copy, &[input], &part, None)?;
            }
        }
        Ok(result)
    }
}

pub fn shape(x: &Array, start: i64, end: i64) -> Array {
    let [start, end] = [start, end].map(|position| clamped(position, x.rank()));
    let sizes = Vec::from_iter(x.axes[start..end.max(start)].iter().map(|axis| axis.size as f64));
    let count = sizes.len();
    Array::known(sizes, &[count])
}

fn parts(x: &Array, axis: usize, sizes: &[usize]) -> Vec<Array> {
    let mut end = 0;
    let part = |&size: &usize| {
        end += size;
        x.clone().sliced(axis, end - size, size, 1)
    };
    sizes.iter().map(part).collect()
}

fn slice(
    mut x: Array,
    starts: &[i64],
    ends: &[i64],
    axes: Option<Vec<i64>>,
    steps: Option<Vec<i64>>,
) -> Result<Array> {
    let count = starts.len();
    let axes = axes.unwrap_or_else(|| (0..).take(count).collect());
    let steps = steps.map_or(Ok(vec![1; count]), |steps| sizes(&steps))?;
    let lengths = [ends.len(), distinct(&axes, x.rank())?.len(), steps.len()];
    ensure!(lengths == [count; 3], "its lists differ in length");
    for index in 0..count {
        let (axis, step) = (x.axis(axes[index])?, steps[index]);
        let [start, end] = [starts[index], ends[index]].map(|it| clamped(it, x.axes[axis].size));
        x = x.sliced(axis, start, end.saturating_sub(start).div_ceil(step), step);
    }
    Ok(x)
}

/// Reshape's shape, in which 0 may stand for the old size, and -1 for whatever is left.
fn resolved_shape(x: &Array, wanted: &[i64], allows_zero: bool) -> Result<Vec<usize>> {
    let size = |(axis, &size): (usize, &i64)| match size {
        -1 => Ok(1),
        0 if !allows_zero => Ok(x.axes.get(axis).context("a size of 0 has no axis")?.size),
        size => Ok(usize::try_from(size)?),
    };
    let mut shape = wanted.iter().enumerate().map(size).collect::<Result<Vec<_>>>()?;
    let known = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
    match Vec::from_iter((0..wanted.len()).filter(|&axis| wanted[axis] == -1))[..] {
        [] => {}
        [axis] if known > 0 => shape[axis] = x.elements() / known,
        _ => bail!("{wanted:?} is ambiguous"),
    }
    Ok(shape)
}

/// A position that may count from the end, brought within `0..=size`.
fn clamped(position: i64, size: usize) -> usize {
    let distance = usize::try_from(position.unsigned_abs()).unwrap_or(usize::MAX).min(size);
    if position < 0 { size - distance } else { distance }
}

/// Axes in rising order, of which none may be named twice.
fn distinct(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut sorted = axes.iter().map(|&it| index_among(it, rank)).collect::<Result<Vec<_>>>()?;
    sorted.sort_unstable();
    ensure!(sorted.windows(2).all(|pair| pair[0] != pair[1]), "{axes:?} repeats an axis");
    Ok(sorted)
}

fn sizes(integers: &[i64]) -> Result<Vec<usize>> {
    Ok(integers.iter().map(|&size| size.try_into()).collect::<Result<_, _>>()?)
}
