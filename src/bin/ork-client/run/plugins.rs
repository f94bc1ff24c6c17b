//! Where the plug-ins are: beside this program, in the `lib/ork` of its prefix, or in the system's.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

/// Each plug-in's names. Cargo allows no hyphen in that of a library, so installing adds it.
const GGML: &[&str] = &["libggml_ork.so", "libggml-ork.so"];
const ONNX_RUNTIME: &[&str] = &["libonnxruntime_ork.so"];

/// At least one of them.
pub struct Plugins {
    pub ggml: Option<PathBuf>,
    pub onnx_runtime: Option<PathBuf>,
}

impl Plugins {
    pub fn find() -> Result<Self> {
        let binary = env::current_exe().context("cannot find ork-client's own folder")?;
        let beside = binary.parent().unwrap_or(&binary);
        let installed = beside.parent().unwrap_or(beside).join("lib/ork");
        let folders = [beside, &installed, Path::new("/usr/lib/ork")];
        let [ggml, onnx_runtime] = [GGML, ONNX_RUNTIME].map(|names| {
            let mut places = folders.iter().flat_map(|it| names.iter().map(|name| it.join(name)));
            places.find(|path| path.is_file())
        });
        if ggml.is_none() && onnx_runtime.is_none() {
            let [first, second, third] = folders.map(Path::display);
            bail!(
                "{} is not in {first}, {second} or {third}; build the plug-ins with \
                 `cargo build --release`",
                GGML[1]
            );
        }
        Ok(Self { ggml, onnx_runtime })
    }
}
