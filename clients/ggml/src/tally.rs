//! Counts operations in a file that `ork-client run` reads when the program has ended.
//!
//! Each line is `COUNT BACKEND TACTIC`. A process appends its own lines and then counts in a
//! mapping of them, which costs no system call and holds even if the process is killed.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use memmap2::{MmapMut, MmapOptions};
use ork_tensor::Backend;

const DIGITS: usize = 19;

pub struct Tally {
    file: File,
    lines: Vec<Line>,
}

struct Line {
    backend: Backend,
    tactic: String,
    digits: MmapMut,
}

impl Tally {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::options().read(true).append(true).open(path)?, lines: Vec::new() })
    }

    /// New lines in the same file, for a forked child. Sharing the parent's would lose counts.
    pub fn reopen(&self) -> io::Result<Self> {
        Self::open(Path::new(&format!("/proc/self/fd/{}", self.file.as_raw_fd())))
    }

    /// Counts one operation.
    pub fn count(&mut self, backend: Backend, tactic: &str) -> io::Result<()> {
        let known = self.lines.iter().position(|l| l.backend == backend && l.tactic == tactic);
        let index = known.map_or_else(|| self.append(backend, tactic), Ok)?;
        for digit in self.lines[index].digits.iter_mut().rev() {
            if *digit < b'9' {
                *digit += 1;
                break;
            }
            *digit = b'0';
        }
        Ok(())
    }

    fn append(&mut self, backend: Backend, tactic: &str) -> io::Result<usize> {
        let text = format!("{:0DIGITS$} {backend} {tactic}\n", 0);
        self.file.write_all(text.as_bytes())?;
        let start = self.file.stream_position()? - text.len() as u64;
        // SAFETY: others only append to the file, and these bytes are this process's own.
        let digits = unsafe { MmapOptions::new().offset(start).len(DIGITS).map_mut(&self.file) }?;
        self.lines.push(Line { backend, tactic: tactic.to_owned(), digits });
        Ok(self.lines.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_writers_keep_their_own_counts() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let [mut first, mut second] = [(); 2].map(|()| Tally::open(file.path()).unwrap());
        for _ in 0..1009 {
            first.count(Backend::Npu, "full-k").unwrap();
            second.count(Backend::Npu, "full-k").unwrap();
        }
        first.count(Backend::Cpu, "gemv").unwrap();
        let text = std::fs::read_to_string(file.path()).unwrap();
        let lines: Vec<_> = text.lines().map(|line| line.trim_start_matches('0')).collect();
        assert_eq!(lines, ["1009 npu full-k", "1009 npu full-k", "1 cpu gemv"]);
    }
}
