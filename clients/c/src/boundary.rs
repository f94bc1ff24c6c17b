//! Crossing between C and Rust: pointers come in, and errors and panics become codes.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};
use std::str::FromStr;
use std::thread::LocalKey;

use ork_client::ErrorKind;

/// ORK_OK, or why a call failed. Later releases may add codes.
pub type ork_result = c_int;
/// The call succeeded.
pub const ORK_OK: ork_result = 0;
/// An argument is wrong: a pointer, a type, a shape or an id.
pub const ORK_ERROR_INVALID: ork_result = 1;
/// A quota or the daemon's memory budget has no room.
pub const ORK_ERROR_LIMIT: ork_result = 2;
/// The backend that the flags name cannot run the operation.
pub const ORK_ERROR_DECLINED: ork_result = 3;
/// A device failed, and no other could take over.
pub const ORK_ERROR_FAULT: ork_result = 4;
/// The daemon cannot be reached, or has gone. Connect again, and load the weights again.
pub const ORK_ERROR_DISCONNECTED: ork_result = 5;
/// Anything else.
pub const ORK_ERROR_OTHER: ork_result = 6;
/// This thread's interrupt check ended the wait. The session carries on.
pub const ORK_ERROR_INTERRUPTED: ork_result = 7;

/// The cause of this thread's latest failure, as UTF-8. Valid until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn ork_last_error() -> *const c_char {
    recall(&LAST_ERROR)
}

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn ork_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// A string that is lent to C. It is gone while the thread exits, when C may still call us.
pub(crate) type Memo = LocalKey<RefCell<CString>>;

pub(crate) fn remember(memo: &'static Memo, text: String) -> *const c_char {
    let _ = memo
        .try_with(|memo| memo.replace(CString::new(text.replace('\0', "")).unwrap_or_default()));
    recall(memo)
}

pub(crate) fn recall(memo: &'static Memo) -> *const c_char {
    memo.try_with(|memo| memo.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) struct Failure(ork_result, String);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) fn invalid(cause: impl ToString) -> Failure {
    Failure(ORK_ERROR_INVALID, cause.to_string())
}

impl From<ork_client::Error> for Failure {
    fn from(error: ork_client::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Invalid => ORK_ERROR_INVALID,
            ErrorKind::Limit => ORK_ERROR_LIMIT,
            ErrorKind::Declined => ORK_ERROR_DECLINED,
            ErrorKind::Fault => ORK_ERROR_FAULT,
            ErrorKind::Disconnected => ORK_ERROR_DISCONNECTED,
            ErrorKind::Interrupted => ORK_ERROR_INTERRUPTED,
            _ => ORK_ERROR_OTHER,
        };
        Self(code, error.to_string())
    }
}

/// Runs the body of an exported function.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> ork_result {
    let result = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| {
        Err(Failure(ORK_ERROR_OTHER, "libork has a bug; the details are on standard error".into()))
    });
    let Err(Failure(code, message)) = result else { return ORK_OK };
    remember(&LAST_ERROR, message);
    code
}

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| invalid(format!("{name} is NULL")))
}

/// Checks a caller's buffer as far as that is possible, and gives its length in bytes.
pub(crate) fn buffer_bytes(name: &str, is_null: bool, shape: &[usize]) -> Result<usize> {
    let bytes = shape.iter().try_fold(1usize, |total, &size| total.checked_mul(size));
    // A quarter, so that three buffers and their padding add up without overflow.
    match bytes.filter(|&bytes| bytes < usize::MAX / 4) {
        None => Err(invalid(format!("{name} is larger than memory"))),
        Some(1..) if is_null => Err(invalid(format!("{name} is NULL"))),
        Some(bytes) => Ok(bytes),
    }
}

/// # Safety
/// `data` is null, or points at as many bytes as the product of `shape`.
pub(crate) unsafe fn input<'a>(name: &str, data: *const u8, shape: &[usize]) -> Result<&'a [u8]> {
    Ok(match buffer_bytes(name, data.is_null(), shape)? {
        0 => &[],
        // SAFETY: the caller's promise.
        bytes => unsafe { std::slice::from_raw_parts(data, bytes) },
    })
}

/// # Safety
/// `text` is null or a C string.
pub(crate) unsafe fn string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

pub(crate) fn parse<T: FromStr>(name: &str, text: Option<&CStr>) -> Result<T> {
    let text = required(text, name)?.to_string_lossy().to_lowercase();
    text.parse().map_err(|_| invalid(format!("{name} is {text:?}, which Ork does not know")))
}

#[test]
fn a_panic_becomes_an_error() {
    assert_eq!(guard(|| panic!("on purpose")), ORK_ERROR_OTHER);
    LAST_ERROR.with_borrow(|message| assert!(message.to_string_lossy().contains("has a bug")));
}
