//! How much memory the machine has, and has left.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};

use crate::quota::Meter;

/// Address space that weights and regions leave for drivers' working memory and for new sessions.
/// When there is none left, the next small allocation aborts the process.
const SPARE_ADDRESS_SPACE: usize = 96 << 20;
/// What an open session may still allocate: its longest message, decoded and answered.
const SESSION_ADDRESS_SPACE: usize = 2 << 20;

/// The machine's memory, as seen below one root directory.
#[derive(Clone, Debug)]
pub struct SystemMemory {
    root: PathBuf,
    /// The lesser of the RAM and the limits of this process's cgroup and its ancestors.
    pub capacity: usize,
    /// The open sessions, for each of which some address space is kept.
    pub sessions: Meter,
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
        // Past `memory.high` a process is not killed, but slowed until it might as well be.
        let limit = |folder: &Path| {
            ["memory.max", "memory.high"].iter().filter_map(|it| number(&folder.join(it), "")).min()
        };
        let cgroups: Vec<_> =
            folders.filter_map(|folder| limit(&folder).map(|limit| (folder, limit))).collect();
        let limits = cgroups.iter().map(|(_, max)| *max);
        let capacity = limits.chain(meminfo(root, "MemTotal:")).min().unwrap_or(usize::MAX);
        Self { root: root.into(), capacity, sessions: Meter::default(), cgroups }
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
        self.available().saturating_sub(self.capacity / 20).min(self.address_space())
    }

    /// What weights and regions can still map under `LimitAS=` or `ulimit -v`.
    pub fn address_space(&self) -> usize {
        self.unclaimed_address_space().saturating_sub(SPARE_ADDRESS_SPACE)
    }

    /// New sessions may use half of the spare, so that a full daemon can still be asked for status.
    pub fn has_room_for_a_session(&self) -> bool {
        self.unclaimed_address_space() > SPARE_ADDRESS_SPACE / 2
    }

    fn unclaimed_address_space(&self) -> usize {
        let limit = getrlimit(Resource::As).current.and_then(|it| usize::try_from(it).ok());
        limit.map_or(usize::MAX, |bytes| {
            let mapped = number(&self.root.join("proc/self/status"), "VmSize:").unwrap_or(0);
            bytes.saturating_sub((mapped << 10) + self.sessions.used() * SESSION_ADDRESS_SPACE)
        })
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

    write("sys/fs/cgroup/system.slice/ork.service/memory.high", "2048\n");
    write("sys/fs/cgroup/system.slice/ork.service/memory.current", "2000\n");
    let memory = SystemMemory::new(root.path());
    assert_eq!((memory.capacity, memory.available()), (2048, 48));
}
