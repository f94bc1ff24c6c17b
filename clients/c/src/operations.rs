//! The operations.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};

use ork_client::{Backend, ElementType, Inputs, Matrix, Options, Precision, Weight};

use crate::boundary::{
    Result, buffer_bytes, guard, input, invalid, ork_result, parse, recall, remember, required,
    string,
};
use crate::ork_weight;

/// How an operation may run. 0 lets the daemon choose the backend, at precision auto.
pub type ork_flags = u32;
/// Run on the NPU or fail with the reason.
pub const ORK_BACKEND_NPU: ork_flags = 0x1;
/// Run on Vulkan or fail with the reason.
pub const ORK_BACKEND_VULKAN: ork_flags = 0x2;
/// Run on the CPU.
pub const ORK_BACKEND_CPU: ork_flags = 0x4;
/// Keep each row's relative RMS error under 0.2%. Otherwise X may be quantised to 8 bits.
pub const ORK_PRECISION_HIGH: ork_flags = 0x100;

/// Results are f32 or i32.
const RESULT_BYTES: usize = 4;

thread_local! {
    static LAST_BACKEND: RefCell<CString> = RefCell::default();
    static LAST_TACTIC: RefCell<CString> = RefCell::default();
}

/// Y = X * W^T, where `x` is `m` rows of K and `y` has room for `m` rows of N.
///
/// `x_type` is "f32", "f16" or "bf16", and then Y is float; or "i8", for an i8 weight, and then Y
/// is int32_t.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ork_matmul(
    weight: Option<&ork_weight>,
    x_type: *const c_char,
    x: *const c_void,
    m: usize,
    y: *mut c_void,
    flags: ork_flags,
) -> ork_result {
    guard(|| {
        let ork_weight(weight) = required(weight, "weight")?;
        let spec = weight.spec();
        // SAFETY: the header's rules for pointers.
        unsafe {
            let x = matrix("x", parse("x_type", string(x_type))?, x, m, spec.k)?;
            run(weight, Inputs::Matmul { x }, y, [m, spec.n], flags)
        }
    })
}

/// Multiplies each token by the experts that it names.
///
/// `ids` is `tokens` rows of `experts_used`, and `y` gets a row of N for each id: zeros for -1.
/// `x_rows` is `tokens`, or one row for each id. The types are as for ork_matmul.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ork_matmul_id(
    weight: Option<&ork_weight>,
    x_type: *const c_char,
    x: *const c_void,
    x_rows: usize,
    ids: *const i32,
    tokens: usize,
    experts_used: usize,
    y: *mut c_void,
    flags: ork_flags,
) -> ork_result {
    guard(|| {
        let ork_weight(weight) = required(weight, "weight")?;
        let spec = weight.spec();
        // SAFETY: the header's rules for pointers.
        unsafe {
            let x = matrix("x", parse("x_type", string(x_type))?, x, x_rows, spec.k)?;
            let ids = matrix("ids", ElementType::I32, ids.cast(), tokens, experts_used)?;
            run(weight, Inputs::MatmulId { x, ids }, y, [tokens * experts_used, spec.n], flags)
        }
    })
}

/// Decodes the `count` rows that `ids` names. `y` has room for `count` rows of K.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ork_get_rows(
    weight: Option<&ork_weight>,
    ids: *const i32,
    count: usize,
    y: *mut f32,
    flags: ork_flags,
) -> ork_result {
    guard(|| {
        let ork_weight(weight) = required(weight, "weight")?;
        // SAFETY: the header's rules for pointers.
        unsafe {
            let ids = matrix("ids", ElementType::I32, ids.cast(), count, 1)?;
            run(weight, Inputs::GetRows { ids }, y.cast(), [count, weight.spec().k], flags)
        }
    })
}

/// Where this thread's latest operation ran, such as "npu". Valid until its next operation.
#[unsafe(no_mangle)]
pub extern "C" fn ork_last_backend() -> *const c_char {
    recall(&LAST_BACKEND)
}

/// How this thread's latest operation ran, such as "full-k". Valid until its next operation.
#[unsafe(no_mangle)]
pub extern "C" fn ork_last_tactic() -> *const c_char {
    recall(&LAST_TACTIC)
}

/// # Safety
/// `start` is null, or points at that many elements.
unsafe fn matrix<'a>(
    name: &str,
    element: ElementType,
    start: *const c_void,
    rows: usize,
    columns: usize,
) -> Result<Matrix<'a>> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { input(name, start.cast(), &[rows, columns, element.bytes()]) }?;
    Ok(Matrix { element, rows, columns, bytes })
}

/// Runs one operation. `y` is no slice, since it may be uninitialised or an input's memory.
///
/// # Safety
/// `y` is null, or has room for a result of this shape, which is the operation's.
unsafe fn run(
    weight: &Weight,
    inputs: Inputs,
    y: *mut c_void,
    [rows, columns]: [usize; 2],
    flags: ork_flags,
) -> Result<()> {
    let options = options(flags)?;
    let y_bytes = buffer_bytes("y", y.is_null(), &[rows, columns, RESULT_BYTES])?;
    let ((), report) = weight.run_copied(inputs, options, |result| {
        // SAFETY: the caller has room for `y_bytes`, which are not libork's own.
        unsafe { result[..y_bytes].as_ptr().copy_to_nonoverlapping(y.cast(), y_bytes) }
    })?;
    remember(&LAST_BACKEND, report.backend.to_string());
    remember(&LAST_TACTIC, report.tactic.into());
    Ok(())
}

fn options(flags: ork_flags) -> Result<Options> {
    let backend = match flags & !ORK_PRECISION_HIGH {
        0 => None,
        ORK_BACKEND_NPU => Some(Backend::Npu),
        ORK_BACKEND_VULKAN => Some(Backend::Vulkan),
        ORK_BACKEND_CPU => Some(Backend::Cpu),
        _ => return Err(invalid(format!("flags {flags:#x} has two backends or an unknown bit"))),
    };
    let precision = if flags & ORK_PRECISION_HIGH == 0 { Precision::Auto } else { Precision::High };
    Ok(Options::default().backend(backend).precision(precision))
}
