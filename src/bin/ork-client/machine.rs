//! What sysfs and procfs say about the machine. Every file is optional, and none needs root.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

/// The files under one root. Paths in and out are as the machine itself would spell them.
pub struct Machine {
    root: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    Cpu,
    Dram,
    Npu,
    Gpu,
}

#[derive(Serialize)]
pub struct Clock {
    pub part: Part,
    /// The kernel's name for the device, or for the group of CPUs.
    pub name: String,
    pub governor: String,
    pub hertz: Option<u64>,
    /// The most that the hardware offers.
    pub top_hertz: Option<u64>,
    /// The most that the kernel now allows.
    pub limit_hertz: Option<u64>,
    #[serde(skip)]
    pub governor_file: String,
    #[serde(skip)]
    pub limit_file: String,
}

#[derive(Serialize)]
pub struct Temperature {
    pub zone: String,
    pub celsius: f64,
}

#[derive(Serialize)]
pub struct Memory {
    pub total_bytes: usize,
    pub available_bytes: usize,
}

impl Machine {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub fn text(&self, path: &str) -> Option<String> {
        let text = fs::read_to_string(self.path(path)).ok()?;
        Some(text.trim_end_matches(['\n', '\0']).to_owned())
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// The last part of a link's target.
    pub fn link(&self, path: &str) -> Option<String> {
        let target = fs::read_link(self.path(path)).ok()?;
        Some(Path::new(target.file_name()?).display().to_string())
    }

    /// The board's name for itself.
    pub fn model(&self) -> Option<String> {
        self.text("/sys/firmware/devicetree/base/model")
    }

    pub fn compatible(&self) -> Vec<String> {
        let list = self.text("/sys/firmware/devicetree/base/compatible").unwrap_or_default();
        list.split_terminator('\0').map(String::from).collect()
    }

    pub fn kernel(&self) -> Option<String> {
        self.text("/proc/sys/kernel/osrelease")
    }

    pub fn memory(&self) -> Option<Memory> {
        let meminfo = self.text("/proc/meminfo")?;
        let bytes = |key| {
            let kib = meminfo.lines().find_map(|line| line.strip_prefix(key))?;
            kib.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
        };
        Some(Memory { total_bytes: bytes("MemTotal:")?, available_bytes: bytes("MemAvailable:")? })
    }

    pub fn clocks(&self) -> Vec<Clock> {
        let cpus = self.list(CPUFREQ).into_iter().filter_map(|name| self.cpu_clock(name));
        let devices = self.list(DEVFREQ).into_iter().filter_map(|name| self.device_clock(name));
        cpus.chain(devices).collect()
    }

    /// The hottest first.
    pub fn temperatures(&self) -> Vec<Temperature> {
        let read = |zone: String| {
            let file = |name| self.text(&format!("/sys/class/thermal/{zone}/{name}"));
            let thousandths: i32 = file("temp")?.parse().ok()?;
            Some(Temperature { zone: file("type")?, celsius: f64::from(thousandths) / 1000.0 })
        };
        let mut zones: Vec<_> =
            self.list("/sys/class/thermal").into_iter().filter_map(read).collect();
        zones.sort_by(|a, b| b.celsius.total_cmp(&a.celsius));
        zones
    }

    fn cpu_clock(&self, name: String) -> Option<Clock> {
        let file = |file| format!("{CPUFREQ}/{name}/{file}");
        let kilohertz = |name| self.number(&file(name))?.checked_mul(1000);
        Some(Clock {
            part: Part::Cpu,
            governor: self.text(&file("scaling_governor"))?,
            hertz: kilohertz("scaling_cur_freq"),
            top_hertz: kilohertz("cpuinfo_max_freq"),
            limit_hertz: kilohertz("scaling_max_freq"),
            governor_file: file("scaling_governor"),
            limit_file: file("scaling_max_freq"),
            name,
        })
    }

    fn device_clock(&self, name: String) -> Option<Clock> {
        let file = |file| format!("{DEVFREQ}/{name}/{file}");
        let steps = self.text(&file("available_frequencies")).unwrap_or_default();
        Some(Clock {
            part: match name.as_str() {
                "dmc" => Part::Dram,
                _ if name.ends_with(".npu") => Part::Npu,
                _ if name.contains(".gpu") => Part::Gpu,
                _ => return None,
            },
            governor: self.text(&file("governor"))?,
            hertz: self.number(&file("cur_freq")),
            top_hertz: steps.split_whitespace().filter_map(|step| step.parse().ok()).max(),
            limit_hertz: self.number(&file("max_freq")),
            governor_file: file("governor"),
            limit_file: file("max_freq"),
            name,
        })
    }

    fn number(&self, path: &str) -> Option<u64> {
        self.text(path)?.parse().ok()
    }
}

const CPUFREQ: &str = "/sys/devices/system/cpu/cpufreq";
const DEVFREQ: &str = "/sys/class/devfreq";
