//! llama.cpp's and whisper.cpp's options about GPUs. Both take Ork for one, so these decide whether Ork is used.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

const DEVICE: [&str; 2] = ["--device", "-dev"];
const DRAFT_DEVICE: [&str; 3] = ["--device-draft", "--spec-draft-device", "-devd"];
const LAYERS: [&str; 3] = ["--n-gpu-layers", "--gpu-layers", "-ngl"];
const CACHE_ON_HOST: [&str; 2] = ["--no-kv-offload", "-nkvo"];
const NO_GPU: [&str; 2] = ["--no-gpu", "-ng"];
const DEVICE_VARIABLE: &str = "LLAMA_ARG_DEVICE";
const LAYERS_VARIABLE: &str = "LLAMA_ARG_N_GPU_LAYERS";

/// How a command is changed so that it uses Ork, and what the user is told of that.
#[derive(Debug, Default)]
pub struct Offloading {
    pub notices: Vec<String>,
    /// An option that stays, and leaves Ork unused.
    pub disabling_option: Option<String>,
    arguments: Vec<OsString>,
    unsets_device: bool,
    /// The user chooses among the devices, so the plug-in must not hide the others.
    names_devices: bool,
    /// An option that keeps work from a GPU was left out, so the plug-in must hide even a fast one.
    avoids_gpus: bool,
}

impl Offloading {
    /// For a command that will run without Ork.
    pub fn unchanged(command: &[OsString]) -> Self {
        Self { arguments: command[1..].into(), ..Self::default() }
    }

    /// `command` is the program and its arguments. `variable` reads the environment.
    pub fn of(command: &[OsString], variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let mut offloading = Self::default();
        // Only the options after one of llama.cpp's own programs are known to mean this.
        let mut is_llama = is_llama_program(&command[0]);
        let mut words = command[1..].iter().peekable();
        while let Some(word) = words.next() {
            let option = word.to_str().unwrap_or_default();
            let value = words.peek().and_then(|value| value.to_str()).unwrap_or_default();
            if is_llama && DEVICE.contains(&option) && value == "none" {
                offloading.leave_out_no_device(&format!("{option} none"));
                words.next();
            } else if is_llama && CACHE_ON_HOST.contains(&option) && !value.starts_with(['0', '1'])
            {
                let why = "Ork's KV cache is in system memory already";
                offloading.leave_out(option, why);
            } else {
                offloading.note(option, value);
                offloading.arguments.push(word.clone());
                is_llama |= is_llama_program(word);
            }
        }
        match variable(DEVICE_VARIABLE) {
            Some(devices) if devices == "none" => {
                offloading.leave_out_no_device(&format!("{DEVICE_VARIABLE}=none"));
                offloading.unsets_device = true;
            }
            devices => offloading.names_devices |= devices.is_some(),
        }
        let is_overridden = command.iter().any(|word| LAYERS.iter().any(|option| word == option));
        if variable(LAYERS_VARIABLE).is_some_and(|layers| layers == "0") && !is_overridden {
            offloading.warn_of(&format!("{LAYERS_VARIABLE}=0"));
        }
        offloading
    }

    /// Gives a command its arguments and its environment.
    pub fn apply(&self, command: &mut Command) {
        command.args(&self.arguments);
        if self.unsets_device {
            command.env_remove(DEVICE_VARIABLE);
        }
        if self.names_devices || self.avoids_gpus {
            command.env("ORK_GGML_OTHER_GPUS", if self.names_devices { "1" } else { "0" });
        }
    }

    /// Takes note of an option that stays.
    fn note(&mut self, option: &str, value: &str) {
        let is_device = DEVICE.contains(&option);
        if is_device && value == "none" || LAYERS.contains(&option) && value == "0" {
            self.warn_of(&format!("{option} {value}"));
        }
        if NO_GPU.contains(&option) {
            self.warn_of(option);
        }
        self.names_devices |= (is_device || DRAFT_DEVICE.contains(&option)) && value != "none";
        self.names_devices |= option == "--list-devices";
    }

    fn leave_out_no_device(&mut self, setting: &str) {
        let why =
            "llama.cpp takes Ork for a GPU, so it would leave Ork unused. Other GPUs stay unused";
        self.leave_out(setting, why);
    }

    fn leave_out(&mut self, setting: &str, why: &str) {
        self.avoids_gpus = true;
        self.notices.push(format!("leaving out `{setting}`: {why}"));
    }

    fn warn_of(&mut self, setting: &str) {
        self.disabling_option = Some(setting.into());
        let why = "the program takes Ork for a GPU. Remove it to use Ork; other GPUs stay unused";
        self.notices.push(format!("warning: `{setting}` leaves Ork unused, as {why}"));
    }
}

fn is_llama_program(word: &OsStr) -> bool {
    let name = Path::new(word).file_name().and_then(OsStr::to_str).unwrap_or_default();
    // Models have such names too.
    name.starts_with("llama-") && !name.contains('.')
}
