//! A hub on the loopback interface, and someone with an empty cache.

use crate::gguf::File;
use crate::mock::Hub;
use crate::models::model;
use crate::program::Fixture;

pub struct Scene {
    pub hub: Hub,
    pub user: Fixture,
}

impl Scene {
    pub fn new() -> Self {
        Self::with(&[("m.gguf", model("llama"))])
    }

    pub fn with(files: &[(impl AsRef<str>, File)]) -> Self {
        let mut user = Fixture::new(&File::default());
        user.model = "hf:owner/repo".into();
        let hub = Hub::new(
            files.iter().map(|(name, file)| (name.as_ref().into(), file.bytes())).collect(),
        );
        let mut variables =
            vec![("HF_ENDPOINT", hub.url().into()), ("HF_HUB_CACHE", user.path("cache").into())];
        variables.extend([
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1".into()),
            ("HF_HUB_OFFLINE", "0".into()),
            ("HF_HUB_DOWNLOAD_TIMEOUT", "600".into()),
            ("NO_PROXY", "127.0.0.1".into()),
            ("no_proxy", "127.0.0.1".into()),
        ]);
        user.variables = variables;
        Self { hub, user }
    }
}
