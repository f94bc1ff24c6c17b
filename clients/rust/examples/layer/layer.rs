//! One layer of a Llama, with made-up weights, as a graph.

use ork_client::graph::DataType::{F16, F32, I32};
use ork_client::graph::{
    Arithmetic, Attention, Function, Gate, Graph, Norm, Operator, Pairing, Rope, Softmax, View,
};
use ork_client::{Backend, Client, Options, Region, Result, Weight, WeightSpec, WeightType, f16};

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The numbers in a head.
    pub head: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of the feed-forward network.
    pub hidden: usize,
    /// The most tokens that the cache holds.
    pub context: usize,
    /// The tokens in one run.
    pub tokens: usize,
}

pub struct Layer {
    pub sizes: Sizes,
    /// Q, K, V, the attention's output, and the feed-forward network's gate, up and down.
    pub weights: Vec<Weight>,
    /// The gains of a norm, which are too small to be worth a weight.
    gains: Region,
    /// All the keys, and then all the values. It outlasts a run, so it cannot be a temporary.
    pub cache: Region,
    positions: Region,
    mask: Region,
    pub x: Region,
    pub y: Region,
}

/// Numbers that look random, from -1 to 1.
pub fn made_up(count: usize, seed: usize) -> impl Iterator<Item = f32> {
    (0..count).map(move |i| ((i + seed) * (i % 251 + seed) % 1021) as f32 / 510.0 - 1.0)
}

/// The elements of the weight with this index.
pub fn made_up_weight(WeightSpec { n, k, .. }: WeightSpec, index: usize) -> Vec<f16> {
    made_up(n * k, index + 1).map(|value| f16::from_f32(value / (k as f32).sqrt())).collect()
}

impl Layer {
    pub fn new(client: &Client, sizes: Sizes) -> Result<Self> {
        let Sizes { head, heads, kv_heads, hidden, context, tokens } = sizes;
        let (width, kv) = (heads * head, kv_heads * head);
        let mut weights = Vec::new();
        let (square, narrow, wide) = ((width, width), (kv, width), (hidden, width));
        for (n, k) in [square, narrow, narrow, square, wide, wide, (width, hidden)] {
            let spec = WeightSpec::new(WeightType::F16, n, k)?;
            weights.push(client.load(spec, &made_up_weight(spec, weights.len()))?);
        }
        let mut gains = client.region(4 * width)?;
        gains.as_mut_slice::<f32>().fill(1.25);
        // Only graphs write to the cache, so a GPU can keep its copy.
        let mut cache = client.sparse_region(2 * 2 * kv * context)?;
        cache.track_changes();
        Ok(Self {
            sizes,
            weights,
            gains,
            cache,
            positions: client.region(4 * tokens)?,
            mask: client.region(2 * context * tokens)?,
            x: client.region(4 * width * tokens)?,
            y: client.region(4 * width * tokens)?,
        })
    }

    /// All that a run reads or writes.
    pub fn regions(&self) -> [&Region; 6] {
        [&self.gains, &self.cache, &self.positions, &self.mask, &self.x, &self.y]
    }

    /// Puts the tokens of the next run at these positions on. Each sees itself and those before it.
    pub fn seek(&mut self, first: i32) {
        let masks = self.mask.as_mut_slice::<f16>().chunks_mut(self.sizes.context);
        for ((position, mask), at) in
            self.positions.as_mut_slice().iter_mut().zip(masks).zip(first..)
        {
            *position = at;
            for (bias, cell) in mask.iter_mut().zip(0..) {
                *bias = if cell <= at { f16::ZERO } else { f16::NEG_INFINITY };
            }
        }
    }

    /// Sizes are written with the fastest axis first, so T tokens of W numbers are `[W, T]`.
    pub fn graph(&self, options: Options) -> Graph {
        let Sizes { head, heads, kv_heads, context, tokens, .. } = self.sizes;
        let (width, kv) = (heads * head, kv_heads * head);
        let matmul = |graph: &mut Graph, index: usize, x: View| {
            let weight = &self.weights[index];
            graph.compute(
                Operator::Matmul(weight.product(options)),
                &[x],
                &[weight.spec().n, tokens],
            )
        };
        let normalise = |graph: &mut Graph, x: View| {
            let normal = graph.compute(
                Operator::Norm { kind: Norm::Rms, epsilon: 1e-5 },
                &[x],
                &[width, tokens],
            );
            let gains = self.gains.view(F32, 0, &[width]);
            graph.compute(
                Operator::Arithmetic(Arithmetic::Multiply),
                &[normal, gains],
                &[width, tokens],
            )
        };
        let mut graph = Graph::default();
        let x = self.x.view(F32, 0, &[width, tokens]);
        let positions = self.positions.view(I32, 0, &[tokens]);

        let input = normalise(&mut graph, x);
        let [q, k, v] = [0, 1, 2].map(|weight| matmul(&mut graph, weight, input));
        let [q, k] = [(q, heads), (k, kv_heads)].map(|(rows, heads)| {
            let sizes = [head, heads, tokens];
            graph.compute(rope(head), &[rows.reshaped(&sizes), positions], &sizes)
        });
        // Each token's keys and values go to the row of the cache that its position names.
        let [k, v] = [(k, 0), (v, 2 * kv * context)].map(|(rows, offset)| {
            let cache = self.cache.view(F16, offset, &[kv, context]);
            graph.add(Operator::Scatter, &[rows.reshaped(&[kv, tokens]), positions], cache);
            cache.reshaped(&[head, kv_heads, context]).transposed(1, 2)
        });
        let inputs = [q.transposed(1, 2), k, v, self.mask.view(F16, 0, &[context, tokens])];
        let mixed = graph.compute(
            attention(head, self.weights[0].product(options).backend),
            &inputs,
            &[head, heads, tokens],
        );
        let out = matmul(&mut graph, 3, mixed.reshaped(&[width, tokens]));
        let x = graph.compute(Operator::Arithmetic(Arithmetic::Add), &[x, out], &[width, tokens]);

        let input = normalise(&mut graph, x);
        let halves = [4, 5].map(|weight| matmul(&mut graph, weight, input));
        let gated = graph.compute(
            Operator::Gate(Gate::Plain(Function::Silu)),
            &halves,
            &halves[0].layout.sizes,
        );
        let out = matmul(&mut graph, 6, gated);
        graph.add(
            Operator::Arithmetic(Arithmetic::Add),
            &[x, out],
            self.y.view(F32, 0, &[width, tokens]),
        );
        graph
    }
}

fn rope(channels: usize) -> Operator {
    Operator::Rope(Rope::plain(channels, Pairing::Adjacent, 10_000.0))
}

fn attention(head: usize, backend: Option<Backend>) -> Operator {
    let scale = (head as f32).sqrt().recip();
    let softmax = Softmax { scale, alibi: 0.0, has_mask: true, has_sinks: false };
    Operator::Attention(Attention { softmax, cap: 0.0, backend })
}
