//! A real daemon runs a graph as if node by node, however it fuses them, and each node does what the
//! f64 reference does. A graph with mistakes is refused and writes nothing, or stays in bounds.

mod generate;
mod spoil;

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use generate::{ALIAS, FIRST_WEIGHT, IDS, REGION_BYTES, REGION_TYPES};
use ork_daemon::{Config, Daemon, Devices};
use ork_graph::{DataType, Graph, Layout, Memory, Node, RegionId, View, WeightId};
use ork_protocol::{
    Channel, ErrorKind, GraphReport, Hello, Priority, Refusal, Reply, Request, SharedMemory,
};
use ork_tensor::{WeightSpec, synthetic};

use super::choices::Choices;

/// Holds descriptions, and after them the temporaries of a graph that runs node by node.
const SPARE: RegionId = RegionId(5);
const SPARE_BYTES: usize = 1 << 20;
const DESCRIPTION_BYTES: usize = 64 << 10;
/// Past this, a softmax or a sum that cancels makes the rounding of f32 too large to judge.
const LARGEST_INPUT: f64 = 16.0;

/// One session, which every input must leave usable.
pub struct Session {
    channel: Channel,
    memfds: HashMap<RegionId, File>,
    /// What the typed regions hold before each run.
    start: Vec<Vec<u8>>,
    weights: HashMap<WeightId, (WeightSpec, Vec<u8>)>,
    _daemon: Daemon,
}

/// How much one input tried.
#[derive(Default)]
pub struct Coverage {
    pub fused: usize,
    pub compared_with_reference: usize,
}

impl Session {
    pub fn open(threads: usize) -> Self {
        let mut config = Config::default();
        config.cpu.threads = Some(threads);
        // A valid graph may ask for hours of work, or for gigabytes.
        config.limits.per_user.queued_work = 10_000_000;
        config.limits.region_memory = Some("16 MiB".parse().unwrap());
        config.limits.id_memory = "1 MiB".parse().unwrap();
        let daemon = Daemon::private_on(Devices::none(), config).unwrap();
        let mut session = Self {
            channel: Channel::new(UnixStream::connect(daemon.socket()).unwrap()),
            memfds: HashMap::new(),
            start: REGION_TYPES.map(contents).into(),
            weights: HashMap::new(),
            _daemon: daemon,
        };
        session.call(&Request::Hello(Hello {
            version: 1,
            name: String::new(),
            priority: Priority::Normal,
        }));
        for region in (1..=SPARE.0).map(RegionId) {
            let memfd = match region {
                ALIAS => session.memfds[&RegionId(1)].try_clone().unwrap(),
                SPARE => SharedMemory::new_memfd(SPARE_BYTES).unwrap().into(),
                _ => SharedMemory::new_memfd(REGION_BYTES).unwrap().into(),
            };
            session
                .channel
                .send(&Request::Register { sparse: region.0 % 2 == 0 }, Some(memfd.as_fd()))
                .unwrap();
            assert_eq!(session.channel.receive::<Reply>().unwrap().0, Reply::Registered { region });
            session.memfds.insert(region, memfd);
        }
        for (spec, weight) in generate::weights().into_iter().zip((FIRST_WEIGHT..).map(WeightId)) {
            let blocks = synthetic::weight(spec, weight.0);
            assert_eq!(session.call(&Request::Reserve(spec)), Reply::Reserved { weight });
            session.memfds[&SPARE].write_all_at(&blocks, 0).unwrap();
            session.call(&Request::Write { weight, region: SPARE, offset: 0, bytes: blocks.len() });
            session.weights.insert(weight, (spec, blocks));
        }
        session
    }

    /// Runs a valid graph whole, and then node by node.
    pub fn check_valid(&mut self, input: &[u8]) -> Coverage {
        let mut choices = Choices(input);
        let graph = generate::graph(&mut choices);
        let mut aliased = graph.clone();
        for view in
            views_mut(&mut aliased).filter(|view| view.memory == Memory::Region(RegionId(1)))
        {
            view.memory = choices.of(&[view.memory, Memory::Region(ALIAS)]);
        }
        self.reset();
        let report = self.run(&rmp_serde::to_vec_named(&aliased).unwrap());
        let mut coverage = Coverage { fused: report.unwrap().fused, ..Coverage::default() };
        let whole = self.typed_regions();

        self.reset();
        for node in without_temporaries(graph.clone()).nodes {
            coverage.compared_with_reference += usize::from(self.check_node(node));
        }
        assert!(whole == self.typed_regions(), "fusion changed the result of {graph:#?}");
        coverage
    }

    /// Runs one node, and returns whether its inputs were small enough to judge its result.
    fn check_node(&mut self, node: Node) -> bool {
        let graph = Graph { temporaries: Vec::new(), nodes: vec![node.clone()] };
        let end = node.views().map(|view| view.bytes().end).max().unwrap().max(REGION_BYTES);
        let snapshot = |session: &Self| {
            HashMap::from_iter(graph.regions().into_iter().map(|id| (id, session.read(id, end))))
        };
        let mut expected = snapshot(self);
        let values = |view: &View, memory: &HashMap<RegionId, Vec<u8>>| {
            ork_reference::read(view, &memory[&region(view)])
        };
        let is_small = |view| values(view, &expected).iter().all(|it| it.abs() <= LARGEST_INPUT);
        let can_judge = node.views().all(is_small);

        self.run(&rmp_serde::to_vec_named(&graph).unwrap()).unwrap();
        let mut actual = snapshot(self);
        ork_reference::run(&graph, &mut expected, &self.weights).unwrap();
        let (got, wanted) = (values(&node.output, &actual), values(&node.output, &expected));
        let limit = 2e-3 * wanted.iter().fold(1.0, |most, it| it.abs().max(most));
        let is_close = got.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() <= limit);
        assert!(is_close || !can_judge, "{node:?} gave {got:?}, not {wanted:?}");

        for memory in [&mut actual, &mut expected] {
            let bytes = memory.get_mut(&region(&node.output)).unwrap();
            ork_reference::write(&node.output, bytes, &vec![0.0; got.len()]);
            memory.entry(SPARE).and_modify(|bytes| bytes[..DESCRIPTION_BYTES].fill(0));
        }
        assert!(actual == expected, "{node:?} wrote outside its output");
        can_judge
    }

    /// Returns whether a graph with mistakes ran all the same.
    pub fn check_spoiled(&mut self, input: &[u8]) -> bool {
        let (mistakes, rest) = input.split_at(input.len().min(80));
        let graph = generate::graph(&mut Choices(rest));
        self.check_description(&spoil::description(graph, &mut Choices(mistakes)))
    }

    /// Returns whether any bytes at all ran as a graph.
    pub fn check_description(&mut self, description: &[u8]) -> bool {
        let description = &description[..description.len().min(DESCRIPTION_BYTES)];
        self.reset();
        let Err(Refusal { kind, message }) = self.run(description) else {
            let graph: Graph = rmp_serde::from_slice(description).unwrap();
            graph
                .nodes
                .iter()
                .flat_map(Node::views)
                .for_each(|view| assert_in_bounds(view, &graph));
            return true;
        };
        assert!(
            matches!(kind, ErrorKind::Invalid | ErrorKind::Limit | ErrorKind::Declined),
            "{kind}: {message}"
        );
        // Only an index that the graph computes can fail it half-way.
        assert!(
            self.typed_regions() == self.start || message.contains("is out of range"),
            "{message}"
        );
        false
    }

    fn run(&mut self, description: &[u8]) -> Result<GraphReport, Refusal> {
        self.memfds[&SPARE].write_all_at(description, 0).unwrap();
        let graph = match self.call(&Request::PrepareGraph {
            region: SPARE,
            offset: 0,
            bytes: description.len(),
        }) {
            Reply::Prepared { graph } => graph,
            Reply::Refused(refusal) => return Err(refusal),
            reply => panic!("{reply:?}"),
        };
        let reply = self.call(&Request::RunGraph { graph, control: None, tracked: Vec::new() });
        assert_eq!(self.call(&Request::ReleaseGraph { graph }), Reply::Done {});
        match reply {
            Reply::RanGraph(report) => Ok(report),
            Reply::Refused(refusal) => Err(refusal),
            reply => panic!("{reply:?}"),
        }
    }

    fn call(&mut self, request: &Request) -> Reply {
        self.channel.send(request, None).unwrap();
        self.channel.receive().unwrap().0
    }

    fn reset(&self) {
        for (bytes, region) in self.start.iter().zip(1..) {
            self.memfds[&RegionId(region)].write_all_at(bytes, 0).unwrap();
        }
    }

    fn read(&self, region: RegionId, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; if region == SPARE { len } else { REGION_BYTES }];
        self.memfds[&region].read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    fn typed_regions(&self) -> Vec<Vec<u8>> {
        (1..)
            .take(REGION_TYPES.len())
            .map(|region| self.read(RegionId(region), REGION_BYTES))
            .collect()
    }
}

fn contents(ty: DataType) -> Vec<u8> {
    let (count, mut bytes) = (REGION_BYTES / ty.block_bytes(), vec![0; REGION_BYTES]);
    let values: Vec<f64> = match ty {
        DataType::I32 => (0..count).map(|index| (index * 7 / 5 % IDS) as f64).collect(),
        _ => synthetic::floats(count, 1).into_iter().map(f64::from).collect(),
    };
    let whole =
        View { memory: Memory::Region(SPARE), offset: 0, layout: Layout::dense(ty, &[count]) };
    ork_reference::write(&whole, &mut bytes, &values);
    bytes
}

fn region(view: &View) -> RegionId {
    let Memory::Region(region) = view.memory else { panic!("{view:?} is a temporary") };
    region
}

fn views_mut(graph: &mut Graph) -> impl Iterator<Item = &mut View> {
    graph.nodes.iter_mut().flat_map(|node| node.inputs.iter_mut().chain([&mut node.output]))
}

fn without_temporaries(mut graph: Graph) -> Graph {
    let mut end = DESCRIPTION_BYTES;
    let mut place = |bytes: usize| {
        let offset = end;
        end += bytes.next_multiple_of(8);
        offset
    };
    let offsets: Vec<usize> = graph.temporaries.drain(..).map(&mut place).collect();
    for view in views_mut(&mut graph) {
        if let Memory::Temporary(index) = view.memory {
            (view.memory, view.offset) = (Memory::Region(SPARE), view.offset + offsets[index]);
        }
    }
    graph
}

/// In arithmetic that cannot overflow, and shares nothing with the daemon's.
fn assert_in_bounds(view: &View, graph: &Graph) {
    let Layout { ty, mut sizes, strides } = view.layout;
    sizes[0] /= ty.block_elements();
    let reach: u128 = (0..4).map(|axis| (sizes[axis] as u128 - 1) * strides[axis] as u128).sum();
    let size = match view.memory {
        Memory::Temporary(index) => graph.temporaries[index],
        Memory::Region(SPARE) => SPARE_BYTES,
        Memory::Region(_) => REGION_BYTES,
    };
    assert!(view.offset as u128 + reach + ty.block_bytes() as u128 <= size as u128, "{view:?}");
}
