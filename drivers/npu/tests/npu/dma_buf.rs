//! Operands in a dma-buf: in place where their layout allows, and copied where not.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::NonNull;

use half::f16;
use ork_driver_api::{DmaBufRange, Driver, Input, Layout, Output};
use ork_linux::{Linux, Syscalls};
use ork_npu::NpuConfig;
use ork_npu_sim::{Board, DmaBufSyncs, Injection, Profile};
use ork_tensor::WeightType::{F16, I8};
use ork_tensor::{Element, WeightSpec, reference, synthetic};

use crate::rig::{Loaded, Rig, host};

struct Shared {
    fd: OwnedFd,
    start: NonNull<u8>,
    len: usize,
}

impl Shared {
    fn new(len: usize) -> Self {
        let (fd, len) = (ork_npu_sim::dma_buf(len).unwrap(), len.next_multiple_of(4096));
        Self { start: Linux.map(fd.as_raw_fd(), 0, len).unwrap(), fd, len }
    }

    /// Multiplies `x`, placed at `offset`, by each weight in one call. The results follow it.
    /// Returns how many inputs and outputs stayed in place.
    fn multiply<X, Y>(
        &self,
        rig: &Rig,
        weights: &[&Loaded],
        x: &[X],
        offset: usize,
        id: u64,
    ) -> [u64; 2]
    where
        X: Element + Into<f64>,
        Y: Element + Into<f64>,
    {
        let counts = || {
            ["inputs_in_place", "outputs_in_place"]
                .map(|name| rig.fact(name).parse::<u64>().unwrap())
        };
        let k = weights[0].weight.spec.k;
        let (m, before) = (x.len() / k, counts());
        let range = |offset| Some(DmaBufRange { id, fd: self.fd.as_fd(), len: self.len, offset });
        let x_layout = Layout { element: X::TYPE, rows: m, columns: k, stride: k * size_of::<X>() };
        let mut end = offset + x_layout.span();
        let place = |weight: &&Loaded| {
            let (start, n) = (end.next_multiple_of(64), weight.weight.spec.n);
            end = start + 4 * m * n;
            (start, Layout { element: Y::TYPE, rows: m, columns: n, stride: 4 * n })
        };
        let places: Vec<_> = weights.iter().map(place).collect();
        assert!(end <= self.len);
        // SAFETY: the operands lie apart in the mapping, which only this thread uses.
        unsafe {
            self.start.add(offset).cast::<X>().as_ptr().copy_from(x.as_ptr(), x.len());
            let input = Input::from_raw(self.start.add(offset), x_layout, range(offset));
            let tasks = weights.iter().zip(&places).map(|(weight, &(at, layout))| {
                weight.task(input, Output::from_raw(self.start.add(at), layout, range(at)))
            });
            rig.npu.run(&mut tasks.collect::<Vec<_>>(), &host()).unwrap();
        }
        for (weight, (at, _)) in weights.iter().zip(places) {
            let spec @ WeightSpec { ty, n, .. } = weight.weight.spec;
            // SAFETY: as above, and the call is over.
            let y = unsafe {
                std::slice::from_raw_parts(self.start.add(at).cast::<Y>().as_ptr(), m * n)
            };
            let error =
                reference::relative_error(y, &reference::matmul(x, spec, &weight.weight.bytes));
            assert!(error <= if ty == I8 { 0.0 } else { 2e-3 }, "{error} for {spec}");
        }
        [0, 1].map(|index| counts()[index] - before[index])
    }

    /// Multiplies 16 rows that, with their results, fill most of one page.
    fn multiply_a_page(&self, rig: &Rig, id: u64) -> [u64; 2] {
        let weight = Loaded::random(&rig.npu, I8, 64, 32).unwrap();
        self.multiply::<i8, i32>(rig, &[&weight], &synthetic::integers(16 * 64, 1), 0, id)
    }
}

fn halves(count: usize, seed: u64) -> Vec<f16> {
    synthetic::floats(count, seed).into_iter().map(f16::from_f32).collect()
}

#[test]
fn operands_stay_in_place_where_their_layout_allows() {
    let rig = Rig::new(Profile::Rk3588);
    let cases = [
        (I8, [300, 2048, 64], 0, [1, 1]),
        (I8, [1, 2048, 96], 64, [1, 1]),
        (I8, [9, 1024, 50], 0, [1, 0]),
        (I8, [9, 250, 512], 0, [0, 1]),
        (I8, [9, 256, 512], 8, [0, 1]),
        (I8, [9, 1536, 64], 0, [0, 0]),
        (I8, [9, 256, 1024], 0, [1, 1]),
        (I8, [9, 256, 1056], 0, [0, 0]),
        (F16, [150, 1024, 48], 0, [1, 1]),
        (F16, [9, 256, 50], 0, [1, 0]),
        (F16, [9, 250, 48], 0, [0, 0]),
    ];
    for (id, (ty, [m, k, n], offset, expected)) in (0..).zip(cases) {
        let weight = Loaded::random(&rig.npu, ty, k, n).unwrap();
        let shared = Shared::new(128 + m * (weight.weight.spec.row_bytes() + 4 * n));
        for seed in [1, 2, 1] {
            let in_place = if ty == I8 {
                let x = synthetic::integers(m * k, seed);
                shared.multiply::<i8, i32>(&rig, &[&weight], &x, offset, id)
            } else {
                shared.multiply::<f16, f32>(&rig, &[&weight], &halves(m * k, seed), offset, id)
            };
            assert_eq!(in_place, expected, "{ty} {m}x{k}x{n} at {offset}");
        }
    }
    assert_eq!(rig.fact("reruns_on_copies"), "0");
}

#[test]
fn a_call_syncs_a_region_once_each_way_however_many_tasks_and_jobs_it_has() {
    let config = NpuConfig { job_ms: 1.try_into().unwrap(), ..NpuConfig::default() };
    let rig = Rig::on(Board::new(Profile::Rk3588), &config);
    // The first Y is copied, and so is written by the CPU beside those that the NPU writes.
    let weights = [20, 32, 64].map(|n| Loaded::random(&rig.npu, I8, 32, n).unwrap());
    let (shared, x) = (Shared::new(9000 * 500), synthetic::integers(9000 * 32, 1));
    let before = rig.board.counters().submits;
    assert_eq!(shared.multiply::<i8, i32>(&rig, &weights.each_ref(), &x, 0, 1), [3, 2]);
    assert!(rig.board.counters().submits - before >= 6);
    let syncs = rig.board.dma_buf_syncs(shared.fd.as_fd());
    assert_eq!(syncs, DmaBufSyncs { flushes: 1, invalidations: 1 });
}

#[test]
fn a_region_that_the_operands_do_not_mostly_fill_is_not_kept_imported() {
    let (rig, shared) = (Rig::new(Profile::Rk3588), Shared::new(192 << 10));
    let before = rig.board.counters().imports;
    assert_eq!(shared.multiply_a_page(&rig, 1), [0, 0]);
    assert_eq!(rig.board.counters().imports, before);
    assert_eq!(rig.board.dma_buf_syncs(shared.fd.as_fd()), DmaBufSyncs::default());
    assert!(rig.fact("dma_buf_copied_because").contains("3072 of its 196608 bytes"));

    let (weight, x) =
        (Loaded::random(&rig.npu, I8, 64, 32).unwrap(), synthetic::integers(64 << 10, 1));
    assert_eq!(shared.multiply::<i8, i32>(&rig, &[&weight], &x, 0, 1), [1, 1]);
    assert!(!rig.npu.describe().facts.contains_key("dma_buf_copied_because"));
    let mapped = rig.board.counters().live_bytes;
    assert_eq!(shared.multiply_a_page(&rig, 1), [0, 0]);
    assert_eq!(rig.board.counters().live_bytes, mapped - shared.len);
}

#[test]
fn a_dma_buf_that_two_regions_share_is_mapped_until_both_are_gone() {
    let (rig, shared) = (Rig::new(Profile::Rk3588), Shared::new(4096));
    let multiply = |id| assert_eq!(shared.multiply_a_page(&rig, id), [1, 1]);
    let before = rig.board.counters().live_bytes;
    multiply(1);
    multiply(2);
    rig.npu.forget_dma_buf(1);
    multiply(2);
    assert_eq!(rig.board.counters().live_bytes, before + shared.len);
    rig.npu.forget_dma_buf(2);
    assert_eq!(rig.board.counters().live_bytes, before);
}

#[test]
fn a_mismatch_in_a_clients_memory_is_rerun_on_copies_and_is_no_fault() {
    let (rig, shared) = (Rig::new(Profile::Rk3588), Shared::new(4096));
    rig.board.inject(Injection::WrongElement { seed: 1 });
    assert_eq!(shared.multiply_a_page(&rig, 1), [0, 0]);
    let weight = Loaded::random(&rig.npu, F16, 32, 32).unwrap();
    rig.board.inject(Injection::WrongElement { seed: 1 });
    assert_eq!(shared.multiply::<f16, f32>(&rig, &[&weight], &halves(512, 1), 0, 1), [0, 0]);
    assert_eq!(rig.fact("reruns_on_copies"), "2");
}

#[test]
fn where_importing_is_unsafe_or_impossible_operands_are_copied() {
    let (vendor, mainline) = (Rig::new(Profile::Rk3588), Rig::new(Profile::Rk3588Rocket));
    vendor.board.inject(Injection::ForeignDomain);
    for rig in [&vendor, &mainline] {
        assert_eq!(Shared::new(4096).multiply_a_page(rig, 1), [0, 0]);
    }
    assert!(vendor.fact("dma_buf_copied_because").contains("IOMMU domain"));
}
