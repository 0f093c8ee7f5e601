//! `ollama:NAME[:TAG]`: a model in the local Ollama store, which is only read.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Modelfile;
use super::cache::descendants;
use super::listing::is_hex;
use super::modelfile::Parameters;
use super::settings::Settings;
use super::stored::{Kind, Stored};
use crate::convert::json;
use crate::error::{Error, Result, excerpt, fail};
use crate::size::{MIB, Size};
use crate::text::{Message, decode_file};

/// The folders that a short name leaves out.
const DEFAULT_PREFIX: [&str; 2] = ["registry.ollama.ai", "library"];
const MAX_SYSTEM_BYTES: u64 = MIB;

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
struct Layer {
    #[serde(rename = "mediaType")]
    media_type: String,
    digest: String,
}

#[derive(Deserialize)]
struct Turn {
    role: String,
    #[serde(default)]
    content: String,
}

pub struct Model<'a> {
    reference: &'a str,
    store: &'a Path,
    layers: Vec<Layer>,
}

impl<'a> Model<'a> {
    /// `reference` is `[[HOST/]NAMESPACE/]NAME[:TAG]`.
    pub fn find(reference: &'a str, stores: &'a [PathBuf]) -> Result<Self> {
        let (store, manifest) = find_manifest(reference, stores)?;
        Ok(Self {
            reference,
            store,
            layers: json::read::<Manifest>(&manifest)?.layers.unwrap_or_default(),
        })
    }

    fn layer(&self, kind: &str) -> Option<&Layer> {
        let media_type = format!("application/vnd.ollama.image.{kind}");
        self.layers.iter().find(|layer| layer.media_type == media_type)
    }

    /// The file of a layer, if the model has one of that `kind`. `contents` is for a message.
    fn blob(&self, kind: &str, contents: &str) -> Result<Option<PathBuf>> {
        let (Some(layer), reference) = (self.layer(kind), self.reference) else { return Ok(None) };
        let hash = layer.digest.strip_prefix("sha256:").filter(|hash| is_hex(hash, 64));
        match hash.map(|hash| self.store.join("blobs").join(format!("sha256-{hash}"))) {
            Some(path) if path.is_file() => Ok(Some(path)),
            _ => fail!(
                Hub,
                "the {contents} of {reference} are missing: run `ollama pull {reference}`"
            ),
        }
    }

    pub fn weights(&self) -> Result<PathBuf> {
        let reference = self.reference;
        if self.layer("adapter").is_some() {
            fail!(
                Unsupported,
                "{reference} has a LoRA adapter, which nibmul cannot apply: merge it"
            );
        }
        let Some(path) = self.blob("model", "weights")? else {
            fail!(Hub, "{reference} has no GGUF on this machine, like a cloud model: name another");
        };
        Ok(path)
    }

    pub fn modelfile(&self) -> Result<Modelfile> {
        let system =
            self.blob("system", "SYSTEM lines")?.map(|path| read_system(&path)).transpose()?;
        let (parameters, turns) =
            (self.blob("params", "PARAMETER lines")?, self.blob("messages", "MESSAGE lines")?);
        // Go writes an empty list or map as null.
        let parameters: Option<Parameters> =
            parameters.map_or(Ok(None), |path| json::read(&path))?;
        let turns: Option<Vec<Turn>> = turns.map_or(Ok(None), |path| json::read(&path))?;
        let parameters = parameters.unwrap_or_default();
        if let Err(error) = parameters.check() {
            fail!(InvalidModel, "in the Modelfile of {}, {}", self.reference, excerpt(error));
        }
        let message = |Turn { role, content }| Message { role: role.to_lowercase(), content };
        Ok(Modelfile {
            system: system.filter(|system| !system.is_empty()),
            messages: turns.into_iter().flatten().map(message).collect(),
            parameters,
            has_template: self.layer("template").or(self.layer("prompt")).is_some(),
        })
    }
}

/// Every model of the stores. Of two with one name, only the first can be run.
pub fn stored(settings: &Settings) -> Vec<Stored> {
    let mut models: Vec<Stored> = Vec::new();
    for root in settings.ollama_stores.iter().map(|store| store.join("manifests")) {
        for manifest in descendants(&root) {
            let Some(reference) = manifest.strip_prefix(&root).ok().and_then(short_name) else {
                continue;
            };
            let name = format!("ollama:{reference}");
            if models.iter().all(|model| model.name != name) {
                let model = Model::find(&reference, &settings.ollama_stores);
                let blob = model.as_ref().ok().and_then(|it| it.blob("model", "weights").ok()?);
                let path = model.and_then(|model| model.modelfile().and_then(|_| model.weights()));
                models.push(Stored { name, kind: Kind::Gguf, path, files: Vec::from_iter(blob) });
            }
        }
    }
    models
}

/// The name that `ollama list` shows for the manifest at `HOST/NAMESPACE/NAME/TAG`.
fn short_name(manifest: &Path) -> Option<String> {
    let parts: Vec<_> = manifest.iter().map(|part| part.to_str()).collect::<Option<_>>()?;
    let [host, namespace, name, tag] = parts[..] else { return None };
    let left_out =
        [host, namespace].iter().zip(&DEFAULT_PREFIX).take_while(|(a, b)| a == b).count();
    // A file manager may leave a hidden file among the tags.
    (!tag.starts_with('.'))
        .then(|| format!("{}:{tag}", [host, namespace, name][left_out..].join("/")))
}

fn read_system(path: &Path) -> Result<String> {
    let (name, failed) = (path.display(), Error::io("read", path));
    if path.metadata().map_err(&failed)?.len() > MAX_SYSTEM_BYTES {
        fail!(InvalidModel, "the system message in {name} is over {}", Size(MAX_SYSTEM_BYTES));
    }
    decode_file(fs::read(path).map_err(&failed)?)
        .or_else(|problem| fail!(InvalidModel, "the system message in {name}: {problem}"))
}

/// The store that has the model, and its manifest there.
fn find_manifest<'a>(reference: &str, stores: &'a [PathBuf]) -> Result<(&'a Path, PathBuf)> {
    let split = reference.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (name, tag) = split.unwrap_or((reference, "latest"));
    let given: Vec<_> = name.split('/').collect();
    if given.len() > 3 || given.contains(&"") || tag.is_empty() {
        fail!(InvalidInput, "{reference:?} does not name a model: write ollama:NAME[:TAG]");
    }
    let parts = [&DEFAULT_PREFIX[..3 - given.len()], &given].concat();
    let mut tags = Vec::new();
    for store in stores {
        let found = parts.iter().try_fold(store.join("manifests"), |at, part| child(&at, part));
        let Some(model) = found else { continue };
        match child(&model, tag) {
            Some(manifest) => return Ok((store, manifest)),
            None => tags.extend(names(&model)),
        }
    }
    if !tags.is_empty() {
        tags.sort();
        fail!(Hub, "Ollama has no {name}:{tag}; its tags of {name} are {}", tags.join(", "));
    }
    let stores: Vec<_> = stores.iter().map(|store| store.display().to_string()).collect();
    fail!(
        Hub,
        "there is no {reference} in {}: run `ollama pull {reference}`, or set OLLAMA_MODELS",
        stores.join(" or ")
    )
}

fn names(folder: &Path) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// Ollama ignores case. Choosing among a folder's entries also keeps `..` from leaving the store.
fn child(folder: &Path, name: &str) -> Option<PathBuf> {
    let matches = names(folder).filter(|entry| entry.eq_ignore_ascii_case(name));
    Some(folder.join(matches.max_by_key(|entry| entry == name)?))
}
