//! Operations on operands in shared memory.

use ork_protocol::{self as wire, Batch, ErrorKind, MAX_BATCH_OPS, OpReport};
use ork_tensor::OpKind;

use crate::{Client, Error, Operand, Options, Result, Weight};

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

impl Client {
    /// Runs operations as if in order, in one round trip, and reports how each ran.
    ///
    /// An output may feed a later operation, but may not overlap an input of its own operation or
    /// of an earlier one. So a batch that failed can be run again.
    pub fn run(&self, ops: &[Op]) -> Result<Vec<OpReport>> {
        if ops.len() > MAX_BATCH_OPS {
            let message =
                format!("a batch of {} operations is over the limit of {MAX_BATCH_OPS}", ops.len());
            return Err(Error::new(ErrorKind::Limit, message));
        }
        let declines = ops.iter().any(Op::wants_declines);
        let ops = ops.iter().map(|op| op.encode(self)).collect::<Result<_>>()?;
        self.0.lock_link()?.link().connection.run(Batch { ops, declines })
    }
}
