//! GGUF files.
//!
//! Other readers refuse a whole file for one type that they do not know, such as PTQ1_0.

mod cursor;
mod layout;
mod metadata;
mod prism;
mod split;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use cursor::Cursor;
use metadata::Metadata;

use crate::error::{Malformed, malformed, require};
use crate::tensor::Storage;
use crate::{Error, Tensor};

/// The most tensors, and the most keys, in a file. The largest models have a few thousand.
const MAX_ENTRIES: usize = 1 << 16;
const DEFAULT_ALIGNMENT: usize = 32;

/// Reads the tensors of a whole, unsplit file that is already in memory.
pub fn parse(file: Vec<u8>) -> Result<Vec<Tensor>, Malformed> {
    let file: Storage = Arc::new(file);
    let (metadata, tensors) = read_part(&file)?;
    assemble(&metadata, tensors)
}

/// Reads the model that `file` is, or is any one part of.
pub(crate) fn open(path: &Path, file: Storage) -> Result<Vec<Tensor>, Error> {
    let (metadata, tensors) = read_part(&file).map_err(Error::malformed(path))?;
    match split::paths(path, &metadata).map_err(Error::malformed(path))? {
        Some(paths) => split::open(&paths),
        None => assemble(&metadata, tensors).map_err(Error::malformed(path)),
    }
}

fn read_part(file: &Storage) -> Result<(Metadata<'_>, Vec<Tensor>), Malformed> {
    let mut cursor = Cursor::new((**file).as_ref());
    require!(cursor.take(4)? == b"GGUF", "this is not a GGUF file");
    match cursor.u32()? {
        2 | 3 => {}
        0x0200_0000 | 0x0300_0000 => {
            return Err(malformed!("the file is big-endian; use a little-endian one"));
        }
        version => return Err(malformed!("GGUF version {version} is not supported, only 2 and 3")),
    }
    let (tensors, keys) = (cursor.size()?, cursor.size()?);
    require!(
        tensors.max(keys) <= MAX_ENTRIES,
        "the header claims {tensors} tensors and {keys} keys, over the limit of {MAX_ENTRIES}"
    );
    let metadata = Metadata::read(&mut cursor, keys)?;
    let alignment = metadata.size("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
    require!(alignment.is_power_of_two(), "general.alignment is {alignment}, not a power of two");
    let tensors = layout::read(&mut cursor, tensors, alignment, file)?;
    Ok((metadata, tensors))
}

/// The checks and keys that concern the whole model, not one part.
fn assemble(metadata: &Metadata, mut tensors: Vec<Tensor>) -> Result<Vec<Tensor>, Malformed> {
    let mut names = HashSet::new();
    for Tensor { name, .. } in &tensors {
        require!(names.insert(name), "two tensors are named {name:?}");
    }
    prism::attach_rotations(metadata, &mut tensors)?;
    Ok(tensors)
}
