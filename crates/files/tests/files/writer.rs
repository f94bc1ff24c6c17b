//! Writes GGUF files, good and bad.

#![allow(dead_code, reason = "the command line's tests use only a part")]

use ork_tensor::WeightSpec;

pub enum Value<'a> {
    U16(u16),
    U32(u32),
    Bool(bool),
    Text(&'a str),
    Texts(&'a [&'a str]),
    Integers(&'a [i32]),
    Raw(u32, &'a [u8]),
}

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub sizes: Vec<u64>,
    pub type_id: u32,
    pub offset: u64,
}

#[derive(Clone)]
pub struct Gguf {
    pub alignment: usize,
    pub keys: Vec<(String, Vec<u8>)>,
    pub entries: Vec<Entry>,
    pub data: Vec<u8>,
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn array(kind: u32, elements: Vec<Vec<u8>>) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &(elements.len() as u64).to_le_bytes(), &elements.concat()].concat()
}

impl Gguf {
    pub fn new() -> Self {
        Self { alignment: 32, keys: vec![], entries: vec![], data: vec![] }
    }

    /// Adds a key or replaces its value.
    pub fn key(self, key: &str, value: Value) -> Self {
        let (kind, bytes): (u32, _) = match value {
            Value::U16(value) => (2, value.to_le_bytes().into()),
            Value::U32(value) => (4, value.to_le_bytes().into()),
            Value::Bool(value) => (7, vec![value.into()]),
            Value::Text(text) => (8, string(text)),
            Value::Texts(texts) => (9, array(8, texts.iter().map(|text| string(text)).collect())),
            Value::Integers(values) => {
                (9, array(5, values.iter().map(|value| value.to_le_bytes().into()).collect()))
            }
            Value::Raw(kind, bytes) => (kind, bytes.into()),
        };
        let mut file = self.without(key);
        file.keys.push((key.into(), [&kind.to_le_bytes()[..], &bytes].concat()));
        file
    }

    pub fn without(mut self, key: &str) -> Self {
        self.keys.retain(|(other, _)| other != key);
        self
    }

    /// `sizes` are fastest first.
    pub fn tensor(mut self, name: &str, sizes: &[u64], type_id: u32, bytes: &[u8]) -> Self {
        let offset = self.data.len() as u64;
        self.entries.push(Entry { name: name.into(), sizes: sizes.into(), type_id, offset });
        self.data.extend(bytes);
        self.data.resize(self.data.len().next_multiple_of(self.alignment), 0);
        self
    }

    pub fn weight(self, name: &str, spec: WeightSpec, bytes: &[u8]) -> Self {
        let sizes = [spec.k as u64, spec.n as u64, spec.experts as u64];
        self.tensor(name, &sizes[..if spec.experts == 1 { 2 } else { 3 }], spec.ty.gguf_id(), bytes)
    }

    /// Marks `names` as rotated in blocks of `block`, with one vector of signs.
    pub fn rotated(self, names: &[&str], block: u32, signs: &[i32]) -> Self {
        self.key("prism.hadamard.version", Value::U32(1))
            .key("prism.hadamard.block_size", Value::U32(block))
            .key("prism.hadamard.transform", Value::Text("normalized-sylvester-walsh-hadamard"))
            .key("prism.hadamard.axis", Value::Text("input-last-dimension"))
            .key("prism.hadamard.sign_mode", Value::Text("explicit"))
            .key("prism.hadamard.sign_widths", Value::Integers(&[signs.len().try_into().unwrap()]))
            .key("prism.hadamard.sign_values", Value::Integers(signs))
            .key("prism.hadamard.weight_names", Value::Texts(names))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut file = b"GGUF\x03\0\0\0".to_vec();
        file.extend((self.entries.len() as u64).to_le_bytes());
        file.extend((self.keys.len() as u64).to_le_bytes());
        for (key, value) in &self.keys {
            file.extend(string(key));
            file.extend(value);
        }
        for entry in &self.entries {
            file.extend(string(&entry.name));
            file.extend(u32::try_from(entry.sizes.len()).unwrap().to_le_bytes());
            file.extend(entry.sizes.iter().flat_map(|size| size.to_le_bytes()));
            file.extend(entry.type_id.to_le_bytes());
            file.extend(entry.offset.to_le_bytes());
        }
        file.resize(file.len().next_multiple_of(self.alignment), 0);
        file.extend(&self.data);
        file
    }
}
