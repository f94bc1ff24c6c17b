//! Calling C libraries that are loaded at run time.

pub type Pointer = *mut std::ffi::c_void;

/// Calls a function by name. The types are given at the call, and must be those of its header.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr => $ty:ty),*) $(-> $result:ty)?) => {
        $library
            .get::<unsafe extern "C" fn($($ty),*) $(-> $result)?>(stringify!($name).as_bytes())
            .expect(concat!("the library has ", stringify!($name)))($($argument),*)
    };
}
pub(crate) use call;
