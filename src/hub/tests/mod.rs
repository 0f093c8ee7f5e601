//! Downloads from a hub on the loopback interface, and models that are already on the disk.

mod faults;
mod headers;
mod local;
mod mock;
mod removal;
mod repositories;

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::convert::test_support::{Recorder, TinyModel, UNLIMITED, assert_refused};
use mock::{Hub, Response};

const MODEL: &str = "hf:owner/repo";

/// Someone with an empty home folder.
struct User {
    home: TempDir,
    settings: Settings,
    limits: Limits,
    progress: Recorder,
}

impl User {
    fn of(hub: &Hub) -> Self {
        let home = TempDir::new().unwrap();
        let mut settings = Settings::new(Some(home.path().into()), |_| None);
        settings.endpoint = hub.url();
        settings.first_retry_delay = Duration::from_millis(1);
        settings.ollama_stores.truncate(1);
        Self { home, settings, limits: UNLIMITED, progress: Recorder::default() }
    }

    fn locate(
        &self,
        model: impl AsRef<OsStr>,
        purpose: Purpose,
        revision: Revision,
    ) -> Result<Located> {
        let job = Job {
            settings: &self.settings,
            purpose,
            limits: &self.limits,
            progress: &self.progress,
        };
        job.locate(model.as_ref(), revision)
    }

    fn resolve(&self, model: impl AsRef<OsStr>) -> Result<PathBuf> {
        self.locate(model, Purpose::Fetch, Revision::Cached).map(Located::into_path)
    }

    fn pull(&self, model: &str) -> Result<PathBuf> {
        self.locate(model, Purpose::Fetch, Revision::Latest).map(Located::into_path)
    }

    fn describe(&self) -> Result<Gguf> {
        match self.locate(MODEL, Purpose::Describe, Revision::Cached)? {
            Located::Remote(gguf) => Ok(gguf),
            Located::File(path) => panic!("{} was downloaded", path.display()),
        }
    }

    /// A path in the repository's folder of the cache.
    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--repo").join(path)
    }

    fn conversions(&self) -> usize {
        let tasks = self.progress.tasks.lock().unwrap();
        tasks.iter().filter(|(label, ..)| label.starts_with("converting")).count()
    }
}

/// Files that hold their own names.
fn named(paths: &[&str]) -> BTreeMap<String, Vec<u8>> {
    paths.iter().map(|&path| (path.into(), path.into())).collect()
}

fn write(path: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}
