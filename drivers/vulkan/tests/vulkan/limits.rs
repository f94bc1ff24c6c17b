//! Every tile, small buffers, each way of transfer, and the cache of pipelines.

use std::cell::Cell;

use bytesize::ByteSize;
use ork_conformance::{Case, Harness};
use ork_driver_api::{
    Cancelled, Driver, Fault, Host, Inline, PlainWeight, Residency, Shape, StepOutcome,
};
use ork_tensor::WeightType::{F16, I8, PTQ1_0, Q4_K, Q8_0};
use ork_tensor::{ElementType, OpKind, Precision, WeightSpec, synthetic};
use ork_vulkan::{Method, Tier, Tile, Transfer, Tuning, Vulkan, VulkanConfig};

fn float_case(op: OpKind, weight: WeightSpec, m: usize) -> Case {
    Case::of(Shape::new(op, weight, m, ElementType::F32, Precision::High))
}

#[test]
fn ragged_m_reaches_the_matrix_units_and_less_than_a_tile_says_why_not() {
    let Some(vulkan) = crate::open_tier(Tier::Coopmat) else { return };
    let harness = Harness::new(&vulkan, &Inline);
    for ty in [F16, I8] {
        let route = |size| {
            let plan = harness.run(Case::matmul(ty, size).at(Precision::High)).unwrap().plan;
            (plan.tactic, plan.passed_over)
        };
        for size in [[17, 64, 32], [513, 64, 32], [17, 33, 1], [513, 95, 47]] {
            assert_eq!(route(size), ("coopmat", None));
        }
        assert_eq!(route([7, 64, 32]), ("gemv", Some("m-below-one-tile")));
    }
}

#[test]
fn the_tiles_of_other_devices_are_right_at_ragged_sizes() {
    let Some(vulkan) = crate::open(VulkanConfig::default()) else { return };
    // A software device needs minutes to compile the large tiles, so only a real GPU runs those.
    let software = vulkan.describe().only_by_name.is_some();
    let affordable = |tile: &Tile| {
        let sums = tile.each[0] * tile.each[1];
        !software || sums <= if tile.method == Method::Tiled { 16 } else { 4 }
    };
    let mut ran = 0;
    // Each tile gets one of the types.
    for (turn, (ty, k)) in [(F16, 301), (I8, 301), (Q8_0, 288)].into_iter().enumerate() {
        let case = |m| Case::matmul(ty, [m, k, 161]).at(Precision::High);
        for tile in
            vulkan.tiles(case(1).shape.claim()).into_iter().filter(affordable).skip(turn).step_by(3)
        {
            let tuned = vulkan.tuned(Tuning { tile: Some(tile), ..Default::default() });
            let m = if tile.method == Method::Gemv { 11 } else { 171 };
            Harness::new(&tuned, &Inline).run(case(m)).unwrap();
            ran += 1;
        }
    }
    assert!(ran >= 4, "{ran} tiles");
}

#[test]
fn a_small_tile_does_not_race() {
    let Some(vulkan) = crate::open(VulkanConfig::default()) else { return };
    let harness = Harness::new(&vulkan, &Inline);
    for seed in 0..100 {
        assert_eq!(
            harness.run(Case { seed, ..Case::matmul(I8, [33, 64, 33]) }).unwrap().error,
            0.0
        );
    }
}

#[test]
fn weights_and_operands_larger_than_a_buffer_are_split_with_every_transfer() {
    for transfer in [Transfer::Mapped, Transfer::Staged, Transfer::Imported] {
        let config = VulkanConfig { max_buffer: ByteSize::kib(64), transfer, ..Default::default() };
        let Some(vulkan) = crate::open(config) else { return };
        let dense = WeightSpec::new(F16, 500, 200).unwrap();
        let experts = WeightSpec::stacked(Q4_K, 5, 200, 256).unwrap();
        let cases = [
            float_case(OpKind::Matmul, dense, 130),
            float_case(OpKind::GetRows, dense, 300),
            float_case(OpKind::MatmulId, experts, 70),
            Case::matmul(I8, [1, 200, 1024]),
        ];
        for outcome in Harness::new(&vulkan, &Inline).run_together(&cases).unwrap() {
            assert!(outcome.plan.copy.unwrap().bytes > 2 * (64 << 10));
        }
        let too_long = Case::matmul(F16, [1, 2048, 1]).shape;
        assert_eq!(vulkan.plan(&too_long, Residency::Resident).unwrap_err().clause, "row-too-long");
    }
}

#[test]
fn a_cancelled_upload_stops_and_leaves_the_device_usable() {
    let config = VulkanConfig { max_buffer: ByteSize::kib(64), ..Default::default() };
    let Some(vulkan) = crate::open(config) else { return };
    let spec = WeightSpec::new(F16, 2000, 256).unwrap();
    let weight = PlainWeight { spec, bytes: synthetic::weight(spec, 1) };
    let asked = Cell::new(0);
    let checkpoint = || if asked.replace(asked.get() + 1) < 2 { Ok(()) } else { Err(Cancelled) };
    assert_eq!(
        vulkan.prepare(&weight, 0, &Host::new(&Inline, &checkpoint)).err(),
        Some(Fault::Cancelled)
    );
    assert_eq!(asked.get(), 3);
    Harness::new(&vulkan, &Inline).run(Case::matmul(F16, [1, 256, 100])).unwrap();
}

#[test]
fn the_self_test_replaces_the_assumed_costs_with_measured_ones() {
    let Some(vulkan) = crate::open(VulkanConfig::default()) else { return };
    let cost = || {
        vulkan
            .plan(&Case::matmul(PTQ1_0, [64, 4096, 4096]).shape, Residency::Resident)
            .unwrap()
            .cost
    };
    let assumed = cost();
    let report = vulkan.self_test(false, &Host::uninterrupted(&Inline));
    assert_eq!(report.failure, None);
    assert_eq!(
        Vec::from_iter(report.steps.iter().map(|step| step.outcome)),
        [StepOutcome::Passed; 5]
    );
    assert_ne!(cost(), assumed);
}

#[test]
fn pipelines_are_cached_on_disk_and_a_damaged_cache_is_replaced() {
    let Some(_) = crate::open(VulkanConfig::default()) else { return };
    let dir = tempfile::tempdir().unwrap();
    let multiply = || {
        let vulkan =
            Vulkan::open(&crate::patient(VulkanConfig::default()), Some(dir.path())).unwrap();
        Harness::new(&vulkan, &Inline).run(Case::matmul(F16, [1, 64, 100])).unwrap();
        let [file] = &Vec::from_iter(dir.path().read_dir().unwrap())[..] else {
            panic!("not one file")
        };
        file.as_ref().unwrap().path()
    };
    std::fs::write(multiply(), [0xff; 100]).unwrap();
    assert_ne!(std::fs::read(multiply()).unwrap(), [0xff; 100]);
}
