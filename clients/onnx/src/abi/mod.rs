//! ONNX Runtime's C interface, behind safe types. The library links nothing of it: every function
//! comes from a table that the host hands over.

/// Calls a function of the host's, and turns its status into a `Result`.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::abi::check(($crate::abi::api().$function)($($argument),*))
    };
}

/// As `call!`, for a function that returns a pointer, a number or a flag in one more parameter.
macro_rules! get {
    ($function:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        call!($function($($argument,)* &raw mut result)).map(|()| result)
    }};
}

mod context;
mod cpu_session;
mod graph;
mod value;

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use anyhow::{Result, bail};
use ort_sys::{OrtApi, OrtStatusPtr};

pub use self::context::Context;
pub use self::cpu_session::CpuSession;
pub use self::graph::Reader;

/// That of ONNX Runtime 1.23. Later versions only add to it.
pub const VERSION: u32 = 23;

/// The host's minor version.
pub static RELEASE: OnceLock<u32> = OnceLock::new();
pub static API: OnceLock<&OrtApi> = OnceLock::new();

pub fn api() -> &'static OrtApi {
    API.get().expect("ONNX Runtime's first call hands over its functions")
}

/// # Safety
/// The status is null, or the host has just returned it.
pub unsafe fn check(OrtStatusPtr(status): OrtStatusPtr) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: the status is the caller's to release, and its message is copied before that.
    unsafe {
        let message = text((api().GetErrorMessage)(status));
        (api().ReleaseStatus)(status);
        bail!(message)
    }
}

/// # Safety
/// The pointer is null, or to a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let string = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    string.unwrap_or_default().to_string_lossy().into_owned()
}

/// An object that the host made for the plug-in, with the function that releases it.
pub struct Owned<T>(pub *mut T, pub unsafe extern "system" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it is released once, and the host's functions accept null.
        unsafe { (self.1)(self.0) }
    }
}
