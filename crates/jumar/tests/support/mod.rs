//! Starts the real binary on loopback and talks to it.

#![allow(dead_code, reason = "each test binary uses its own part of this")]

mod config;
pub mod pki;
pub mod pooling;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use ureq::Agent;
use ureq::http::{HeaderMap, Request};

#[allow(unused_imports, reason = "as above")]
pub use self::config::ConfigFile;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";

/// How long anything may take before it counts as hung. It is no target for speed.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// The binary, out of reach of any variable that would change its settings.
pub fn jumar() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_jumar"));
    let prefixes = [
        "JUMAR_API_KEY",
        "VLLM_",
        "MIES_",
        "MINDIE_",
        "NPU_",
        "ASCEND_",
        "ALLOWED_MEDIA_",
        "OTEL_",
    ];
    for (name, _) in std::env::vars_os() {
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// A port for a test that must name one. It is below those that the system hands out, so nothing
/// else takes it before the server does.
pub fn spare_port() -> u16 {
    static GIVEN: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 500) as u16 * 40;
    let sockets = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    let is_free =
        |port: &u16| !sockets.iter().flatten().any(|s| s.contains(&format!(":{port:04X} ")));
    std::iter::repeat_with(|| first + GIVEN.fetch_add(1, Ordering::Relaxed)).find(is_free).unwrap()
}

/// The folder of a tiny checkpoint in `fixtures/models`.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models").join(name).join("model")
}

/// A copy of a fixture, with members of one of its JSON files replaced.
pub fn variant(name: &str, file: &str, edits: Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let path = folder.path().join(file);
    let original = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    fs::write(path, with(&original, edits).to_string()).unwrap();
    folder
}

/// The object `base`, with the members of `edits` added or replaced.
pub fn with(base: &Value, edits: Value) -> Value {
    let mut members = base.as_object().unwrap().clone();
    members.extend(edits.as_object().unwrap().clone());
    members.into()
}

/// Waits until `found` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The route that `body` is meant for.
pub fn route(body: &Value) -> &'static str {
    if body.get("messages").is_some() { CHAT } else { COMPLETIONS }
}

/// One `jumar serve`, killed when dropped. If the test failed, its log is printed.
pub struct Server {
    /// `host:port`.
    pub address: String,
    process: Child,
    log: NamedTempFile,
}

impl Server {
    /// Unless `flags` say otherwise it takes any free port, and one thread because tests run side
    /// by side.
    pub fn start(model: impl AsRef<OsStr>, flags: &[&str]) -> Self {
        let defaults = [["--port", "0"], ["--threads", "1"]];
        let mut command = jumar();
        command.arg("serve").arg(model);
        command
            .args(defaults.iter().filter(|[flag, _]| !flags.contains(flag)).flatten())
            .args(flags);
        Self::spawn(command)
    }

    /// Runs a command that starts a server, and waits until it listens.
    pub fn spawn(command: Command) -> Self {
        let mut server = Self::launch(command);
        server.address = eventually("the server to listen", || {
            assert_eq!(server.process.try_wait().unwrap(), None, "the server has exited");
            let log = server.log();
            let (_, rest) = log.split_once("listening on http")?.1.split_once("://")?;
            Some(rest.split_once([' ', '\n', '"'])?.0.to_owned())
        });
        server
    }

    /// The same, without waiting. Both of its outputs go to the log.
    pub fn launch(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || fs::File::options().append(true).open(&log).unwrap();
        let process =
            command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn().unwrap();
        Self { address: String::new(), process, log }
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(text, || self.log().contains(text).then_some(()));
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn terminate(&self) {
        let kill = Command::new("sh").arg("-c").arg(format!("kill -TERM {}", self.pid())).status();
        assert!(kill.unwrap().success());
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the server to exit", || self.process.try_wait().unwrap())
    }

    pub fn get(&self, path: &str) -> Reply {
        call(&self.address, "GET", path, &[], b"")
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        call(&self.address, "POST", path, &[], body.to_string().as_bytes())
    }

    /// The same, with an API key.
    pub fn post_as(&self, key: &str, path: &str, body: &Value) -> Reply {
        let headers = [["authorization", &format!("Bearer {key}")]];
        call(&self.address, "POST", path, &headers, body.to_string().as_bytes())
    }

    /// The reply to a chat or a completion, which must succeed.
    #[track_caller]
    pub fn ask(&self, body: &Value) -> Value {
        self.post(route(body), body).ok()
    }

    /// The chunks of a streamed chat or completion, which must succeed.
    #[track_caller]
    pub fn stream(&self, body: &Value) -> Vec<Value> {
        let reply = self.post(route(body), &with(body, serde_json::json!({"stream": true})));
        assert_eq!(reply.status, 200, "{}", reply.body);
        assert_eq!(reply.headers["content-type"], "text/event-stream");
        let events = reply.body.strip_suffix("data: [DONE]\n\n").expect("the stream has no end");
        let data =
            events.split_terminator("\n\n").map(|event| event.strip_prefix("data: ").unwrap());
        let chunks: Vec<Value> = data.map(|data| serde_json::from_str(data).unwrap()).collect();
        assert!(chunks.iter().all(|chunk| chunk.get("error").is_none()), "{events}");
        chunks
    }

    /// A socket on which `bytes` have been sent.
    pub fn send_raw(&self, bytes: impl AsRef<[u8]>) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_write_timeout(Some(TIMEOUT)).unwrap();
        socket.write_all(bytes.as_ref()).unwrap();
        socket
    }

    /// Sends a chat or a completion, and leaves its reply unread. The server closes after it.
    pub fn send(&self, body: &Value) -> TcpStream {
        self.send_with("", body)
    }

    /// The same, with further `headers` that each end in CRLF.
    pub fn send_with(&self, headers: &str, body: &Value) -> TcpStream {
        let (path, body) = (route(body), body.to_string());
        let headers = format!("{headers}connection: close\r\ncontent-length: {}", body.len());
        self.send_raw(format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}"))
    }

    /// The value of the first sample called `name`. Labels that it must have may follow the name, as
    /// in `requests_total status="200"`.
    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let (page, mut words) = (self.get("/metrics").body, name.split(' '));
        let start = format!("{}{{", words.next().unwrap());
        let line = page
            .lines()
            .find(|it| it.starts_with(&start) && words.clone().all(|label| it.contains(label)));
        let line = line.unwrap_or_else(|| panic!("/metrics has no {name}"));
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    #[track_caller]
    pub fn await_metric(&self, name: &str, value: f64) {
        eventually(&format!("{name} to be {value}"), || (self.metric(name) == value).then_some(()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

/// One request on a connection of its own.
pub fn call(address: &str, method: &str, path: &str, headers: &[[&str; 2]], body: &[u8]) -> Reply {
    let config = Agent::config_builder().proxy(None).http_status_as_error(false);
    let agent = config.timeout_global(Some(TIMEOUT)).build().new_agent();
    let request = Request::builder().method(method).uri(format!("http://{address}{path}"));
    let request =
        headers.iter().fold(request, |request, &[name, value]| request.header(name, value));
    let response = match method {
        "POST" => agent.run(request.header("content-type", "application/json").body(body).unwrap()),
        _ => agent.run(request.body(()).unwrap()),
    };
    let (head, mut body) = response.unwrap().into_parts();
    let body = body.with_config().read_to_string().unwrap();
    Reply { status: head.status.as_u16(), headers: head.headers, body }
}

/// The head and the body of the next request to a test's own `listener`, and the socket to answer on.
pub fn receive(listener: &TcpListener) -> (String, Vec<u8>, TcpStream) {
    listener.set_nonblocking(true).unwrap();
    let (socket, _) = eventually("a request", || listener.accept().ok());
    let (mut stream, mut head) = (BufReader::new(socket), String::new());
    while !head.ends_with("\r\n\r\n") {
        assert!(stream.read_line(&mut head).unwrap() > 0);
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    stream.read_exact(&mut body).unwrap();
    (head, body, stream.into_inner())
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Reply {
    /// The body of a 200.
    #[track_caller]
    pub fn ok(&self) -> Value {
        self.json(200)
    }

    /// The `error` object of a reply with this `status`.
    #[track_caller]
    pub fn error(&self, status: u16) -> Value {
        let error = self.json(status)["error"].take();
        assert!(error["message"].is_string() && error["type"].is_string(), "{}", self.body);
        error
    }

    /// The message of a 400 that blames `field`.
    #[track_caller]
    pub fn refused(&self, field: &str) -> String {
        let error = self.error(400);
        let message = error["message"].as_str().unwrap();
        assert!(error["param"] == field && message.contains(field), "not about {field}: {error}");
        message.to_owned()
    }

    #[track_caller]
    fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        assert_eq!(self.headers["content-type"], "application/json");
        serde_json::from_str(&self.body).unwrap()
    }
}
