//! Reads a MUL_MAT or MUL_MAT_ID node as two-dimensional products, which is what the daemon runs.

use std::ops::Range;

use ork_tensor::{ElementType, Precision, WeightSpec, WeightType};

use crate::abi::{Host, Op, Tensor};

/// A node that the daemon can compute.
pub struct Product<'graph> {
    pub weight: &'graph Tensor,
    /// One matrix of the weight, or for MUL_MAT_ID the whole stack of experts.
    pub spec: WeightSpec,
    node: &'graph Tensor,
    x: &'graph Tensor,
    x_type: ElementType,
    ids: Option<&'graph Tensor>,
}

/// One operation for the daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub weight: Part,
    pub x: Rows,
    pub ids: Option<Rows>,
    pub y: Rows,
}

/// The rows of a tensor that make up one of the daemon's weights. Distances are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub spec: WeightSpec,
    pub offset: usize,
    pub row_stride: usize,
    pub expert_stride: usize,
}

/// A matrix in the program's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub address: usize,
    pub ty: ElementType,
    pub rows: usize,
    pub columns: usize,
    /// Bytes from one row to the next.
    pub stride: usize,
}

impl<'graph> Product<'graph> {
    /// `None` for any other operator, and for types and layouts that are left to ggml.
    pub fn of(host: &Host, node: &'graph Tensor) -> Option<Self> {
        let ids = match host.op(node) {
            Op::MulMat => None,
            Op::MulMatId => Some(node.source(2)?),
            Op::Nothing | Op::Other => return None,
        };
        let product = Self::new(node, node.source(0)?, node.source(1)?, ids)?;
        // Forks have given one type number to blocks of different sizes.
        (host.block_size(product.weight) == product.spec.ty.block_weights()).then_some(product)
    }

    fn new(
        node: &'graph Tensor,
        weight: &'graph Tensor,
        x: &'graph Tensor,
        ids: Option<&'graph Tensor>,
    ) -> Option<Self> {
        let ty = WeightType::from_gguf_id(weight.ty).filter(|&ty| ty != WeightType::I8)?;
        let experts = if ids.is_some() { weight.ne[2] } else { 1 };
        let spec = WeightSpec::stacked(ty, experts, weight.ne[1], weight.ne[0]).ok()?;
        let x_type = match WeightType::from_gguf_id(x.ty)? {
            WeightType::F32 => ElementType::F32,
            WeightType::F16 => ElementType::F16,
            WeightType::BF16 => ElementType::BF16,
            _ => return None,
        };
        let has_rows = |tensor: &Tensor, bytes| {
            let apart = |axis| tensor.ne[axis] <= 1 || tensor.nb[axis] >= tensor.ne[0] * bytes;
            tensor.is_empty() || (tensor.nb[0] == bytes && (1..4).all(apart))
        };
        let ids_fit = |ids| has_rows(ids, 4) && (x.ne[1] == 1 || x.ne[1] == ids.ne[0]);
        let supported = weight.nb[0] == ty.block_bytes()
            && has_rows(x, x_type.bytes())
            && node.ty == WeightType::F32.gguf_id()
            && ids.is_none_or(ids_fit)
            && node.source(2 + usize::from(ids.is_some())).is_none();
        supported.then_some(Self { weight, spec, node, x, x_type, ids })
    }

    /// `High` where the graph asks for f32 accumulation, or forbids 8-bit activations.
    pub fn precision(&self, otherwise: Precision) -> Precision {
        const F32: i32 = 10;
        const F16: i32 = 20;
        let [accumulator, _, _, narrowest_x, ..] = self.node.op_params;
        if accumulator == F32 || (F32..=F16).contains(&narrowest_x) {
            Precision::High
        } else {
            otherwise
        }
    }

    /// How many tokens the node works on.
    pub fn tokens(&self) -> usize {
        self.ids.map_or(self.x.ne[1..].iter().product(), |ids| ids.ne[1])
    }

    /// Whether the weight is one of the daemon's as it stands, and not a batch of them.
    pub fn has_one_weight(&self) -> bool {
        self.weight.ne[2] * self.weight.ne[3] == self.spec.experts
    }

    /// The operations that compute the node: one, unless it is batched or X has uneven rows.
    pub fn steps(&self) -> impl Iterator<Item = Step> {
        let at_once = self.has_one_weight().then(|| even_stride(self.x)).flatten();
        let [.., planes, volumes] = self.x.ne;
        let count = if at_once.is_some() { 1 } else { planes * volumes };
        (0..count).map(move |index| {
            let (plane, volume) = (index % planes, index / planes);
            let rows_of = |tensor: &Tensor, ty, stride| Rows {
                address: tensor.data.addr() + plane * tensor.nb[2] + volume * tensor.nb[3],
                ty,
                rows: tensor.ne[1] * planes * volumes / count,
                columns: tensor.ne[0],
                stride,
            };
            Step {
                weight: self.part(plane, volume),
                x: rows_of(self.x, self.x_type, at_once.unwrap_or_else(|| row_stride(self.x))),
                y: rows_of(self.node, ElementType::F32, self.node.nb[1]),
                ids: self.ids.map(|ids| Rows {
                    address: ids.data.addr() + plane * ids.nb[1],
                    ty: ElementType::I32,
                    rows: planes / count,
                    columns: ids.ne[0],
                    stride: row_stride(ids),
                }),
            }
        })
    }

    /// The matrix that a plane of X meets. Consecutive planes share one.
    fn part(&self, plane: usize, volume: usize) -> Part {
        let Tensor { ne, nb, .. } = self.weight;
        let along = |axis: usize, index: usize| index / (self.x.ne[axis] / ne[axis]) * nb[axis];
        let matrix = if self.has_one_weight() { 0 } else { along(2, plane) + along(3, volume) };
        Part {
            spec: self.spec,
            offset: self.weight.offset_in_owner() + matrix,
            row_stride: nb[1],
            expert_stride: if self.spec.experts == 1 { nb[1] * ne[1] } else { nb[2] },
        }
    }
}

/// The stride between a plane's rows. That of a lone row is arbitrary in ggml.
fn row_stride(tensor: &Tensor) -> usize {
    if tensor.ne[1] == 1 { tensor.ne[0] * tensor.nb[0] } else { tensor.nb[1] }
}

/// The stride between all of a tensor's rows, across planes too, if there is just one.
fn even_stride(tensor: &Tensor) -> Option<usize> {
    let axes = || (1..4).filter(|&axis| tensor.ne[axis] > 1);
    let adjoin = |(inner, outer)| tensor.nb[outer] == tensor.nb[inner] * tensor.ne[inner];
    let stride = axes().next().map_or_else(|| row_stride(tensor), |axis| tensor.nb[axis]);
    axes().zip(axes().skip(1)).all(|pair: (usize, usize)| adjoin(pair)).then_some(stride)
}

impl Part {
    /// All of a tensor of this shape.
    pub fn whole(spec: WeightSpec) -> Self {
        let row_stride = spec.row_bytes();
        Self { spec, offset: 0, row_stride, expert_stride: spec.n * row_stride }
    }

    /// Copies the part's rows out of the tensor's bytes.
    pub fn gather(&self, tensor: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.spec.bytes());
        for row in 0..self.spec.rows() {
            let (expert, row) = (row / self.spec.n, row % self.spec.n);
            let start = self.offset + expert * self.expert_stride + row * self.row_stride;
            bytes.extend_from_slice(&tensor[start..][..self.spec.row_bytes()]);
        }
        bytes
    }
}

impl Rows {
    /// The addresses from the first element to the last.
    pub fn span(&self) -> Range<usize> {
        self.address..self.address + (self.rows - 1) * self.stride + self.columns * self.ty.bytes()
    }
}

#[cfg(test)]
mod tests;
