//! Mapping a file, and telling its format.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::Error;
use crate::error::{Malformed, malformed};
use crate::tensor::Storage;

/// A kind of file. It is told from the contents, never from the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "the names are the formats' own")]
#[non_exhaustive]
pub enum Format {
    Gguf,
    Safetensors,
    Npy,
}

impl Format {
    pub(crate) fn of(bytes: &[u8]) -> Result<Self, Malformed> {
        match bytes {
            [b'G', b'G', b'U', b'F', ..] => Ok(Self::Gguf),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Ok(Self::Npy),
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
            [] => Err(malformed!("the file is empty")),
            [b'P', b'K', 3, 4, ..] => Err(malformed!(
                "this is a zip archive (npz or PyTorch); save it with numpy.save or as safetensors"
            )),
            _ if bytes.starts_with(b"version https://git-lfs") => {
                Err(malformed!("this is a Git LFS pointer; fetch the file with `git lfs pull`"))
            }
            _ => Err(malformed!("this is not a GGUF, safetensors or npy file")),
        }
    }
}

pub(crate) fn map(path: &Path) -> Result<Storage, Error> {
    let map = || -> io::Result<Storage> {
        // Checked before opening, which would wait for ever on a FIFO.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        // SAFETY: `Model::open` requires that the file not change while it is mapped.
        Ok(Arc::new(unsafe { Mmap::map(&File::open(path)?) }?))
    };
    map().map_err(Error::read(path))
}
