//! `ollama:NAME[:TAG]`: a model in the local Ollama store, which is only read.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::listing::is_hex;
use crate::convert::json;
use crate::error::{Result, fail};

/// The folders that a short name leaves out.
const DEFAULT_PREFIX: [&str; 2] = ["registry.ollama.ai", "library"];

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

/// `reference` is `[[HOST/]NAMESPACE/]NAME[:TAG]`.
pub fn locate(reference: &str, stores: &[PathBuf]) -> Result<PathBuf> {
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
            Some(manifest) => return blob(store, &manifest, reference),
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

fn blob(store: &Path, manifest: &Path, reference: &str) -> Result<PathBuf> {
    let layers = json::read::<Manifest>(manifest)?.layers.unwrap_or_default();
    let layer = |kind: &str| {
        let media_type = format!("application/vnd.ollama.image.{kind}");
        layers.iter().find(|layer| layer.media_type == media_type)
    };
    if layer("adapter").is_some() {
        fail!(Unsupported, "{reference} has a LoRA adapter, which nibmul cannot apply: merge it");
    }
    let Some(model) = layer("model") else {
        fail!(Hub, "{reference} has no GGUF on this machine, like a cloud model: name another");
    };
    let hash = model.digest.strip_prefix("sha256:").filter(|hash| is_hex(hash, 64));
    match hash.map(|hash| store.join("blobs").join(format!("sha256-{hash}"))) {
        Some(path) if path.is_file() => Ok(path),
        _ => fail!(Hub, "the weights of {reference} are missing: run `ollama pull {reference}`"),
    }
}
