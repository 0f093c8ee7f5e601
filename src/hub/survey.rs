//! Finding, from headers alone, which of a repository's GGUF files runs.

use std::cell::{Cell, OnceCell};

use super::client::Client;
use super::listing::RemoteFile;
use super::select::Shards;
use crate::error::{Error, Result};
use crate::generate::ModelSpec;
use crate::gguf::Gguf;

/// The first of `candidates` that runs. Of those passed over, the user is told why.
///
/// The budget has no say, so that a name means the same weights at every budget.
pub fn first_that_runs<'a>(
    client: &Client,
    candidates: &'a [Shards<'a>],
    read: impl Fn(&[&RemoteFile]) -> Result<Gguf>,
) -> Result<(&'a Shards<'a>, ModelSpec)> {
    let mut refusals: Vec<(&str, String)> = Vec::new();
    for shards in candidates {
        let (name, mut knows_types) = (&*shards[0].path, false);
        let spec = read(shards).and_then(|gguf| {
            knows_types = gguf.tensors.iter().all(|tensor| tensor.kind.is_supported());
            ModelSpec::new(gguf)
        });
        let cause = match spec {
            Ok(spec) => {
                for (skipped, cause) in refusals {
                    let note = format!("{skipped} cannot run, so {name} is used instead: {cause}");
                    client.job.progress.note(&note);
                }
                return Ok((shards, spec));
            }
            Err(Error::Unsupported(cause) | Error::InvalidModel(cause)) => cause,
            Err(error) => return Err(error),
        };
        // Quants differ in their types. Any other cause that two share, the rest will share too.
        let is_shared = knows_types && refusals.last().is_some_and(|last| last.1 == cause);
        refusals.push((name, cause));
        if is_shared {
            break;
        }
    }
    let others: Vec<_> = refusals.iter().skip(1).map(|refusal| refusal.0).collect();
    let also =
        if others.is_empty() { String::new() } else { format!(" (nor can {})", others.join(", ")) };
    let (name, cause) = &refusals[0];
    Err(Error::Unsupported(format!("{name} of {} cannot run{also}: {cause}", client.repository)))
}

/// The header of the file that would be run or, if none runs, of the first.
pub fn describe(
    client: &Client,
    candidates: &[Shards],
    read: impl Fn(&[&RemoteFile]) -> Result<Gguf>,
) -> Result<Gguf> {
    // The survey uses up the headers, and a second reading would double the wait.
    let (first, last) = (OnceCell::new(), Cell::new(None));
    let keep = |shards: &[&RemoteFile]| {
        read(shards).inspect(|gguf| {
            first.get_or_init(|| gguf.clone());
            last.set(Some(gguf.clone()));
        })
    };
    match first_that_runs(client, candidates, keep) {
        Ok(_) => Ok(last.take().expect("a header was read")),
        Err(error @ Error::Unsupported(_)) => first.into_inner().ok_or(error),
        Err(error) => Err(error),
    }
}
