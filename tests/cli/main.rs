//! `ork-client`, run as a user runs it.

mod bench;
mod compare;
mod doctor;
mod inspect;
mod models;
mod products;
mod programs;
mod run;
mod simulated;
mod status;
mod usage;
#[path = "../../crates/files/tests/files/writer.rs"]
mod writer;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use ork_daemon::{Config, Daemon, Devices};
use ork_files::{Array, Values};
use serde_json::Value;
use tempfile::TempDir;

/// A folder to run in, with a socket path that only this test uses.
struct Shell {
    folder: TempDir,
    daemon: Option<Daemon>,
}

impl Shell {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), daemon: None }
    }

    /// With a daemon that has only the CPU.
    fn with_daemon() -> Self {
        let daemon = Daemon::private_on(Devices::none(), Config::default()).unwrap();
        Self { daemon: Some(daemon), ..Self::new() }
    }

    /// Has later commands use a copy of the program beside a plug-in, which nothing here loads.
    fn with_plugin(self) -> Self {
        self.write("libggml-ork.so", "");
        self.install(env!("CARGO_BIN_EXE_ork-client").as_ref(), "ork-client");
        self
    }

    /// Another process copies it: a file that this one had open for writing could be inherited by
    /// another test's child, and could then not be run.
    fn install(&self, program: &Path, name: &str) {
        assert!(
            Command::new("install").arg(program).arg(self.path(name)).status().unwrap().success()
        );
    }

    fn write_program(&self, name: &str, contents: impl AsRef<[u8]>) {
        self.write("source", contents);
        self.install(&self.path("source"), name);
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn socket(&self) -> PathBuf {
        self.daemon.as_ref().map_or(self.path("absent.sock"), |daemon| daemon.socket().into())
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    fn save(&self, name: &str, shape: &[usize], values: Values) {
        Array { shape: shape.into(), values }.write(&self.path(name)).unwrap();
    }

    fn load(&self, name: &str) -> Array {
        Array::read(&self.path(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let copy = Some(self.path("ork-client")).filter(|copy| copy.exists());
        let mut command = Command::new(copy.unwrap_or(env!("CARGO_BIN_EXE_ork-client").into()));
        command.args(line.split_whitespace()).current_dir(&self.folder);
        command.env("ORK_SOCKET", self.socket());
        // A private daemon then finds no GPU, and keeps its records here.
        command.env("VK_DRIVER_FILES", self.path("absent.json"));
        command.envs(["STATE_DIRECTORY", "CACHE_DIRECTORY"].map(|name| (name, self.path("state"))));
        command
    }

    /// Standard output and standard error, which must both be plain text.
    #[track_caller]
    fn run(&self, line: &str, code: i32) -> (String, String) {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(status.code(), Some(code), "{line}\n{stdout}{stderr}");
        assert!(stdout.chars().chain(stderr.chars()).all(|c| c == '\n' || !c.is_control()));
        (stdout, stderr)
    }

    #[track_caller]
    fn text(&self, line: &str) -> String {
        self.run(line, 0).0
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    fn fails(&self, line: &str, code: i32, cause: &str) {
        assert_has(&self.run(line, code).1, cause);
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// The first object in a list whose `key` is `value`.
#[track_caller]
fn find<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|object| object[key] == value);
    found.unwrap_or_else(|| panic!("no {key} is {value:?} in {list:#}"))
}
