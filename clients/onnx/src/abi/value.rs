//! Reading the host's tensors.

use std::slice;

use anyhow::{Context, Result};
use ort_sys::{OrtTensorTypeAndShapeInfo, OrtValue};

use super::{Owned, api};
use crate::tensor::{Tensor, Type};

/// The element type, and each size that is known.
///
/// # Safety
/// `info` is live.
pub unsafe fn type_and_sizes(
    info: *const OrtTensorTypeAndShapeInfo,
) -> Result<(Type, Vec<Option<usize>>)> {
    // A newer host has types that the bindings' enum lacks, so this is read as a number.
    let mut code = 0u32;
    // SAFETY: the caller's promise, and there is room for each size.
    let sizes = unsafe {
        call!(GetTensorElementType(info, (&raw mut code).cast()))?;
        let mut sizes = vec![0; get!(GetDimensionsCount(info))?];
        call!(GetDimensions(info, sizes.as_mut_ptr(), sizes.len()))?;
        sizes
    };
    Ok((Type::from_code(code), sizes.into_iter().map(|size| size.try_into().ok()).collect()))
}

/// # Safety
/// `value` is a tensor in this process's memory, which stays as it is for `'a`.
pub unsafe fn tensor<'a>(value: *const OrtValue) -> Result<Tensor<'a>> {
    // SAFETY: the caller's promise. Only an empty tensor may have no address.
    unsafe {
        let info = Owned(get!(GetTensorTypeAndShape(value))?, api().ReleaseTensorTypeAndShapeInfo);
        let (ty, sizes) = type_and_sizes(info.0)?;
        let shape: Vec<_> = Option::from_iter(sizes).context("a tensor has no shape")?;
        let bytes = match shape.iter().product::<usize>() * ty.bytes() {
            0 => &[],
            len => slice::from_raw_parts(get!(GetTensorData(value))?.cast(), len),
        };
        Ok(Tensor { ty, shape, bytes })
    }
}

pub fn signed(shape: &[usize]) -> Result<Vec<i64>> {
    Ok(shape.iter().map(|&size| size.try_into()).collect::<Result<_, _>>()?)
}
