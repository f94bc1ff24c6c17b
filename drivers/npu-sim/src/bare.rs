//! One NPU core with no kernel above it.

use std::io;
use std::sync::Arc;

use crate::memory::{Buffer, Caching, PAGE, Placement, WINDOW, Window};
use crate::npu::{Chain, Outcome};
use crate::violation::{Record, Violation};

/// One core and uncached memory at addresses of the caller's choice, for replaying programs.
pub struct BareNpu {
    window: Window,
    buffers: Vec<Arc<Buffer>>,
}

impl BareNpu {
    /// Maps the pages of each piece of memory at its address. No two pieces may share a page.
    pub fn new(memory: &[(usize, &[u8])]) -> io::Result<Self> {
        let mut npu = Self { window: Window::new(WINDOW), buffers: Vec::new() };
        for &(address, bytes) in memory {
            let pages = address / PAGE * PAGE..(address + bytes.len()).next_multiple_of(PAGE);
            let buffer = Buffer::new(pages, Caching::Uncached)?;
            buffer.cpu_write(address % PAGE, bytes);
            npu.buffers.push(npu.window.insert(buffer, Placement::Packed));
        }
        Ok(npu)
    }

    /// Runs `tasks` linked programs, the first of which is `words` words long, trailer included.
    pub fn run(&self, address: usize, words: usize, tasks: usize) -> Result<(), Violation> {
        let (mut chain, record) = (Chain::new(0), Record::default());
        match chain.fetch(&self.window, address, words, tasks, &record) {
            Ok(()) => chain.run(Outcome::Right, &record),
            Err(violation) => record.add(violation),
        }
        record.all().into_iter().next().map_or(Ok(()), Err)
    }

    /// Copies memory out.
    pub fn read(&self, address: usize, len: usize) -> Result<Vec<u8>, Violation> {
        let buffer = self.window.resolve(&(address..address.saturating_add(len)), "the result")?;
        let offset = address - buffer.span.start;
        Ok(buffer.cpu_read(offset..offset + len))
    }
}
