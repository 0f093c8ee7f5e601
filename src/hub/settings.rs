//! The environment variables, which mean what they do to Hugging Face's and Ollama's own clients.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Result, fail};

/// In the order in which ureq looks for a proxy.
const PROXY_VARIABLES: [&str; 6] =
    ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub struct Settings {
    /// These are `None` only where there is no home folder.
    pub hub_cache: Option<PathBuf>,
    pub assets_cache: Option<PathBuf>,
    pub token_path: Option<PathBuf>,
    pub token: Option<String>,
    /// With no slash at the end.
    pub endpoint: String,
    pub proxy: Option<ureq::Proxy>,
    /// The variable that should name the proxy and does not. No request is then made.
    pub invalid_proxy: Option<&'static str>,
    pub offline: bool,
    /// How long a request for metadata, and one for a file, may stay silent.
    pub metadata_timeout: Duration,
    pub download_timeout: Duration,
    /// The wait before the first retry; it doubles with each.
    pub first_retry_delay: Duration,
    pub ollama_stores: Vec<PathBuf>,
}

impl Settings {
    pub fn from_env() -> Self {
        let settings = Self::new(std::env::home_dir(), |name| std::env::var_os(name));
        Self { proxy: ureq::Proxy::try_from_env(), ..settings }
    }

    pub fn new(home: Option<PathBuf>, lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| Some(variable(name)?.to_string_lossy().trim().to_owned());
        let flag = |name: &str| {
            text(name).is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase()))
        };
        let path = |name: &str| {
            let path = PathBuf::from(variable(name)?);
            match (path.strip_prefix("~"), &home) {
                (Ok(rest), Some(home)) => Some(home.join(rest)),
                _ => Some(path),
            }
        };
        let timeout = |name: &str| {
            let seconds = text(name).and_then(|text| text.parse().ok()).filter(|&s: &f64| s > 0.0);
            // People write "never" as a huge number, which clocks and sockets cannot all hold.
            Duration::from_secs_f64(seconds.unwrap_or(10.0).clamp(0.001, 86_400.0))
        };
        let under = |folder: &Option<PathBuf>, name: &str| Some(folder.as_ref()?.join(name));

        let user_cache = path("XDG_CACHE_HOME").or(under(&home, ".cache"));
        let hf_home = path("HF_HOME").or(under(&user_cache, "huggingface"));
        let wants_token = !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let token = text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN"));
        let endpoint = text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        // ureq would pass over a proxy that it cannot parse, and connect directly.
        let proxy = PROXY_VARIABLES.into_iter().find_map(|name| Some((name, variable(name)?)));
        let is_proxy =
            |value: &OsString| value.to_str().is_some_and(|text| ureq::Proxy::new(text).is_ok());
        // Linux's installer runs Ollama as a user of its own.
        let service = cfg!(target_os = "linux").then(|| "/usr/share/ollama/.ollama/models".into());
        Self {
            hub_cache: (path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")))
                .or(under(&hf_home, "hub")),
            assets_cache: path("HF_ASSETS_CACHE").or(under(&hf_home, "assets")),
            token_path: path("HF_TOKEN_PATH").or(under(&hf_home, "token")).filter(|_| wants_token),
            token: token.filter(|_| wants_token),
            endpoint: endpoint.trim_end_matches('/').into(),
            proxy: None,
            invalid_proxy: proxy.filter(|(_, value)| !is_proxy(value)).map(|(name, _)| name),
            offline: flag("HF_HUB_OFFLINE"),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            first_retry_delay: Duration::from_millis(500),
            ollama_stores: match path("OLLAMA_MODELS") {
                Some(store) => vec![store],
                None => under(&home, ".ollama/models").into_iter().chain(service).collect(),
            },
        }
    }

    /// The access token. Its file is read only when a request is about to be made.
    pub fn read_token(&self) -> Option<String> {
        let saved = || std::fs::read_to_string(self.token_path.as_ref()?).ok();
        let token = self.token.clone().or_else(saved)?;
        Some(token.trim_start_matches('\u{feff}').trim().to_owned()).filter(|t| !t.is_empty())
    }
}

/// One of the settings' cache folders, which must be known.
pub fn required(folder: &Option<PathBuf>) -> Result<&Path> {
    match folder {
        Some(folder) => Ok(folder),
        None => fail!(Hub, "there is no home folder to keep models in: set HF_HOME"),
    }
}
