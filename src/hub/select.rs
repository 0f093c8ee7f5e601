//! Which of a repository's files a reference means.

use super::listing::{Listing, RemoteFile};
use super::reference::Reference;
use crate::convert::Target;
use crate::convert::folder::{INDEX, SINGLE};
use crate::error::{Result, fail};

/// With no quant named, the first of these that the repository has and that runs.
pub const DEFAULT_QUANTS: [&str; 8] =
    ["Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_XS", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0"];

/// In the names of draft models, which only help another model to decode.
const DRAFT_MARKS: [&str; 3] = ["dflash-", "eagle3-", "dspark-"];

/// A GGUF's files, in order.
pub type Shards<'a> = Vec<&'a RemoteFile>;

pub enum Choice<'a> {
    /// The best match first, and then any other defaults. There is at least one.
    Gguf(Vec<Shards<'a>>),
    Convert(Target),
}

pub fn choose<'a>(listing: &'a Listing, reference: &Reference) -> Result<Choice<'a>> {
    let mut models: Vec<_> = listing.files.iter().filter(|file| is_model(&file.path)).collect();
    // Of several matches, the plainest name is the one without a further qualifier.
    models.sort_by_key(|file| (file.path.len(), &file.path));
    let find = |quant: &str| models.iter().find(|file| has_word(&file.path, quant));
    let mut defaults = DEFAULT_QUANTS.into_iter().filter_map(find);
    let found = match &reference.quant {
        Some(quant) => find(quant),
        None => defaults.next().or(models.first()),
    };
    if let Some(file) = found {
        let mut candidates = vec![shards(listing, file)?];
        if reference.quant.is_none() {
            candidates.extend(defaults.filter_map(|file| shards(listing, file).ok()));
        }
        return Ok(Choice::Gguf(candidates));
    }
    let has_safetensors = listing.file(SINGLE).or(listing.file(INDEX)).is_some();
    let (repository, quant) = (reference.repository(), reference.quant.as_deref());
    match target(reference) {
        Some(target) if has_safetensors => Ok(Choice::Convert(target)),
        _ if !models.is_empty() => {
            let is_first = |path: &&str| split_shard(path).is_none_or(|(_, number, _)| number == 1);
            let paths: Vec<_> = models.iter().map(|file| &*file.path).filter(is_first).collect();
            let (quant, paths) = (quant.unwrap_or_default(), paths.join(", "));
            fail!(Hub, "{repository} has no {quant} file: it has {paths}")
        }
        _ if has_safetensors => fail!(
            Hub,
            "{repository} holds safetensors, which convert to q4_k_m, q8_0 or f16, not to {}",
            quant.unwrap_or_default()
        ),
        _ => fail!(Hub, "{repository} holds no GGUF model and no {SINGLE}: name another one"),
    }
}

/// What safetensors would be converted to.
fn target(reference: &Reference) -> Option<Target> {
    reference.quant.as_ref().map_or(Some(Target::default()), |quant| quant.parse().ok())
}

/// Vision projectors, importance matrices and draft heads are GGUF files too.
pub fn is_model(path: &str) -> bool {
    let spelled = path.rsplit('/').next().unwrap_or(path);
    let name = spelled.to_lowercase();
    let is_companion = name.contains("mmproj")
        || name.starts_with("mtp-")
        // Capitals inside a name are the model's own, as in a repository that holds only a draft.
        || DRAFT_MARKS.iter().any(|mark| name.starts_with(mark) || spelled.contains(mark))
        || name.starts_with("imatrix")
        || name.ends_with("imatrix.gguf") && !DEFAULT_QUANTS.iter().any(|q| has_word(&name, q));
    path.ends_with(".gguf") && !is_companion
}

/// So that `F16` does not find `BF16`, nor `Q6_K` `Q6_K_L`.
fn has_word(path: &str, word: &str) -> bool {
    let (path, word) = (path.to_lowercase(), word.to_lowercase());
    path.match_indices(&word).any(|(start, _)| {
        let (before, after) = (&path[..start], &path[start + word.len()..]);
        !before.ends_with(char::is_alphanumeric)
            && !after.starts_with(|c: char| c.is_alphanumeric() || c == '_')
    })
}

/// The parts of `STEM-00002-of-00003.gguf`.
fn split_shard(path: &str) -> Option<(&str, u32, u32)> {
    let (rest, count) = path.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse().ok().filter(|&n| n > 0 && digits.len() == 5);
    Some((stem, parse(number)?, parse(count)?))
}

/// The path of the shard that stands for this one's model. A model in one file is its own.
pub fn first_shard(path: &str) -> String {
    split_shard(path).map_or(path.into(), |(stem, _, count)| shard_path(stem, 1, count))
}

fn shard_path(stem: &str, number: u32, count: u32) -> String {
    format!("{stem}-{number:05}-of-{count:05}.gguf")
}

/// The last word of a GGUF's name, which is usually its quant.
pub fn quant_in(path: &str) -> &str {
    let stem = split_shard(path).map_or(path.trim_end_matches(".gguf"), |(stem, ..)| stem);
    stem.rsplit(['-', '.', '/']).find(|word| !word.is_empty()).unwrap_or(path)
}

fn shards<'a>(listing: &'a Listing, file: &'a RemoteFile) -> Result<Shards<'a>> {
    let Some((stem, _, count)) = split_shard(&file.path) else { return Ok(vec![file]) };
    let shard = |number: u32| {
        let path = shard_path(stem, number, count);
        match listing.file(&path) {
            Some(file) => Ok(file),
            None => fail!(Hub, "the repository lacks the shard {path}: choose another quant"),
        }
    };
    (1..=count).map(shard).collect()
}
