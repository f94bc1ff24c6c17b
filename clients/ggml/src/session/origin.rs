//! Where in a model file a weight came from, so that the plug-in need not keep a copy of it.
//!
//! ggml passes only the bytes. They lie either in a mapping of the file, or in memory that the loader
//! has just filled from a descriptor that is still open.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, ensure};
use rustix::param::page_size;
use twox_hash::XxHash3_64;

/// A range of a file, and the digest of what it held.
#[derive(Clone, Debug)]
pub struct Origin {
    /// Open, since its path may come to name another file or none.
    file: Arc<File>,
    path: PathBuf,
    offset: u64,
    len: usize,
    digest: u64,
}

/// The files of the loaded models. Each has one descriptor, which closes with its last weight.
#[derive(Default)]
pub struct ModelFiles(HashMap<FileName, Weak<File>>);

/// A file as `/proc` names it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct FileName {
    path: PathBuf,
    inode: u64,
}

impl ModelFiles {
    /// Finds the file that `bytes` came from. If they lie in a mapping of it, this also drops their
    /// pages from the process's memory: ggml keeps the mapping, but has no more use for that part.
    pub fn take(&mut self, bytes: &[u8]) -> Option<Origin> {
        let mapped = self.find_mapped(bytes);
        let is_mapped = mapped.is_some();
        let (name, file, offset) = mapped.or_else(|| self.find_just_read(bytes))?;
        let digest = XxHash3_64::oneshot(bytes);
        if is_mapped {
            drop_mapped_pages(bytes);
        }
        self.0.retain(|_, file| file.strong_count() > 0);
        self.0.insert(name.clone(), Arc::downgrade(&file));
        Some(Origin { file, path: name.path, offset, len: bytes.len(), digest })
    }

    fn find_mapped(&self, bytes: &[u8]) -> Option<(FileName, Arc<File>, u64)> {
        let maps = fs::read("/proc/self/maps").ok()?;
        let find = |byte| maps.split(|&byte| byte == b'\n').find_map(|line| locate(line, byte));
        let ((name, offset), last) = (find(bytes.first()?)?, find(bytes.last()?)?);
        let is_one_range = last == (name.clone(), offset + bytes.len() as u64 - 1);
        let file = self.open(&name, &name.path).filter(|_| is_one_range)?;
        Some((name, file, offset))
    }

    fn find_just_read(&self, bytes: &[u8]) -> Option<(FileName, Arc<File>, u64)> {
        fs::read_dir("/proc/self/fd").ok()?.flatten().find_map(|descriptor| {
            let link = descriptor.path();
            let inode = fs::metadata(&link).ok().filter(fs::Metadata::is_file)?.ino();
            let facts =
                fs::read_to_string(Path::new("/proc/self/fdinfo").join(descriptor.file_name()))
                    .ok()?;
            let position: u64 = facts.lines().next()?.strip_prefix("pos:")?.trim().parse().ok()?;
            let latest = position.checked_sub(bytes.len() as u64)?;
            let name = FileName { path: fs::read_link(&link).ok()?, inode };
            let file = self.open(&name, &link)?;
            let offset = search_backwards(&file, latest, bytes)?;
            Some((name, file, offset))
        })
    }

    fn open(&self, name: &FileName, path: &Path) -> Option<Arc<File>> {
        self.0.get(name).and_then(Weak::upgrade).or_else(|| File::open(path).ok().map(Arc::new))
    }
}

impl Origin {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The size of the whole file.
    pub fn file_bytes(&self) -> Option<usize> {
        self.file.metadata().ok()?.len().try_into().ok()
    }

    /// Reads the same bytes again, or fails.
    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        self.file
            .read_exact_at(bytes, self.offset)
            .with_context(|| format!("{:?} is shorter now, or cannot be read", self.path))?;
        ensure!(self.held(bytes), "{:?} has changed since it was loaded", self.path);
        Ok(())
    }

    /// Whether these are the bytes that it held.
    pub fn held(&self, bytes: &[u8]) -> bool {
        bytes.len() == self.len && XxHash3_64::oneshot(bytes) == self.digest
    }
}

/// The pages that hold nothing but these bytes.
pub fn whole_pages(bytes: &[u8]) -> *const [u8] {
    let pages = bytes.get(bytes.as_ptr().align_offset(page_size())..).unwrap_or_default();
    &pages[..pages.len() / page_size() * page_size()]
}

/// `bytes` lie in a shared mapping of a file.
fn drop_mapped_pages(bytes: &[u8]) {
    let pages = whole_pages(bytes);
    let (start, len) = (pages.cast_mut().cast(), pages.len());
    // SAFETY: the pages read the same afterwards.
    unsafe {
        // `--mlock` locks the file from its start to the last tensor that ggml keeps.
        libc::munlock(start, len);
        // This makes the pages a mapping of their own. Otherwise the kernel would map megabytes of
        // them back in with each small tensor that ggml keeps between them.
        libc::madvise(start, len, libc::MADV_RANDOM);
        libc::madvise(start, len, libc::MADV_DONTNEED);
    }
}

/// The offset at which a file has `bytes`: `latest`, or as much less as a reader has buffered.
fn search_backwards(file: &File, latest: u64, bytes: &[u8]) -> Option<u64> {
    /// C's library buffers one of the file system's blocks, of which ZFS has the largest.
    const MOST_BUFFERED: usize = 128 << 10;
    const CHUNK: usize = 256 << 10;

    let first = latest.saturating_sub(MOST_BUFFERED as u64);
    let head = &bytes[..bytes.len().min(4096)];
    let mut window = vec![0; usize::try_from(latest - first).ok()? + head.len()];
    file.read_exact_at(&mut window, first).ok()?;
    let mut buffer = vec![0; bytes.len().min(CHUNK)];
    let has_all = |&offset: &u64| {
        bytes.chunks(CHUNK).zip((offset..).step_by(CHUNK)).all(|(chunk, offset)| {
            let read = &mut buffer[..chunk.len()];
            file.read_exact_at(read, offset).is_ok() && read == chunk
        })
    };
    // GGUF aligns its tensors, but whisper.cpp's format does not.
    (0..=window.len() - head.len())
        .rev()
        .filter(|&start| window[start] == head[0] && window[start..].starts_with(head))
        .map(|start| first + start as u64)
        .find(has_all)
}

/// The file and offset of `byte`, if this line of `/proc/self/maps` covers it.
fn locate(line: &[u8], byte: &u8) -> Option<(FileName, u64)> {
    let (numbers, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
    let hexadecimal = |field: &str| u64::from_str_radix(field, 16).ok();
    let mut fields = str::from_utf8(numbers).ok()?.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (start, end) = (hexadecimal(start)?, hexadecimal(end)?);
    let (permissions, offset) = (fields.next()?, hexadecimal(fields.next()?)?);
    let (_device, inode) = (fields.next()?, fields.next()?.parse().ok()?);
    let address = ptr::from_ref(byte).addr() as u64;
    (permissions == "r--s" && (start..end).contains(&address)).then(|| {
        (FileName { path: OsStr::from_bytes(path).into(), inode }, offset + address - start)
    })
}

#[cfg(test)]
mod tests {
    use std::io::{BufReader, Read};

    use super::*;

    fn read(origin: &Origin) -> Result<Vec<u8>> {
        let mut bytes = vec![0; origin.len];
        origin.read(&mut bytes).map(|()| bytes)
    }

    #[test]
    fn mapped_bytes_are_read_again_until_the_file_changes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("my model-1.gguf");
        let content: Vec<u8> = (0..=250).cycle().take(200_000).collect();
        fs::write(&path, &content).unwrap();
        let file = File::options().read(true).write(true).open(&path).unwrap();
        // SAFETY: the file changes only after the last use of the mapping.
        let mapping = unsafe { memmap2::MmapOptions::new().offset(65536).map(&file) }.unwrap();

        // The second time, the range spans three mappings.
        let mut files = ModelFiles::default();
        let [first, origin] = [(); 2].map(|()| files.take(&mapping[100..90_000]).unwrap());
        assert!(Arc::ptr_eq(&first.file, &origin.file));
        fs::remove_file(&path).unwrap();
        assert_eq!(read(&origin).unwrap(), content[65636..155_536]);
        assert_eq!(mapping[..], content[65536..]);

        file.write_all_at(&[255], 70_000).unwrap();
        assert!(read(&origin).unwrap_err().to_string().contains("has changed"));
        file.set_len(0).unwrap();
        assert!(read(&origin).unwrap_err().to_string().contains("my model-1.gguf"));
    }

    #[test]
    fn bytes_that_have_just_been_read_are_found_in_their_open_file() {
        let content: Vec<u8> = (0..50_000u32).flat_map(u32::to_le_bytes).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, &content).unwrap();
        // Its position runs ahead of what has been asked for, as that of C's `FILE` does.
        let mut reader = BufReader::with_capacity(4096, File::open(&file).unwrap());
        let (mut files, mut offset) = (ModelFiles::default(), 0);
        for len in [97, 640, 100_002, 99_261] {
            let mut bytes = vec![0; len];
            reader.read_exact(&mut bytes).unwrap();
            let origin = files.take(&bytes).unwrap();
            assert_eq!((origin.offset, read(&origin).unwrap()), (offset, bytes));
            offset += len as u64;
        }
    }

    #[test]
    fn heap_memory_has_no_origin_and_is_left_alone() {
        let bytes = vec![7; 1 << 20];
        assert!(ModelFiles::default().take(&bytes).is_none());
        assert!(bytes.iter().all(|&byte| byte == 7));
    }
}
