//! The vendor driver's actions and buffers.

use std::io;
use std::os::fd::RawFd;
use std::time::Instant;

use rustix::io::Errno;

use super::drm::Object;
use super::{Call, Request};
use crate::memory::{Caching, Placement};
use crate::sysfs::POWER_OFF_DELAY;
use crate::{Check, Injection, Profile};

const NON_CONTIGUOUS: usize = 0x001;
const CACHEABLE: usize = 0x002;
const WRITE_COMBINE: usize = 0x004;
pub(super) const KERNEL_MAPPING: usize = 0x008;
const LIMIT_IOVA_ALIGNMENT: usize = 0x400;

const TO_DEVICE: usize = 1;
const FROM_DEVICE: usize = 2;

impl Call<'_> {
    pub(super) fn rknpu_ioctl(&mut self, fd: RawFd, request: &mut Request) -> io::Result<()> {
        // Powering up again programs the MMU.
        if self.state.jobs.is_empty() && self.state.last_request.elapsed() >= POWER_OFF_DELAY {
            self.state.is_mmu_off = false;
        }
        let result = match request.command().1 {
            0x40 => self.action(request),
            0x41 => self.rknpu_submit(fd, request),
            0x42 => self.mem_create(fd, request),
            0x43 => self.mem_map(fd, request),
            0x44 => self.close_handle(fd, request.u32(0)),
            0x45 => self.mem_sync(request),
            _ => Err(Errno::INVAL.into()),
        };
        self.state.last_request = Instant::now();
        result
    }

    /// A reset clears the MMU's registers. The driver then attaches the same IOMMU domain again,
    /// which newer kernels skip as no change.
    pub(super) fn reset(&mut self) {
        self.state.counters.resets += 1;
        self.state.is_mmu_off = self.profile == Profile::Rk3588RknpuLinux612;
    }

    pub(super) fn action(&mut self, request: &mut Request) -> io::Result<()> {
        let [major, minor, patch] = self.profile.version();
        let value = match request.u32(0) {
            0 => 0x4649_5245,
            1 => major * 10_000 + minor * 100 + patch,
            2 => self.profile.clock_hz(),
            action @ (4 | 19) => Err(self.refuse(Check::Forbidden, format!("action {action}")))?,
            6 => {
                if !self.state.reset_allowed {
                    self.violate(Check::Forbidden, "a reset fails every other user's job");
                }
                self.reset();
                request.u32(4)
            }
            13..=17 => request.u32(4),
            18 => self.profile.has_iommu().into(),
            22 | 23 => 0,
            24 if self.profile.since_0_9_6() => {
                self.state.faults.has(Injection::ForeignDomain).into()
            }
            25 if self.profile.since_0_9_6() => self.check_domain(request.u32(4)).map(|()| 0)?,
            _ => Err(Errno::INVAL)?,
        };
        request.set_u32(4, value);
        Ok(())
    }

    pub(super) fn check_domain(&self, domain: usize) -> io::Result<()> {
        match domain {
            0 => Ok(()),
            _ => Err(self.refuse(Check::Forbidden, format!("IOMMU domain {domain} was asked for"))),
        }
    }

    fn mem_create(&mut self, fd: RawFd, request: &mut Request) -> io::Result<()> {
        self.check_domain(request.u32(40))?;
        let (handle, flags, size) = (request.u32(0), request.u32(4), request.u64(8));
        let (handle, object) = match self.state.object(fd, handle) {
            Some(object) => (handle, object),
            None if size == 0 => Err(Errno::INVAL)?,
            None => {
                if flags & NON_CONTIGUOUS == 0 || flags & (CACHEABLE | WRITE_COMBINE) == 0 {
                    self.violate(Check::Forbidden, format!("a create has the flags {flags:#x}"));
                }
                let packed =
                    flags & LIMIT_IOVA_ALIGNMENT != 0 && self.profile.version() > [0, 9, 6];
                let placement = if packed { Placement::Packed } else { Placement::Aligned };
                let caching = match flags & CACHEABLE {
                    0 => Caching::Uncached,
                    _ if packed => Caching::Dirty,
                    _ => Caching::Clean,
                };
                let buffer = self.place(fd, size, placement, caching, None)?;
                self.state.counters.creates += 1;
                self.state.add_handle(fd, buffer, flags, false)?
            }
        };
        request.set_u32(0, handle);
        request.set_u64(8, object.buffer.span.len());
        request.set_u64(16, object.pointer);
        request.set_u64(24, object.buffer.span.start);
        Ok(())
    }

    fn mem_map(&self, fd: RawFd, request: &mut Request) -> io::Result<()> {
        let object = self.state.object(fd, request.u32(0)).ok_or(Errno::NOENT)?;
        if object.imported {
            Err(Errno::INVAL)?;
        }
        request.set_u64(8, object.offset);
        Ok(())
    }

    /// Follows a kernel pointer, which the real driver does unchecked.
    pub(super) fn dereference(&self, pointer: usize) -> io::Result<Object> {
        if pointer == 0 {
            Err(Errno::INVAL)?;
        }
        let object = self.state.objects().find(|object| object.pointer == pointer).cloned();
        object.ok_or_else(|| self.refuse(Check::StaleObject, "obj_addr names no live buffer"))
    }

    fn mem_sync(&mut self, request: &Request) -> io::Result<()> {
        let (flags, offset, size) = (request.u32(0), request.u64(16), request.u64(24));
        let Object { buffer, flags: created_with, .. } = self.dereference(request.u64(8))?;
        if created_with & CACHEABLE == 0 {
            Err(Errno::INVAL)?;
        }
        let len = buffer.span.len();
        if flags & (TO_DEVICE | FROM_DEVICE) == 0 || size == 0 || offset.saturating_add(size) > len
        {
            let detail = format!("flags {flags} for {size} bytes at {offset} of {len}");
            self.violate(Check::EmptySync, detail);
            return Ok(());
        }
        let start = buffer.span.start + offset;
        let span =
            if self.profile.since_0_9_6() { start..start + size } else { buffer.span.clone() };
        if flags & TO_DEVICE != 0 {
            self.sync_to_device(&buffer, &span);
        }
        if flags & FROM_DEVICE != 0 {
            self.sync_from_device(&buffer, &span);
        }
        Ok(())
    }
}
