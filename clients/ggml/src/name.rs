//! The one name that the registry, the device, its backends and its default buffers all have.

use std::ffi::{CStr, c_char};

use crate::abi::Handle;

pub const NAME: &CStr = c"ORK";

pub extern "C" fn name(_object: Handle) -> *const c_char {
    NAME.as_ptr()
}
