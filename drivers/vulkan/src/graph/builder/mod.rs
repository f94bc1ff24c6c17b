//! Turns nodes into launches. The other files of this folder each add one family of operators.

mod attention;
mod chain;
mod moves;
mod products;
mod rows;
mod scatter;
mod whole_rows;

use std::collections::HashMap;
use std::ops::Range;

use ork_driver_api::{CheckedGraph, Decline, Rounding};
use ork_graph::{DataType, Layout, Memory, Node, Operator, View};
use ork_planner::ByteSet;

use self::chain::Chain;
use self::scatter::bytes_in_use;
pub use self::scatter::{Targets, has_tracked_rows};
use super::launch::{Launch, MOST_WORKGROUPS, Operand};
use crate::cost::Rates;
use crate::engine::Engine;
use crate::gpu::Caps;
use crate::output_blocks::SLICE_SECONDS;

/// A launch cannot be interrupted, and a GPU's watchdog may end one after a second or so.
const LONGEST_LAUNCH_SECONDS: f64 = 10.0 * SLICE_SECONDS;

pub type Built<T = ()> = Result<T, Decline>;

/// The temporaries that last for a whole run.
#[derive(Clone, Copy)]
pub enum Fixed {
    /// The host fills it before each run. Its first word has the flags that shaders set.
    Header,
    /// The rows that scatters write, end to end, on a GPU with memory of its own.
    Scattered,
    /// The same rows, where the host can read them.
    ForHost,
}

impl Fixed {
    pub fn memory(self, graph: &CheckedGraph) -> Memory {
        Memory::Temporary(graph.uses.len() + self as usize)
    }
}

/// What some nodes have become.
#[derive(Default)]
pub struct Launches {
    /// In order, each with the index of its node.
    pub list: Vec<(usize, Launch)>,
    /// The sizes of the temporaries that follow the graph's own. The first are the [`Fixed`] ones.
    pub scratch: Vec<usize>,
    /// Where the header has each range of the run's indices, in bytes.
    pub ids: HashMap<Range<usize>, usize>,
    /// Where it has the demands of a node, and for what rounding. See `shaders/glsl/check.comp`.
    pub demands: Vec<(usize, usize, Rounding)>,
    /// By node.
    pub scatters: HashMap<usize, Targets>,
    /// How many bytes of [`Fixed::Scattered`] the launches copy to [`Fixed::ForHost`].
    pub sent_early: usize,
    pub tactics: HashMap<usize, &'static str>,
}

pub struct Builder<'a> {
    pub engine: &'a Engine,
    pub caps: &'a Caps,
    pub rates: Rates,
    pub graph: &'a CheckedGraph<'a>,
    /// The index of the node in hand.
    pub node: usize,
    /// Row operators that later nodes may still join.
    pub chain: Option<Chain>,
    /// By ids, experts and rows in a tile: the tiles of `routes.comp`, and how many launches
    /// are known to have left those ids alone.
    pub routes: HashMap<(View, usize, usize), (View, usize)>,
    /// See [`bytes_in_use`].
    pub in_use: HashMap<Memory, ByteSet>,
    pub launches: Launches,
}

impl<'a> Builder<'a> {
    pub fn build(engine: &'a Engine, graph: &'a CheckedGraph, nodes: &[usize]) -> Built<Launches> {
        let launches = Launches { scratch: vec![size_of::<u32>(); 3], ..Launches::default() };
        let (caps, rates, routes) = (engine.caps(), *engine.rates.lock(), HashMap::new());
        let in_use = bytes_in_use(graph.graph, nodes);
        let mut this =
            Self { engine, caps, rates, graph, node: 0, chain: None, routes, in_use, launches };
        let all = &graph.graph.nodes;
        // A product's result overlaps none of its own inputs, so these have the very same X.
        let share_x = |&a: &usize, &b: &usize| {
            let multiplies =
                |node: &Node| matches!(node.operator, Operator::Matmul(_) | Operator::MatmulId(_));
            multiplies(&all[a])
                && multiplies(&all[b])
                && all[a].inputs[0].is_same(&all[b].inputs[0])
        };
        for group in nodes.chunk_by(share_x) {
            this.node = group[0];
            this.add(&all[group[0]], group)?;
        }
        this.end_chain()?;
        Ok(this.launches)
    }

    fn add(&mut self, node: &Node, group: &[usize]) -> Built {
        use Operator as Op;
        match node.operator {
            Op::Matmul(_) | Op::MatmulId(_) => return self.products(group),
            Op::Norm { .. } | Op::Arithmetic(_) | Op::Scale { .. } | Op::Clamp { .. } => {
                return self.row_operator(node);
            }
            Op::Apply(_) | Op::Gate(_) | Op::Rope(_) | Op::AddId => return self.row_operator(node),
            Op::Copy | Op::Scatter if self.write_from_chain(node)? => return Ok(()),
            _ => self.end_chain()?,
        }
        if matches!(node.operator, Op::Attention(_) | Op::MatmulViews) {
            self.send_scattered_rows()?;
        }
        match node.operator {
            Op::GetRows(_) => self.weight_rows(node),
            Op::MatmulViews => self.product_of_views(node),
            Op::Attention(parameters) => self.attention(node, parameters),
            Op::Softmax(_) | Op::SumRows | Op::Argsort { .. } => self.whole_rows(node),
            Op::Windows(windows) => self.windows(node, windows),
            _ => self.movement(node),
        }
    }

    /// Adds a launch, unless it is beyond the device's limits. It comes before an open chain.
    pub fn launch(&mut self, launch: Launch) -> Built {
        let fits =
            |(_, it): &(_, Operand)| it.bound(self.caps.alignment).len() <= self.caps.max_buffer;
        if !launch.operands.iter().all(fits)
            || launch.workgroups.iter().any(|&count| count > MOST_WORKGROUPS)
            || launch.push.iter().any(|&number| u32::try_from(number).is_err())
            || launch.seconds > LONGEST_LAUNCH_SECONDS && !self.caps.is_software()
        {
            return Err(self.decline("too-large", "is too large for one dispatch"));
        }
        self.launches.list.push((self.node, launch));
        Ok(())
    }

    /// Declines the node in hand. `cause` follows its name.
    pub fn decline(&self, clause: &'static str, cause: &str) -> Decline {
        let Node { operator, output, .. } = &self.graph.graph.nodes[self.node];
        Decline::new(clause, format!("{} of {} {cause}", operator.name(), output.layout))
    }

    pub fn shares_host_memory(&self) -> bool {
        !self.engine.submissions.staged
    }

    /// A new temporary.
    pub fn scratch(&mut self, ty: DataType, sizes: &[usize]) -> View {
        let (layout, all) = (Layout::dense(ty, sizes), &mut self.launches.scratch);
        let memory = Memory::Temporary(self.graph.uses.len() + all.len());
        all.push(layout.span());
        View { memory, offset: 0, layout }
    }

    /// Room at the end of a fixed temporary.
    pub fn append(&mut self, fixed: Fixed, ty: DataType, sizes: &[usize]) -> View {
        let (layout, len) = (Layout::dense(ty, sizes), &mut self.launches.scratch[fixed as usize]);
        let offset = len.next_multiple_of(self.caps.alignment);
        *len = offset + layout.span();
        View { memory: fixed.memory(self.graph), offset, layout }
    }

    fn header(&self, offset: usize, sizes: &[usize]) -> View {
        View {
            memory: Fixed::Header.memory(self.graph),
            offset,
            layout: Layout::dense(DataType::I32, sizes),
        }
    }

    /// Shaders only set bits in it, in any order, so that does not count as writing.
    pub fn flags(&self) -> Operand {
        Operand::read(self.header(0, &[1]))
    }

    /// The indices of the node in hand, with these sizes if the host gives them.
    pub fn ids(&mut self, sizes: &[usize]) -> Built<View> {
        let Some(range) = self.graph.given_ids[self.node].clone() else {
            let node = &self.graph.graph.nodes[self.node];
            let ids = node.inputs[node.operator.index_input().expect("it has indices")];
            return match ids.layout.ty {
                DataType::I32 => Ok(ids),
                _ => Err(self.decline("operand-type", "has 64-bit ids that the graph computes")),
            };
        };
        let known = self.launches.ids.get(&range).copied();
        let offset =
            known.unwrap_or_else(|| self.append(Fixed::Header, DataType::I32, sizes).offset);
        self.launches.ids.insert(range, offset);
        Ok(self.header(offset, sizes))
    }

    /// The elements between the start of a view's binding and its own.
    pub fn start(&self, view: &View) -> usize {
        view.offset % self.caps.alignment / view.layout.ty.block_bytes()
    }

    /// The most invocations that a simple kernel puts in a workgroup: a power of two.
    pub fn threads(&self) -> usize {
        if self.caps.invocations >= 256 && !self.caps.is_software() { 256 } else { 64 }
    }

    /// The time for reading or writing this many words.
    pub fn traffic_seconds(&self, words: usize) -> f64 {
        4.0 * words as f64 * self.rates.weight_byte
    }

    /// Whether a view has this type, and its elements lie end to end from the start of its binding.
    pub fn is_plain(&self, view: &View, ty: DataType) -> bool {
        view.layout.ty == ty && view.layout.is_dense() && self.start(view) == 0
    }

    /// An input as [`Builder::is_plain`] describes, which may be a copy.
    pub fn plain_input(&mut self, view: View, ty: DataType) -> Built<View> {
        if self.is_plain(&view, ty) {
            return Ok(view);
        }
        let copy = self.scratch(ty, &view.layout.sizes);
        self.copy(view, copy).map(|()| copy)
    }

    /// Has `write` fill `y`: in place if that `suits` it, and otherwise through plain memory.
    pub fn write_output(
        &mut self,
        y: View,
        (ty, suits): (DataType, bool),
        write: impl FnOnce(&mut Self, View) -> Built,
    ) -> Built {
        if suits {
            return write(self, y);
        }
        let plain = self.scratch(ty, &y.layout.sizes);
        write(self, plain)?;
        self.end_chain()?;
        self.copy(plain, y)
    }

    /// The same for a kernel that writes only plain memory.
    pub fn write_plain(
        &mut self,
        y: View,
        ty: DataType,
        write: impl FnOnce(&mut Self, View) -> Built,
    ) -> Built {
        self.write_output(y, (ty, self.is_plain(&y, ty)), write)
    }
}
