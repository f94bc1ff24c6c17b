//! Every fault that a simulated board can inject: the client gets the right answer, `status` gives
//! the cause, and the NPU comes back.

use std::sync::Arc;
use std::time::Duration;

use ork_client::{Backend, BackendState, Options, WeightType};
use ork_npu_sim::{Board, Injection, Profile};

use crate::npu::{Rig, on_both_kernels, on_npu};
use crate::support::{Known, eventually};

const UNWRITTEN: &str = "its output is unwritten";
const MISMATCH: &str = "adds up to";

/// Injects a fault under a warm product, whose `causes` are those on the vendor's kernel and on
/// mainline.
fn survives(fault: Injection, causes: [&str; 2]) {
    on_both_kernels(|board| {
        let cause = causes[usize::from(board.profile().is_rocket())];
        falls_back(board, fault, cause);
    });
}

fn falls_back(board: Arc<Board>, fault: Injection, cause: &str) {
    let rig = Rig::favouring(board, "");
    let known = Known::load(&rig.client, WeightType::I8, 384, 1024, 1);
    known.check(31, on_npu());

    rig.board.inject(fault);
    let report = known.check(32, Options::default());
    assert_eq!(report.backend, Backend::Cpu);
    let declined = report.declined.iter().find(|decline| decline.backend == Backend::Npu).unwrap();
    assert!(declined.clause == "fault" && declined.detail.contains(cause), "{declined:?}");
    let npu = rig.npu();
    assert!(npu.faults >= 1 && npu.fallbacks == 1, "{npu:?}");
    // A self-test may have failed since, and then gives its own account.
    assert!(npu.faults > 1 || npu.last_fault.unwrap().contains(cause));
    known.check(33, Options::default());

    rig.board.heal();
    eventually("the NPU is back", || rig.npu().state == BackendState::Ready);
    assert_eq!(known.check(34, Options::default()).backend, Backend::Npu);
    drop(known);
    rig.finish();
}

#[test]
fn a_timeout_with_half_the_output_written() {
    survives(Injection::Timeout, ["ETIMEDOUT", UNWRITTEN]);
}

#[test]
fn another_programs_reset() {
    survives(Injection::BystanderReset, ["another program", UNWRITTEN]);
}

#[test]
fn a_submit_that_blocks_for_three_timeouts() {
    falls_back(Board::new(Profile::Rk3588), Injection::Stall, "kept it busy");

    // Mainline's timeouts are short, so there the job just runs late.
    let rig = Rig::favouring(Board::new(Profile::Rk3588Rocket), "");
    rig.board.inject(Injection::Stall);
    Known::load(&rig.client, WeightType::I8, 384, 1024, 1).check(32, on_npu());
    assert_eq!(rig.npu().faults, 0);
    rig.finish();
}

#[test]
fn a_write_that_lands_after_the_deadline() {
    survives(Injection::LateWrite(Duration::from_secs(600)), ["not given it back"; 2]);
}

#[test]
fn success_with_nothing_written() {
    survives(Injection::NothingWritten, [MISMATCH, UNWRITTEN]);
}

#[test]
fn success_with_a_wrong_answer() {
    survives(Injection::WrongAnswer, [MISMATCH; 2]);
}

#[test]
fn a_core_that_goes_bad() {
    survives(Injection::BadCore(1), [MISMATCH; 2]);
}

#[test]
fn an_npu_that_dies() {
    survives(Injection::Dead, ["ETIMEDOUT", UNWRITTEN]);
}

#[test]
fn a_dead_npu_stays_out_until_it_passes_its_self_test() {
    on_both_kernels(|board| {
        board.inject(Injection::Dead);
        starts_without_the_npu(board, "first job");
    });
}

#[test]
fn a_node_that_is_late_or_forbidden() {
    let faults = [
        (Injection::NodeMissing, "no Rockchip NPU"),
        (Injection::OpenDenied, "`render`"),
        (Injection::OpenForbidden, "DeviceAllow"),
    ];
    for (fault, cause) in faults {
        on_both_kernels(|board| {
            board.inject(fault);
            starts_without_the_npu(board, cause);
        });
    }
}

fn starts_without_the_npu(board: Arc<Board>, cause: &str) {
    let rig = Rig::plain(board);
    let known = Known::load(&rig.client, WeightType::Q8_0, 64, 256, 1);
    assert_eq!(known.check(8, Options::default()).backend, Backend::Cpu);
    let reason = rig.npu().reason.unwrap();
    assert!(reason.contains(cause), "{reason}");
    rig.board.heal();
    eventually("the NPU is ready", || rig.npu().state == BackendState::Ready);
    known.check(8, on_npu());
    drop(known);
    rig.finish();
}

#[test]
fn a_refused_buffer_or_a_signal_is_no_fault() {
    on_both_kernels(|board| {
        let rig = Rig::favouring(board, "");
        let creates = (1..=3)
            .flat_map(|nth| [Injection::OutOfMemory { nth }, Injection::OutOfAddresses { nth }]);
        for (seed, fault) in (0..).zip(creates.chain([Injection::Interrupted])) {
            let known = Known::load(&rig.client, WeightType::I8, 768, 1024, seed);
            rig.board.inject(fault);
            known.check(5, on_npu());
            rig.board.heal();
        }
        assert_eq!((rig.npu().faults, rig.npu().state), (0, BackendState::Ready));
        rig.finish();
    });
}

#[test]
fn with_too_little_npu_memory_the_cpu_serves_and_nothing_is_quarantined() {
    on_both_kernels(|board| {
        let rig = Rig::favouring(board, "");
        rig.board.inject(Injection::WindowTaken { free: 0 });
        // Each kernel group of this weight takes all the memory that the driver has set aside.
        let known = Known::load(&rig.client, WeightType::F16, 64, 1 << 17, 1);
        let high = Options::default().precision(ork_tensor::Precision::High);
        assert_eq!(known.check(1, high).backend, Backend::Cpu);
        let npu = rig.npu();
        assert!(
            npu.declines.iter().any(|decline| decline.detail.contains("cannot allocate")),
            "{npu:?}"
        );
        assert_eq!((npu.faults, npu.state), (0, BackendState::Ready));
        rig.board.heal();
        assert_eq!(known.check(1, high).backend, Backend::Npu);
        drop(known);
        rig.finish();
    });
}
