//! One node, laid out as llama.cpp does.

use std::collections::HashMap;

use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;
use half::f16;
use ork_cpu_attention::Kernels;
use ork_driver_api::{Host, Inline, Pacer, Tensor};
use ork_graph::DataType::{self, F16, F32};
use ork_graph::{Attention, Graph, Layout, Memory, Node, Operator, RegionId, Softmax, View, check};

/// A few tokens are timed on this many bytes of layers in turn, so that none is still in a cache.
const COLD_BYTES: usize = 400 << 20;
const PAGE: usize = 4096;
/// The region with the layers' caches, and the one with all else.
const CACHES: usize = 0;
const OTHERS: usize = 1;

#[derive(Clone, Copy)]
pub struct Shape {
    pub ty: DataType,
    pub size: usize,
    pub heads: usize,
    pub cache_heads: usize,
    pub tokens: usize,
    /// The cells before the tokens' own.
    pub past: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Causal,
    /// Each token is a sequence, and they take turns at the cells.
    Sequences,
    /// The two products of views that stand in for attention when that is turned off.
    Keys,
    Values,
}

/// Bytes that start on a page.
struct Region(Vec<f32>);

impl Region {
    fn bytes(&mut self) -> &mut [u8] {
        let skipped = self.0.as_ptr().addr().wrapping_neg() % PAGE;
        &mut cast_slice_mut(&mut self.0)[skipped..]
    }
}

pub struct Workload {
    kind: Kind,
    shape: Shape,
    node: Node,
    regions: [Region; 2],
    layers: usize,
    layer_bytes: usize,
}

impl Workload {
    pub fn new(kind: Kind, shape: Shape) -> Self {
        let Shape { ty, size, heads, cache_heads, tokens, past } = shape;
        let cells = (past + tokens).next_multiple_of(256);
        let mut ends = [0; 2];
        let mut place = |region: usize, ty, sizes: &[usize]| {
            let memory = Memory::Region(RegionId(region as u64));
            let view = View { memory, offset: ends[region], layout: Layout::dense(ty, sizes) };
            ends[region] = view.bytes().end.next_multiple_of(PAGE);
            view
        };
        let q = place(OTHERS, F32, &[size, heads, tokens]).transposed(1, 2);
        let mut cache = || place(CACHES, ty, &[size, cache_heads, cells]).transposed(1, 2);
        let (operator, inputs, output) = match kind {
            Kind::Keys => (Operator::MatmulViews, vec![cache(), q], [cells, tokens, heads]),
            Kind::Values => {
                let v = place(CACHES, ty, &[cells, size, cache_heads]);
                let weights = place(OTHERS, F32, &[cells, tokens, heads]);
                (Operator::MatmulViews, vec![v, weights], [size, tokens, heads])
            }
            Kind::Causal | Kind::Sequences => {
                let scale = (size as f32).sqrt().recip();
                let softmax = Softmax { scale, alibi: 0.0, has_mask: true, has_sinks: false };
                let inputs = vec![q, cache(), cache(), place(OTHERS, F16, &[cells, tokens])];
                (
                    Operator::Attention(Attention { softmax, cap: 0.0, backend: None }),
                    inputs,
                    [size, heads, tokens],
                )
            }
        };
        let node = Node { operator, inputs, output: place(OTHERS, F32, &output) };
        check::node(&node, None).unwrap();
        let layer_bytes = ends[CACHES];
        let layers = if tokens <= 32 { COLD_BYTES / layer_bytes } else { 1 };
        let regions =
            [layers * layer_bytes, ends[OTHERS]].map(|bytes| Region(vec![0.0; (bytes + PAGE) / 4]));
        let mut workload = Self { kind, shape, node, regions, layers, layer_bytes };
        workload.fill();
        workload
    }

    fn sees(&self, token: usize, cell: usize) -> bool {
        let Shape { tokens, past, .. } = self.shape;
        match self.kind {
            Kind::Causal => cell <= past + token,
            Kind::Sequences => cell < past + tokens && cell % tokens == token,
            Kind::Keys | Kind::Values => true,
        }
    }

    /// Repeats a few random blocks through each input, which is quicker than making them all.
    fn fill(&mut self) {
        let mut rng = Rng::with_seed(1);
        for View { memory, offset, layout } in self.node.inputs.clone() {
            let sample = View { memory, offset: 0, layout: Layout::dense(layout.ty, &[32 * 1021]) };
            let values = Vec::from_iter((0..32 * 1021).map(|_| 4.0 * rng.f64() - 2.0));
            let mut bytes = vec![0; sample.layout.span()];
            ork_reference::write(&sample, &mut bytes, &values);
            let to = &mut self.regions[region(memory)].bytes()[offset..][..layout.span()];
            to.chunks_mut(bytes.len()).for_each(|to| to.copy_from_slice(&bytes[..to.len()]));
        }
        if let Some(&mask) = self.node.inputs.get(3) {
            let cells = mask.layout.sizes[0];
            let entry =
                |at| if self.sees(at / cells, at % cells) { f16::ZERO } else { f16::NEG_INFINITY };
            let entries = Vec::from_iter((0..mask.layout.elements()).map(entry));
            self.regions[OTHERS].bytes()[mask.bytes()].copy_from_slice(cast_slice(&entries));
        }
        for layer in 1..self.layers {
            self.regions[CACHES].bytes().copy_within(..self.layer_bytes, layer * self.layer_bytes);
        }
    }

    /// Vectors in each cell: a key and a value, or one of them.
    fn sides(&self) -> usize {
        if self.node.operator == Operator::MatmulViews { 1 } else { 2 }
    }

    /// The multiplications and additions of the products, for visible cells only.
    pub fn operations(&self) -> usize {
        let Shape { size, heads, tokens, past, .. } = self.shape;
        let seen = |token| (0..past + tokens).filter(|&cell| self.sees(token, cell)).count();
        2 * self.sides() * size * heads * (0..tokens).map(seen).sum::<usize>()
    }

    /// The bytes of the cells that are in use.
    pub fn bytes(&self) -> usize {
        let Shape { ty, size, cache_heads, tokens, past, .. } = self.shape;
        self.sides() * Layout::dense(ty, &[size, cache_heads, past + tokens]).span()
    }

    pub fn caches(&self) -> &[f32] {
        &self.regions[CACHES].0
    }

    /// The mean time of a layer.
    pub fn seconds(&mut self, kernels: Kernels) -> f64 {
        let starts = self.regions.each_mut().map(|region| region.bytes().as_mut_ptr());
        let layers = Vec::from_iter((0..self.layers).map(|layer| {
            Vec::from_iter(self.node.views().map(|&View { memory, offset, layout }| {
                let skipped = if region(memory) == CACHES { layer * self.layer_bytes } else { 0 };
                Tensor::new(starts[region(memory)].wrapping_add(skipped + offset), layout)
            }))
        }));
        let host = Host::uninterrupted(&Inline);
        let all = crate::machine::seconds(|| {
            for (output, inputs) in layers.iter().filter_map(|tensors| tensors.split_last()) {
                // SAFETY: the node was checked, and its views are within the regions.
                unsafe { kernels.run(&self.node.operator, inputs, output, &mut Pacer::new(&host)) }
                    .unwrap();
            }
        });
        all / self.layers as f64
    }

    /// Compares the last token's results for the first group of heads with the reference's.
    pub fn check(&mut self) {
        let Shape { heads, cache_heads, tokens, .. } = self.shape;
        let (group, last) = (0..heads / cache_heads, tokens - 1..tokens);
        let queries = |view: View| view.part(1, last.clone()).part(2, group.clone());
        let mut node = self.node.clone();
        match &mut node.inputs[..] {
            [a, b] => (*a, *b, node.output) = (a.part(2, 0..1), queries(*b), queries(node.output)),
            [q, k, v, mask] => {
                [*q, *k, *v] = [queries(*q), k.part(2, 0..1), v.part(2, 0..1)];
                *mask = mask.part(1, last.clone());
                node.output = queries(node.output.transposed(1, 2)).transposed(1, 2);
            }
            _ => unreachable!("no workload has other inputs"),
        }
        let (output, graph) = (node.output, Graph { temporaries: Vec::new(), nodes: vec![node] });
        let results = ork_reference::read(&output, self.regions[OTHERS].bytes());
        let caches = self.regions[CACHES].bytes()[..self.layer_bytes].to_vec();
        let others = self.regions[OTHERS].bytes().to_vec();
        let mut regions = HashMap::from_iter((0..).map(RegionId).zip([caches, others]));
        ork_reference::run(&graph, &mut regions, &HashMap::new()).unwrap();
        let expected = ork_reference::read(&output, &regions[&RegionId(OTHERS as u64)]);
        let error: f64 = results.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        let size: f64 = expected.iter().map(|value| value * value).sum();
        assert!(error < 5e-5 * size, "the error is {:e}", error / size);
    }
}

fn region(memory: Memory) -> usize {
    if memory == Memory::Region(RegionId(CACHES as u64)) { CACHES } else { OTHERS }
}
