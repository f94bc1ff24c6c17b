//! What a process holds, as the kernel counts it.

use std::fs;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub resident_bytes: usize,
    /// The resident bytes that are neither shared nor from a file.
    pub private_bytes: usize,
    /// The most that has ever been resident.
    pub peak_bytes: usize,
    pub address_space: usize,
    pub threads: usize,
    /// Descriptors and mappings. The daemon is not dumpable, so only root can count them.
    pub handles: Option<[usize; 2]>,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}"));
        let status = read("status").unwrap();
        let field = |key| -> usize {
            let value = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
            value.split_whitespace().next().unwrap().parse().unwrap()
        };
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).map(Iterator::count);
        let mappings = read("maps").map(|maps| maps.lines().count());
        Self {
            resident_bytes: field("VmRSS:") << 10,
            private_bytes: field("RssAnon:") << 10,
            peak_bytes: field("VmHWM:") << 10,
            address_space: field("VmSize:") << 10,
            threads: field("Threads:"),
            handles: descriptors.ok().zip(mappings.ok()).map(Into::into),
        }
    }
}
