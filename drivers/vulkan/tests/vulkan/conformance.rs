//! The shared suite, on each tier.

use ork_conformance::Harness;
use ork_driver_api::Inline;
use ork_vulkan::Tier;

fn conforms(tier: Tier, many_rows: &str) {
    let Some(vulkan) = crate::open_tier(tier) else { return };
    let harness = Harness::new(&vulkan, &Inline);
    let claims = harness.every_claim();
    assert!(
        claims
            .tactics
            .keys()
            .eq(std::collections::BTreeSet::from(["gemv", "rows", many_rows]).iter()),
        "{claims:?}"
    );
    let others = [harness.awkward_sizes(), harness.awkward_values(), harness.batches()];
    assert_eq!((claims.cases, others.map(|report| report.cases)), (864, [117, 82, 27]));
}

#[test]
fn the_portable_tier_conforms() {
    conforms(Tier::Portable, "tiled");
}

#[test]
fn the_standard_tier_conforms() {
    conforms(Tier::Standard, "tiled");
}

#[test]
fn the_coopmat_tier_conforms() {
    conforms(Tier::Coopmat, "coopmat");
}
