//! Files as their writers make them, and as accidents leave them.

mod gguf;
mod npy;
mod rotation;
mod safetensors;
mod writer;

use ork_files::{Error, Model};

fn open(bytes: &[u8]) -> Result<Model, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Model::open(file.path())
}

#[track_caller]
fn assert_fails<T>(result: Result<T, Error>, cause: &str) {
    let message = result.err().unwrap_or_else(|| panic!("no error about {cause:?}")).to_string();
    assert!(message.contains(cause), "{message:?} does not mention {cause:?}");
}

#[test]
fn other_kinds_of_file_are_named() {
    assert_fails(open(b""), "empty");
    assert_fails(open(b"PK\x03\x04rest"), "zip archive");
    assert_fails(open(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
    assert_fails(open(b"<!doctype html>"), "not a GGUF, safetensors or npy file");
    let folder = tempfile::tempdir().unwrap();
    assert_fails(Model::open(folder.path()), "not a regular file");
    assert_fails(Model::open(&folder.path().join("absent")), "No such file");
}
