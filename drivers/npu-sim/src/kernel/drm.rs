//! What the DRM core does for both drivers: files, handles, import and export.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::{Call, Descriptor, Mapping, Request, State, dma_buf};
use crate::memory::{Buffer, Caching, PAGE, Placement, WINDOW, Window};
use crate::{Check, Injection, Profile};

/// A buffer as one file's handle names it.
#[derive(Clone)]
pub(super) struct Object {
    pub buffer: Arc<Buffer>,
    /// The kernel pointer that `rknpu` hands out.
    pub pointer: usize,
    /// Where to map it from the device file.
    pub offset: usize,
    /// `rknpu`'s flags from the create.
    pub flags: usize,
    pub imported: bool,
}

/// An open NPU node.
pub(super) struct NpuFile {
    pub objects: BTreeMap<usize, Object>,
    /// `rocket` gives each file its own window.
    pub window: Option<Window>,
}

impl State {
    pub(super) fn file(&mut self, fd: RawFd) -> rustix::io::Result<&mut NpuFile> {
        self.files.get_mut(&fd).ok_or(Errno::BADF)
    }

    pub(super) fn object(&self, fd: RawFd, handle: usize) -> Option<Object> {
        self.files.get(&fd)?.objects.get(&handle).cloned()
    }

    pub(super) fn objects(&self) -> impl Iterator<Item = &Object> {
        self.files.values().flat_map(|file| file.objects.values())
    }

    /// The window through which this file's jobs see memory.
    pub(super) fn window(&mut self, fd: RawFd) -> &mut Window {
        self.files.get_mut(&fd).and_then(|file| file.window.as_mut()).unwrap_or(&mut self.window)
    }

    /// Gives a buffer the lowest free handle of a file.
    pub(super) fn add_handle(
        &mut self,
        fd: RawFd,
        buffer: Arc<Buffer>,
        flags: usize,
        imported: bool,
    ) -> rustix::io::Result<(usize, Object)> {
        let serial = self.next_serial();
        let (pointer, offset) = (0xffff_ff80_0000_0000 | serial << 9, serial << 32);
        let object = Object { buffer, pointer, offset, flags, imported };
        let objects = &mut self.file(fd)?.objects;
        let handle = (1..).find(|handle| !objects.contains_key(handle)).ok_or(Errno::NOSPC)?;
        objects.insert(handle, object.clone());
        Ok((handle, object))
    }
}

pub(super) fn version(request: &mut Request, name: &str, numbers: [usize; 3]) {
    for (index, number) in numbers.into_iter().enumerate() {
        request.set_u32(4 * index, number);
    }
    request.set_string(16, name);
    request.set_string(32, "0");
    request.set_string(48, "simulated");
}

impl Call<'_> {
    pub(super) fn open_npu(&mut self, fd: RawFd) {
        let window = self.profile.is_rocket().then(|| Window::new(WINDOW));
        self.state.files.insert(fd, NpuFile { objects: BTreeMap::new(), window });
    }

    pub(super) fn close_npu(&mut self, fd: RawFd) {
        let file = self.state.files.remove(&fd);
        if self.state.jobs.extract_if(.., |_, job| job.fd == fd).count() > 0 {
            self.violate(Check::Lifetime, "a file was closed before its job was known to be over");
        }
        let survives = |buffer: Arc<Buffer>| {
            let mapped = |m: &Mapping| matches!(m, Mapping::Buffer(b) if Arc::ptr_eq(b, &buffer));
            let exported = |(_, descriptor): &(File, Descriptor)| matches!(descriptor, Descriptor::Export(b) if Arc::ptr_eq(b, &buffer));
            self.state.mappings.iter().any(mapped) || self.state.descriptors.values().any(exported)
        };
        let window = file.as_ref().and_then(|file| file.window.as_ref());
        if self.profile == Profile::Rk3588Rocket
            && window.is_some_and(|w| w.buffers().any(survives))
        {
            self.violate(Check::Lifetime, "a buffer outlives its file, which corrupts Linux 6.18");
        }
    }

    pub(super) fn drm_ioctl(&mut self, fd: RawFd, request: &mut Request) -> io::Result<()> {
        let name = if self.profile.is_rocket() { "rocket" } else { "rknpu" };
        match request.command().1 {
            0x00 => version(request, name, self.profile.version()),
            0x09 => self.close_handle(fd, request.u32(0))?,
            0x2d => {
                let buffer = self.state.object(fd, request.u32(0)).ok_or(Errno::NOENT)?.buffer;
                let exported =
                    self.state.install(buffer.file.try_clone()?, Descriptor::Export(buffer));
                request.set_i32(8, exported);
            }
            0x2e => {
                let handle = self.import(fd, dma_buf::reopen(request.i32(8))?)?;
                request.set_u32(0, handle);
            }
            _ => Err(Errno::INVAL)?,
        }
        Ok(())
    }

    /// Maps new memory, or a foreign dma-buf, into a file's window.
    pub(super) fn place(
        &mut self,
        fd: RawFd,
        size: usize,
        placement: Placement,
        caching: Caching,
        foreign: Option<File>,
    ) -> io::Result<Arc<Buffer>> {
        let (full, taken) = match self.profile {
            profile if profile.is_rocket() => (Errno::NOSPC, Errno::NOMEM),
            Profile::NoIommu => (Errno::INVAL, Errno::INVAL),
            _ => (Errno::FAULT, Errno::FAULT),
        };
        let len = size.checked_next_multiple_of(PAGE).ok_or(Errno::NOMEM)?;
        match self.state.faults.next_create() {
            Some(Injection::OutOfMemory { .. }) => Err(Errno::NOMEM)?,
            Some(_) => Err(full)?,
            None if !self.state.faults.leave_room(len, self.state.live_bytes()) => Err(taken)?,
            None => {}
        }
        let Some(span) = self.state.window(fd).find_room(len, placement) else {
            if self.profile.is_rocket() {
                self.violate(
                    Check::RocketJob,
                    format!("{len} more bytes overflow a file's window"),
                );
            }
            return Err(full.into());
        };
        let buffer = match foreign {
            Some(file) => Buffer::foreign(file, span, caching)?,
            None => Buffer::new(span, caching)?,
        };
        Ok(self.state.window(fd).insert(buffer, placement))
    }

    fn import(&mut self, fd: RawFd, dma_buf: File) -> io::Result<usize> {
        let buffer = match self.buffer_behind(&dma_buf) {
            Some(buffer) => {
                let mut objects = self.state.file(fd)?.objects.iter();
                if let Some((&handle, _)) = objects.find(|(_, o)| Arc::ptr_eq(&o.buffer, &buffer)) {
                    return Ok(handle);
                }
                // On `rocket` this leaves the buffer unmapped for the importing file.
                buffer
            }
            None if self.profile.is_rocket() => Err(Errno::INVAL)?,
            None => {
                let size = usize::try_from(dma_buf.metadata()?.len()).map_err(|_| Errno::INVAL)?;
                self.state.counters.imports += 1;
                let buffer =
                    self.place(fd, size, Placement::Aligned, Caching::Dirty, Some(dma_buf))?;
                if self.state.faults.has(Injection::ForeignDomain) {
                    self.state.window.remove(&buffer);
                }
                buffer
            }
        };
        Ok(self.state.add_handle(fd, buffer, 0, true)?.0)
    }

    pub(super) fn close_handle(&mut self, fd: RawFd, handle: usize) -> io::Result<()> {
        let Some(object) = self.state.file(fd)?.objects.remove(&handle) else {
            return Err(self.refuse(Check::Lifetime, format!("handle {handle} is not open")));
        };
        if self.state.jobs.values().any(|job| job.uses(&object.buffer)) {
            self.violate(Check::Lifetime, format!("handle {handle} was freed while a job uses it"));
        }
        Ok(())
    }
}
