//! The driver on whatever Vulkan device the machine has.

mod conformance;
mod decoding;
mod limits;
mod nodes;
mod numbers;

use std::io::Write;

use ork_vulkan::{Tier, Vulkan, VulkanConfig};

/// The device, or `None` after saying why the test is skipped.
fn open(config: VulkanConfig) -> Option<Vulkan> {
    Vulkan::open(&patient(config), None).inspect_err(|decline| skip(&decline.detail)).ok()
}

/// Software devices compile shaders while a job runs, which is slow on a loaded machine.
fn patient(config: VulkanConfig) -> VulkanConfig {
    VulkanConfig { timeout_ms: 300_000, probe_timeout_ms: 300_000, ..config }
}

/// The device with exactly this tier's features.
fn open_tier(max_tier: Tier) -> Option<Vulkan> {
    let vulkan = open(VulkanConfig { max_tier, ..Default::default() })?;
    if ork_driver_api::Driver::describe(&vulkan).facts["tier"] != max_tier.to_string() {
        skip(&format!("the device lacks the {max_tier} tier"));
        return None;
    }
    Some(vulkan)
}

fn skip(reason: &str) {
    assert!(std::env::var_os("ORK_NO_SKIPS").is_none(), "{reason}");
    // Not `eprintln!`, whose output the test runner hides.
    writeln!(std::io::stderr().lock(), "skipped a Vulkan test: {reason}").unwrap();
}
