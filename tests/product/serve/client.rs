//! A server in a process of its own, and just enough HTTP to call it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr};

use serde_json::Value;

use crate::program::Fixture;

pub struct Server {
    pub child: Child,
    stderr: BufReader<ChildStderr>,
    address: String,
}

pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub headers: String,
    pub text: String,
}

impl Server {
    pub fn start(fixture: &Fixture, flags: &str) -> Self {
        Self::spawn(fixture.command(&format!("serve --port 0 -t 1 {flags}")))
    }

    pub fn spawn(mut command: std::process::Command) -> Self {
        let mut child = command.env_remove("NIBMUL_API_KEY").spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let (mut server, mut line) =
            (Self { child, stderr, address: String::new() }, String::new());
        while server.stderr.read_line(&mut line).unwrap() > 0
            && ["warning: ", "weights: "].iter().any(|it| line.starts_with(it))
        {
            line.clear();
        }
        let rest = line.strip_prefix("listening on http://").unwrap_or_else(|| panic!("{line}"));
        server.address = rest.split(' ').next().unwrap().into();
        server
    }

    /// Waits for the next line of the log, and returns it without its time.
    pub fn log_line(&mut self) -> String {
        let mut line = String::new();
        self.stderr.read_line(&mut line).unwrap();
        line.trim_end().split_once(' ').unwrap().1.into()
    }

    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(&self.address).unwrap()
    }

    /// `line` is a method and a path, and each of `headers` ends with CRLF.
    pub fn send(&self, line: &str, headers: &str, body: &str) -> TcpStream {
        let host = if headers.contains("Host:") { "" } else { "Host: localhost\r\n" };
        let head = format!("{host}{headers}Connection: close\r\nContent-Length: {}", body.len());
        let mut stream = self.connect();
        stream.write_all(format!("{line} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes()).unwrap();
        stream
    }

    pub fn call(&self, line: &str, headers: &str, body: &str) -> Reply {
        Reply::read(self.send(line, headers, body))
    }

    pub fn try_post(&self, path: &str, body: &Value) -> Reply {
        self.call(&format!("POST {path}"), "", &body.to_string())
    }

    pub fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), "", "").ok().json()
    }

    pub fn post(&self, path: &str, body: &Value) -> Value {
        self.try_post(path, body).ok().json()
    }

    /// The events of the same request when it is streamed.
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let mut body = body.clone();
        body["stream"] = true.into();
        let Reply { headers, text, .. } = self.try_post(path, &body).ok();
        let parse = |event: &str| serde_json::from_str(event).unwrap();
        if path.starts_with("/api") {
            assert!(headers.contains("application/x-ndjson") && text.ends_with('\n'));
            return text.lines().map(parse).collect();
        }
        assert!(headers.contains("text/event-stream"));
        let is_named = matches!(path, "/v1/responses" | "/v1/messages");
        let end =
            if path.starts_with("/v1") && !is_named { "\n\ndata: [DONE]\n\n" } else { "\n\n" };
        let events = text.strip_suffix(end).unwrap().split("\n\n").filter(|&event| event != ":");
        let read = |event: &str| {
            let (head, data) = event.split_once("data: ").unwrap();
            let data: Value = parse(data);
            let name = data["type"].as_str().filter(|_| is_named);
            assert_eq!(head, name.map_or(String::new(), |name| format!("event: {name}\n")));
            data
        };
        events.map(read).collect()
    }

    pub fn metric(&self, name: &str) -> u64 {
        let text = self.call("GET /metrics", "", "").ok().text;
        text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
    }

    pub fn wait_for(&self, name: &str, value: u64) {
        while self.metric(name) != value {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Reply {
    /// Every chunk must be valid UTF-8 by itself.
    pub fn read(stream: TcpStream) -> Self {
        let (mut reader, mut headers, mut text) =
            (BufReader::new(stream), String::new(), String::new());
        while !headers.ends_with("\r\n\r\n") {
            assert_ne!(reader.read_line(&mut headers).unwrap(), 0, "no reply");
        }
        headers.make_ascii_lowercase();
        while headers.contains("transfer-encoding: chunked") {
            let mut size = String::new();
            reader.read_line(&mut size).unwrap();
            let size = u64::from_str_radix(size.trim(), 16).unwrap();
            reader.by_ref().take(size).read_to_string(&mut text).unwrap();
            reader.read_exact(&mut [0; 2]).unwrap();
            if size == 0 {
                break;
            }
        }
        reader.read_to_string(&mut text).unwrap();
        Self { status: headers[9..12].parse().unwrap(), headers, text }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 200, "{}", self.text);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }
}
