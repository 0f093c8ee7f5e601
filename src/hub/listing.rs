//! The files of one revision of a repository.

use serde::{Deserialize, Serialize};

use super::client::{Client, Fault};
use crate::convert::folder::DESCRIPTION_FILES;

/// A page has 1,000 files.
const MAX_PAGES: usize = 100;

/// This is stored in the cache, so later releases must go on reading it.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub commit: String,
    /// Only those that we might use.
    pub files: Vec<RemoteFile>,
}

#[derive(Serialize, Deserialize)]
pub struct RemoteFile {
    pub path: String,
    pub size: u64,
    /// SHA-256 for a large file, and git's SHA-1 for the others.
    pub hash: String,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl Listing {
    /// Asks for the head of the main branch.
    pub fn fetch(client: &Client, attempts: u32) -> Result<Self, Fault> {
        let api = format!("{}/api/models/{}", client.job.settings.endpoint, client.repository);
        let url = format!("{api}/revision/main");
        let (Revision { sha: commit }, _) = client.retry(attempts, || client.get_json(&url))?;
        if !is_hex(&commit, 40) {
            return Err(Fault::hub(format!("the hub names the impossible revision {commit:?}")));
        }
        let (mut files, mut url) = (Vec::new(), format!("{api}/tree/{commit}?recursive=true"));
        for _ in 0..MAX_PAGES {
            let (page, next): (Vec<TreeEntry>, _) =
                client.retry(attempts, || client.get_json(&url))?;
            for TreeEntry { kind, path, size, oid, lfs } in page {
                if kind != "file" || !is_useful(&path) {
                    continue;
                }
                if stays_inside(&path) {
                    files.push(RemoteFile { path, size, hash: lfs.map_or(oid, |lfs| lfs.oid) });
                } else {
                    client.job.progress.note(&format!("ignoring the unsafe file name {path:?}"));
                }
            }
            match next {
                Some(next) => url = next,
                None => return Ok(Self { commit, files }),
            }
        }
        Err(Fault::hub(format!("the hub's list of the files in {} has no end", client.repository)))
    }

    pub fn file(&self, path: &str) -> Option<&RemoteFile> {
        self.files.iter().find(|file| file.path == path)
    }

    /// Whether every name can be joined to a folder of the cache without leaving it.
    pub fn is_safe(&self) -> bool {
        is_hex(&self.commit, 40) && self.files.iter().all(|file| stays_inside(&file.path))
    }
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn is_conversion_input(path: &str) -> bool {
    DESCRIPTION_FILES.contains(&path) || (path.ends_with(".safetensors") && !path.contains('/'))
}

fn is_useful(path: &str) -> bool {
    path.ends_with(".gguf") || is_conversion_input(path)
}

/// By the rules of Windows too, which drops the dots and spaces at the end of a name.
fn stays_inside(path: &str) -> bool {
    !path.contains(|c: char| c.is_control() || c == '\\' || c == ':')
        && path.split('/').all(|part| !part.is_empty() && !part.ends_with(['.', ' ']))
}
