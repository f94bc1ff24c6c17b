//! One run of a fused node: its inputs, its outputs and the host's threads.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock};
use std::{ptr, slice};

use anyhow::{Context as _, Result, anyhow, ensure};
use ort_sys::{OrtKernelContext, OrtValue};

use super::value::{signed, tensor};
use crate::tensor::Tensor;

/// More than the host's pool is likely to have threads, so that each takes one.
const WAITING_TASKS: usize = 256;

pub struct Context(*mut OrtKernelContext);

// SAFETY: the host ties a context to no thread, and allocates outputs under its own lock.
unsafe impl Sync for Context {}

impl Context {
    /// # Safety
    /// The host is in the call that passed it, for as long as the result lives.
    pub unsafe fn new(context: *mut OrtKernelContext) -> Self {
        Self(context)
    }

    pub fn input(&self, index: usize) -> Result<Tensor<'_>> {
        // SAFETY: inputs stay as they are during the call, and a claimed node's are all tensors.
        unsafe { tensor(self.raw_input(index)?) }
    }

    /// Has the host allocate an output, and lends its bytes to `fill`.
    pub fn output(
        &self,
        index: usize,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let shape = signed(shape)?;
        // SAFETY: the context is live. The host has just set these bytes aside for this output.
        unsafe {
            let value = get!(KernelContext_GetOutput(self.0, index, shape.as_ptr(), shape.len()))?;
            ensure!(!value.is_null(), "there is no output {index}");
            match get!(GetTensorSizeInBytes(value))? {
                0 => Ok(()),
                len => {
                    fill(slice::from_raw_parts_mut(get!(GetTensorMutableData(value))?.cast(), len))
                }
            }
        }
    }

    /// Runs `work` while the host's other threads sleep, and turns a panic into an error.
    ///
    /// Between nodes those threads spin, on the very cores that the daemon needs. Switching that off
    /// for the session would slow the host's own nodes. So each thread is given a task instead: the
    /// first to arrive does the work, and the others wait for its result.
    pub fn with_threads_asleep<T: Send + Sync>(
        &self,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        type Task<'a> = &'a (dyn Fn() + Sync);
        unsafe extern "C" fn run(task: *mut c_void, _: usize) {
            // SAFETY: it is the task below, which outlives the loop.
            unsafe { (*task.cast::<Task>())() }
        }
        let (work, result) = (Mutex::new(Some(work)), OnceLock::new());
        let task: Task = &|| {
            result.get_or_init(|| {
                let work = work.lock().ok()?.take()?;
                catch_unwind(AssertUnwindSafe(work)).ok()
            });
        };
        let data = ptr::from_ref(&task).cast_mut().cast();
        // SAFETY: the context is live, and the host returns when every task has.
        unsafe { call!(KernelContext_ParallelFor(self.0, run, WAITING_TASKS, 0, data)) }?;
        result.into_inner().flatten().ok_or_else(|| anyhow!("the plug-in has a bug"))?
    }

    pub(super) fn raw_input(&self, index: usize) -> Result<*const OrtValue> {
        // SAFETY: the context is live.
        let value = unsafe { get!(KernelContext_GetInput(self.0, index)) }?;
        Some(value).filter(|value| !value.is_null()).context("an input is absent")
    }
}
