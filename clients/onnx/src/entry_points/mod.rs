//! The functions that ONNX Runtime calls. Each takes its parameters as the host's header describes.

mod tables;

use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, null};
use std::slice;

use anyhow::{Result, anyhow};
use ork_plugin::give_up;
use ort_sys::{
    OrtApiBase, OrtEpDevice, OrtErrorCode, OrtGraph, OrtHardwareDevice, OrtHardwareDeviceType,
    OrtKernelContext, OrtNode, OrtSessionOptions, OrtStatusPtr as Status,
};

use self::tables::{Factory, FusionOptions, NodeTable, Opaque, ProviderApi, ProviderTable};
use crate::abi::{API, Context, Owned, RELEASE, Reader, VERSION, api, check, text};
use crate::fused_node::FusedNode;
use crate::provider::Provider;
use crate::settings::Settings;

const NAME: &CStr = c"OrkExecutionProvider";
/// What the host puts before the name of each of the provider's options.
const OPTION_PREFIX: &str = "ep.orkexecutionprovider.";

/// The host then keeps the weights, and passes them to every run. So the plug-in can send them to a
/// new daemon, or compute without one, and has no copy of its own.
const KEEP_CONSTANTS: FusionOptions = FusionOptions { version: VERSION, drops_constants: false };

static FACTORY: Factory = Factory {
    version: VERSION,
    name,
    vendor,
    supported_devices,
    create_provider,
    release_provider,
    vendor_id,
    version_text,
    validate_compiled_model: None,
    create_allocator: create_nothing,
    release_allocator: release_nothing,
    create_data_transfer,
    is_stream_aware,
    create_stream: None,
};

/// ONNX Runtime's first call.
#[unsafe(no_mangle)]
unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: &OrtApiBase,
    _logger: Opaque,
    factories: *mut *const Factory,
    room: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: the host's table lasts as long as the host, and it has given room for the results.
    unsafe {
        count.write(0);
        match (base.GetApi)(VERSION).as_ref() {
            Some(table) if room > 0 => {
                API.get_or_init(|| table);
                let version = text((base.GetVersionString)());
                RELEASE.get_or_init(|| {
                    version.split('.').nth(1).and_then(|it| it.parse().ok()).unwrap_or(VERSION)
                });
                factories.write(&FACTORY);
                count.write(1);
            }
            _ => give_up("it needs ONNX Runtime 1.23 or later"),
        }
    }
    Status::default()
}

/// ONNX Runtime's last call.
#[unsafe(no_mangle)]
extern "C" fn ReleaseEpFactory(_: Opaque) -> Status {
    Status::default()
}

/// Turns an error or a panic into a status, since neither can cross into C.
fn status(work: impl FnOnce() -> Result<()>) -> Status {
    let result = catch_unwind(AssertUnwindSafe(work));
    let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("the plug-in has a bug"))) else {
        return Status::default();
    };
    let message = CString::new(format!("ork: {error:#}")).unwrap_or_default();
    // SAFETY: the host copies the message.
    unsafe { (api().CreateStatus)(OrtErrorCode::ORT_FAIL, message.as_ptr()) }
}

fn provider_api() -> &'static ProviderApi {
    // SAFETY: the host's table lasts as long as the host, and starts as ours does.
    unsafe { &*(api().GetEpApi)().cast() }
}

/// Attaches to the CPU, so that tensors arrive as plain memory.
unsafe extern "C" fn supported_devices(
    factory: Opaque,
    devices: *const &OrtHardwareDevice,
    device_count: usize,
    results: *mut *mut OrtEpDevice,
    room: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: the host lists that many live devices, and has given room for the results.
    status(|| unsafe {
        count.write(0);
        let cpu = (0..device_count).map(|index| *devices.add(index)).find(|&device| {
            (api().HardwareDevice_Type)(device) == OrtHardwareDeviceType::OrtHardwareDeviceType_CPU
        });
        if let Some(cpu) = cpu.filter(|_| room > 0) {
            check((provider_api().create_device)(factory, cpu, null(), null(), results))?;
            count.write(1);
        }
        Ok(())
    })
}

unsafe extern "C" fn create_provider(
    _: Opaque,
    _devices: Opaque,
    _metadata: Opaque,
    _device_count: usize,
    options: &OrtSessionOptions,
    _logger: Opaque,
    result: *mut *mut ProviderTable,
) -> Status {
    status(|| {
        // SAFETY: the options are live.
        let entries = unsafe { get!(GetSessionOptionsConfigEntries(options)) }?;
        let entries = Owned(entries, api().ReleaseKeyValuePairs);
        let settings = Settings::read(|option| {
            let key = CString::new(format!("{OPTION_PREFIX}{option}")).ok()?;
            // SAFETY: the entries are live, and a missing one gives null.
            let value = unsafe { text((api().GetKeyValue)(entries.0, key.as_ptr())) };
            Some(value).filter(|value| !value.is_empty())
        })?;
        let table = ProviderTable {
            version: VERSION,
            name,
            capability,
            compile,
            release_nodes,
            preferred_layout,
            should_convert_layout: None,
            set_dynamic_options: None,
            on_run_start,
            on_run_end: None,
            create_allocator: None,
            create_stream: None,
            compiled_model_compatibility: None,
            provider: Provider::new(settings, RELEASE.get().copied().unwrap_or(VERSION)),
        };
        // SAFETY: the host has given room for the result.
        unsafe { result.write(Box::into_raw(Box::new(table))) };
        Ok(())
    })
}

extern "C" fn release_provider(_: Opaque, _dropped: Option<Box<ProviderTable>>) {}

unsafe extern "C" fn capability(
    table: &mut ProviderTable,
    graph: &OrtGraph,
    claims: Opaque,
) -> Status {
    status(|| {
        // An error here would leave the program with no session at all.
        let reader = Reader::read(graph).inspect_err(|why| give_up(why));
        let Ok(Reader { model, nodes, .. }) = reader else { return Ok(()) };
        table.provider.claim(&model).into_iter().try_for_each(|group| {
            let group = Vec::from_iter(group.into_iter().map(|node| nodes[node]));
            // SAFETY: the nodes belong to the graph that the host is asking about.
            unsafe {
                check((provider_api().fuse)(claims, group.as_ptr(), group.len(), &KEEP_CONSTANTS))
            }
        })
    })
}

unsafe extern "C" fn compile(
    table: &mut ProviderTable,
    graphs: *const &OrtGraph,
    fused_nodes: *const &OrtNode,
    count: usize,
    results: *mut *mut NodeTable,
    _context_nodes: Opaque,
) -> Status {
    status(|| {
        for index in 0..count {
            // SAFETY: the host lists that many graphs, each with its fused node.
            let (graph, fused_node) = unsafe { (*graphs.add(index), *fused_nodes.add(index)) };
            let mut reader = Reader::read(graph)?;
            let [inputs, outputs] = reader.operands(fused_node)?;
            let node = FusedNode::new(table.provider.compile(reader.model, inputs, outputs)?);
            let release_state = release_nothing;
            let node = NodeTable { version: VERSION, create_state, compute, release_state, node };
            // SAFETY: the host has given room for that many results.
            unsafe { results.add(index).write(Box::into_raw(Box::new(node))) };
        }
        Ok(())
    })
}

unsafe extern "C" fn release_nodes(_: Opaque, nodes: *const *mut NodeTable, count: usize) {
    if count > 0 {
        // SAFETY: the host lists that many results of `compile`, and has finished with them.
        let nodes = unsafe { slice::from_raw_parts(nodes, count) };
        for &node in nodes.iter().filter(|node| !node.is_null()) {
            // SAFETY: as above.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(node) })));
        }
    }
}

extern "C" fn on_run_start(table: &ProviderTable, _options: Opaque) -> Status {
    status(|| {
        table.provider.count_run();
        Ok(())
    })
}

unsafe extern "C" fn compute(
    table: &NodeTable,
    _: Opaque,
    context: *mut OrtKernelContext,
) -> Status {
    // SAFETY: the context is dropped before this returns.
    status(|| table.node.compute(&unsafe { Context::new(context) }))
}

/// Asks for channels first, as in ONNX itself. A partition chooses its own layout inside.
unsafe extern "C" fn preferred_layout(_: Opaque, layout: *mut u32) -> Status {
    // SAFETY: the host has given room for the result.
    unsafe { layout.write(0) };
    Status::default()
}

unsafe extern "C" fn create_state(table: Opaque, context: Opaque, result: *mut Opaque) -> Status {
    // SAFETY: the host has given room for the result.
    unsafe { create_nothing(table, context, null(), result) }
}

unsafe extern "C" fn create_data_transfer(factory: Opaque, result: *mut Opaque) -> Status {
    // SAFETY: the host has given room for the result.
    unsafe { create_nothing(factory, null(), null(), result) }
}

unsafe extern "C" fn create_nothing(
    _: Opaque,
    _: Opaque,
    _: Opaque,
    result: *mut Opaque,
) -> Status {
    // SAFETY: the host has given room for the result.
    unsafe { ptr::write(result, null()) };
    Status::default()
}

extern "C" fn release_nothing(_: Opaque, _: Opaque) {}

extern "C" fn name(_: Opaque) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn vendor(_: Opaque) -> *const c_char {
    c"Ork".as_ptr()
}

extern "C" fn vendor_id(_: Opaque) -> u32 {
    0
}

extern "C" fn version_text(_: Opaque) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

extern "C" fn is_stream_aware(_: Opaque) -> bool {
    false
}
