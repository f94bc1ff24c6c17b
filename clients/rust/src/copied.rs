//! Single operations, whose operands are copied through the staging memory.
//!
//! The slice methods of [`Weight`] and libork both end here. libork knows its types only at run
//! time and writes results to the caller's buffer, so this is public, but no stable interface.

use ork_protocol::{self as wire, Batch, ErrorKind, OpReport};
use ork_tensor::{Element, ElementType, OpKind};

use crate::session::Buffer;
use crate::{Error, Options, Result, Weight, staging};

const ALIGNMENT: usize = 64;

/// An operation and what it reads.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub enum Inputs<'a> {
    Matmul { x: Matrix<'a> },
    MatmulId { x: Matrix<'a>, ids: Matrix<'a> },
    GetRows { ids: Matrix<'a> },
}

/// Rows that lie end to end in the caller's memory.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct Matrix<'a> {
    pub element: ElementType,
    pub rows: usize,
    pub columns: usize,
    pub bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    pub(crate) fn of<T: Element>(name: &str, values: &'a [T], columns: usize) -> Result<Self> {
        let count = values.len();
        if columns == 0 || !count.is_multiple_of(columns) {
            let cause =
                format!("{name} has {count} elements, which is not whole rows of {columns}");
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        let bytes = bytemuck::cast_slice(values);
        Ok(Self { element: T::TYPE, rows: count / columns, columns, bytes })
    }

    fn stage(self, buffer: &mut Buffer, offset: usize) -> wire::Operand {
        let Self { element, rows, columns, bytes } = self;
        buffer.memory.bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
        wire::Operand { region: buffer.id, offset, element, rows, columns, stride: None }
    }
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
        self.call(Inputs::Matmul { x: Matrix::of("x", x, self.spec().k)? }, options)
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
        let (x, ids) = (Matrix::of("x", x, self.spec().k)?, Matrix::of("ids", ids, experts_used)?);
        self.call(Inputs::MatmulId { x, ids }, options)
    }

    /// The rows that `ids` name, decoded.
    pub fn get_rows(&self, ids: &[i32], options: Options) -> Result<Product<f32>> {
        self.call(Inputs::GetRows { ids: Matrix::of("ids", ids, 1)? }, options)
    }

    fn call<Y: Element>(&self, inputs: Inputs, options: Options) -> Result<Product<Y>> {
        let (values, report) =
            self.run_copied(inputs, options, |y| bytemuck::cast_slice(y).to_vec())?;
        Ok(Product { values, report })
    }

    /// Runs one operation, and gives `read` the bytes of its result.
    #[doc(hidden)]
    pub fn run_copied<R>(
        &self,
        inputs: Inputs,
        Options { backend, precision, declines }: Options,
        read: impl FnOnce(&[u8]) -> R,
    ) -> Result<(R, OpReport)> {
        let (spec, count) = (self.spec(), |ids: Matrix| ids.rows.saturating_mul(ids.columns));
        let (op, x, ids, rows, columns) = match inputs {
            Inputs::Matmul { x } => (OpKind::Matmul, Some(x), None, x.rows, spec.n),
            Inputs::MatmulId { x, ids } => {
                (OpKind::MatmulId, Some(x), Some(ids), count(ids), spec.n)
            }
            Inputs::GetRows { ids } => (OpKind::GetRows, None, Some(ids), count(ids), spec.k),
        };
        let element = x.map_or(ElementType::F32, |x| x.element.product());
        let room = |input: Option<Matrix>| {
            input.map_or(0, |input| input.bytes.len().next_multiple_of(ALIGNMENT))
        };
        let (ids_at, y_at) = (room(x), room(x) + room(ids));
        let end = rows.saturating_mul(columns * element.bytes()).saturating_add(y_at);
        if isize::try_from(end).is_err() {
            return Err(Error::new(ErrorKind::Limit, "the result is larger than memory"));
        }
        staging::lend(&self.client.0, end, |connection, buffer| {
            let (x, ids) =
                (x.map(|x| x.stage(buffer, 0)), ids.map(|ids| ids.stage(buffer, ids_at)));
            let region = buffer.id;
            let y = wire::Operand { region, offset: y_at, element, rows, columns, stride: None };
            let ops = vec![wire::Op { op, weight: self.id, x, ids, y, precision, backend }];
            let report = connection.run(Batch { ops, declines })?.remove(0);
            Ok((read(&buffer.memory.bytes()[y_at..end]), report))
        })
    }
}
