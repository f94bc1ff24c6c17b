//! safetensors files.

mod index;

pub(crate) use index::Index;
use ork_tensor::WeightType;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::error::{Malformed, malformed};
use crate::tensor::{Storage, narrow};
use crate::{Tensor, Unusable};

/// The header's length comes first, as a u64.
const LENGTH_BYTES: usize = 8;

pub(crate) fn tensors(file: &Storage) -> Result<Vec<Tensor>, Malformed> {
    let (header_bytes, header) =
        SafeTensors::read_metadata((**file).as_ref()).map_err(|error| match error {
            SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
                malformed!("the file's length does not match its header; download it again")
            }
            _ => malformed!("bad safetensors header: {}", error.to_string().escape_debug()),
        })?;
    let data = LENGTH_BYTES + header_bytes;
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by_key(|(_, info)| info.data_offsets);
    let tensors = entries.into_iter().map(|(name, info)| {
        let type_name = info.dtype.to_string().to_lowercase();
        let range = data + info.data_offsets.0..data + info.data_offsets.1;
        let shape = info.shape.clone();
        let blocks = match info.dtype {
            Dtype::I8 => Ok((WeightType::I8, range)),
            Dtype::F16 => Ok((WeightType::F16, range)),
            Dtype::BF16 => Ok((WeightType::BF16, range)),
            Dtype::F32 => Ok((WeightType::F32, range)),
            Dtype::F64 => {
                let values = singles(&(**file).as_ref()[range]);
                return Tensor::converted(name, type_name, shape, values);
            }
            _ => Err(Unusable::Type(type_name.clone())),
        };
        Tensor { name, type_name, shape, blocks, storage: file.clone(), rotation: None }
    });
    Ok(tensors.collect())
}

/// float64 is numpy's default, so arrays are often saved that way.
fn singles(doubles: &[u8]) -> Result<(WeightType, Vec<u8>), Unusable> {
    let mut bytes = Vec::with_capacity(doubles.len() / 2);
    for &double in doubles.as_chunks().0 {
        bytes.extend(narrow(f64::from_le_bytes(double)).ok_or(Unusable::WideFloats)?.to_le_bytes());
    }
    Ok((WeightType::F32, bytes))
}
