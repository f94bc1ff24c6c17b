//! Matrix products and convolutions.

use anyhow::{Context, Result, ensure};
use ork_client::graph::{Arithmetic, DataType, Layout, Memory, Operator, Product, View, Windows};

use super::Translator;
use super::array::{Array, Axis, common_shape};
use crate::steps::{Geometry, Padding, Step};
use crate::transfers::{Input, IntegerProduct, Output};
use crate::weight_source::WeightSource;

impl Translator<'_> {
    pub(super) fn product(
        &mut self,
        step: &Step,
        a: Array,
        has_weight: bool,
        transposes: [bool; 2],
    ) -> Result<Array> {
        let turned = |it: Array, turns| if turns { it.matrices_transposed() } else { Ok(it) };
        let a = turned(a, transposes[0])?;
        if has_weight {
            return self.times_weight(step, &a);
        }
        self.times_array(a, turned(self.required(step, 1)?, transposes[1])?)
    }

    /// The rest of Gemm.
    pub(super) fn scale_and_add(
        &mut self,
        product: Array,
        alpha: f32,
        c: Option<Array>,
        beta: f32,
    ) -> Result<Array> {
        let product = self.scale(&product, alpha, 0.0)?;
        let Some(c) = c.filter(|_| beta != 0.0) else { return Ok(product) };
        let c = self.scale(&c, beta, 0.0)?;
        self.combine(Arithmetic::Add, &product, &c)
    }

    pub(super) fn scaled_product(&mut self, step: &Step, x: &Array) -> Result<Array> {
        let product = self.times_weight(step, x)?;
        self.combine(Arithmetic::Multiply, &product, &self.required(step, 1)?)
    }

    /// The daemon has no arithmetic on integers, so the zero points are applied as the result is
    /// copied out. No step can follow this one.
    pub(super) fn integer_product(&mut self, step: &Step, weight: &WeightSource) -> Result<()> {
        let x = step.input(0).context("it has no input")?;
        let mut shape = self.run.input(x)?.shape;
        ensure!(shape.pop() == Some(weight.k), "its rows are not of {}", weight.k);
        // The last row is the one of ones.
        let rows = shape.iter().product::<usize>() + 1;
        shape.push(weight.n);
        let x_offset = self.transfers.place(Input::Bytes(x), self.run)?;
        let offset = self.transfers.reserve(rows * weight.n * size_of::<i32>());
        let memory = Memory::Region(self.handles.exchange);
        let matrix = |offset, ty, columns| View {
            memory,
            offset,
            layout: Layout::dense(ty, &[columns, rows]),
        };
        self.matmul(
            step,
            matrix(x_offset, DataType::I8, weight.k),
            matrix(offset, DataType::I32, weight.n),
        )?;
        let (operands, zero_points) = ([x, weight.value], [step.input(2), step.input(3)]);
        let product = IntegerProduct { operands, zero_points };
        self.outputs.insert(step.outputs[0], Output::Integers { shape, offset, product });
        Ok(())
    }

    /// Multiplies the image's windows by the filters. The result has its channels last in memory.
    pub(super) fn conv(&mut self, step: &Step, mut x: Array, geometry: &Geometry) -> Result<Array> {
        let filters = self.run.input(step.weight().context("it has no weight")?.value)?.shape;
        let is_line = filters.len() == 3;
        ensure!(
            x.rank() == filters.len() && x.axes[1].size == filters[1],
            "{:?} is no image for it",
            x.shape()
        );
        if is_line {
            x.axes.insert(2, Axis::UNIT);
        }
        let windows = self.windows(x.transposed(&[0, 2, 3, 1]), geometry)?;
        let mut result = self.times_weight(step, &windows)?;
        if let Some(biases) = self.optional(step, 2)? {
            result = self.combine(Arithmetic::Add, &result, &biases)?;
        }
        Ok(result.transposed(if is_line { &[0, 3, 2] } else { &[0, 3, 1, 2] }))
    }

    /// `[images, height, width, channels]` gives `[images, rows, columns, a window's elements]`.
    fn windows(&mut self, image: Array, geometry: &Geometry) -> Result<Array> {
        let Geometry { window, strides, dilations, .. } = *geometry;
        let [images, height, width, channels] = [0, 1, 2, 3].map(|axis| image.axes[axis].size);
        let ((top, rows), (left, columns)) =
            (positions(geometry, 0, height)?, positions(geometry, 1, width)?);
        if window == [1, 1]
            && (top, left, rows, columns) == (0, 0, height, width)
            && strides == [1, 1]
        {
            return Ok(image);
        }
        let image = self.with_dense_rows(image)?;
        let operator = Operator::Windows(Windows {
            sizes: [channels, window[1], window[0]],
            strides: [1, strides[1], strides[0]],
            dilations: [1, dilations[1], dilations[0]],
            before: [0, left, top],
            counts: [1, columns, rows],
        });
        let elements = channels * window[0] * window[1];
        let result = self.dense_temporary(&[images * rows * columns, elements]);
        let (image, output) = (self.view_of(&image)?, self.view_of(&result)?);
        self.add(operator, &[image], output, None)?;
        self.reshape(&result, &[images, rows, columns, elements])
    }

    fn times_weight(&mut self, step: &Step, x: &Array) -> Result<Array> {
        let mut shape = x.shape();
        let k = shape.pop().context("a number is no matrix")?;
        let rows = shape.iter().product();
        let mut x = self.reshape(x, &[rows, k])?;
        if rows > 1 && x.axes[0].stride < k {
            x = self.dense_copy(&x)?;
        }
        let x = self.with_dense_rows(x)?;
        let n = step.weight().context("it has no weight")?.n;
        let result = self.dense_temporary(&[rows, n]);
        let (x, output) = (self.view_of(&x)?, self.view_of(&result)?);
        self.matmul(step, x, output)?;
        shape.push(n);
        self.reshape(&result, &shape)
    }

    fn matmul(&mut self, step: &Step, x: View, output: View) -> Result<()> {
        let (weight, route) =
            (&self.handles.weights[&step.outputs[0]], self.run.partition.settings.route);
        let product =
            Product { weight: weight.id(), precision: route.precision, backend: route.backend };
        self.add(Operator::Matmul(product), &[x], output, Some(weight.spec()))
    }

    /// MatMul of two arrays, with its rules for vectors and for stacks of matrices.
    pub(super) fn times_array(&mut self, mut a: Array, mut b: Array) -> Result<Array> {
        ensure!(a.rank() > 0 && b.rank() > 0, "a number is no matrix");
        let (a_is_vector, b_is_vector) = (a.rank() == 1, b.rank() == 1);
        a.axes.splice(0..0, a_is_vector.then_some(Axis::UNIT));
        b.axes.extend(b_is_vector.then_some(Axis::UNIT));
        let (a, b) = (self.with_dense_rows(a)?, self.with_dense_rows(b.matrices_transposed()?)?);
        let stack_of = |it: &Array| it.shape()[..it.rank() - 2].to_vec();
        let stack = common_shape(&stack_of(&a), &stack_of(&b))?;
        let planes = if stack.len() > 2 { vec![stack.iter().product()] } else { stack.clone() };
        let mut stacked = |it: &Array| {
            let matrix = &it.shape()[it.rank() - 2..];
            let it = self
                .reshape(&it.broadcast(&[&stack, matrix].concat())?, &[&planes, matrix].concat())?;
            Ok::<_, anyhow::Error>((self.view_of(&it)?, matrix[0]))
        };
        let ((a, m), (b, n)) = (stacked(&a)?, stacked(&b)?);
        let result = self.dense_temporary(&[&planes[..], &[m, n]].concat());
        let output = self.view_of(&result)?;
        self.add(Operator::MatmulViews, &[b, a], output, None)?;
        let matrix = [(!a_is_vector).then_some(m), (!b_is_vector).then_some(n)];
        self.reshape(
            &result,
            &Vec::from_iter(stack.into_iter().chain(matrix.into_iter().flatten())),
        )
    }
}

/// The padding before one axis of an image, and the number of windows along it.
fn positions(geometry: &Geometry, axis: usize, size: usize) -> Result<(usize, usize)> {
    let stride = geometry.strides[axis];
    let span = (geometry.window[axis] - 1) * geometry.dilations[axis] + 1;
    match geometry.padding {
        Padding::Given { before, after } => {
            let room = (before[axis] + size + after[axis]).checked_sub(span);
            Ok((before[axis], room.context("the image is smaller than the window")? / stride + 1))
        }
        Padding::Same { has_more_before } => {
            let count = size.div_ceil(stride);
            let padding = (count.saturating_sub(1) * stride + span).saturating_sub(size);
            Ok(((padding + usize::from(has_more_before)) / 2, count))
        }
    }
}
