//! Weights in the daemon, and the calls on them that take and return slices.

use ork_protocol::{self as wire, Batch, ErrorKind, OpReport, Request, WeightId};
use ork_tensor::{Element, OpKind, WeightSpec};

use crate::region::Mapping;
use crate::{Client, Error, Options, Result};

/// Small enough to stay in cache between the two processes.
const CHUNK_BYTES: usize = 1 << 20;
const OPERAND_ALIGNMENT: usize = 64;

/// A weight that the daemon holds.
#[derive(Debug)]
pub struct Weight {
    pub(crate) client: Client,
    pub(crate) id: WeightId,
    spec: WeightSpec,
}

/// A result, and how it was computed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Product<T> {
    /// The rows, end to end.
    pub values: Vec<T>,
    /// Where and how it ran.
    pub report: OpReport,
}

impl Weight {
    /// Its type and shape.
    pub fn spec(&self) -> WeightSpec {
        self.spec
    }

    /// `x * W^T`, where `x` is whole rows of K elements.
    pub fn matmul<X: Element>(&self, x: &[X]) -> Result<Vec<X::Product>> {
        Ok(self.matmul_with(x, Options::default())?.values)
    }

    /// [`Weight::matmul`] with options and a report.
    pub fn matmul_with<X: Element>(
        &self,
        x: &[X],
        options: Options,
    ) -> Result<Product<X::Product>> {
        let x = Matrix::new("x", x, self.spec.k)?;
        let y = [x.rows(), self.spec.n];
        self.call(OpKind::Matmul, Some(x), None, y, options)
    }

    /// A row of N for each id: that expert times a row of `x`, or zeros for -1.
    ///
    /// Each token has `experts_used` ids, and either one row of `x` or one for each id.
    pub fn matmul_id<X: Element>(
        &self,
        x: &[X],
        ids: &[i32],
        experts_used: usize,
        options: Options,
    ) -> Result<Product<X::Product>> {
        let (x, y) = (Matrix::new("x", x, self.spec.k)?, [ids.len(), self.spec.n]);
        self.call(
            OpKind::MatmulId,
            Some(x),
            Some(Matrix::new("ids", ids, experts_used)?),
            y,
            options,
        )
    }

    /// The rows that `ids` name, decoded.
    pub fn get_rows(&self, ids: &[i32], options: Options) -> Result<Product<f32>> {
        let y = [ids.len(), self.spec.k];
        self.call::<f32, f32>(OpKind::GetRows, None, Some(Matrix::new("ids", ids, 1)?), y, options)
    }

    fn call<X: Element, Y: Element>(
        &self,
        op: OpKind,
        x: Option<Matrix<X>>,
        ids: Option<Matrix<i32>>,
        [rows, columns]: [usize; 2],
        Options { backend, precision, declines }: Options,
    ) -> Result<Product<Y>> {
        let ids_at = x.as_ref().map_or(0, Matrix::padded_bytes);
        let y_at = ids_at + ids.as_ref().map_or(0, Matrix::padded_bytes);
        self.client.staged(y_at + rows * columns * size_of::<Y>(), |staging| {
            let (x, ids) =
                (x.map(|x| x.stage(staging, 0)), ids.map(|ids| ids.stage(staging, ids_at)));
            let y = staging.operand(Y::TYPE, y_at, rows, columns);
            let ops = vec![wire::Op { op, weight: self.id, x, ids, y, precision, backend }];
            let report = self.client.run_batch(Batch { ops, declines })?.remove(0);
            Ok(Product { values: staging.slice(y_at, rows * columns).to_vec(), report })
        })
    }
}

impl Drop for Weight {
    fn drop(&mut self) {
        // If this fails the session is over, and the handle with it.
        let _ = self.client.call(&Request::Release { weight: self.id }, None);
    }
}

/// A weight that has memory set aside, and is waiting for its bytes.
#[derive(Debug)]
pub struct Upload {
    weight: Weight,
    written: usize,
}

impl Upload {
    pub(crate) fn new(client: Client, id: WeightId, spec: WeightSpec) -> Self {
        Self { weight: Weight { client, id, spec }, written: 0 }
    }

    /// The weight's type and shape.
    pub fn spec(&self) -> WeightSpec {
        self.weight.spec
    }

    /// Sends the next whole rows.
    pub fn write<T: bytemuck::Pod>(&mut self, rows: &[T]) -> Result<()> {
        let Weight { client, id, spec } = &self.weight;
        let (rows, row_bytes) = (bytemuck::cast_slice::<T, u8>(rows), spec.row_bytes());
        if !rows.len().is_multiple_of(row_bytes) || self.written + rows.len() > spec.bytes() {
            return Err(self.wrong_size(self.written + rows.len()));
        }
        for chunk in rows.chunks((CHUNK_BYTES / row_bytes).max(1) * row_bytes) {
            client.staged(chunk.len(), |staging| {
                staging.slice(0, chunk.len()).copy_from_slice(chunk);
                client.call(
                    &Request::Write {
                        weight: *id,
                        region: staging.id,
                        offset: 0,
                        bytes: chunk.len(),
                    },
                    None,
                )
            })?;
            self.written += chunk.len();
        }
        Ok(())
    }

    /// The weight, once all its rows have been sent.
    pub fn finish(self) -> Result<Weight> {
        if self.written < self.spec().bytes() {
            return Err(self.wrong_size(self.written));
        }
        Ok(self.weight)
    }

    /// Sends all the remaining rows, and finishes.
    pub fn load<T: bytemuck::Pod>(mut self, rows: &[T]) -> Result<Weight> {
        self.write(rows)?;
        self.finish()
    }

    fn wrong_size(&self, given: usize) -> Error {
        let spec = self.spec();
        let (bytes, row) = (spec.bytes(), spec.row_bytes());
        Error::new(
            ErrorKind::Invalid,
            format!("a {spec} weight is {bytes} bytes in rows of {row}, but got {given}"),
        )
    }
}

struct Matrix<'a, T> {
    values: &'a [T],
    columns: usize,
}

impl<'a, T: Element> Matrix<'a, T> {
    fn new(name: &str, values: &'a [T], columns: usize) -> Result<Self> {
        if columns == 0 || !values.len().is_multiple_of(columns) {
            let message = format!(
                "{name} has {} elements, which is not whole rows of {columns}",
                values.len()
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(Self { values, columns })
    }

    fn rows(&self) -> usize {
        self.values.len() / self.columns
    }

    fn padded_bytes(&self) -> usize {
        size_of_val(self.values).next_multiple_of(OPERAND_ALIGNMENT)
    }

    fn stage(&self, staging: &mut Mapping, offset: usize) -> wire::Operand {
        staging.slice(offset, self.values.len()).copy_from_slice(self.values);
        staging.operand(T::TYPE, offset, self.rows(), self.columns)
    }
}
