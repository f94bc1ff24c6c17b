//! `libggml-ork.so`: a ggml backend that has the Ork daemon hold a model's weights and multiply by
//! them. `docs/llama-cpp.md` describes its use.
//!
//! ggml calls into [`devices`], [`buffers`] and [`backend`], which are tables of C functions. Those
//! read graph nodes with [`product`] and hand the work to the one [`session`] of the process.

mod abi;
mod backend;
mod buffers;
mod devices;
mod fork;
mod interlude;
mod job;
mod lookahead;
mod origin;
mod product;
mod session;
mod settings;
mod tally;
mod weights;

use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, Write};
use std::ptr::null;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::abi::{Handle, Host};
use crate::devices::Objects;
use crate::session::Session;
use crate::settings::Settings;

/// Everything that the plug-in keeps. It lasts as long as the process, as ggml expects.
struct Plugin {
    host: Host,
    objects: Objects,
    settings: Settings,
    session: Mutex<Session>,
}

static PLUGIN: LazyLock<Option<Plugin>> = LazyLock::new(|| {
    Plugin::start().inspect_err(|error| say(format_args!("not in use: {error:#}"))).ok()
});

impl Plugin {
    fn start() -> anyhow::Result<Self> {
        let (host, settings) = (Host::find()?, Settings::from_environment()?);
        let session = Mutex::new(Session::open(&settings)?);
        fork::watch()?;
        Ok(Self { objects: Objects::new(host.layout), host, settings, session })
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
    PLUGIN.as_ref().map_or(null(), |plugin| plugin.objects.registry)
}

/// Tells the user. Most of llama.cpp's programs hide ggml's own log.
fn say(message: impl Display) {
    // A program without a stderr should still run.
    let _ = writeln!(io::stderr(), "ork: {message}");
}
