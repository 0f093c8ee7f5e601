//! Bringing one file into the cache: resumed, checked against its hash, then renamed and linked.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sha2::digest::DynDigest;

use super::cache::{self, Cache};
use super::client::{self, ATTEMPTS, Client, Fault};
use super::listing::{RemoteFile, is_hex};
use crate::error::{Error, Result, fail};
use crate::sys;
use crate::transfer::{CACHED_BYTES, PacedFile};

const BUFFER_BYTES: usize = 256 << 10;

/// Makes `file` appear in the snapshot of `commit`.
pub fn fetch(client: &Client, cache: &Cache, commit: &str, file: &RemoteFile) -> Result<()> {
    let (link, name) = (cache.snapshot(commit).join(&file.path), &file.path);
    if cache::has_size(&link, file.size) {
        return Ok(());
    }
    if !is_hex(&file.hash, 40) && !is_hex(&file.hash, 64) {
        fail!(
            Hub,
            "the hub gives no hash for {name}: if {} is gated, accept its terms on its page, \
             and set HF_TOKEN to your token",
            client.repository
        );
    }
    let _lock = cache::lock(&cache.lock_path(&file.hash), name, client.job)?;
    if cache::has_size(&link, file.size) {
        return Ok(());
    }
    let blob = cache.blob(&file.hash);
    if !cache::has_size(&blob, file.size) {
        cache::create_parent(&blob)?;
        let url = client.file_url(commit, name);
        let path = blob.with_extension("incomplete");
        client.job.progress.start(name, file.size);
        let downloaded = download(client, &url, file, &path);
        client.job.progress.finish();
        downloaded?;
        fs::rename(&path, &blob).map_err(Error::io("create", &blob))?;
    }
    cache::create_parent(&link)?;
    link_to_blob(&link, &blob, file).map_err(Error::io("create", &link))
}

fn link_to_blob(link: &Path, blob: &Path, file: &RemoteFile) -> io::Result<()> {
    let up: PathBuf = std::iter::repeat_n("..", 1 + file.path.split('/').count()).collect();
    // A link whose blob was deleted may be in the way.
    let _ = fs::remove_file(link);
    sys::link_file(&up.join("blobs").join(&file.hash), link).or_else(|_| fs::rename(blob, link))
}

/// Completes the file at `path`. If the hash is wrong, nothing is left there.
fn download(client: &Client, url: &str, file: &RemoteFile, path: &Path) -> Result<()> {
    let mut partial = Partial { client, file, path, hasher: hasher(file), len: 0, reported: 0 };
    partial.adopt().map_err(Error::io("read", path))?;
    let mut is_inherited = partial.len > 0;
    loop {
        partial.complete(url)?;
        if cache::hex(&partial.hasher.finalize_reset()) == file.hash {
            return Ok(());
        }
        fs::remove_file(path).map_err(Error::io("remove", path))?;
        // The fault may lie in what an earlier run left.
        if !std::mem::take(&mut is_inherited) {
            fail!(Hub, "{} arrived damaged (its hash is wrong): try again", file.path);
        }
        partial.forget();
    }
}

fn hasher(file: &RemoteFile) -> Box<dyn DynDigest> {
    if file.hash.len() == 64 {
        return Box::new(sha2::Sha256::default());
    }
    let mut hasher = Box::new(sha1::Sha1::default());
    hasher.update(format!("blob {}\0", file.size).as_bytes());
    hasher
}

/// The first `len` bytes of a file, and their hash.
struct Partial<'a> {
    client: &'a Client<'a>,
    file: &'a RemoteFile,
    path: &'a Path,
    hasher: Box<dyn DynDigest>,
    len: u64,
    /// The greatest `len` so far.
    reported: u64,
}

impl Partial<'_> {
    fn count(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
        self.client.job.progress.advance(self.len.saturating_sub(self.reported));
        self.reported = self.reported.max(self.len);
    }

    fn forget(&mut self) {
        (self.hasher, self.len) = (hasher(self.file), 0);
    }

    /// Takes over what an earlier run left.
    fn adopt(&mut self) -> io::Result<()> {
        let Ok(file) = File::open(self.path) else { return Ok(()) };
        let (mut input, mut buffer) = ((&file).take(self.file.size), vec![0; BUFFER_BYTES]);
        let budgeted = self.client.job.limits.memory.is_some();
        if budgeted {
            sys::disable_read_ahead(&file);
        }
        loop {
            let count = input.read(&mut buffer)?;
            if count == 0 {
                return Ok(());
            }
            self.count(&buffer[..count]);
            if budgeted && self.len % CACHED_BYTES < count as u64 {
                sys::drop_cached(&file, 0, 0);
            }
        }
    }

    /// An attempt that gains ground does not count as a failure: a long download on a bad line
    /// may break many times.
    fn complete(&mut self, url: &str) -> Result<()> {
        let client = self.client;
        loop {
            let attempt = || {
                let before = self.reported;
                match self.append(url) {
                    Err(Fault::Passing { .. }) if self.reported > before => Ok(false),
                    outcome => outcome.map(|()| true),
                }
            };
            if client.retry(ATTEMPTS, attempt).map_err(|fault| client.give_up(fault))? {
                return Ok(());
            }
        }
    }

    /// One request for the rest.
    fn append(&mut self, url: &str) -> Result<(), Fault> {
        let mut body: Box<dyn Read> = if self.len < self.file.size {
            Box::new(self.request(url)?)
        } else {
            Box::new(io::empty())
        };
        let failed = Error::io("write", self.path);
        let mut file = (File::options().create(true).truncate(false).write(true).open(self.path))
            .map_err(&failed)?;
        file.set_len(self.len).map_err(&failed)?;
        io::Seek::seek(&mut file, io::SeekFrom::Start(self.len)).map_err(&failed)?;
        let mut out = PacedFile::new(file, self.client.job.limits);
        let mut buffer = vec![0; BUFFER_BYTES];
        let outcome = loop {
            let wanted = (self.file.size - self.len).min(BUFFER_BYTES as u64) as usize;
            if wanted == 0 {
                break Ok(());
            }
            match body.read(&mut buffer[..wanted]) {
                Ok(0) => break Err(Fault::passing("the connection closed early")),
                Ok(count) => {
                    out.write_all(&buffer[..count]).map_err(&failed)?;
                    self.count(&buffer[..count]);
                }
                Err(error) => break Err(Fault::passing(error)),
            }
        };
        out.sync().map_err(&failed)?;
        outcome
    }

    /// A body that starts at `len`, which is set to zero if the server cannot resume.
    fn request(&mut self, url: &str) -> Result<impl Read + use<>, Fault> {
        let response = self.client.get_range(url, self.len, None)?;
        match response.status().as_u16() {
            200 => self.forget(),
            _ if client::starts_at(&response, self.len) => {}
            _ => {
                self.forget();
                return Err(Fault::passing("the server cannot resume the download"));
            }
        }
        Ok(response.into_body().into_reader())
    }
}
