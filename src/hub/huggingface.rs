//! `hf:OWNER/REPO[:QUANT]`: from the cache if possible, else from the hub.

use std::path::PathBuf;

use super::cache::{self, Cache};
use super::client::{ATTEMPTS, Client, Fault};
use super::listing::{Listing, RemoteFile};
use super::reference::Reference;
use super::select::{self, Choice, Shards};
use super::{Job, Located, Purpose, Revision, download, folder, header, survey};
use crate::convert::folder::{DESCRIPTION_FILES, SINGLE};
use crate::convert::{self, Target};
use crate::error::{Error, Result, fail};
use crate::generate::ModelSpec;
use crate::sys;
use crate::transfer::PROCESS_BYTES;

pub fn locate(reference: &Reference, revision: Revision, job: Job) -> Result<Located> {
    let repository = Repository { reference, cache: Cache::new(reference, job.settings)?, job };
    let (cached, name) = (repository.cached(), reference.repository());
    if let Some(path) = &cached
        && (revision == Revision::Cached || job.settings.offline)
    {
        return Ok(Located::File(path.clone()));
    }
    if job.settings.offline {
        return repository.without_hub().map(|path| path.map(Located::File)).unwrap_or_else(|| {
            fail!(Hub, "{name} is not in the cache, and HF_HUB_OFFLINE forbids a download")
        });
    }
    let client = Client::new(name, job)?;
    match Listing::fetch(&client, if cached.is_some() { 2 } else { ATTEMPTS }) {
        Ok(listing) => match select::choose(&listing, reference)? {
            Choice::Gguf(candidates) => repository.update_gguf(&client, &listing, &candidates),
            Choice::Convert(target) => {
                repository.update_converted(&client, &listing, target, revision)
            }
        },
        Err(fault @ Fault::Passing { .. }) => {
            let Some(result) = cached.map(Ok).or_else(|| repository.without_hub()) else {
                return Err(client.give_up(fault));
            };
            job.progress.note("the hub cannot be reached, so the cached copy is used");
            result.map(Located::File)
        }
        Err(Fault::Final(error)) => Err(error),
    }
}

/// The file that a reference means, if the cache has it.
pub fn cached(reference: &Reference, job: Job) -> Option<PathBuf> {
    Repository { reference, cache: Cache::new(reference, job.settings).ok()?, job }.cached()
}

struct Repository<'a> {
    reference: &'a Reference,
    cache: Cache,
    job: Job<'a>,
}

impl Repository<'_> {
    /// The finished file, if the cache has it.
    fn cached(&self) -> Option<PathBuf> {
        let (listings, main) = (self.cache.listings(), self.cache.main_commit());
        let unlisted = main.filter(|main| listings.iter().all(|listing| listing.commit != *main));
        // Of another client's download we know only a part, so a second choice would be a guess.
        let from_other_client = unlisted.and_then(|commit| {
            let quant = self.reference.quant.as_deref().unwrap_or(select::DEFAULT_QUANTS[0]);
            let exact = self.reference.with_quant(quant);
            self.finished(&self.cache.downloaded(commit), &exact)
        });
        from_other_client
            .or_else(|| listings.iter().find_map(|listing| self.finished(listing, self.reference)))
    }

    fn finished(&self, listing: &Listing, reference: &Reference) -> Option<PathBuf> {
        let snapshot = self.cache.snapshot(&listing.commit);
        match select::choose(listing, reference).ok()? {
            Choice::Gguf(candidates) => {
                let default = self.cache.default_file(&listing.commit);
                let is_default = |shards: &&Shards| Some(&shards[0].path) == default.as_ref();
                let shards = candidates.iter().find(is_default).unwrap_or(&candidates[0]);
                (shards.iter())
                    .all(|shard| cache::has_size(&snapshot.join(&shard.path), shard.size))
                    .then(|| snapshot.join(&shards[0].path))
            }
            Choice::Convert(target) => {
                Some(self.cache.converted(listing, target)).filter(|path| path.is_file())
            }
        }
    }

    /// Makes do with the files that are here, if they are a whole model.
    fn without_hub(&self) -> Option<Result<PathBuf>> {
        let downloaded = self.cache.downloaded(self.cache.main_commit()?);
        let snapshot = self.cache.snapshot(&downloaded.commit);
        let Choice::Convert(target) = select::choose(&downloaded, self.reference).ok()? else {
            return self.finished(&downloaded, self.reference).map(Ok);
        };
        convert::folder::check_is_model(&snapshot).ok()?;
        let weights = convert::folder::weight_files(&snapshot).ok()?;
        weights.iter().try_for_each(|name| downloaded.file(name).map(drop))?;
        // With the hub's list, the result can go where a connected run would put it.
        let listings = self.cache.listings();
        Some(match listings.iter().find(|listing| listing.commit == downloaded.commit) {
            Some(listing) => self.convert(listing, target),
            None => folder::converted(&snapshot, &self.reference.name, target, self.job),
        })
    }

    /// Chooses among `candidates` by their headers, and downloads what the cache lacks.
    fn update_gguf(
        &self,
        client: &Client,
        listing: &Listing,
        candidates: &[Shards],
    ) -> Result<Located> {
        let (commit, snapshot) = (&listing.commit, self.cache.snapshot(&listing.commit));
        let read = |shards: &[&RemoteFile]| header::read(client, commit, &snapshot, shards);
        let shards = match self.job.purpose {
            Purpose::Fetch if candidates.len() == 1 => &candidates[0],
            // A later run finds this file in the cache, so it should be the one that a run takes.
            Purpose::Fetch => match survey::first_that_runs(client, candidates, read) {
                Err(Error::Unsupported(_)) => &candidates[0],
                found => found?.0,
            },
            Purpose::Describe => {
                return survey::describe(client, candidates, read).map(Located::Remote);
            }
            Purpose::Run(check) => {
                let (shards, spec) = survey::first_that_runs(client, candidates, read)?;
                check(&spec)?;
                shards
            }
        };
        sys::release_freed_memory();
        self.job.limits.spare("download this model", PROCESS_BYTES)?;
        self.cache.prepare(listing)?;
        shards.iter().try_for_each(|shard| download::fetch(client, &self.cache, commit, shard))?;
        if candidates.len() > 1 {
            self.cache.record_default(commit, shards[0])?;
        }
        self.cache.record(listing)?;
        Ok(Located::File(snapshot.join(&shards[0].path)))
    }

    /// Downloads and converts whatever safetensors `listing` has that the cache lacks.
    fn update_converted(
        &self,
        client: &Client,
        listing: &Listing,
        target: Target,
        revision: Revision,
    ) -> Result<Located> {
        let fetch = |name: &str| match listing.file(name) {
            Some(file) => download::fetch(client, &self.cache, &listing.commit, file),
            None => fail!(Hub, "{} lacks {name}, so it cannot be converted", client.repository),
        };
        let snapshot = self.cache.snapshot(&listing.commit);
        let is_converted = self.cache.converted(listing, target).is_file();
        let described: Vec<_> = DESCRIPTION_FILES.iter().filter_map(|f| listing.file(f)).collect();
        if !is_converted {
            let bytes = described.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size));
            convert::memory::threads(self.job.limits, bytes)?;
            self.cache.prepare(listing)?;
            DESCRIPTION_FILES[..2].iter().try_for_each(|name| fetch(name))?;
            described.iter().try_for_each(|file| fetch(&file.path))?;
            // Gigabytes are not worth fetching for a model that would then be refused.
            let gguf = convert::preview(&snapshot, &self.reference.name, target, self.job.limits)?;
            match self.job.purpose {
                Purpose::Describe => return Ok(Located::Remote(gguf)),
                Purpose::Fetch => drop(gguf),
                Purpose::Run(check) => {
                    let spec = ModelSpec::new(gguf)?;
                    // The budget of `pull` is for the conversion, which can take less than a run.
                    if revision == Revision::Cached {
                        check(&spec)?;
                    }
                }
            }
            sys::release_freed_memory();
            match listing.file(SINGLE) {
                Some(_) => fetch(SINGLE)?,
                None => {
                    convert::folder::weight_files(&snapshot)?.iter().try_for_each(|f| fetch(f))?
                }
            }
        }
        self.cache.record(listing)?;
        let path = self.convert(listing, target)?;
        if !is_converted {
            self.job.progress.note(&format!(
                "the safetensors are no longer needed: `nibmul rm hf:{} --keep-conversion` frees them",
                client.repository
            ));
        }
        Ok(Located::File(path))
    }

    fn convert(&self, listing: &Listing, target: Target) -> Result<PathBuf> {
        let (snapshot, out) =
            (self.cache.snapshot(&listing.commit), self.cache.converted(listing, target));
        folder::convert_once(&snapshot, &self.reference.name, &out, target, self.job)?;
        Ok(out)
    }
}
