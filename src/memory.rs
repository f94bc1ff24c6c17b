//! How much memory the machine has, and has left.

use std::fs;
use std::path::{Path, PathBuf};

/// The machine's memory, as seen below one root directory.
#[derive(Clone, Debug)]
pub struct SystemMemory {
    root: PathBuf,
    /// The lesser of the RAM and the limits of this process's cgroup and its ancestors.
    pub capacity: usize,
    /// The folders of those cgroups that have a limit, and their limits.
    cgroups: Vec<(PathBuf, usize)>,
}

impl SystemMemory {
    pub fn new(root: &Path) -> Self {
        let membership = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let cgroup = Path::new(
            membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default(),
        );
        let folders = cgroup.ancestors().map(|group| root.join("sys/fs/cgroup").join(group));
        let cgroups: Vec<_> = folders
            .filter_map(|folder| number(&folder.join("memory.max"), "").map(|max| (folder, max)))
            .collect();
        let limits = cgroups.iter().map(|(_, max)| *max);
        let capacity = limits.chain(meminfo(root, "MemTotal:")).min().unwrap_or(usize::MAX);
        Self { root: root.into(), capacity, cgroups }
    }

    /// What can still be taken before the machine or a cgroup runs out. File caches count as free.
    pub fn available(&self) -> usize {
        let in_cgroups = self.cgroups.iter().filter_map(|(folder, max)| {
            let cache = |key| number(&folder.join("memory.stat"), key).unwrap_or(0);
            let current = number(&folder.join("memory.current"), "")?;
            Some((max + cache("active_file ") + cache("inactive_file ")).saturating_sub(current))
        });
        in_cgroups.chain(meminfo(&self.root, "MemAvailable:")).min().unwrap_or(usize::MAX)
    }

    /// What can still be taken while a twentieth of the capacity stays free for everyone else.
    pub fn headroom(&self) -> usize {
        self.available().saturating_sub(self.capacity / 20)
    }
}

fn meminfo(root: &Path, key: &str) -> Option<usize> {
    Some(number(&root.join("proc/meminfo"), key)? << 10)
}

/// The number that follows `key` at the start of a line.
fn number(file: &Path, key: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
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

    write("sys/fs/cgroup/system.slice/memory.current", "4000\n");
    write("sys/fs/cgroup/system.slice/memory.stat", "anon 9\ninactive_file 200\nactive_file 30\n");
    assert_eq!(SystemMemory::new(root.path()).available(), 326);
}
