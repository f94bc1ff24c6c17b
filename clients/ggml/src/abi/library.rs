//! Functions of the ggml that loaded the plug-in. Linking to it would tie the plug-in to one soname.

use std::ffi::{CStr, c_void};
use std::mem::transmute_copy;

use anyhow::{Context, Result};

use super::Slot;

/// A shared library that the program has loaded already.
#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

impl Library {
    /// The library with ggml's tensors, graphs and buffers.
    pub fn base() -> Self {
        Self::loaded(&[c"libggml-base.so.1", c"libggml-base.so.0", c"libggml-base.so"])
    }

    /// The library with ggml's list of backends. Its handle finds [`Library::base`]'s functions too.
    pub fn registry() -> Self {
        Self::loaded(&[c"libggml.so.1", c"libggml.so.0", c"libggml.so"])
    }

    /// The first of `sonames` that is loaded, even privately, or else the program's global scope.
    fn loaded(sonames: &[&CStr]) -> Self {
        let handles = sonames.iter().map(|soname| {
            // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
            unsafe { libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
        });
        Self(handles.into_iter().find(|handle| !handle.is_null()).unwrap_or(libc::RTLD_DEFAULT))
    }

    pub fn exports(self, name: &CStr) -> bool {
        self.address(name).is_some()
    }

    fn address(self, name: &CStr) -> Option<Slot> {
        // SAFETY: the handle is never closed.
        let address = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        (!address.is_null()).then_some(address.cast_const())
    }

    /// The function called `name`.
    ///
    /// # Safety
    /// `F` must be a function pointer with that function's signature.
    pub unsafe fn function<F>(self, name: &CStr) -> Result<F> {
        let address = self.address(name).with_context(|| format!("{name:?} was not found"))?;
        // SAFETY: the caller's promise.
        Ok(unsafe { transmute_copy(&address) })
    }
}

/// Declares a structure of ggml's functions, each a field with the function's own name.
macro_rules! functions {
    ($name:ident { $(fn $function:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        struct $name {
            $($function: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $name {
            fn find(library: $crate::abi::library::Library) -> anyhow::Result<Self> {
                Ok(Self {$($function: {
                    let name = concat!(stringify!($function), "\0").as_bytes();
                    // SAFETY: the signatures are those in ggml's public headers, in every version
                    // that `Layout::detect` accepts.
                    unsafe { library.function(std::ffi::CStr::from_bytes_with_nul(name)?) }?
                },)*})
            }
        }
    };
}
pub(super) use functions;
