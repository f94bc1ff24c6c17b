//! Sessions and weights.

use std::cell::RefCell;
use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;

use ::ork_client::{Client, Weight, WeightSpec};

use crate::boundary::{guard, input, invalid, ork_result, parse, remember, required, string};

/// A session with the daemon.
pub struct ork_client(Client);

/// A weight that the daemon holds.
pub struct ork_weight(pub(crate) Weight);

thread_local! {
    static STATUS: RefCell<CString> = RefCell::default();
}

/// Opens a session. A NULL `socket` means $ORK_SOCKET, or else /run/ork/ork.sock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ork_connect(
    socket: *const c_char,
    client: Option<&mut MaybeUninit<Option<Box<ork_client>>>>,
) -> ork_result {
    // SAFETY: the header's rules for pointers.
    unsafe { ork_connect_as(socket, null(), null(), client) }
}

/// Opens a session as ork_connect does, with a name and a priority.
///
/// `name` is what `ork-client status` calls the client, or NULL for $ORK_NAME or else the program's
/// name. `priority` sets its share of a busy device: "interactive", "normal" or "batch", or NULL for
/// $ORK_PRIORITY or else "normal".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ork_connect_as(
    socket: *const c_char,
    name: *const c_char,
    priority: *const c_char,
    client: Option<&mut MaybeUninit<Option<Box<ork_client>>>>,
) -> ork_result {
    guard(|| {
        let handle = required(client, "client")?.write(None);
        // SAFETY: the header's rules for pointers.
        let (socket, name, priority) = unsafe { (string(socket), string(name), string(priority)) };
        let mut options = Client::options();
        if let Some(socket) = socket {
            options = options.socket(OsStr::from_bytes(socket.to_bytes()));
        }
        if let Some(name) = name {
            options = options.name(name.to_string_lossy());
        }
        if priority.is_some() {
            options = options.priority(parse("priority", priority)?);
        }
        *handle = Some(Box::new(ork_client(options.connect()?)));
        Ok(())
    })
}

/// Frees a client, if it is not NULL. The session lasts until its weights are freed too.
#[unsafe(no_mangle)]
pub extern "C" fn ork_client_free(client: Option<Box<ork_client>>) {
    free(client);
}

/// Makes this thread's calls interruptible, or with NULL no longer so.
///
/// While a call waits, `check` runs about ten times a second, and sooner after most signals. If it returns
/// anything but 0, the call fails with ORK_ERROR_INTERRUPTED.
#[unsafe(no_mangle)]
pub extern "C" fn ork_set_interrupt_check(check: Option<extern "C" fn() -> c_int>) {
    ::ork_client::set_interrupt_check(check.map(|check| Box::new(move || check() != 0) as _));
}

/// Gives what `ork-client status --json` prints. Valid until this thread asks again.
#[unsafe(no_mangle)]
pub extern "C" fn ork_status_json(
    client: Option<&ork_client>,
    json: Option<&mut MaybeUninit<*const c_char>>,
) -> ork_result {
    guard(|| {
        let json = required(json, "json")?.write(null());
        let status = required(client, "client")?.0.status()?;
        *json = remember(&STATUS, serde_json::to_string(&status).map_err(invalid)?);
        Ok(())
    })
}

/// Copies a weight into the daemon: `experts` matrices (1 if it is dense) of `n` rows of `k`.
///
/// `weight_type` is "i8", "f32", "f16", "bf16" or a GGUF name such as "q4_k". `data` holds `bytes`
/// bytes, laid out as in a GGUF file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ork_load(
    client: Option<&ork_client>,
    weight_type: *const c_char,
    experts: usize,
    n: usize,
    k: usize,
    data: *const c_void,
    bytes: usize,
    weight: Option<&mut MaybeUninit<Option<Box<ork_weight>>>>,
) -> ork_result {
    guard(|| {
        let handle = required(weight, "weight")?.write(None);
        let ork_client(client) = required(client, "client")?;
        // SAFETY: the header's rules for pointers.
        let (ty, data) = unsafe { (string(weight_type), input("data", data.cast(), &[bytes])?) };
        let spec =
            WeightSpec::stacked(parse("weight_type", ty)?, experts, n, k).map_err(invalid)?;
        *handle = Some(Box::new(ork_weight(client.load(spec, data)?)));
        Ok(())
    })
}

/// Frees a weight, if it is not NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ork_weight_free(weight: Option<Box<ork_weight>>) {
    free(weight);
}

fn free<T>(handle: T) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}
