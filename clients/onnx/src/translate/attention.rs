//! Attention: as the daemon's one operator where the shapes and the mask suit that, and otherwise
//! as two products around a softmax.

use anyhow::{Result, bail, ensure};
use ork_client::graph::check::MAX_HEAD_SIZE;
use ork_client::graph::{Arithmetic, Attention, DataType, Memory, Operator, Softmax, View};

use super::Translator;
use super::array::{Array, Axis, Storage};
use super::builder::{untiled, view_at};
use super::rows::PLAIN_SOFTMAX;
use crate::steps::{Along, Step};
use crate::tensor::Type;
use crate::transfers::Input;

impl Translator<'_> {
    pub(super) fn attention_node(
        &mut self,
        step: &Step,
        scale: Option<f32>,
        heads: [Option<i64>; 2],
    ) -> Result<Array> {
        let is_flat = self.required(step, 0)?.rank() == 3;
        let q = self.by_head(step, 0, heads[0])?;
        let [streams, q_heads, tokens, depth] = [0, 1, 2, 3].map(|axis| q.axes[axis].size);
        let mut for_each_head = |input| {
            let mut shared = self.by_head(step, input, heads[1])?;
            let [_, groups, cells, width] = [0, 1, 2, 3].map(|axis| shared.axes[axis].size);
            shared.axes.insert(2, Axis { size: q_heads / groups.max(1), stride: 0 });
            self.reshape(&shared, &[streams, q_heads, cells, width])
        };
        let (k, v) = (for_each_head(1)?.matrices_transposed()?, for_each_head(2)?);
        // A mask that is too short hides the remaining cells, and is not repeated over them.
        let mask = self.optional(step, 3)?;
        ensure!(mask.iter().all(|it| it.shape().last() == k.shape().last()), "its mask is short");
        let scale = scale.unwrap_or((depth as f32).sqrt().recip());
        let result = self.attention([q, k, v], mask, scale, Along::Axis(-1))?;
        if !is_flat {
            return Ok(result);
        }
        let width = q_heads * result.axes[3].size;
        self.reshape(&result.transposed(&[0, 2, 1, 3]), &[streams, tokens, width])
    }

    /// An operand of ONNX's Attention as `[streams, heads, tokens, channels]`.
    fn by_head(&mut self, step: &Step, input: usize, heads: Option<i64>) -> Result<Array> {
        let x = self.required(step, input)?;
        match (&x.shape()[..], heads.and_then(|heads| usize::try_from(heads).ok())) {
            ([_, _, _, _], _) => Ok(x),
            (&[streams, tokens, width], Some(heads @ 1..)) => {
                let split = self.reshape(&x, &[streams, tokens, heads, width / heads])?;
                Ok(split.transposed(&[0, 2, 1, 3]))
            }
            (shape, _) => bail!("{shape:?} has no heads"),
        }
    }

    /// `k` is transposed.
    pub(super) fn attention(
        &mut self,
        [q, k, v]: [Array; 3],
        mask: Option<Array>,
        scale: f32,
        along: Along,
    ) -> Result<Array> {
        if let Some(logits) = shape_of_logits(&q, &k, &v, along).filter(|_| scale.is_finite()) {
            let mask = mask.as_ref().map(|mask| self.narrow_mask(mask, &logits)).transpose()?;
            // The outer option is empty if there is no mask, and the inner if it does not suit.
            if mask.is_none_or(|narrowed| narrowed.is_some()) {
                return self.fused([q, k.matrices_transposed()?, v], scale, mask.flatten());
            }
        }
        let scores = self.times_array(q, k)?;
        let mut logits = self.scale(&scores, scale, 0.0)?;
        if let Some(mask) = mask {
            logits = self.arithmetic(Arithmetic::Add, &logits, &mask, Type::F32)?;
        }
        let shares = self.softmax(&logits, along)?;
        self.times_array(shares, v)
    }

    /// Each operand is `[streams, heads, tokens, channels]`, but may lack the first of these.
    fn fused(&mut self, operands: [Array; 3], scale: f32, mask: Option<View>) -> Result<Array> {
        let mut shape = operands[0].shape();
        shape.pop();
        shape.extend(operands[2].shape().pop());
        let mut inputs = Vec::new();
        for operand in operands {
            let operand = self.with_dense_rows(operand)?;
            inputs.push(self.view_of(&operand)?);
        }
        inputs.extend(mask);
        // The daemon writes each token's heads together, which is how the next product wants them.
        let ([_, tokens, heads, streams], width) =
            (inputs[0].layout.sizes, inputs[2].layout.sizes[0]);
        let result = self.dense_temporary(&[streams, tokens, heads, width]);
        let softmax = Softmax { scale, has_mask: mask.is_some(), ..PLAIN_SOFTMAX };
        let backend = self.run.partition.settings.route.backend;
        let output = self.view_of(&result)?;
        self.add(
            Operator::Attention(Attention { softmax, cap: 0.0, backend }),
            &inputs,
            output,
            None,
        )?;
        self.reshape(&result.transposed(&[0, 2, 1, 3]), &shape)
    }

    /// The mask in f16, as the daemon's attention wants it, if that changes no result. Only a mask
    /// that is an input can be looked at, and its rows must be whole rows of that input.
    fn narrow_mask(&mut self, mask: &Array, logits: &[usize]) -> Result<Option<View>> {
        let (Storage::Input(value), Ok(mask)) = (&mask.storage, mask.broadcast(logits)) else {
            return Ok(None);
        };
        let cells = logits[logits.len() - 1];
        let (row, others) = (mask.axes[logits.len() - 1], &mask.axes[..logits.len() - 1]);
        let has_whole_rows = self.run.input(*value)?.shape.last() == Some(&cells)
            && (cells == 1 || row.stride == 1)
            && mask.offset.is_multiple_of(cells)
            && others
                .iter()
                .all(|&Axis { size, stride }| size == 1 || stride.is_multiple_of(cells));
        if !has_whole_rows || !self.transfers.depend_on_mask(*value, self.run)? {
            return Ok(None);
        }
        let start = self.transfers.place(Input::Mask(*value), self.run)?;
        let whole = view_at(Memory::Region(self.handles.exchange), start, DataType::F16, &mask)?;
        // It is tiled over heads and streams, but has a row for each token.
        let mut view = untiled(whole);
        view.layout.sizes[1] = whole.layout.sizes[1];
        Ok(Some(view))
    }
}

/// The shape of `q k'`, if the three are alike enough for the daemon's attention.
fn shape_of_logits(q: &Array, k: &Array, v: &Array, along: Along) -> Option<Vec<usize>> {
    let (Along::Axis(axis) | Along::AxesFrom(axis)) = along;
    let [q_shape, k_shape, v_shape] = [q, k, v].map(Array::shape);
    let (stack, &[tokens, depth]) = q_shape.split_last_chunk()?;
    let (k_stack, &[k_depth, cells]) = k_shape.split_last_chunk()?;
    let (v_stack, &[v_cells, width]) = v_shape.split_last_chunk()?;
    let suits = stack.len() <= 2
        && (k_stack, v_stack, k_depth, v_cells) == (stack, stack, depth, cells)
        && depth.max(width) <= MAX_HEAD_SIZE
        && cells > 0
        && q.axis(axis).ok()? == q.rank() - 1;
    suits.then(|| [stack, &[tokens, cells]].concat())
}
