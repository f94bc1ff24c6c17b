//! Where in a model file a weight came from, so that the plug-in need not keep a copy of it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// A range of a file, and the digest of what it held.
#[derive(Debug)]
pub struct Origin {
    path: PathBuf,
    offset: u64,
    len: usize,
    digest: blake3::Hash,
}

impl Origin {
    /// Identifies `bytes` if they lie in a read-only mapping of a file, and drops their pages from
    /// this process's memory. ggml keeps the mapping, but has no more use for that part of it.
    pub fn take(bytes: &[u8]) -> Option<Self> {
        let maps = fs::read("/proc/self/maps").ok()?;
        let find = |byte| maps.split(|&byte| byte == b'\n').find_map(|line| locate(line, byte));
        let ((path, offset), last) = (find(bytes.first()?)?, find(bytes.last()?)?);
        if last != (path, offset + bytes.len() as u64 - 1) {
            return None;
        }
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
        Some(Self { path: path.to_owned(), offset, len: bytes.len(), digest })
    }

    /// Reads the same bytes again, or fails.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        File::open(&self.path)
            .and_then(|file| file.read_exact_at(&mut bytes, self.offset))
            .with_context(|| format!("{:?} has changed or gone since it was loaded", self.path))?;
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
fn locate<'maps>(line: &'maps [u8], byte: &u8) -> Option<(&'maps Path, u64)> {
    let (numbers, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
    let hexadecimal = |field: &str| u64::from_str_radix(field, 16).ok();
    let mut fields = str::from_utf8(numbers).ok()?.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let (start, end) = (hexadecimal(start)?, hexadecimal(end)?);
    let (permissions, offset) = (fields.next()?, hexadecimal(fields.next()?)?);
    let address = std::ptr::from_ref(byte).addr() as u64;
    (permissions == "r--s" && (start..end).contains(&address))
        .then(|| (Path::new(OsStr::from_bytes(path)), offset + address - start))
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
        let [_, origin] = [(); 2].map(|()| Origin::take(&mapping[100..90_000]).unwrap());
        assert_eq!(origin.read().unwrap(), content[65636..155_536]);
        assert_eq!(mapping[..], content[65536..]);

        file.write_all_at(&[255], 70_000).unwrap();
        assert!(origin.read().unwrap_err().to_string().contains("has changed"));
        fs::remove_file(&path).unwrap();
        assert!(origin.read().unwrap_err().to_string().contains("my model-1.gguf"));
    }

    #[test]
    fn heap_memory_has_no_origin_and_is_left_alone() {
        let bytes = vec![7; 1 << 20];
        assert!(Origin::take(&bytes).is_none());
        assert!(bytes.iter().all(|&byte| byte == 7));
    }
}
