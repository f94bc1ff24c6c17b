//! The table of tensors: what type each has, and where its bytes are.

use ork_tensor::WeightType;

use super::Cursor;
use crate::error::{Malformed, malformed, require};
use crate::tensor::Storage;
use crate::{Tensor, Unusable};

/// ggml writes up to 4 dimensions, and other writers a few more. A count past this is damage.
const MAX_RANK: u32 = 64;

/// Upstream's Q2_0 has this id, and so has PQ2_0 in files from early releases of the PrismML fork.
const TWO_MEANINGS: u32 = WeightType::Q2_0.gguf_id();

struct Entry<'a> {
    name: &'a str,
    /// Slowest dimension first.
    shape: Vec<usize>,
    elements: usize,
    type_id: u32,
    offset: usize,
    /// The distance to the next tensor or to the end of the file, which is all that is known of
    /// its length.
    room: usize,
}

pub(super) fn read(
    cursor: &mut Cursor,
    count: usize,
    alignment: usize,
    file: &Storage,
) -> Result<Vec<Tensor>, Malformed> {
    let mut entries = (0..count).map(|_| Entry::read(cursor)).collect::<Result<Vec<_>, _>>()?;
    let data_start = cursor.position().next_multiple_of(alignment);
    let data_bytes = (**file).as_ref().len().saturating_sub(data_start);
    measure_room(&mut entries, alignment, data_bytes)?;

    let mut meanings = entries.iter().filter_map(|entry| entry.meaning_of_42(alignment));
    let meaning_of_42 = meanings.next();
    require!(
        meanings.all(|meaning| Some(meaning) == meaning_of_42),
        "the tensors of type 42 have sizes that fit neither q2_0 nor pq2_0; download the file again"
    );

    let tensors = entries.into_iter().map(|entry| {
        let known = WeightType::from_gguf_id(entry.type_id);
        let ty = match entry.type_id {
            TWO_MEANINGS => meaning_of_42.ok_or(Unusable::AmbiguousType),
            id => known.ok_or_else(|| Unusable::Type(foreign_name(id))),
        };
        let type_name =
            ty.as_ref().map_or_else(|_| foreign_name(entry.type_id), |ty| ty.to_string());
        let start = data_start.saturating_add(entry.offset);
        let blocks = match ty {
            _ if entry.elements == 0 => Err(Unusable::Empty),
            Ok(ty) => Ok((ty, start..start + entry.checked_bytes(ty)?)),
            Err(cause) => Err(cause),
        };
        let (name, shape) = (entry.name.into(), entry.shape);
        Ok(Tensor { name, type_name, shape, blocks, storage: file.clone(), rotation: None })
    });
    tensors.collect()
}

fn measure_room(entries: &mut [Entry], alignment: usize, bytes: usize) -> Result<(), Malformed> {
    // An empty tensor shares its offset with the next one, or lies at the very end.
    let mut by_offset: Vec<_> = entries.iter_mut().filter(|entry| entry.elements > 0).collect();
    by_offset.sort_by_key(|entry| entry.offset);
    let mut end = bytes;
    for Entry { name, offset, room, .. } in by_offset.into_iter().rev() {
        require!(
            *offset < bytes,
            "tensor {name:?} starts at offset {offset}, past the end of the {bytes} bytes of data; \
             if the download was cut short, repeat it"
        );
        require!(
            offset.is_multiple_of(alignment),
            "tensor {name:?} starts at offset {offset}, which is not a multiple of {alignment}"
        );
        *room = end - *offset;
        end = *offset;
    }
    Ok(())
}

impl<'a> Entry<'a> {
    fn read(cursor: &mut Cursor<'a>) -> Result<Self, Malformed> {
        let (name, rank) = (cursor.name()?, cursor.u32()?);
        require!(
            rank <= MAX_RANK,
            "tensor {name:?} has {rank} dimensions, and the limit is {MAX_RANK}"
        );
        let mut shape = (0..rank).map(|_| cursor.size()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        let elements = shape.iter().try_fold(1usize, |total, &size| total.checked_mul(size));
        let elements = elements
            .ok_or_else(|| malformed!("tensor {name:?} has a size that overflows: {shape:?}"))?;
        Ok(Self { name, shape, elements, type_id: cursor.u32()?, offset: cursor.size()?, room: 0 })
    }

    fn has_whole_blocks(&self, ty: WeightType) -> bool {
        self.shape.last().unwrap_or(&1).is_multiple_of(ty.block_weights())
    }

    fn bytes(&self, ty: WeightType) -> usize {
        (self.elements / ty.block_weights()).saturating_mul(ty.block_bytes())
    }

    fn checked_bytes(&self, ty: WeightType) -> Result<usize, Malformed> {
        let (Self { name, shape, room, .. }, bytes) = (self, self.bytes(ty));
        require!(
            self.has_whole_blocks(ty),
            "tensor {name:?} has the shape {shape:?}, but a row of {ty} is a multiple of {}",
            ty.block_weights()
        );
        require!(
            bytes <= *room,
            "tensor {name:?} needs {bytes} bytes, but the file leaves it {room}; if the download \
             was cut short, repeat it"
        );
        Ok(bytes)
    }

    /// Which layout this tensor shows type 42 to have. Padding can hide that in a small one.
    fn meaning_of_42(&self, alignment: usize) -> Option<WeightType> {
        let fills_room = |ty| {
            let bytes = self.bytes(ty);
            self.has_whole_blocks(ty)
                && (bytes == self.room
                    || bytes.checked_next_multiple_of(alignment) == Some(self.room))
        };
        match (self.type_id, fills_room(WeightType::PQ2_0), fills_room(WeightType::Q2_0)) {
            _ if self.elements == 0 => None,
            (TWO_MEANINGS, true, false) => Some(WeightType::PQ2_0),
            (TWO_MEANINGS, false, _) => Some(WeightType::Q2_0),
            _ => None,
        }
    }
}

/// The name of a type that Ork cannot multiply.
fn foreign_name(id: u32) -> String {
    let name = match id {
        9 => "q8_1",
        15 => "q8_k",
        25 => "i16",
        26 => "i32",
        27 => "i64",
        28 => "f64",
        43 => "f8_e4m3",
        _ => return format!("type {id}"),
    };
    name.into()
}
