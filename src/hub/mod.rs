//! From a model's name to a GGUF file on the disk, downloading and converting as needed.

mod cache;
mod client;
mod download;
mod folder;
mod huggingface;
mod listing;
mod ollama;
mod reference;
mod select;
mod settings;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::convert::Target;
use crate::convert::folder::model_name;
use crate::error::{Error, Result, fail};
use crate::transfer::{Limits, Progress, ReleaseOnDrop};
use reference::Reference;
use settings::Settings;

/// The GGUF file, or its first shard, for a path, a safetensors folder, `hf:OWNER/REPO[:QUANT]`
/// or `ollama:NAME[:TAG]`. A model that is already in the cache needs no network.
pub fn resolve(model: &OsStr, limits: &Limits, progress: &dyn Progress) -> Result<PathBuf> {
    Job { settings: &Settings::from_env(), limits, progress }.locate(model, Revision::Cached)
}

/// Like [`resolve`], but asks the hub for a newer revision. If the hub cannot be reached, a
/// cached one serves.
pub fn pull(model: &OsStr, limits: &Limits, progress: &dyn Progress) -> Result<PathBuf> {
    Job { settings: &Settings::from_env(), limits, progress }.locate(model, Revision::Latest)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Revision {
    Cached,
    Latest,
}

/// What every step of one call needs.
#[derive(Clone, Copy)]
struct Job<'a> {
    settings: &'a Settings,
    limits: &'a Limits,
    progress: &'a dyn Progress,
}

impl Job<'_> {
    fn locate(self, model: &OsStr, revision: Revision) -> Result<PathBuf> {
        let _release = ReleaseOnDrop;
        let (path, text) = (Path::new(model), model.to_string_lossy());
        let cause = match path.metadata() {
            Ok(stat) if stat.is_dir() => {
                return folder::converted(path, &model_name(path), Target::default(), self);
            }
            Ok(_) => return Ok(path.into()),
            Err(cause) => cause,
        };
        if let Some(name) = text.strip_prefix("hf:") {
            return huggingface::locate(&Reference::parse(name)?, revision, self);
        }
        if let Some(name) = text.strip_prefix("ollama:") {
            return ollama::locate(name, &self.settings.ollama_stores);
        }
        let name = text.strip_prefix("https://huggingface.co/").unwrap_or(&text);
        if Reference::parse(name).is_ok() && !name.ends_with(".gguf") {
            fail!(Hub, "cannot open {text}: {cause}; for a model on Hugging Face, write hf:{name}");
        }
        Err(Error::io("open", path)(cause))
    }
}
