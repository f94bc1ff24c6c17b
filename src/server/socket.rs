//! The listening socket's file.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use crate::StartError;

/// The name of a socket that this daemon made. Drop it while the socket is still open.
pub struct SocketFile {
    path: PathBuf,
    inode: Option<(u64, u64)>,
}

impl SocketFile {
    /// Listens at `path`, for its owner and group. A socket that nobody listens on is replaced.
    ///
    /// The directory is never removed or replaced, since containers have it mounted.
    pub fn bind(path: &Path) -> Result<(Self, UnixListener), StartError> {
        let listener = listen(path)?;
        Ok((Self { path: path.into(), inode: inode(path) }, listener))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // Someone may have removed the file since, and started another daemon in its place.
        if inode(&self.path) == self.inode {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    fs::symlink_metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

fn listen(path: &Path) -> Result<UnixListener, StartError> {
    let failed = |error| StartError::Listen { path: path.into(), error };
    match UnixStream::connect(path) {
        Ok(_) => return Err(StartError::AlreadyRunning(path.into())),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused && is_socket(path) => {
            fs::remove_file(path).map_err(failed)?;
        }
        Err(_) => {}
    }
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
    let listener = UnixListener::bind(path).map_err(failed)?;
    fs::set_permissions(path, Permissions::from_mode(0o660)).map_err(failed)?;
    Ok(listener)
}

fn is_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket())
}
