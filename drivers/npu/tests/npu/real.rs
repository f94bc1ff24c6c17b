//! Boards that pose as real ones, with a state directory that outlives their reboots.

use std::os::fd::{BorrowedFd, RawFd};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};
use std::{fs, io};

use ork_driver_api::Driver;
use ork_linux::Syscalls;
use ork_npu::{Npu, NpuConfig, awaits_selftest};
use ork_npu_sim::{Board, Injection, Profile};
use tempfile::TempDir;

use crate::rig::{Rig, host};

pub const RECORD: &str = "npu-selftest.json";

/// A board that calls `watch` with each request's number, before the request and after it.
pub struct Watched<F> {
    pub board: Arc<Board>,
    pub watch: F,
}

impl<F: Fn(u32) + Send + Sync> Syscalls for Watched<F> {
    fn is_simulated(&self) -> bool {
        self.board.is_simulated()
    }

    fn is_dma_buf(&self, fd: BorrowedFd) -> bool {
        self.board.is_dma_buf(fd)
    }

    fn read_dir(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        self.board.read_dir(path)
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        self.board.read_link(path)
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.board.read(path)
    }

    fn open(&self, path: &Path) -> io::Result<RawFd> {
        self.board.open(path)
    }

    unsafe fn close(&self, fd: RawFd) {
        // SAFETY: passed on from the caller.
        unsafe { self.board.close(fd) }
    }

    unsafe fn ioctl(&self, fd: RawFd, request: u32, argument: &mut [u8]) -> io::Result<i32> {
        (self.watch)(request);
        // SAFETY: passed on from the caller.
        let reply = unsafe { self.board.ioctl(fd, request, argument) };
        (self.watch)(request);
        reply
    }

    fn map(&self, fd: RawFd, offset: u64, len: usize) -> io::Result<NonNull<u8>> {
        self.board.map(fd, offset, len)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: passed on from the caller.
        unsafe { self.board.unmap(start, len) }
    }
}

/// A daemon's state directory.
pub struct Disk(TempDir);

impl Disk {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with_record(text: &str) -> Self {
        let disk = Self::new();
        fs::write(disk.record(), text).unwrap();
        disk
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn record(&self) -> PathBuf {
        self.path().join(RECORD)
    }

    pub fn awaits_selftest(&self, profile: Profile) -> bool {
        awaits_selftest(&*Board::posing_as_real(profile), &NpuConfig::default(), Some(self.path()))
    }

    /// Starts a daemon's NPU, whose self-test may fail.
    pub fn start(&self, board: &Arc<Board>) -> Rig {
        Rig::tested(board, board.clone(), Some(self.path()), false)
    }

    /// Boots a board that has a defect, and starts the NPU. If the board freezes, the disk keeps
    /// what it had then.
    pub fn boot(&self, profile: Profile, defect: Injection) -> Rig {
        let board = Board::posing_as_real(profile);
        board.inject(defect);
        self.start_until(&board, false, |board| board.counters().freezes > 0)
    }

    /// Starts a daemon's NPU, but nothing reaches the disk once `is_frozen` has been true.
    pub fn start_until(
        &self,
        board: &Arc<Board>,
        thorough: bool,
        is_frozen: impl Fn(&Board) -> bool + Send + Sync + 'static,
    ) -> Rig {
        let on_disk = Arc::new(OnceLock::new());
        let (path, kept, watched) = (self.record(), on_disk.clone(), board.clone());
        let watch = move |_| {
            if is_frozen(&watched) {
                kept.get_or_init(|| fs::read(&path).unwrap());
            }
        };
        let kernel = Arc::new(Watched { board: board.clone(), watch });
        let rig = Rig::tested(board, kernel, Some(self.path()), thorough);
        on_disk.get().into_iter().for_each(|text| fs::write(self.record(), text).unwrap());
        rig
    }
}

impl Rig {
    /// An NPU whose self-test may have failed. `kernel` leads to `board`.
    pub fn tested(
        board: &Arc<Board>,
        kernel: Arc<dyn Syscalls>,
        state_dir: Option<&Path>,
        thorough: bool,
    ) -> Self {
        let npu = Npu::open(kernel, &NpuConfig::default(), state_dir).unwrap();
        let report = npu.self_test(thorough, &host());
        Self { board: board.clone(), npu, report }
    }
}
