//! The code books in device memory, in the form that `look_up` in `weights.glsl` reads.

use std::collections::HashMap;
use std::sync::Arc;

use ork_driver_api::Fault;
use ork_tensor::{CodeBook, WeightType};
use parking_lot::Mutex;

use super::format::{Coding, Format};
use crate::gpu::{Buffer, Place, Submissions};

/// A device's code books. Each is uploaded with the first weight of its type, and shared by the rest.
#[derive(Default)]
pub struct CodeBooks(Mutex<HashMap<WeightType, Arc<Buffer>>>);

impl CodeBooks {
    /// The code book of a type, if it has one.
    pub fn get(
        &self,
        submissions: &Submissions,
        ty: WeightType,
        format: Format,
    ) -> Result<Option<Arc<Buffer>>, Fault> {
        let book = match ty {
            WeightType::IQ1_S | WeightType::IQ1_M => CodeBook::IQ1_S,
            WeightType::IQ2_XXS => CodeBook::IQ2_XXS,
            WeightType::IQ2_XS => CodeBook::IQ2_XS,
            WeightType::IQ2_S => CodeBook::IQ2_S,
            WeightType::IQ3_XXS => CodeBook::IQ3_XXS,
            WeightType::IQ3_S => CodeBook::IQ3_S,
            _ => return Ok(None),
        };
        if let Some(buffer) = self.0.lock().get(&ty) {
            return Ok(Some(buffer.clone()));
        }
        let bytes = table(book, format);
        let buffer = Arc::new(Buffer::new(&submissions.gpu, bytes.len(), Place::Device)?);
        let target = buffer.binding(0..bytes.len());
        super::write(submissions, buffer.clone(), target, |staged| staged.copy_from_slice(&bytes))?;
        Ok(Some(self.0.lock().entry(ty).or_insert(buffer).clone()))
    }
}

/// Four levels to a word, in the order of eight-bit codes: the even ones, then the odd ones.
///
/// That would make IQ1's table 16 KiB, and crowd the weights and X out of a small cache. It has the
/// numbers of its levels instead, with an entry's second word in the high nibbles of its first.
fn table(book: CodeBook, format: Format) -> Vec<u8> {
    let mut bytes = Vec::new();
    for entry in 0..256 << format.top_bits {
        let quad = |first: usize| [0, 2, 1, 3].map(|i| book.level_number(entry, first + i));
        if format.coding == Coding::Iq1 {
            let nibbles = quad(0).into_iter().zip(quad(4)).map(|(low, high)| low | high << 4);
            bytes.extend(nibbles.map(|both| both.to_le_bytes()[0]));
        } else {
            let numbers = (0..book.width).step_by(4).flat_map(quad);
            bytes.extend(numbers.map(|number| book.levels[number].cast_unsigned()));
        }
    }
    bytes
}
