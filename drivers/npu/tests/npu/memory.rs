//! Weights share a few buffers, within the budget and within what the kernel will give.

use bytesize::ByteSize;
use ork_driver_api::{Driver, Fault};
use ork_npu::NpuConfig;
use ork_npu_sim::{Board, Injection};
use ork_tensor::WeightType::I8;

use crate::rig::{KERNELS, Loaded, Rig};

#[test]
fn small_weights_share_buffers_and_give_them_back() {
    for rig in KERNELS.map(Rig::new) {
        let load = |index: usize| Loaded::random(&rig.npu, I8, 32 + index % 7 * 32, 32).unwrap();
        let before = rig.board.counters();
        let mut weights: Vec<Loaded> = (0..600).map(load).collect();
        assert!(rig.board.counters().creates - before.creates <= 4);

        let held = rig.fact("weight_buffer_bytes");
        fastrand::Rng::with_seed(1).shuffle(&mut weights);
        weights.truncate(300);
        weights.extend((0..200).map(load));
        assert_eq!(rig.fact("weight_buffer_bytes"), held, "holes are used again");
        weights.iter().step_by(7).for_each(|weight| weight.check(1).unwrap());
        drop(weights);
        assert_eq!(rig.fact("weight_buffer_bytes"), "0");
    }
}

#[test]
fn the_budget_holds_what_is_promised_and_no_more() {
    let config = NpuConfig { memory: Some(ByteSize::mib(8)), ..NpuConfig::default() };
    for rig in KERNELS.map(|profile| Rig::on(Board::new(profile), &config)) {
        let load = || Loaded::random(&rig.npu, I8, 576, 1536);
        let weights: Vec<Loaded> = std::iter::from_fn(|| load().ok()).collect();
        let promised =
            rig.npu.describe().copy_capacity.unwrap() / weights[0].plan(1).copy.unwrap().bytes;
        assert!(weights.len() >= promised && promised == 8);
        assert!(matches!(load(), Err(Fault::Memory(why)) if why.contains("budget")));
        assert!(rig.fact("weight_buffer_bytes").parse::<usize>().unwrap() <= 8 << 20);
    }
}

#[test]
fn weights_and_jobs_shrink_to_fit_small_holes() {
    for rig in KERNELS.map(Rig::new) {
        rig.board.inject(Injection::Fragmented { largest: 3 << 19 });
        Loaded::random(&rig.npu, I8, 2048, 3072).unwrap().check(2).unwrap();
        let before = rig.board.counters().submits;
        Loaded::random(&rig.npu, I8, 32, 4096).unwrap().check(500).unwrap();
        assert!(rig.board.counters().submits - before > 3);
    }
}
