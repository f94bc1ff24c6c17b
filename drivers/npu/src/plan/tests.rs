use std::ops::Range;

use fastrand::Rng;
use ork_driver_api::Residency;
use ork_tensor::{OpKind, WeightSpec, WeightType};

use super::*;
use crate::KernelDriver::{Rknpu, Rocket};
use crate::program::{Dialect, Matmul, Program};

const POW2: Gate = Gate { powers_of_two: true, extended: 0 };
const EXTENDED: Gate = Gate { powers_of_two: true, extended: 0b1111 };

fn modes(driver: KernelDriver, gate: Gate, cores: usize) -> Modes {
    let each = FormatModes { cores, chains: true, in_place: false, wide: true };
    Modes { gate, int8: each, fp16: each, ..Modes::cautious(driver) }
}

fn vendor_depth(arithmetic: Arithmetic, gate: Gate, k: usize) -> Depth {
    Recipe::new(arithmetic, &modes(Rknpu, gate, 1)).depth(k)
}

fn published(driver: KernelDriver) -> Model {
    Model::published(driver, if driver == Rknpu { 1e9 } else { 2e8 })
}

fn estimate(ty: WeightType, [m, k, n]: [usize; 3], modes: Modes) -> Estimate {
    let input = if ty == WeightType::I8 { ElementType::I8 } else { ElementType::F32 };
    let weight = WeightSpec::new(ty, n, k).unwrap();
    let shape = Shape::new(OpKind::Matmul, weight, m, input, Precision::Auto);
    let model = published(modes.driver);
    Estimate::new(&shape, Residency::Resident, &modes, &model, Limits::roomy(0.03))
}

#[test]
fn rows_per_task_are_those_proven_on_boards() {
    let rows = |arithmetic, k| vendor_depth(arithmetic, EXTENDED, k).tile_rows(k);
    let int8 = [512, 1024, 1536, 2048, 2560, 3072, 3584, 4096, 256, 672, 768];
    assert_eq!(
        int8.map(|k| rows(Arithmetic::Exact, k)),
        [640, 320, 192, 128, 64, 64, 64, 64, 128, 46, 42]
    );
    assert_eq!([256, 512, 1024, 768].map(|k| rows(Arithmetic::Half, k)), [640, 320, 128, 21]);
}

#[test]
fn the_gate_decides_how_k_is_cut() {
    use Arithmetic::{Exact, Half};
    let cases: &[(_, _, _, &[usize], _)] = &[
        (Exact, POW2, 4096, &[4096], None),
        (Half, POW2, 1024, &[1024], None),
        (Exact, EXTENDED, 3584, &[3584], None),
        (Exact, POW2, 1536, &[1024, 512], Some("k-not-a-power-of-two")),
        (Exact, POW2, 6144, &[4096, 2048], Some("k-not-a-power-of-two")),
        (Exact, POW2, 896, &[1024], Some("k-not-a-power-of-two")),
        (Exact, POW2, 8192, &[4096, 4096], Some("k-over-full-k-limit")),
        (Half, EXTENDED, 2048, &[1024, 1024], Some("k-over-full-k-limit")),
        (Half, EXTENDED, 2560, &[1024, 1024, 512], Some("k-not-a-power-of-two")),
        (Exact, Gate::CLOSED, 4096, &[1024; 4], Some("full-k-off")),
    ];
    for &(arithmetic, gate, k, widths, refusal) in cases {
        let depth = vendor_depth(arithmetic, gate, k);
        let cut: Vec<usize> = depth.slices.iter().map(Range::len).collect();
        assert_eq!((&cut[..], depth.refusal), (widths, refusal), "K = {k}");
    }
}

/// ork-driver's timings on a ROCK 5B. With `--nocapture` this prints the table in the manual.
#[test]
fn the_model_reproduces_published_one_core_timings() {
    let plan = |size, gate| estimate(WeightType::I8, size, modes(Rknpu, gate, 1));
    let task = |size: [usize; 3], us| {
        (format!("one task, {size:?}"), plan(size, EXTENDED).device_seconds(), us)
    };
    let (big, model) = ([512, 2048, 2048], published(Rknpu));
    // The planner would never choose 31 rows, so this is its plan with that much more streaming.
    let shorter = model.pass(512, 31, 4 << 20, 1) - model.pass(512, 128, 4 << 20, 1);
    let rows = [
        task([1, 2048, 128], 80.0),
        task([8, 2048, 128], 79.0),
        task([16, 2048, 128], 80.0),
        task([32, 2048, 128], 88.0),
        task([36, 2048, 128], 93.0),
        task([8, 3584, 128], 98.0),
        task([16, 3584, 128], 105.0),
        task([8, 3584, 1216], 609.0),
        ("whole call, K cut at 1024".into(), plan(big, Gate::CLOSED).seconds, 8567.0),
        ("whole call, 128-row tasks".into(), plan(big, POW2).seconds, 4763.0),
        ("the same, measured later".into(), plan(big, POW2).seconds, 5100.0),
        ("whole call, 31-row tasks".into(), plan(big, POW2).seconds + shorter, 11700.0),
    ];
    for (what, seconds, published) in rows {
        let error = seconds * 1e6 / published - 1.0;
        println!(
            "{what}: published {published} us, modelled {:.0} us, {:+.0}%",
            seconds * 1e6,
            error * 100.0
        );
        assert!(error.abs() < 0.25);
    }
}

#[test]
fn a_float_product_is_several_jobs_when_that_hides_the_hosts_work() {
    for driver in [Rknpu, Rocket] {
        let plan = |ty, m| estimate(ty, [m, 2048, 2048], modes(driver, POW2, 3));
        let submits = |ty, m| plan(ty, m).facts()["submits"].parse::<usize>().unwrap();
        assert_eq!((submits(WeightType::I8, 512), submits(WeightType::Q8_0, 1)), (1, 1));
        assert!(submits(WeightType::Q8_0, 512) > 1);
        assert!(plan(WeightType::Q8_0, 512).seconds < plan(WeightType::I8, 512).seconds);
    }
}

#[test]
fn a_product_of_more_jobs_than_are_sampled_costs_in_proportion_to_its_size() {
    let seconds =
        |n| estimate(WeightType::I8, [4096, 4096, n], modes(Rknpu, POW2, 3)).device_seconds();
    assert!((seconds(1 << 20) / seconds(1 << 13) / 128.0 - 1.0).abs() < 0.05);
}

/// A size whose logarithm is even, and which is often at or beside a round number.
fn size(rng: &mut Rng, bits: u32) -> usize {
    let bit = 1usize << rng.u32(..=bits);
    match rng.u8(..3) {
        0 => (bit + rng.usize(..3)).saturating_sub(1).max(1),
        1 => bit.div_ceil(4) * rng.usize(1..8),
        _ => rng.usize(bit..2 * bit),
    }
}

#[test]
fn every_plan_obeys_the_bank_and_bounds_rules_and_covers_its_product_once() {
    let rng = &mut Rng::with_seed(3588);
    for _ in 0..4000 {
        let gate = rng.choice([Gate::CLOSED, POW2, EXTENDED]).unwrap();
        let mut modes = modes(rng.choice([Rknpu, Rocket]).unwrap(), gate, rng.usize(1..=3));
        modes.is_cube |= rng.u8(..4) == 0;
        modes.int8.wide = rng.u8(..4) != 0;
        let arithmetics = [Arithmetic::Exact, Arithmetic::Rotated, Arithmetic::Half];
        let recipe = Recipe::new(rng.choice(arithmetics).unwrap(), &modes);
        assert_eq!(Recipe::from_number(recipe.number(), modes.driver), recipe);
        let (depth, rows) = (recipe.depth(size(rng, 14)), size(rng, 10));
        let product = |index: usize| {
            let panels = recipe.panels(&depth, size(rng, 13), recipe.panel_bytes());
            let panel = |(place, columns): (usize, &Range<usize>)| Panel {
                columns: columns.len(),
                window: (index + place) % recipe.windows,
                buffer: place / 2,
            };
            ProductOutline {
                rows,
                input: 0,
                panels: panels.iter().enumerate().map(panel).collect(),
            }
        };
        let products: Vec<ProductOutline> = (0..1 + rows % 2).map(product).collect();
        let limits = if rng.bool() { Limits::roomy(0.03) } else { Limits::short_of_memory(0.03) };
        let model = &published(modes.driver);
        let work = Work {
            depth: &depth,
            modes: modes.int8,
            model,
            products: &products,
            whole_rows: false,
            is_probe: false,
        };

        let mut volume = 0;
        for job in work.jobs(limits) {
            check_job(&work, &job, &limits);
            volume += job
                .tasks()
                .map(|task| task.rows.len() * task.matmul.k * task.matmul.n)
                .sum::<usize>();
        }
        let columns: usize =
            products.iter().flat_map(|product| &product.panels).map(|panel| panel.columns).sum();
        assert_eq!(volume, rows * depth.padded() * columns);
    }
}

fn check_job(work: &Work, job: &Job, limits: &Limits) {
    assert!((1..=work.modes.cores).contains(&job.chains.len()) && job.tasks().count() <= 4095);
    assert!(job.device_time < 2.0 * limits.seconds, "{} s for {:?}", job.device_time, work.depth);
    assert!(job.output_bytes.iter().all(|&bytes| bytes <= limits.output));
    let panel = |task: &Task| work.products[task.product].panels[task.panel];
    let mut checked = std::collections::HashMap::new();
    let mut written = Vec::new();
    for task in job.tasks() {
        let encode = || Program::new(&task.matmul).unwrap().footprint();
        let extent = *checked.entry(task.matmul).or_insert_with(encode);
        assert!(task.a + extent.a_bytes <= job.input_bytes[task.window] && task.a % 32 == 0);
        assert!(
            task.b + extent.b_bytes <= panel(task).columns * work.depth.row_bytes()
                && task.b % 1024 == 0
        );
        assert!(task.c + extent.c_bytes <= job.output_bytes[task.window] && task.c % 64 == 0);
        let Matmul { dialect, n, .. } = task.matmul;
        assert!(n <= if dialect == Dialect::CubeRdma { 4096 } else { 1024 });
        assert!(work.modes.wide || n <= task.matmul.resident_columns());
        written.push((task.window, task.c, task.c + extent.c_bytes));
        if work.depth.arithmetic == Arithmetic::Half && work.depth.driver == Rknpu {
            assert_eq!(panel(task).buffer, panel(&job.chains[0][0]).buffer);
        }
    }
    written.sort_unstable();
    assert!(written.is_sorted_by(|a, b| a.0 < b.0 || a.2 <= b.1));
}
