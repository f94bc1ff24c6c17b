//! numpy's files, in either order and byte order and with any integer or float type.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::Path;

use half::f16;
use npyz::{DType, NpyFile, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};
use ork_tensor::WeightType;

use crate::error::{Malformed, malformed, require};
use crate::{Error, Format, Tensor, Unusable, tensor};

/// An array in C order.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// Slowest dimension first.
    pub shape: Vec<usize>,
    /// As many values as the shape's product.
    pub values: Values,
}

/// An array's values. Files of other integer types are read as `I32`, and float64 as `F32`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names are Rust's own")]
pub enum Values {
    I8(Vec<i8>),
    I32(Vec<i32>),
    F16(Vec<f16>),
    F32(Vec<f32>),
}

impl Values {
    /// The values, if their type is an integer.
    pub fn to_i32(&self) -> Option<Vec<i32>> {
        match self {
            Self::I8(values) => Some(values.iter().map(|&value| value.into()).collect()),
            Self::I32(values) => Some(values.clone()),
            Self::F16(_) | Self::F32(_) => None,
        }
    }

    /// The values, if their type is an integer and each is from -128 to 127.
    pub fn to_i8(&self) -> Option<Vec<i8>> {
        self.to_i32()?.into_iter().map(|value| value.try_into().ok()).collect()
    }

    /// The values as floats.
    pub fn into_f32(self) -> Vec<f32> {
        match self {
            Self::I8(values) => values.into_iter().map(f32::from).collect(),
            Self::I32(values) => values.into_iter().map(|value| value as f32).collect(),
            Self::F16(values) => values.into_iter().map(f32::from).collect(),
            Self::F32(values) => values,
        }
    }
}

impl Array {
    /// Reads an npy file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::parse(&fs::read(path).map_err(Error::read(path))?).map_err(Error::malformed(path))
    }

    /// Writes an npy file.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        match &self.values {
            Values::I8(values) => write(path, &self.shape, values),
            Values::I32(values) => write(path, &self.shape, values),
            Values::F16(values) => write(path, &self.shape, values),
            Values::F32(values) => write(path, &self.shape, values),
        }
        .map_err(|cause| Error::Write { path: path.into(), cause })
    }

    fn parse(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let format = Format::of(bytes)?;
        require!(format == Format::Npy, "this is a {format} file, where an npy file is needed");
        let header = NpyHeader::from_reader(&mut bytes).map_err(invalid)?;
        let shape: Option<Vec<usize>> =
            header.shape().iter().map(|&size| size.try_into().ok()).collect();
        let shape = shape.ok_or_else(|| malformed!("the shape is too large"))?;
        let dtype = header.dtype();
        let unsupported = || {
            malformed!(
                "arrays of type {} are not supported; convert with astype(\"float32\")",
                dtype.descr()
            )
        };
        let DType::Plain(ty) = &dtype else { return Err(unsupported()) };
        let element_bytes = ty.num_bytes().ok_or_else(unsupported)?;
        let needed = shape.iter().try_fold(element_bytes, |total, &size| total.checked_mul(size));
        require!(
            needed.is_some_and(|needed| needed <= bytes.len()),
            "the file is cut short: it has {} bytes of data for the shape {shape:?}",
            bytes.len()
        );
        let body = Body { file: NpyFile::with_header(header, bytes), shape: &shape };
        let values = match (ty.type_char(), element_bytes) {
            (TypeChar::Float, 2) => Values::F16(body.values()?),
            (TypeChar::Float, 4) => Values::F32(body.values()?),
            (TypeChar::Float, 8) => body.doubles()?,
            (TypeChar::Int, 1) => Values::I8(body.values()?),
            (TypeChar::Int, 2) => body.integers::<i16>()?,
            (TypeChar::Int, 4) => Values::I32(body.values()?),
            (TypeChar::Int, 8) => body.integers::<i64>()?,
            (TypeChar::Uint, 1) => body.integers::<u8>()?,
            (TypeChar::Uint, 2) => body.integers::<u16>()?,
            (TypeChar::Uint, 4) => body.integers::<u32>()?,
            (TypeChar::Uint, 8) => body.integers::<u64>()?,
            _ => return Err(unsupported()),
        };
        Ok(Self { shape, values })
    }
}

/// The file's one array, as a model's tensor.
pub(crate) fn tensor(bytes: &[u8]) -> Result<Tensor, Malformed> {
    let Array { shape, values } = Array::parse(bytes)?;
    let weight = match &values {
        Values::F16(values) => Ok((WeightType::F16, bytemuck::cast_slice(values).into())),
        Values::F32(values) => Ok((WeightType::F32, bytemuck::cast_slice(values).into())),
        Values::I8(values) => Ok((WeightType::I8, bytemuck::cast_slice(values).into())),
        Values::I32(_) => (values.to_i8().ok_or(Unusable::WideIntegers))
            .map(|values| (WeightType::I8, bytemuck::cast_vec(values))),
    };
    let type_name = weight.as_ref().map_or("i32".into(), |(ty, _)| ty.to_string());
    Ok(Tensor::converted("array".into(), type_name, shape, weight))
}

/// The data of a file that is known to be long enough for its shape.
struct Body<'a> {
    file: NpyFile<&'a [u8]>,
    shape: &'a [usize],
}

impl Body<'_> {
    fn values<T: npyz::Deserialize + Copy>(self) -> Result<Vec<T>, Malformed> {
        let order = self.file.order();
        let values: Vec<T> = self.file.into_vec().map_err(invalid)?;
        if order == Order::C {
            return Ok(values);
        }
        // The index's digits, reversed, give the position in Fortran order.
        let position = |mut index: usize| {
            self.shape.iter().rev().fold(0, |position, &size| {
                let digit = index % size;
                index /= size;
                position * size + digit
            })
        };
        Ok((0..values.len()).map(|index| values[position(index)]).collect())
    }

    fn integers<T>(self) -> Result<Values, Malformed>
    where
        T: npyz::Deserialize + Copy + TryInto<i32> + std::fmt::Display,
    {
        let narrow = |value: T| {
            value.try_into().map_err(|_| malformed!("the value {value} does not fit in 32 bits"))
        };
        self.values()?.into_iter().map(narrow).collect::<Result<_, _>>().map(Values::I32)
    }

    fn doubles(self) -> Result<Values, Malformed> {
        let narrow = |value| {
            tensor::narrow(value).ok_or_else(|| malformed!("{value:e} does not fit in float32"))
        };
        self.values()?.into_iter().map(narrow).collect::<Result<_, _>>().map(Values::F32)
    }
}

fn invalid(error: io::Error) -> Malformed {
    let message = error.to_string();
    malformed!("bad npy header: {}", message.lines().next().unwrap_or_default().escape_debug())
}

fn write<T: npyz::AutoSerialize>(path: &Path, shape: &[usize], values: &[T]) -> io::Result<()> {
    let shape: Vec<u64> = shape.iter().map(|&size| size as u64).collect();
    let file = BufWriter::new(File::create(path)?);
    let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(file).begin_nd()?;
    values.iter().try_for_each(|value| writer.push(value))?;
    writer.finish()
}
