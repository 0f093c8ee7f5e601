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
        if self.origins.iter().any(matches) || self.is_own_page(origin, headers) {
            Ok(Some(origin.clone()))
        } else {
            Err(forbidden("origin", origin))
        }
    }

    /// Another site can also be same-origin, by pointing its name at us. So the name must be one
    /// that `check_host` has passed or that no site can own, unless a key keeps such a site out.
    fn is_own_page(&self, origin: &HeaderValue, headers: &HeaderMap) -> bool {
        let Some(host) = headers.get(HOST).and_then(|host| host.to_str().ok()) else {
            return false;
        };
        let is_same =
            ["http", "https"].iter().any(|scheme| *origin == format!("{scheme}://{host}"));
        let has_no_owner = host.parse::<Authority>().is_ok_and(|authority| {
            let name = authority.host().trim_matches(['[', ']']);
            name == "localhost" || name.parse::<IpAddr>().is_ok()
        });
        is_same && (has_no_owner || self.hosts.is_some() || self.api_key.is_some())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_an_open_address_a_name_is_our_own_origin_only_behind_a_key() {
        let passes = |api_key: Option<&str>, host: &str| {
            let guard = Guard { api_key: api_key.map(Into::into), origins: vec![], hosts: None };
            let headers = [(HOST, host.into()), (ORIGIN, format!("http://{host}"))];
            let headers = headers.map(|(name, value)| (name, value.parse().unwrap()));
            guard.check_origin(&HeaderMap::from_iter(headers)).is_ok()
        };
        assert!(passes(None, "192.0.2.1:8080") && passes(None, "[2001:db8::1]:8080"));
        assert!(!passes(None, "other.test:8080") && passes(Some("key"), "other.test:8080"));
    }
}
