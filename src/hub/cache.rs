//! One repository's folder in the Hugging Face cache. `notes/downloads.md` draws the layout.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::Job;
use super::listing::{Listing, RemoteFile, is_conversion_input, is_hex};
use super::reference::Reference;
use super::settings::{Settings, required};
use super::stored::conversions_under;
use crate::convert::{Target, json};
use crate::error::{Error, Result};
use crate::transfer::Staged;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    model_name: String,
}

impl Cache {
    pub fn new(reference: &Reference, settings: &Settings) -> Result<Self> {
        let root = required(&settings.hub_cache)?;
        let name = format!("models--{}--{}", reference.owner, reference.name);
        let (folder, locks) = (root.join(&name), root.join(".locks").join(&name));
        Ok(Self { folder, locks, model_name: reference.name.clone() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The snapshot that a file is in.
    pub fn snapshot_of(&self, file: &Path) -> PathBuf {
        let snapshots = self.folder.join("snapshots");
        file.ancestors().find(|path| path.parent() == Some(&snapshots)).unwrap_or(file).into()
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub fn lock_path(&self, hash: &str) -> PathBuf {
        self.locks.join(format!("{hash}.lock"))
    }

    /// Every file whose lock means that a download or a conversion is under way.
    pub fn lock_files(&self) -> Vec<PathBuf> {
        let mut files = [children(&self.locks), descendants(&self.folder.join("nibmul"))].concat();
        files.retain(|path| path.extension().is_some_and(|end| end == "lock"));
        files
    }

    pub fn partial_downloads(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let blobs = children(&self.folder.join("blobs")).into_iter();
        blobs.filter(|path| path.extension().is_some_and(|end| end == "incomplete"))
    }

    /// Of all revisions.
    pub fn conversions(&self) -> Vec<PathBuf> {
        conversions_under(&self.folder.join("nibmul"))
    }

    /// Those that have a snapshot, the main branch's first.
    pub fn commits(&self) -> Vec<String> {
        let (snapshots, main) = (children(&self.folder.join("snapshots")), self.main_commit());
        let mut commits = Vec::from_iter(snapshots.iter().map(|path| file_name(path)));
        commits.sort_by_key(|commit| Some(commit) != main.as_ref());
        commits
    }

    pub fn converted(&self, listing: &Listing, target: Target) -> PathBuf {
        self.converted_folder(listing).join(converted_name(&self.model_name, target))
    }

    /// Named by its inputs, so that a commit which changes only the README costs no conversion.
    pub fn converted_folder(&self, listing: &Listing) -> PathBuf {
        let inputs = listing.files.iter().filter(|file| is_conversion_input(&file.path));
        let mut lines: Vec<_> =
            inputs.map(|file| format!("{} {}\n", file.hash, file.path)).collect();
        lines.sort();
        self.folder.join("nibmul").join(digest(lines.concat().as_bytes()))
    }

    pub fn main_commit(&self) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join("main")).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_hex(commit, 40))
    }

    /// Other clients take a repository or a reference without a snapshot for damage.
    pub fn prepare(&self, listing: &Listing) -> Result<()> {
        create_folder(&self.snapshot(&listing.commit))
    }

    /// Records `listing` as the head of the main branch, once its files are here.
    pub fn record(&self, listing: &Listing) -> Result<()> {
        self.prepare(listing)?;
        let text = serde_json::to_vec(listing).expect("a listing is strings and numbers");
        replace(&self.listings_folder().join(format!("{}.json", listing.commit)), &text)?;
        replace(&self.folder.join("refs").join("main"), listing.commit.as_bytes())
    }

    fn default_path(&self, commit: &str) -> PathBuf {
        self.folder.join("nibmul").join("defaults").join(commit)
    }

    /// Records which file a name without a quant came to mean, so that it does offline too.
    pub fn record_default(&self, commit: &str, file: &RemoteFile) -> Result<()> {
        replace(&self.default_path(commit), file.path.as_bytes())
    }

    pub fn default_file(&self, commit: &str) -> Option<String> {
        fs::read_to_string(self.default_path(commit)).ok()
    }

    fn listings_folder(&self) -> PathBuf {
        self.folder.join("nibmul").join("listings")
    }

    /// The revisions that we have downloaded from: the main branch's, then the latest first.
    pub fn listings(&self) -> Vec<Listing> {
        let read = |entry: fs::DirEntry| {
            let listing = json::read(&entry.path()).ok().filter(Listing::is_safe)?;
            Some((entry.metadata().ok()?.modified().ok()?, listing))
        };
        let entries = fs::read_dir(self.listings_folder()).into_iter().flatten().flatten();
        let (mut listings, main): (Vec<_>, _) =
            (entries.filter_map(read).collect(), self.main_commit());
        listings.sort_by_key(|(time, listing)| (Some(&listing.commit) == main.as_ref(), *time));
        listings.into_iter().rev().map(|(_, listing)| listing).collect()
    }

    /// What any client has downloaded of `commit`, without hashes.
    pub fn downloaded(&self, commit: String) -> Listing {
        let snapshot = self.snapshot(&commit);
        let describe = |file: PathBuf| {
            let parts = file.strip_prefix(&snapshot).ok()?.iter().map(|it| it.to_string_lossy());
            let path = Vec::from_iter(parts).join("/");
            Some(RemoteFile { path, size: file.metadata().ok()?.len(), hash: String::new() })
        };
        let files = descendants(&snapshot).into_iter().filter_map(describe).collect();
        Listing { commit, files }
    }
}

/// A folder's entries in order, or none if it cannot be read.
pub fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths
}

/// The files and the links at any depth of a folder.
pub fn descendants(folder: &Path) -> Vec<PathBuf> {
    let expand = |path: PathBuf| match path.symlink_metadata().is_ok_and(|stat| stat.is_dir()) {
        true => descendants(&path),
        false => vec![path],
    };
    children(folder).into_iter().flat_map(expand).collect()
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

pub fn converted_name(model_name: &str, target: Target) -> String {
    format!("{model_name}-{}.gguf", target.to_string().to_uppercase())
}

/// A folder's name that stands for `bytes`.
pub fn digest(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes)[..8])
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|stat| stat.is_file() && stat.len() == size)
}

fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(Error::io("create", path))
}

pub fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), create_folder)
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    create_parent(path)?;
    let (staged, mut file) = Staged::create(path)?;
    file.write_all(bytes).and_then(|()| file.sync_data()).map_err(Error::io("write", path))?;
    staged.commit()
}

/// Waits until no other process works on `what`, and keeps them out until the file is dropped.
pub fn lock(path: &Path, what: &str, job: Job) -> Result<File> {
    create_parent(path)?;
    let file = File::options().create(true).append(true).read(true).open(path);
    let file = file.map_err(Error::io("create", path))?;
    // Where a file system has no locks we go on: files are checked or staged before they count.
    if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
        job.progress.note(&format!("waiting for another process to finish {what}"));
        file.lock().map_err(Error::io("lock", path))?;
    }
    Ok(file)
}
