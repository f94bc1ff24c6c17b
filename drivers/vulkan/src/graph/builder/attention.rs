//! Attention, and the products of two views that some programs make it from.

use ork_graph::DataType::{F16, F32};
use ork_graph::{Attention, Node, View};

use super::{Builder, Built};
use crate::graph::launch::{Launch, Operand, bits, folded, strides, type_code};

const TACTIC: &str = "vulkan-attention";
/// The cells that the kernel on cooperative matrices takes at a time.
const MATRIX_CELLS: usize = 32;
/// Its registers hold a row of queries and a row of sums.
const LONGEST_MATRIX_ROW: usize = 256;
/// A core needs about this many of its subgroups to stay busy while they wait for memory.
const MATRIX_SUBGROUPS_PER_CORE: usize = 16;
/// A split with fewer cells than this would save less than adding it to the others takes.
const FEWEST_MATRIX_CELLS: usize = 512;
/// The words that follow a split's sums. See `attention.glsl`.
const PART_TAIL: usize = 4;
/// The kernel that adds up splits has an invocation for each.
const MOST_SPLITS: usize = 64;

/// A node's operands. `y` is plain.
struct Operands {
    q: View,
    k: View,
    v: View,
    y: View,
    mask: Option<View>,
    sinks: Option<View>,
    parameters: Attention,
}

/// A workgroup of the kernel on cooperative matrices. Each subgroup has `side` tokens.
struct MatrixWorkgroup {
    side: usize,
    subgroups: usize,
}

/// How the cells are shared out among workgroups.
#[derive(Clone, Copy)]
struct Splits {
    count: usize,
    cells: usize,
    /// Each split's sums, if there are several.
    parts: Option<View>,
}

impl Builder<'_> {
    pub fn attention(&mut self, node: &Node, parameters: Attention) -> Built {
        let (mask, sinks) = parameters.softmax.mask_and_sinks(&node.inputs[3..]);
        let sinks = sinks.map(|&sinks| self.plain_input(sinks, F32)).transpose()?;
        let ([q, k, v], mask) = ([0, 1, 2].map(|input| node.inputs[input]), mask.copied());
        self.launches.tactics.insert(self.node, TACTIC);
        self.write_plain(node.output, F32, |this, y| {
            let operands = Operands { q, k, v, y, mask, sinks, parameters };
            match this.matrix_workgroup(&operands) {
                Some(workgroup) => this.on_matrices(&operands, workgroup),
                None => this.in_f32(&operands),
            }
        })
    }

    /// Whether all rows of a view are whole chunks.
    fn is_in_chunks(&self, view: &View) -> bool {
        let [_, steps @ ..] = strides(view);
        let per_chunk = 16 / view.layout.ty.block_bytes();
        steps
            .iter()
            .chain(&[self.start(view), view.layout.sizes[0]])
            .all(|it| it.is_multiple_of(per_chunk))
    }

    fn has_packed_cache(&self, Operands { k, v, .. }: &Operands) -> bool {
        [k, v].iter().all(|cache| cache.layout.ty == F16 && self.is_in_chunks(cache))
    }

    /// The workgroup for `attention_coopmat.comp`, if that suits the device and the operands.
    fn matrix_workgroup(&self, operands: &Operands) -> Option<MatrixWorkgroup> {
        let Operands { q, k, v, .. } = operands;
        let ([depth, tokens, ..], width) = (q.layout.sizes, v.layout.sizes[0]);
        let square = self.caps.f16_matrices.iter().find(|it| it.m == it.n && it.n == it.k)?;
        let (side, subgroup) = (square.m, self.caps.subgroup);
        let suits = tokens >= side
            && (side..=side * side / 8).contains(&subgroup)
            && depth.max(width) <= LONGEST_MATRIX_ROW
            && self.has_packed_cache(operands)
            && self.is_in_chunks(q);
        // The shader's shared arrays, in chunks of 16 bytes.
        let pitch = |len: usize| (len.next_multiple_of(side) / 8) | 1;
        let (for_cache, for_token) =
            (MATRIX_CELLS * (pitch(depth) + pitch(width)), 3 * MATRIX_CELLS / 8 + 2);
        let fits = |subgroups: &usize| {
            subgroups * subgroup <= self.caps.invocations
                && 16 * (for_cache + subgroups * side * for_token) <= self.caps.shared_bytes
        };
        // Larger workgroups read the cache fewer times, but only splits give every core one of them.
        let is_long = k.layout.sizes[1] >= 2 * FEWEST_MATRIX_CELLS && tokens >= 8 * side;
        let subgroups = [if is_long { 8 } else { 4 }, 4].into_iter().find(fits)?;
        suits.then_some(MatrixWorkgroup { side, subgroups })
    }

    /// A prompt of 512 tokens does not fill a large GPU, so a long cache is split here too.
    fn on_matrices(
        &mut self,
        operands: &Operands,
        MatrixWorkgroup { side, subgroups }: MatrixWorkgroup,
    ) -> Built {
        let ([_, tokens, heads, streams], cells) =
            (operands.q.layout.sizes, operands.k.layout.sizes[1]);
        let blocks = tokens.div_ceil(subgroups * side);
        let unsplit = heads * blocks * streams * subgroups;
        let wanted = MATRIX_SUBGROUPS_PER_CORE * self.caps.usable_cores() / unsplit;
        let splits = self.splits(operands, wanted.min(cells / FEWEST_MATRIX_CELLS), MATRIX_CELLS);
        let is_mask_packed = operands.mask.is_some_and(|mask| self.is_in_chunks(&mask));
        let (subgroup, is_software) = (self.caps.subgroup, self.caps.is_software());
        let options = [is_mask_packed, is_software, splits.parts.is_some()].map(usize::from);
        let constants = [[side, subgroup, MATRIX_CELLS], options].concat();
        let threads = subgroups * subgroup;
        let mut launch =
            self.kernel(ork_shaders::ATTENTION_COOPMAT, threads, &constants, operands, splits);
        launch.program.fixed_subgroups = true;
        let seconds = 2.0 * work(operands) * self.rates.gemm[0];
        self.launch(Launch {
            workgroups: [heads * splits.count, blocks, streams],
            seconds,
            ..launch
        })?;
        self.merge(operands, splits)
    }

    /// About as many splits as `wanted`, each of whole blocks of cells.
    fn splits(
        &mut self,
        Operands { k, v, y, .. }: &Operands,
        wanted: usize,
        block: usize,
    ) -> Splits {
        let (cells, width) = (k.layout.sizes[1], v.layout.sizes[0]);
        let each = cells.div_ceil(wanted.clamp(1, MOST_SPLITS)).next_multiple_of(block);
        let count = cells.div_ceil(each);
        let parts =
            (count > 1).then(|| self.scratch(F32, &[width + PART_TAIL, count, y.layout.rows()]));
        Splits { count, cells: each, parts }
    }

    fn merge(&mut self, operands: &Operands, splits: Splits) -> Built {
        let Some(parts) = splits.parts else { return Ok(()) };
        let launch = self.kernel(ork_shaders::ATTENTION_MERGE, MOST_SPLITS, &[], operands, splits);
        let seconds = self.traffic_seconds(parts.layout.elements());
        self.launch(Launch { workgroups: folded(operands.y.layout.rows()), seconds, ..launch })
    }

    /// `attention_split.comp`. With few tokens, the cache is split to give every core some work.
    fn in_f32(&mut self, operands: &Operands) -> Built {
        let Operands { q, k, v, .. } = operands;
        let ([depth, tokens, heads, streams], width) = (q.layout.sizes, v.layout.sizes[0]);
        let (cells, threads) = (k.layout.sizes[1], self.threads());
        let (block, value_lanes) = (threads / 4, width.div_ceil(8).next_power_of_two());
        if value_lanes > threads || depth > 8 * threads {
            return Err(self.decline("row-too-long", "has heads that no workgroup can hold"));
        }
        // Heads that share their keys read them once, unless that leaves cores idle.
        let blocks = heads * tokens * streams * cells.div_ceil(block);
        let most_heads =
            (blocks / (4 * self.caps.usable_cores())).clamp(1, if depth > 256 { 2 } else { 4 });
        let divides = |count: &usize| (heads / k.layout.sizes[2]).is_multiple_of(*count);
        let together = (1..=most_heads).rev().find(divides).unwrap_or(1);
        let unsplit = heads / together * tokens * streams;
        let splits = self.splits(operands, 4 * self.caps.usable_cores() / unsplit, block);

        let is_packed = self.has_packed_cache(operands).into();
        let constants = [together, block, value_lanes, type_code(k)?, type_code(v)?, is_packed];
        let launch =
            self.kernel(ork_shaders::ATTENTION_SPLIT, threads, &constants, operands, splits);
        let reading = self.traffic_seconds((k.layout.elements() + v.layout.elements()) / 2);
        let seconds = reading.max(work(operands) * self.rates.gemv[0]);
        self.launch(Launch {
            workgroups: [heads / together * splits.count, tokens, streams],
            seconds,
            ..launch
        })?;
        self.merge(operands, splits)
    }

    /// What `attention.glsl` gives every kernel, followed by a kernel's own constants.
    fn kernel(
        &self,
        spirv: &'static [u8],
        threads: usize,
        own_constants: &[usize],
        &Operands { q, k, v, y, mask, sinks, parameters }: &Operands,
        splits: Splits,
    ) -> Launch {
        let ([depth, tokens, heads, streams], [_, cells, cache_heads, cache_streams]) =
            (q.layout.sizes, k.layout.sizes);
        let Attention { softmax, cap, .. } = parameters;
        let options = [mask.is_some(), sinks.is_some(), cap != 0.0].map(usize::from);
        let constants =
            [&[threads, threads, depth, v.layout.sizes[0]], &options[..], own_constants];
        let (read, write) = (|view| Some(Operand::read(view)), |view| Some(Operand::write(view)));
        let operands =
            [read(q), read(k), read(v), write(y), mask.and_then(read), sinks.and_then(read)];
        let operands =
            operands.into_iter().chain([Some(self.flags()), splits.parts.and_then(write)]);
        let place = |view: View| {
            let [_, a, b, c] = strides(&view);
            [self.start(&view), a, b, c]
        };
        let [.., mask_heads, mask_streams] = mask.map_or([1; 4], |mask| mask.layout.sizes);
        let push = [
            [q, k, v, mask.unwrap_or(q)].map(place).as_flattened(),
            &[mask_heads, mask_streams, tokens, heads, cells],
            &[
                heads / cache_heads,
                streams / cache_streams,
                splits.count,
                splits.cells,
                y.layout.rows(),
            ],
            &[softmax.scale, cap, softmax.alibi].map(bits),
        ]
        .concat();
        Launch { push, ..Launch::new(spirv, &constants.concat(), operands) }
    }

    pub fn product_of_views(&mut self, node: &Node) -> Built {
        const SIDE: usize = 16;
        let (a, b) = (node.inputs[0], node.inputs[1]);
        let constants = [type_code(&a)?, type_code(&b)?];
        self.write_plain(node.output, F32, |this, y| {
            let [n, m, c, d] = y.layout.sizes;
            let shapes = [a.layout.sizes, strides(&a), b.layout.sizes, strides(&b)];
            let workgroups = [n.div_ceil(SIDE), m.div_ceil(SIDE), c * d];
            let terms = workgroups.iter().product::<usize>() as f64
                * (SIDE * SIDE * a.layout.sizes[0]) as f64;
            let operands = [Operand::read(a), Operand::read(b), Operand::write(y)].map(Some);
            this.launch(Launch {
                push: [shapes.as_flattened(), &[this.start(&a), this.start(&b)]].concat(),
                workgroups,
                seconds: terms * this.rates.gemv[0],
                ..Launch::new(ork_shaders::VIEWS, &constants, operands)
            })
        })
    }
}

/// The multiply-adds, if the mask hides nothing.
fn work(Operands { q, k, y, .. }: &Operands) -> f64 {
    (q.layout.elements() + y.layout.elements()) as f64 * k.layout.sizes[1] as f64
}
