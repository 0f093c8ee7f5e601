//! HTTP requests to the hub: redirects, the token, retries, and what a refusal means.

use std::time::Duration;

use serde::de::DeserializeOwned;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::Job;
use crate::error::{Error, Result, fail};

const MAX_REDIRECTS: u32 = 10;
const MAX_JSON_BYTES: u64 = 16 << 20;
/// The hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(301);
pub const ATTEMPTS: u32 = 5;

/// Why a request failed.
pub enum Fault {
    /// The hub is unreachable or busy, so a later attempt may succeed.
    Passing {
        problem: String,
        retry_after: Duration,
    },
    Final(Error),
}

impl Fault {
    pub fn passing(problem: impl ToString) -> Self {
        Self::Passing { problem: problem.to_string(), retry_after: Duration::ZERO }
    }

    pub fn hub(message: String) -> Self {
        Self::Final(Error::Hub(message))
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// A connection to one repository.
pub struct Client<'a> {
    pub job: Job<'a>,
    pub repository: String,
    agent: Agent,
    token: Option<String>,
}

impl<'a> Client<'a> {
    pub fn new(repository: String, job: Job<'a>) -> Result<Self> {
        if let Some(variable) = job.settings.invalid_proxy {
            fail!(
                Hub,
                "{variable} is not a proxy's address, such as http://HOST:PORT or \
                 socks5://HOST:PORT: correct it, or unset it to connect directly"
            );
        }
        let agent = Agent::config_builder()
            .http_status_as_error(false)
            // `get` follows them, to decide where the token goes.
            .max_redirects(0)
            .proxy(job.settings.proxy.clone())
            .user_agent(concat!("nibmul/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls())
            .build()
            .new_agent();
        Ok(Self { job, repository, agent, token: job.settings.read_token() })
    }

    pub fn file_url(&self, commit: &str, path: &str) -> String {
        let (endpoint, repository) = (&self.job.settings.endpoint, &self.repository);
        format!("{endpoint}/{repository}/resolve/{commit}/{}", escape(path))
    }

    /// Calls `request` until it succeeds, fails for good, or has failed `attempts` times.
    pub fn retry<T>(
        &self,
        attempts: u32,
        mut request: impl FnMut() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut delay = self.job.settings.first_retry_delay;
        for _ in 1..attempts {
            let (problem, retry_after) = match request() {
                Err(Fault::Passing { problem, retry_after }) => (problem, retry_after),
                outcome => return outcome,
            };
            let wait = delay.max(retry_after);
            self.job.progress.note(&format!("{problem}; trying again in {wait:.1?}"));
            std::thread::sleep(wait);
            delay *= 2;
        }
        request()
    }

    /// What to tell the user when `fault` is the last word.
    pub fn give_up(&self, fault: Fault) -> Error {
        let proxy = self.job.settings.proxy.as_ref();
        let or_proxy =
            proxy.map(|proxy| format!(" and the proxy at {}:{},", proxy.host(), proxy.port()));
        match fault {
            Fault::Final(error) => error,
            Fault::Passing { problem, .. } => Error::Hub(format!(
                "cannot download {} from {}: {problem}; check the connection{} and try again",
                self.repository,
                self.job.settings.endpoint,
                or_proxy.unwrap_or_default()
            )),
        }
    }

    /// The parsed answer, and the address of its next page if it has one.
    pub fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>), Fault> {
        let response = self.get(url, None, self.job.settings.metadata_timeout)?;
        let next = header(&response, "link").and_then(|links| {
            let next = links.split(',').find(|link| link.contains("rel=\"next\""))?;
            Some(join(url, next.split_once('<')?.1.split_once('>')?.0))
        });
        let body = response.into_body().into_with_config().limit(MAX_JSON_BYTES).reader();
        match serde_json::from_reader(std::io::BufReader::new(body)) {
            Ok(value) => Ok((value, next)),
            // A captive portal's page counts as no connection.
            Err(problem) => Err(Fault::passing(format!("the answer is unreadable ({problem})"))),
        }
    }

    /// Asks for a file from `start` to `end`, or to its own end. There is a range even for the
    /// whole file, because without one the hub refuses a very large file.
    pub fn get_range(
        &self,
        url: &str,
        start: u64,
        end: Option<u64>,
    ) -> Result<Response<Body>, Fault> {
        let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
        self.get(url, Some(&format!("bytes={start}-{last}")), self.job.settings.download_timeout)
    }

    /// The answer has the status 200, 206 or 416.
    fn get(
        &self,
        url: &str,
        range: Option<&str>,
        timeout: Duration,
    ) -> Result<Response<Body>, Fault> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = (self.agent.get(&url).config())
                .timeout_resolve(Some(timeout))
                .timeout_connect(Some(timeout))
                .timeout_per_read(Some(timeout))
                .timeout_per_write(Some(timeout))
                .build();
            let is_hub = origin(&url) == origin(&self.job.settings.endpoint);
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("Range", range);
            }
            let response = request.call().map_err(|error| match error {
                ureq::Error::Http(_) | ureq::Error::BadUri(_) => Fault::hub(format!(
                    "cannot form a request ({error}): check HF_ENDPOINT and HF_TOKEN"
                )),
                _ => Fault::passing(error),
            })?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206 | 416, _) => return Ok(response),
                (301..=303 | 307 | 308, Some(location)) => url = join(&url, location),
                _ => return Err(self.refusal(&response, is_hub)),
            }
        }
        Err(Fault::hub(format!("the hub redirects {} in circles", self.repository)))
    }

    fn refusal(&self, response: &Response<Body>, is_hub: bool) -> Fault {
        let (status, repository) = (response.status(), &self.repository);
        let page = format!("{}/{repository}", self.job.settings.endpoint);
        let meaning = match (status.as_u16(), header(response, "x-error-code")) {
            (408 | 429 | 500.., _) => {
                let retry_after =
                    wait_asked(header(response, "retry-after"), header(response, "ratelimit"));
                return Fault::Passing {
                    problem: format!("the hub answered {status}"),
                    retry_after,
                };
            }
            // A signed address has probably expired, and the hub will give a new one.
            _ if !is_hub => return Fault::passing(format!("the file server answered {status}")),
            (_, Some("GatedRepo")) => {
                format!("it is gated; accept its terms at {page}, and set HF_TOKEN to your token")
            }
            (401, _) if self.token.is_some() => {
                "it does not exist, or your token is not valid; check the name and HF_TOKEN".into()
            }
            (401, _) => "it does not exist, or is private; check the name, or set HF_TOKEN".into(),
            (403, _) => format!(
                "access is denied; see {page}, and check that HF_TOKEN and your network allow it"
            ),
            (404, Some("RevisionNotFound")) => "it has no branch called main".into(),
            (404, Some("EntryNotFound")) => "a file that it lists is gone; try again".into(),
            (404, _) => "there is no such repository; check the name".into(),
            _ => "that is not an answer of a Hugging Face hub; check HF_ENDPOINT".into(),
        };
        Fault::hub(format!("the hub answered {status} for {repository}: {meaning}"))
    }
}

/// The wait that the headers `Retry-After` and `RateLimit` ask for. The second lists quotas as
/// `"api";r=0;t=55`: the requests that remain, and the seconds until there are more.
pub fn wait_asked(retry_after: Option<&str>, rate_limit: Option<&str>) -> Duration {
    let until_reset = |quota: &str| {
        let number =
            |name| quota.split(';').find_map(|part| part.trim().strip_prefix(name)?.parse().ok());
        // The seconds are rounded down.
        number("t=")
            .filter(|_| number("r=") == Some(0))
            .map(|seconds: u64| seconds.saturating_add(1))
    };
    let resets = rate_limit.unwrap_or_default().split(',').filter_map(until_reset);
    let seconds = resets.chain(retry_after.and_then(|text| text.parse().ok())).max();
    Duration::from_secs(seconds.unwrap_or(0)).min(LONGEST_WAIT)
}

/// Whether `response` is a part of a file, from byte `start` on.
pub fn starts_at(response: &Response<Body>, start: u64) -> bool {
    let range = header(response, "content-range").unwrap_or_default();
    response.status() == 206 && range.starts_with(&format!("bytes {start}-"))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?).to_lowercase())
}

/// The address that `location` stands for in an answer from `base`.
fn join(base: &str, location: &str) -> String {
    if location.starts_with("//") {
        format!("{}:{location}", base.split(':').next().unwrap_or_default())
    } else if location.starts_with('/') {
        origin(base).unwrap_or_default() + location
    } else if origin(location).is_some() {
        location.into()
    } else {
        let path = base.split('?').next().unwrap_or_default();
        format!("{}/{location}", path.rsplit_once('/').map_or(path, |(folder, _)| folder))
    }
}

/// A file's path as part of an address.
fn escape(path: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'~' | b'/' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    path.bytes().map(escape).collect()
}

/// `ring` builds in a fraction of the time that rustls's default provider takes.
#[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
fn tls() -> TlsConfig {
    let provider = std::sync::Arc::new(rustls::crypto::ring::default_provider());
    TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider)
        .build()
}
