//! One client: it loads, multiplies, runs graphs, checks and releases until it is killed.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use fastrand::Rng;
use ork_client::{
    Backend, Client, ElementType, ErrorKind, Op, Options, Precision, PreparedGraph, Priority,
    Region, WeightType,
};
use ork_tensor::{reference, synthetic};

use crate::known_layer::{self, Layer, Sizes};
use crate::support::Known;

pub const OPS_PER_BYTE: usize = 8;

/// Type, N and K. Only the last is large enough for the router to choose the NPU.
const WEIGHTS: [(WeightType, usize, usize); 5] = [
    (WeightType::I8, 33, 70),
    (WeightType::Q8_0, 96, 64),
    (WeightType::Q4_K, 80, 256),
    (WeightType::F16, 64, 96),
    (WeightType::I8, 1024, 2048),
];
const LARGE: usize = WEIGHTS.len() - 1;
const LARGE_M: usize = 128;
/// Clients choose among so few weights that they often share one.
const VARIANTS: u64 = 6;
/// Every X is a random sequence of this many rows, so that the reference is computed only once.
const DISTINCT_ROWS: usize = 4;
/// Where Y starts in the region, and the room that it has.
const Y_AT: usize = 256 << 10;
const Y_BYTES: usize = 512 << 10;

struct Case {
    known: Known,
    input: ElementType,
    x_rows: Vec<u8>,
    y_rows: Vec<f64>,
}

/// A transformer layer, as a graph that may run anywhere and as one that names the NPU.
struct LayerCase {
    layer: Layer,
    graphs: [PreparedGraph; 2],
    expected: Vec<f64>,
}

pub fn work(socket: &Path, seed: u64) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    let priority = [Priority::Interactive, Priority::Normal, Priority::Batch][rng.usize(..3)];
    let client =
        Client::options().socket(socket).priority(priority).mailbox(rng.bool()).connect()?;
    let mut cases: Vec<Case> =
        (0..WEIGHTS.len()).map(|i| Case::load(&client, i, &mut rng)).collect();
    let mut region = new_region(&client, &mut rng)?;
    let mut layer = LayerCase::load(&client, &mut rng)?;
    loop {
        let mut checked = usize::from(layer.check(&mut rng)?);
        while checked < OPS_PER_BYTE {
            let index = if rng.u16(..500) == 0 { LARGE } else { rng.usize(..LARGE) };
            let m = if index == LARGE { LARGE_M } else { rng.usize(1..5) };
            checked += usize::from(cases[index].check(&client, &mut region, m, &mut rng)?);
            match rng.u8(..) {
                0 => cases[index] = Case::load(&client, index, &mut rng),
                1 => region = new_region(&client, &mut rng)?,
                2 if rng.u8(..8) == 0 => layer = LayerCase::load(&client, &mut rng)?,
                _ => {}
            }
        }
        io::stdout().write_all(b".").and_then(|()| io::stdout().flush())?;
    }
}

fn new_region(client: &Client, rng: &mut Rng) -> Result<Region> {
    Ok(match rng.u8(..8) {
        0 => client.register(ork_npu_sim::dma_buf(Y_AT + Y_BYTES)?)?,
        _ => client.region(Y_AT + Y_BYTES)?,
    })
}

/// A request that names the NPU does not fall back, so it is told of a fault or a failed allocation.
fn is_from_an_injection(error: &ork_client::Error) -> bool {
    match error.kind() {
        ErrorKind::Declined | ErrorKind::Fault => true,
        ErrorKind::Limit => error.to_string().contains("bytes on the NPU"),
        _ => false,
    }
}

impl Case {
    fn load(client: &Client, index: usize, rng: &mut Rng) -> Self {
        let (ty, n, k) = WEIGHTS[index];
        let known = Known::load(client, ty, n, k, rng.u64(..VARIANTS));
        let (spec, count, seed) = (known.weight.spec(), DISTINCT_ROWS * k, rng.u64(..));
        let (input, x_rows, y_rows) = if ty == WeightType::I8 {
            let x = synthetic::integers(count, seed);
            (
                ElementType::I8,
                bytemuck::pod_collect_to_vec(&x),
                reference::matmul(&x, spec, &known.bytes),
            )
        } else {
            let x = synthetic::floats(count, seed);
            (
                ElementType::F32,
                bytemuck::pod_collect_to_vec(&x),
                reference::matmul(&x, spec, &known.bytes),
            )
        };
        Self { known, input, x_rows, y_rows }
    }

    /// Returns false if it named the NPU and was told why that cannot run it.
    fn check(&self, client: &Client, region: &mut Region, m: usize, rng: &mut Rng) -> Result<bool> {
        let (weight, spec) = (&self.known.weight, self.known.weight.spec());
        let (row_bytes, mut expected) =
            (spec.k * self.input.bytes(), Vec::with_capacity(m * spec.n));
        for x in region.as_mut_slice::<u8>().chunks_mut(row_bytes).take(m) {
            let row = rng.usize(..DISTINCT_ROWS);
            x.copy_from_slice(&self.x_rows[row * row_bytes..][..row_bytes]);
            expected.extend(&self.y_rows[row * spec.n..][..spec.n]);
        }
        let y = Y_AT / 4..Y_AT / 4 + expected.len();
        region.as_mut_slice::<f32>()[y.clone()].fill(f32::NAN);

        let named = (rng.u16(..500) == 0).then_some(Backend::Npu);
        let op = Op::matmul(
            weight,
            region.operand(self.input, 0, m, spec.k),
            region.operand(self.input.product(), Y_AT, m, spec.n),
        );
        let report = match client.run(&[op.with(Options::default().backend(named))]) {
            Err(why) if named.is_some() && is_from_an_injection(&why) => return Ok(false),
            reports => reports?.remove(0),
        };
        let (error, tolerance) = match self.input {
            ElementType::I8 => {
                (reference::relative_error(&region.as_mut_slice::<i32>()[y], &expected), 0.0)
            }
            _ => (
                reference::relative_error(&region.as_mut_slice::<f32>()[y], &expected),
                Precision::Auto.tolerance(),
            ),
        };
        let is_right = error <= tolerance && named.is_none_or(|backend| backend == report.backend);
        ensure!(is_right, "error {error} for {m} rows of {spec}: {report:?}");
        Ok(true)
    }
}

impl LayerCase {
    fn load(client: &Client, rng: &mut Rng) -> Result<Self> {
        let sizes = Sizes {
            head: 64,
            heads: 2,
            kv_heads: 1,
            hidden: 96,
            context: 32,
            tokens: rng.usize(1..4),
        };
        let layer = known_layer::layer(client, sizes);
        let high = Options::default().precision(Precision::High);
        let [anywhere, on_npu] = [high, high.backend(Backend::Npu)].map(|it| layer.graph(it));
        let graphs = [client.prepare(&anywhere)?, client.prepare(&on_npu)?];
        Ok(Self { expected: known_layer::expected(&layer, &anywhere), layer, graphs })
    }

    /// As [`Case::check`].
    fn check(&mut self, rng: &mut Rng) -> Result<bool> {
        let is_named = rng.u16(..500) == 0;
        let report = match self.graphs[usize::from(is_named)].run(&self.layer.regions()) {
            Err(why) if is_named && is_from_an_injection(&why) => return Ok(false),
            report => report?,
        };
        let error = known_layer::error(&mut self.layer, &self.expected);
        ensure!(error <= Precision::High.tolerance(), "error {error} for a layer: {report:?}");
        Ok(true)
    }
}
