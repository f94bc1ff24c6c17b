//! What the self-test has tried, on disk, so that a step that hung the board is not tried again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::step::{Hang, Step};

const FILE_NAME: &str = "npu-selftest.json";

/// The file: an entry for each kernel and driver.
type Entries = BTreeMap<String, Entry>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Entry {
    /// Steps that began and never ended, each with the boot in which it began.
    started: BTreeMap<String, Option<String>>,
    /// Steps that ended, but with a timeout or a stuck NPU.
    hung: BTreeMap<String, Hang>,
    passed: BTreeSet<String>,
    /// Whether a whole self-test has ever passed. The first release did not write this.
    has_passed_once: Option<bool>,
    /// The most cores for fp16, if it has failed on more.
    fp16_cores: Option<usize>,
}

impl Entry {
    /// Without the flag, the steps tell: the first release ran `calibration` last, and only if
    /// nothing had gone wrong.
    fn has_passed_once(&self) -> bool {
        use Step::{AfterIdling, Alternating, Calibration, FirstJob, FullBanks, NewData};
        self.has_passed_once.unwrap_or_else(|| {
            let needed = [FirstJob, NewData, Alternating, FullBanks, Calibration];
            needed.iter().all(|step| self.passed.contains(&step.to_string()))
                && !self.started.contains_key(&AfterIdling.to_string())
        })
    }

    /// A step that began in this very `boot` did not freeze the board: the daemon was stopped.
    fn hangs(&self, boot: &Option<String>) -> impl Iterator<Item = (Step, Hang)> {
        let frozen =
            self.started.iter().filter(move |(_, began)| began.is_none() || *began != boot);
        let frozen = frozen.map(|(name, _)| (name, Hang::Froze));
        let named = frozen.chain(self.hung.iter().map(|(name, &hang)| (name, hang)));
        named.filter_map(|(name, hang)| Some((Step::named(name)?, hang)))
    }
}

pub struct Record {
    /// Absent without a state directory, when the entries last only as long as the driver.
    path: Option<PathBuf>,
    /// Why the file must not be written over: it cannot be read, and may name a step that hung.
    unreadable: Option<String>,
    /// Whether there are changes that did not reach the file.
    is_unsaved: bool,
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

    /// A record that has yet to be [loaded](Record::load).
    pub fn new(state_dir: Option<&Path>, system: String, boot: Option<String>) -> Self {
        let path = state_dir.map(|folder| folder.join(FILE_NAME));
        Self { path, unreadable: None, is_unsaved: false, entries: Entries::new(), system, boot }
    }

    /// Reads the file again, which the owner may have deleted, unless that would forget something.
    pub fn load(&mut self) {
        if let Some(path) =
            self.path.as_ref().filter(|_| !self.is_unsaved || self.unreadable.is_some())
        {
            match read(path) {
                Ok(entries) => (self.entries, self.unreadable) = (entries, None),
                Err(error) => {
                    self.unreadable = Some(format!("cannot read {}: {error}", path.display()))
                }
            }
        }
        // Settled now, since the steps of a run that goes on to freeze could look like a pass.
        let entry = self.entry();
        entry.has_passed_once = Some(entry.has_passed_once());
    }

    /// Why a step must not be run, if a hang rules it out.
    ///
    /// A new kernel deserves a new try, but only its owner may risk the board for that. So a hang
    /// under another kernel holds too, unless `is_owners` or the step has passed under this one.
    pub fn objection(&self, step: Step, is_owners: bool) -> Option<String> {
        let is_known = self.has_passed(step);
        self.entries.iter().find_map(|(system, entry)| {
            let is_here = *system == self.system;
            let mut hangs = entry.hangs(&self.boot).filter(|_| is_here || !(is_owners || is_known));
            let (hung, hang) = hangs.find(|&(hung, hang)| hung.rules_out(hang, step, is_known))?;
            let what = match hang {
                Hang::Froze => "never finished, and may have hung the board",
                Hang::Stuck => "hung the NPU",
                Hang::Recovered => "had a job that hung or was dropped",
            };
            let cure = match &self.path {
                _ if !is_here => format!(" on {system}; run `ork-client selftest` to try again"),
                Some(path) => format!("; delete {} to try again", path.display()),
                None => String::new(),
            };
            Some(format!("the step \"{hung}\" {what}{cure}"))
        })
    }

    pub fn has_passed(&self, step: Step) -> bool {
        self.entries.get(&self.system).is_some_and(|entry| entry.passed.contains(&step.to_string()))
    }

    /// Notes that a step is about to run, along with how the steps before it ended.
    pub fn begin(&mut self, step: Step) -> Result<(), String> {
        let boot = self.boot.clone();
        self.entry().started.insert(step.to_string(), boot);
        let saved = self.save();
        self.entry().started.remove(&step.to_string());
        saved
    }

    pub fn end(&mut self, step: Step, passed: bool) {
        let steps = &mut self.entry().passed;
        if passed {
            steps.insert(step.to_string())
        } else {
            steps.remove(&step.to_string())
        };
    }

    pub fn note_hang(&mut self, step: Step, hang: Hang) {
        self.entry().hung.insert(step.to_string(), hang);
    }

    pub fn note_pass(&mut self) {
        self.entry().has_passed_once = Some(true);
    }

    pub fn fp16_cores(&mut self) -> &mut Option<usize> {
        &mut self.entry().fp16_cores
    }

    pub fn has_file(&self) -> bool {
        self.path.is_some()
    }

    /// Returns once the record would survive a power cut.
    pub fn save(&mut self) -> Result<(), String> {
        self.is_unsaved = true;
        let path = self.path.as_ref().ok_or("there is no state directory")?;
        self.unreadable.clone().map_or(Ok(()), Err)?;
        let write = || {
            let folder = path.parent().expect("the path was joined to a folder");
            fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&serde_json::to_vec_pretty(&self.entries)?)?;
            // Renamed before its contents are on the disk, it could come back empty after a freeze.
            file.as_file().sync_all()?;
            file.persist(path)?;
            File::open(folder)?.sync_all()
        };
        write().map_err(|error: io::Error| format!("cannot write {}: {error}", path.display()))?;
        self.is_unsaved = false;
        Ok(())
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
