//! Typed keys and values. Arrays stay packed, because a vocabulary counts against the budget.

use std::collections::BTreeMap;

use super::MAX_NAME_BYTES;
use crate::error::{Error, Result, fail};

/// A fixed-size value's type, numbered as in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NumberKind {
    U8 = 0,
    I8 = 1,
    U16 = 2,
    I16 = 3,
    U32 = 4,
    I32 = 5,
    F32 = 6,
    Bool = 7,
    U64 = 10,
    I64 = 11,
    F64 = 12,
}

pub(super) const STRING_ID: u32 = 8;
pub(super) const ARRAY_ID: u32 = 9;

impl NumberKind {
    pub(super) fn from_id(id: u32) -> Option<Self> {
        use NumberKind::*;
        let all = [U8, I8, U16, I16, U32, I32, F32, Bool, U64, I64, F64];
        all.into_iter().find(|&kind| kind as u32 == id)
    }

    pub(super) fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

/// An integer, float or boolean, as its little-endian bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Number {
    pub(super) kind: NumberKind,
    pub(super) bits: u64,
}

impl Number {
    pub(super) fn from_bytes(kind: NumberKind, bytes: &[u8]) -> Self {
        let mut padded = [0; 8];
        padded[..bytes.len()].copy_from_slice(bytes);
        Self { kind, bits: u64::from_le_bytes(padded) }
    }

    /// The value, if it is an integer of any width.
    pub fn integer(self) -> Option<i128> {
        use NumberKind::*;
        let unused = 64 - 8 * self.kind.bytes();
        match self.kind {
            U8 | U16 | U32 | U64 => Some(self.bits.into()),
            I8 | I16 | I32 | I64 => Some(((self.bits << unused) as i64 >> unused).into()),
            F32 | F64 | Bool => None,
        }
    }

    /// The value, if it is a float or an integer.
    pub fn float(self) -> Option<f32> {
        match self.kind {
            NumberKind::F32 => Some(f32::from_bits(self.bits as u32)),
            NumberKind::F64 => Some(f64::from_bits(self.bits) as f32),
            _ => self.integer().map(|integer| integer as f32),
        }
    }
}

/// An array of numbers of one kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Numbers {
    pub(super) kind: NumberKind,
    pub(super) bytes: Vec<u8>,
}

impl Numbers {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Number> {
        self.bytes.chunks_exact(self.kind.bytes()).map(|bytes| Number::from_bytes(self.kind, bytes))
    }
}

/// An array of byte strings in one allocation. Some real vocabularies are not valid UTF-8.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Strings {
    pub(super) bytes: Vec<u8>,
    pub(super) ends: Vec<u32>,
}

impl Strings {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, index: usize) -> &[u8] {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.bytes[start as usize..self.ends[index] as usize]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|index| self.get(index))
    }

    pub fn push(&mut self, string: &[u8]) {
        self.bytes.extend_from_slice(string);
        self.ends.push(self.bytes.len().try_into().expect("string arrays stay under 4 GiB"));
    }

    /// Rewrites each string in place. `rewrite` gets its index and bytes, and returns how many of
    /// them to keep.
    pub fn shorten_each(&mut self, mut rewrite: impl FnMut(usize, &mut [u8]) -> usize) {
        let (mut read, mut written) = (0, 0);
        for (index, end) in self.ends.iter_mut().enumerate() {
            let len = rewrite(index, &mut self.bytes[read..*end as usize]);
            self.bytes.copy_within(read..read + len, written);
            (read, written) = (*end as usize, written + len);
            *end = written as u32;
        }
        self.bytes.truncate(written);
    }

    pub fn heap_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.ends[..])
    }
}

impl<S: AsRef<[u8]>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(strings: I) -> Self {
        let mut all = Self::default();
        strings.into_iter().for_each(|string| all.push(string.as_ref()));
        all
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Number(Number),
    String(String),
    Numbers(Numbers),
    Strings(Strings),
}

macro_rules! value_from {
    ($($source:ty: $value:ident => $result:expr;)*) => {$(
        impl From<$source> for Value {
            fn from($value: $source) -> Self {
                $result
            }
        }
    )*};
}

fn number(kind: NumberKind, bytes: &[u8]) -> Value {
    Value::Number(Number::from_bytes(kind, bytes))
}

fn numbers(kind: NumberKind, items: impl Iterator<Item = [u8; 4]>) -> Value {
    Value::Numbers(Numbers { kind, bytes: items.flatten().collect() })
}

value_from! {
    bool: value => number(NumberKind::Bool, &[value.into()]);
    u32: value => number(NumberKind::U32, &value.to_le_bytes());
    f32: value => number(NumberKind::F32, &value.to_le_bytes());
    &str: value => Self::String(value.into());
    Strings: values => Self::Strings(values);
    &[i32]: values => numbers(NumberKind::I32, values.iter().map(|value| value.to_le_bytes()));
    &[f32]: values => numbers(NumberKind::F32, values.iter().map(|value| value.to_le_bytes()));
}

/// A type that [`Metadata::get`] can read. `&str` is for a name, and `&String` for any text.
pub trait FromValue<'a>: Sized {
    /// The type's name in an error message.
    const EXPECTED: &'static str;

    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($target:ty, $expected:literal: $variant:ident($inner:ident) => $result:expr;)*) => {$(
        impl<'a> FromValue<'a> for $target {
            const EXPECTED: &'static str = $expected;

            fn from_value(value: &'a Value) -> Option<Self> {
                if let Value::$variant($inner) = value { $result } else { None }
            }
        }
    )*};
}

from_value! {
    u32, "an integer from 0 to 2^32 - 1": Number(n) => n.integer()?.try_into().ok();
    u64, "an integer that is not negative": Number(n) => n.integer()?.try_into().ok();
    f32, "a finite number": Number(n) => n.float().filter(|float| float.is_finite());
    bool, "true or false": Number(n) => (n.kind == NumberKind::Bool).then_some(n.bits != 0);
    &'a str, "a string of at most 256 bytes": String(s) => (s.len() <= MAX_NAME_BYTES).then_some(s);
    &'a String, "a string": String(text) => Some(text);
    &'a Numbers, "an array of numbers": Numbers(numbers) => Some(numbers);
    &'a Strings, "an array of strings": Strings(strings) => Some(strings);
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    /// The value of `key`, if present. A value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        match self.value(key).map(T::from_value) {
            Some(None) => fail!(InvalidModel, "the model's {key} is not {}", T::EXPECTED),
            value => Ok(value.flatten()),
        }
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?
            .ok_or_else(|| Error::InvalidModel(format!("the model's metadata lacks {key}")))
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Returns the value that `key` had.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.remove(key)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// The memory that the keys and values take.
    pub fn heap_bytes(&self) -> usize {
        let value_bytes = |value: &Value| match value {
            Value::Number(_) => 0,
            Value::String(string) => string.len(),
            Value::Numbers(numbers) => numbers.bytes.len(),
            Value::Strings(strings) => strings.heap_bytes(),
        };
        let entry = 2 * size_of::<(String, Value)>();
        self.iter().map(|(key, value)| entry + key.len() + value_bytes(value)).sum()
    }
}
