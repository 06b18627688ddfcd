//! A hub on the loopback interface, with one model and a choice of faults.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA256, digest};
use serde_json::json;

pub const ID: &str = "team/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Every request gets this status and `X-Error-Code`.
    Refuse(u16, &'static str),
    /// Every connection is closed without an answer.
    HangUp,
    /// Every answer is a login page.
    Portal,
    /// Weights arrive at most this many bytes per request.
    CutEvery(usize),
    /// Weights never get past this byte.
    CutAt(usize),
    IgnoreRanges,
    /// Weights have the right size and the wrong content.
    Corrupt,
    StarredHashes,
}

#[derive(Default)]
pub struct State {
    pub files: Vec<(&'static str, &'static str)>,
    pub fault: Fault,
    /// The head of each request, in lower case.
    pub requests: Vec<String>,
}

pub struct FakeHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl FakeHub {
    pub fn start(files: &[(&'static str, &'static str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { files: files.to_vec(), ..State::default() }));
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                serve(&stream.unwrap(), &mut shared.lock().unwrap());
            }
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn requests_with(&self, text: &str) -> usize {
        self.state().requests.iter().filter(|head| head.contains(text)).count()
    }
}

pub fn sha256(content: &str) -> String {
    digest(&SHA256, content.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn serve(mut stream: &TcpStream, state: &mut State) {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let head = head.join("\n").to_lowercase();
    state.requests.push(head.clone());

    let mut answer = |status: u16, code: &str, body: &str, sent: usize| {
        let (length, body) = (body.len(), &body[..sent.min(body.len())]);
        let headers =
            format!("Content-Length: {length}\r\nX-Error-Code: {code}\r\nConnection: close");
        write!(stream, "HTTP/1.1 {status} \r\n{headers}\r\n\r\n{body}").unwrap();
    };
    let path = head.split(' ').nth(1).unwrap();
    match state.fault {
        Fault::HangUp => {}
        Fault::Refuse(status, code) => answer(status, code, "", 0),
        Fault::Portal => answer(200, "", "<html>", usize::MAX),
        _ if path.contains("/revision/") => {
            answer(200, "", &json!({"sha": COMMIT}).to_string(), usize::MAX);
        }
        _ if path.contains("/tree/") => answer(200, "", &tree(state), usize::MAX),
        fault => {
            let name = path.strip_prefix(&format!("/{ID}/resolve/{COMMIT}/")).unwrap();
            let (_, content) = state.files.iter().find(|file| file.0 == name).unwrap();
            let fault = if name.ends_with(".safetensors") { fault } else { Fault::None };
            let range = head.lines().find_map(|it| it.strip_prefix("range: bytes="));
            let range = range.filter(|_| fault != Fault::IgnoreRanges);
            let from = range.map_or(0, |it| it.trim_end_matches('-').parse().unwrap());
            let (status, body) = (if range.is_some() { 206 } else { 200 }, &content[from..]);
            match fault {
                Fault::CutEvery(bytes) => answer(status, "", body, bytes),
                Fault::CutAt(end) => answer(status, "", body, end - from),
                Fault::Corrupt => answer(status, "", &body.to_uppercase(), usize::MAX),
                _ => answer(status, "", body, usize::MAX),
            }
        }
    }
}

fn tree(state: &State) -> String {
    let entries = state.files.iter().map(|(name, content)| {
        let oid = sha256(content);
        let mut entry =
            json!({"type": "file", "path": name, "size": content.len(), "oid": oid[..40]});
        if name.ends_with(".safetensors") {
            let starred = state.fault == Fault::StarredHashes;
            entry["lfs"] = json!({"oid": if starred { "*".repeat(64) } else { oid }});
        }
        entry
    });
    let folder = json!({"type": "directory", "path": "folder.json", "oid": COMMIT});
    entries.chain([folder]).collect::<serde_json::Value>().to_string()
}
