//! Attention on both simulated kernels: the shared cases, what it declines, and its checks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use ork_conformance::nodes::{Case, FP16_TOLERANCE, Subject, attention};
use ork_driver_api::{AttentionTask, Driver, Fault, Host, StepOutcome, Tensor};
use ork_graph::DataType::F32;
use ork_graph::{Attention, Operator, Softmax};
use ork_npu::NpuConfig;
use ork_npu_sim::{Board, Injection, Profile};

use crate::rig::{KERNELS, Rig, host, step};

const FEW: &str = "attention-few-tokens";
const NOT_FINITE: &str = "attention on the NPU cannot take a visible cell that is not finite";
const TOO_WIDE: &str =
    "attention on the NPU cannot take cells that differ in size by more than fp16 spans";

/// An NPU, and what became of the nodes that it was given.
struct Attender {
    rig: Rig,
    ran: Cell<usize>,
    /// The clauses of its declines, and the messages of its faults.
    refusals: RefCell<BTreeSet<String>>,
}

impl Attender {
    fn on(rig: Rig) -> Self {
        Self { rig, ran: Cell::new(0), refusals: RefCell::default() }
    }
}

impl Subject for Attender {
    fn name(&self) -> String {
        self.rig.board.profile().to_string()
    }

    fn tolerance(&self) -> f64 {
        FP16_TOLERANCE
    }

    unsafe fn run(
        &self,
        operator: &Operator,
        inputs: &[Tensor],
        output: &Tensor,
        host: &Host,
    ) -> bool {
        let (&Operator::Attention(parameters), npu) = (operator, self.rig.npu.attention().unwrap())
        else {
            panic!("{operator:?} is not attention")
        };
        // SAFETY: passed on to the caller.
        let task = unsafe { AttentionTask::new(parameters, inputs, output) };
        let planned = npu.plan_attention(&task).map_err(|why| why.clause.to_owned());
        let ran = planned.and_then(|plan| {
            assert_eq!(plan.tactic, "npu-attention");
            npu.attend(&task, host).map_err(|fault| match fault {
                Fault::Unsuited(why) => why,
                fault => format!("fault: {fault}"),
            })
        });
        self.ran.set(self.ran.get() + usize::from(ran.is_ok()));
        ran.map_err(|why| self.refusals.borrow_mut().insert(why)).is_ok()
    }
}

/// Each list, with how many of its cases the NPU runs and why it refuses the others.
macro_rules! tests {
    ($($list:ident: $ran:literal, $refusals:expr;)*) => {$(
        #[test]
        fn $list() {
            let npus = KERNELS.map(|profile| Attender::on(Rig::new(profile)));
            attention::$list(&npus);
            let expected: &[&str] = &$refusals;
            for npu in npus {
                assert_eq!(Vec::from_iter(npu.refusals.take()), expected);
                // Each case that runs is run twice.
                assert_eq!(npu.ran.get(), 2 * $ran);
            }
        }
    )*};
}

tests! {
    every_pair_of_cache_types: 25, [FEW];
    head_sizes: 10, [FEW];
    groups_of_heads: 6, [FEW, "attention-mask"];
    masks_with_each_option: 28, [FEW];
    streams: 3, [FEW];
    masked_cells_may_hold_anything: 3, [NOT_FINITE, FEW];
    long_contexts: 4, [FEW];
    many_blocks: 2, [FEW];
    long_prompts: 3, [];
    extreme_sizes_of_numbers: 9, [TOO_WIDE, FEW];
    random_mixtures: 15, [FEW];
}

/// One round of 64 tokens against 300 cells. `value` gives the values from a cell and a random number.
fn check_one(npu: &Attender, value: impl Fn(usize, f64) -> f64) {
    let mut case = Case::new(1);
    case.input(F32, [64, 64, 2, 1], |_, x| 3.0 * x);
    case.input(F32, [64, 300, 1, 1], |_, x| x);
    case.input(F32, [64, 300, 1, 1], |[_, cell, ..], x| value(cell, x));
    let softmax = Softmax { scale: 0.125, alibi: 0.0, has_mask: false, has_sinks: false };
    let operator = Operator::Attention(Attention { softmax, cap: 0.0, backend: None });
    case.check(std::slice::from_ref(npu), "one round", operator, [64, 2, 64, 1]);
}

#[test]
fn one_wrong_element_in_either_product_is_caught() {
    for profile in KERNELS {
        let npu = Attender::on(Rig::on_one_core(profile));
        for (job, seed) in [0, 1].into_iter().cycle().zip(0..24) {
            npu.rig.board.inject_after(job, Injection::WrongElement { seed });
            check_one(&npu, |_, x| x);
            let why = npu.refusals.take().pop_first().expect("it fails");
            assert!(why.starts_with("fault: the NPU reported success, but"), "{why}");
        }
    }
}

#[test]
fn small_values_are_right_even_if_subnormals_are_flushed_and_smaller_ones_are_refused() {
    let npu = Attender::on(Rig::new(Profile::Rk3588));
    npu.rig.board.inject(Injection::FlushSubnormals);
    check_one(&npu, |cell, x| if cell == 7 { x } else { 1e-4 * x });
    assert_eq!((npu.ran.get(), npu.rig.fact("doubtful_fp16_rows").as_str()), (2, "0"));
    check_one(&npu, |cell, x| if cell == 7 { x } else { 1e-6 * x });
    assert_eq!(Vec::from_iter(npu.refusals.take()), [TOO_WIDE]);
}

#[test]
fn attention_is_off_until_its_step_has_passed_and_a_failure_leaves_products_on() {
    let (board, config) = (
        Board::new(Profile::Rk3588),
        NpuConfig { cores: 1.try_into().ok(), ..NpuConfig::default() },
    );
    let mut npu = Attender::on(Rig::on(board, &config));
    assert_eq!(
        (step(&npu.rig.report, "attention").0, npu.rig.fact("attention").as_str()),
        (StepOutcome::Passed, "on")
    );

    // A fault in each job in turn, from the last back, until one is in this step.
    let before = npu.rig.board.counters().submits;
    npu.rig.npu.self_test(false, &host());
    let jobs = (npu.rig.board.counters().submits - before) as u64;
    let fails = |&job: &u64| {
        npu.rig.board.inject_after(job, Injection::WrongAnswer);
        npu.rig.report = npu.rig.npu.self_test(false, &host());
        npu.rig
            .report
            .steps
            .iter()
            .any(|it| it.name == "attention" && it.outcome == StepOutcome::Failed)
    };
    (0..jobs).rev().step_by(3).find(fails).unwrap();
    assert_eq!((&npu.rig.report.failure, npu.rig.fact("attention").as_str()), (&None, "off"));
    check_one(&npu, |_, x| x);
    assert_eq!(Vec::from_iter(npu.refusals.take()), ["attention-off"]);
}
