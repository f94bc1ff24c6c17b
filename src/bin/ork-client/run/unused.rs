//! Why a program ran nothing on Ork.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::ExitStatus;

use ork_plugin::Event;

use crate::linkage::Linkage;

/// `events` are the plug-ins' own account. `disabling_option` is one that turns GPUs off.
pub fn cause(
    events: &BTreeMap<Event, String>,
    disabling_option: Option<&str>,
    status: ExitStatus,
    program: &[OsString],
) -> String {
    if let Some(reason) = events.get(&Event::Unused) {
        return reason.clone();
    }
    if let Some(model) = events.get(&Event::Model) {
        return format!("the program loaded {model}, but ended before it computed anything");
    }
    if let Some(option) = disabling_option {
        return format!("`{option}` keeps the model off Ork, which the program takes for a GPU");
    }
    if !status.success() {
        return format!("the program ended ({status}) before it had loaded a model");
    }
    let linkage = Linkage::of(&program[0]);
    match (events.get(&Event::Host), linkage) {
        (Some(_), Ok(Linkage::Python(_))) => {
            "the script gave Ork no model; llama-cpp-python does so only with `n_gpu_layers=-1`"
                .into()
        }
        (Some(_), _) => "the program loaded the plug-in, but no model for a GPU".into(),
        (None, Ok(Linkage::Python(_))) => "the script loaded no plug-in: it made no ONNX Runtime \
            session for the CPU, and did not call `ggml_backend_load_all`. What it sent through \
            `import ork` is not counted here"
            .into(),
        (None, linkage) => match linkage.ok().and_then(|linkage| linkage.obstacle()) {
            Some(obstacle) => format!("{}; {}", obstacle.cause, obstacle.cure),
            None => "the program ended before it looked for plug-ins".into(),
        },
    }
}
