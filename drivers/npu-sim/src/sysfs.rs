//! The parts of `/sys` and `/dev` by which a driver finds the NPU.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;

use crate::Profile;

/// How long an idle NPU stays powered. Both kernels let an administrator set this, and it is a tenth
/// of `rknpu`'s default so that tests are quick.
pub(crate) const POWER_OFF_DELAY: Duration = Duration::from_millis(300);

/// What a device node leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Node {
    /// The NPU's render or accel node.
    Npu,
    /// The render node of the DRM driver with this name.
    Foreign(&'static str),
    Card,
    /// `/dev/rknpu`.
    Misc,
    Heap,
}

enum Entry {
    File(String),
    Link(String),
    Node(Node),
}

/// Files by their full paths, as seen through any links on the way. Directories are implied.
pub(crate) struct Tree(BTreeMap<PathBuf, Entry>);

impl Tree {
    /// A board's tree, before or after its NPU driver has probed.
    pub fn new(profile: Profile, probed: bool, boot_id: u64) -> Self {
        let mut tree = Self(BTreeMap::new());
        let soc = match profile {
            Profile::Rk3576 => "rockchip,rk3576",
            Profile::Rk3582 => "rockchip,rk3582\0rockchip,rk3588s",
            _ => "rockchip,rk3588",
        };
        let kernel = match profile {
            Profile::Rk3588Rocket => "6.18.15",
            Profile::Rk3588Rocket73 => "7.3.8",
            Profile::Rk3588RknpuLinux612 => "6.12.40",
            Profile::Rk3588Rknpu08 => "5.10.110",
            _ => "6.1.115",
        };
        for base in ["/sys/firmware/devicetree/base", "/proc/device-tree"] {
            tree.file(format!("{base}/compatible"), format!("ork,simulated\0{soc}\0"));
            tree.file(format!("{base}/model"), format!("Simulated {profile}\0"));
        }
        tree.file("/proc/sys/kernel/osrelease", format!("{kernel}-simulated\n"));
        tree.file("/proc/sys/kernel/random/boot_id", format!("{boot_id:016x}\n"));
        tree.node("/dev/dma_heap/system", Node::Heap);

        let (display, npu, gpu) = (Node::Foreign("rockchip"), Node::Npu, Node::Foreign("panthor"));
        let drm_nodes = match profile {
            Profile::Rk3582 => vec![npu, display],
            Profile::Rk3588Rknpu096 => vec![display, gpu, npu],
            Profile::DmaHeap | Profile::NoNpu => vec![display, gpu],
            _ if profile.is_rocket() => vec![display, gpu],
            _ => vec![display, npu, gpu],
        };
        for (minor, node) in drm_nodes.into_iter().enumerate() {
            if probed || node != npu {
                tree.add_drm(profile, minor, node);
            }
        }
        if probed && profile.is_rocket() {
            tree.add_rocket();
        } else if probed && profile == Profile::DmaHeap {
            tree.node("/dev/rknpu", Node::Misc);
            tree.file("/sys/class/misc/rknpu/dev", "10:126\n");
            tree.add_rknpu(profile, "/sys/class/misc/rknpu/device");
        }
        tree
    }

    fn add_drm(&mut self, profile: Profile, minor: usize, node: Node) {
        for (name, leads_to) in
            [(format!("card{minor}"), Node::Card), (format!("renderD{}", 128 + minor), node)]
        {
            let device = format!("/sys/class/drm/{name}/device");
            self.node(format!("/dev/dri/{name}"), leads_to);
            match node {
                Node::Foreign(driver) => self.bind(&device, driver),
                _ => self.add_rknpu(profile, &device),
            }
        }
    }

    fn add_rknpu(&mut self, profile: Profile, device: &str) {
        let (name, compatible) = match profile {
            Profile::Rk3576 => ("27700000.npu", "rockchip,rk3576-rknpu"),
            _ => ("fdab0000.npu", "rockchip,rk3588-rknpu"),
        };
        self.link(device, format!("../../../{name}"));
        self.bind(device, "RKNPU");
        self.file(format!("{device}/of_node/compatible"), format!("{compatible}\0"));
        self.file(
            format!("{device}/uevent"),
            format!("DRIVER=RKNPU\nOF_NAME=npu\nOF_COMPATIBLE_0={compatible}\nOF_COMPATIBLE_N=1\n"),
        );
        let cells = if profile == Profile::Rk3582 { "leakage\0cores\0" } else { "leakage\0" };
        self.file(format!("{device}/of_node/nvmem-cell-names"), cells);
        let devfreq = format!("/sys/class/devfreq/{name}");
        self.file(format!("{devfreq}/cur_freq"), format!("{}\n", profile.clock_hz()));
        self.file(format!("{devfreq}/governor"), "rknpu_ondemand\n");
        self.file("/sys/kernel/debug/rknpu/delayms", format!("{}\n", POWER_OFF_DELAY.as_millis()));
        let [major, minor, patch] = profile.version();
        self.file("/sys/module/rknpu/version", format!("{major}.{minor}.{patch}\n"));
    }

    fn add_rocket(&mut self) {
        self.node("/dev/accel/accel0", Node::Npu);
        self.link("/sys/class/accel/accel0/device", "../../../rknn");
        self.link("/sys/bus/platform/drivers/rocket/module", "../../../../module/rocket");
        for name in ["fdab0000.npu", "fdac0000.npu", "fdad0000.npu"] {
            let core = format!("/sys/bus/platform/drivers/rocket/{name}");
            self.link(&core, format!("../../../../devices/platform/{name}"));
            self.file(format!("{core}/of_node/compatible"), "rockchip,rk3588-rknn-core\0");
            let delay = format!("{}\n", POWER_OFF_DELAY.as_millis());
            self.file(format!("{core}/power/autosuspend_delay_ms"), delay);
        }
    }

    fn bind(&mut self, device: &str, driver: &str) {
        self.link(format!("{device}/driver"), format!("../../../bus/platform/drivers/{driver}"));
    }

    fn file(&mut self, path: impl Into<PathBuf>, contents: impl Into<String>) {
        self.0.insert(path.into(), Entry::File(contents.into()));
    }

    fn link(&mut self, path: impl Into<PathBuf>, target: impl Into<String>) {
        self.0.insert(path.into(), Entry::Link(target.into()));
    }

    fn node(&mut self, path: impl Into<PathBuf>, node: Node) {
        self.0.insert(path.into(), Entry::Node(node));
    }

    pub fn read_dir(&self, directory: &Path) -> rustix::io::Result<Vec<PathBuf>> {
        let names =
            self.0.keys().filter_map(|path| path.strip_prefix(directory).ok()?.iter().next());
        let mut entries: Vec<PathBuf> = names.map(|name| directory.join(name)).collect();
        entries.dedup();
        if entries.is_empty() { Err(Errno::NOENT) } else { Ok(entries) }
    }

    pub fn read_link(&self, path: &Path) -> rustix::io::Result<PathBuf> {
        match self.0.get(path).ok_or(Errno::NOENT)? {
            Entry::Link(target) => Ok(target.into()),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn read(&self, path: &Path) -> rustix::io::Result<Vec<u8>> {
        match self.0.get(path).ok_or(Errno::NOENT)? {
            Entry::File(contents) => Ok(contents.clone().into_bytes()),
            _ => Err(Errno::ISDIR),
        }
    }

    pub fn node_at(&self, path: &Path) -> rustix::io::Result<Node> {
        match self.0.get(path) {
            Some(Entry::Node(node)) => Ok(*node),
            _ => Err(Errno::NOENT),
        }
    }
}
