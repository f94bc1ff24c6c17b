//! A header's keys. A value is decoded only when it is asked for, so a vocabulary takes no memory.

use std::collections::BTreeMap;

use super::{Cursor, MAX_ENTRIES};
use crate::error::{Malformed, malformed, require};

/// Arrays may hold arrays. This bounds the recursion.
const MAX_NESTING: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, strum::FromRepr, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[repr(u32)]
enum Kind {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

impl Kind {
    fn read(cursor: &mut Cursor) -> Result<Self, Malformed> {
        let id = cursor.u32()?;
        Self::from_repr(id).ok_or_else(|| malformed!("unknown value type {id}"))
    }

    /// Steps over `count` values.
    fn skip(self, count: usize, cursor: &mut Cursor, depth: usize) -> Result<(), Malformed> {
        require!(depth <= MAX_NESTING, "arrays are nested more than {MAX_NESTING} deep");
        let bytes = match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
            Self::String => return (0..count).try_for_each(|_| cursor.string().map(drop)),
            Self::Array => {
                return (0..count)
                    .try_for_each(|_| Self::read(cursor)?.skip(cursor.size()?, cursor, depth + 1));
            }
        };
        cursor.take(count.saturating_mul(bytes)).map(drop)
    }

    /// Any integer type will do: writers disagree on widths.
    fn integer(self, cursor: &mut Cursor) -> Result<i128, Malformed> {
        Ok(match self {
            Self::U8 => u8::from_le_bytes(cursor.array()?).into(),
            Self::I8 => i8::from_le_bytes(cursor.array()?).into(),
            Self::U16 => u16::from_le_bytes(cursor.array()?).into(),
            Self::I16 => i16::from_le_bytes(cursor.array()?).into(),
            Self::U32 => u32::from_le_bytes(cursor.array()?).into(),
            Self::I32 => i32::from_le_bytes(cursor.array()?).into(),
            Self::U64 => u64::from_le_bytes(cursor.array()?).into(),
            Self::I64 => i64::from_le_bytes(cursor.array()?).into(),
            _ => return Err(malformed!("its type is {self}, where an integer is needed")),
        })
    }

    fn size(self, cursor: &mut Cursor) -> Result<usize, Malformed> {
        let value = self.integer(cursor)?;
        value.try_into().map_err(|_| malformed!("it is {value}, where a count is needed"))
    }

    fn name<'a>(self, cursor: &mut Cursor<'a>) -> Result<&'a str, Malformed> {
        self.must_be(Self::String)?;
        cursor.name()
    }

    fn must_be(self, needed: Self) -> Result<(), Malformed> {
        require!(self == needed, "its type is {self}, where {needed} is needed");
        Ok(())
    }
}

/// Each getter gives `None` for an absent key, and an error for a value of another type.
pub(super) struct Metadata<'a>(BTreeMap<&'a str, (Kind, Cursor<'a>)>);

type Found<T> = Result<Option<T>, Malformed>;

impl<'a> Metadata<'a> {
    pub fn read(cursor: &mut Cursor<'a>, count: usize) -> Result<Self, Malformed> {
        let mut values = BTreeMap::new();
        for _ in 0..count {
            let key = cursor.name()?;
            let within = |cause: Malformed| cause.within(format_args!("key {key:?}"));
            let kind = Kind::read(cursor).map_err(within)?;
            require!(values.insert(key, (kind, *cursor)).is_none(), "key {key:?} appears twice");
            kind.skip(1, cursor, 0).map_err(within)?;
        }
        Ok(Self(values))
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.0.keys().copied()
    }

    pub fn size(&self, key: &str) -> Found<usize> {
        self.get(key, Kind::size)
    }

    pub fn name(&self, key: &str) -> Found<&'a str> {
        self.get(key, Kind::name)
    }

    pub fn flag(&self, key: &str) -> Found<bool> {
        self.get(key, |kind, cursor| {
            kind.must_be(Kind::Bool)?;
            Ok(cursor.array()? != [0])
        })
    }

    pub fn sizes(&self, key: &str) -> Found<Vec<usize>> {
        self.list(key, MAX_ENTRIES, Kind::size)
    }

    pub fn names(&self, key: &str) -> Found<Vec<&'a str>> {
        self.list(key, MAX_ENTRIES, Kind::name)
    }

    /// A list of +1 and -1.
    pub fn signs(&self, key: &str) -> Found<Vec<f32>> {
        self.list(key, 4 * ork_tensor::MAX_K, |kind, cursor| match kind.integer(cursor)? {
            1 => Ok(1.0),
            -1 => Ok(-1.0),
            other => Err(malformed!("it holds {other}, where +1 or -1 is needed")),
        })
    }

    fn list<T>(
        &self,
        key: &str,
        limit: usize,
        element: impl Fn(Kind, &mut Cursor<'a>) -> Result<T, Malformed>,
    ) -> Found<Vec<T>> {
        self.get(key, |kind, cursor| {
            kind.must_be(Kind::Array)?;
            let (kind, count) = (Kind::read(cursor)?, cursor.size()?);
            require!(count <= limit, "it has {count} elements, over the limit of {limit}");
            (0..count).map(|_| element(kind, cursor)).collect()
        })
    }

    fn get<T>(
        &self,
        key: &str,
        decode: impl FnOnce(Kind, &mut Cursor<'a>) -> Result<T, Malformed>,
    ) -> Found<T> {
        let value = self.0.get(key).map(|&(kind, mut cursor)| decode(kind, &mut cursor));
        value.transpose().map_err(|cause| cause.within(format_args!("key {key:?}")))
    }
}
