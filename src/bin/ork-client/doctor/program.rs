//! Whether one program can use Ork.

use std::ffi::{CStr, OsStr, c_char};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use super::Finding;
use crate::linkage::{Linkage, Obstacle};
use crate::run::Plugins;

const TOPIC: &str = "program";
/// Prints the name and version of each installed package, and imports none of them.
const LIST_PACKAGES: &str = "import importlib.metadata as m\nfor d in m.distributions(): print(d.metadata['Name'], d.version)";

pub fn findings(program: &OsStr) -> Vec<Finding> {
    let findings = Linkage::of(program).and_then(|linkage| match (&linkage, linkage.obstacle()) {
        (Linkage::Python(interpreter), _) => python(interpreter),
        (Linkage::SharedGgml { library, .. }, None) => ggml(program, library).map(|it| vec![it]),
        (Linkage::Ork, _) | (_, None) => Ok(vec![Finding::ok(
            TOPIC,
            format!("{program:?} can use Ork, through its client library"),
        )]),
        (Linkage::OtherScript | Linkage::OnnxRuntime, Some(Obstacle { cause, cure })) => {
            Ok(vec![Finding::warning(TOPIC, cause, cure)])
        }
        (_, Some(Obstacle { cause, cure })) => Ok(vec![cannot_use(program, &cause, cure)]),
    });
    findings.unwrap_or_else(|error| {
        vec![Finding::problem(
            TOPIC,
            format!("{error:#}"),
            "give the path of a program that runs here",
        )]
    })
}

fn cannot_use(program: &OsStr, cause: &str, cure: &str) -> Finding {
    Finding::problem(TOPIC, format!("{program:?} cannot use Ork: {cause}"), cure)
}

/// Only the plug-in knows which interfaces it serves, so this loads it beside the program's ggml.
fn ggml(program: &OsStr, library: &Path) -> Result<Finding> {
    type Text = unsafe extern "C" fn() -> *const c_char;
    let Some(plugin) = Plugins::find().ok().and_then(|plugins| plugins.ggml) else {
        let cure = "install Ork's package, or run `cargo build --release`";
        return Ok(cannot_use(program, "libggml-ork.so is missing", cure));
    };
    // SAFETY: the user runs both libraries anyway. Each function has that signature, and returns null
    // or a C string that lasts. Neither library is unloaded.
    let (version, objection) = unsafe {
        let call = |path: &Path, function: &CStr| {
            let library = Box::leak(Box::new(Library::new(path)?));
            let text = library.get::<Text>(function.to_bytes_with_nul()).ok().map(|it| it());
            anyhow::Ok(
                text.filter(|it| !it.is_null()).map(|it| CStr::from_ptr(it).to_string_lossy()),
            )
        };
        (call(library, c"ggml_version")?, call(&plugin, c"ork_ggml_objection")?)
    };
    Ok(match objection {
        Some(cause) => {
            cannot_use(program, &cause, "use a build that the manual's page on llama.cpp lists")
        }
        None => {
            let version = version.unwrap_or_default();
            Finding::ok(
                TOPIC,
                format!("{program:?} can use Ork under `ork-client run`: it has ggml {version}"),
            )
        }
    })
}

fn python(interpreter: &Path) -> Result<Vec<Finding>> {
    // `-c` would otherwise import from the current folder.
    let output = Command::new(which::which(interpreter)?)
        .args(["-c", LIST_PACKAGES])
        .current_dir("/")
        .output();
    let output = output.with_context(|| format!("cannot run {}", interpreter.display()))?;
    ensure!(output.status.success(), "{} cannot list its packages", interpreter.display());
    let listing = String::from_utf8_lossy(&output.stdout);
    let packages = listing.lines().filter_map(|line| line.split_once(' '));
    let mut findings =
        Vec::from_iter(packages.filter_map(|(name, version)| package(name, version)));
    if findings.is_empty() {
        let cause = "it has none of onnxruntime, llama-cpp-python and torch";
        findings.push(cannot_use(
            interpreter.as_os_str(),
            cause,
            "name the Python that has the script's packages",
        ));
    }
    Ok(findings)
}

fn package(name: &str, version: &str) -> Option<Finding> {
    let release = Vec::from_iter(version.split('.').take(2).map_while(|it| it.parse::<u32>().ok()));
    let (oldest, how) = match name.to_lowercase().replace('_', "-").as_str() {
        "onnxruntime" => ([1, 23], "under `ork-client run`"),
        "torch" => ([2, 3], "after `ork.torch.accelerate(model)`"),
        "llama-cpp-python" => (
            [0, 3],
            "under `ork-client run`, if the script calls `ggml_backend_load_all` and sets `n_gpu_layers=-1`",
        ),
        _ => return None,
    };
    Some(match release[..] >= oldest[..] {
        true => Finding::ok(TOPIC, format!("{name} {version} can use Ork {how}")),
        false => {
            let cause = format!(
                "{name} {version} cannot use Ork: it is older than {}.{}",
                oldest[0], oldest[1]
            );
            Finding::problem(TOPIC, cause, format!("pip install --upgrade {name}"))
        }
    })
}
