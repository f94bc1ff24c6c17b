//! `model.safetensors.index.json`, which says in which shard each tensor of a model lies.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use serde::Deserialize;

use crate::error::{Malformed, malformed};
use crate::{Error, Format, Tensor, file};

/// The largest models' indexes have about 10 MiB.
const MAX_BYTES: usize = 64 << 20;

#[derive(Deserialize)]
pub(crate) struct Index {
    /// From a tensor's name to its shard's.
    weight_map: BTreeMap<String, String>,
}

impl Index {
    /// Reads an index, or returns `None` if the file does not begin like JSON.
    pub fn of(bytes: &[u8]) -> Option<Result<Self, Malformed>> {
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        // A safetensors file begins with a brace too if its header has, say, 123 bytes.
        if Format::of(bytes).is_ok() || !text.trim_ascii_start().starts_with(b"{") {
            return None;
        }
        if text.len() > MAX_BYTES {
            return Some(Err(malformed!("an index of shards has at most {MAX_BYTES} bytes")));
        }
        Some(serde_json::from_slice(text).map_err(|error| {
            let error = error.to_string();
            malformed!("this JSON file is no index of safetensors shards: {}", error.escape_debug())
        }))
    }

    /// The tensors of the shards beside the index at `path`, shard by shard.
    pub fn open(&self, path: &Path) -> Result<Vec<Tensor>, Error> {
        let mut shards: BTreeMap<&str, usize> = BTreeMap::new();
        self.weight_map.values().for_each(|shard| *shards.entry(shard).or_default() += 1);
        let mut tensors = Vec::new();
        for (shard, count) in shards {
            // The index may be a stranger's, and must not lead to the user's other files.
            let is_beside =
                Path::new(shard).components().all(|it| matches!(it, Component::Normal(_)));
            if !is_beside || shard.contains(char::is_control) {
                let cause = malformed!("the shard {shard:?} is not a file in the index's folder");
                return Err(Error::malformed(path)(cause));
            }
            let file = path.with_file_name(shard);
            let mut found = super::tensors(&file::map(&file)?).map_err(Error::malformed(&file))?;
            found.retain(|tensor| self.weight_map.get(&tensor.name).is_some_and(|it| it == shard));
            if found.len() < count {
                let cause = malformed!(
                    "it has {} of the {count} tensors that the index names; download both again",
                    found.len()
                );
                return Err(Error::malformed(&file)(cause));
            }
            tensors.extend(found);
        }
        Ok(tensors)
    }
}
