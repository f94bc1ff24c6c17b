//! Models that `llama-gguf-split` has cut into `NAME-00001-of-00003.gguf` and so on.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Metadata, assemble, read_part};
use crate::error::{Malformed, malformed, require};
use crate::{Error, Tensor, file};

const MAX_PARTS: usize = u16::MAX as usize;

/// The paths of all the parts, in order, if this file is one of several.
pub(super) fn paths(path: &Path, metadata: &Metadata) -> Result<Option<Vec<PathBuf>>, Malformed> {
    let (index, count) = position(metadata)?;
    if count <= 1 {
        return Ok(None);
    }
    require!(
        index < count && count <= MAX_PARTS,
        "split.no is {index} and split.count is {count}, which is not possible"
    );
    let suffix = |index: usize| format!("-{:05}-of-{count:05}.gguf", index + 1);
    let own = suffix(index);
    let stem = path.as_os_str().as_bytes().strip_suffix(own.as_bytes()).ok_or_else(|| {
        malformed!("this is one of {count} parts; to find the others, its name must end in {own}")
    })?;
    let part = |index| OsStr::from_bytes(&[stem, suffix(index).as_bytes()].concat()).into();
    Ok(Some((0..count).map(part).collect()))
}

/// Reads all the parts. The first one holds the model's keys.
pub(super) fn open(paths: &[PathBuf]) -> Result<Vec<Tensor>, Error> {
    let files = paths.iter().map(|path| file::map(path)).collect::<Result<Vec<_>, _>>()?;
    let read = |index: usize| {
        let part = read_part(&files[index]).and_then(|(metadata, tensors)| {
            require!(
                position(&metadata)? == (index, paths.len()),
                "split.no and split.count do not match the file's name"
            );
            Ok((metadata, tensors))
        });
        part.map_err(Error::malformed(&paths[index]))
    };
    let (metadata, mut tensors) = read(0)?;
    for index in 1..paths.len() {
        tensors.extend(read(index)?.1);
    }
    let whole = metadata.size("split.tensors.count").and_then(|expected| {
        let (found, expected) = (tensors.len(), expected.unwrap_or(tensors.len()));
        require!(found == expected, "the parts hold {found} tensors, and should hold {expected}");
        assemble(&metadata, tensors)
    });
    whole.map_err(Error::malformed(&paths[0]))
}

fn position(metadata: &Metadata) -> Result<(usize, usize), Malformed> {
    Ok((metadata.size("split.no")?.unwrap_or(0), metadata.size("split.count")?.unwrap_or(1)))
}
