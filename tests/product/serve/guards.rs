//! Who may call, and for how long they may stay silent.

use std::io::{Read, Write};

use super::client::{Reply, Server};
use super::refusals::assert_refused;
use super::{OTHER_ROUTES, ROUTES};
use crate::models::model;
use crate::program::Fixture;

#[test]
fn a_key_is_needed_for_all_but_health() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "--api-key secret");
    assert_eq!(server.call("GET /health", "", "").status, 200);
    for line in ["GET /props", "GET /metrics", "GET /api/tags", "POST /tokenize"] {
        let status = |headers| server.call(line, headers, "{}").status;
        let wrong = ["", "Authorization: Bearer secre\r\n", "Authorization: secret\r\n"];
        assert_eq!(wrong.map(status), [401; 3], "{line}");
        assert_eq!(
            ["Authorization: Bearer secret\r\n", "X-Api-Key: secret\r\n"].map(status),
            [200; 2]
        );
    }
}

#[test]
fn other_names_and_origins_are_refused_unless_allowed() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "--allow-origin http://app.test --allow-host proxy.test");
    let call = |line, header: &str| server.call(line, &format!("{header}\r\n"), "");
    for (host, status) in [
        ("127.0.0.1:1", 200),
        ("[::1]:8080", 200),
        ("LOCALHOST", 200),
        ("proxy.test:443", 200),
        ("other.test", 403),
        ("localhost.other.test", 403),
    ] {
        assert_eq!(call("GET /health", &format!("Host: {host}")).status, status, "{host}");
    }
    for line in ["GET /props", "OPTIONS /completion"] {
        let (ours, other) =
            (call(line, "Origin: http://app.test"), call(line, "Origin: http://other.test"));
        assert!(ours.ok().headers.contains("access-control-allow-origin: http://app.test"));
        assert!(other.status == 403 && !other.headers.contains("access-control"));
    }
}

#[test]
fn a_silent_client_is_dropped() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "--timeout 1");
    let (mut idle, mut slow) = (server.connect(), server.connect());
    slow.write_all(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        .unwrap();
    assert_eq!(Reply::read(slow).status, 408);
    idle.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn every_route_is_guarded_and_refuses_in_its_own_shape() {
    let fixture = Fixture::new(&model("llama"));
    let server = Server::start(&fixture, "--api-key secret");
    for route in ROUTES.into_iter().chain(OTHER_ROUTES) {
        let post = |headers: &str| server.call(&format!("POST {route}"), headers, "[]");
        let key = "X-Api-Key: secret\r\n";
        assert_refused(route, post("X-Api-Key: wrong\r\n"), 401, "API key");
        assert_refused(route, post(&format!("{key}Host: other.test\r\n")), 403, "host");
        assert_refused(route, post(&format!("{key}Origin: http://other.test\r\n")), 403, "origin");
        let both = format!("{key}Authorization: Bearer for-another-service\r\n");
        assert_refused(route, post(&both), 400, "JSON object");
    }
}
