//! Turning a safetensors folder or an unquantized GGUF into a quantized GGUF, piece by piece.

mod config;
pub(crate) mod folder;
mod gguf_source;
pub(crate) mod json;
pub(crate) mod memory;
mod mix;
mod pipeline;
mod pre_tokenizer;
mod safetensors;
mod source;
#[cfg(any(test, fuzzing))]
pub(crate) mod test_support;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tree;
mod vocabulary;

use std::io::BufWriter;
use std::path::Path;

pub use mix::Target;

use crate::error::{Error, Result, fail};
use crate::gguf::{Gguf, Writer};
use crate::transfer::{Limits, PacedFile, Progress, ReleaseOnDrop, Staged};
use source::Source;

/// Converts a safetensors folder, or a GGUF of F32, F16 and BF16 tensors, to `target`.
///
/// The bytes of `out` do not depend on `limits`. It appears only when it is complete, and then
/// replaces an earlier `.gguf` file of that name.
pub fn convert(
    source: &Path,
    out: &Path,
    target: Target,
    limits: &Limits,
    progress: &dyn Progress,
) -> Result<()> {
    convert_named(source, &folder::model_name(source), out, target, limits, progress)
}

/// [`convert`], with the name to give a model that has none.
pub(crate) fn convert_named(
    source: &Path,
    name: &str,
    out: &Path,
    target: Target,
    limits: &Limits,
    progress: &dyn Progress,
) -> Result<()> {
    let _release = ReleaseOnDrop;
    let mut source = if source.is_dir() {
        folder::open(source, name, limits)?
    } else {
        gguf_source::open(source, limits)?
    };
    check_replaceable(out, &source)?;
    let tensors = mix::assign(&mut source, target)?;

    let (staged, file) = Staged::create(out)?;
    let failed = Error::io("write", out);
    let file = BufWriter::new(PacedFile::new(file, limits));
    let mut writer = Writer::new(file, &source.metadata, &tensors).map_err(&failed)?;
    progress.start(&format!("converting to {target}"), tensors.iter().map(|t| t.bytes).sum());
    let written = pipeline::run(&source, &tensors, limits, |bytes| {
        writer.write(bytes).map_err(&failed)?;
        progress.advance(bytes.len() as u64);
        Ok(())
    });
    progress.finish();
    written?;
    let mut file = writer.finish().map_err(&failed)?;
    file.get_mut().sync().map_err(&failed)?;
    staged.commit()
}

/// The header that converting `folder` would give, from its small files alone. No tensor has an
/// offset, and a head that `config.json` ties is taken to be tied.
pub(crate) fn preview(folder: &Path, name: &str, target: Target, limits: &Limits) -> Result<Gguf> {
    let mut source = folder::outline(folder, name, limits)?;
    let tensors = mix::assign(&mut source, target)?;
    Ok(Gguf { metadata: source.metadata, tensors, shards: vec![folder.into()] })
}

/// Refuses an output that would take the place of anything but an earlier result.
fn check_replaceable(out: &Path, source: &Source) -> Result<()> {
    let Ok(stat) = out.metadata() else { return Ok(()) };
    let (name, resolved) = (out.display(), out.canonicalize().ok());
    if resolved.is_some() && source.files.iter().any(|f| f.path.canonicalize().ok() == resolved) {
        fail!(InvalidInput, "{name} is the source of the conversion: choose another output");
    }
    let is_gguf = out.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    if !stat.is_file() || (!is_gguf && stat.len() > 0) {
        fail!(InvalidInput, "{name} exists and is not a .gguf file: choose another output");
    }
    Ok(())
}
