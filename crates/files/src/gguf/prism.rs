//! The `prism.hadamard.*` keys, which say that weights are stored rotated.
//!
//! A key that is ignored gives products that are well-formed and wrong. So anything here that Ork
//! does not understand fails the file.

use std::collections::HashMap;
use std::sync::Arc;

use super::Metadata;
use crate::error::{Malformed, malformed, require};
use crate::rotation::Heads;
use crate::{Rotation, Tensor};

const PREFIX: &str = "prism.hadamard.";
const KEYS: [&str; 11] = [
    "axis",
    "block_size",
    "gdn_v_grouped",
    "inverse_weight_names",
    "sign_mode",
    "sign_values",
    "sign_widths",
    "tied_output",
    "transform",
    "version",
    "weight_names",
];
/// The only table that may be stored rotated.
const EMBEDDINGS: &str = "token_embd.weight";

/// Sign vectors by their width.
type Signs = HashMap<usize, Arc<[f32]>>;

pub(super) fn attach_rotations(
    metadata: &Metadata,
    tensors: &mut [Tensor],
) -> Result<(), Malformed> {
    let keys: Vec<_> = metadata.keys().filter_map(|key| key.strip_prefix(PREFIX)).collect();
    if keys.is_empty() {
        return Ok(());
    }
    check_scheme(metadata, &keys)?;
    let block = needed("block_size", |key| metadata.size(key))?;
    require!(block.is_power_of_two(), "{PREFIX}block_size is {block}, not a power of two");
    let (signs, heads) = (signs(metadata)?, heads(metadata)?);

    let mut by_name: HashMap<_, _> = (tensors.iter_mut())
        .map(|Tensor { name, shape, rotation, .. }| (name.as_str(), (&*shape, rotation)))
        .collect();
    for name in rotated_names(metadata)? {
        let fault = |cause| malformed!("rotated tensor {name:?}: {cause}");
        let (shape, rotation) =
            by_name.get_mut(name).ok_or_else(|| fault("it is not in the file".into()))?;
        let k = *shape.last().unwrap_or(&1);
        if !k.is_multiple_of(block) {
            return Err(fault(format!("the block size {block} does not divide K, which is {k}")));
        }
        let signs = signs.as_ref().map(|signs| {
            signs.get(&k).cloned().ok_or_else(|| fault(format!("there are no signs of width {k}")))
        });
        let heads = heads.filter(|_| name.contains(".ssm_out."));
        if heads.is_some_and(|Heads { repeats, groups }| !k.is_multiple_of(repeats * groups)) {
            return Err(fault(format!("K is {k}, which is not a whole number of heads")));
        }
        **rotation = Some(Rotation { block, k, signs: signs.transpose()?, heads });
    }
    Ok(())
}

fn check_scheme(metadata: &Metadata, keys: &[&str]) -> Result<(), Malformed> {
    let version = needed("version", |key| metadata.size(key))?;
    require!(matches!(version, 1 | 2), "{PREFIX}version is {version}, and Ork knows only 1 and 2");
    for key in keys {
        require!(KEYS.contains(key), "Ork does not know the key {PREFIX}{}", key.escape_debug());
    }
    let tied = metadata.flag(&full("tied_output"))?.unwrap_or(false);
    require!(tied == (version == 2), "{PREFIX}tied_output is {tied} in version {version}");
    for (key, known) in
        [("transform", "normalized-sylvester-walsh-hadamard"), ("axis", "input-last-dimension")]
    {
        let value = needed(key, |key| metadata.name(key))?;
        require!(value == known, "{PREFIX}{key} is {value:?}, and Ork knows only {known:?}");
    }
    Ok(())
}

/// Projections and tables alike: either is stored as the model's rows, rotated.
fn rotated_names<'a>(metadata: &Metadata<'a>) -> Result<Vec<&'a str>, Malformed> {
    let mut names = needed("weight_names", |key| metadata.names(key))?;
    require!(!names.is_empty(), "{PREFIX}weight_names is empty");
    let tables = metadata.names(&full("inverse_weight_names"))?.unwrap_or_default();
    for table in &tables {
        require!(*table == EMBEDDINGS, "{PREFIX}inverse_weight_names may not hold {table:?}");
    }
    require!(
        !tables.is_empty() || metadata.flag(&full("tied_output"))? != Some(true),
        "{PREFIX}tied_output is true, but inverse_weight_names does not hold {EMBEDDINGS}"
    );
    names.extend(tables);
    Ok(names)
}

fn signs(metadata: &Metadata) -> Result<Option<Signs>, Malformed> {
    match needed("sign_mode", |key| metadata.name(key))? {
        "identity" => return Ok(None),
        "explicit" => {}
        other => {
            return Err(malformed!("{PREFIX}sign_mode is {other:?}, not identity or explicit"));
        }
    }
    let values = needed("sign_values", |key| metadata.signs(key))?;
    let mismatch = || malformed!("{PREFIX}sign_values is not as long as sign_widths says");
    let (mut rest, mut signs) = (&values[..], Signs::new());
    for width in needed("sign_widths", |key| metadata.sizes(key))? {
        let vector = rest.split_off(..width).ok_or_else(mismatch)?;
        let is_new = signs.insert(width, vector.into()).is_none();
        require!(is_new, "{PREFIX}sign_widths holds {width} twice");
    }
    if rest.is_empty() { Ok(Some(signs)) } else { Err(mismatch()) }
}

fn heads(metadata: &Metadata) -> Result<Option<Heads>, Malformed> {
    if metadata.flag(&full("gdn_v_grouped"))? != Some(true) {
        return Ok(None);
    }
    let missing = |key: &str| malformed!("{PREFIX}gdn_v_grouped needs the key {key:?}");
    let key = "general.architecture";
    let architecture = metadata.name(key)?.ok_or_else(|| missing(key))?;
    let ssm = |key| {
        let key = format!("{architecture}.ssm.{key}");
        metadata.size(&key)?.ok_or_else(|| missing(&key))
    };
    let (heads, groups) = (ssm("time_step_rank")?, ssm("group_count")?);
    require!(
        heads > 0 && heads.is_multiple_of(groups),
        "{PREFIX}gdn_v_grouped cannot put {heads} heads in {groups} groups"
    );
    Ok(Some(Heads { repeats: heads / groups, groups }))
}

fn full(key: &str) -> String {
    format!("{PREFIX}{key}")
}

fn needed<T>(
    key: &str,
    get: impl FnOnce(&str) -> Result<Option<T>, Malformed>,
) -> Result<T, Malformed> {
    get(&full(key))?.ok_or_else(|| malformed!("the file has rotated weights but no {PREFIX}{key}"))
}
