//! The operations.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::sync::PoisonError;

use ork_client::{Backend, ElementType, Op, Operand, Options, Precision, Weight};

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
/// Keep the relative RMS error under 0.2%. Otherwise X may be quantised to 8 bits.
pub const ORK_PRECISION_HIGH: ork_flags = 0x100;

const ALIGNMENT: usize = 64;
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
        let weight = required(weight, "weight")?;
        let spec = weight.weight.spec();
        // SAFETY: the header's rules for pointers.
        unsafe {
            let x = Input::new("x", parse("x_type", string(x_type))?, x, m, spec.k)?;
            let y = Output { element: x.element.product(), start: y, rows: m, columns: spec.n };
            run(weight, [x], y, flags, |weight, [x], y| Op::matmul(weight, x, y))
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
        let weight = required(weight, "weight")?;
        let spec = weight.weight.spec();
        // SAFETY: the header's rules for pointers.
        unsafe {
            let x = Input::new("x", parse("x_type", string(x_type))?, x, x_rows, spec.k)?;
            let ids = Input::new("ids", ElementType::I32, ids.cast(), tokens, experts_used)?;
            let (element, rows) = (x.element.product(), tokens * experts_used);
            let y = Output { element, start: y, rows, columns: spec.n };
            run(weight, [x, ids], y, flags, |weight, [x, ids], y| Op::matmul_id(weight, x, ids, y))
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
        let weight = required(weight, "weight")?;
        let columns = weight.weight.spec().k;
        let y = Output { element: ElementType::F32, start: y.cast(), rows: count, columns };
        // SAFETY: the header's rules for pointers.
        unsafe {
            let ids = Input::new("ids", ElementType::I32, ids.cast(), count, 1)?;
            run(weight, [ids], y, flags, |weight, [ids], y| Op::get_rows(weight, ids, y))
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

#[derive(Clone, Copy)]
struct Input<'a> {
    element: ElementType,
    bytes: &'a [u8],
    rows: usize,
    columns: usize,
}

impl Input<'_> {
    /// # Safety
    /// `start` is null, or points at that many elements.
    unsafe fn new(
        name: &str,
        element: ElementType,
        start: *const c_void,
        rows: usize,
        columns: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { input(name, start.cast(), &[rows, columns, element.bytes()]) }?;
        Ok(Self { element, bytes, rows, columns })
    }
}

/// Not a slice, since it may be uninitialised or the same memory as an input.
struct Output {
    element: ElementType,
    start: *mut c_void,
    rows: usize,
    columns: usize,
}

/// Copies the inputs to shared memory, runs one operation, and copies its result back.
///
/// # Safety
/// `y.start` is null, or has room for `y`'s shape.
unsafe fn run<const N: usize>(
    ork_weight { weight, session }: &ork_weight,
    inputs: [Input; N],
    y: Output,
    flags: ork_flags,
    op: impl for<'a> FnOnce(&'a Weight, [Operand<'a>; N], Operand<'a>) -> Op<'a>,
) -> Result<()> {
    let options = options(flags)?;
    let y_bytes = buffer_bytes("y", y.start.is_null(), &[y.rows, y.columns, RESULT_BYTES])?;
    let mut end = y_bytes;
    let inputs = inputs.map(|input| {
        let offset = end.next_multiple_of(ALIGNMENT);
        end = offset + input.bytes.len();
        (offset, input)
    });

    let mut staging = session.staging.lock().unwrap_or_else(PoisonError::into_inner);
    staging.take_if(|region| region.size() < end);
    let region = match &mut *staging {
        Some(region) => region,
        None => staging.insert(session.client.region(end.max(1).next_multiple_of(1 << 20))?),
    };
    for (offset, Input { bytes, .. }) in inputs {
        region.as_mut_slice()[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    let operands = inputs.map(|(at, it)| region.operand(it.element, at, it.rows, it.columns));
    let op = op(weight, operands, region.operand(y.element, 0, y.rows, y.columns));
    let report = session.client.run(&[op.with(options)])?.remove(0);
    // SAFETY: the region starts with `y_bytes` of results, and the caller has room for them.
    unsafe { region.as_ptr().copy_to_nonoverlapping(y.start.cast(), y_bytes) };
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
