//! Which cores are the big ones.

use std::fs;

use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The part numbers of the Cortex-A53 and A55.
const LITTLE_PARTS: [u64; 2] = [0xd03, 0xd05];

/// The cores that this process may use.
#[derive(Clone, Debug)]
pub struct Cores {
    pub allowed: Vec<usize>,
    pub big: Vec<usize>,
}

impl Cores {
    pub fn detect() -> Self {
        let mask = sched_getaffinity(Some(getpid())).unwrap_or_default();
        let allowed = (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect();
        Self::classify(allowed, |core, file| {
            fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/{file}")).ok()
        })
    }

    /// `read` gives the contents of one of a core's files in sysfs.
    fn classify(allowed: Vec<usize>, read: impl Fn(usize, &str) -> Option<String>) -> Self {
        let capacity = |&core: &usize| read(core, "cpu_capacity")?.trim().parse::<u64>().ok();
        let capacity_by_part = |&core: &usize| {
            let midr = read(core, "regs/identification/midr_el1")?;
            let midr = u64::from_str_radix(midr.trim().trim_start_matches("0x"), 16).ok()?;
            Some(u64::from(!LITTLE_PARTS.contains(&(midr >> 4 & 0xfff))))
        };
        let capacities: Vec<u64> = (allowed.iter().map(capacity).collect::<Option<_>>())
            .or_else(|| allowed.iter().map(capacity_by_part).collect())
            .unwrap_or_else(|| vec![0; allowed.len()]);
        // The two big clusters of an RK3588 differ by a few percent.
        let enough = capacities.iter().max().map_or(0, |largest| (largest * 3).div_ceil(4));
        let big = allowed.iter().zip(capacities).filter(|&(_, capacity)| capacity >= enough);
        Self { big: big.map(|(&core, _)| core).collect(), allowed }
    }

    /// Keeps the calling thread on the big cores, if there is one for a thread of this `rank`.
    ///
    /// The owner may have narrowed the daemon's cores with `taskset` since it started, so neither
    /// this nor [`visit`] ever adds a core to a thread's mask.
    pub fn place(&self, rank: usize) {
        if rank < self.big.len() && self.big.len() < self.allowed.len() {
            let mask = own_mask();
            confine(&mask_of(self.big.iter().copied().filter(|&core| mask.is_set(core))));
        }
    }
}

/// Moves the calling thread to `core`, if its mask has that core, and leaves the mask as it was.
pub fn visit(core: usize) -> bool {
    let before = own_mask();
    let is_allowed = core < CpuSet::MAX_CPU && before.is_set(core);
    if is_allowed {
        let only = mask_of([core]);
        confine(&only);
        // The move takes a while, in which the owner may have set another mask.
        if own_mask() == only {
            confine(&before);
        }
    }
    is_allowed
}

fn own_mask() -> CpuSet {
    sched_getaffinity(None).unwrap_or_default()
}

fn mask_of(cores: impl IntoIterator<Item = usize>) -> CpuSet {
    let mut mask = CpuSet::new();
    for core in cores {
        mask.set(core);
    }
    mask
}

/// Placement is a preference: an empty mask, or a sandbox that forbids the call, costs only speed.
fn confine(mask: &CpuSet) {
    let _ = sched_setaffinity(None, mask);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn big(allowed: &[usize], name: &str, contents: &[&str]) -> Vec<usize> {
        let read = |core: usize, file: &str| file.ends_with(name).then(|| contents[core].into());
        Cores::classify(allowed.to_vec(), read).big
    }

    #[test]
    fn big_cores_are_found_by_capacity_or_part_within_the_mask() {
        let capacities = ["414\n", "414\n", "1002\n", "1024\n"];
        assert_eq!(big(&[0, 1, 2, 3], "cpu_capacity", &capacities), [2, 3]);
        assert_eq!(big(&[0, 1], "cpu_capacity", &capacities), [0, 1]);
        let parts = ["0x00000000412fd050\n", "0x00000000414fd0b0\n"];
        assert_eq!(big(&[0, 1], "midr_el1", &parts), [1]);
        assert_eq!(big(&[0], "midr_el1", &parts), [0]);
        assert_eq!(big(&[0, 1], "nothing", &[]), [0, 1]);
    }

    #[test]
    fn a_mask_that_the_owner_narrowed_is_never_widened() {
        let allowed = Cores::detect().allowed;
        let narrowed = mask_of([allowed[0]]);
        confine(&narrowed);
        let others = Cores { big: allowed[1..].to_vec(), allowed: allowed.clone() };
        (0..=allowed.len()).for_each(|rank| others.place(rank));
        assert_eq!(own_mask(), narrowed);
        for &core in &allowed {
            assert_eq!((visit(core), own_mask()), (core == allowed[0], narrowed));
        }
    }
}
