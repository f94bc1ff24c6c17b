//! `ork-client matmul`: one product, from files to a file.

use anyhow::{Context, Result, bail, ensure};
use ork_client::{Element, Options, Product, Weight, WeightSpec, WeightType};
use ork_files::{Array, Values};

use crate::args::{Global, Matmul};
use crate::operands::{self, WeightFile};
use crate::service::Service;

pub fn run(global: &Global, args: &Matmul) -> Result<()> {
    let file = WeightFile::open(&args.weights)?;
    let stored = file.tensor()?.weight()?;
    operands::protect(
        [file.path, &args.input].into_iter().chain(args.ids.as_deref()),
        &args.output,
    )?;
    let x = Array::read(&args.input)?;
    let ids = args.ids.as_deref().map(operands::read_ids).transpose()?;
    let shape = result_shape(&x.shape, ids.as_ref().map(|(shape, _)| &shape[..]), stored.spec)?;
    let x = activations(x.values, &stored)?;

    let service = Service::connect(global)?;
    let weight = operands::load(&service.client, stored.spec, stored.bytes)?;
    let ids = ids.as_ref().map(|(shape, ids)| (&ids[..], shape[1]));
    let options = Options::from(args.route).report_declines();
    let (values, report) = match x {
        Values::I8(x) => {
            multiply(&weight, &x, ids, options).map(|y| (Values::I32(y.values), y.report))
        }
        x => multiply(&weight, &x.into_f32(), ids, options)
            .map(|y| (Values::F32(y.values), y.report)),
    }?;
    operands::deliver(&Array { shape, values }, &args.output, &report, global.json)
}

fn multiply<X: Element>(
    weight: &Weight,
    x: &[X],
    ids: Option<(&[i32], usize)>,
    options: Options,
) -> ork_client::Result<Product<X::Product>> {
    match ids {
        Some((ids, experts_used)) => weight.matmul_id(x, ids, experts_used, options),
        None => weight.matmul_with(x, options),
    }
}

/// i8 where both operands are integers, and otherwise f32 in the stored weight's basis.
fn activations(x: Values, stored: &ork_files::Weight) -> Result<Values> {
    let integers = matches!(x, Values::I8(_) | Values::I32(_));
    if integers && stored.spec.ty == WeightType::I8 && stored.rotation.is_none() {
        let cure = "integer inputs must be from -128 to 127; for others use astype(\"float32\")";
        return x.to_i8().map(Values::I8).context(cure);
    }
    let mut x = x.into_f32();
    if let Some(rotation) = stored.rotation {
        rotation.rotate(&mut x);
    }
    Ok(Values::F32(x))
}

fn result_shape(x: &[usize], ids: Option<&[usize]>, weight: WeightSpec) -> Result<Vec<usize>> {
    let WeightSpec { experts, n, k, .. } = weight;
    let rows = match x.split_last() {
        Some((&columns, rows)) if columns == k => rows,
        Some((&columns, _)) if columns == n => bail!(
            "the input has the shape {x:?}, but the weight is [N, K] = [{n}, {k}], so K must be \
             {k}; if the weight is stored as [K, N], transpose it"
        ),
        _ => bail!("the input has the shape {x:?}, but its last dimension must be K, which is {k}"),
    };
    let Some(ids) = ids else {
        ensure!(experts == 1, "the weight is a stack of {experts} experts: choose some with --ids");
        return Ok([rows, &[n]].concat());
    };
    let &[tokens, used @ (1..)] = ids else {
        bail!("the ids have the shape {ids:?}, but must be [T, U]: U experts for each of T tokens")
    };
    ensure!(
        [&[tokens][..], &[tokens, 1], ids].contains(&rows),
        "the input has the shape {x:?}, but these ids need [{tokens}, {k}] or [{tokens}, {used}, {k}]"
    );
    Ok(vec![tokens, used, n])
}
