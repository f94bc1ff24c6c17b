//! The simulated board as a driver and a test see it.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::Arc;

use ork_linux::dma_buf::SYNC_REQUEST;
use ork_linux::{Linux, Syscalls};
use parking_lot::{Condvar, Mutex};

use crate::kernel::{Call, Request, State, is_simulated_dma_buf};
use crate::violation::Record;
use crate::{Counters, DmaBufSyncs, Injection, Profile, Violation};

/// A Rockchip board's kernel and NPU.
pub struct Board {
    profile: Profile,
    poses_as_real: bool,
    state: Mutex<State>,
    healed: Condvar,
    record: Record,
}

impl Board {
    /// A healthy board that has just booted.
    pub fn new(profile: Profile) -> Arc<Self> {
        Self::boot(profile, false)
    }

    /// The same, but [`Syscalls::is_simulated`] is false, so that a test reaches what a driver does
    /// only on real boards. Each board has a boot id of its own, so a second one is a reboot.
    pub fn posing_as_real(profile: Profile) -> Arc<Self> {
        Self::boot(profile, true)
    }

    fn boot(profile: Profile, poses_as_real: bool) -> Arc<Self> {
        let (state, record) = (Mutex::new(State::new(profile)), Record::default());
        Arc::new(Self { profile, poses_as_real, state, healed: Condvar::new(), record })
    }

    /// What is being simulated.
    pub fn profile(&self) -> Profile {
        self.profile
    }

    /// Brings a fault about. Several that strike one job each take turns.
    pub fn inject(&self, fault: Injection) {
        self.inject_after(0, fault);
    }

    /// Brings a fault about once `jobs` more jobs have been submitted.
    pub fn inject_after(&self, jobs: u64, fault: Injection) {
        self.state.lock().faults.add(jobs, fault);
    }

    /// Withdraws every fault, and lets delayed jobs go on. Violations stay on record.
    pub fn heal(&self) {
        self.state.lock().heal();
        self.healed.notify_all();
    }

    /// Stops treating a reset request as a violation.
    pub fn allow_reset(&self) {
        self.state.lock().reset_allowed = true;
    }

    /// The violations so far, up to the first thousand. Each was also logged as an error.
    pub fn violations(&self) -> Vec<Violation> {
        self.record.all()
    }

    /// Panics if there has been any violation.
    #[track_caller]
    pub fn assert_clean(&self) {
        if let all @ [first, ..] = self.violations().as_slice() {
            panic!("{} violations on {}, the first being {first}", all.len(), self.profile);
        }
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        self.state.lock().counters()
    }

    /// The syncs so far of a dma-buf, through any of its descriptors, and whether or not it was
    /// imported. Only the newest thousand dma-bufs are remembered.
    pub fn dma_buf_syncs(&self, dma_buf: BorrowedFd) -> DmaBufSyncs {
        let inode = rustix::fs::fstat(dma_buf).map(|status| status.st_ino);
        let state = self.state.lock();
        inode.ok().and_then(|inode| state.dma_buf_syncs.get(&inode).copied()).unwrap_or_default()
    }

    /// The banks given to A and to B by the tasks since the last call.
    pub fn take_bank_splits(&self) -> BTreeSet<(usize, usize)> {
        std::mem::take(&mut self.state.lock().bank_splits)
    }

    fn enter(&self) -> Call<'_> {
        let (profile, state) = (self.profile, self.state.lock());
        Call { profile, state, healed: &self.healed, record: &self.record }
    }
}

impl Syscalls for Board {
    fn is_simulated(&self) -> bool {
        !self.poses_as_real
    }

    /// A busy machine without VNNI has taken four seconds over a millisecond's work.
    fn slowdown(&self) -> f64 {
        4000.0
    }

    fn is_dma_buf(&self, fd: BorrowedFd) -> bool {
        is_simulated_dma_buf(fd.as_raw_fd()) || Linux.is_dma_buf(fd)
    }

    fn read_dir(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        Ok(self.enter().tree().read_dir(path)?)
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(self.enter().tree().read_link(path)?)
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        Ok(self.enter().tree().read(path)?)
    }

    fn open(&self, path: &Path) -> io::Result<RawFd> {
        self.enter().open(path)
    }

    unsafe fn close(&self, fd: RawFd) {
        self.enter().close(fd);
    }

    unsafe fn ioctl(&self, fd: RawFd, request: u32, argument: &mut [u8]) -> io::Result<i32> {
        // A client may share a real dma-buf with a daemon whose NPU is simulated.
        // SAFETY: the descriptor is only asked what it is, and the caller vouches for the argument.
        unsafe {
            if request == SYNC_REQUEST && Linux.is_dma_buf(BorrowedFd::borrow_raw(fd)) {
                return Linux.ioctl(fd, request, argument);
            }
        }
        // SAFETY: The caller vouches for the argument's pointers.
        let mut request = unsafe { Request::copy_in(request, argument) }?;
        let result = self.enter().ioctl(fd, &mut request);
        request.copy_out(argument);
        result
    }

    fn map(&self, fd: RawFd, offset: u64, len: usize) -> io::Result<NonNull<u8>> {
        self.enter().map(fd, offset, len)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, _len: usize) {
        self.enter().unmap(start);
    }
}
