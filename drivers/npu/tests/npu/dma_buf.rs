//! Operands in a dma-buf: in place where their layout allows, and copied where not.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::NonNull;

use half::f16;
use ork_driver_api::{DmaBufRange, Driver, Input, Kernel, Layout, Output};
use ork_npu::Linux;
use ork_npu_sim::{Injection, Profile};
use ork_tensor::WeightType::{F16, I8};
use ork_tensor::{Element, WeightSpec, reference, synthetic};

use crate::rig::{Loaded, Rig, host};

const LEN: usize = 2 << 20;
const Y_OFFSET: usize = 1 << 20;

struct Shared {
    fd: OwnedFd,
    start: NonNull<u8>,
}

impl Shared {
    fn new() -> Self {
        let fd = ork_npu_sim::dma_buf(LEN).unwrap();
        Self { start: Linux.map(fd.as_raw_fd(), 0, LEN).unwrap(), fd }
    }

    /// Multiplies `x`, placed at `offset`, and returns how many inputs and outputs stayed in place.
    fn multiply<X, Y>(
        &self,
        rig: &Rig,
        weight: &Loaded,
        x: &[X],
        offset: usize,
        id: u64,
    ) -> [u64; 2]
    where
        X: Element + Into<f64>,
        Y: Element + Into<f64>,
    {
        let spec @ WeightSpec { k, n, .. } = weight.weight.spec;
        let counts = || {
            ["inputs_in_place", "outputs_in_place"]
                .map(|name| rig.fact(name).parse::<u64>().unwrap())
        };
        let (m, before) = (x.len() / k, counts());
        let range = |offset| Some(DmaBufRange { id, fd: self.fd.as_fd(), len: LEN, offset });
        let x_layout = Layout { element: X::TYPE, rows: m, columns: k, stride: k * size_of::<X>() };
        let y_layout = Layout { element: Y::TYPE, rows: m, columns: n, stride: 4 * n };
        assert!(offset + x_layout.span() <= Y_OFFSET && Y_OFFSET + y_layout.span() <= LEN);
        // SAFETY: X and Y lie apart in the mapping, which only this thread uses.
        let y = unsafe {
            let (x_start, y_start) = (self.start.add(offset), self.start.add(Y_OFFSET));
            x_start.cast::<X>().as_ptr().copy_from(x.as_ptr(), x.len());
            let y = Output::from_raw(y_start, y_layout, range(Y_OFFSET));
            weight.run(Input::from_raw(x_start, x_layout, range(offset)), y, &host()).unwrap();
            std::slice::from_raw_parts(y_start.cast::<Y>().as_ptr(), m * n)
        };
        let error = reference::relative_error(y, &reference::matmul(x, spec, &weight.weight.bytes));
        assert!(error <= if spec.ty == I8 { 0.0 } else { 2e-3 }, "{error} for {spec}");
        [0, 1].map(|index| counts()[index] - before[index])
    }
}

#[test]
fn operands_stay_in_place_where_their_layout_allows() {
    let (rig, shared) = (Rig::new(Profile::Rk3588), Shared::new());
    let cases = [
        (I8, [300, 2048, 64], 0, [1, 1]),
        (I8, [1, 256, 96], 64, [1, 1]),
        (I8, [9, 256, 50], 0, [1, 0]),
        (I8, [9, 250, 64], 0, [0, 1]),
        (I8, [9, 256, 64], 8, [0, 1]),
        (I8, [9, 1536, 64], 0, [0, 0]),
        (F16, [150, 1024, 48], 0, [1, 1]),
        (F16, [9, 256, 50], 0, [1, 0]),
        (F16, [9, 250, 48], 0, [0, 0]),
    ];
    for (ty, [m, k, n], offset, expected) in cases {
        let weight = Loaded::random(&rig.npu, ty, k, n).unwrap();
        for seed in [1, 2, 1] {
            let in_place = if ty == I8 {
                shared.multiply::<i8, i32>(
                    &rig,
                    &weight,
                    &synthetic::integers(m * k, seed),
                    offset,
                    1,
                )
            } else {
                let x: Vec<f16> =
                    synthetic::floats(m * k, seed).into_iter().map(f16::from_f32).collect();
                shared.multiply::<f16, f32>(&rig, &weight, &x, offset, 1)
            };
            assert_eq!(in_place, expected, "{ty} {m}x{k}x{n} at {offset}");
        }
    }
    assert_eq!(rig.fact("reruns_on_copies"), "0");
}

#[test]
fn a_dma_buf_that_two_regions_share_is_mapped_until_both_are_gone() {
    let (rig, shared) = (Rig::new(Profile::Rk3588), Shared::new());
    let (weight, x) = (Loaded::random(&rig.npu, I8, 64, 32).unwrap(), synthetic::integers(256, 1));
    let multiply = |id| assert_eq!(shared.multiply::<i8, i32>(&rig, &weight, &x, 0, id), [1, 1]);
    let before = rig.board.counters().live_bytes;
    multiply(1);
    multiply(2);
    rig.npu.forget_dma_buf(1);
    multiply(2);
    assert_eq!(rig.board.counters().live_bytes, before + LEN);
    rig.npu.forget_dma_buf(2);
    assert_eq!(rig.board.counters().live_bytes, before);
}

#[test]
fn a_mismatch_in_a_clients_memory_is_rerun_on_copies_and_is_no_fault() {
    let (rig, shared) = (Rig::new(Profile::Rk3588), Shared::new());
    let (weight, x) = (Loaded::random(&rig.npu, I8, 64, 32).unwrap(), synthetic::integers(256, 1));
    rig.board.inject(Injection::WrongAnswer);
    assert_eq!(shared.multiply::<i8, i32>(&rig, &weight, &x, 0, 1), [0, 0]);
    assert_eq!(rig.fact("reruns_on_copies"), "1");
}

#[test]
fn where_importing_is_unsafe_or_impossible_operands_are_copied() {
    let (vendor, mainline) = (Rig::new(Profile::Rk3588), Rig::new(Profile::Rk3588Rocket));
    vendor.board.inject(Injection::ForeignDomain);
    for rig in [&vendor, &mainline] {
        let (weight, x) =
            (Loaded::random(&rig.npu, I8, 64, 32).unwrap(), synthetic::integers(256, 1));
        assert_eq!(Shared::new().multiply::<i8, i32>(rig, &weight, &x, 0, 1), [0, 0]);
    }
    assert!(vendor.fact("dma_buf_copied_because").contains("IOMMU domain"));
}
