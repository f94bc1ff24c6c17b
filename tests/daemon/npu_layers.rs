//! Prompts on both simulated kernels: bands, attention, faults in the middle, and the timeline.

use std::thread;
use std::time::Duration;

use ork_client::Backend::{Cpu, Npu};
use ork_client::graph::{Graph, Operator};
use ork_client::{BackendState, GraphReport, Options, Precision};
use ork_npu_sim::{Board, Injection, Profile};
use ork_tensor::synthetic;

use crate::known_layer::{self, Layer, Sizes, error, expected};
use crate::npu::{Rig, on_both_kernels, on_npu};
use crate::support::eventually;

const SMALL: Sizes =
    Sizes { head: 64, heads: 4, kv_heads: 2, hidden: 320, context: 320, tokens: 40 };
/// Four products in a row each round to 8 bits.
const TOLERANCE: f64 = 0.04;

pub fn tactic(report: &GraphReport, name: &str) -> u64 {
    report.backends.iter().filter_map(|work| work.tactics.get(name)).sum()
}

pub fn products_on_npu(report: &GraphReport) -> u64 {
    report.backends.iter().filter(|work| work.backend == Npu).map(|work| work.products).sum()
}

pub fn declines(rig: &Rig) -> Vec<String> {
    rig.npu().declines.into_iter().map(|decline| decline.clause).collect()
}

fn run_checked(rig: &Rig, layer: &mut Layer, graph: &Graph, expected: &[f64]) -> GraphReport {
    let report = rig.client.prepare(graph).unwrap().run(&layer.regions()).unwrap();
    let error = error(layer, expected);
    assert!(error < TOLERANCE, "{error} for {:?}", layer.sizes);
    report
}

fn run_layer(rig: &Rig, sizes: Sizes, options: Options) -> GraphReport {
    let mut layer = known_layer::layer(&rig.client, sizes);
    let graph = layer.graph(options);
    let expected = expected(&layer, &graph);
    run_checked(rig, &mut layer, &graph, &expected)
}

#[test]
fn from_32_tokens_on_a_layer_runs_in_bands_with_attention_on_the_npu() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        for tokens in [31, 32, 129, 301] {
            let report = run_layer(&rig, Sizes { tokens, ..SMALL }, on_npu());
            let paths = (report.banded_steps, tactic(&report, "npu-attention"), report.fused);
            // What the CPU fuses, and the results of Q, K, V, gate, up and both outputs.
            assert_eq!(paths, if tokens < 32 { (0, 0, 3) } else { (6, 1, 6 + 7) }, "{tokens}");
            assert_eq!(products_on_npu(&report), 7);
        }
        assert!(declines(&rig).contains(&"attention-few-tokens".into()));

        let report = run_layer(&rig, SMALL, on_npu().precision(Precision::High));
        assert_eq!((report.banded_steps, tactic(&report, "npu-attention")), (0, 1));
        assert!(declines(&rig).contains(&"band-precision".into()));
        assert_eq!(
            tactic(&run_layer(&rig, SMALL, Options::default().backend(Cpu)), "npu-attention"),
            0
        );
        rig.finish();
    });
}

#[test]
fn unasked_attention_goes_where_it_is_modelled_to_be_quicker() {
    let rig = Rig::plain(Board::new(Profile::Rk3588));
    eventually("the NPU is ready", || rig.npu().state == BackendState::Ready);
    let [short, long] = [(32, 32), (512, 512)].map(|(tokens, context)| {
        run_layer(&rig, Sizes { tokens, context, head: 128, ..SMALL }, Options::default())
    });
    assert_eq!([short, long].map(|report| tactic(&report, "npu-attention")), [0, 1]);
    rig.finish();
}

#[test]
fn small_products_join_a_large_one_of_the_same_x_on_the_npu() {
    let rig = Rig::plain(Board::new(Profile::Rk3588));
    let sizes = Sizes { heads: 16, kv_heads: 1, hidden: 1024, tokens: 128, ..SMALL };
    let mut layer = known_layer::layer(&rig.client, sizes);
    let graph = layer.graph(Options::default());
    let expected = expected(&layer, &graph);
    eventually("the copies are built", || {
        run_checked(&rig, &mut layer, &graph, &expected).banded_steps == 6
    });
    let alone = layer.weights[1]
        .matmul_with(&synthetic::floats(128 * 1024, 1), Options::default())
        .unwrap();
    assert_eq!(alone.report.backend, Cpu);
    drop(layer);
    rig.finish();
}

#[test]
fn the_timeline_overlaps_bands_and_does_not_depend_on_this_machine() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let modelled =
            |tokens, options| run_layer(&rig, Sizes { tokens, ..SMALL }, options).modelled.unwrap();
        let (bands, cpu) =
            (modelled(256, on_npu()), modelled(256, Options::default().backend(Cpu)));
        // On mainline, a sync's cost depends on which buffer a job happens to get.
        assert!(
            bands.tokens == 256
                && (rig.board.profile().is_rocket() || bands == modelled(256, on_npu()))
        );
        assert!(bands.npu_seconds.max(bands.host_seconds) < bands.seconds);
        let overlap = bands.npu_seconds + bands.host_seconds - bands.seconds;
        assert!(overlap > bands.npu_seconds.min(bands.host_seconds) / 3.0, "{bands:?}");
        assert_eq!((cpu.npu_seconds, cpu.host_seconds), (0.0, cpu.seconds));
        rig.finish();
    });
}

/// Injects a fault into each of a layer's jobs in turn. Returns how many jobs there were.
fn survives_in_each_job(profile: Profile, tokens: usize, fault: Injection) -> u64 {
    let in_job = |job| {
        let rig = Rig::favouring(Board::new(profile), "npu.cores = 1");
        let mut layer = known_layer::layer(&rig.client, Sizes { tokens, ..SMALL });
        // Products that name the NPU would fail with it, but they wait for their copies.
        let (named, mut graph) = (layer.graph(on_npu()), layer.graph(Options::default()));
        let is_attention =
            |node: &&mut ork_client::graph::Node| matches!(node.operator, Operator::Attention(_));
        if let Operator::Attention(attention) =
            &mut graph.nodes.iter_mut().find(is_attention).unwrap().operator
        {
            attention.backend = Some(Npu);
        }
        rig.client.prepare(&named).unwrap().run(&layer.regions()).unwrap();
        // Or a job that writes nothing would leave the right results behind.
        layer.x.as_mut_slice::<f32>().reverse();
        let expected = expected(&layer, &graph);

        rig.board.inject_after(job, fault);
        let report = run_checked(&rig, &mut layer, &graph, &expected);
        let (is_whole, npu) =
            (products_on_npu(&report) + tactic(&report, "npu-attention") == 8, rig.npu());
        assert_eq!(
            (npu.faults > 0, npu.fallbacks > 0),
            (!is_whole, !is_whole),
            "{fault:?} in job {job}"
        );
        rig.board.heal();
        drop(layer);
        rig.finish();
        !is_whole
    };
    (0..).take_while(|&job| in_job(job)).count() as u64
}

#[test]
fn any_fault_in_any_job_of_a_layer_still_gives_the_right_result() {
    use Injection::*;
    let late = LateWrite(Duration::from_secs(600));
    thread::scope(|scope| {
        for profile in [Profile::Rk3588, Profile::Rk3588Rocket] {
            let stall = (!profile.is_rocket()).then_some(Stall);
            for fault in [Timeout, BystanderReset, late, NothingWritten, WrongAnswer, Dead]
                .into_iter()
                .chain(stall)
            {
                // Four steps of products, and the two of attention.
                scope.spawn(move || {
                    assert_eq!(survives_in_each_job(profile, 32, fault), 6, "{fault:?}")
                });
            }
        }
    });
}

#[test]
fn so_does_a_fault_while_another_band_is_on_the_npu() {
    on_both_kernels(|board| {
        for fault in [Injection::Timeout, Injection::WrongAnswer] {
            assert_eq!(survives_in_each_job(board.profile(), 130, fault), 2 * 4 + 2);
        }
    });
}

#[test]
fn without_memory_for_bands_the_npu_still_runs_whole_products() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let wide = Sizes { hidden: 16384, ..SMALL };
        let mut short = known_layer::layer(&rig.client, Sizes { tokens: 1, ..wide });
        let graph = short.graph(on_npu());
        let right = expected(&short, &graph);
        run_checked(&rig, &mut short, &graph, &right);

        rig.board.inject(Injection::Fragmented { largest: 1 << 20 });
        let report = run_layer(&rig, Sizes { tokens: 64, ..wide }, on_npu());
        assert!(products_on_npu(&report) == 7 && report.banded_steps < 6, "{report:?}");
        assert!(declines(&rig).contains(&"no-memory".into()) && rig.npu().faults == 0);
        drop(short);
        rig.finish();
    });
}
