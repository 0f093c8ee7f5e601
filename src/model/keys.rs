//! An architecture's metadata, checked as it is read.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::error::{Result, fail};
use crate::gguf::{FromValue, Metadata, Number, Value};

/// No real size comes near this, and products of two such sizes cannot overflow.
const MAX_SIZE: i128 = 1 << 24;

/// The deepest real models have about 130.
pub const MAX_LAYERS: usize = 1024;

/// Keys are given without the architecture's prefix. One that is read here counts as understood.
pub struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'a str,
    read: RefCell<BTreeSet<String>>,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata, architecture: &'a str) -> Self {
        Self { metadata, architecture, read: RefCell::default() }
    }

    /// The key as the file spells it.
    pub fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// The same, for a key that is about to be read.
    fn name_to_read(&self, key: &str) -> String {
        self.read.borrow_mut().insert(key.into());
        self.name(key)
    }

    pub fn was_read(&self, key: &str) -> bool {
        self.read.borrow().contains(key)
    }

    /// A number, a flag or a string that is the same for all layers.
    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.name_to_read(key))
    }

    /// The same, for a key that the file must have.
    pub fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&self.name_to_read(key))
    }

    /// The numbers of a key that is given for each layer, or `None` if it is not an array.
    pub fn per_layer(&self, key: &str) -> Option<impl Iterator<Item = Number> + use<'a>> {
        match self.metadata.value(&self.name_to_read(key))? {
            Value::Numbers(numbers) => Some(numbers.iter().take(MAX_LAYERS)),
            _ => None,
        }
    }

    /// An array of up to [`MAX_LAYERS`] integers that are not negative. Absence means none.
    pub fn integers(&self, key: &str) -> Result<Vec<u64>> {
        let name = self.name_to_read(key);
        let integer = |number: Number| u64::try_from(number.integer()?).ok();
        let integers = match self.metadata.value(&name) {
            None => Some(vec![]),
            Some(Value::Numbers(all)) if all.iter().len() <= MAX_LAYERS => {
                all.iter().map(integer).collect()
            }
            Some(_) => None,
        };
        let Some(integers) = integers else {
            fail!(InvalidModel, "the model's {name} is not a short list of unsigned integers");
        };
        Ok(integers)
    }

    /// An integer, which may be given for each layer. Zero and absence are both `None`.
    pub fn optional_size(&self, key: &str, layer: usize) -> Result<Option<usize>> {
        let name = self.name_to_read(key);
        let Some(value) = self.metadata.value(&name) else { return Ok(None) };
        match for_layer(value, layer).and_then(Number::integer) {
            Some(0) => Ok(None),
            Some(size @ 1..=MAX_SIZE) => Ok(Some(size as usize)),
            _ => fail!(
                InvalidModel,
                "the model's {name} is not an integer from 0 to {MAX_SIZE} for layer {layer}"
            ),
        }
    }

    pub fn size(&self, key: &str, layer: usize) -> Result<usize> {
        let Some(size) = self.optional_size(key, layer)? else {
            fail!(InvalidModel, "the model's {} is missing or zero", self.name(key));
        };
        Ok(size)
    }

    /// A positive number. Zero, like absence, means the default.
    pub fn factor(&self, key: &str, default: f32) -> Result<f32> {
        match self.get::<f32>(key)? {
            Some(value) if value < 0.0 => {
                fail!(InvalidModel, "the model's {} is negative", self.name(key))
            }
            value => Ok(value.filter(|&value| value > 0.0).unwrap_or(default)),
        }
    }

    /// A positive number, which may be given for each layer. Zero and absence are both `None`.
    pub fn optional_factor(&self, key: &str, layer: usize) -> Result<Option<f32>> {
        let name = self.name_to_read(key);
        let Some(value) = self.metadata.value(&name) else { return Ok(None) };
        match for_layer(value, layer).map(float) {
            Some(factor @ 0.0..) => Ok((factor > 0.0).then_some(factor)),
            _ => {
                fail!(InvalidModel, "the model's {name} is not a positive number for layer {layer}")
            }
        }
    }

    /// [`Self::factor`] for a key that the file must have. Only a zero then means the default.
    pub fn required_factor(&self, key: &str, default: f32) -> Result<f32> {
        self.require::<f32>(key)?;
        self.factor(key, default)
    }

    /// The error for a key whose `value` asks for something that we lack.
    pub fn unsupported<T>(&self, key: &str, value: impl std::fmt::Debug) -> Result<T> {
        fail!(
            Unsupported,
            "the model sets {} to {value:?}, which nibmul does not implement",
            self.name(key)
        )
    }

    /// A flag, which may be given for each layer.
    pub fn optional_flag(&self, key: &str, layer: usize) -> Result<Option<bool>> {
        let name = self.name_to_read(key);
        let Some(value) = self.metadata.value(&name) else { return Ok(None) };
        match for_layer(value, layer).map(float) {
            Some(flag @ (0.0 | 1.0)) => Ok(Some(flag == 1.0)),
            _ => fail!(InvalidModel, "the model's {name} is not true or false for layer {layer}"),
        }
    }

    /// Refuses a number or flag that is present and none of `harmless`, in any layer.
    pub fn expect(&self, key: &str, harmless: &[f32]) -> Result<()> {
        let is_harmful = |value: &f32| !harmless.contains(value);
        let harmful = match self.metadata.value(&self.name_to_read(key)) {
            None => None,
            Some(Value::Number(number)) => Some(float(*number)).filter(is_harmful),
            Some(Value::Numbers(numbers)) => numbers.iter().map(float).find(is_harmful),
            Some(_) => fail!(InvalidModel, "the model's {} is not a number", self.name(key)),
        };
        harmful.map_or(Ok(()), |value| self.unsupported(key, value))
    }
}

/// The one number for all layers, or this layer's in an array.
fn for_layer(value: &Value, layer: usize) -> Option<Number> {
    match value {
        Value::Number(number) => Some(*number),
        Value::Numbers(numbers) => numbers.iter().nth(layer),
        _ => None,
    }
}

/// A flag counts as 0 or 1.
fn float(number: Number) -> f32 {
    number.float().unwrap_or_else(|| f32::from(Value::Number(number) != Value::from(false)))
}
