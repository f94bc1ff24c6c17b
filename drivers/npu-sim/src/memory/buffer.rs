//! One buffer, as the CPU and the NPU each see it.
//!
//! The two have separate copies, and only syncs move data between them. Each cache line's state
//! says what the CPU's copy should hold, so a line is dirty when it holds anything else. That takes
//! no page faults and no third copy, and it notices writes by other processes.

use std::fs::File;
use std::io;
use std::ops::Range;

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::Span;
use crate::violation::{Check, Record, Violation};

const LINE: usize = 64;
type LineBytes = [u8; LINE];

/// What the CPU sees of a line that the NPU has written, until it syncs. With the old bytes there, a
/// missing sync could hide behind an equal earlier result, and rewriting a marker would go unseen.
const STALE: LineBytes = *b"Stale! The NPU wrote this line, and no sync has fetched it yet. ";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Line {
    /// Dirty from the start, whatever it holds.
    Dirty,
    /// Clean unless the copies differ, but not yet synced to the device.
    Fresh,
    /// Clean unless the copies differ.
    Synced,
    /// Clean if the CPU's copy is [`STALE`].
    Written,
}

impl Line {
    fn is_dirty(self, cpu: &LineBytes, npu: &LineBytes) -> bool {
        // Unlike `==`, which calls `memcmp`, this is a few inline vector instructions.
        let differs = |other: &LineBytes| cpu.iter().zip(other).fold(0, |d, (a, b)| d | a ^ b) != 0;
        match self {
            Self::Dirty => true,
            Self::Fresh | Self::Synced => differs(npu),
            Self::Written => differs(&STALE),
        }
    }
}

/// How the CPU's cache treats a new buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caching {
    Clean,
    Dirty,
    Uncached,
}

struct NpuSide {
    bytes: MmapMut,
    lines: Vec<Line>,
}

pub(crate) struct Buffer {
    /// The NPU's addresses for it, in whole pages.
    pub span: Span,
    pub caching: Caching,
    /// Whether it is an imported dma-buf.
    pub is_foreign: bool,
    /// Holds the CPU's copy.
    pub file: File,
    cpu: MmapRaw,
    npu: Mutex<NpuSide>,
}

/// Zeroed shared memory of a fixed size.
pub(crate) fn memfd(name: &str, len: usize) -> io::Result<File> {
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(file)
}

/// Refuses to map `more` bytes if that would leave little of a limited address space. A buffer is
/// mapped twice here, and the next allocation on the heap would abort the process.
fn leave_room_for_the_heap(more: usize) -> io::Result<()> {
    const ROOM: u64 = 96 << 20;
    let Some(limit) = getrlimit(Resource::As).current else { return Ok(()) };
    let status = std::fs::read_to_string("/proc/self/status")?;
    let size =
        status.lines().find_map(|line| line.strip_prefix("VmSize:")?.split_whitespace().next());
    let used = size.and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) << 10;
    if used + more as u64 + ROOM > limit { Err(Errno::NOMEM.into()) } else { Ok(()) }
}

impl Buffer {
    pub fn new(span: Span, caching: Caching) -> io::Result<Self> {
        Self::over(memfd("npu-buffer", span.len())?, span, caching)
    }

    /// A buffer whose CPU side is an existing file.
    pub fn foreign(file: File, span: Span, caching: Caching) -> io::Result<Self> {
        Ok(Self { is_foreign: true, ..Self::over(file, span, caching)? })
    }

    fn over(file: File, span: Span, caching: Caching) -> io::Result<Self> {
        let state = if caching == Caching::Dirty { Line::Dirty } else { Line::Fresh };
        leave_room_for_the_heap(2 * span.len())?;
        let mut lines = Vec::new();
        lines.try_reserve_exact(span.len() / LINE).map_err(|_| Errno::NOMEM)?;
        lines.resize(span.len() / LINE, state);
        // A file keeps the NPU's copy out of the process's private memory, where leaks are sought.
        // SAFETY: Nothing else ever has the file.
        let bytes = unsafe { MmapMut::map_mut(&memfd("npu-side", span.len())?)? };
        let npu = Mutex::new(NpuSide { bytes, lines });
        let cpu = MmapOptions::new().len(span.len()).map_raw(&file)?;
        Ok(Self { span, caching, is_foreign: false, file, cpu, npu })
    }

    pub fn cpu_pointer(&self) -> *mut u8 {
        self.cpu.as_mut_ptr()
    }

    /// Copies bytes out of the CPU's side, as the kernel does.
    pub fn cpu_read(&self, offsets: Range<usize>) -> Vec<u8> {
        assert!(offsets.start <= offsets.end && offsets.end <= self.span.len());
        let mut bytes = vec![0; offsets.len()];
        // SAFETY: The range is inside the mapping, and the vector is as long.
        unsafe { self.cpu_pointer().add(offsets.start).copy_to(bytes.as_mut_ptr(), bytes.len()) };
        bytes
    }

    pub fn cpu_write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset.checked_add(bytes.len()).is_some_and(|end| end <= self.span.len()));
        // SAFETY: The range is inside the mapping, to which this type holds no reference.
        unsafe { self.cpu_pointer().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    fn offsets(&self, span: &Span) -> Range<usize> {
        span.start - self.span.start..span.end - self.span.start
    }

    /// Shows `visit` the state, CPU bytes and NPU bytes of each line that `span` touches. It returns
    /// whether the line is at fault, and gives new bytes for the CPU through its last argument.
    /// The result is the address of the first line at fault.
    fn each_line(
        &self,
        span: &Span,
        mut visit: impl FnMut(&mut Line, &LineBytes, &mut LineBytes, &mut Option<LineBytes>) -> bool,
    ) -> Option<usize> {
        let NpuSide { bytes, lines } = &mut *self.npu.lock();
        let npu = bytes.as_chunks_mut::<LINE>().0;
        let offsets = self.offsets(span);
        let mut first_fault = None;
        for index in offsets.start / LINE..offsets.end.div_ceil(LINE) {
            let (state, mut update) = (&mut lines[index], None);
            // SAFETY: `lines` has an entry for each line of the mapping. Others may write the
            // shared memory at any time, so it is only ever copied, and any bytes are valid.
            let (place, cpu) = unsafe {
                let place = self.cpu_pointer().cast::<LineBytes>().add(index);
                (place, place.read())
            };
            if visit(state, &cpu, &mut npu[index], &mut update) {
                first_fault.get_or_insert(self.span.start + index * LINE);
            }
            if let Some(bytes) = update {
                // SAFETY: As above.
                unsafe { place.write(bytes) };
            }
        }
        first_fault
    }

    /// The address of the first line that holds unsynced CPU writes.
    pub fn first_dirty(&self, span: &Span) -> Option<usize> {
        if self.caching == Caching::Uncached {
            return None;
        }
        self.each_line(span, |state, cpu, npu, _| state.is_dirty(cpu, npu))
    }

    /// Writes dirty lines back.
    pub fn sync_to_device(&self, span: &Span) {
        self.each_line(span, |state, cpu, npu, _| {
            if state.is_dirty(cpu, npu) {
                (*state, *npu) = (Line::Synced, *cpu);
            } else if *state == Line::Fresh {
                *state = Line::Synced;
            }
            false
        });
    }

    /// Discards the CPU's cached lines.
    pub fn sync_from_device(&self, span: &Span) -> Result<(), Violation> {
        let lost = self.each_line(span, |state, cpu, npu, update| {
            let dirty = state.is_dirty(cpu, npu);
            if dirty || *state == Line::Written {
                (*state, *update) = (Line::Synced, Some(*npu));
            }
            dirty
        });
        at_fault(lost, Check::DiscardedWrite, "a sync from the device discarded the dirty line")
    }

    /// Lets the NPU read `extent`, of which it uses `runs`.
    pub fn npu_read<T>(
        &self,
        extent: &Span,
        runs: &[Span],
        record: &Record,
        read: impl FnOnce(&[u8]) -> T,
    ) -> T {
        let unsynced = runs.iter().find_map(|run| {
            if self.caching == Caching::Uncached {
                self.sync_to_device(run);
            }
            self.each_line(run, |state, cpu, npu, _| {
                *state == Line::Fresh || state.is_dirty(cpu, npu)
            })
        });
        record.note(at_fault(unsynced, Check::UnsyncedRead, "the NPU read the unsynced line"));
        read(&self.npu.lock().bytes[self.offsets(extent)])
    }

    /// Lets the NPU write `runs`, which lie in `extent`.
    pub fn npu_write(
        &self,
        extent: &Span,
        runs: &[Span],
        record: &Record,
        write: impl FnOnce(&mut [u8]),
    ) {
        let uncached = self.caching == Caching::Uncached;
        let mut first_dirty = None;
        for run in runs {
            if uncached {
                self.sync_to_device(run);
            }
            first_dirty = first_dirty.or(self.each_line(run, |state, cpu, npu, update| {
                let dirty = state.is_dirty(cpu, npu);
                if dirty {
                    // The CPU's bytes win in the end.
                    *state = Line::Dirty;
                } else {
                    (*state, *update) = (Line::Written, Some(STALE));
                }
                dirty
            }));
        }
        record.note(at_fault(first_dirty, Check::DirtyWrite, "the NPU wrote the dirty line"));
        write(&mut self.npu.lock().bytes[self.offsets(extent)]);
        if uncached {
            runs.iter().for_each(|run| record.note(self.sync_from_device(run)));
        }
    }
}

fn at_fault(line: Option<usize>, check: Check, what: &str) -> Result<(), Violation> {
    line.map_or(Ok(()), |address| Err(check.broken(format!("{what} at {address:#x}"))))
}
