//! What each operator asks of its operands' types and sizes. [`Operator`] says the same in words.

use ork_tensor::{MAX_I8_K, MAX_ROWS, WeightSpec, WeightType};

use super::{MAX_HEAD_SIZE, MAX_SIZE, MAX_WHOLE_ROW};
use crate::DataType::{self, BF16, F16, F32, I8, I32, I64, Q4_0, Q8_0};
use crate::{Attention, Layout, Operator, Rope, Softmax, Windows};

const FLOATS: &[DataType] = &[F32, F16, BF16];
const CACHE_TYPES: &[DataType] = &[F32, F16, BF16, Q8_0, Q4_0];
const INDICES: &[DataType] = &[I32, I64];
const UNQUANTISED: &[DataType] = &[F32, F16, BF16, I8, I32, I64];

type Checked<T = ()> = Result<T, String>;

/// A layout, with the name that [`Operator`] gives it. Each method is one requirement.
#[derive(Clone, Copy)]
struct Operand<'a>(&'static str, &'a Layout);

impl Operand<'_> {
    fn sizes(self) -> [usize; 4] {
        self.1.sizes
    }

    fn of(self, types: &[DataType]) -> Checked<Self> {
        let Self(name, layout) = self;
        let names = || Vec::from_iter(types.iter().map(DataType::to_string)).join(" or ");
        require!(types.contains(&layout.ty), "{name} is {}, but must be {}", layout.ty, names());
        Ok(self)
    }

    fn sized(self, sizes: [usize; 4]) -> Checked<Self> {
        let Self(name, layout) = self;
        require!(layout.sizes == sizes, "{name} is {layout}, but must be {sizes:?}");
        Ok(self)
    }

    fn dividing(self, sizes: [usize; 4]) -> Checked<Self> {
        let Self(name, layout) = self;
        require!(
            (0..4).all(|axis| sizes[axis].is_multiple_of(layout.sizes[axis])),
            "{name} is {layout}, whose sizes must divide {sizes:?}"
        );
        Ok(self)
    }

    fn rows_up_to(self, limit: usize) -> Checked<Self> {
        let Self(name, layout) = self;
        require!(layout.sizes[0] <= limit, "{name} is {layout}, but its rows may have {limit}");
        Ok(self)
    }

    fn with_dense_rows(self) -> Checked<Self> {
        require!(self.1.has_dense_rows(), "the rows of {} must be dense", self.0);
        Ok(self)
    }

    fn dense_f32_rows(self) -> Checked<Self> {
        self.of(&[F32])?.with_dense_rows()
    }

    /// Drivers take rows that are dense, and at least their own length apart.
    fn with_separate_rows(self) -> Checked<Self> {
        let Self(name, Layout { ty, sizes, strides }) = self.with_dense_rows()?;
        let are_apart =
            |axis: usize| sizes[axis] == 1 || strides[axis] >= sizes[0] * ty.block_bytes();
        require!((1..4).all(are_apart), "the rows of {name} overlap");
        require!(self.1.rows() <= MAX_ROWS, "{name} has more than {MAX_ROWS} rows");
        Ok(self)
    }

    fn matrix(self) -> Checked<Self> {
        require!(self.1.row_stride().is_some(), "the rows of {} must be evenly spaced", self.0);
        self.with_separate_rows()
    }

    /// For an output that holds two arrays, one after the other.
    fn flat(self, first: [usize; 4], second: [usize; 4]) -> Checked<Self> {
        let elements = |sizes: [usize; 4]| sizes.into_iter().fold(1, usize::saturating_mul);
        let wanted = elements(first).saturating_add(elements(second));
        require!(
            self.1.is_dense() && self.1.elements() == wanted,
            "{} is {}, but must be {wanted} elements end to end",
            self.0,
            self.1
        );
        self.of(&[F32])
    }
}

/// Names the inputs, which must be that many.
fn named<'a, const N: usize>(
    inputs: &'a [Layout],
    names: [&'static str; N],
) -> Checked<[Operand<'a>; N]> {
    require!(inputs.len() == N, "it takes {}, but has {} inputs", names.join(", "), inputs.len());
    Ok(std::array::from_fn(|index| Operand(names[index], &inputs[index])))
}

/// Splits off the last `count` inputs, which the parameters have announced.
fn optional(inputs: &[Layout], count: usize) -> Checked<(&[Layout], &[Layout])> {
    require!(inputs.len() > count, "it has only {} inputs", inputs.len());
    Ok(inputs.split_at(inputs.len() - count))
}

/// Every layout has passed the checks that concern it alone.
pub fn check(
    operator: &Operator,
    inputs: &[Layout],
    output: &Layout,
    weight: Option<WeightSpec>,
) -> Checked {
    let y = Operand("y", output);
    let same_floats = |x: Operand| y.of(FLOATS)?.sized(x.of(FLOATS)?.sizes()).map(drop);
    match *operator {
        Operator::Matmul(_) | Operator::MatmulId(_) | Operator::GetRows(_) => {
            product(operator, inputs, y, weight.ok_or("its weight is not known")?)?;
        }
        Operator::MatmulViews => {
            let [a, b] = named(inputs, ["a", "b"])?;
            let ([k, n, ..], [_, m, c, d]) = (a.sizes(), b.sizes());
            a.of(CACHE_TYPES)?.with_dense_rows()?.dividing([k, n, c, d])?;
            b.of(FLOATS)?.with_dense_rows()?.sized([k, m, c, d])?;
            y.dense_f32_rows()?.sized([n, m, c, d])?;
        }
        Operator::Attention(parameters) => attention(parameters, inputs, y)?,
        Operator::Norm { .. }
        | Operator::Scale { .. }
        | Operator::Clamp { .. }
        | Operator::Apply(_) => same_floats(named(inputs, ["x"])?[0])?,
        Operator::Arithmetic(_) => {
            let [x, b] = named(inputs, ["x", "b"])?;
            b.of(FLOATS)?.dividing(x.sizes())?;
            same_floats(x)?;
        }
        Operator::AddId => {
            let [x, table, ids] = named(inputs, ["x", "table", "ids"])?;
            let [n, used, tokens, _] = x.sizes();
            same_floats(x.sized([n, used, tokens, 1])?)?;
            table.of(FLOATS)?.sized([n, table.sizes()[1], 1, 1])?;
            ids.of(INDICES)?.sized([used, tokens, 1, 1])?;
        }
        Operator::Gate(_) => {
            let [x, b] = named(inputs, ["x", "b"])?;
            b.of(FLOATS)?.sized(x.sizes())?;
            same_floats(x)?;
        }
        Operator::Rope(parameters) => same_floats(rope(parameters, inputs)?)?,
        Operator::Softmax(parameters) => {
            let (inputs, rest) = optional(inputs, extra_inputs(parameters))?;
            let [x] = named(inputs, ["x"])?;
            mask_and_sinks(parameters, rest, x.sizes(), FLOATS)?;
            same_floats(x)?;
        }
        Operator::Hadamard => {
            let [x] = named(inputs, ["x"])?;
            require!(
                x.sizes()[0].is_power_of_two(),
                "x is {}, but rows must be a power of two",
                x.1
            );
            same_floats(x.rows_up_to(MAX_WHOLE_ROW)?)?;
        }
        Operator::SumRows => {
            let [_, a, b, c] = named(inputs, ["x"])?[0].of(FLOATS)?.sizes();
            y.of(FLOATS)?.sized([1, a, b, c])?;
        }
        Operator::Argsort { .. } => {
            let [x] = named(inputs, ["x"])?;
            let [n, a, b, c] = x.of(FLOATS)?.rows_up_to(MAX_WHOLE_ROW)?.sizes();
            y.of(&[I32])?.rows_up_to(n)?.sized([y.sizes()[0], a, b, c])?;
        }
        Operator::Copy => {
            let [x] = named(inputs, ["x"])?;
            require!(x.1.elements() == output.elements(), "x is {}, but y is {output}", x.1);
            conversion(x, y)?;
        }
        Operator::Gather => {
            let [table, ids] = named(inputs, ["table", "ids"])?;
            let ([n, _, b, c], a) = (table.sizes(), ids.sizes()[0]);
            ids.of(INDICES)?.sized([a, b, c, 1])?;
            conversion(table, y.sized([n, a, b, c])?)?;
        }
        Operator::Scatter => {
            let [x, ids] = named(inputs, ["x", "ids"])?;
            let ([n, a, b, c], [_, ids_b, ids_c, _]) = (x.sizes(), ids.sizes());
            ids.of(INDICES)?.sized([a, ids_b, ids_c, 1])?.dividing([a, b, c, 1])?;
            conversion(x, y.sized([n, y.sizes()[1], b, c])?)?;
        }
        Operator::Concat { axis } => {
            let [x, b] = named(inputs, ["x", "b"])?;
            require!(axis < 4, "there is no axis {axis}");
            let mut sizes = x.of(UNQUANTISED)?.sizes();
            sizes[axis] = b.sizes()[axis];
            b.of(&[x.1.ty])?.sized(sizes)?;
            sizes[axis] += x.sizes()[axis];
            y.of(&[x.1.ty])?.sized(sizes)?;
        }
        Operator::Repeat => {
            y.of(&[named(inputs, ["x"])?[0].of(UNQUANTISED)?.dividing(y.sizes())?.1.ty])?;
        }
        Operator::Pad { before } => {
            let sizes = named(inputs, ["x"])?[0].of(FLOATS)?.sizes();
            require!(
                (0..4).all(|axis| before[axis].saturating_add(sizes[axis]) <= y.sizes()[axis]),
                "y is {output}, too small for {sizes:?} after {before:?}"
            );
            y.of(FLOATS)?;
        }
        Operator::Windows(parameters) => windows(parameters, named(inputs, ["x"])?[0], y)?,
        Operator::SsmConv => {
            let [x, taps] = named(inputs, ["x", "taps"])?;
            let ([length, channels, sequences, _], width) = (x.sizes(), taps.sizes()[0]);
            x.of(&[F32])?.sized([length, channels, sequences, 1])?;
            taps.of(&[F32])?
                .rows_up_to(length.min(MAX_HEAD_SIZE))?
                .sized([width, channels, 1, 1])?;
            y.of(&[F32])?.sized([channels, length - width + 1, sequences, 1])?;
        }
        Operator::SsmScan => ssm_scan(inputs, y)?,
        Operator::GatedDelta => gated_delta(inputs, y)?,
    }
    Ok(())
}

fn product(operator: &Operator, inputs: &[Layout], y: Operand, weight: WeightSpec) -> Checked {
    let WeightSpec { ty, experts, n, k, .. } = weight;
    let activations = |x: Operand| {
        let is_exact = ty == WeightType::I8 && k <= MAX_I8_K;
        x.of(if is_exact { &[F32, F16, BF16, I8] } else { FLOATS })?;
        require!(x.sizes()[0] == k, "x is {}, but the {weight} weight needs rows of {k}", x.1);
        y.of(if x.1.ty == I8 { &[I32] } else { &[F32] }).map(drop)
    };
    match operator {
        Operator::Matmul(_) => {
            let [x] = named(inputs, ["x"])?;
            let [_, m, p, q] = x.with_separate_rows()?.sizes();
            activations(x)?;
            require!(p.is_multiple_of(experts), "x has {p} planes for {experts} matrices");
            y.sized([n, m, p, q])?.with_separate_rows()?;
        }
        Operator::MatmulId(_) => {
            let [x, ids] = named(inputs, ["x", "ids"])?;
            let [used, tokens, ..] = ids.sizes();
            ids.of(INDICES)?.sized([used, tokens, 1, 1])?;
            activations(x)?;
            x.sized([k, if x.sizes()[1] == 1 { 1 } else { used }, tokens, 1])?.matrix()?;
            y.sized([n, used, tokens, 1])?.matrix()?;
        }
        _ => {
            let ids = named(inputs, ["ids"])?[0].of(INDICES)?.1.elements();
            require!(experts == 1, "it needs a dense weight, not {experts} experts");
            let is_right = (y.sizes()[0], y.1.rows()) == (k, ids);
            require!(is_right, "y is {}, but must be {ids} rows of {k}", y.1);
            y.of(&[F32])?.matrix()?;
        }
    }
    Ok(())
}

fn conversion(from: Operand, to: Operand) -> Checked {
    let (source, target) = (from.1.ty, to.1.ty);
    let is_known = source == target
        || source.is_float() && CACHE_TYPES.contains(&target)
        || source.is_quantised() && target.is_float()
        || matches!((source, target), (F32, I32) | (I32, F32));
    require!(is_known, "it cannot convert {source} to {target}");
    let block = source.block_elements().max(target.block_elements());
    for side in [from, to].into_iter().filter(|_| block > 1) {
        let columns = side.with_dense_rows()?.sizes()[0];
        require!(columns.is_multiple_of(block), "the rows of {} are not blocks of {block}", side.0);
    }
    Ok(())
}

fn extra_inputs(softmax: Softmax) -> usize {
    usize::from(softmax.has_mask) + usize::from(softmax.has_sinks)
}

fn mask_and_sinks(
    softmax: Softmax,
    rest: &[Layout],
    logits: [usize; 4],
    mask_types: &[DataType],
) -> Checked {
    let ((mask, sinks), [cells, tokens, heads, _]) = (softmax.mask_and_sinks(rest), logits);
    if let Some(mask) = mask {
        let sizes = [cells, tokens, mask.sizes[2], mask.sizes[3]];
        Operand("the mask", mask)
            .of(mask_types)?
            .with_dense_rows()?
            .sized(sizes)?
            .dividing(logits)?;
    }
    if let Some(sinks) = sinks {
        Operand("the sinks", sinks).dense_f32_rows()?.sized([heads, 1, 1, 1])?;
    }
    Ok(())
}

fn attention(Attention { softmax, .. }: Attention, inputs: &[Layout], y: Operand) -> Checked {
    let (inputs, rest) = optional(inputs, extra_inputs(softmax))?;
    let [q, k, v] = named(inputs, ["q", "k", "v"])?;
    let [depth, tokens, heads, streams] = q.dense_f32_rows()?.rows_up_to(MAX_HEAD_SIZE)?.sizes();
    let ([_, cells, kv_heads, kv_streams], width) = (k.sizes(), v.sizes()[0]);
    for (cache, size) in [(k, depth), (v, width)] {
        cache.of(CACHE_TYPES)?.with_dense_rows()?.rows_up_to(MAX_HEAD_SIZE)?;
        cache
            .sized([size, cells, kv_heads, kv_streams])?
            .dividing([size, cells, heads, streams])?;
    }
    mask_and_sinks(softmax, rest, [cells, tokens, heads, streams], &[F16])?;
    y.dense_f32_rows()?.sized([width, heads, tokens, streams]).map(drop)
}

/// Returns `x`.
fn rope(parameters: Rope, inputs: &[Layout]) -> Checked<Operand<'_>> {
    let Rope { first, channels, has_factors, sections, .. } = parameters;
    let (inputs, factors) = optional(inputs, has_factors.into())?;
    let [x, positions] = named(inputs, ["x", "positions"])?;
    let [size, _, tokens, _] = x.rows_up_to(MAX_WHOLE_ROW)?.sizes();
    require!(
        channels > 0 && channels.is_multiple_of(2) && first.saturating_add(channels) <= size,
        "rows of {size} have no pairs in {channels} channels from {first} on"
    );
    positions.of(&[I32])?.sized([tokens, if sections.is_some() { 4 } else { 1 }, 1, 1])?;
    if let Some(sections) = sections {
        let pairs = sections.sizes.into_iter().fold(0, usize::saturating_add);
        require!((1..=size).contains(&pairs), "sections of {pairs} do not suit rows of {size}");
    }
    if let [factors] = factors {
        Operand("factors", factors).dense_f32_rows()?.sized([channels / 2, 1, 1, 1])?;
    }
    Ok(x)
}

fn ssm_scan(inputs: &[Layout], y: Operand) -> Checked {
    let [states, x, dt, a, b, c, ids] = named(inputs, ["states", "x", "dt", "a", "b", "c", "ids"])?;
    let [n, d, heads, _] = states.dense_f32_rows()?.rows_up_to(MAX_HEAD_SIZE)?.sizes();
    let ([.., tokens, sequences], groups) = (x.sizes(), b.sizes()[1]);
    x.dense_f32_rows()?.rows_up_to(MAX_HEAD_SIZE)?.sized([d, heads, tokens, sequences])?;
    dt.dense_f32_rows()?.sized([heads, tokens, sequences, 1])?;
    a.dense_f32_rows()?.sized([if a.sizes()[0] == 1 { 1 } else { n }, heads, 1, 1])?;
    for grouped in [b, c] {
        grouped.dense_f32_rows()?.sized([n, groups, tokens, sequences])?;
        grouped.dividing([n, heads, tokens, sequences])?;
    }
    ids.of(INDICES)?.sized([sequences, 1, 1, 1])?;
    y.flat(x.sizes(), [n, d, heads, sequences]).map(drop)
}

fn gated_delta(inputs: &[Layout], y: Operand) -> Checked {
    let [q, k, v, g, beta, states] = named(inputs, ["q", "k", "v", "g", "beta", "states"])?;
    let [d, heads, tokens, sequences] = v.dense_f32_rows()?.rows_up_to(MAX_HEAD_SIZE)?.sizes();
    for grouped in [q, k] {
        grouped
            .dense_f32_rows()?
            .sized([d, q.sizes()[1], tokens, sequences])?
            .dividing(v.sizes())?;
    }
    g.dense_f32_rows()?.sized([if g.sizes()[0] == 1 { 1 } else { d }, heads, tokens, sequences])?;
    beta.dense_f32_rows()?.sized([1, heads, tokens, sequences])?;
    states.dense_f32_rows()?.sized([d, d, heads, sequences])?;
    y.flat(v.sizes(), states.sizes()).map(drop)
}

fn windows(parameters: Windows, x: Operand, y: Operand) -> Checked {
    let Windows { sizes, strides, dilations, before, counts } = parameters;
    let mut positive = [sizes, strides, dilations, counts].into_iter().flatten();
    require!(
        positive.all(|number| (1..=MAX_SIZE).contains(&number))
            && before.iter().all(|&zeros| zeros <= MAX_SIZE),
        "its parameters must be at most {MAX_SIZE}, and only `before` may be 0"
    );
    let product = |numbers: [usize; 3]| numbers.into_iter().fold(1, usize::saturating_mul);
    let (len, rows) = (product(sizes), product(counts).saturating_mul(x.of(FLOATS)?.sizes()[3]));
    require!(
        (y.of(FLOATS)?.sizes()[0], y.1.rows()) == (len, rows),
        "y is {}, but must be {rows} rows of {len}",
        y.1
    );
    Ok(())
}
