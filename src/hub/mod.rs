//! From a model's name to a GGUF file on the disk, downloading and converting as needed.

mod cache;
mod client;
mod download;
mod folder;
mod header;
mod huggingface;
mod listing;
mod modelfile;
mod ollama;
mod reference;
mod remove;
mod select;
mod settings;
mod stored;
mod survey;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::convert::Target;
use crate::convert::folder::model_name;
use crate::error::{Error, Result, fail};
use crate::generate::ModelSpec;
use crate::gguf::Gguf;
use crate::transfer::{Limits, Progress, ReleaseOnDrop};
pub use modelfile::Modelfile;
use reference::Reference;
use settings::Settings;
pub use stored::{Kind, Stored};

/// What a model is wanted for, which decides whether its weights are worth downloading.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// To run. It must be a model that runs, and pass the caller's own check.
    Run(&'a dyn Fn(&ModelSpec) -> Result<()>),
    /// To have, whether or not it runs.
    Fetch,
    /// To describe, for which the header is enough.
    Describe,
}

pub enum Located {
    File(PathBuf),
    /// A model that is not on the disk. Only [`Purpose::Describe`] gives this.
    Remote(Gguf),
}

impl Located {
    pub fn into_path(self) -> PathBuf {
        match self {
            Self::File(path) => path,
            Self::Remote(_) => unreachable!("the model was only to be described"),
        }
    }
}

/// The GGUF file, or its first shard, for a path, a safetensors folder, `hf:OWNER/REPO[:QUANT]`
/// or `ollama:NAME[:TAG]`. A model that is already in the cache needs no network.
pub fn resolve(
    model: &OsStr,
    purpose: Purpose,
    limits: &Limits,
    progress: &dyn Progress,
) -> Result<Located> {
    Job { settings: &Settings::from_env(), purpose, limits, progress }
        .locate(model, Revision::Cached)
}

/// Like [`resolve`], but asks the hub for a newer revision. If the hub cannot be reached, a
/// cached one serves.
pub fn pull(
    model: &OsStr,
    purpose: Purpose,
    limits: &Limits,
    progress: &dyn Progress,
) -> Result<Located> {
    Job { settings: &Settings::from_env(), purpose, limits, progress }
        .locate(model, Revision::Latest)
}

/// The Modelfile of `ollama:NAME[:TAG]`, and an empty one for any other model.
pub fn modelfile(model: &OsStr) -> Result<Modelfile> {
    match model.to_string_lossy().strip_prefix("ollama:").filter(|_| !Path::new(model).exists()) {
        Some(name) => ollama::Model::find(name, &Settings::from_env().ollama_stores)?.modelfile(),
        None => Ok(Modelfile::default()),
    }
}

/// The models in the Hugging Face cache, the conversions of local folders, and Ollama's models.
pub fn list(progress: &dyn Progress) -> Vec<Stored> {
    stored::all(Job::local(&Settings::from_env(), progress))
}

/// Removes a download and its conversions, or if it `keeps_conversion` only the safetensors.
pub fn remove(
    model: &OsStr,
    keeps_conversion: bool,
    progress: &dyn Progress,
) -> Result<remove::Removed> {
    remove::remove(model, keeps_conversion, Job::local(&Settings::from_env(), progress))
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
    purpose: Purpose<'a>,
    limits: &'a Limits,
    progress: &'a dyn Progress,
}

impl<'a> Job<'a> {
    /// For work that neither downloads nor converts.
    fn local(settings: &'a Settings, progress: &'a dyn Progress) -> Self {
        let limits = &Limits { memory: None, threads: 1 };
        Self { settings, purpose: Purpose::Describe, limits, progress }
    }

    fn locate(self, model: &OsStr, revision: Revision) -> Result<Located> {
        let _release = ReleaseOnDrop;
        let (path, text) = (Path::new(model), model.to_string_lossy());
        let cause = match path.metadata() {
            Ok(stat) if stat.is_dir() => {
                return folder::converted(path, &model_name(path), Target::default(), self)
                    .map(Located::File);
            }
            Ok(_) => return Ok(Located::File(path.into())),
            Err(cause) => cause,
        };
        if let Some(name) = text.strip_prefix("hf:") {
            return huggingface::locate(&Reference::parse(name)?, revision, self);
        }
        if let Some(name) = text.strip_prefix("ollama:") {
            return ollama::Model::find(name, &self.settings.ollama_stores)?
                .weights()
                .map(Located::File);
        }
        let name = text.strip_prefix("https://huggingface.co/").unwrap_or(&text);
        if Reference::parse(name).is_ok() && !name.ends_with(".gguf") {
            fail!(Hub, "cannot open {text}: {cause}; for a model on Hugging Face, write hf:{name}");
        }
        Err(Error::io("open", path)(cause))
    }
}
