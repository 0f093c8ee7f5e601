//! A hub with the one repository `owner/repo`, whose answers a test can spoil.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

const FILES_PER_PAGE: usize = 3;

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    pub range_start: Option<usize>,
    /// The last byte that is wanted. Only the reader of headers names one.
    pub range_last: Option<usize>,
    pub authorization: Option<String>,
}

impl Request {
    pub fn is_download(&self) -> bool {
        self.path.contains("/resolve/") && self.range_last.is_none()
    }
}

#[derive(Default)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Sends only so much of the body, and then closes or falls silent.
    pub cut_at: Option<usize>,
    pub stalls: bool,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, body: body.into(), ..Self::default() }
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

type Fault = Box<dyn FnMut(&Request, &mut Response) + Send>;

#[derive(Default)]
struct State {
    files: BTreeMap<String, Vec<u8>>,
    requests: Vec<Request>,
    fault: Option<Fault>,
    is_closed: bool,
}

pub struct Hub {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn new(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let hub = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                if state.lock().unwrap().is_closed {
                    break;
                }
                let state = state.clone();
                thread::spawn(move || serve(stream, &state));
            }
        });
        hub
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn commit(&self) -> String {
        self.state.lock().unwrap().commit()
    }

    /// Makes a new commit.
    pub fn upload(&self, path: &str, contents: impl Into<Vec<u8>>) {
        self.state.lock().unwrap().files.insert(path.into(), contents.into());
    }

    /// From now on `fault` may change each answer.
    pub fn spoil(&self, fault: impl FnMut(&Request, &mut Response) + Send + 'static) {
        self.state.lock().unwrap().fault = Some(Box::new(fault));
    }

    pub fn spoil_downloads(&self, times: usize, fault: impl Fn(&mut Response) + Send + 'static) {
        let mut left = 0..times;
        self.spoil(move |request, response| {
            if request.is_download() && left.next().is_some() {
                fault(response);
            }
        });
    }

    /// The requests since the last call of this or of `downloads`.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    pub fn downloads(&self) -> Vec<Request> {
        self.requests().into_iter().filter(Request::is_download).collect()
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        if let Ok(mut state) = self.state.lock() {
            state.is_closed = true;
        }
        // Wakes the listener.
        let _ = TcpStream::connect(self.address);
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn git_hash(bytes: &[u8]) -> String {
    format!("{:x}", Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()))
}

impl State {
    fn commit(&self) -> String {
        let lines = self.files.iter().map(|(path, bytes)| git_hash(bytes) + path);
        git_hash(lines.collect::<String>().as_bytes())
    }

    fn answer(&self, request: &Request) -> Response {
        let commit = self.commit();
        let tree = format!("/api/models/owner/repo/tree/{commit}?recursive=true");
        if request.path == "/api/models/owner/repo/revision/main" {
            return Response::new(200, json!({"sha": commit}).to_string());
        }
        if let Some(page) = request.path.strip_prefix(&tree) {
            let start = page.strip_prefix("&cursor=").map_or(0, |start| start.parse().unwrap());
            let (response, next) = (self.tree_page(start), start + FILES_PER_PAGE);
            let link = format!("<{tree}&cursor={next}>; rel=\"next\"");
            return if next < self.files.len() { response.header("Link", link) } else { response };
        }
        let path = request.path.strip_prefix(&format!("/owner/repo/resolve/{commit}/"));
        let path = path.map(|path| path.replace("%20", " ").replace("%23", "#"));
        match (path.and_then(|path| self.files.get(&path)), request.range_start) {
            (None, _) => Response::new(404, ""),
            // The real hub does this only for very large files.
            (Some(_), None) => Response::new(400, ""),
            (Some(bytes), Some(start)) if start >= bytes.len() => Response::new(416, ""),
            (Some(bytes), Some(start)) => {
                let last = request.range_last.unwrap_or(usize::MAX).min(bytes.len() - 1);
                let range = format!("bytes {start}-{last}/{}", bytes.len());
                Response::new(206, &bytes[start..=last]).header("Content-Range", range)
            }
        }
    }

    fn tree_page(&self, start: usize) -> Response {
        let entries = self.files.iter().skip(start).take(FILES_PER_PAGE).map(|(path, bytes)| {
            let size = bytes.len();
            let (oid, lfs) = match path.ends_with(".json") {
                true => (git_hash(bytes), None),
                false => (git_hash(b"a pointer"), Some(json!({"oid": sha256(bytes)}))),
            };
            json!({"type": "file", "path": path, "size": size, "oid": oid, "lfs": lfs})
        });
        Response::new(200, serde_json::Value::from_iter(entries).to_string())
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = lines.first().and_then(|line| line.split(' ').nth(1)) else { return };
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let range = header("range: bytes=").map(|range| range.split_once('-').unwrap());
    let request = Request {
        path: path.into(),
        range_start: range.map(|range| range.0.parse().unwrap()),
        range_last: range.and_then(|range| range.1.parse().ok()),
        authorization: header("authorization: ").map(Into::into),
    };
    let mut state = state.lock().unwrap();
    let mut response = state.answer(&request);
    if let Some(fault) = &mut state.fault {
        fault(&request, &mut response);
    }
    state.requests.push(request);
    drop(state);

    let Response { status, headers, body, cut_at, stalls } = response;
    let mut head = format!("HTTP/1.1 {status} -\r\nConnection: close\r\n");
    for (name, value) in headers.into_iter().chain([("Content-Length", body.len().to_string())]) {
        head += &format!("{name}: {value}\r\n");
    }
    let sent = &body[..cut_at.unwrap_or(usize::MAX).min(body.len())];
    let _ = stream.write_all(&[head.as_bytes(), b"\r\n", sent].concat());
    if stalls {
        let _ = stream.read(&mut [0]);
    }
}
