//! ONNX Runtime uses a plug-in only if the program asks for it, and no variable does that. But Python
//! imports a module named `sitecustomize` as it starts, and that can ask on a script's behalf.

use std::ffi::OsString;
use std::fs::{DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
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
        let folder = private_folder().tempdir_in(lasting_folder(&env::temp_dir())?)?;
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

/// Python runs whatever is in the folder, so nobody else may write there, whatever the umask.
fn private_folder() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix("ork-python-").permissions(Permissions::from_mode(0o700));
    builder
}

/// A process that outlives the command still has the hook's path. So that nobody else can make that
/// path again, it lies in a folder of this user's that stays.
fn lasting_folder(shared: &Path) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let usual = shared.join(format!("ork-python-{user}"));
    let _ = DirBuilder::new().mode(0o700).create(&usual);
    let found = fs::symlink_metadata(&usual)?;
    if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 {
        Ok(usual)
    } else {
        Ok(private_folder().tempdir_in(shared)?.keep())
    }
}

#[test]
fn a_folder_that_others_can_write_to_is_not_used() {
    let shared = tempfile::tempdir().unwrap();
    let usual = lasting_folder(shared.path()).unwrap();
    assert_eq!(lasting_folder(shared.path()).unwrap(), usual);
    fs::set_permissions(&usual, Permissions::from_mode(0o777)).unwrap();
    let other = lasting_folder(shared.path()).unwrap();
    assert!(other != usual && fs::metadata(other).unwrap().mode() & 0o777 == 0o700);
}
