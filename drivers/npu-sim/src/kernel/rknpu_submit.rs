//! The vendor driver's blocking submit.

use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::MutexGuard;
use rustix::io::Errno;

use super::drm::Object;
use super::request::u32_at;
use super::rknpu::KERNEL_MAPPING;
use super::{Call, Request};
use crate::npu::Chain;
use crate::violation::{Check, Violation, require};
use crate::{Injection, Profile};

const PC: usize = 0x01;
const NONBLOCK: usize = 0x02;
const FENCES: usize = 0x18;

/// The size of a task entry, and the offsets of the fields that the kernel uses.
const ENTRY: usize = 40;
const INT_MASK: usize = 12;
const INT_STATUS: usize = 20;
const REGCFG_AMOUNT: usize = 24;
const REGCMD_ADDR: usize = 32;

const DPU_INTERRUPTS: usize = 0x300;
const MOST_TASKS: usize = 4095;

/// One core's part of the task array.
struct Share {
    core: usize,
    offsets: Range<usize>,
    entries: Vec<u8>,
}

impl Call<'_> {
    pub(super) fn rknpu_submit(&mut self, fd: RawFd, request: &mut Request) -> io::Result<()> {
        self.state.counters.submits += 1;
        let (flags, timeout_ms, total) = (request.u32(0), request.u32(4), request.u32(12));
        if total == 0 || request.u32(56) >> self.profile.cores() != 0 || flags & FENCES != 0 {
            Err(Errno::INVAL)?;
        }
        self.check_domain(request.u32(32))?;
        let array = self.dereference(request.u64(24))?;
        let shares = shares(request, &array).map_err(|v| self.refuse(v.check, v.detail))?;
        let mask = request.u32(56);
        self.state.counters.core_masks[mask] += 1;
        request.set_u32(56, mask.max(1));
        if self.state.is_mmu_off {
            return Err(self.refuse(Check::MmuOff, "the job's addresses were taken as physical"));
        }
        if !self.profile.since_0_9_6() && self.state.faults.interrupts() {
            Err(Errno::INTR)?;
        }
        let chains = self.fetch(&shares).map_err(|violation| {
            self.record.add(violation);
            self.reset_after_timeout()
        })?;

        let is_queued = chains.iter().any(|chain| self.load_of(chain.core) > 0);
        let job = self.accept(fd, chains, Duration::from_millis(timeout_ms as u64));
        // If such a job fails while it waits for its core, the kernel frees it and leaves it queued.
        if matches!(mask, 0 | 2 | 4) && (is_queued || job.fault == Some(Injection::Stall)) {
            self.violate(Check::Forbidden, format!("a job with mask {mask} waited for its core"));
        }
        let number = self.enqueue(job.clone());
        self.sleep_until_due(number, None);
        let record = self.record;
        MutexGuard::unlocked(&mut self.state, || job.run(record));
        self.state.jobs.remove(&number);

        for Share { offsets, entries, .. } in shares {
            if array.buffer.cpu_read(offsets.clone()) != entries {
                self.violate(Check::TaskArray, "the task entries changed during the submit");
            }
            array.buffer.cpu_write(offsets.end - ENTRY + INT_STATUS, &0x300u32.to_le_bytes());
        }
        match job.fault {
            Some(Injection::BystanderReset) => {
                self.reset();
                Err(Errno::INVAL)?;
            }
            Some(Injection::Stall) => Err(Errno::INVAL)?,
            Some(Injection::Timeout | Injection::Dead | Injection::LateWrite(_)) => {
                Err(self.reset_after_timeout())?;
            }
            _ => request.set_u32(16, total),
        }
        if self.profile.since_0_9_6() {
            // The kernel counts from when the job gets its cores.
            let on_cores = job.modelled_time - super::jobs::SUBMIT_TIME;
            request.set_u64(48, on_cores.as_nanos().try_into().unwrap_or(usize::MAX));
        }
        Ok(())
    }

    fn reset_after_timeout(&mut self) -> Errno {
        self.reset();
        Errno::TIMEDOUT
    }

    /// The kernel starts each core's first program, and the links lead to the rest.
    fn fetch(&self, shares: &[Share]) -> Result<Vec<Chain>, Violation> {
        let mut chains = Vec::new();
        for Share { core, entries, .. } in shares {
            let mask = u32_at(entries, entries.len() - ENTRY + INT_MASK);
            require!(mask == DPU_INTERRUPTS, InterruptMask, "the last task waits for {mask:#x}");
            let (address, words) =
                (u32_at(entries, REGCMD_ADDR), u32_at(entries, REGCFG_AMOUNT) + 4);
            let mut chain = Chain::new(*core);
            chain.fetch(&self.state.window, address, words, entries.len() / ENTRY, self.record)?;
            chains.push(chain);
        }
        let weights: Vec<_> = chains.iter().flat_map(Chain::fp16_weights).collect();
        if weights.windows(2).any(|pair| !Arc::ptr_eq(pair[0], pair[1])) {
            self.violate(Check::ScatteredWeights, "a job reads fp16 weights from several buffers");
        }
        if self.profile == Profile::Rk3576 {
            self.violate(Check::Unsupported, "an RK3588 program was sent to an RK3576");
        }
        Ok(chains)
    }
}

/// Checks a submit's fields, and reads the entries of each core in its mask.
fn shares(request: &Request, array: &Object) -> Result<Vec<Share>, Violation> {
    let (flags, mask) = (request.u32(0), request.u32(56));
    require!(flags & NONBLOCK == 0, Forbidden, "a non-blocking submit resets other jobs");
    require!(flags & PC != 0, SubmitFields, "the PC flag is missing");
    require!(request.u32(4) != 0, SubmitFields, "a timeout of 0 resets the NPU");
    require!(request.u64(40) == 0, SubmitFields, "task_base_addr is not 0");
    require!(!matches!(mask, 5 | 6), SubmitFields, "core mask {mask} never starts");
    require!(array.flags & KERNEL_MAPPING != 0, TaskArray, "the kernel has no mapping of it");

    let cores = (0..3).filter(|core| mask.max(1) >> core & 1 != 0);
    let share = |core: usize| {
        let slot = if mask == 7 { core + 2 } else { core };
        let (start, count) = (request.u32(64 + 8 * slot), request.u32(68 + 8 * slot));
        require!(
            (1..=MOST_TASKS).contains(&count),
            SubmitFields,
            "core {core} has {count} tasks in slot {slot}"
        );
        let offsets = start * ENTRY..(start + count) * ENTRY;
        require!(
            offsets.end <= array.buffer.span.len(),
            TaskArray,
            "{count} entries from {start} run past its end"
        );
        Ok(Share { core, entries: array.buffer.cpu_read(offsets.clone()), offsets })
    };
    cores.map(share).collect()
}
