//! The page for a browser, and the live figures that it shows.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{self, HeaderMap, HeaderValue};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::Server;
use super::metrics::Status;
use super::reply::{self, Response};
use crate::sys;
use crate::weights::cache::{Expert, Place};

const PAGE: &str = include_str!("page.html");

/// Whether the client is a browser that wants a page.
pub fn is_wanted(headers: &HeaderMap) -> bool {
    let accepted = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    accepted.is_some_and(|kinds| kinds.contains("text/html"))
}

/// The policy lets only the page's own script run, and lets that reach only this server.
pub fn response() -> Response {
    let script = PAGE.split_once("<script>").and_then(|(_, rest)| rest.split_once("</script>"));
    // A browser hashes the script with LF line ends, whichever a checkout has.
    let script = script.expect("the page has a script").0.replace("\r\n", "\n");
    let policy = format!(
        "default-src 'none'; script-src 'sha256-{}'; style-src 'unsafe-inline'; img-src data:; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
        STANDARD.encode(Sha256::digest(script))
    );
    let mut response = reply::html(PAGE);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, policy.try_into().expect("it is ASCII"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub fn status(server: &Server) -> Value {
    let (status, plan) = (server.status().clone(), &server.plan);
    let parts = plan.host.parts().filter(|&(_, bytes)| bytes > 0);
    json!({
        "model": server.about.name,
        "device": plan.device_name(),
        "context": plan.workload.context,
        "loaded": status.loaded,
        "running": status.running,
        "waiting": status.waiting,
        "decoded_tokens": status.decoded,
        "decoding_seconds": status.decoding_time.as_secs_f64(),
        "rss_bytes": sys::resident_bytes_of(std::process::id()),
        "peak_rss_bytes": sys::peak_resident_bytes(),
        "budget_bytes": plan.budget,
        "plan": Map::from_iter(parts.map(|(part, bytes)| (part.name().into(), bytes.into()))),
        "gpu": plan.gpu.as_ref().map(|gpu| {
            json!({"planned_bytes": gpu.account.total(), "budget_bytes": gpu.budget})
        }),
        "experts": (!server.experts.is_empty()).then_some(status.experts),
        "expert_map": expert_map(server, &status),
    })
}

/// A string for each layer, with a letter for each expert.
fn expert_map(server: &Server, status: &Status) -> Vec<String> {
    let gpu_has_all = server.plan.gpu.as_ref().is_some_and(|gpu| gpu.slots.is_none());
    let letter = |expert| match status.expert_map.place_of(expert) {
        _ if !status.loaded => 'd',
        _ if gpu_has_all => 'g',
        Place::Gpu => 'g',
        Place::Ram => 'r',
        Place::Disk => 'd',
    };
    let row = |(layer, &count)| (0..count).map(|index| letter(Expert { layer, index })).collect();
    server.experts.iter().enumerate().map(row).collect()
}
