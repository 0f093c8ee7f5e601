//! Every family, weight format and MTP block.
//!
//! The input's first `SETTINGS_BYTES` name a preset and say how to run it. Each four bytes after
//! them are an edit of its keys or tensors. Some edits keep those two in agreement, so that odd
//! models get as far as the kernels.

use std::ops::ControlFlow;
use std::path::Path;

use nibmul_kernels::{Format, Kernels};

use super::presets::{self, Preset};
use super::{open, save};
use crate::gguf::{Metadata, TensorInfo, Value, Writer};
use crate::{Error, Options, Result};

const SETTINGS_BYTES: usize = 5;
const MOST_EDITS: usize = 8;
const LARGEST_FILE: u64 = 64 << 20;
const FLOATS: [f32; 8] = [0.0, -1.0, 0.5, 1e-30, 1e30, 3.0, f32::NAN, f32::INFINITY];
const REFORMAT_ALL: u8 = 0;
/// In every format, these bytes are small weights. Another format's could be infinite.
const FILLER: &[u8] = &[0x11; 1024];

/// A preset with edits. A tensor's data is cut or repeated to fit when it is written.
struct Model {
    metadata: Metadata,
    tensors: Vec<(TensorInfo, &'static [u8])>,
}

pub fn run(input: &[u8], folder: &Path) -> Result<()> {
    let Some((&[preset, flags, context, batch, spare], edits)) =
        input.split_first_chunk::<SETTINGS_BYTES>()
    else {
        return Ok(());
    };
    let preset_of = |byte: u8| presets::get(usize::from(byte) % presets::COUNT, folder);
    let Preset { metadata, tensors } = preset_of(preset);
    let tensors = tensors.iter().map(|(info, data)| (info.clone(), &data[..])).collect();
    let mut model = Model { metadata: metadata.clone(), tensors };
    for &edit in edits.as_chunks().0.iter().take(MOST_EDITS) {
        model.edit(edit, preset_of)?;
    }
    let path = save(folder, "model", &model.bytes()?);

    let sets = Vec::from_iter(Kernels::supported());
    let options = Options {
        threads: Some(1),
        kernels: Some(sets[usize::from(flags >> 4) % sets.len()].name().into()),
        context: Some(4 + usize::from(context)),
        batch: Some(1 + usize::from(batch % 16)),
        draft: flags & 1 != 0,
        mtp: (flags & 2 != 0).then_some(true),
        cache_type: (flags & 4 != 0).then(|| "q8_0".into()),
        ..Options::default()
    };
    let mut session = open(&path, options, spare)?;
    let mut request = session.request();
    (request.max_tokens, request.ignore_eos, request.sampling.seed) = (Some(3), true, Some(1));
    let prompt = Vec::from_iter([2, 3].into_iter().cycle().take(1 + usize::from(batch / 16)));
    let mut answer = || session.generate(&prompt, &request, |_| ControlFlow::Continue(()));
    let first = answer()?;
    if flags & 8 != 0 {
        assert_eq!(answer()?.tokens, first.tokens, "a reused prompt changed the answer");
    }
    Ok(())
}

/// Mostly a small number, and otherwise one at or beside a power of two.
fn size(byte: u8) -> u32 {
    match byte.checked_sub(160) {
        None => byte.into(),
        Some(step) => (1 << (step / 3)) + u32::from(step % 3) - 1,
    }
}

fn nth<T>(items: &[T], index: usize) -> &T {
    &items[index % items.len()]
}

fn architecture(metadata: &Metadata) -> &str {
    metadata.require("general.architecture").unwrap()
}

/// The architecture's own keys, each from the dot after its name.
fn own_keys(metadata: &Metadata) -> Vec<(String, Value)> {
    let name = architecture(metadata);
    let own = |(key, value): (&str, &Value)| Some((key.strip_prefix(name)?.into(), value.clone()));
    metadata.iter().filter_map(own).collect()
}

/// The value with each integer in it changed. That gets the integer's index too.
fn map_integers(value: &Value, change: impl Fn(usize, u32) -> u32) -> Value {
    let changed = match value {
        Value::Number(number) => number.integer().map(|old| change(0, old as u32).into()),
        Value::Numbers(numbers) => (numbers.iter().enumerate())
            .map(|(index, number)| Some(change(index, number.integer()? as u32) as i32))
            .collect::<Option<Vec<_>>>()
            .map(|numbers| numbers[..].into()),
        _ => None,
    };
    changed.unwrap_or_else(|| value.clone())
}

impl Model {
    fn edit(&mut self, edit: [u8; 4], preset_of: impl Fn(u8) -> &'static Preset) -> Result<()> {
        let [kind, low, high, byte] = edit;
        let at = usize::from(u16::from_le_bytes([low, high]));
        let (name, keys) = (architecture(&self.metadata).to_owned(), own_keys(&self.metadata));
        let (key, value) = nth(&keys, low.into());
        let (key, tensor) = (format!("{name}{key}"), at % self.tensors.len());
        let format = *nth(Format::ALL, byte.into());
        match kind % 14 {
            REFORMAT_ALL => {
                for (info, data) in &mut self.tensors {
                    let suits = info.shape[0].is_multiple_of(format.block_len() as u64);
                    if suits && info.shape.len() > 1 && info.name.ends_with(".weight") {
                        (info.kind, *data) = (format.into(), FILLER);
                    }
                }
            }
            1 => (self.tensors[tensor].0.kind, self.tensors[tensor].1) = (format.into(), FILLER),
            2 => self.resize(|old| if old == size(low) { size(byte) } else { old }),
            3 => self.resize(|old| match size(low).max(1) {
                unit if old.is_multiple_of(unit) => (old / unit).saturating_mul(size(byte)),
                _ => old,
            }),
            4 => _ = self.metadata.set(key, size(byte)),
            5 => _ = self.metadata.set(key, *nth(&FLOATS, byte.into())),
            6 => {
                let one =
                    |index, old| if index == usize::from(high % 5) { size(byte) } else { old };
                self.metadata.set(key, map_integers(value, one));
            }
            7 => _ = self.metadata.set(key, &vec![size(byte) as i32; usize::from(high % 9)][..]),
            8 => _ = self.metadata.remove(&key),
            9 => {
                let (key, value) = nth(&own_keys(&preset_of(byte).metadata), at).clone();
                self.metadata.set(format!("{name}{key}"), value);
            }
            10 => _ = self.tensors.swap_remove(tensor),
            11 => {
                let (info, data) = nth(&preset_of(byte).tensors, at);
                self.tensors.retain(|(other, _)| other.name != info.name);
                self.tensors.push((info.clone(), data));
            }
            12 => {
                let shape = &mut self.tensors[tensor].0.shape;
                let dimension = usize::from(kind / 14) % (shape.len() + 1);
                shape.resize(shape.len().max(dimension + 1), 1);
                shape[dimension] = size(byte).into();
            }
            _ => {
                let other = architecture(&preset_of(byte).metadata);
                self.metadata.set("general.architecture", other);
                for (key, value) in keys {
                    self.metadata.remove(&format!("{name}{key}"));
                    self.metadata.set(format!("{other}{key}"), value);
                }
            }
        }
        for (info, _) in &mut self.tensors {
            *info = TensorInfo::new(info.name.clone(), info.shape.clone(), info.kind)?;
        }
        Ok(())
    }

    /// Changes the sizes in the keys and in the shapes alike, but for the vocabulary's.
    fn resize(&mut self, change: impl Fn(u32) -> u32) {
        let name = architecture(&self.metadata).to_owned();
        for (key, value) in own_keys(&self.metadata) {
            self.metadata.set(format!("{name}{key}"), map_integers(&value, |_, old| change(old)));
        }
        let sizes = self.tensors.iter_mut().flat_map(|(info, _)| &mut info.shape);
        for size in sizes.filter(|size| **size != presets::VOCABULARY as u64) {
            *size = change(*size as u32).into();
        }
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        let infos = Vec::from_iter(self.tensors.iter().map(|(info, _)| info.clone()));
        if infos.iter().fold(0, |sum, info| info.bytes.saturating_add(sum)) > LARGEST_FILE {
            return Err(Error::InvalidInput("the edits make the file too large".into()));
        }
        let mut writer = Writer::new(Vec::new(), &self.metadata, &infos).unwrap();
        for (info, data) in &self.tensors {
            let len = info.bytes as usize;
            writer.write(&data.repeat(len.div_ceil(data.len()))[..len]).unwrap();
        }
        Ok(writer.finish().unwrap())
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let preset = |index: usize| {
        let flags = if index < presets::PLAIN { 8 } else { 10 };
        vec![index as u8, flags, 20, 0x21, index as u8 % 2]
    };
    // The last presets without an MTP block have rows of 256, which suit every format.
    let format = |index: usize| {
        [&preset(presets::PLAIN - 1 - index % 2)[..], &[REFORMAT_ALL, 0, 0, index as u8]].concat()
    };
    (0..presets::COUNT).map(preset).chain((0..Format::ALL.len()).map(format)).collect()
}
