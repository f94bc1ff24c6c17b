//! `ork-client inspect`: a file's tensors, and what Ork can do with each. A daemon is optional.

use anyhow::Result;
use ork_files::{Model, Tensor};
use ork_tensor::OpKind;
use serde::Serialize;

use crate::args::{Global, Inspect, Route};
use crate::model_fit::ModelFit;
use crate::output;
use crate::service::Service;

#[derive(Serialize)]
struct Report<'a> {
    format: String,
    tensors: Vec<Entry<'a>>,
    model: ModelFit,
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
    let service = match Service::connect(global) {
        Err(error) if global.is_private() || global.socket.is_some() => return Err(error),
        service => service.ok(),
    };
    let fit = ModelFit::of(&model, service.as_ref(), Route::default())?;
    output::report(
        global.json,
        &Report { format: model.format().to_string(), tensors, model: fit },
        text,
    )
}

fn text(Report { format, tensors, model }: &Report) -> String {
    let rows = tensors.iter().map(|entry| {
        let size = entry.bytes.map(output::bytes).unwrap_or_default();
        [entry.name.into(), entry.ty.into(), output::dimensions(entry.shape), size, entry.uses()]
    });
    let weights: Vec<usize> = tensors.iter().filter_map(|entry| entry.bytes).collect();
    format!(
        "{}\n{format}: Ork can use {} of {} tensors, {} in all\n{}",
        output::table(["TENSOR", "TYPE", ">SHAPE", ">SIZE", "OPERATIONS"], rows),
        weights.len(),
        tensors.len(),
        output::bytes(weights.iter().sum()),
        model.text(),
    )
}
