//! Reading a GGUF's header from the hub, without its weights.

use std::io::{self, BufReader, Read};
use std::path::Path;

use super::cache;
use super::client::{self, ATTEMPTS, Client, Fault};
use super::listing::RemoteFile;
use crate::error::{Error, Result};
use crate::gguf::{Gguf, Header};

/// A header's length is known only at its end. So the ranges start at the size that holds a later
/// shard's, and grow so that a vocabulary of 11 MiB takes five requests.
const FIRST_RANGE: u64 = 256 << 10;
const LONGEST_RANGE: u64 = 4 << 20;

/// The header of the model in `shards`. Those that `snapshot` has are read from there.
pub fn read(
    client: &Client,
    commit: &str,
    snapshot: &Path,
    shards: &[&RemoteFile],
) -> Result<Gguf> {
    Gguf::join(Path::new(&shards[0].path), |index, name| {
        let Some(file) = shards.get(index) else { return Ok(None) };
        let cached = snapshot.join(&file.path);
        if cache::has_size(&cached, file.size) {
            return Header::open(&cached).map(Some);
        }
        let url = client.file_url(commit, &file.path);
        let ranges = Ranges { client, url, size: file.size, position: 0, end: 0, body: None };
        match Header::read(BufReader::new(ranges), name, file.size) {
            // The hub's own refusal says more than "cannot read".
            Err(Error::Io { action, cause }) => {
                Err(cause.downcast().unwrap_or_else(|cause| Error::Io { action, cause }))
            }
            header => header.map(Some),
        }
    })
}

/// A remote file, fetched a range at a time as far as it is read.
struct Ranges<'a> {
    client: &'a Client<'a>,
    url: String,
    size: u64,
    position: u64,
    /// Where the last range that was asked for ends.
    end: u64,
    body: Option<Box<dyn Read>>,
}

impl Ranges<'_> {
    /// The bytes from `position` to the new `end`.
    fn request(&mut self) -> Result<Box<dyn Read>, Fault> {
        let start = self.position;
        self.end = self.size.min(start + (4 * start).clamp(FIRST_RANGE, LONGEST_RANGE));
        let response = self.client.get_range(&self.url, start, Some(self.end))?;
        let is_whole = response.status() == 200;
        if !is_whole && !client::starts_at(&response, start) {
            return Err(Fault::passing("the server sent another part of the file"));
        }
        let mut body = response.into_body().into_reader();
        if is_whole {
            // This server ignores ranges. Its answer is dropped where the header ends.
            self.end = self.size;
            io::copy(&mut (&mut body).take(start), &mut io::sink()).map_err(Fault::passing)?;
        }
        Ok(Box::new(body.take(self.end - start)))
    }

    fn attempt(&mut self, buffer: &mut [u8]) -> Result<usize, Fault> {
        let mut body = match self.body.take().filter(|_| self.position < self.end) {
            Some(body) => body,
            None => self.request()?,
        };
        match body.read(buffer).map_err(Fault::passing)? {
            0 => Err(Fault::passing("the connection closed early")),
            count => {
                (self.body, self.position) = (Some(body), self.position + count as u64);
                Ok(count)
            }
        }
    }
}

impl Read for Ranges<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() || self.position == self.size {
            return Ok(0);
        }
        let client = self.client;
        let count = client.retry(ATTEMPTS, || self.attempt(buffer));
        count.map_err(|fault| io::Error::other(client.give_up(fault)))
    }
}
