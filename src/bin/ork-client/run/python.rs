//! ONNX Runtime uses a plug-in only if the program asks for it, and no variable does that. But Python
//! imports a module named `sitecustomize` as it starts, and that can ask on a script's behalf.

use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::{env, fs, io};

use tempfile::{Builder, TempDir};

const MODULES: [(&str, &str); 2] = [
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    ("ork_onnxruntime.py", include_str!("../../../../clients/python/src/ork/onnxruntime.py")),
];

/// A folder with those modules, which lasts as long as this does.
pub struct Hook(TempDir);

impl Hook {
    pub fn write() -> io::Result<Self> {
        // Python runs whatever is in it, so nobody else may write there, whatever the umask.
        let private = Permissions::from_mode(0o700);
        let folder = Builder::new().prefix("ork-python-").permissions(private).tempdir()?;
        MODULES
            .iter()
            .try_for_each(|(name, source)| fs::write(folder.path().join(name), source))?;
        Ok(Self(folder))
    }

    /// The user's `PYTHONPATH`, with the folder first.
    pub fn search_path(&self) -> OsString {
        let mut path = self.0.path().as_os_str().to_owned();
        // An empty entry would stand for the current folder.
        if let Some(own) = env::var_os("PYTHONPATH").filter(|own| !own.is_empty()) {
            path.push(":");
            path.push(own);
        }
        path
    }
}
