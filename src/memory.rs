//! How much memory the machine has, and has left.

use std::fs;
use std::path::{Path, PathBuf};

/// The machine's memory, as seen below one root directory.
#[derive(Clone, Debug)]
pub struct SystemMemory {
    root: PathBuf,
    /// The lesser of the RAM and the limits of this process's cgroup and its ancestors.
    pub capacity: usize,
}

impl SystemMemory {
    pub fn new(root: &Path) -> Self {
        let membership = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let cgroup = Path::new(
            membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default(),
        );
        let limits = cgroup.ancestors().filter_map(|group| {
            fs::read_to_string(root.join("sys/fs/cgroup").join(group).join("memory.max"))
                .ok()?
                .trim()
                .parse()
                .ok()
        });
        let capacity = limits.chain(meminfo(root, "MemTotal:")).min().unwrap_or(usize::MAX);
        Self { root: root.into(), capacity }
    }

    /// What can still be taken while a twentieth of the capacity stays free for everyone else.
    pub fn headroom(&self) -> usize {
        meminfo(&self.root, "MemAvailable:")
            .map_or(usize::MAX, |available| available.saturating_sub(self.capacity / 20))
    }
}

fn meminfo(root: &Path, key: &str) -> Option<usize> {
    let text = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let kibibytes =
        text.lines().find_map(|line| line.strip_prefix(key))?.trim_end_matches("kB").trim();
    Some(kibibytes.parse::<usize>().ok()? << 10)
}

#[test]
fn the_tightest_cgroup_bounds_the_capacity() {
    let root = tempfile::tempdir().unwrap();
    let write = |path: &str, text: &str| {
        fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
        fs::write(root.path().join(path), text).unwrap();
    };
    write("proc/meminfo", "MemTotal:    8000 kB\nMemAvailable:   1000 kB\n");
    assert_eq!(SystemMemory::new(root.path()).capacity, 8000 << 10);
    assert_eq!(SystemMemory::new(root.path()).headroom(), 600 << 10);

    write("proc/self/cgroup", "0::/system.slice/ork.service\n");
    write("sys/fs/cgroup/system.slice/ork.service/memory.max", "max\n");
    write("sys/fs/cgroup/system.slice/memory.max", "4096\n");
    assert_eq!(SystemMemory::new(root.path()).capacity, 4096);
}
