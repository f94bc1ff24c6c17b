//! `ork-client rows`: rows of a weight, decoded.

use anyhow::Result;
use ork_client::Options;
use ork_files::{Array, Values};

use crate::args::{Global, Rows};
use crate::operands::{self, WeightFile};
use crate::service::Service;

pub fn run(global: &Global, args: &Rows) -> Result<()> {
    let file = WeightFile::open(&args.weights)?;
    let stored = file.tensor()?.weight()?;
    operands::protect([file.path, &args.ids], &args.output)?;
    let (mut shape, ids) = operands::read_ids(&args.ids)?;
    shape.push(stored.spec.k);

    let service = Service::connect(global)?;
    let weight = operands::load(&service.client, stored.spec, stored.bytes)?;
    let mut rows = weight.get_rows(&ids, Options::from(args.route).report_declines())?;
    if let Some(rotation) = stored.rotation {
        rotation.restore(&mut rows.values);
    }
    let result = Array { shape, values: Values::F32(rows.values) };
    operands::deliver(&result, &args.output, &rows.report, global.json)
}
