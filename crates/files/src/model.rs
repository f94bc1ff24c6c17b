//! A file of tensors, whatever its format.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

use crate::error::{Malformed, malformed};
use crate::tensor::Storage;
use crate::{Error, Tensor, gguf, npy, safetensors};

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

/// The tensors of a GGUF file with all its parts, of a safetensors file or all the shards that an
/// index names, or of an npy file.
pub struct Model {
    path: PathBuf,
    format: Format,
    tensors: Vec<Tensor>,
}

impl Model {
    /// Maps the file and checks its header. The file must not change while the model is in use.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = map(path)?;
        if let Some(index) = safetensors::Index::of((*file).as_ref()) {
            let tensors = index.map_err(Error::malformed(path))?.open(path)?;
            return Ok(Self { path: path.into(), format: Format::Safetensors, tensors });
        }
        let format = Format::of((*file).as_ref()).map_err(Error::malformed(path))?;
        let tensors = match format {
            Format::Gguf => gguf::open(path, file)?,
            Format::Safetensors => safetensors::tensors(&file).map_err(Error::malformed(path))?,
            Format::Npy => vec![npy::tensor((*file).as_ref()).map_err(Error::malformed(path))?],
        };
        Ok(Self { path: path.into(), format, tensors })
    }

    /// The kind of file.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Every tensor, in the file's order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The size of all its files together. Values that had to be converted count as converted.
    pub fn bytes(&self) -> usize {
        let files = self.tensors.iter().map(|tensor| (*tensor.storage).as_ref());
        BTreeMap::from_iter(files.map(|bytes| (bytes.as_ptr(), bytes.len()))).values().sum()
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Result<&Tensor, Error> {
        let found = self.tensors.iter().find(|tensor| tensor.name == name);
        found.ok_or_else(|| Error::NoSuchTensor { path: self.path.clone(), name: name.into() })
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
