//! Attention with a known answer: each query matches one key, so its result is that cell's value.

use ork_driver_api::{AttentionTask, Tensor};
use ork_graph::{Attention, DataType, Layout, Softmax};
use ork_tensor::synthetic;

use super::probe::Prober;
use crate::attention::{TILE_CELLS, attend};
use crate::run::{Settings, Stop};

/// A whole block.
const TOKENS: usize = 128;
/// Keys are signs, so any other key's logit is lower by twice this at least.
const SCALE: f32 = 16.0;

/// Each size of tile with the head that is most common for it, and with several tiles for the cores.
pub fn ask(prober: Prober) -> Result<(), Stop> {
    let [small, large] = TILE_CELLS;
    ask_one(prober, 64, small, 3 * small)?;
    ask_one(prober, 128, large, large)
}

fn ask_one(prober: Prober, size: usize, tile_cells: usize, cells: usize) -> Result<(), Stop> {
    let draw = |value: fn(i8) -> i8| {
        let integers = synthetic::integers(cells * size, fastrand::u64(..));
        Vec::from_iter(integers.into_iter().map(|it| f32::from(value(it))))
    };
    let (mut keys, mut values) = (draw(|it| it >> 7 | 1), draw(|it| it));
    let matches = Vec::from_iter((0..TOKENS).map(|_| fastrand::usize(..cells)));
    let rows_of = |all: &[f32]| {
        Vec::from_iter(matches.iter().flat_map(|cell| &all[cell * size..][..size]).copied())
    };
    let (mut queries, expected, mut results) =
        (rows_of(&keys), rows_of(&values), vec![f32::NAN; TOKENS * size]);

    let tensor = |floats: &mut [f32], sizes: &[usize]| {
        Tensor::new(floats.as_mut_ptr().cast(), Layout::dense(DataType::F32, sizes))
    };
    let inputs = [
        tensor(&mut queries, &[size, TOKENS]),
        tensor(&mut keys, &[size, cells]),
        tensor(&mut values, &[size, cells]),
    ];
    let softmax = Softmax { scale: SCALE, alibi: 0.0, has_mask: false, has_sinks: false };
    let parameters = Attention { softmax, cap: 0.0, backend: None };
    // SAFETY: the sizes agree, and the vectors are left alone until the task is over.
    let task = unsafe {
        AttentionTask::new(parameters, &inputs, &tensor(&mut results, &[size, 1, TOKENS]))
    };
    let settings = Settings { modes: prober.modes, is_probe: true };
    attend(prober.engine, settings, &task, tile_cells, prober.host)?;
    match results
        .iter()
        .zip(expected)
        .filter(|&(result, right)| !(-1e-3..1e-3).contains(&(result - right)))
        .count()
    {
        0 => Ok(()),
        wrong => Err(Stop::Wrong(format!(
            "{wrong} of the results of attention with heads of {size} are wrong"
        ))),
    }
}
