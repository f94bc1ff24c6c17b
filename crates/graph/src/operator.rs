//! The operators, with their parameters.

use ork_tensor::{Backend, Precision};
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray, VariantNames};

use crate::WeightId;

/// Gives each set of parameters the same derives. Unknown parameters are refused.
macro_rules! parameters {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case", deny_unknown_fields)]
        $item
    )*};
}

parameters! {
    /// What a node computes. Each variant lists its inputs in order; `y` is the output.
    ///
    /// Sizes are written as in [`Layout`](crate::Layout). Unless a variant says otherwise, an
    /// operand is f32, f16 or bf16 with any strides, arithmetic is in f32, and `y` has the sizes of
    /// `x`. An operand that is *tiled* has sizes that divide the others', and repeats. Indices are
    /// i32 or i64, and one that is out of range fails the run.
    #[derive(IntoStaticStr, VariantNames)]
    #[strum(serialize_all = "snake_case")]
    #[allow(missing_docs, reason = "the variants describe their fields")]
    pub enum Operator {
        /// `x [K, M, P, Q]` times the weight's N rows gives f32 `[N, M, P, Q]`; i8 gives i32. If the
        /// weight is a stack of E matrices, E divides P, and plane `p` uses matrix `p / (P / E)`.
        /// Rows are dense.
        Matmul(Product),
        /// `x [K, R, T]`, `ids [U, T]`: f32 `y[:, u, t]` is expert `ids[u, t]` times `x[:, u % R, t]`,
        /// or zeros for -1. R is 1 or U. `x` and `y` are each a matrix of dense rows.
        MatmulId(Product),
        /// `ids`, of any sizes: the f32 matrix `y` has the weight's row for each id.
        GetRows(Product),
        /// `a [K, N, A, B]`, `b [K, M, C, D]`: f32 `[N, M, C, D]` holds the dot products of their
        /// rows. Plane `(c, d)` uses `a`'s plane `(c / (C / A), d / (D / B))`. `a` may be quantised.
        /// Rows are dense.
        MatmulViews,
        /// See [`Attention`].
        Attention(Attention),
        /// `x`, normalised by row.
        Norm { kind: Norm, epsilon: f32 },
        /// `x` and a tiled `b`, element by element.
        Arithmetic(Arithmetic),
        /// `x [N, U, T]`, `table [N, E]`, `ids [U, T]`: `x[:, u, t] + table[:, ids[u, t]]`. An id of
        /// -1 adds nothing.
        AddId,
        /// `x * factor + offset`.
        Scale { factor: f32, offset: f32 },
        /// `max(min(x, max), min)`.
        Clamp { min: f32, max: f32 },
        /// A function of each element of `x`.
        Apply(Function),
        /// `x` and `b`, of the same sizes: a gated activation.
        Gate(Gate),
        /// See [`Rope`].
        Rope(Rope),
        /// See [`Softmax`].
        Softmax(Softmax),
        /// The Walsh-Hadamard transform of each row of `x`, in Sylvester's order, divided by the
        /// root of the row's length, which is a power of two.
        Hadamard,
        /// The sum of each row of `x`: `[1, A, B, C]`.
        SumRows,
        /// `x`: i32 `y` has the indices that sort each row. Rows of `y` may be shorter, and then
        /// have the first of them. Equal elements keep their order.
        Argsort { descending: bool },
        /// Element `n` of `x` becomes element `n` of `y`, each counted through its own sizes. It
        /// converts among floats, between floats and quantised types, and between f32 and i32
        /// (towards zero), or copies any one type. With a quantised side, rows of both are dense and
        /// whole blocks.
        Copy,
        /// `table [N, R, B, C]`, `ids [A, B, C]`: `y[:, a, b, c] = table[:, ids[a, b, c], b, c]`.
        /// Types are as for [`Operator::Copy`].
        Gather,
        /// `x [N, A, B, C]`, `ids [A, ., .]` tiled: `y[:, ids[a, b, c], b, c] = x[:, a, b, c]`. Other
        /// rows of `y` stay, and of rows with the same id the last wins. Types are as for
        /// [`Operator::Copy`].
        Scatter,
        /// `x` and then `b` along an axis. All are of one type that is not quantised.
        Concat { axis: usize },
        /// `x` tiled to `y`'s sizes. Both are of one type that is not quantised.
        Repeat,
        /// `x` with this many zeros before it on each axis, and zeros after it up to `y`'s sizes.
        Pad { before: [usize; 4] },
        /// See [`Windows`].
        Windows(Windows),
        /// `x [W - 1 + T, C, S]`, `taps [W, C]`: `y[c, t, s]` is the sum over `w` of
        /// `x[t + w, c, s] * taps[w, c]`. All are f32.
        SsmConv,
        /// Mamba's recurrence: `states [N, D, H, slots]`, `x [D, H, T, S]`, `dt [H, T, S]`,
        /// `a [1 or N, H]`, `b` and `c [N, G, T, S]`, `ids [S]`, which are slots.
        ///
        /// For each token, with `d = softplus(dt)` and group `h / (H / G)`: `state = state *
        /// exp(d * a) + b * x * d`, and the result is `state . c`. `y` is dense, of any sizes: the
        /// results `[D, H, T, S]`, and then the final states `[N, D, H, S]`. All are f32, with dense
        /// rows.
        SsmScan,
        /// The gated delta rule: `q` and `k [D, G, T, S]`, `v [D, H, T, S]`, `g [1 or D, H, T, S]`,
        /// `beta [1, H, T, S]`, `states [D, D, H, S]`. Head `h` uses `q` and `k` of head `h % G`.
        ///
        /// For each token and each row `m[j]` of the state: `m[j] *= exp(g)`; `m[j] += k * beta *
        /// (v[j] - m[j] . k)`; the result `j` is `m[j] . q / sqrt(D)`. `y` is dense, of any sizes: the
        /// results `[D, H, T, S]`, and then the final states. All are f32, with dense rows.
        GatedDelta,
    }

    /// The weight of a product, and how the product may run.
    pub struct Product {
        /// The weight.
        pub weight: WeightId,
        /// How close the result must be.
        #[serde(default)]
        pub precision: Precision,
        /// Where it must run. If absent, the daemon chooses.
        #[serde(default)]
        pub backend: Option<Backend>,
    }

    /// `q [D, T, H, S]`, `k [D, L, G, R]`, `v [E, L, G, R]`, then any mask and sinks, give f32
    /// `[E, H, T, S]`. Head `h` uses `k` and `v` of head `h / (H / G)`, and of stream `s / (S / R)`.
    ///
    /// A logit is `scale * q . k`, capped, and then treated as by [`Softmax`]. `q` is f32; `k` and
    /// `v` may be quantised; rows are dense. A masked cell may hold anything, even NaN.
    pub struct Attention {
        /// The scale, mask and sinks. The mask is f16.
        pub softmax: Softmax,
        /// If not 0, a logit `z` becomes `cap * tanh(z / cap)` before the mask is added.
        pub cap: f32,
        /// Where it runs if it can run there; otherwise on the CPU. If absent, the daemon chooses.
        #[serde(default)]
        pub backend: Option<Backend>,
    }

    /// `x [L, T, H, S]`, then any mask and sinks: the softmax of `scale * x + slope * mask` by row.
    /// A row that is all minus infinity gives zeros.
    pub struct Softmax {
        /// What multiplies the logits.
        pub scale: f32,
        /// ALiBi's greatest bias. See [`Softmax::slope`].
        pub alibi: f32,
        /// There is a mask `[L, T, ., .]`, tiled over heads and streams.
        pub has_mask: bool,
        /// There are f32 sinks `[H]`: one more logit for each head, unscaled, which has no output.
        pub has_sinks: bool,
    }

    /// `x [A, B, C, N]`: each row of `y` has one window of `x`, with axis 0 fastest, and zeros
    /// where that is outside `x`. Rows go through the positions on axes 0, 1 and 2, and then through
    /// N. Beyond that, `y` may have any sizes.
    ///
    /// Along an axis, element `i` of the window at position `p` is element `p * stride + i *
    /// dilation - before`. A convolution is this and a product, and the rows are then never stored.
    pub struct Windows {
        /// The elements in a window.
        pub sizes: [usize; 3],
        /// From one position to the next.
        pub strides: [usize; 3],
        /// From one of a window's elements to the next.
        pub dilations: [usize; 3],
        /// The zeros before `x`.
        pub before: [usize; 3],
        /// The positions.
        pub counts: [usize; 3],
    }

    /// The ways to normalise a row.
    pub enum Norm {
        /// `x / sqrt(mean(x^2) + epsilon)`.
        Rms,
        /// `(x - mean) / sqrt(variance + epsilon)`.
        Layer,
        /// `x / max(sqrt(sum(x^2)), epsilon)`.
        L2,
    }

    /// The four operations.
    #[allow(missing_docs, reason = "the names say it")]
    pub enum Arithmetic {
        Add,
        Subtract,
        Multiply,
        Divide,
    }

    /// Functions of one number. The shaders know each by its place here, so a new one goes last.
    #[derive(VariantArray)]
    #[allow(missing_docs, reason = "the others have their usual names")]
    pub enum Function {
        /// `x * sigmoid(x)`.
        Silu,
        /// GELU by its approximation with tanh.
        Gelu,
        /// `x * sigmoid(1.702 x)`.
        GeluQuick,
        /// GELU by the error function.
        GeluErf,
        /// `ln(1 + e^x)`.
        Softplus,
        /// 1 above 0, and otherwise 0.
        Step,
        Relu,
        Sigmoid,
        Tanh,
        Exp,
        Log,
        Negate,
        Square,
        Sqrt,
    }

    /// Gated activations of `x` and `b`.
    #[allow(missing_docs, reason = "the variants describe their fields")]
    pub enum Gate {
        /// `function(x) * b`.
        Plain(Function),
        /// gpt-oss's: `a * sigmoid(alpha * a) * (clamp(b, -limit, limit) + 1)`, where
        /// `a = min(x, limit)`.
        Shifted { alpha: f32, limit: f32 },
        /// `silu(min(x, limit)) * clamp(b, -limit, limit)`.
        Clamped { limit: f32 },
    }

    /// Rotary embedding: `x [D, H, T, S]`, i32 `positions [T]`, then any f32 `factors [pairs]`.
    ///
    /// Pair `j` turns by `scale * position * base^(-2j / channels) / factors[j]`, and is multiplied
    /// by `magnitude`. The power is built up by f32 multiplication from the position, as ggml does,
    /// which shows at large positions. Other channels are copied.
    pub struct Rope {
        /// The first channel that turns.
        pub first: usize,
        /// How many turn: an even number.
        pub channels: usize,
        /// Which of them form a pair.
        pub pairing: Pairing,
        /// The base of the frequencies.
        pub base: f32,
        /// What multiplies each angle.
        pub scale: f32,
        /// What multiplies each result.
        pub magnitude: f32,
        /// Whether there are factors.
        pub has_factors: bool,
        /// YaRN's correction, if any.
        pub yarn: Option<Yarn>,
        /// If present, positions are `[T, 4]`, and this says which of the four each pair uses.
        pub sections: Option<Sections>,
    }

    /// Which channels form pair `j`, counted from the first that turns.
    pub enum Pairing {
        /// `2j` and `2j + 1`.
        Adjacent,
        /// `j` and `j + channels / 2`.
        Halves,
    }

    /// Pair `j` keeps the share `mix * (1 - clamp((j - low) / max(0.001, high - low), 0, 1))` of
    /// its angle unscaled.
    pub struct Yarn {
        /// The share at the highest frequencies.
        pub mix: f32,
        /// The pair at which it starts to fall.
        pub low: f32,
        /// The pair at which it is 0.
        pub high: f32,
    }

    /// Multimodal positions. Pair `j` uses the position of one of four sections.
    pub struct Sections {
        /// The pairs in each section.
        pub sizes: [usize; 4],
        /// Which pairs those are.
        pub order: SectionOrder,
    }

    /// The section of pair `j`, with `q = j % sum(sizes)`.
    pub enum SectionOrder {
        /// The one in which `q` falls.
        Consecutive,
        /// Section `q % 3` if `q` is below three times its size, and otherwise section 3.
        Interleaved,
        /// As `Consecutive`, but the power of the base has the pair's place in its section for `j`.
        Restarting,
    }
}

impl Operator {
    /// Every operator's name.
    pub const NAMES: &[&str] = <Self as strum::VariantNames>::VARIANTS;

    /// Its name on the wire, in the greeting and in profiles.
    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// Its weight, if it has one.
    pub fn product(&self) -> Option<&Product> {
        match self {
            Self::Matmul(product) | Self::MatmulId(product) | Self::GetRows(product) => {
                Some(product)
            }
            _ => None,
        }
    }

    /// The backend that it names, if any.
    pub fn backend(&self) -> Option<Backend> {
        match self {
            Self::Attention(attention) => attention.backend,
            _ => self.product()?.backend,
        }
    }

    /// Whether this input is read row by row: each row of the output needs only the row of it that
    /// has the same number, where their sizes are the same. Such an input may be the output itself.
    pub fn reads_by_row(&self, input: usize) -> bool {
        match self {
            Self::Arithmetic(_) | Self::Gate(_) => true,
            Self::Norm { .. }
            | Self::AddId
            | Self::Scale { .. }
            | Self::Clamp { .. }
            | Self::Apply(_)
            | Self::Rope(_)
            | Self::Softmax(_)
            | Self::Hadamard
            | Self::Copy => input == 0,
            _ => false,
        }
    }

    /// Which input holds indices, if any does.
    pub fn index_input(&self) -> Option<usize> {
        match self {
            Self::GetRows(_) => Some(0),
            Self::MatmulId(_) | Self::Gather | Self::Scatter => Some(1),
            Self::AddId => Some(2),
            Self::SsmScan => Some(6),
            _ => None,
        }
    }
}

impl Function {
    /// Every function, so that tests cover a new one unasked.
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;
}

impl Rope {
    /// The first `channels` turn, with no scaling of any kind.
    pub const fn plain(channels: usize, pairing: Pairing, base: f32) -> Self {
        let (scale, magnitude, has_factors) = (1.0, 1.0, false);
        Self {
            first: 0,
            channels,
            pairing,
            base,
            scale,
            magnitude,
            has_factors,
            yarn: None,
            sections: None,
        }
    }
}

impl Windows {
    /// The positions on axes 0, 1 and 2 of the window in this row, and its place on axis 3.
    #[inline]
    pub fn position(&self, row: usize) -> [usize; 4] {
        let [a, b, c] = self.counts;
        [row % a, row / a % b, row / a / b % c, row / a / b / c]
    }
}

impl Softmax {
    /// The mask and the sinks, out of the inputs that follow the others.
    pub fn mask_and_sinks<'a, T>(&self, rest: &'a [T]) -> (Option<&'a T>, Option<&'a T>) {
        (rest.first().filter(|_| self.has_mask), rest.last().filter(|_| self.has_sinks))
    }

    /// What multiplies the mask for one of `heads`: 1 without ALiBi.
    pub fn slope(&self, head: usize, heads: usize) -> f32 {
        if self.alibi == 0.0 {
            return 1.0;
        }
        // Heads past the last power of two take the slopes that lie between the others'.
        let whole = 1usize << heads.ilog2();
        let rank = if head < whole { head as f32 + 1.0 } else { (head - whole) as f32 + 0.5 };
        (-self.alibi * rank / whole as f32).exp2()
    }
}
