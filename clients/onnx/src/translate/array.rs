//! Strided arrays of any rank. Reshaping, transposing and slicing change only their description.

use std::rc::Rc;

use anyhow::{Result, ensure};

use crate::model::ValueId;

/// Where an array's elements are.
#[derive(Clone, Debug, PartialEq)]
pub enum Storage {
    /// Here, since they are known during translation: shapes, and small constants.
    Known(Rc<[f64]>),
    /// In one of the partition's inputs, as f32.
    Input(ValueId),
    /// In the graph's temporary with this index, as f32.
    Temporary(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    pub size: usize,
    /// In elements. It means nothing if the size is 1.
    pub stride: usize,
}

/// Its axes are in ONNX's order, which is the reverse of the daemon's.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub storage: Storage,
    pub offset: usize,
    pub axes: Vec<Axis>,
}

impl Axis {
    pub const UNIT: Self = Self { size: 1, stride: 0 };

    /// Whether this axis and a slower one can be walked as one.
    pub fn continues_in(self, slower: Self) -> bool {
        slower.stride == self.stride * self.size
    }
}

impl Array {
    /// Elements end to end, with the last axis fastest.
    pub fn dense(storage: Storage, shape: &[usize]) -> Self {
        Self::in_order(storage, shape, (0..shape.len()).rev())
    }

    /// Elements end to end. `order` lists the axes from the fastest to the slowest.
    pub fn in_order(
        storage: Storage,
        shape: &[usize],
        order: impl IntoIterator<Item = usize>,
    ) -> Self {
        let (mut axes, mut stride) = (vec![Axis::UNIT; shape.len()], 1usize);
        for axis in order {
            axes[axis] = Axis { size: shape[axis], stride };
            stride = stride.saturating_mul(shape[axis]);
        }
        Self { storage, offset: 0, axes }
    }

    pub fn known(numbers: Vec<f64>, shape: &[usize]) -> Self {
        Self::dense(Storage::Known(numbers.into()), shape)
    }

    pub fn rank(&self) -> usize {
        self.axes.len()
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    pub fn elements(&self) -> usize {
        self.axes.iter().fold(1, |count, axis| count.saturating_mul(axis.size))
    }

    /// The axes from the fastest in memory to the slowest. Those along which nothing changes are last.
    pub fn order(&self) -> Vec<usize> {
        let mut order = Vec::from_iter((0..self.rank()).rev());
        order.sort_by_key(|&axis| match self.axes[axis] {
            Axis { size: 1, .. } | Axis { stride: 0, .. } => usize::MAX,
            Axis { stride, .. } => stride,
        });
        order
    }

    /// Whether some axis shows the same elements again and again.
    pub fn repeats(&self) -> bool {
        self.axes.iter().any(|axis| axis.size > 1 && axis.stride == 0)
    }

    /// Where each element is, in ONNX's order.
    pub fn offsets(&self) -> Vec<usize> {
        self.axes.iter().fold(vec![self.offset], |starts, &Axis { size, stride }| {
            let along = |start| (0..size).map(move |index| start + index * stride);
            starts.into_iter().flat_map(along).collect()
        })
    }

    /// The elements, if they are known and few.
    pub fn numbers(&self) -> Option<Vec<f64>> {
        let Storage::Known(numbers) = &self.storage else { return None };
        let is_few = self.elements() <= crate::model::MOST_NUMBERS;
        is_few.then(|| self.offsets().into_iter().map(|offset| numbers[offset]).collect())
    }

    /// An axis as ONNX names it, where -1 is the last.
    pub fn axis(&self, axis: i64) -> Result<usize> {
        index_among(axis, self.rank())
    }

    /// Axis `i` of the result is axis `order[i]` of this.
    pub fn transposed(&self, order: &[usize]) -> Self {
        Self { axes: order.iter().map(|&axis| self.axes[axis]).collect(), ..self.clone() }
    }

    /// The same with its last two axes exchanged.
    pub fn matrices_transposed(mut self) -> Result<Self> {
        let rank = self.rank();
        ensure!(rank >= 2, "a tensor of {:?} is no matrix", self.shape());
        self.axes.swap(rank - 2, rank - 1);
        Ok(self)
    }

    /// `count` elements of one axis, `step` apart.
    pub fn sliced(mut self, axis: usize, start: usize, count: usize, step: usize) -> Self {
        let stride = self.axes[axis].stride;
        self.offset += start * stride;
        self.axes[axis] = Axis { size: count, stride: if count > 1 { stride * step } else { 0 } };
        self
    }

    /// The same, repeated to a shape by ONNX's rule for broadcasting.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        ensure!(
            common_shape(&self.shape(), shape)? == shape,
            "{:?} exceeds {shape:?}",
            self.shape()
        );
        let mut own = self.axes.iter().rev();
        let axes = shape.iter().rev().map(|&size| match own.next() {
            Some(&axis) if axis.size == size => axis,
            _ => Axis { size, stride: 0 },
        });
        let mut axes = Vec::from_iter(axes);
        axes.reverse();
        Ok(Self { axes, ..self.clone() })
    }

    /// The same elements in a shape that has as many, if strides can describe that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        if self.elements() == 0 {
            return Some(Self::dense(self.storage.clone(), shape));
        }
        let mut old = self.axes.iter().rev().copied().filter(|axis| axis.size > 1);
        // What is left of the old axes that have been reached.
        let mut rest = Axis::UNIT;
        let mut axes = vec![Axis::UNIT; shape.len()];
        for (axis, &size) in axes.iter_mut().zip(shape).rev() {
            while !rest.size.is_multiple_of(size) {
                let next = old.next().filter(|&next| rest.size == 1 || rest.continues_in(next))?;
                rest = if rest.size == 1 {
                    next
                } else {
                    Axis { size: rest.size * next.size, ..rest }
                };
            }
            *axis = Axis { size, stride: rest.stride };
            rest = Axis { size: rest.size / size, stride: rest.stride * size };
        }
        Some(Self { axes, ..self.clone() })
    }
}

/// An index that may count from the end.
pub fn index_among(index: i64, count: usize) -> Result<usize> {
    let distance = usize::try_from(index.unsigned_abs())?;
    let index_from_start = if index < 0 { count.wrapping_sub(distance) } else { distance };
    ensure!(index_from_start < count, "{index} is out of range for {count}");
    Ok(index_from_start)
}

/// The shape to which two shapes broadcast.
pub fn common_shape(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (mut shape, shorter) = if a.len() < b.len() { (b.to_vec(), a) } else { (a.to_vec(), b) };
    for (size, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        ensure!(*size == other || *size == 1 || other == 1, "{a:?} and {b:?} do not broadcast");
        *size = if *size == 1 { other } else { *size };
    }
    Ok(shape)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn array(shape: &[usize]) -> Array {
        Array::dense(Storage::Temporary(0), shape)
    }

    #[test]
    fn a_reshaped_view_has_the_same_elements_in_the_same_order() {
        let heads = array(&[2, 3, 4, 5]).transposed(&[0, 2, 1, 3]);
        let cases = [
            (heads.clone(), vec![2, 2, 2, 1, 3, 5], true),
            (heads.clone(), vec![8, 3, 5], false),
            (heads.transposed(&[0, 2, 1, 3]), vec![6, 20], true),
            (array(&[4, 6]), vec![3, 8], true),
            (array(&[4, 6]).sliced(1, 1, 3, 2), vec![12], true),
            (array(&[4, 6]).sliced(1, 1, 3, 1), vec![12], false),
            (array(&[5]).broadcast(&[2, 3, 5]).unwrap(), vec![6, 5], true),
            (array(&[]), vec![1, 1], true),
        ];
        for (from, shape, is_view) in cases {
            let offsets = from.reshaped(&shape).map(|view| view.offsets());
            assert_eq!(offsets, is_view.then(|| from.offsets()), "{from:?} to {shape:?}");
        }
    }

    #[test]
    fn shapes_broadcast_from_their_ends() {
        assert_eq!(common_shape(&[3, 1], &[2, 1, 0]).unwrap(), [2, 3, 0]);
        assert!(common_shape(&[3, 2], &[3]).is_err());
        assert!(array(&[3, 2]).broadcast(&[1, 2]).is_err());
    }
}
