//! `libggml-ork.so`: a ggml backend that hands a program's graphs to the Ork daemon.
//! `docs/llama-cpp.md` describes its use.
//!
//! ggml calls into [`device`], [`buffers`] and [`backend`], which are tables of C functions.
//! [`claims`] decides which weights and nodes the plug-in takes. The one [`session`] of the process
//! has each graph [`translate`]d, and runs it on the daemon or else on ggml's own CPU code.

mod abi;
mod backend;
mod buffers;
mod claims;
mod device;
mod faster_gpu;
mod fork;
mod name;
mod notices;
mod session;
mod settings;
mod translate;

use std::ffi::{CString, c_char, c_int};
use std::ptr::null;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use ork_plugin::Event;

use crate::abi::{CpuDevice, Ggml, Handle, Registry};
use crate::device::Objects;
use crate::notices::GGML;
use crate::session::Session;
use crate::settings::{OtherGpus, Settings};

/// Everything that the plug-in keeps. It lasts as long as the process, as ggml expects.
struct Plugin {
    ggml: Ggml,
    registry: Registry,
    cpu: CpuDevice,
    objects: Objects,
    settings: Settings,
    /// The operators of the daemon that the plug-in started with.
    operators: Vec<String>,
    session: Mutex<Session>,
}

static PLUGIN: LazyLock<Option<Plugin>> =
    LazyLock::new(|| Plugin::start().inspect_err(|error| ork_plugin::give_up(error)).ok());

impl Plugin {
    fn start() -> Result<Self> {
        Event::Host.record(GGML.0);
        let (ggml, settings) = (Ggml::find()?, Settings::from_environment()?);
        let (registry, client) = (Registry::find()?, ork_plugin::connect()?);
        let (cpu, operators) = (CpuDevice::find(&registry)?, client.operators().to_vec());
        ensure!(
            !operators.is_empty(),
            "the daemon is too old to run graphs: restart or upgrade it"
        );
        let is_asked_for = settings.route.backend.is_some() || ork_plugin::is_required();
        if settings.other_gpus == OtherGpus::HiddenUnlessFaster && !is_asked_for {
            faster_gpu::check(&registry, &client)?;
        }
        let session = Mutex::new(Session::new(client)?);
        fork::watch()?;
        Ok(Self {
            objects: Objects::new(ggml.layout),
            ggml,
            registry,
            cpu,
            settings,
            operators,
            session,
        })
    }

    fn session(&self) -> MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn plugin() -> &'static Plugin {
    PLUGIN.as_ref().expect("ggml has no table to call unless the plug-in has started")
}

/// ggml's first call. Zero makes it carry on without this backend.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_score() -> c_int {
    PLUGIN.is_some().into()
}

/// The backend's registry object, which is the same on every call.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_init() -> Handle {
    let Some(Plugin { registry, objects, settings, .. }) = &*PLUGIN else { return null() };
    if settings.other_gpus != OtherGpus::Visible {
        registry.remove_other_gpus(objects.registry);
    }
    objects.registry
}

/// For `ork-client doctor`, which has loaded a program's ggml: null if the plug-in can serve that, and
/// otherwise the reason, which is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn ork_ggml_objection() -> *const c_char {
    let reason = Ggml::find().err().and_then(|error| CString::new(format!("{error:#}")).ok());
    reason.map_or(null(), |reason| reason.into_raw())
}
