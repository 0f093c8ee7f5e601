//! A GGUF writer that shares no code with the reader under test.

use std::collections::BTreeMap;
use std::path::Path;

/// A type's number, then the bytes of its value.
#[derive(Clone)]
pub struct Value(Vec<u8>);

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn value(kind: u32, bytes: &[u8]) -> Value {
    Value([&kind.to_le_bytes(), bytes].concat())
}

fn array(kind: u32, items: Vec<Vec<u8>>) -> Value {
    value(
        9,
        &[&kind.to_le_bytes()[..], &(items.len() as u64).to_le_bytes(), &items.concat()].concat(),
    )
}

pub fn int(number: usize) -> Value {
    value(4, &(number as u32).to_le_bytes())
}

pub fn float(number: f32) -> Value {
    value(6, &number.to_le_bytes())
}

pub fn flag(flag: bool) -> Value {
    value(7, &[flag.into()])
}

pub fn text(text: &str) -> Value {
    value(8, &string(text))
}

pub fn ints(numbers: impl IntoIterator<Item = i32>) -> Value {
    array(5, numbers.into_iter().map(|number| number.to_le_bytes().into()).collect())
}

pub fn flags(flags: impl IntoIterator<Item = bool>) -> Value {
    array(7, flags.into_iter().map(|flag| vec![flag.into()]).collect())
}

pub fn texts(texts: &[String]) -> Value {
    array(8, texts.iter().map(|text| string(text)).collect())
}

#[derive(Clone)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub kind: u32,
    pub data: Vec<u8>,
}

#[derive(Clone, Default)]
pub struct File {
    pub keys: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, Tensor>,
}

impl File {
    pub fn set(&mut self, key: &str, value: Value) {
        self.keys.insert(key.into(), value);
    }

    pub fn write(&self, path: &Path) {
        std::fs::write(path, self.bytes()).unwrap();
    }

    /// The last tensor ends the file, with no padding.
    pub fn bytes(&self) -> Vec<u8> {
        let alignment =
            self.keys.get("general.alignment").map_or(32, |value| usize::from(value.0[4]));
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend(
            [self.tensors.len(), self.keys.len()]
                .map(|count| (count as u64).to_le_bytes())
                .concat(),
        );
        for (key, value) in &self.keys {
            bytes.extend([&string(key)[..], &value.0].concat());
        }
        let mut offset = 0;
        for (name, tensor) in &self.tensors {
            bytes.extend(string(name));
            bytes.extend((tensor.shape.len() as u32).to_le_bytes());
            bytes.extend(tensor.shape.iter().flat_map(|&size| (size as u64).to_le_bytes()));
            bytes.extend(tensor.kind.to_le_bytes());
            bytes.extend((offset as u64).to_le_bytes());
            offset += tensor.data.len().next_multiple_of(alignment);
        }
        for tensor in self.tensors.values() {
            bytes.resize(bytes.len().next_multiple_of(alignment), 0);
            bytes.extend(&tensor.data);
        }
        bytes
    }
}
