//! What the self-test has tried, on disk, so that a step that hung the board is not tried again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const FILE_NAME: &str = "npu-selftest.json";

/// The file: an entry for each kernel and driver, since a new one deserves a new try.
type Entries = BTreeMap<String, Entry>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Entry {
    /// Steps that began and never ended, each with the boot in which it began.
    started: BTreeMap<String, Option<String>>,
    passed: BTreeSet<String>,
    /// Whether a whole self-test has ever passed. The first release did not write this.
    has_passed_once: Option<bool>,
}

impl Entry {
    /// Without the flag, the steps tell: the first release ran `calibration` last, and only if
    /// nothing had gone wrong.
    fn has_passed_once(&self) -> bool {
        const NEEDED: [&str; 5] = [
            "first job",
            "new data in the same buffers",
            "each type twice, then alternating",
            "full banks",
            "calibration",
        ];
        self.has_passed_once.unwrap_or_else(|| {
            NEEDED.iter().all(|&step| self.passed.contains(step))
                && !self.started.contains_key("after idling")
        })
    }
}

pub struct Record {
    /// The file, or why there is none to write.
    path: Result<PathBuf, String>,
    entries: Entries,
    system: String,
    boot: Option<String>,
}

impl Record {
    /// Whether a whole self-test has passed on this board, under any kernel.
    pub fn holds_a_pass(state_dir: &Path) -> bool {
        let entries = read(&state_dir.join(FILE_NAME));
        entries.is_ok_and(|entries| entries.values().any(Entry::has_passed_once))
    }

    pub fn load(state_dir: Option<&Path>, system: String, boot: Option<String>) -> Self {
        // A file that cannot be read may name a step that hung, so it is not written over.
        let (path, entries) = match state_dir.map(|folder| folder.join(FILE_NAME)) {
            None => (Err("there is no state directory".into()), Entries::new()),
            Some(path) => match read(&path) {
                Ok(entries) => (Ok(path), entries),
                Err(error) => {
                    (Err(format!("cannot read {}: {error}", path.display())), Entries::new())
                }
            },
        };
        let mut record = Self { path, entries, system, boot };
        // Settled now, since the steps of a run that goes on to freeze could look like a pass.
        let entry = record.entry();
        entry.has_passed_once = Some(entry.has_passed_once());
        record
    }

    /// Why a step must not be run, if it began and never ended. If the board has not restarted
    /// since, it was only the daemon that was stopped.
    pub fn hang(&mut self, step: &str) -> Option<String> {
        let began_in = self.entry().started.get(step)?.clone();
        let path = self.path.as_ref().ok()?.display();
        (began_in.is_none() || began_in != self.boot).then(|| {
            format!("it never finished last time, and may have hung the board; delete {path} to try again")
        })
    }

    pub fn has_passed(&mut self, step: &str) -> bool {
        self.entry().passed.contains(step)
    }

    /// Notes that a step is about to run, along with how the steps before it ended.
    pub fn begin(&mut self, step: &str) -> Result<(), String> {
        let boot = self.boot.clone();
        self.entry().started.insert(step.into(), boot);
        let saved = self.save();
        self.entry().started.remove(step);
        saved
    }

    pub fn end(&mut self, step: &str, passed: bool) {
        let steps = &mut self.entry().passed;
        if passed {
            steps.insert(step.into())
        } else {
            steps.remove(step)
        };
    }

    /// Notes how the last step ended, and whether the whole self-test passed.
    pub fn finish(mut self, is_a_pass: bool) -> Result<(), String> {
        if is_a_pass {
            self.entry().has_passed_once = Some(true);
        }
        self.save()
    }

    /// Returns once the record would survive a power cut.
    fn save(&self) -> Result<(), String> {
        let path = self.path.as_ref()?;
        let write = || {
            let folder = path.parent().expect("the path was joined to a folder");
            fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&serde_json::to_vec_pretty(&self.entries)?)?;
            file.persist(path)?.sync_all()?;
            File::open(folder)?.sync_all()
        };
        write().map_err(|error: io::Error| format!("cannot write {}: {error}", path.display()))
    }

    fn entry(&mut self) -> &mut Entry {
        self.entries.entry(self.system.clone()).or_default()
    }
}

fn read(path: &Path) -> io::Result<Entries> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Entries::new()),
        text => Ok(serde_json::from_slice(&text?)?),
    }
}
