//! Who may call: the key, the page that sent a request, and the name that it used for us.

use std::net::IpAddr;

use hyper::StatusCode;
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue, ORIGIN};
use hyper::http::uri::Authority;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::failure::{Failure, Result};

pub struct Guard {
    pub api_key: Option<String>,
    pub origins: Vec<String>,
    /// The names allowed besides `localhost`, or `None` to allow all.
    pub hosts: Option<Vec<String>>,
}

impl Guard {
    /// A web page can point a name of its own at loopback, but cannot hide that name from us.
    pub fn check_host(&self, headers: &HeaderMap) -> Result<()> {
        let (Some(allowed), Some(host)) = (&self.hosts, headers.get(HOST)) else { return Ok(()) };
        let is_known = Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let name = authority.host();
            let mut names = allowed.iter().map(String::as_str).chain(["localhost"]);
            let is_local = |address: IpAddr| address.is_loopback() || address.is_unspecified();
            name.trim_matches(['[', ']']).parse().is_ok_and(is_local)
                || names.any(|known| known.eq_ignore_ascii_case(name))
        });
        if is_known { Ok(()) } else { Err(forbidden("host", host)) }
    }

    /// The origin of the page that sent the request, if a page did.
    pub fn check_origin(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
        let Some(origin) = headers.get(ORIGIN) else { return Ok(None) };
        let matches = |allowed: &String| allowed == "*" || origin == allowed.trim_end_matches('/');
        if self.origins.iter().any(matches) {
            Ok(Some(origin.clone()))
        } else {
            Err(forbidden("origin", origin))
        }
    }

    pub fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let Some(key) = &self.api_key else { return Ok(()) };
        let bearer = headers.get(AUTHORIZATION).and_then(|value| {
            let (scheme, token) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
        });
        // Some clients send both, and only one of them is meant for us.
        let mut given =
            bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        // Digests have one length, so the time does not tell the key's.
        if given.any(|given| Sha256::digest(given).ct_eq(&Sha256::digest(key)).into()) {
            return Ok(());
        }
        let message = "the API key is missing or wrong: send it as Authorization: Bearer KEY";
        Err(Failure::new(StatusCode::UNAUTHORIZED, message))
    }
}

fn forbidden(what: &str, value: &HeaderValue) -> Failure {
    let message = format!("the {what} {value:?} is not allowed: see --allow-{what}");
    Failure::new(StatusCode::FORBIDDEN, message)
}
