//! The backend object, through which ggml hands over each split of a graph.

use std::ffi::{c_char, c_int, c_void};

use crate::abi::{AbortCallback, FAILED, Graph, Handle, Slot};
use crate::notices::say;
use crate::session::Caller;
use crate::{name, plugin};

static GUID: [u8; 16] = *b"Ork ggml backend";

struct State {
    /// The `ggml_backend` itself: the GUID, the table, the device, and the address of this state.
    object: Vec<Slot>,
    caller: Caller,
}

pub extern "C" fn new(device: Handle, _parameters: *const c_char) -> Handle {
    // Most programs make a backend as soon as they have loaded a model.
    plugin().session().announce_new_model();
    let table =
        plugin().ggml.layout.backend_table([name::name as Slot, free as Slot, compute as Slot]);
    let state = Box::into_raw(Box::new(State { object: Vec::new(), caller: Caller::default() }));
    // SAFETY: the state has just been made, and nothing else refers to it.
    let object = unsafe { &mut (*state).object };
    *object = [&[GUID.as_ptr().cast()], &table[..], &[device, state.cast_const().cast()]].concat();
    object.as_ptr().cast()
}

/// # Safety
/// `backend` must be a live object from [`new`].
unsafe fn state(backend: Handle) -> *mut State {
    // SAFETY: the caller's promise.
    unsafe { backend.cast::<*mut State>().add(1 + plugin().ggml.layout.backend_slots() + 1).read() }
}

unsafe extern "C" fn free(backend: Handle) {
    // SAFETY: ggml calls a backend's functions with that backend, and uses it no more after this.
    drop(unsafe { Box::from_raw(state(backend)) });
}

pub unsafe extern "C" fn set_threads(backend: Handle, threads: c_int) {
    // SAFETY: a program uses a backend from one thread at a time.
    unsafe { (*state(backend)).caller.threads = Some(threads) };
}

pub unsafe extern "C" fn set_abort_callback(
    backend: Handle,
    function: Option<unsafe extern "C" fn(*mut c_void) -> bool>,
    data: *mut c_void,
) {
    // SAFETY: as in `set_threads`.
    unsafe {
        (*state(backend)).caller.abort = function.map(|function| AbortCallback { function, data })
    };
}

unsafe extern "C" fn compute(backend: Handle, graph: Handle) -> c_int {
    // SAFETY: as in `set_threads`. The graph is ggml's, and lasts for this call.
    let (caller, graph) =
        unsafe { (&mut (*state(backend)).caller, Graph::new(&plugin().ggml, graph)) };
    plugin().session().compute(graph, caller).unwrap_or_else(|error| {
        say(format_args!("cannot compute: {error:#}"));
        FAILED
    })
}
