//! What a run copies into the exchange region before the daemon's call, and out of it afterwards.

mod integers;

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut, try_cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use ork_client::f16;

pub use self::integers::IntegerProduct;
use crate::model::ValueId;
use crate::partition::Run;
use crate::tensor::{Tensor, Type, float, integer};
use crate::weight_source::midpoint;

/// Each tensor starts a cache line.
pub const ALIGNMENT: usize = 64;

#[derive(Default)]
pub struct Transfers {
    /// Each with its offset.
    inputs: Vec<(Input, usize)>,
    /// In the order of the partition's.
    pub outputs: Vec<Output>,
    /// The masks that the graph's form depends on, and whether each survived rounding to f16.
    masks: Vec<(ValueId, bool)>,
    /// How much of the region they take.
    pub bytes: usize,
}

#[derive(PartialEq)]
pub enum Input {
    Floats(ValueId),
    /// Floats, rounded to f16.
    Mask(ValueId),
    /// Bytes made signed, and then a row of ones. See [`IntegerProduct`].
    Bytes(ValueId),
    Numbers(Vec<f32>),
}

pub enum Output {
    Floats {
        shape: Vec<usize>,
        offset: usize,
    },
    Integers {
        shape: Vec<usize>,
        offset: usize,
        product: IntegerProduct,
    },
    /// It follows from the shapes.
    Known {
        shape: Vec<usize>,
        ty: Type,
        numbers: Vec<f64>,
    },
}

impl Transfers {
    /// Sets bytes of the region aside, and returns their offset.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes = offset.saturating_add(bytes).saturating_add(ALIGNMENT - 1) & !(ALIGNMENT - 1);
        offset
    }

    /// Arranges for an input to be copied in, once, and returns its offset.
    pub fn place(&mut self, input: Input, run: Run) -> Result<usize> {
        if let Some(&(_, offset)) = self.inputs.iter().find(|(known, _)| *known == input) {
            return Ok(offset);
        }
        let offset = self.reserve(input.bytes(run)?);
        self.inputs.push((input, offset));
        Ok(offset)
    }

    /// Whether a mask survives rounding to f16. The graph then serves only runs with the same answer.
    pub fn depend_on_mask(&mut self, mask: ValueId, run: Run) -> Result<bool> {
        if let Some(&(_, survives)) = self.masks.iter().find(|(known, _)| *known == mask) {
            return Ok(survives);
        }
        let survives = survives_rounding(&run.input(mask)?);
        self.masks.push((mask, survives));
        Ok(survives)
    }

    pub fn suit_masks_of(&self, run: Run) -> bool {
        self.masks.iter().all(|&(mask, survives)| {
            run.input(mask).is_ok_and(|mask| survives_rounding(&mask) == survives)
        })
    }

    pub fn copy_in(&self, run: Run, region: &mut [u8]) -> Result<()> {
        for (input, offset) in &self.inputs {
            let target = &mut region[*offset..][..input.bytes(run)?];
            match input {
                &Input::Floats(value) => target.copy_from_slice(run.input(value)?.bytes),
                &Input::Mask(value) => {
                    cast_slice_mut::<_, f16>(target)
                        .convert_from_f32_slice(run.input(value)?.floats()?);
                }
                &Input::Bytes(value) => {
                    let Tensor { ty, bytes, .. } = run.input(value)?;
                    let (rows, ones) = target.split_at_mut(bytes.len());
                    rows.iter_mut().zip(bytes).for_each(|(to, from)| *to = from ^ midpoint(ty));
                    ones.fill(1);
                }
                Input::Numbers(numbers) => target.copy_from_slice(cast_slice(numbers)),
            }
        }
        Ok(())
    }

    pub fn copy_out(&self, run: Run, region: &[u8]) -> Result<()> {
        self.outputs.iter().enumerate().try_for_each(|(index, output)| {
            let (Output::Floats { shape, .. }
            | Output::Integers { shape, .. }
            | Output::Known { shape, .. }) = output;
            run.context.output(index, shape, |target| {
                match output {
                    Output::Floats { offset, .. } => {
                        target.copy_from_slice(&region[*offset..][..target.len()])
                    }
                    Output::Integers { offset, product, .. } => {
                        let target = try_cast_slice_mut(target).map_err(anyhow::Error::msg)?;
                        product.finish(run, cast_slice(&region[*offset..]), target)?;
                    }
                    Output::Known { ty, numbers, .. } => store(numbers, *ty, target)?,
                }
                Ok(())
            })
        })
    }
}

impl Input {
    fn bytes(&self, run: Run) -> Result<usize> {
        Ok(match self {
            &Self::Floats(value) => run.input(value)?.bytes.len(),
            &Self::Mask(value) => run.input(value)?.bytes.len() / 2,
            &Self::Bytes(value) => {
                let Tensor { shape, bytes, .. } = run.input(value)?;
                bytes.len() + shape.last().unwrap_or(&0)
            }
            Self::Numbers(numbers) => size_of_val(&numbers[..]),
        })
    }
}

fn store(numbers: &[f64], ty: Type, target: &mut [u8]) -> Result<()> {
    ensure!(target.len() == numbers.len() * ty.bytes(), "an output is not of {ty:?}");
    for (bytes, &number) in target.chunks_exact_mut(ty.bytes()).zip(numbers) {
        match ty {
            Type::F32 => bytes.copy_from_slice(&float(number).to_ne_bytes()),
            Type::I32 => bytes.copy_from_slice(&i32::try_from(integer(number))?.to_ne_bytes()),
            _ => bytes.copy_from_slice(&integer(number).to_ne_bytes()),
        }
    }
    Ok(())
}

/// Whether attention gives the same results with this mask in f16.
///
/// Each cell must be exact, or so low that it becomes minus infinity. The latter is the same only
/// beside a cell that is visible: a row that hides everything with -3e38 has even shares in ONNX.
fn survives_rounding(mask: &Tensor) -> bool {
    const HIDDEN: f32 = -65520.0;
    const VISIBLE: f32 = -1000.0;
    let (Ok(cells), Some(&length @ 1..)) = (mask.floats(), mask.shape.last()) else { return false };
    let is_simple = |cell: f32| (cell == 0.0) | (cell <= HIDDEN);
    cells.chunks(length).all(|row| {
        // The first test has no branches, and settles the usual mask.
        let survives = row.iter().fold(true, |all, &cell| all & is_simple(cell))
            || row.iter().all(|&cell| is_simple(cell) || f16::from_f32(cell).to_f32() == cell);
        survives && row.iter().any(|&cell| cell >= VISIBLE)
    })
}
