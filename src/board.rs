//! Which SoC this is, from the device tree.

use std::fs;
use std::path::Path;

use serde::Deserialize;

/// The first that matches wins. An RK3582 also calls itself an RK3588S, so it comes first.
const PROFILES: [&str; 5] = [
    include_str!("../boards/rk3582.toml"),
    include_str!("../boards/rk3588.toml"),
    include_str!("../boards/rk3576.toml"),
    include_str!("../boards/rk356x.toml"),
    include_str!("../boards/rk3562.toml"),
];
const GENERIC: &str = include_str!("../boards/generic.toml");

/// What Ork knows of an SoC without asking its devices.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Board {
    /// The SoC's name, or `generic`.
    pub name: String,
    /// The device tree entries that identify it.
    pub compatible: Vec<String>,
    /// Why its NPU is not used, if so.
    pub npu_off: Option<String>,
    /// Why its GPU is not looked for, if so.
    pub vulkan_off: Option<String>,
}

impl Board {
    /// The board whose file system starts at `root`.
    pub fn detect(root: &Path) -> Self {
        let compatible = fs::read_to_string(root.join("sys/firmware/devicetree/base/compatible"));
        Self::matching(&compatible.unwrap_or_default())
    }

    /// The profile for a device tree's `compatible` list, whose entries end in NUL.
    pub(crate) fn matching(compatible: &str) -> Self {
        let parse =
            |profile| toml::from_str::<Self>(profile).expect("the tests parse every profile");
        let matches = |board: &Self| {
            compatible.split('\0').any(|entry| board.compatible.iter().any(|c| c == entry))
        };
        PROFILES.into_iter().map(parse).find(matches).unwrap_or_else(|| parse(GENERIC))
    }

    /// Whether the SoC has an NPU that Ork can drive, even if its node has not appeared yet.
    pub fn expects_npu(&self) -> bool {
        !self.compatible.is_empty() && self.npu_off.is_none()
    }
}

#[test]
fn whole_entries_match_anywhere_in_the_list() {
    for (compatible, name, expects_npu) in [
        ("radxa,rock-5b\0rockchip,rk3588\0", "RK3588", true),
        ("xunlong,orangepi-5\0rockchip,rk3588s\0", "RK3588", true),
        ("radxa,e52c\0rockchip,rk3582\0rockchip,rk3588s\0", "RK3582", true),
        ("radxa,rock-4d-spi\0radxa,rock-4d\0rockchip,rk3576\0", "RK3576", false),
        ("rockchip,rk3566-orangepi-3b\0rockchip,rk3566\0", "RK356x", false),
        ("rockchip,rk3562\0", "RK3562", false),
        ("rockchip,rk3588-lookalike\0", "generic", false),
        ("", "generic", false),
    ] {
        let board = Board::matching(compatible);
        assert_eq!((board.name.as_str(), board.expects_npu()), (name, expects_npu));
    }
}
