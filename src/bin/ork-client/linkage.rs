//! What a program computes with, as far as its file and its libraries show. It is not run.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use memchr::memmem;
use memmap2::Mmap;

/// Every program that contains ggml has this text of an assertion.
const GGML_TEXT: &str = "GGML_ASSERT(%s) failed";
/// The function with which a program looks for ggml's plug-ins.
const LOAD_PLUGINS: &str = "ggml_backend_load_all";

pub enum Linkage {
    /// It, or the script, is run by this interpreter.
    Python(PathBuf),
    OtherScript,
    /// The dynamic linker cannot find this library.
    Broken(String),
    SharedGgml {
        /// The path of `libggml-base`.
        library: PathBuf,
        loads_plugins: bool,
    },
    StaticGgml,
    Ollama,
    OnnxRuntime,
    /// It uses Ork's own client library.
    Ork,
    Unknown,
}

/// Why `ork-client run` does nothing for a program.
pub struct Obstacle {
    pub cause: String,
    pub cure: &'static str,
}

impl Linkage {
    /// `program` is a path, or a name to look for in `PATH`.
    pub fn of(program: &OsStr) -> Result<Self> {
        let as_file = || Some(PathBuf::from(program)).filter(|path| path.is_file());
        let path = which::which(program).ok().or_else(as_file);
        let path = path.ok_or_else(|| anyhow!("there is no program {program:?}"))?;
        let contents = map(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let name = file_name(&path);
        if name.starts_with("python") {
            return Ok(Self::Python(path));
        }
        if name.ends_with(".py") || contents.starts_with(b"#!") {
            return Ok(Self::of_script(&contents, name));
        }
        let has = |contents: &[u8], text: &str| memmem::find(contents, text.as_bytes()).is_some();
        let libraries = match libraries(&path)? {
            Ok(libraries) => libraries,
            Err(missing) => return Ok(Self::Broken(missing)),
        };
        let named =
            |prefix| libraries.iter().find(|library| file_name(library).starts_with(prefix));
        let any_has = |text| {
            // ggml defines that function, and libllama calls it only if it has no backend built in.
            let is_own =
                |name: &str| !name.starts_with("libggml") && !name.starts_with("libllama.");
            let mut own = libraries.iter().filter(|library| is_own(file_name(library)));
            has(&contents, text) || own.any(|library| map(library).is_ok_and(|it| has(&it, text)))
        };
        Ok(match named("libggml-base") {
            Some(library) => {
                Self::SharedGgml { library: library.clone(), loads_plugins: any_has(LOAD_PLUGINS) }
            }
            None if has(&contents, "github.com/ollama/ollama") => Self::Ollama,
            None if named("libork.").is_some() => Self::Ork,
            None if named("libonnxruntime").is_some() => Self::OnnxRuntime,
            None if named("libllama.").is_some() || any_has(GGML_TEXT) => Self::StaticGgml,
            None => Self::Unknown,
        })
    }

    fn of_script(contents: &[u8], name: &str) -> Self {
        let first_line =
            contents.strip_prefix(b"#!").and_then(|rest| rest.split(|&it| it == b'\n').next());
        let first_line = String::from_utf8_lossy(first_line.unwrap_or_default());
        match first_line
            .split_whitespace()
            .find(|word| file_name(Path::new(word)).starts_with("python"))
        {
            Some(interpreter) => Self::Python(interpreter.into()),
            None if name.ends_with(".py") => Self::Python("python3".into()),
            None => Self::OtherScript,
        }
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        let (cause, cure) = match self {
            Self::Python(_) | Self::SharedGgml { loads_plugins: true, .. } => return None,
            Self::Broken(library) => {
                let cause = format!("the program needs {library}, which cannot be found");
                return Some(Obstacle {
                    cause,
                    cure: "install it, or add its folder to LD_LIBRARY_PATH",
                });
            }
            Self::OtherScript => (
                "the program is a script, and nothing shows what it starts",
                "ask `ork-client doctor` about the program that runs the model",
            ),
            Self::SharedGgml { .. } => (
                "the program never asks ggml to look for plug-ins",
                "use a newer build, or have it call `ggml_backend_load_all()` first",
            ),
            Self::StaticGgml => (
                "the program has ggml linked statically, so no plug-in can share it",
                "build it with -DBUILD_SHARED_LIBS=ON",
            ),
            Self::Ollama => (
                "Ollama before 0.30 has a ggml of its own, and later versions are untested",
                "serve the same model with llama.cpp's llama-server",
            ),
            Self::OnnxRuntime => (
                "ONNX Runtime uses a plug-in only if the program asks for it",
                "add the lines that the manual's page on ONNX Runtime gives",
            ),
            Self::Ork => (
                "the program calls Ork itself, and only the plug-ins' work is counted",
                "`ork-client top` shows its work",
            ),
            Self::Unknown => (
                "the program links neither ggml nor ONNX Runtime",
                "name the program that runs the model, such as llama-server or whisper-cli",
            ),
        };
        Some(Obstacle { cause: cause.into(), cure })
    }
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

fn map(path: &Path) -> std::io::Result<Mmap> {
    // SAFETY: the bytes are only searched, and installed programs are replaced, not rewritten.
    unsafe { Mmap::map(&File::open(path)?) }
}

/// The libraries that the dynamic linker would load, or the name of one that it cannot find.
fn libraries(program: &Path) -> Result<Result<Vec<PathBuf>, String>> {
    // Through a link, `ldd` would look for libraries beside the link.
    let output =
        Command::new("ldd").arg(program.canonicalize()?).output().context("cannot run ldd")?;
    let listing = String::from_utf8_lossy(&output.stdout);
    let found = listing.lines().filter_map(|line| line.split_once(" => ")).map(|(name, place)| {
        place.rsplit_once(" (").map(|(path, _)| path.into()).ok_or_else(|| name.trim().to_owned())
    });
    Ok(found.collect())
}
