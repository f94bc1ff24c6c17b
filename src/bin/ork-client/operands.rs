//! What `matmul` and `rows` share: operands from files, and the result's way to one.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ork_client::{Backend, Client, Declined, OpReport, Redone, Weight, WeightSpec};
use ork_files::{Array, Model, Tensor};
use serde::Serialize;

use crate::output;

/// Between updates of a progress bar.
const UPLOAD_STEP_BYTES: usize = 16 << 20;

/// What `--weights FILE[:TENSOR]` names.
pub struct WeightFile<'a> {
    pub path: &'a Path,
    model: Model,
    name: Option<String>,
}

impl<'a> WeightFile<'a> {
    /// Both parts may hold colons, so the file is the longest prefix that exists.
    pub fn open(argument: &'a Path) -> Result<Self> {
        let bytes = argument.as_os_str().as_bytes();
        let colons = (0..bytes.len()).rev().filter(|&at| bytes[at] == b':');
        let mut splits = [(argument, None)].into_iter().chain(colons.map(|at| {
            let name = String::from_utf8_lossy(&bytes[at + 1..]).into_owned();
            (Path::new(OsStr::from_bytes(&bytes[..at])), Some(name))
        }));
        let likeliest = splits.clone().take(2).last().unwrap_or((argument, None));
        let (path, name) = splits.find(|(path, _)| path.exists()).unwrap_or(likeliest);
        Ok(Self { path, model: Model::open(path)?, name })
    }

    pub fn tensor(&self) -> Result<&Tensor> {
        let (path, cure) = (self.path.display(), "`ork-client inspect` lists the names");
        match (&self.name, self.model.tensors()) {
            (Some(name), _) => self.model.tensor(name).or_else(|error| bail!("{error}; {cure}")),
            (None, [only]) => Ok(only),
            (None, all) => {
                bail!("{path} has {} tensors: choose one as FILE:TENSOR; {cure}", all.len())
            }
        }
    }
}

/// Loads a weight, showing progress.
pub fn load(client: &Client, spec: WeightSpec, bytes: &[u8]) -> Result<Weight> {
    let mut upload = client.reserve(spec)?;
    let steps = bytes.chunks(UPLOAD_STEP_BYTES.next_multiple_of(spec.row_bytes()));
    let progress = output::progress(Some(steps.len()), &format!("loading {spec}"));
    for rows in progress.wrap_iter(steps) {
        upload.write(rows)?;
    }
    Ok(upload.finish()?)
}

/// The shape and values of a file of ids.
pub fn read_ids(path: &Path) -> Result<(Vec<usize>, Vec<i32>)> {
    let Array { shape, values } = Array::read(path)?;
    let ids = values.to_i32().with_context(|| {
        format!("{} holds floats, and ids are integers: use astype(\"int32\")", path.display())
    })?;
    Ok((shape, ids))
}

/// Refuses to write over a file that the command reads.
pub fn protect<'a>(inputs: impl IntoIterator<Item = &'a Path>, output: &Path) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    if let Some(existing) = identity(output) {
        ensure!(
            inputs.into_iter().all(|input| identity(input) != Some(existing)),
            "{} is also an input: write to another file",
            output.display()
        );
    }
    Ok(())
}

#[derive(Serialize)]
struct Report<'a> {
    backend: Backend,
    tactic: &'a str,
    simulated: bool,
    declined: &'a [Declined],
    redone: &'a [Redone],
    shape: &'a [usize],
}

/// Writes a result, and says how it was computed.
pub fn deliver(result: &Array, path: &Path, ran: &OpReport, json: bool) -> Result<()> {
    result.write(path)?;
    let OpReport { backend, tactic, simulated, declined, redone, .. } = ran;
    let report = Report {
        backend: *backend,
        tactic,
        simulated: *simulated,
        declined,
        redone,
        shape: &result.shape,
    };
    output::report(json, &report, |_| {
        let (shape, backend) =
            (output::dimensions(&result.shape), output::backend(*backend, *simulated));
        let line = format!("{}: {shape}, by {tactic} on {backend}", path.display());
        let redone = redone.iter().map(|Redone { backend, tactic, rows, .. }| {
            format!("; {rows} of its rows again by {tactic} on {backend}, for precision")
        });
        ork_protocol::plain_text(&(line + &String::from_iter(redone))) + "\n"
    })
}
