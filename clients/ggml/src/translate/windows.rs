//! Reads ggml's convolutions and pools, which all start from Ork's windows.

use ork_client::graph::{DataType, Layout, Operator, Windows};
use ork_tensor::Precision;

use super::preludes::Prelude;
use super::reading::{Operand, Reader, Reading, Unknown, product, weight_spec};

/// The windows of `x [W, H, C, N]` that have all of its channels. Words 0 to 5 are the strides, the
/// zeros on each side and the dilations, for W and for H.
fn of_image(node: Reader, x: &Operand, [columns, rows]: [usize; 2]) -> Result<Windows, Unknown> {
    let [width, height, ..] = node.tensor(0)?.ne;
    Ok(Windows {
        sizes: [width, height, x.layout.sizes[2]],
        strides: [node.count(0)?, node.count(1)?, 1],
        dilations: [node.count(4)?, node.count(5)?, 1],
        before: [node.count(2)?, node.count(3)?, 0],
        counts: [columns, rows, 1],
    })
}

/// The first source is the kernel, which only gives a window its sizes.
pub(super) fn im2col(node: Reader) -> Result<Reading, Unknown> {
    const IS_IMAGE: usize = 6;
    let (mut x, [_, columns, rows, _]) = (node.operand(1)?, node.0.ne);
    let windows = match node.integer(IS_IMAGE) {
        0 => {
            // A signal is `[W, C, N]`.
            x = x.transposed(2, 3);
            Windows {
                sizes: [node.tensor(0)?.ne[0], x.layout.sizes[1], 1],
                strides: [node.count(0)?, 1, 1],
                dilations: [node.count(4)?, 1, 1],
                before: [node.count(2)?, 0, 0],
                counts: [columns, 1, 1],
            }
        }
        1 => of_image(node, &x, [columns, rows])?,
        _ => return Err(node.unknown(IS_IMAGE)),
    };
    node.with(Operator::Windows(windows), vec![x])
}

/// The kernel must be a weight.
pub(super) fn convolution(node: Reader) -> Result<Reading, Unknown> {
    let (kernel, x, [columns, rows, outputs, images]) =
        (node.tensor(0)?, node.operand(1)?, node.0.ne);
    let windows = of_image(node, &x, [columns, rows])?;
    let len = windows.sizes.iter().product();
    let matrix = node.operand(0)?.reshaped(&[len, outputs])?;
    let spec = weight_spec(&kernel.with_layout(matrix.layout))?;
    let results = Layout::dense(DataType::F32, &[outputs, columns * rows, images]);
    let preludes = vec![
        Prelude::new(Operator::Windows(windows), &[len, columns * rows, images]),
        Prelude::transposing(Operator::Matmul(product(Precision::Auto)), results),
    ];
    Ok(Reading { preludes, weight: Some((kernel, spec)), ..node.with(Operator::Copy, vec![x])? })
}

/// After the kind come the windows' sizes, their strides and the zeros, each with a word for each
/// of `axes`.
pub(super) fn pool(node: Reader, axes: usize) -> Result<Reading, Unknown> {
    const MEAN: i32 = 1;
    let words = |group: usize, others: usize| {
        let word =
            |axis| if axis < axes { node.count(1 + group * axes + axis) } else { Ok(others) };
        Ok::<_, Unknown>([word(0)?, word(1)?, others])
    };
    let (sizes, strides, before) = (words(0, 1)?, words(1, 1)?, words(2, 0)?);
    // Along one axis, ggml leaves the zeros out of the mean.
    if node.integer(0) != MEAN || axes == 1 && before[0] > 0 {
        return Err("Ork pools only by the mean of whole windows".to_owned());
    }
    let ([a, b, c, d], len) = (node.0.ne, sizes[0] * sizes[1]);
    let windows = Windows { sizes, strides, dilations: [1; 3], before, counts: [a, b, c] };
    let sums = Prelude::new(Operator::SumRows, &[1, a, b, c * d]);
    let preludes = vec![
        Prelude::new(Operator::Windows(windows), &[len, a, b, c * d]),
        Prelude { passed_on: Layout::dense(DataType::F32, &node.0.ne), ..sums },
    ];
    let mean = Operator::Scale { factor: (len as f32).recip(), offset: 0.0 };
    Ok(Reading { preludes, ..node.with(mean, vec![node.operand(0)?])? })
}
