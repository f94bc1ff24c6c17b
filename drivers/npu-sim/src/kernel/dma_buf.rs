//! dma-bufs, which here are memfds that the stand-in knows by name, and their fences.

use std::fs::{self, File};
use std::io;
use std::os::fd::{IntoRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::io::Errno;

use super::{Call, Descriptor, Request};
use crate::memory::{Buffer, PAGE, Window, memfd};
use crate::{Check, DmaBufSyncs};

const READ: usize = 1;
const WRITE: usize = 2;
const END: usize = 4;
/// How many dma-bufs have their syncs counted. Nothing tells the stand-in when one is gone.
const REMEMBERED: usize = 1000;

/// Allocates what every [`Board`](crate::Board), in any process, takes for a dma-buf from the system
/// heap: a sealed memfd named `dma-buf`, in whole pages.
pub fn dma_buf(len: usize) -> io::Result<OwnedFd> {
    let len = len.checked_next_multiple_of(PAGE).filter(|&len| len > 0).ok_or(Errno::INVAL)?;
    Ok(memfd("dma-buf", len)?.into())
}

pub(super) fn allocate(request: &mut Request) -> io::Result<()> {
    let fd = dma_buf(request.u64(0))?;
    request.set_i32(8, fd.into_raw_fd());
    Ok(())
}

pub fn is_simulated_dma_buf(fd: RawFd) -> bool {
    reopen(fd).is_ok()
}

/// Opens the dma-buf behind a descriptor that the caller owns.
pub(super) fn reopen(fd: RawFd) -> io::Result<File> {
    let path = format!("/proc/self/fd/{fd}");
    match fs::read_link(&path).map_err(|_| Errno::BADF)?.to_str() {
        Some("/memfd:dma-buf (deleted)" | "/memfd:npu-buffer (deleted)") => {
            File::options().read(true).write(true).open(path)
        }
        _ => Err(Errno::INVAL.into()),
    }
}

impl Call<'_> {
    /// The NPU's buffer for a dma-buf that it has imported or exported.
    pub(super) fn buffer_behind(&self, dma_buf: &File) -> Option<Arc<Buffer>> {
        let inode = |file: &File| file.metadata().ok().map(|metadata| metadata.ino());
        let wanted = inode(dma_buf);
        // An export may outlive its handle, and an import may be in another domain's window.
        let named = self.state.objects().map(|object| object.buffer.clone());
        let mut buffers = named.chain(self.state.windows().flat_map(Window::buffers));
        buffers.find(|buffer| inode(&buffer.file) == wanted)
    }

    pub(super) fn close_dma_buf(&self, fd: RawFd) {
        if is_simulated_dma_buf(fd) {
            // SAFETY: it is open, and whoever closes a descriptor owns it.
            unsafe { rustix::io::close(fd) };
        } else {
            self.violate(Check::Lifetime, format!("descriptor {fd} is not open"));
        }
    }

    pub(super) fn dma_buf_ioctl(&mut self, fd: RawFd, request: &mut Request) -> io::Result<()> {
        let file = reopen(fd).map_err(|_| Errno::NOTTY)?;
        let buffer = self.buffer_behind(&file);
        let pending = buffer.as_ref().and_then(|buffer| self.last_writer(buffer));
        match request.command() {
            (b'b', 0) => {
                let flags = request.u64(0);
                if flags & (READ | WRITE) == 0 || flags > READ | WRITE | END {
                    Err(Errno::INVAL)?;
                } else if self.state.faults.interrupts() {
                    Err(Errno::INTR)?;
                }
                if let Some(job) = pending {
                    self.wait_for(job, None);
                }
                let is_flush = flags & (END | WRITE) == END | WRITE;
                let is_invalidation = flags & (END | READ) == READ;
                let counts = self.syncs_of(file.metadata()?.ino());
                counts.flushes += usize::from(is_flush);
                counts.invalidations += usize::from(is_invalidation);
                // A heap syncs for the devices that have the buffer mapped, and an export for none.
                if let Some(buffer) = buffer.filter(|buffer| self.is_imported(buffer)) {
                    if is_flush {
                        self.sync_to_device(&buffer, &buffer.span);
                    } else if is_invalidation {
                        self.sync_from_device(&buffer, &buffer.span);
                    }
                }
            }
            (b'b', 2) => {
                // `/dev/null` always polls as ready; asking for the status is what runs the job.
                let fence =
                    self.state.install(File::open("/dev/null")?, Descriptor::Fence(pending));
                request.set_i32(4, fence);
            }
            _ => Err(Errno::NOTTY)?,
        }
        Ok(())
    }

    fn syncs_of(&mut self, inode: u64) -> &mut DmaBufSyncs {
        let all = &mut self.state.dma_buf_syncs;
        if all.len() >= REMEMBERED && !all.contains_key(&inode) {
            all.pop_first();
        }
        all.entry(inode).or_default()
    }

    fn is_imported(&self, buffer: &Arc<Buffer>) -> bool {
        let mut objects = self.state.objects();
        !self.profile.is_rocket()
            && objects.any(|object| object.imported && Arc::ptr_eq(&object.buffer, buffer))
    }

    pub(super) fn fence_info(
        &mut self,
        job: Option<usize>,
        request: &mut Request,
    ) -> io::Result<()> {
        if request.command() != (b'>', 4) {
            Err(Errno::NOTTY)?;
        }
        let status = match job {
            Some(job) if !self.wait_for(job, Some(std::time::Duration::ZERO)) => 0,
            Some(job) if self.state.cancelled.contains(&job) => -Errno::CANCELED.raw_os_error(),
            _ => 1,
        };
        request.set_i32(32, status);
        request.set_u32(40, 1);
        Ok(())
    }
}
