//! Whole graphs in the device's own memory: the choice, the mirrors, and failures.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use fastrand::Rng;
use ork_client::Backend::{Cpu, Vulkan as Gpu};
use ork_client::graph::DataType::F32;
use ork_client::graph::{Graph, Node, Operator};
use ork_client::{BackendState, Client, GraphReport, Options, Precision, PreparedGraph, f16};
use ork_daemon::{Daemon, Devices};
use ork_vulkan::{Transfer, Vulkan, VulkanConfig};

use super::paced::Paced;
use super::{has_llvmpipe, llvmpipe, once, with_faulty_fences};
use crate::hard_numbers::{known_cases, row_limit};
use crate::known_layer::{self, Layer, Sizes, error, expected};
use crate::random_prompts::{Kind, Prompt, weights};
use crate::support::{backend_status, connect, daemon_on, eventually, on};

const SIZES: Sizes = Sizes { head: 64, heads: 4, kv_heads: 2, hidden: 320, context: 96, tokens: 1 };
/// Each graph has shaders of its own to compile.
const SEEDS: u64 = 15;
/// A layer's weights take a little under this on the device.
const LAYER_BYTES: usize = 900 << 10;

fn daemon(time: Duration, capacity: usize) -> Option<(Daemon, Client)> {
    daemon_with(Transfer::Auto, time, capacity)
}

fn daemon_with(transfer: Transfer, time: Duration, capacity: usize) -> Option<(Daemon, Client)> {
    let open = move || {
        let vulkan = Vulkan::open(&VulkanConfig { transfer, ..llvmpipe() }, None)?;
        Ok(Arc::new(Paced { vulkan, time, capacity }) as _)
    };
    let daemon = has_llvmpipe().then(|| daemon_on(Devices::none().with(Gpu, open), ""))?;
    let client = connect(&daemon);
    once(&client, BackendState::Ready);
    Some((daemon, client))
}

fn fast_gpu() -> Option<(Daemon, Client)> {
    daemon(Duration::ZERO, usize::MAX)
}

fn high() -> Options {
    Options::default().precision(Precision::High)
}

/// A layer's graph, with one set of options.
struct Way(Graph, PreparedGraph);

impl Way {
    fn new(client: &Client, layer: &Layer, options: Options) -> Self {
        let graph = layer.graph(options);
        let prepared = client.prepare(&graph).unwrap();
        Self(graph, prepared)
    }

    /// Attention reads only the first cells of the cache, as it does in llama.cpp.
    fn within(client: &Client, layer: &Layer, cells: usize) -> Self {
        let mut graph = layer.graph(on(Gpu));
        let is_attention = |node: &&mut Node| matches!(node.operator, Operator::Attention(_));
        let inputs = &mut graph.nodes.iter_mut().find(is_attention).unwrap().inputs;
        for (input, axis) in [(1, 1), (2, 1), (3, 0)] {
            inputs[input] = inputs[input].part(axis, 0..cells);
        }
        let prepared = client.prepare(&graph).unwrap();
        Self(graph, prepared)
    }

    /// The reference reads the client's cache, so this shows if the device's differs from that.
    #[track_caller]
    fn check(&self, layer: &mut Layer, position: i32) -> GraphReport {
        layer.x.as_mut_slice::<f32>().rotate_left(7);
        layer.seek(position);
        let expected = expected(layer, &self.0);
        let report = self.1.run(&layer.regions()).unwrap();
        let error = error(layer, &expected);
        assert!(error < Precision::High.tolerance(), "{error} at {position}: {report:?}");
        report
    }
}

fn declines(client: &Client) -> Vec<String> {
    backend_status(client, Gpu).declines.into_iter().map(|decline| decline.clause).collect()
}

#[test]
fn the_cache_stays_right_whoever_writes_it() {
    let Some((_daemon, client)) = daemon(Duration::from_secs(1), usize::MAX) else { return };
    for (tokens, tactic) in [(1, "gemv"), (3, "gemv"), (17, "coopmat")] {
        let mut layer = known_layer::layer(&client, Sizes { tokens, ..SIZES });
        let [gpu, other, cpu] = [on(Gpu), high().backend(Gpu), high().backend(Cpu)]
            .map(|it| Way::new(&client, &layer, it));
        let mut positions = (0..).step_by(tokens);
        let mut next = |way: &Way, layer: &mut Layer| way.check(layer, positions.next().unwrap());
        let report = next(&gpu, &mut layer);
        assert_eq!((report.steps, report.offloaded_steps), (7, 7));
        assert_eq!(
            report.backends[0].tactics,
            [(tactic.into(), 7), ("vulkan-attention".into(), 1)].into()
        );
        assert_eq!(next(&cpu, &mut layer).offloaded_steps, 0);
        assert_eq!(next(&other, &mut layer).offloaded_steps, 7);
        layer.cache.as_mut_slice::<f16>().iter_mut().for_each(|value| *value = -*value);
        assert_eq!(next(&gpu, &mut layer).offloaded_steps, 7);
    }
}

#[test]
fn on_shared_memory_only_the_cells_in_use_are_mirrored() {
    const CELL_BYTES: usize = 2 * 2 * SIZES.kv_heads * SIZES.head;
    let Some((_daemon, client)) = fast_gpu() else { return };
    let mut layer = known_layer::layer(&client, Sizes { context: 16_384, ..SIZES });
    let [short, middling, long] = [32, 2048, 4096].map(|cells| Way::within(&client, &layer, cells));
    let mut bytes_after = |way: &Way, position| {
        assert_eq!(way.check(&mut layer, position).offloaded_steps, 7);
        backend_status(&client, Gpu).copy_bytes
    };
    let least = bytes_after(&short, 0);
    assert!(least < LAYER_BYTES + 1024 * CELL_BYTES, "{least}");
    bytes_after(&middling, 1);
    let most = bytes_after(&long, 2);
    assert!((4000..5000).contains(&((most - least) / CELL_BYTES)), "{least}, {most}");
    // The short graph now shares the long one's mirror, but does not store a row that far in.
    for (way, position) in [(&short, 3), (&long, 60), (&short, 50), (&short, 9000), (&long, 61)] {
        assert!(bytes_after(way, position) <= most);
    }
}

#[test]
fn with_memory_of_its_own_the_gpu_sends_every_new_row_back() {
    let Some((_daemon, client)) = daemon_with(Transfer::Staged, Duration::ZERO, usize::MAX) else {
        return;
    };
    // The longer prompt has enough rows to be sent while attention runs.
    for tokens in [1, 260] {
        let sizes = Sizes { head: 128, heads: 2, hidden: 64, context: 264, tokens, ..SIZES };
        let mut layer = known_layer::layer(&client, sizes);
        assert_eq!(Way::new(&client, &layer, on(Gpu)).check(&mut layer, 3).offloaded_steps, 7);
        let from_gpu =
            Vec::from_iter(layer.cache.as_mut_slice::<f16>().iter().map(|it| it.to_f32()));
        client.prepare(&layer.graph(high().backend(Cpu))).unwrap().run(&layer.regions()).unwrap();
        let cache = layer.cache.as_mut_slice::<f16>();
        assert!(cache.iter().zip(from_gpu).all(|(cpu, gpu)| (cpu.to_f32() - gpu).abs() < 0.02));
    }
}

#[test]
fn a_tracked_region_is_sent_again_only_where_it_has_changed() {
    let Some((_daemon, client)) = fast_gpu() else { return };
    let layer = known_layer::layer(&client, SIZES);
    let (mut x, mut y) = (client.region(4 * 256).unwrap(), client.region(4 * 256).unwrap());
    x.track_changes();
    let (mut graph, view) = (Graph::default(), x.view(F32, 0, &[256]));
    graph.add(Operator::Copy, &[view], y.view(F32, 0, &[256]));
    graph.compute(Operator::Matmul(layer.weights[0].product(on(Gpu))), &[view], &[256]);
    let graph = client.prepare(&graph).unwrap();
    graph.run(&[&x, &y]).unwrap();

    // SAFETY: no run is under way.
    unsafe { x.as_ptr().cast::<[f32; 3]>().write([1.0, 2.0, 3.0]) };
    x.note_change(4..8);
    graph.run(&[&x, &y]).unwrap();
    assert_eq!(y.as_mut_slice::<f32>()[..3], [0.0, 2.0, 0.0]);
}

#[test]
fn unasked_a_fast_gpu_gets_all_a_small_one_the_first_steps_and_a_slow_one_none() {
    for (time, capacity, steps, clause) in [
        (Duration::ZERO, usize::MAX, 7..8, None),
        (Duration::ZERO, LAYER_BYTES / 4 * 3, 1..7, Some("graph-memory")),
        (Duration::from_secs(1), usize::MAX, 0..1, Some("graph-slower")),
    ] {
        let Some((_daemon, client)) = daemon(time, capacity) else { return };
        let mut layer = known_layer::layer(&client, SIZES);
        let (way, mut positions) = (Way::new(&client, &layer, high()), (0..96).cycle());
        let mut is_settled =
            || steps.contains(&way.check(&mut layer, positions.next().unwrap()).offloaded_steps);
        eventually("the GPU has its share", &mut is_settled);
        assert!(is_settled() && is_settled());
        assert!(clause.is_none_or(|clause| declines(&client).iter().any(|it| it == clause)));
        assert!(backend_status(&client, Gpu).copy_bytes <= capacity.saturating_add(capacity / 4));
    }
}

#[test]
fn a_device_that_is_lost_at_any_fence_loses_no_token() {
    with_faulty_fences(
        "vulkan::graphs::a_device_that_is_lost_at_any_fence_loses_no_token",
        |trigger| {
            let (daemon, client) = fast_gpu().unwrap();
            let mut layer = known_layer::layer(&client, SIZES);
            let mut positions = (0..96).cycle();
            let mut is_offloaded = |way: &Way, layer: &mut Layer| {
                way.check(layer, positions.next().unwrap()).offloaded_steps == 7
            };
            let way = Way::new(&client, &layer, high());
            eventually("the GPU has the graph", || is_offloaded(&way, &mut layer));
            fs::write(&trigger, "").unwrap();
            assert_eq!([(); 2].map(|()| is_offloaded(&way, &mut layer)), [true, false]);
            eventually("it is back", || is_offloaded(&way, &mut layer));

            // A session's first run clears an arena, and then submits. Either may be the one that fails.
            for uses_up_a_fence in [false, true] {
                let newcomer = connect(&daemon);
                let mut own = known_layer::layer(&newcomer, SIZES);
                fs::write(&trigger, "").unwrap();
                assert!(!uses_up_a_fence || is_offloaded(&way, &mut layer));
                assert!(!is_offloaded(&Way::new(&newcomer, &own, high()), &mut own));
                eventually("it is back", || is_offloaded(&way, &mut layer));
            }
            assert_eq!(backend_status(&client, Gpu).fallbacks, 3);
        },
    );
}

#[test]
fn two_clients_take_turns() {
    let Some((daemon, _)) = fast_gpu() else { return };
    thread::scope(|scope| {
        for first in [0, 40] {
            let client = connect(&daemon);
            scope.spawn(move || {
                let mut layer = known_layer::layer(&client, SIZES);
                let way = Way::new(&client, &layer, on(Gpu));
                (first..first + 12)
                    .for_each(|at| assert_eq!(way.check(&mut layer, at).offloaded_steps, 7));
            });
        }
    });
}

#[test]
fn a_row_that_rounding_may_have_spoiled_sends_the_steps_to_the_host() {
    let Some((_daemon, client)) = fast_gpu() else { return };
    let mut declined = 0;
    for (name, case) in known_cases([64, 128]) {
        let (weight, rows) =
            (client.load(case.spec, &case.weight).unwrap(), case.x.len() / case.spec.k);
        let (mut x, mut y) = (
            client.region(4 * case.x.len()).unwrap(),
            client.region(4 * rows * case.spec.n).unwrap(),
        );
        x.as_mut_slice().copy_from_slice(&case.x);
        for precision in [Precision::Auto, Precision::High] {
            let (mut graph, product) =
                (Graph::default(), weight.product(on(Gpu).precision(precision)));
            let [input, output] = [(&x, case.spec.k), (&y, case.spec.n)]
                .map(|(it, len)| it.view(F32, 0, &[len, rows]));
            graph.add(Operator::Matmul(product), &[input], output);
            let report = client.prepare(&graph).unwrap().run(&[&x, &y]).unwrap();
            let worst = case.errors(y.as_mut_slice()).into_iter().fold(0.0, f64::max);
            assert!(worst < row_limit(precision, case.spec.ty), "{name} at {precision}: {worst}");
            declined += usize::from(report.offloaded_steps == 0);
        }
    }
    assert!((1..22).contains(&declined) && declines(&client).contains(&"unsuited".into()));
}

#[test]
fn a_random_graph_gives_the_rows_that_the_cpu_does() {
    let Some((_daemon, client)) = fast_gpu() else { return };
    let (weights, mut whole) = (weights(&client), 0);
    for (seed, tokens) in (0..SEEDS).zip([1, 3, 21].into_iter().cycle()) {
        let kind = Kind { rng: Rng::with_seed(seed), tokens, has_outliers: false };
        let [mut gpu, mut cpu] =
            [Gpu, Cpu].map(|it| Prompt::new(&client, &weights, on(it), kind.clone()));
        for node in &mut cpu.graph.nodes {
            if let Operator::Matmul(product) = &mut node.operator {
                product.precision = Precision::High;
            }
        }
        let report = gpu.run(&client, &gpu.graph);
        cpu.run(&client, &cpu.graph);
        gpu.by_token.compare(&mut cpu.by_token, 0.01, seed);
        gpu.shared.compare(&mut cpu.shared, 0.01, seed);
        whole += u64::from(report.offloaded_steps == report.steps);
    }
    assert!(whole > SEEDS / 2, "only {whole} of {SEEDS} ran whole");
}
