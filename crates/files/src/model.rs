//! A file of tensors, whatever its format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::file::{Format, map};
use crate::{Error, Tensor, gguf, npy, safetensors};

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
