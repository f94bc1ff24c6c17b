//! Operations on operands in shared memory.

use ork_protocol::{self as wire, ErrorKind};
use ork_tensor::{Backend, OpKind, Precision};

use crate::{Client, Error, Operand, Result, Weight};

/// How an operation may run. By default: anywhere, at precision `auto`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub(crate) backend: Option<Backend>,
    pub(crate) precision: Precision,
    pub(crate) declines: bool,
}

impl Options {
    /// Run on this backend or fail with the reason. `None` lets the daemon choose and fall back.
    pub fn backend(self, backend: impl Into<Option<Backend>>) -> Self {
        Self { backend: backend.into(), ..self }
    }

    /// How close the result must be.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Have the report say why other backends did not run it.
    pub fn report_declines(self) -> Self {
        Self { declines: true, ..self }
    }
}

/// One operation of a batch for [`Client::run`].
#[derive(Clone, Copy, Debug)]
pub struct Op<'a> {
    kind: OpKind,
    weight: &'a Weight,
    x: Option<Operand<'a>>,
    ids: Option<Operand<'a>>,
    y: Operand<'a>,
    options: Options,
}

impl<'a> Op<'a> {
    /// `y = x * weight^T`, where `x` is M by K and `y` is M by N: i32 if `x` is i8, otherwise f32.
    pub fn matmul(weight: &'a Weight, x: Operand<'a>, y: Operand<'a>) -> Self {
        Self { kind: OpKind::Matmul, weight, x: Some(x), ids: None, y, options: Options::default() }
    }

    /// Each of T tokens against the U experts that it names.
    ///
    /// `ids` is T by U of i32, where -1 gives a row of zeros. `x` has T or T*U rows; `y` has T*U.
    pub fn matmul_id(weight: &'a Weight, x: Operand<'a>, ids: Operand<'a>, y: Operand<'a>) -> Self {
        Self { kind: OpKind::MatmulId, ids: Some(ids), ..Self::matmul(weight, x, y) }
    }

    /// The rows of the weight that the i32 `ids` name, as f32. `y` has a row for each id.
    pub fn get_rows(weight: &'a Weight, ids: Operand<'a>, y: Operand<'a>) -> Self {
        Self {
            kind: OpKind::GetRows,
            weight,
            x: None,
            ids: Some(ids),
            y,
            options: Options::default(),
        }
    }

    /// The same with other options.
    pub fn with(self, options: Options) -> Self {
        Self { options, ..self }
    }

    pub(crate) fn wants_declines(&self) -> bool {
        self.options.declines
    }

    /// Handles are only numbers on the wire, so another session's could name the wrong thing here.
    pub(crate) fn encode(&self, client: &Client) -> Result<wire::Op> {
        let operands = [self.x, self.ids, Some(self.y)];
        if !self.weight.client.is(client)
            || operands.iter().flatten().any(|operand| !operand.client.is(client))
        {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a weight or region belongs to another client",
            ));
        }
        let Options { backend, precision, .. } = self.options;
        let [x, ids, _] = operands.map(|operand| Some(operand?.wire));
        Ok(wire::Op {
            op: self.kind,
            weight: self.weight.id,
            x,
            ids,
            y: self.y.wire,
            precision,
            backend,
        })
    }
}
