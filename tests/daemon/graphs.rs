//! Whole graphs: results, fusion, fallback, stopping and the commit point.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ork_client::Backend::{Cpu, Npu};
use ork_client::graph::DataType::{F32, I32};
use ork_client::graph::{Graph, Operator};
use ork_client::{
    Client, Control, ErrorKind, GraphReport, Options, Precision, PreparedGraph, Region, WeightSpec,
    WeightType,
};
use ork_daemon::{Config, Daemon};
use ork_driver_api::Fault;
use ork_tensor::{reference, synthetic};

use crate::fake::{Fake, LONG_M};
use crate::known_layer::{self, Sizes, error, expected};
use crate::support::{Known, assert_fails, backend_status, connect, cpu_daemon, eventually, on};

const SMALL: Sizes = Sizes { head: 64, heads: 4, kv_heads: 2, hidden: 320, context: 96, tokens: 1 };
const DOUBLE: Operator = Operator::Scale { factor: 2.0, offset: 0.0 };

fn high() -> Options {
    Options::default().precision(Precision::High)
}

fn products(report: &GraphReport) -> Vec<(ork_client::Backend, u64)> {
    let with_products = report.backends.iter().filter(|work| work.products > 0);
    with_products.map(|work| (work.backend, work.products)).collect()
}

#[test]
fn a_layer_is_seven_steps_and_right_for_token_after_token() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    for tokens in [1, 3, 32] {
        let mut layer = known_layer::layer(&client, Sizes { tokens, ..SMALL });
        let graph = layer.graph(high());
        let prepared = client.prepare(&graph).unwrap();
        for first in (0..).step_by(tokens).take(3) {
            layer.seek(first);
            let expected = expected(&layer, &graph);
            let report = prepared.run(&layer.regions()).unwrap();
            assert!(error(&mut layer, &expected) < Precision::High.tolerance());
            // Both norms, their gains, K's RoPE and the gate.
            assert_eq!((report.steps, report.fused, products(&report)), (7, 6, vec![(Cpu, 7)]));
            assert_eq!(report.backends[0].arithmetic, tokens as u64 * (442_368 + 2 * 256 * 96));
        }
    }
    let profile = client.status().unwrap().operators;
    let calls =
        |name| profile.iter().find(|it| it.operator == name && it.seconds > 0.0).unwrap().calls;
    assert_eq!(["matmul", "attention", "rope", "gate"].map(calls), [63, 9, 18, 9]);
}

#[test]
fn a_layer_gives_the_same_bits_on_any_number_of_threads() {
    let results = [1, 2, 5].map(|threads| {
        let daemon = cpu_daemon(&format!("cpu.threads = {threads}"));
        let client = connect(&daemon);
        let mut layer = known_layer::layer(&client, Sizes { tokens: 70, context: 1500, ..SMALL });
        layer.seek(1400);
        client.prepare(&layer.graph(Options::default())).unwrap().run(&layer.regions()).unwrap();
        layer.y.as_mut_slice::<u32>().to_vec()
    });
    assert!(results[0] == results[1] && results[0] == results[2]);
}

#[test]
fn a_named_npu_runs_the_products_and_the_cpu_the_rest() {
    let mut config: Config = toml::from_str("vulkan.enabled = false").unwrap();
    config.simulate = Some("rk3588".into());
    let daemon = Daemon::private(config).unwrap();
    let client = connect(&daemon);
    let mut layer = known_layer::layer(&client, Sizes { tokens: 8, ..SMALL });
    let graph = layer.graph(high().backend(Npu));
    let expected = expected(&layer, &graph);
    let report = client.prepare(&graph).unwrap().run(&layer.regions()).unwrap();
    assert!(error(&mut layer, &expected) < Precision::High.tolerance());
    // The NPU wants each X whole, so those three are stored.
    assert_eq!((products(&report), report.fused), (vec![(Npu, 7)], 3));
}

#[test]
fn a_fault_repeats_one_step_on_the_cpu_and_the_graph_goes_on() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    let known = Known::load(&client, WeightType::Q8_0, 32, 32, 1);
    let (mut x, mut y) = (client.region(128).unwrap(), client.region(128).unwrap());
    let values = synthetic::floats(32, 1);
    x.as_mut_slice().copy_from_slice(&values);
    // The source doubles X in place, so it would show if it ran again.
    let (mut graph, view) = (Graph::default(), x.view(F32, 0, &[32]));
    graph.add(DOUBLE, &[view], view);
    let product = graph.compute(Operator::Matmul(known.weight.product(high())), &[view], &[32]);
    graph.add(DOUBLE, &[product], y.view(F32, 0, &[32]));

    known.check(1, on(Npu));
    npu.testing.shut();
    npu.fail_next(|| Fault::Device("the job timed out".into()));
    let report = client.prepare(&graph).unwrap().run(&[&x, &y]).unwrap();
    assert_eq!((products(&report), backend_status(&client, Npu).fallbacks), (vec![(Cpu, 1)], 1));
    let expected = reference::matmul(&values, known.weight.spec(), &known.bytes);
    let expected = Vec::from_iter(expected.iter().map(|value| 4.0 * value));
    assert!(reference::relative_error(y.as_mut_slice::<f32>(), &expected) < 1e-4);
    npu.testing.open();
}

/// A product that the fake holds up, between two nodes that write the first float of the region.
fn held_up(client: &Client, known: &Known, commits: bool) -> (PreparedGraph, Region) {
    let mut region = client.region(4 * 64 * LONG_M).unwrap();
    region.as_mut_slice::<f32>()[..2].fill(1.0);
    let (first, second) = (region.view(F32, 0, &[1]), region.view(F32, 4, &[1]));
    let (mut graph, x) = (Graph::default(), region.view(F32, 8, &[32, LONG_M]));
    graph.add(DOUBLE, &[if commits { first } else { second }], first);
    graph.compute(Operator::Matmul(known.weight.product(on(Npu))), &[x], &[32, LONG_M]);
    graph.add(DOUBLE, &[first], first);
    (client.prepare(&graph).unwrap(), region)
}

#[test]
fn a_run_can_be_stopped_and_repeated_until_its_commit_point() {
    let (npu, daemon) = Fake::npu(None, "");
    let client = connect(&daemon);
    let (known, control) =
        (Known::load(&client, WeightType::Q8_0, 32, 32, 1), Control::new(&client).unwrap());
    for commits in [false, true] {
        let (graph, mut region) = held_up(&client, &known, commits);
        npu.long.shut();
        let report = thread::scope(|scope| {
            let run = scope.spawn(|| graph.run_with(&[&region], &control).unwrap());
            npu.long.await_arrival();
            assert_eq!(control.is_committed(), commits);
            control.stop();
            if commits {
                // Another client gets a turn only at a checkpoint, where the stop is seen too.
                Known::load(&connect(&daemon), WeightType::Q8_0, 32, 32, 1).check(1, on(Npu));
                npu.long.open();
            }
            run.join().unwrap()
        });
        npu.long.open();
        assert_eq!(report.stopped, !commits);
        if report.stopped {
            assert_eq!(region.as_mut_slice::<f32>()[0], 2.0);
            assert!(!graph.run_with(&[&region], &control).unwrap().stopped);
        }
        assert_eq!(region.as_mut_slice::<f32>()[0], 4.0);
    }
    assert_eq!((npu.cancellations.load(SeqCst), backend_status(&client, Npu).faults), (1, 0));
}

/// Many short nodes, or one long one, which would take hours.
fn endless(client: &Client, is_one_node: bool) -> (PreparedGraph, Region) {
    let region = client.region(1 << 20).unwrap();
    let (mut graph, mut x) = (Graph::default(), region.view(F32, 0, &[1 << 16]));
    (x.layout.sizes[1], x.layout.strides[1]) = (if is_one_node { 1 << 22 } else { 16 }, 0);
    let y = graph.temporary(F32, &[1, x.layout.sizes[1]]);
    for _ in 0..if is_one_node { 100 } else { 30_000 } {
        graph.add(Operator::SumRows, &[x], y);
    }
    (client.prepare(&graph).unwrap(), region)
}

#[test]
fn another_client_overtakes_a_long_graph_which_can_then_be_stopped() {
    let daemon = cpu_daemon("");
    let (client, other) = (connect(&daemon), connect(&daemon));
    let (known, control) =
        (Known::load(&other, WeightType::Q8_0, 32, 32, 1), Control::new(&client).unwrap());
    for is_one_node in [false, true] {
        let (graph, region) = endless(&client, is_one_node);
        thread::scope(|scope| {
            let run = scope.spawn(|| graph.run_with(&[&region], &control).unwrap());
            (0..20).for_each(|_| drop(known.check(1, Options::default())));
            control.stop();
            assert!(run.join().unwrap().stopped);
        });
    }
}

#[test]
fn a_long_graph_ends_when_its_client_leaves() {
    let daemon = cpu_daemon("");
    let (client, watcher) = (connect(&daemon), connect(&daemon));
    let (graph, region) = endless(&client, true);
    ork_client::set_interrupt_check(Some(Box::new(|| true)));
    assert_fails(graph.run(&[&region]), ErrorKind::Interrupted, "interrupted");
    ork_client::set_interrupt_check(None);
    drop((graph, region, client));
    eventually("the session has ended", || watcher.status().unwrap().clients.len() == 1);
}

#[test]
fn each_head_can_have_a_matrix_of_its_own() {
    let daemon = cpu_daemon("");
    let client = connect(&daemon);
    let spec = WeightSpec::stacked(WeightType::Q8_0, 3, 16, 32).unwrap();
    let bytes = synthetic::weight(spec, 1);
    let weight = client.load(spec, &bytes).unwrap();
    for tokens in [1, 5] {
        let values = synthetic::floats(32 * 6 * tokens, 2);
        let (mut x, mut y) =
            (client.region(4 * values.len()).unwrap(), client.region(2 * values.len()).unwrap());
        x.as_mut_slice().copy_from_slice(&values);
        let (mut graph, by_head) =
            (Graph::default(), x.view(F32, 0, &[32, 6, tokens]).transposed(1, 2));
        graph.add(
            Operator::Matmul(weight.product(high())),
            &[by_head],
            y.view(F32, 0, &[16, tokens, 6]),
        );
        client.prepare(&graph).unwrap().run(&[&x, &y]).unwrap();

        let matrices = Vec::from_iter(bytes.chunks(bytes.len() / 3));
        let one = WeightSpec::new(spec.ty, 16, 32).unwrap();
        let row = |head: usize, token: usize| {
            reference::matmul(&values[32 * (6 * token + head)..][..32], one, matrices[head / 2])
        };
        let expected = Vec::from_iter((0..6 * tokens).flat_map(|it| row(it / tokens, it % tokens)));
        assert!(reference::relative_error(y.as_mut_slice::<f32>(), &expected) < 1e-4);
    }
}

#[test]
fn of_rows_that_are_scattered_to_one_place_the_last_wins() {
    let daemon = cpu_daemon("cpu.threads = 4");
    let client = connect(&daemon);
    let (rows, width) = (512, 2048);
    let [mut x, mut ids, mut y] =
        [rows * width, rows, 2 * width].map(|it| client.region(4 * it).unwrap());
    x.as_mut_slice::<f32>().chunks_mut(width).zip(0u16..).for_each(|(row, it)| row.fill(it.into()));
    ids.as_mut_slice::<i32>().iter_mut().zip(0..).for_each(|(id, row)| *id = row % 2);
    let (mut graph, inputs) =
        (Graph::default(), [x.view(F32, 0, &[width, rows]), ids.view(I32, 0, &[rows])]);
    graph.add(Operator::Scatter, &inputs, y.view(F32, 0, &[width, 2]));
    let graph = client.prepare(&graph).unwrap();
    for _ in 0..20 {
        graph.run(&[&x, &ids, &y]).unwrap();
        assert_eq!(y.as_mut_slice::<f32>(), [[510.0; 2048], [511.0; 2048]].as_flattened());
    }
}
