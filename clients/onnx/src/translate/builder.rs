//! Adds nodes to the graph, turning arrays of any rank into the daemon's views of four axes.

use anyhow::{Result, anyhow, ensure};
use ork_client::WeightSpec;
use ork_client::graph::{DataType, Layout, MAX_NODES, Memory, Node, Operator, View, check};

use super::Translator;
use super::array::{Array, Axis, Storage};
use crate::tensor::float;
use crate::transfers::Input;

/// Rows shorter than this are joined where they can be. Longer ones stay, since the daemon fuses
/// nodes best when they all have a row for each token or pixel.
const SHORT_ROW: usize = 16;
/// The most nodes for one operation whose arrays have more than four axes.
const MOST_PIECES: usize = 256;

impl Translator<'_> {
    /// A new array. `order` lists its axes from the fastest to the slowest.
    pub(super) fn temporary(
        &mut self,
        shape: &[usize],
        order: impl IntoIterator<Item = usize>,
    ) -> Array {
        let array = Array::in_order(Storage::Temporary(self.graph.temporaries.len()), shape, order);
        self.graph.temporaries.push(array.elements().saturating_mul(size_of::<f32>()));
        array
    }

    pub(super) fn dense_temporary(&mut self, shape: &[usize]) -> Array {
        self.temporary(shape, (0..shape.len()).rev())
    }

    /// The same elements end to end, in ONNX's order.
    pub(super) fn dense_copy(&mut self, x: &Array) -> Result<Array> {
        if let Some(numbers) = x.numbers() {
            return Ok(Array::known(numbers, &x.shape()));
        }
        let copy = self.dense_temporary(&x.shape());
        self.add_by_row(Operator::Copy, &[x], &copy, None)?;
        Ok(copy)
    }

    /// The same elements, of which those along the last axis lie end to end.
    pub(super) fn with_dense_rows(&mut self, x: Array) -> Result<Array> {
        let is_dense = x.axes.last().is_none_or(|row| row.size == 1 || row.stride == 1);
        if is_dense { Ok(x) } else { self.dense_copy(&x) }
    }

    pub(super) fn reshape(&mut self, x: &Array, shape: &[usize]) -> Result<Array> {
        let elements = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        ensure!(elements == Some(x.elements()), "cannot reshape {:?} to {shape:?}", x.shape());
        match x.reshaped(shape) {
            Some(view) => Ok(view),
            None => Ok(Array::dense(self.dense_copy(x)?.storage, shape)),
        }
    }

    /// Has an array written to the exchange region, end to end. Returns its offset there.
    pub(super) fn copy_out(&mut self, x: &Array) -> Result<usize> {
        let offset = self.transfers.reserve(x.elements().saturating_mul(size_of::<f32>()));
        let (first_node, copy) = (self.graph.nodes.len(), self.dense_temporary(&x.shape()));
        self.add_by_row(Operator::Copy, &[x], &copy, None)?;
        self.graph.temporaries.pop();
        for Node { output, .. } in &mut self.graph.nodes[first_node..] {
            output.memory = Memory::Region(self.handles.exchange);
            output.offset += offset;
        }
        Ok(offset)
    }

    /// Adds an operator that works on rows along `row_axis`, or else on single elements. On every
    /// other axis the arrays all have the same size.
    pub(super) fn add_by_row(
        &mut self,
        operator: Operator,
        inputs: &[&Array],
        output: &Array,
        row_axis: Option<usize>,
    ) -> Result<()> {
        let operands = Vec::from_iter(inputs.iter().copied().chain([output]));
        let axes = merged_axes(&operands, row_axis);
        let (inner, outer) = axes.split_at(axes.len().min(4));
        let mut pieces = Vec::new();
        for (index, operand) in operands.iter().enumerate() {
            let own = |axes: &[Vec<Axis>]| Vec::from_iter(axes.iter().rev().map(|it| it[index]));
            let starts = Array { axes: own(outer), ..(*operand).clone() };
            ensure!(starts.elements() <= MOST_PIECES, "{:?} has too many axes", output.shape());
            let mut view =
                self.view_of(&Array { offset: 0, axes: own(inner), ..starts.clone() })?;
            if index == 1 && matches!(operator, Operator::Arithmetic(_)) {
                view = untiled(view);
            }
            let at = |start| View { offset: view.offset + start * size_of::<f32>(), ..view };
            pieces.push(Vec::from_iter(starts.offsets().into_iter().map(at)));
        }
        (0..pieces[0].len()).try_for_each(|piece| {
            let views = Vec::from_iter(pieces.iter().map(|views| views[piece]));
            self.add(operator, &views[..inputs.len()], views[inputs.len()], None)
        })
    }

    /// Adds a node, if the daemon would accept it. `weight` is that of a product.
    pub(super) fn add(
        &mut self,
        operator: Operator,
        inputs: &[View],
        output: View,
        weight: Option<WeightSpec>,
    ) -> Result<()> {
        let node = Node { operator, inputs: inputs.to_vec(), output };
        check::node(&node, weight).map_err(|cause| anyhow!(cause))?;
        ensure!(self.graph.nodes.len() < MAX_NODES, "the graph has too many nodes");
        self.graph.nodes.push(node);
        Ok(())
    }

    /// The daemon's view of an array of up to four axes.
    pub(super) fn view_of(&mut self, array: &Array) -> Result<View> {
        let (exchange, (constants, offsets)) = (self.handles.exchange, self.handles.constants);
        let (memory, start) = match &array.storage {
            &Storage::Temporary(index) => (Memory::Temporary(index), 0),
            Storage::Input(value) if offsets.contains_key(value) => {
                (Memory::Region(constants), offsets[value])
            }
            &Storage::Input(value) => {
                (Memory::Region(exchange), self.transfers.place(Input::Floats(value), self.run)?)
            }
            Storage::Known(numbers) => {
                let input = Input::Numbers(numbers.iter().copied().map(float).collect());
                (Memory::Region(exchange), self.transfers.place(input, self.run)?)
            }
        };
        view_at(memory, start, DataType::F32, array)
    }
}

/// The view of an array whose storage begins `start` bytes into some memory.
pub fn view_at(memory: Memory, start: usize, ty: DataType, array: &Array) -> Result<View> {
    ensure!(array.rank() <= 4, "{:?} has more than four axes", array.shape());
    let axes = Vec::from_iter(array.axes.iter().rev());
    let mut layout = Layout::dense(ty, &Vec::from_iter(axes.iter().map(|axis| axis.size)));
    for (stride, axis) in layout.strides.iter_mut().zip(axes).filter(|(_, axis)| axis.size > 1) {
        *stride = axis.stride.saturating_mul(ty.block_bytes());
    }
    Ok(View { memory, offset: start + array.offset * ty.block_bytes(), layout })
}

/// The same with size 1 where it repeats, for an operand that the daemon tiles by itself.
pub fn untiled(mut view: View) -> View {
    let Layout { sizes, strides, .. } = &mut view.layout;
    sizes
        .iter_mut()
        .zip(strides)
        .filter(|(_, stride)| **stride == 0)
        .for_each(|(size, _)| *size = 1);
    view
}

/// As few axes as will do, from the fastest in the last operand. Each has an entry for each operand.
fn merged_axes(operands: &[&Array], row_axis: Option<usize>) -> Vec<Vec<Axis>> {
    let output = operands[operands.len() - 1];
    let entries = |axis: usize| Vec::from_iter(operands.iter().map(|operand| operand.axes[axis]));
    let mut merged = Vec::from_iter(row_axis.map(entries));
    let others = output.order().into_iter().filter(|&axis| Some(axis) != row_axis);
    for slower in others.filter(|&axis| output.axes[axis].size != 1).map(entries) {
        let may_grow = merged.len() > 1
            || row_axis.is_none() && merged.iter().all(|row| row[0].size < SHORT_ROW);
        match merged.last_mut() {
            Some(last)
                if may_grow
                    && last.iter().zip(&slower).all(|(it, next)| it.continues_in(*next)) =>
            {
                last.iter_mut().for_each(|axis| axis.size *= slower[0].size);
            }
            _ => merged.push(slower),
        }
    }
    merged
}
