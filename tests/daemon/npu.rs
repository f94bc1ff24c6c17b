//! The NPU through the daemon, on both simulated kernels: a rig, and products that go right.

use std::sync::Arc;

use ork_client::{Backend, BackendStatus, Client, Op, Options, TestOutcome, WeightType};
use ork_daemon::{Config, Daemon, Devices};
use ork_npu::Npu;
use ork_npu_sim::{Board, Injection, Profile};
use ork_tensor::{ElementType, Precision, reference, synthetic};

use crate::favoured::Favoured;
use crate::support::{Known, backend_status, connect, eventually};

/// A daemon on a simulated board, and a client.
pub struct Rig {
    pub client: Client,
    pub daemon: Daemon,
    pub board: Arc<Board>,
}

impl Rig {
    /// Every request that can run on the NPU will.
    pub fn favouring(board: Arc<Board>, config: &str) -> Self {
        let config: Config = toml::from_str(config).unwrap();
        let (kernel, npu) = (board.clone(), config.npu.clone());
        let open = move || Ok(Arc::new(Favoured(Npu::open(kernel.clone(), &npu, None)?)) as _);
        let devices = Devices::none().simulating(board.clone(), &config.npu);
        Self::start(board, devices.with(Backend::Npu, open), config)
    }

    /// As `--simulate` makes it.
    pub fn plain(board: Arc<Board>) -> Self {
        let config = Config::default();
        Self::start(board.clone(), Devices::none().simulating(board, &config.npu), config)
    }

    fn start(board: Arc<Board>, devices: Devices, config: Config) -> Self {
        let daemon = Daemon::private_on(devices, config).unwrap();
        Self { client: connect(&daemon), daemon, board }
    }

    pub fn npu(&self) -> BackendStatus {
        backend_status(&self.client, Backend::Npu)
    }

    /// Stops the daemon, and checks that the board never saw anything that would harm it.
    pub fn finish(self) {
        let Self { client, daemon, board } = self;
        drop((client, daemon));
        board.assert_clean();
    }
}

/// Runs a test on the vendor's kernel and on mainline, side by side.
pub fn on_both_kernels(test: impl Fn(Arc<Board>) + Sync) {
    let test = &test;
    std::thread::scope(|scope| {
        for profile in [Profile::Rk3588, Profile::Rk3588Rocket] {
            let thread = std::thread::Builder::new().name(profile.to_string());
            thread.spawn_scoped(scope, move || test(Board::new(profile))).unwrap();
        }
    });
}

pub fn on_npu() -> Options {
    Options::default().backend(Backend::Npu)
}

fn in_fp16() -> Options {
    on_npu().precision(Precision::High)
}

/// Checks an fp16 product to the tolerance of `high`, and returns its tactic.
fn check_fp16(client: &Client, [m, k, n]: [usize; 3]) -> String {
    let (known, x) = (Known::load(client, WeightType::F16, n, k, 1), synthetic::floats(m * k, 2));
    let y = known.weight.matmul_with(&x, in_fp16()).unwrap();
    let last = m.saturating_sub(16);
    let expected = reference::matmul(&x[last * k..], known.weight.spec(), &known.bytes);
    assert!(reference::relative_error(&y.values[last * n..], &expected) < 2e-3, "{m}x{k}x{n}");
    assert!(y.values.iter().all(|value| value.is_finite()) && y.report.simulated);
    y.report.tactic.into()
}

#[test]
fn shapes_that_broke_other_runtimes_are_right() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        assert_eq!(check_fp16(&rig.client, [1, 32, 16]), "full-k");
        for m in [128, 144, 176] {
            assert_eq!(check_fp16(&rig.client, [m, 1024, 16]), "full-k");
        }
        assert_eq!(check_fp16(&rig.client, [1024, 2560, 1024]), "k-split");
        let int8 = [[144, 672, 32], [192, 160, 32], [240, 544, 32], [8, 6144, 256], [2, 31, 8224]];
        for [m, k, n] in int8 {
            let report = Known::load(&rig.client, WeightType::I8, n, k, 1).check(m, on_npu());
            assert_eq!(report.tactic, "k-split");
        }
        assert_eq!(rig.npu().faults, 0);
        rig.finish();
    });
}

#[test]
fn clients_of_different_types_take_turns() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        std::thread::scope(|scope| {
            for (ty, m, options) in
                [(WeightType::F16, 4, in_fp16()), (WeightType::I8, 512, on_npu())]
            {
                let client = connect(&rig.daemon);
                scope.spawn(move || {
                    let known = Known::load(&client, ty, 96, 256, 1);
                    (0..12).for_each(|_| drop(known.check(m, options)));
                });
            }
        });
        assert_eq!((rig.npu().ops, rig.npu().faults), (24, 0));
        rig.finish();
    });
}

#[test]
fn one_region_serves_inputs_a_b_a_whatever_its_kind() {
    // The operands fill most of the region, or it would not be imported.
    const Y: usize = 1 << 14;
    let (m, k, n) = (32, 512, 64);
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let known = Known::load(&rig.client, WeightType::I8, n, k, 1);
        let in_place = || rig.npu().facts["outputs_in_place"].parse::<usize>().unwrap();
        for is_dma_buf in [false, true] {
            let mut region = match is_dma_buf {
                true => rig.client.register(ork_npu_sim::dma_buf(2 * Y).unwrap()).unwrap(),
                false => rig.client.region(2 * Y).unwrap(),
            };
            let before = in_place();
            // The CPU's turn shows that neither device sees what the other left in a cache.
            for (seed, backend) in
                [(1, Backend::Npu), (2, Backend::Npu), (3, Backend::Cpu), (1, Backend::Npu)]
            {
                let x = synthetic::integers(m * k, seed);
                region.as_mut_slice()[..m * k].copy_from_slice(&x);
                let op = Op::matmul(
                    &known.weight,
                    region.matrix::<i8>(0, m, k),
                    region.matrix::<i32>(Y, m, n),
                );
                rig.client.run(&[op.with(Options::default().backend(backend))]).unwrap();
                let y = &region.as_mut_slice::<i32>()[Y / 4..][..m * n];
                let expected = reference::matmul(&x, known.weight.spec(), &known.bytes);
                assert_eq!(reference::relative_error(y, &expected), 0.0);
            }
            let can_import = is_dma_buf && !rig.board.profile().is_rocket();
            assert_eq!(in_place() - before, if can_import { 3 } else { 0 });
            let mapped = rig.board.counters().live_bytes - usize::from(can_import) * 2 * Y;
            drop(region);
            eventually("the import is released", || rig.board.counters().live_bytes == mapped);
        }
        drop(known);
        rig.finish();
    });
}

#[test]
fn a_model_larger_than_the_budget_keeps_its_first_copies() {
    on_both_kernels(|board| {
        let rig = Rig::favouring(board, "[npu]\nmemory = '3 MiB'");
        let model: Vec<Known> = (0..8)
            .map(|seed| Known::load(&rig.client, WeightType::Q8_0, 768, 1024, seed))
            .collect();
        let pass = || {
            model
                .iter()
                .for_each(|known| assert_eq!(known.check(4, on_npu()).backend, Backend::Npu))
        };
        pass();
        let (copies, creates) = (rig.npu().copy_bytes, rig.board.counters().creates);
        assert!((2 << 20..3 << 20).contains(&copies), "{copies}");
        (0..3).for_each(|_| pass());
        assert_eq!((rig.npu().copy_bytes, rig.board.counters().creates), (copies, creates));
        assert!(rig.npu().declines.iter().any(|decline| decline.clause == "copy-budget"));
        drop(model);
        rig.finish();
    });
}

#[test]
fn a_small_fragmented_window_still_serves_a_large_model() {
    on_both_kernels(|board| {
        board.inject(Injection::WindowTaken { free: 64 << 20 });
        board.inject(Injection::Fragmented { largest: 8 << 20 });
        let rig = Rig::favouring(board, "");
        let model: Vec<Known> = (0..10)
            .map(|seed| Known::load(&rig.client, WeightType::I8, 2560, 4096, seed))
            .collect();
        for known in &model {
            assert_eq!(known.check(1, on_npu()).tactic, "full-k");
        }
        let npu = rig.npu();
        assert!((20 << 20..64 << 20).contains(&npu.copy_bytes) && npu.faults == 0, "{npu:?}");
        assert!(npu.declines.iter().any(|decline| decline.clause == "copy-failed"));
        drop(model);
        rig.finish();
    });
}

#[test]
fn the_report_for_a_boards_owner_has_the_system_the_steps_and_the_timings() {
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let reports = rig.client.self_test().unwrap();
        let report = reports.iter().find(|report| report.backend == Backend::Npu).unwrap();
        assert!(report.outcome == TestOutcome::Passed && report.simulated, "{report:?}");
        assert!(
            report
                .steps
                .iter()
                .any(|step| step.name == "benchmark" && step.outcome == TestOutcome::Passed)
        );
        for fact in ["soc", "kernel", "driver", "modelled_device_us i8 512x2048x2048"] {
            assert!(report.facts.contains_key(fact), "{fact}");
        }
        assert!(report.facts.keys().any(|fact| fact.ends_with("npu_clock_mhz")));

        let spec = ork_tensor::WeightSpec::new(WeightType::I8, 2048, 2048).unwrap();
        let plans = rig.client.explain(spec, 512, ElementType::I8, Precision::Auto).unwrap();
        let plan = plans.candidates.iter().find(|plan| plan.backend == Backend::Npu).unwrap();
        assert_eq!([&plan.facts["submits"], &plan.facts["host_accumulation_bytes"]], ["1", "0"]);
        rig.finish();
    });
}
