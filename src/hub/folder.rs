//! Converting a safetensors folder once, and keeping the result.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::settings::{Settings, required};
use super::{Job, cache};
use crate::convert::folder::{DESCRIPTION_FILES, check_is_model, weight_files};
use crate::convert::{Target, convert_named};
use crate::error::{Error, Result};

/// Where the conversions of all local folders are kept.
pub fn store(settings: &Settings) -> Result<PathBuf> {
    Ok(required(&settings.assets_cache)?.join("nibmul").join("folders"))
}

/// Where those of one folder are.
pub fn versions(folder: &Path, settings: &Settings) -> Result<PathBuf> {
    let resolved = folder.canonicalize().map_err(Error::io("open", folder))?;
    Ok(store(settings)?.join(cache::digest(resolved.as_os_str().as_encoded_bytes())))
}

/// The GGUF of a local folder as it is now. The folder is never written to.
pub fn converted(folder: &Path, name: &str, target: Target, job: Job) -> Result<PathBuf> {
    check_is_model(folder)?;
    let versions = versions(folder, job.settings)?;
    let version = versions.join(cache::digest(state(folder)?.as_bytes()));
    let out = version.join(cache::converted_name(name, target));
    if !out.is_file() {
        convert_once(folder, name, &out, target, job)?;
        // Nothing can ask for the folder's earlier states again.
        for earlier in cache::children(&versions).iter().filter(|&path| *path != version) {
            let _ = fs::remove_dir_all(earlier);
        }
    }
    Ok(out)
}

/// The size and the time of every file that a conversion reads.
fn state(folder: &Path) -> Result<String> {
    let weights = weight_files(folder)?;
    let names = DESCRIPTION_FILES.into_iter().chain(weights.iter().map(String::as_str));
    let line = |name: &str| {
        let stat = folder.join(name).metadata().ok()?;
        let time = stat.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Some(format!("{} {} {name}\n", stat.len(), time.unwrap_or_default().as_nanos()))
    };
    Ok(names.filter_map(line).collect())
}

/// Converts `folder` unless `out` exists. Of several processes, one converts and the rest wait.
pub fn convert_once(folder: &Path, name: &str, out: &Path, target: Target, job: Job) -> Result<()> {
    if out.is_file() {
        return Ok(());
    }
    let _lock = cache::lock(&out.with_extension("lock"), &format!("converting {name}"), job)?;
    if out.is_file() {
        return Ok(());
    }
    convert_named(folder, name, out, target, job.limits, job.progress)
}
