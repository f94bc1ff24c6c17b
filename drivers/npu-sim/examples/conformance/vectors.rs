//! The file format `ork-npu-vectors/1`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// Reads a folder's JSON files, by name.
pub fn load(folder: &Path) -> Result<BTreeMap<String, File>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).with_context(|| folder.display().to_string())? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if path.extension().is_some_and(|extension| extension == "json") {
            let file = read(&path).with_context(|| path.display().to_string())?;
            files.insert(name.display().to_string(), file);
        }
    }
    ensure!(!files.is_empty(), "{} holds no JSON files", folder.display());
    Ok(files)
}

fn read(path: &Path) -> Result<File> {
    let text = fs::read_to_string(path)?;
    let file: File = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    ensure!(file.format == "ork-npu-vectors/1", "the format {:?} is unknown", file.format);
    Ok(file)
}

#[derive(Deserialize)]
pub struct File {
    format: String,
    pub soc: String,
    pub vectors: Vec<Vector>,
}

#[derive(Deserialize)]
pub struct Vector {
    pub name: String,
    pub dtype: Element,
    pub out: Element,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub a_addr: Hex,
    pub b_addr: Hex,
    pub c_addr: Hex,
    pub regcmd_addr: Option<Hex>,
    pub layout: Layout,
    /// The height of the cube of which the task covers `m` rows.
    pub cube_rows: Option<usize>,
    #[serde(default)]
    pub sched: u8,
    pub expect: Expect,
    #[serde(default)]
    pub rule: String,
    #[serde(default)]
    pub check: Checksums,
    #[serde(default)]
    words: Vec<Hex>,
    #[serde(default)]
    tasks: Vec<Task>,
}

impl Vector {
    /// A chain's tasks, or the vector itself as one.
    pub fn tasks(&self) -> Vec<Task> {
        if !self.tasks.is_empty() {
            return self.tasks.clone();
        }
        let Self { m, a_addr, c_addr, .. } = *self;
        vec![Task { m, a_addr, c_addr, next_addr: Hex(0), words: self.words.clone() }]
    }
}

#[derive(Clone, Deserialize)]
pub struct Task {
    pub m: usize,
    pub a_addr: Hex,
    pub c_addr: Hex,
    pub next_addr: Hex,
    pub words: Vec<Hex>,
}

impl Task {
    pub fn words(&self) -> Vec<u64> {
        self.words.iter().map(|word| word.0 as u64).collect()
    }

    pub fn starts_rdma(&self) -> bool {
        self.words.last().is_some_and(|start| start.0 >> 16 & 0x10 != 0)
    }
}

#[derive(Default, Deserialize)]
pub struct Checksums {
    pub a_image_crc32: Option<Hex>,
    pub b_image_crc32: Option<Hex>,
    pub c_image_crc32: Option<Hex>,
    pub c_crc32: Option<Hex>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Element {
    Int4,
    Int8,
    Int16,
    Int32,
    Fp16,
    Fp32,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Rowmajor,
    Cube,
    Other,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Expect {
    Ok,
    Reject,
    Unsupported,
    WrongResult,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Hex(pub usize);

impl TryFrom<String> for Hex {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        usize::from_str_radix(text.trim_start_matches("0x"), 16).map(Self)
    }
}
