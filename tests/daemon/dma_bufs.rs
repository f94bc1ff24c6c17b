//! A sync covers a whole dma-buf, so a batch makes as few as it can.

use std::os::fd::AsFd;

use ork_client::{Backend, Op, WeightType};
use ork_npu_sim::DmaBufSyncs;

use crate::npu::{Rig, on_both_kernels};
use crate::support::{Known, on};

#[test]
fn a_batch_syncs_a_dma_buf_on_its_way_in_and_out_however_many_operands_lie_in_it() {
    const Y_BYTES: usize = 4 * 32 * 64;
    on_both_kernels(|board| {
        let rig = Rig::plain(board);
        let known = Known::load(&rig.client, WeightType::I8, 64, 256, 1);
        let region = rig.client.register(ork_npu_sim::dma_buf(9 * Y_BYTES).unwrap()).unwrap();
        let syncs_of_a_batch = |backend| {
            let (before, x) =
                (rig.board.dma_buf_syncs(region.as_fd()), region.matrix::<i8>(0, 32, 256));
            let y = |index| region.matrix::<i32>(index * Y_BYTES, 32, 64);
            let op = |index| Op::matmul(&known.weight, x, y(index)).with(on(backend));
            rig.client.run(&Vec::from_iter((1..=8).map(op))).unwrap();
            let DmaBufSyncs { flushes, invalidations } = rig.board.dma_buf_syncs(region.as_fd());
            [flushes - before.flushes, invalidations - before.invalidations]
        };
        assert_eq!(syncs_of_a_batch(Backend::Cpu), [2, 1]);
        // Where the NPU works in place, its driver adds one of each.
        let expected = if rig.board.profile().is_rocket() { [2, 1] } else { [3, 2] };
        assert_eq!(syncs_of_a_batch(Backend::Npu), expected);
        drop((known, region));
        rig.finish();
    });
}
