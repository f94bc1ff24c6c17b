//! Precision `auto` against activations with an outlying channel.

use half::f16;
use ork_driver_api::{Input, Output, PlainWeight};
use ork_npu::host::Rotation;
use ork_tensor::{Precision, WeightSpec, WeightType, hadamard, reference, synthetic};

use crate::rig::{KERNELS, Loaded, Rig, host};

const DEPTHS: [usize; 4] = [576, 4304, 6144, 18944];
const ROWS: usize = 9;
const COLUMNS: usize = 64;

/// X with one channel 100 times the rest, and W. Both are roughly normal.
fn operands(k: usize) -> (Vec<f32>, Vec<f32>) {
    let normal = |count, seed| -> Vec<f32> {
        synthetic::floats(3 * count, seed).chunks(3).map(|draws| draws.iter().sum()).collect()
    };
    let mut x = normal(ROWS * k, 1);
    x.chunks_mut(k).for_each(|row| row[k / 3] = 100.0f32.copysign(row[k / 3]));
    (x, normal(COLUMNS * k, 2))
}

fn median_row_error(rig: &Rig, x: &[f32], w: &[f32]) -> f64 {
    let spec = WeightSpec::new(WeightType::F16, COLUMNS, x.len() / ROWS).unwrap();
    let bytes: Vec<u8> = w.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect();
    let (expected, mut y) = (reference::matmul(x, spec, &bytes), vec![0f32; ROWS * COLUMNS]);
    let weight = Loaded::new(&rig.npu, PlainWeight { spec, bytes }, Precision::Auto).unwrap();
    weight.run(Input::dense(x, spec.k), Output::dense(&mut y, COLUMNS), &host()).unwrap();
    let rows = y.chunks(COLUMNS).zip(expected.chunks(COLUMNS));
    let mut errors: Vec<f64> =
        rows.map(|(y, expected)| reference::relative_error(y, expected)).collect();
    errors.sort_by(f64::total_cmp);
    errors[ROWS / 2]
}

/// Rows that the driver's rotation turns back into `rows`, which is how to have it off.
fn unrotated(rows: &[f32], k: usize) -> Vec<f32> {
    let rotation = Rotation::new(k);
    let undo = |row: &[f32]| {
        let mut row = row.to_vec();
        row.resize(rotation.depth(), 0.0);
        hadamard::transform(&mut row, rotation.block());
        row.into_iter().enumerate().map(|(channel, value)| value * Rotation::sign(channel))
    };
    rows.chunks(k).flat_map(undo).collect()
}

/// With `--nocapture` this prints the table in the manual.
#[test]
fn an_outlier_costs_under_two_percent_with_the_rotation_and_more_without() {
    let rigs = KERNELS.map(Rig::new);
    for k in DEPTHS {
        let (x, w) = operands(k);
        let (plain_x, plain_w) = (unrotated(&x, k), unrotated(&w, k));
        for rig in &rigs {
            let (on, off) =
                (median_row_error(rig, &x, &w), median_row_error(rig, &plain_x, &plain_w));
            println!("K = {k}: {:.2}% with the rotation, {:.2}% without", 100.0 * on, 100.0 * off);
            assert!(on < 0.02 && off > 0.02);
        }
    }
}
