//! The backend object, through which ggml hands over each split of a graph.

use std::ffi::{c_char, c_int};
use std::slice;

use anyhow::{Context, Result};

use crate::abi::{FAILED, Handle, SUCCESS, Slot};
use crate::interlude::{After, Interludes};
use crate::job::Job;
use crate::product::Product;
use crate::{devices, plugin, say};

static GUID: [u8; 16] = *b"Ork ggml backend";

/// What follows the GUID and the table in a `ggml_backend`.
#[repr(C)]
struct Tail {
    device: Handle,
    state: *mut State,
}

struct State {
    /// The `ggml_backend` itself.
    object: Vec<Slot>,
    interludes: Option<Interludes>,
    /// Kept between batches for its allocation.
    jobs: Vec<Job>,
}

pub extern "C" fn new(device: Handle, _parameters: *const c_char) -> Handle {
    let table = plugin().host.layout.backend_table([name as Slot, free as Slot, compute as Slot]);
    let state = State { object: Vec::new(), interludes: Interludes::new(), jobs: Vec::new() };
    let state = Box::leak(Box::new(state));
    let tail = [device, (&raw const *state).cast()];
    state.object = [&[GUID.as_ptr().cast()], &table[..], &tail].concat();
    state.object.as_ptr().cast()
}

/// # Safety
/// `backend` must be a live object from [`new`].
unsafe fn tail(backend: Handle) -> Tail {
    // SAFETY: the caller's promise.
    unsafe {
        backend.cast::<Slot>().add(1 + plugin().host.layout.backend_slots()).cast::<Tail>().read()
    }
}

unsafe extern "C" fn name(backend: Handle) -> *const c_char {
    // SAFETY: ggml calls a backend's functions with that backend.
    devices::name(unsafe { tail(backend) }.device)
}

unsafe extern "C" fn free(backend: Handle) {
    // SAFETY: as in `name`, and ggml uses the backend no more.
    drop(unsafe { Box::from_raw(tail(backend).state) });
}

unsafe extern "C" fn compute(backend: Handle, graph: Handle) -> c_int {
    // SAFETY: as in `name`, and ggml uses a backend from one thread at a time.
    let State { interludes, jobs, .. } = unsafe { &mut *tail(backend).state };
    interludes.iter_mut().for_each(Interludes::end);
    // SAFETY: the graph is ggml's, and lasts for this call.
    match unsafe { run(graph, jobs) } {
        Ok(next) => {
            if let (Some(interludes), Some(after)) = (interludes, next) {
                interludes.begin(after);
            }
            SUCCESS
        }
        Err(error) => {
            say(format_args!("cannot compute: {error:#}"));
            FAILED
        }
    }
}

/// Computes a split, and names the interlude that follows unless the whole graph ends here.
///
/// # Safety
/// `graph` must be a live graph whose tensors have their memory.
unsafe fn run(graph: Handle, jobs: &mut Vec<Job>) -> Result<Option<After>> {
    let plugin = plugin();
    let mut session = plugin.session();
    let mut next = None;
    jobs.clear();
    // SAFETY: the caller's promise.
    for node in unsafe { plugin.host.work(graph) } {
        let product = Product::of(&plugin.host, node)
            .with_context(|| format!("{:?} is not a product that Ork runs", node.name()))?;
        let (owner, precision) =
            (product.weight.owner(), product.precision(plugin.settings.precision));
        let tensor = owner.data.addr();
        let steps = product.steps().map(|step| Job { tensor, step, precision });
        if devices::holds(owner) {
            jobs.extend(steps);
        } else {
            // An earlier node may be what computes this operand.
            session.run(jobs)?;
            // SAFETY: the tensor lies in a shared buffer, and no output of its node overlaps it.
            let bytes = unsafe { slice::from_raw_parts(owner.data, plugin.host.bytes(owner)) };
            session.run_with_operand(bytes, &steps.collect::<Vec<_>>())?;
        }
        next =
            (!node.is_graph_output()).then(|| After { weight: tensor, tokens: product.tokens() });
    }
    session.run(jobs)?;
    Ok(next)
}
