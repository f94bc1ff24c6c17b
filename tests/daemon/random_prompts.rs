//! Random graphs of products and row operators, in which no token depends on another.

use std::ops::Range;

use fastrand::Rng;
use ork_client::graph::DataType::{self, F16, F32, I32};
use ork_client::graph::{
    Arithmetic, Function, Gate, Graph, Memory, Norm, Operator, Pairing, Rope, View,
};
use ork_client::{
    Client, GraphReport, Options, Precision, Region, Weight, WeightSpec, WeightType, f16,
};
use ork_tensor::{reference, synthetic};

/// Each is a multiple of [`HEAD`]. The NPU pads the first.
const WIDTHS: [usize; 3] = [72, 96, 128];
const HEAD: usize = 8;
pub const MOST_TOKENS: usize = 300;
const MOST_OPERATIONS: usize = 14;
/// An operation takes room for at most three matrices.
const REGION_BYTES: usize = 3 * (MOST_OPERATIONS + 2) * 4 * WIDTHS[2] * MOST_TOKENS;

/// A region, which is handed out from its start on.
pub struct Space {
    region: Region,
    views: Vec<View>,
}

impl Space {
    fn new(client: &Client) -> Self {
        Self { region: client.region(REGION_BYTES).unwrap(), views: Vec::new() }
    }

    fn store<T: bytemuck::Pod>(&mut self, ty: DataType, sizes: &[usize], values: &[T]) -> View {
        let offset = self.views.last().map_or(0, |view| view.bytes().end);
        let view = self.region.view(ty, offset, sizes);
        self.region.as_mut_slice()[view.bytes()]
            .copy_from_slice(bytemuck::cast_slice::<_, u8>(values));
        self.views.push(view);
        view
    }

    fn store_floats(&mut self, ty: DataType, sizes: &[usize], values: &[f32]) -> View {
        match ty {
            F16 => {
                self.store(ty, sizes, &Vec::from_iter(values.iter().map(|&it| f16::from_f32(it))))
            }
            _ => self.store(ty, sizes, values),
        }
    }

    /// Compares each row with that of another space, which has the same views.
    pub fn compare(&mut self, expected: &mut Self, tolerance: f64, seed: u64) {
        let spaces = [&mut self.region, &mut expected.region].map(|it| &*it.as_mut_slice::<u8>());
        let differ = |view: &View| spaces[0][view.bytes()] != spaces[1][view.bytes()];
        for view in self.views.iter().filter(|view| differ(view)) {
            let rows = (0..view.layout.sizes[1]).map(|row| view.part(1, row..row + 1));
            for row in rows.filter(differ) {
                let [found, expected] = spaces.map(|bytes| ork_reference::read(&row, bytes));
                let error = reference::relative_error(&found, &expected);
                assert!(error < tolerance, "seed {seed} has an error of {error} in {row:?}");
            }
        }
    }
}

/// What a random graph is made from.
#[derive(Clone)]
pub struct Kind {
    pub rng: Rng,
    pub tokens: usize,
    pub has_outliers: bool,
}

/// One random graph, and its memory.
pub struct Prompt<'a> {
    rng: Rng,
    weights: &'a [Weight],
    options: Options,
    pub tokens: usize,
    has_outliers: bool,
    pub graph: Graph,
    /// The matrices so far, each with a row for each token.
    matrices: Vec<View>,
    /// Its views are cut into chunks, as temporaries are.
    pub by_token: Space,
    /// Gains and caches, which every chunk sees whole.
    pub shared: Space,
}

impl<'a> Prompt<'a> {
    pub fn new(client: &Client, weights: &'a [Weight], options: Options, kind: Kind) -> Self {
        let Kind { rng, tokens, has_outliers } = kind;
        let (graph, matrices) = Default::default();
        let (by_token, shared) = (Space::new(client), Space::new(client));
        let mut prompt =
            Self { rng, weights, options, tokens, has_outliers, graph, matrices, by_token, shared };

        let width = prompt.rng.choice(WIDTHS).unwrap();
        let first = prompt.input(width);
        prompt.matrices.push(first);
        for _ in 0..prompt.rng.usize(4..=MOST_OPERATIONS) {
            prompt.add_operation();
        }
        let last = *prompt.matrices.last().unwrap();
        let y = prompt.in_region(F32, last.layout.sizes[0]);
        prompt.graph.add(Operator::Copy, &[last], y);
        prompt
    }

    fn float_type(&mut self) -> DataType {
        if self.rng.u8(..6) == 0 { F16 } else { F32 }
    }

    /// Most outliers are rows with a huge first channel.
    fn input(&mut self, width: usize) -> View {
        let mut values = synthetic::floats(width * self.tokens, self.rng.u64(..));
        for row in values.chunks_mut(width).filter(|_| self.has_outliers) {
            match self.rng.u16(..400) {
                0..12 => row[0] = 1e4,
                12 => row.fill(0.0),
                13 => row[1] = self.rng.choice([f32::NAN, f32::INFINITY, 1e38]).unwrap(),
                14 => row.iter_mut().for_each(|value| *value *= 1e-30),
                _ => {}
            }
        }
        let ty = self.float_type();
        self.by_token.store_floats(ty, &[width, self.tokens], &values)
    }

    fn in_region(&mut self, ty: DataType, width: usize) -> View {
        self.by_token.store_floats(ty, &[width, self.tokens], &vec![7.0; width * self.tokens])
    }

    /// Mostly the latest.
    fn operand(&mut self) -> View {
        let back = if self.rng.u8(..4) == 0 { self.rng.usize(..self.matrices.len()) } else { 0 };
        self.matrices[self.matrices.len() - 1 - back]
    }

    /// An earlier matrix of this width, or else a new one.
    fn partner(&mut self, width: usize) -> View {
        let earlier = self.matrices.iter().rev().skip(1).filter(|it| it.layout.sizes[0] == width);
        let earlier = self.rng.choice(Vec::from_iter(earlier.copied()));
        earlier.filter(|_| self.rng.u8(..3) > 0).unwrap_or_else(|| self.input(width))
    }

    fn output(&mut self, ty: DataType, width: usize) -> View {
        let output = match self.rng.u8(..4) {
            0 => self.in_region(ty, width),
            _ => self.graph.temporary(ty, &[width, self.tokens]),
        };
        self.matrices.push(output);
        output
    }

    /// The output of a row operator, which may be its input.
    fn output_like(&mut self, x: View) -> View {
        let ty = self.float_type();
        if self.rng.u8(..8) == 0 { x } else { self.output(ty, x.layout.sizes[0]) }
    }

    fn add_products(&mut self, x: View) {
        let k = x.layout.sizes[0];
        for _ in 0..self.rng.choice([1, 1, 2, 3]).unwrap() {
            let fitting = self.weights.iter().filter(|weight| weight.spec().k == k);
            let weight = self.rng.choice(Vec::from_iter(fitting)).unwrap();
            // Such a product has no bands, so it cuts its segment in two.
            let precision = if self.rng.u8(..16) == 0 { Precision::High } else { Precision::Auto };
            let y = self.output(F32, weight.spec().n);
            self.graph.add(
                Operator::Matmul(weight.product(self.options.precision(precision))),
                &[x],
                y,
            );
        }
    }

    /// Each token's row goes to a cache. Sometimes the first and the last go to the same place.
    fn add_scatter(&mut self, x: View) {
        let mut ids = Vec::from_iter((0..).take(self.tokens));
        self.rng.shuffle(&mut ids);
        if self.rng.u8(..4) == 0 {
            ids[0] = ids[self.tokens - 1];
        }
        let ids = self.by_token.store::<i32>(I32, &[self.tokens], &ids);
        let (ty, zeros) = (self.float_type(), vec![0.0; x.layout.elements()]);
        let cache = self.shared.store_floats(ty, &x.layout.sizes, &zeros);
        self.graph.add(Operator::Scatter, &[x, ids], cache);
    }

    fn add_operation(&mut self) {
        let (x, tokens) = (self.operand(), self.tokens);
        let width = x.layout.sizes[0];
        let (rows, heads) = ([width, tokens, 1], [HEAD, width / HEAD, tokens]);
        let norm = Operator::Norm { kind: Norm::Rms, epsilon: 1e-5 };
        let (operator, sizes, other) = match self.rng.u8(..16) {
            0..6 => return self.add_products(x),
            6 => return self.add_scatter(x),
            7..10 => (Operator::Arithmetic(Arithmetic::Add), rows, Some(self.partner(width))),
            10 => (Operator::Gate(Gate::Plain(Function::Tanh)), rows, Some(self.partner(width))),
            11 => {
                let gains = self.shared.store(F32, &[width], &synthetic::floats(width, 1));
                (Operator::Arithmetic(Arithmetic::Multiply), rows, Some(gains))
            }
            12 => (norm, rows, None),
            13 => (norm, heads, None),
            14 => {
                let positions = Vec::from_iter((0..).take(tokens));
                (ROPE, heads, Some(self.by_token.store::<i32>(I32, &[tokens], &positions)))
            }
            _ => (Operator::Scale { factor: -0.5, offset: 0.0 }, rows, None),
        };
        let inputs = Vec::from_iter([x.reshaped(&sizes)].into_iter().chain(other));
        let y = self.output_like(x);
        self.graph.add(operator, &inputs, y.reshaped(&sizes));
    }

    /// The same graph for some of the tokens, which are the last axis of a view that has them.
    pub fn chunk(&self, tokens: Range<usize>) -> Graph {
        let mut graph = self.graph.clone();
        let views =
            graph.nodes.iter_mut().flat_map(|it| it.inputs.iter_mut().chain([&mut it.output]));
        for view in views.filter(|view| view.memory != Memory::Region(self.shared.region.id())) {
            let axis = view.layout.sizes.iter().rposition(|&size| size > 1).unwrap();
            *view = view.part(axis, tokens.clone());
        }
        graph
    }

    pub fn run(&self, client: &Client, graph: &Graph) -> GraphReport {
        let regions = [&self.by_token.region, &self.shared.region];
        client.prepare(graph).unwrap().run(&regions).unwrap()
    }
}

const ROPE: Operator = Operator::Rope(Rope::plain(HEAD, Pairing::Halves, 10_000.0));

/// One for each pair of widths. None uses the first channel, so a row with a huge one misses.
pub fn weights(client: &Client) -> Vec<Weight> {
    let load = |(n, k): (usize, usize)| {
        let values = synthetic::floats(n * k, (n + 2 * k) as u64).into_iter().enumerate();
        let values = values.map(|(at, it)| f16::from_f32(if at % k == 0 { 0.0 } else { it / 6.0 }));
        let spec = WeightSpec::new(WeightType::F16, n, k).unwrap();
        client.load(spec, &Vec::from_iter(values)).unwrap()
    };
    WIDTHS.into_iter().flat_map(|n| WIDTHS.map(|k| (n, k))).map(load).collect()
}
