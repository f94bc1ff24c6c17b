//! Where in a model file a weight came from, so that the plug-in need not keep a copy of it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, ensure};

/// A range of a file, and the digest of what it held.
#[derive(Debug)]
pub struct Origin {
    /// Open, since its path may come to name another file or none.
    file: Arc<File>,
    path: PathBuf,
    offset: u64,
    len: usize,
    digest: blake3::Hash,
}

/// The files of the loaded models. Each has one descriptor, which closes with its last weight.
#[derive(Default)]
pub struct ModelFiles(HashMap<MappedFile, Weak<File>>);

/// A file as `/proc/self/maps` names it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct MappedFile {
    path: PathBuf,
    inode: u64,
}

impl ModelFiles {
    /// Identifies `bytes` if they lie in a read-only mapping of a file, and drops their pages from
    /// this process's memory. ggml keeps the mapping, but has no more use for that part of it.
    pub fn take(&mut self, bytes: &[u8]) -> Option<Origin> {
        let maps = fs::read("/proc/self/maps").ok()?;
        let find = |byte| maps.split(|&byte| byte == b'\n').find_map(|line| locate(line, byte));
        let ((mapped, offset), last) = (find(bytes.first()?)?, find(bytes.last()?)?);
        if last != (mapped.clone(), offset + bytes.len() as u64 - 1) {
            return None;
        }
        let file = self.open(&mapped)?;
        let digest = blake3::hash(bytes);
        let page = page_size();
        let pages = bytes.get(bytes.as_ptr().align_offset(page)..).unwrap_or_default();
        // The first advice makes these pages a mapping of their own. Otherwise the kernel would map
        // megabytes of them back in with each small tensor that ggml keeps between them.
        for advice in [libc::MADV_RANDOM, libc::MADV_DONTNEED] {
            // SAFETY: the pages belong to a shared mapping of a file, so they read the same after.
            unsafe {
                libc::madvise(pages.as_ptr().cast_mut().cast(), pages.len() / page * page, advice)
            };
        }
        Some(Origin { file, path: mapped.path, offset, len: bytes.len(), digest })
    }

    fn open(&mut self, mapped: &MappedFile) -> Option<Arc<File>> {
        self.0.get(mapped).and_then(Weak::upgrade).or_else(|| {
            let file = Arc::new(File::open(&mapped.path).ok()?);
            self.0.retain(|_, file| file.strong_count() > 0);
            self.0.insert(mapped.clone(), Arc::downgrade(&file));
            Some(file)
        })
    }
}

impl Origin {
    /// Reads the same bytes again, or fails.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.file
            .read_exact_at(&mut bytes, self.offset)
            .with_context(|| format!("{:?} is shorter now, or cannot be read", self.path))?;
        let same = blake3::hash(&bytes) == self.digest;
        ensure!(same, "{:?} has changed since it was loaded", self.path);
        Ok(bytes)
    }
}

fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    usize::try_from(unsafe { libc::getauxval(libc::AT_PAGESZ) }).expect("a 64-bit target")
}

/// The file and offset of `byte`, if this line of `/proc/self/maps` covers it.
fn locate(line: &[u8], byte: &u8) -> Option<(MappedFile, u64)> {
    let (numbers, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
    let hexadecimal = |field: &str| u64::from_str_radix(field, 16).ok();
    let mut fields = str::from_utf8(numbers).ok()?.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (start, end) = (hexadecimal(start)?, hexadecimal(end)?);
    let (permissions, offset) = (fields.next()?, hexadecimal(fields.next()?)?);
    let (_device, inode) = (fields.next()?, fields.next()?.parse().ok()?);
    let address = std::ptr::from_ref(byte).addr() as u64;
    (permissions == "r--s" && (start..end).contains(&address)).then(|| {
        (MappedFile { path: OsStr::from_bytes(path).into(), inode }, offset + address - start)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!(origin.read().unwrap(), content[65636..155_536]);
        assert_eq!(mapping[..], content[65536..]);

        file.write_all_at(&[255], 70_000).unwrap();
        assert!(origin.read().unwrap_err().to_string().contains("has changed"));
        file.set_len(0).unwrap();
        assert!(origin.read().unwrap_err().to_string().contains("my model-1.gguf"));
    }

    #[test]
    fn heap_memory_has_no_origin_and_is_left_alone() {
        let bytes = vec![7; 1 << 20];
        assert!(ModelFiles::default().take(&bytes).is_none());
        assert!(bytes.iter().all(|&byte| byte == 7));
    }
}
