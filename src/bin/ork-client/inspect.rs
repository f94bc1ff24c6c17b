//! `ork-client inspect`: a file's tensors, and what Ork can do with each. It needs no daemon.

use anyhow::Result;
use ork_files::{Model, Tensor};
use ork_tensor::OpKind;
use serde::Serialize;

use crate::args::{Global, Inspect};
use crate::output;

#[derive(Serialize)]
struct Report<'a> {
    format: String,
    tensors: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    name: &'a str,
    #[serde(rename = "type")]
    ty: &'a str,
    shape: &'a [usize],
    bytes: Option<usize>,
    operations: &'static [OpKind],
    rotated: bool,
    /// Why there are no operations.
    reason: Option<String>,
}

impl<'a> Entry<'a> {
    fn new(tensor: &'a Tensor) -> Self {
        let weight = tensor.usable();
        Self {
            name: &tensor.name,
            ty: &tensor.type_name,
            shape: &tensor.shape,
            bytes: weight.as_ref().ok().map(|weight| weight.bytes.len()),
            operations: match weight.as_ref().map(|weight| weight.spec.experts) {
                Ok(1) => &[OpKind::Matmul, OpKind::GetRows],
                Ok(_) => &[OpKind::MatmulId],
                Err(_) => &[],
            },
            rotated: weight.as_ref().is_ok_and(|weight| weight.rotation.is_some()),
            reason: weight.err().map(|cause| cause.to_string()),
        }
    }

    fn uses(&self) -> String {
        let operations: Vec<_> = self.operations.iter().map(OpKind::to_string).collect();
        match &self.reason {
            Some(reason) => format!("none: {reason}"),
            None if self.rotated => operations.join(", ") + " (rotated)",
            None => operations.join(", "),
        }
    }
}

pub fn run(global: &Global, args: &Inspect) -> Result<()> {
    let model = Model::open(&args.file)?;
    let tensors = model.tensors().iter().map(Entry::new).collect();
    output::report(global.json, &Report { format: model.format().to_string(), tensors }, text)
}

fn text(Report { format, tensors }: &Report) -> String {
    let rows = tensors.iter().map(|entry| {
        let size = entry.bytes.map(output::bytes).unwrap_or_default();
        [entry.name.into(), entry.ty.into(), output::dimensions(entry.shape), size, entry.uses()]
    });
    let weights: Vec<usize> = tensors.iter().filter_map(|entry| entry.bytes).collect();
    format!(
        "{}\n{format}: Ork can use {} of {} tensors, {} in all\n",
        output::table(["TENSOR", "TYPE", ">SHAPE", ">SIZE", "OPERATIONS"], rows),
        weights.len(),
        tensors.len(),
        output::bytes(weights.iter().sum()),
    )
}
