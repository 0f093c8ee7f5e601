//! Removing models from the Hugging Face cache.
//!
//! What refers to a file always goes before that file, so other clients find the cache sound even
//! if this is killed halfway.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::cache::{Cache, children, descendants, file_name};
use super::reference::Reference;
use super::stored::{self, Kind, Stored, conversions_under};
use super::{Job, folder, huggingface};
use crate::error::{Error, Result, fail};

/// What was removed, as `list` had it, and how many bytes that was.
pub type Removed = Vec<(String, Kind, u64)>;

pub(super) fn remove(model: &OsStr, keeps_conversion: bool, job: Job) -> Result<Removed> {
    let (path, text) = (Path::new(model), model.to_string_lossy());
    if let Some(name) = text.strip_prefix("hf:") {
        return from_repository(&Reference::parse(name)?, keeps_conversion, job);
    }
    if let Some(name) = text.strip_prefix("ollama:") {
        fail!(InvalidInput, "nibmul only reads Ollama's store: run `ollama rm {name}`");
    }
    if !path.exists() {
        fail!(InvalidInput, "{text} does not name a stored model: `nibmul list` shows the names");
    }
    let (real, store) = (path.canonicalize().ok(), folder::store(job.settings)?.canonicalize());
    let conversions = match path.is_dir() {
        true => conversions_under(&folder::versions(path, job.settings)?),
        false => Vec::from_iter(real.filter(|real| store.is_ok_and(|it| real.starts_with(it)))),
    };
    if conversions.is_empty() || keeps_conversion {
        fail!(InvalidInput, "{text} is your own, and rm removes only downloads and conversions");
    }
    let remove_one = |path: PathBuf| {
        let bytes = path.metadata().map_err(Error::io("remove", &path))?.len();
        remove_conversion(&path).map(|()| (path.display().to_string(), Kind::Conversion, bytes))
    };
    conversions.into_iter().map(remove_one).collect()
}

fn from_repository(reference: &Reference, keeps_conversion: bool, job: Job) -> Result<Removed> {
    let (cache, name) = (Cache::new(reference, job.settings)?, reference.repository());
    if !cache.folder().is_dir() {
        fail!(Hub, "{name} is not in the cache: `nibmul list` shows what is");
    }
    let is_held = |lock: &PathBuf| {
        File::open(lock).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    };
    if cache.lock_files().iter().any(is_held) {
        fail!(
            Hub,
            "another process is downloading or converting {name}: let it finish, or stop it"
        );
    }
    let mut models = stored::of_repository(reference, job)?;
    let describe = |model: &Stored| (model.name.clone(), model.kind, model.bytes());
    let model = match &reference.quant {
        _ if keeps_conversion => converted_source(&cache, models, &name)?,
        Some(quant) => models.swap_remove(find(&models, reference, quant, job)?),
        None => {
            let removed = models.iter().map(describe).collect();
            return remove_repository(&cache, job).map(|()| removed);
        }
    };
    let removed = describe(&model);
    match model.kind {
        Kind::Conversion => model.files.iter().try_for_each(|path| remove_conversion(path))?,
        _ => remove_links(&cache, &model.files)?,
    }
    let snapshots = descendants(&cache.folder().join("snapshots"));
    if snapshots.is_empty() && stored::of_repository(reference, job)?.is_empty() {
        remove_repository(&cache, job)?;
    }
    Ok(vec![removed])
}

/// The model that `list` names so, or else the one that `run` would take.
fn find(models: &[Stored], reference: &Reference, quant: &str, job: Job) -> Result<usize> {
    let name = format!("hf:{}:{quant}", reference.repository());
    let named = models.iter().position(|model| model.name.eq_ignore_ascii_case(&name));
    let cached = huggingface::cached(reference, job).unwrap_or_default();
    named.or(models.iter().position(|model| model.files.contains(&cached))).ok_or_else(|| {
        let names = Vec::from_iter(models.iter().map(|model| &*model.name)).join(", ");
        Error::Hub(format!("{name} is not in the cache, which has only [{names}]"))
    })
}

/// The safetensors of the revisions that have a conversion.
fn converted_source(cache: &Cache, models: Vec<Stored>, name: &str) -> Result<Stored> {
    let (conversions, mut listings) = (cache.conversions(), cache.listings());
    listings
        .retain(|it| conversions.iter().any(|path| path.starts_with(cache.converted_folder(it))));
    if listings.is_empty() {
        fail!(Hub, "{name} has no conversion to keep: `nibmul pull` makes one from safetensors");
    }
    let Some(mut source) = models.into_iter().find(|model| model.kind == Kind::Safetensors) else {
        fail!(Hub, "only the conversion of {name} is in the cache already");
    };
    source.files.retain(|path| {
        listings.iter().any(|it| path.parent() == Some(&cache.snapshot(&it.commit)))
    });
    Ok(source)
}

/// Removes files from their snapshots, and then the blobs that no other file is a link to.
fn remove_links(cache: &Cache, links: &[PathBuf]) -> Result<()> {
    let blobs_of = |links: &[PathBuf]| {
        BTreeSet::from_iter(links.iter().filter_map(|it| Some(file_name(&it.read_link().ok()?))))
    };
    let blobs = blobs_of(links);
    links.iter().try_for_each(|link| delete(link))?;
    let in_use = blobs_of(&descendants(&cache.folder().join("snapshots")));
    blobs.difference(&in_use).filter(|it| !it.is_empty()).try_for_each(|it| delete(&cache.blob(it)))
}

fn remove_conversion(path: &Path) -> Result<()> {
    delete(path)?;
    delete(&path.with_extension("lock"))?;
    // This fails while the folder has a conversion of another type.
    let _ = path.parent().map(fs::remove_dir);
    Ok(())
}

fn remove_repository(cache: &Cache, job: Job) -> Result<()> {
    let (root, snapshots) = (cache.folder(), children(&cache.folder().join("snapshots")));
    // A snapshot that was converted without the hub counts as a local folder.
    let converted = snapshots.iter().filter_map(|it| folder::versions(it, job.settings).ok());
    let in_order = (converted.chain([root.join("nibmul"), root.join("refs")]))
        .chain(snapshots.iter().cloned())
        .chain([root.join("blobs"), root.into()]);
    in_order.into_iter().try_for_each(|path| delete(&path))
}

/// Removes a file, a link, or a folder with all that is in it. No link is followed.
fn delete(path: &Path) -> Result<()> {
    let outcome = path.symlink_metadata().and_then(|stat| match stat.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    });
    match outcome {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::io("remove", path)(error)),
        _ => Ok(()),
    }
}
