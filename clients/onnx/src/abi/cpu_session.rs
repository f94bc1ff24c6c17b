//! A session of the host's own, on its CPU provider.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use anyhow::Result;
use ort_sys::ONNXTensorElementDataType::*;
use ort_sys::{OrtAllocatorType, OrtLoggingLevel, OrtMemType, OrtSession, OrtValue};

use super::value::{signed, tensor};
use super::{Context, Owned, api};
use crate::tensor::{Tensor, Type};

/// A value's name in the model, and its place among a fused node's inputs.
pub type Binding<'a> = (&'a CStr, usize);

pub struct CpuSession(Owned<OrtSession>);

// SAFETY: the host lets any thread release a session.
unsafe impl Send for CpuSession {}
// SAFETY: the host lets several threads run a session at once.
unsafe impl Sync for CpuSession {}

impl CpuSession {
    /// Loads an encoded model whose external initializers are inputs of a fused node. The host keeps
    /// those for as long as that node's session.
    pub fn new(
        model: &[u8],
        context: &Context,
        external: &[Binding],
        threads: i32,
    ) -> Result<Self> {
        let names = Vec::from_iter(external.iter().map(|(name, _)| name.as_ptr()));
        let borrowed = external.iter().map(|&(_, index)| borrow(&context.input(index)?));
        let borrowed = borrowed.collect::<Result<Vec<_>>>()?;
        let values = Vec::from_iter(borrowed.iter().map(|value| value.0.cast_const()));
        let level = OrtLoggingLevel::ORT_LOGGING_LEVEL_ERROR;
        // SAFETY: every pointer is live during its call. A process has one environment, which the
        // program holds for longer than its own session, and so than this one.
        unsafe {
            let environment = Owned(get!(CreateEnv(level, c"ork".as_ptr()))?, api().ReleaseEnv);
            let options = Owned(get!(CreateSessionOptions())?, api().ReleaseSessionOptions);
            call!(SetSessionLogSeverityLevel(options.0, level as i32))?;
            call!(SetIntraOpNumThreads(options.0, threads))?;
            // Its threads must leave the cores to the program's own session between runs.
            let stop_spinning = c"session.force_spinning_stop".as_ptr();
            call!(AddSessionConfigEntry(options.0, stop_spinning, c"1".as_ptr()))?;
            call!(AddExternalInitializers(
                options.0,
                names.as_ptr(),
                values.as_ptr(),
                names.len()
            ))?;
            let (start, len) = (model.as_ptr().cast(), model.len());
            let session = get!(CreateSessionFromArray(environment.0, start, len, options.0))?;
            Ok(Self(Owned(session, api().ReleaseSession)))
        }
    }

    /// Runs it on a fused node's inputs, and copies the results to that node's outputs, in order.
    pub fn run(&self, context: &Context, inputs: &[Binding], outputs: &[&CStr]) -> Result<()> {
        let input_names = Vec::from_iter(inputs.iter().map(|(name, _)| name.as_ptr()));
        let values = inputs.iter().map(|&(_, index)| context.raw_input(index));
        let values = values.collect::<Result<Vec<_>>>()?;
        let output_names = Vec::from_iter(outputs.iter().map(|name| name.as_ptr()));
        let mut results = vec![null_mut(); outputs.len()];
        // SAFETY: the session is live, and each list has the length given.
        unsafe {
            call!(Run(
                self.0.0,
                null(),
                input_names.as_ptr(),
                values.as_ptr(),
                inputs.len(),
                output_names.as_ptr(),
                outputs.len(),
                results.as_mut_ptr()
            ))
        }?;
        let results = Vec::from_iter(results.into_iter().map(|it| Owned(it, api().ReleaseValue)));
        results.iter().enumerate().try_for_each(|(index, result)| {
            // SAFETY: the result is a tensor, which is released only after this.
            let result = unsafe { tensor(result.0) }?;
            context.output(index, &result.shape, |bytes| {
                bytes.copy_from_slice(result.bytes);
                Ok(())
            })
        })
    }
}

/// A value over a tensor's memory. The host takes no external initializer that owns its own.
fn borrow(tensor: &Tensor) -> Result<Owned<OrtValue>> {
    let ty = match tensor.ty {
        Type::F32 => ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
        Type::U8 => ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,
        Type::I8 => ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,
        Type::I32 => ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,
        Type::I64 => ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
        Type::Other => ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED,
    };
    let (allocator, memory) = (OrtAllocatorType::OrtDeviceAllocator, OrtMemType::OrtMemTypeDefault);
    let (shape, start) = (signed(&tensor.shape)?, tensor.bytes.as_ptr().cast_mut().cast());
    // SAFETY: the bytes are a tensor of this type and shape, and the host never writes to a constant.
    unsafe {
        let place = Owned(get!(CreateCpuMemoryInfo(allocator, memory))?, api().ReleaseMemoryInfo);
        let (len, sizes) = (tensor.bytes.len(), shape.as_ptr());
        let value =
            get!(CreateTensorWithDataAsOrtValue(place.0, start, len, sizes, shape.len(), ty))?;
        Ok(Owned(value, api().ReleaseValue))
    }
}
