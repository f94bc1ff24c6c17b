//! One of ggml's nodes as it is being read: its sources, its parameters, and what it becomes.

use ork_client::graph::{DataType, Layout, Operator, Product, WeightId};
use ork_tensor::{Precision, WeightSpec, WeightType};

use super::preludes::Prelude;
use crate::abi::Tensor;

/// Why a node has no translation.
pub type Unknown = String;

/// A node in Ork's terms, before its memory is known.
pub struct Reading<'graph> {
    /// What comes before `operator`, if Ork needs several for the node.
    pub preludes: Vec<Prelude>,
    pub operator: Operator,
    /// Those of the first prelude, or else of `operator`.
    pub inputs: Vec<Operand<'graph>>,
    pub output: Operand<'graph>,
    /// What the daemon must hold packed. The operator's own id for it is a placeholder.
    pub weight: Option<(&'graph Tensor, WeightSpec)>,
}

/// Some of a tensor's elements.
#[derive(Clone, Copy)]
pub struct Operand<'graph> {
    pub tensor: &'graph Tensor,
    /// Bytes after the tensor's first.
    pub offset: usize,
    pub layout: Layout,
}

impl<'graph> Operand<'graph> {
    pub fn of(tensor: &'graph Tensor) -> Result<Self, Unknown> {
        let ty =
            data_type(tensor).ok_or_else(|| format!("an operand is of GGUF type {}", tensor.ty))?;
        Ok(Self { tensor, offset: 0, layout: Layout { ty, sizes: tensor.ne, strides: tensor.nb } })
    }

    /// No more than the first `count` along an axis.
    pub fn first(mut self, axis: usize, count: usize) -> Self {
        self.layout.sizes[axis] = self.layout.sizes[axis].min(count);
        self
    }

    pub fn reshaped(self, sizes: &[usize]) -> Result<Self, Unknown> {
        let layout = Layout::dense(self.layout.ty, sizes);
        match self.layout.is_dense() && self.layout.elements() == layout.elements() {
            true => Ok(Self { layout, ..self }),
            false => Err(format!("an operand is {}, not {layout} end to end", self.layout)),
        }
    }

    pub fn transposed(mut self, axis: usize, other: usize) -> Self {
        self.layout.sizes.swap(axis, other);
        self.layout.strides.swap(axis, other);
        self
    }

    /// The two halves of each row.
    pub fn halves(self) -> [Self; 2] {
        let first = self.first(0, self.layout.sizes[0] / 2);
        [first, Self { offset: first.layout.sizes[0] * first.layout.strides[0], ..first }]
    }
}

/// A node, with ways to read its sources and parameters.
#[derive(Clone, Copy)]
pub struct Reader<'graph>(pub &'graph Tensor);

impl<'graph> Reader<'graph> {
    /// Declines a node that has more than this many sources or parameter words.
    pub fn known(self, sources: usize, words: usize) -> Result<Self, Unknown> {
        if self.0.sources_from(sources).next().is_some() {
            return Err(format!("it has more than {sources} sources"));
        }
        match (words..self.0.op_params.len()).find(|&word| self.integer(word) != 0) {
            Some(word) => Err(self.unknown(word)),
            None => Ok(self),
        }
    }

    pub fn unknown(self, word: usize) -> Unknown {
        format!("its parameter {word} is {}", self.integer(word))
    }

    pub fn integer(self, word: usize) -> i32 {
        self.0.op_params[word]
    }

    pub fn count(self, word: usize) -> Result<usize, Unknown> {
        usize::try_from(self.integer(word)).map_err(|_| self.unknown(word))
    }

    pub fn float(self, word: usize) -> f32 {
        f32::from_bits(self.integer(word).cast_unsigned())
    }

    pub fn tensor(self, source: usize) -> Result<&'graph Tensor, Unknown> {
        self.0.source(source).ok_or_else(|| format!("it has no source {source}"))
    }

    pub fn operand(self, source: usize) -> Result<Operand<'graph>, Unknown> {
        Operand::of(self.tensor(source)?)
    }

    pub fn optional(self, source: usize) -> Result<Option<Operand<'graph>>, Unknown> {
        self.0.source(source).map(Operand::of).transpose()
    }

    pub fn operands(self, count: usize) -> Result<Vec<Operand<'graph>>, Unknown> {
        (0..count).map(|source| self.operand(source)).collect()
    }

    pub fn with(
        self,
        operator: Operator,
        inputs: Vec<Operand<'graph>>,
    ) -> Result<Reading<'graph>, Unknown> {
        let output = Operand::of(self.0)?;
        Ok(Reading { preludes: Vec::new(), operator, inputs, output, weight: None })
    }

    /// For an operator whose inputs are the node's sources as they stand.
    pub fn plain(
        self,
        operator: Operator,
        sources: usize,
        words: usize,
    ) -> Result<Reading<'graph>, Unknown> {
        self.known(sources, words)?.with(operator, self.operands(sources)?)
    }
}

pub fn data_type(tensor: &Tensor) -> Option<DataType> {
    Some(match tensor.ty {
        0 => DataType::F32,
        1 => DataType::F16,
        2 => DataType::Q4_0,
        8 => DataType::Q8_0,
        24 => DataType::I8,
        26 => DataType::I32,
        27 => DataType::I64,
        30 => DataType::BF16,
        _ => return None,
    })
}

/// A tensor as a matrix, or a stack of them, that the daemon can pack.
pub fn weight_spec(tensor: &Tensor) -> Result<WeightSpec, Unknown> {
    let ty = WeightType::from_gguf_id(tensor.ty).filter(|&ty| ty != WeightType::I8);
    let ty = ty.ok_or_else(|| format!("Ork has no kernel for GGUF type {}", tensor.ty))?;
    let [k, n, experts, stacks] = tensor.ne;
    // Comparing strides also catches the forks that have given a type's number to other blocks.
    let is_dense = |spec: &WeightSpec| {
        let strides = [ty.block_bytes(), spec.row_bytes(), n * spec.row_bytes()];
        stacks == 1
            && (0..3).all(|axis| axis > 1 && experts == 1 || tensor.nb[axis] == strides[axis])
    };
    let spec = WeightSpec::stacked(ty, experts, n, k).ok().filter(is_dense);
    spec.ok_or_else(|| format!("Ork does not take a weight of shape {:?}", tensor.ne))
}

/// Its weight is a placeholder.
pub fn product(precision: Precision) -> Product {
    Product { weight: WeightId(0), precision, backend: None }
}
