//! Gives launches their memory and pipelines, and records them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use ork_driver_api::{CheckedGraph, Fault, Host, RecordedNode, Supplies};
use ork_graph::{DataType, Memory, View};
use ork_planner::{Crossing, crossings};

use super::builder::{Builder, Fixed, Launches, Targets};
use super::exchange::{Exchange, Scatter};
use super::launch::{Launch, bytes_view};
use super::mirrors::{Allocation, Extent, Piece, SessionMemory};
use super::replay::{Replay, Slice};
use super::schedule;
use crate::engine::Engine;
use crate::gpu::{
    BINDING_ALIGNMENT, BINDINGS, Binding, Command, PRODUCT_BINDINGS, PUSH_WORDS, Recorded, word,
};
use crate::output_blocks::SLICE_SECONDS;
use crate::weights::Resident;

/// The download buffer starts with the flags. [`Fixed::ForHost`] follows.
const FOR_HOST_OFFSET: usize = BINDING_ALIGNMENT;

/// Where every view of some launches is on the device.
struct Places {
    arena: Arc<Allocation>,
    offsets: BTreeMap<Memory, usize>,
    pieces: BTreeMap<Memory, BTreeMap<usize, Arc<Piece>>>,
    download: Arc<Allocation>,
    /// The memory of [`Fixed::ForHost`].
    for_host: Memory,
    /// The results that are copied to the download buffer, each with its offset there.
    downloads: HashMap<View, usize>,
}

pub struct Recorder<'a> {
    engine: &'a Engine,
    graph: &'a CheckedGraph<'a>,
    nodes: &'a [usize],
    launches: Launches,
    supplies: &'a dyn Supplies,
}

impl Places {
    fn piece(&self, view: &View) -> Option<&Arc<Piece>> {
        self.pieces.get(&view.memory)?.range(..=view.offset).next_back().map(|(_, piece)| piece)
    }

    /// A view's bytes, or those around it that are bound.
    fn binding(&self, view: &View, bytes: Range<usize>) -> Binding {
        let (buffer, offset) = match self.piece(view) {
            Some(piece) => return piece.binding(&bytes),
            None if view.memory == self.for_host => (&self.download, FOR_HOST_OFFSET),
            None => (&self.arena, self.offsets[&view.memory]),
        };
        buffer.binding(offset + bytes.start..offset + bytes.end)
    }
}

impl<'a> Recorder<'a> {
    pub fn new(
        engine: &'a Engine,
        graph: &'a CheckedGraph,
        nodes: &'a [usize],
        supplies: &'a dyn Supplies,
    ) -> Result<Self, Fault> {
        let launches =
            Builder::build(engine, graph, nodes).map_err(|why| Fault::Unsuited(why.detail))?;
        Ok(Self { engine, graph, nodes, launches, supplies })
    }

    pub fn record(
        self,
        memory: &mut SessionMemory,
        host: &Host,
    ) -> Result<(Arc<Replay>, Vec<RecordedNode>), Fault> {
        let (submissions, list) = (&self.engine.submissions, &self.launches.list);
        let pipelines = submissions
            .pipelines
            .get(&Vec::from_iter(list.iter().map(|it| &it.1.program)), host)?;
        submissions.pipelines.save();
        let header = self.header(host)?;
        let (waves, crossings) = (schedule::waves(list), self.crossings());
        let places = self.places(&waves, &crossings, memory)?;

        let header_view = self.fixed(Fixed::Header, 0);
        let header_place = places.binding(&header_view, header_view.bytes());
        let exchanges = Vec::from_iter(crossings.iter().map(|&it| self.exchange(it, &places)));

        let mut weights = BTreeMap::new();
        for &(node, _) in list.iter().filter(|(_, launch)| launch.panels.is_some()) {
            weights.insert(node, self.engine.resident(Some(self.supplies.copy(node)))?);
        }
        let command = |index: usize| {
            let (node, launch) = &list[index];
            let buffers = self.buffers(launch, weights.get(node).copied(), &places, header_place);
            let mut push = [0; PUSH_WORDS];
            push.iter_mut().zip(&launch.push).for_each(|(to, &number)| *to = word(number));
            let (pipeline, workgroups) = (pipelines[index], launch.workgroups.map(word));
            Command::Dispatch { pipeline, buffers, push, workgroups }
        };
        let slices = self.slices(&waves, command, self.final_copies(&places))?;
        let nodes = self.recorded_nodes(&places);
        let pieces = places.pieces.into_values().flat_map(BTreeMap::into_values);
        let replay = Replay {
            slices,
            header,
            header_place,
            ids: Vec::from_iter(self.launches.ids),
            exchanges,
            pieces: pieces.collect(),
            download: places.download,
            weights: weights.into_values().map(Arc::downgrade).collect(),
            _arena: places.arena,
        };
        Ok((Arc::new(replay), nodes))
    }

    /// A fixed temporary, from one of its bytes on.
    fn fixed(&self, fixed: Fixed, start: usize) -> View {
        bytes_view(fixed.memory(self.graph), start..self.launches.scratch[fixed as usize])
    }

    /// The part of a crossing that the device holds.
    fn mirrored(&self, crossing: Crossing) -> View {
        match crossing {
            Crossing::Scatter(node) => self.launches.scatters[&node].stored,
            _ => crossing.view(self.graph.graph),
        }
    }

    /// No shader reads 64-bit integers. Such indices reach it through the header.
    fn crossings(&self) -> Vec<Crossing> {
        let CheckedGraph { graph, uses, .. } = self.graph;
        let mut all = crossings(graph, uses, self.nodes);
        all.retain(
            |crossing| !matches!(crossing, Crossing::Read(view) if view.layout.ty == DataType::I64),
        );
        all
    }

    /// The header, apart from a run's indices.
    fn header(&self, host: &Host) -> Result<Vec<u32>, Fault> {
        let mut header = vec![0; self.launches.scratch[Fixed::Header as usize] / 4];
        for &(node, offset, rounding) in &self.launches.demands {
            let demands = self.supplies.demands(node, rounding, host)?;
            // The shader's squares stay within f32 if the greatest demand is 1.
            let unit =
                demands.iter().copied().reduce(f64::max).filter(|&it| it > 0.0).unwrap_or(1.0);
            if !demands.iter().all(|demand| demand.is_finite()) {
                return Err(Fault::Unsuited(
                    "a weight is too large for its rows to be checked".into(),
                ));
            }
            let values = demands.iter().map(|demand| demand / unit).chain([unit.sqrt().recip()]);
            #[allow(clippy::cast_possible_truncation, reason = "they are estimates")]
            let values = values.map(|value| (value as f32).to_bits());
            header[offset / 4..].iter_mut().zip(values).for_each(|(to, value)| *to = value);
        }
        Ok(header)
    }

    fn places(
        &self,
        waves: &[Range<usize>],
        crossings: &[Crossing],
        memory: &mut SessionMemory,
    ) -> Result<Places, Fault> {
        let (submissions, Launches { list, scratch, .. }) =
            (&self.engine.submissions, &self.launches);
        let (mut shared, mut downloads) = (BTreeMap::<Memory, Vec<Extent>>::new(), HashMap::new());
        let mut download_bytes = FOR_HOST_OFFSET + scratch[Fixed::ForHost as usize];
        for &crossing in crossings {
            // Where the GPU shares the host's memory, the host reads a result where it is.
            let (view, is_result) =
                (self.mirrored(crossing), matches!(crossing, Crossing::Write(_)));
            let extent =
                Extent { bytes: view.bytes(), is_mapped: is_result && !submissions.staged };
            shared.entry(view.memory).or_default().push(extent);
            if is_result && submissions.staged && !downloads.contains_key(&view) {
                let offset = download_bytes.next_multiple_of(BINDING_ALIGNMENT);
                downloads.insert(view, offset);
                download_bytes = offset + view.layout.span();
            }
        }
        let for_host = Fixed::ForHost.memory(self.graph);
        let own = &self.graph.graph.temporaries;
        let size = |memory: Memory| match memory {
            Memory::Temporary(index) if !shared.contains_key(&memory) && memory != for_host => {
                own.get(index).or_else(|| scratch.get(index - own.len())).copied()
            }
            _ => None,
        };
        let lasting = [Fixed::Header, Fixed::Scattered].map(|it| it.memory(self.graph));
        let (offsets, bytes) = schedule::places(list, waves, size, lasting);
        memory.unlist_freed_pieces();
        let arena = memory.arena(bytes, submissions, self.supplies)?;
        let pieces =
            shared.into_iter().map(|it| Ok((it.0, memory.pieces(it, submissions, self.supplies)?)));
        let pieces = pieces.collect::<Result<_, Fault>>()?;
        let download = memory.download(download_bytes, submissions, self.supplies)?;
        Ok(Places { arena, offsets, pieces, download, for_host, downloads })
    }

    fn exchange(&self, crossing: Crossing, places: &Places) -> (Arc<Piece>, Exchange) {
        let piece = places.piece(&self.mirrored(crossing)).expect("all shared memory is mirrored");
        let exchange = match crossing {
            Crossing::Read(view) => Exchange::Read(view),
            Crossing::Write(view) => {
                Exchange::Write { view, download_offset: places.downloads.get(&view).copied() }
            }
            Crossing::Scatter(index) => {
                let node = &self.graph.graph.nodes[index];
                let Targets { stored, dense } = self.launches.scatters[&index];
                Exchange::Scatter(Scatter {
                    y: node.output,
                    stored_end: stored.bytes().end,
                    rows: dense.layout,
                    download_offset: FOR_HOST_OFFSET + dense.offset,
                    ids: self.graph.given_ids[index].clone().expect("others are declined"),
                    id_sizes: node.inputs[1].layout.sizes,
                })
            }
        };
        (piece.clone(), exchange)
    }

    /// The command that brings back the flags, the results, and the scattered rows that are still to come.
    fn final_copies(&self, places: &Places) -> Command {
        let flags = bytes_view(Fixed::Header.memory(self.graph), 0..size_of::<u32>());
        let mut copies = Vec::from_iter(places.downloads.clone().into_iter().chain([(flags, 0)]));
        let Launches { sent_early, scratch, .. } = &self.launches;
        if self.engine.submissions.staged && *sent_early < scratch[Fixed::Scattered as usize] {
            copies.push((self.fixed(Fixed::Scattered, *sent_early), FOR_HOST_OFFSET + sent_early));
        }
        let bindings = |(view, offset): (View, usize)| {
            let target = places.download.binding(offset..offset + view.layout.span());
            (places.binding(&view, view.bytes()), target)
        };
        Command::Download(copies.into_iter().map(bindings).collect())
    }

    /// A shader needs a buffer at each binding, so those that it does not use get `spare`.
    fn buffers(
        &self,
        launch: &Launch,
        weight: Option<&Arc<Resident>>,
        places: &Places,
        spare: Binding,
    ) -> Box<[Binding; BINDINGS]> {
        let mut buffers = Box::new([spare; BINDINGS]);
        if let Some((panels, weight)) = launch.panels.as_ref().zip(weight) {
            (buffers[0], buffers[PRODUCT_BINDINGS - 1]) =
                (weight.binding(panels), weight.code_book());
        }
        for (binding, operand) in &launch.operands {
            buffers[*binding] =
                places.binding(&operand.view, operand.bound(self.engine.caps().alignment));
        }
        buffers
    }

    /// Cuts the commands where other clients' work may come between.
    fn slices(
        &self,
        waves: &[Range<usize>],
        command: impl Fn(usize) -> Command,
        download: Command,
    ) -> Result<Vec<Slice>, Fault> {
        let (mut lists, barrier) = (vec![(Vec::new(), 0.0)], self.engine.rates.lock().barrier());
        for (index, is_first) in
            waves.iter().flat_map(|wave| wave.clone().map(|it| (it, it == wave.start)))
        {
            let seconds =
                self.launches.list[index].1.seconds + if is_first { barrier } else { 0.0 };
            if lists.last().is_some_and(|&(_, used)| used > 0.0 && used + seconds > SLICE_SECONDS) {
                lists.push((Vec::new(), 0.0));
            }
            let (list, used) = lists.last_mut().expect("there is one");
            list.extend((is_first && !list.is_empty()).then_some(Command::Barrier));
            list.push(command(index));
            *used += seconds;
        }
        lists.last_mut().expect("there is one").0.push(download);
        let record = |(list, seconds): (Vec<Command>, f64)| {
            Ok(Slice {
                commands: Recorded::new(&self.engine.submissions.pipelines, &list)?,
                seconds,
            })
        };
        lists.into_iter().map(record).collect()
    }

    fn recorded_nodes(&self, places: &Places) -> Vec<RecordedNode> {
        let (mut seconds, mut total) = (HashMap::<usize, f64>::new(), f64::MIN_POSITIVE);
        for (node, launch) in &self.launches.list {
            *seconds.entry(*node).or_default() += launch.seconds;
            total += launch.seconds;
        }
        let stored: HashSet<_> = places.offsets.keys().chain(places.pieces.keys()).collect();
        let describe = |&node: &usize| RecordedNode {
            node,
            tactic: self.launches.tactics.get(&node).copied(),
            share: seconds.get(&node).map_or(0.0, |seconds| seconds / total),
            is_fused: !stored.contains(&self.graph.graph.nodes[node].output.memory),
        };
        self.nodes.iter().map(describe).collect()
    }
}
