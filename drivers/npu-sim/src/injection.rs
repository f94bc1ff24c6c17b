//! Faults that a test can bring about.

use std::time::Duration;

use crate::{Symptom, Trigger};

/// Something that goes wrong through no fault of the driver's.
///
/// The first seven strike one job, the next three one request, and the rest last until
/// [`Board::heal`](crate::Board::heal).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Injection {
    /// The job times out with half its output written. `rocket` reports success all the same.
    Timeout,
    /// Another process resets the NPU: `EINVAL` from `rknpu`, a lost job on `rocket`.
    BystanderReset,
    /// Other users hold the cores for three timeouts, played a hundred times faster. `rknpu` then
    /// gives `EINVAL`. On `rocket` waits time out meanwhile, and the job runs afterwards.
    Stall,
    /// The job writes its output only after this long, or once the board is healed. Until then
    /// `rknpu` blocks, to end in `ETIMEDOUT`, and `rocket`'s waits time out.
    LateWrite(Duration),
    /// The job reports success and writes nothing.
    NothingWritten,
    /// The job reports success, but one element of each task's output is wrong.
    WrongAnswer,
    /// The job reports success, but one element in all of its output is wrong: an integer by one,
    /// and a float by half the largest magnitude in its row. The element is never a zero, which
    /// could be padding, unless the whole task gave zeros.
    WrongElement {
        /// Chooses the task and the element.
        seed: u64,
    },
    /// A signal interrupts the next request that can be interrupted.
    Interrupted,
    /// A create fails with `ENOMEM`.
    OutOfMemory {
        /// Which create from now, the next being 1.
        nth: u64,
    },
    /// A create fails as in a full address window: `EFAULT` on `rknpu`, `ENOSPC` on `rocket`.
    OutOfAddresses {
        /// Which create from now, the next being 1.
        nth: u64,
    },
    /// Every job times out with nothing written.
    Dead,
    /// This core gives wrong answers. On `rocket`, a job gets the core that has least to do.
    BadCore(usize),
    /// The NPU takes fp16 subnormals for zeros. No report says whether a real one does.
    FlushSubnormals,
    /// Jobs of one kind go wrong.
    Defect {
        /// The kind.
        trigger: Trigger,
        /// How they go wrong.
        symptom: Symptom,
        /// 1 to strike every such job, 30 for every thirtieth.
        every: u64,
    },
    /// Other processes fill `rknpu`'s address window. On `rocket`, pages run out instead.
    WindowTaken {
        /// The bytes that this process can hold in all.
        free: usize,
    },
    /// Free addresses lie in small holes, so that larger creates fail as with `WindowTaken`.
    Fragmented {
        /// The bytes in the largest hole.
        largest: usize,
    },
    /// Another process has switched `rknpu` to its own IOMMU domain, where imports then land.
    ForeignDomain,
    /// Opening the node gives `EACCES`, as a wrong group does.
    OpenDenied,
    /// Opening the node gives `EPERM`, as a unit's device policy does.
    OpenForbidden,
    /// The kernel driver has not probed yet.
    NodeMissing,
    /// Syncs to the device are lost, as if the driver had left them out.
    DropSyncsToDevice,
    /// Syncs from the device are lost, as if the driver had left them out.
    DropSyncsFromDevice,
}

impl Injection {
    /// A defect that strikes every job of its kind.
    pub const fn defect(trigger: Trigger, symptom: Symptom) -> Self {
        Self::Defect { trigger, symptom, every: 1 }
    }

    fn strikes_one_job(self) -> bool {
        use Injection::*;
        matches!(
            self,
            Timeout
                | BystanderReset
                | Stall
                | LateWrite(_)
                | NothingWritten
                | WrongAnswer
                | WrongElement { .. }
        )
    }
}

/// The faults in force, and those that are waiting for their turn.
#[derive(Default)]
pub(crate) struct Faults {
    active: Vec<Injection>,
    /// Each with the number of jobs still to pass before it becomes active.
    delayed: Vec<(u64, Injection)>,
    /// How many jobs have met a defect's trigger.
    triggered: u64,
}

impl Faults {
    pub fn add(&mut self, after_jobs: u64, fault: Injection) {
        match (after_jobs, fault) {
            (0, _) => self.active.push(fault),
            _ => self.delayed.push((after_jobs, fault)),
        }
    }

    pub fn has(&self, fault: Injection) -> bool {
        self.active.contains(&fault)
    }

    /// Uses up the first active fault that `matches`.
    pub fn take(&mut self, matches: impl Fn(Injection) -> bool) -> Option<Injection> {
        let index = self.active.iter().position(|&fault| matches(fault))?;
        Some(self.active.remove(index))
    }

    pub fn interrupts(&mut self) -> bool {
        self.take(|fault| fault == Injection::Interrupted).is_some()
    }

    /// Counts a job, and returns the fault that strikes it.
    pub fn next_job(&mut self) -> Option<Injection> {
        let dead = self.has(Injection::Dead).then_some(Injection::Dead);
        let fault = dead.or_else(|| self.take(Injection::strikes_one_job));
        for (jobs, delayed) in std::mem::take(&mut self.delayed) {
            self.add(jobs - 1, delayed);
        }
        fault
    }

    /// Counts a job that meets a defect's trigger, and returns the symptom if its turn has come.
    pub fn next_symptom(&mut self, meets: impl Fn(Trigger) -> bool) -> Option<Symptom> {
        let (symptom, every) = self.active.iter().find_map(|&fault| match fault {
            Injection::Defect { trigger, symptom, every } if meets(trigger) => {
                Some((symptom, every))
            }
            _ => None,
        })?;
        self.triggered += 1;
        self.triggered.is_multiple_of(every).then_some(symptom)
    }

    /// Counts a create, and returns the fault that strikes it.
    pub fn next_create(&mut self) -> Option<Injection> {
        use Injection::{OutOfAddresses, OutOfMemory};
        for fault in &mut self.active {
            if let OutOfMemory { nth } | OutOfAddresses { nth } = fault {
                *nth = nth.saturating_sub(1);
            }
        }
        self.take(|fault| matches!(fault, OutOfMemory { nth: 0 } | OutOfAddresses { nth: 0 }))
    }

    /// Whether other processes leave room for `len` more bytes, when this one holds `held`.
    pub fn leave_room(&self, len: usize, held: usize) -> bool {
        self.active.iter().all(|&fault| match fault {
            Injection::WindowTaken { free } => len <= free.saturating_sub(held),
            Injection::Fragmented { largest } => len <= largest,
            _ => true,
        })
    }
}
