//! ggml's list of the program's backends.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

use anyhow::Result;

use super::Handle;
use super::device_type::{CPU, GPU, INTEGRATED_GPU};
use super::library::{Library, functions};

functions!(Functions {
    fn ggml_backend_dev_count() -> usize;
    fn ggml_backend_dev_get(usize) -> Handle;
    fn ggml_backend_dev_name(Handle) -> *const c_char;
    fn ggml_backend_dev_description(Handle) -> *const c_char;
    fn ggml_backend_dev_type(Handle) -> c_int;
    fn ggml_backend_dev_backend_reg(Handle) -> Handle;
    fn ggml_backend_unload(Handle);
});

pub struct Registry(Functions);

/// A GPU that one of the program's other backends drives.
pub struct Gpu {
    /// The backend's name and a number, such as `CUDA0`.
    pub name: String,
    pub description: String,
    pub is_integrated: bool,
}

impl Registry {
    pub fn find() -> Result<Self> {
        Functions::find(Library::registry()).map(Self)
    }

    pub(super) fn cpu(&self) -> Option<Handle> {
        self.devices_of(&[CPU]).next()
    }

    pub fn gpus(&self) -> Vec<Gpu> {
        // SAFETY: a listed device is live, and its name and description are C strings.
        let describe = |device| unsafe {
            let text = |text| CStr::from_ptr(text).to_string_lossy().into_owned();
            Gpu {
                name: text((self.0.ggml_backend_dev_name)(device)),
                description: text((self.0.ggml_backend_dev_description)(device)),
                is_integrated: (self.0.ggml_backend_dev_type)(device) == INTEGRATED_GPU,
            }
        };
        self.devices_of(&[GPU, INTEGRATED_GPU]).map(describe).collect()
    }

    /// Takes every backend that has a GPU off the list, except `kept`.
    ///
    /// llama.cpp shares a model among all the GPUs that it finds, and whisper.cpp takes the first.
    /// Naming Ork in `--device` would serve only the former, and would end the program whenever
    /// the plug-in does not start. RPC servers count as GPUs too, but the user has asked for those.
    pub fn remove_other_gpus(&self, kept: Handle) {
        // SAFETY: a listed device is live.
        let backend_of = |device| unsafe { (self.0.ggml_backend_dev_backend_reg)(device) };
        // SAFETY: as above, and its name is a C string.
        let is_local = |&device: &Handle| unsafe {
            !CStr::from_ptr((self.0.ggml_backend_dev_name)(device)).to_bytes().starts_with(b"RPC")
        };
        let local_gpus = || self.devices_of(&[GPU, INTEGRATED_GPU]).filter(is_local);
        while let Some(other) = local_gpus().map(backend_of).find(|&other| other != kept) {
            keep_loaded(other);
            // SAFETY: the backend is listed, and its code and objects stay in memory.
            unsafe { (self.0.ggml_backend_unload)(other) };
        }
    }

    fn devices_of(&self, types: &[c_int]) -> impl Iterator<Item = Handle> {
        // SAFETY: the indices are below the count, and a listed device is live.
        unsafe {
            let devices =
                (0..(self.0.ggml_backend_dev_count)()).map(|i| (self.0.ggml_backend_dev_get)(i));
            devices.filter(|&device| types.contains(&(self.0.ggml_backend_dev_type)(device)))
        }
    }
}

/// ggml closes the library of a backend that it removes, though the backend may have started
/// threads. One more reference to the library that holds `object` prevents that.
fn keep_loaded(object: Handle) {
    let mut library = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills the structure if it succeeds. With RTLD_NOLOAD nothing is loaded.
    unsafe {
        if libc::dladdr(object, library.as_mut_ptr()) != 0 {
            libc::dlopen(library.assume_init().dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        }
    }
}
