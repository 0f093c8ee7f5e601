//! The models that are on the disk: in the Hugging Face cache, and in Ollama's stores.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::cache::{Cache, children, file_name};
use super::reference::Reference;
use super::settings::Settings;
use super::{Job, folder, huggingface, ollama, select};
use crate::convert::{self, Target};
use crate::error::{Error, Result, fail};
use crate::generate::ModelSpec;
use crate::transfer::Limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Safetensors,
    Conversion,
    Gguf,
    /// Downloads that were broken off.
    Partial,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Conversion => "conversion",
            Self::Gguf => "gguf",
            Self::Partial => "partial",
        }
    }
}

#[derive(Debug)]
pub struct Stored {
    /// What `run` and `rm` take.
    pub name: String,
    pub kind: Kind,
    /// The file, or for safetensors the folder, that a run would use.
    pub path: Result<PathBuf>,
    /// All its shards, in all revisions. Those of a snapshot are links.
    pub files: Vec<PathBuf>,
}

impl Stored {
    /// Revisions that share a file count it once.
    pub fn bytes(&self) -> u64 {
        let real = BTreeSet::from_iter(self.files.iter().filter_map(|it| it.canonicalize().ok()));
        real.iter().filter_map(|path| path.metadata().ok()).map(|stat| stat.len()).sum()
    }

    /// Its architecture if it runs, and otherwise why it does not. No weights are read.
    pub fn check(self) -> Result<String> {
        let path = self.path?;
        let spec = if self.kind == Kind::Safetensors {
            convert::folder::check_is_model(&path)?;
            let weights = convert::folder::weight_files(&path)?;
            if let Some(name) = weights.iter().find(|name| !path.join(name).exists()) {
                fail!(Hub, "{name} is not downloaded: `nibmul pull` fetches it");
            }
            let limits = Limits { memory: None, threads: 1 };
            ModelSpec::new(convert::preview(&path, "model", Target::default(), &limits)?)
        } else {
            ModelSpec::open(&path)
        };
        Ok(spec?.model.architecture)
    }
}

pub(super) fn all(job: Job) -> Vec<Stored> {
    let repositories = job.settings.hub_cache.iter().flat_map(|root| children(root));
    let reference = |folder: PathBuf| {
        Reference::parse(&file_name(&folder).strip_prefix("models--")?.replacen("--", "/", 1)).ok()
    };
    let hub = repositories.filter_map(reference).flat_map(|it| of_repository(&it, job));
    hub.flatten().chain(of_folders(job.settings)).chain(ollama::stored(job.settings)).collect()
}

/// Files that are one model, by its kind and by the longest QUANT that names it.
type Groups = BTreeMap<(Kind, String), Vec<PathBuf>>;

/// The models of one repository. The reference's quant has no effect.
pub(super) fn of_repository(reference: &Reference, job: Job) -> Result<Vec<Stored>> {
    let (cache, mut groups) = (Cache::new(reference, job.settings)?, Groups::new());
    let mut add = |kind, quant: String, path| groups.entry((kind, quant)).or_default().push(path);
    for commit in cache.commits() {
        let snapshot = cache.snapshot(&commit);
        for file in cache.downloaded(commit).files {
            if select::is_model(&file.path) {
                add(Kind::Gguf, select::first_shard(&file.path), snapshot.join(file.path));
            } else if file.path.ends_with(".safetensors") {
                add(Kind::Safetensors, String::new(), snapshot.join(file.path));
            }
        }
    }
    for path in cache.conversions() {
        add(Kind::Conversion, select::quant_in(&file_name(&path)).into(), path);
    }
    cache.partial_downloads().for_each(|path| add(Kind::Partial, String::new(), path));

    let name = format!("hf:{}", reference.repository());
    let cached = |quant: &str| huggingface::cached(&reference.with_quant(quant), job);
    let describe = |((kind, full), files): ((Kind, String), Vec<PathBuf>)| {
        let quants = [select::quant_in(&full), &full];
        let mut found = quants.iter().filter_map(|&quant| Some((quant, cached(quant)?)));
        let (name, path) = match kind {
            Kind::Safetensors => (name.clone(), Ok(cache.snapshot_of(&files[0]))),
            Kind::Partial => {
                let cause = "the download is not finished: `nibmul pull` resumes it";
                // With the repository's own name, `rm` would take the finished models too.
                (format!("{name}:partial"), Err(Error::Hub(cause.into())))
            }
            Kind::Gguf | Kind::Conversion => {
                let short = found.find(|(_, path)| files.contains(path));
                let (quant, path) = short.unwrap_or((&full, files[0].clone()));
                (format!("{name}:{quant}"), Ok(path))
            }
        };
        Stored { name, kind, path, files }
    };
    Ok(groups.into_iter().map(describe).collect())
}

/// The conversions of local folders. Only a digest of a folder's path is kept, so each is named by
/// its own path.
fn of_folders(settings: &Settings) -> impl Iterator<Item = Stored> {
    let folders = folder::store(settings).into_iter().flat_map(|root| children(&root));
    folders.flat_map(|states| conversions_under(&states)).map(|path| Stored {
        name: path.display().to_string(),
        kind: Kind::Conversion,
        files: vec![path.clone()],
        path: Ok(path),
    })
}

/// The GGUF files in the folders of `parent`.
pub(super) fn conversions_under(parent: &Path) -> Vec<PathBuf> {
    let files = children(parent).into_iter().flat_map(|folder| children(&folder));
    files.filter(|path| path.extension().is_some_and(|end| end == "gguf")).collect()
}
