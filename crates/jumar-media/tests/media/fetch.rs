//! Downloads, only ever from a loopback server that the test starts.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use jumar_media::{Access, Error, Limits, read};

use crate::assert_refused;

struct Server {
    port: u16,
    connections: Arc<AtomicUsize>,
}

impl Server {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let connections = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&connections);
        thread::spawn(move || {
            for stream in listener.incoming() {
                counter.fetch_add(1, Ordering::SeqCst);
                // The client hangs up on several of these replies.
                stream.and_then(|stream| reply(&stream, port)).ok();
            }
        });
        Self { port, connections }
    }

    fn get(&self, path: &str) -> Result<Vec<u8>, Error> {
        self.get_within(path, &Limits::default())
    }

    fn get_within(&self, path: &str, limits: &Limits) -> Result<Vec<u8>, Error> {
        let access = Access { domains: vec!["127.0.0.1".into()], ..Access::default() };
        read(&format!("http://127.0.0.1:{}{path}", self.port), 1000, &access, limits)
    }

    fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}

fn reply(mut stream: &TcpStream, port: u16) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let mut send = |status: &str, header: &str, body: &str| {
        write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\n{header}\r\n\r\n{body}")
    };
    match request[0].split(' ').nth(1).unwrap() {
        "/a.png" | "/%E5%9B%BE%201.png" => send("200 OK", "Content-Length: 6", "pixels"),
        "/moved" => send("302 Found", "Location: /a.png", ""),
        "/loop" => send("302 Found", "Location: /loop", ""),
        "/unlisted" => send("302 Found", &format!("Location: http://localhost:{port}/a.png"), ""),
        "/declared" => send("200 OK", "Content-Length: 5000000000", ""),
        "/undeclared" => send("200 OK", "Server: test", &"x".repeat(5000)),
        "/short" => send("200 OK", "Content-Length: 600", "pixels"),
        "/drip" => {
            send("200 OK", "Content-Length: 1000", "")?;
            loop {
                stream.write_all(b"x")?;
                thread::sleep(Duration::from_millis(20));
            }
        }
        _ => send("404 Not Found", "Content-Length: 0", ""),
    }
}

#[test]
fn a_listed_host_is_fetched() {
    let server = Server::start();
    for path in ["/a.png", "/moved", "/图 1.png", "/a.png#fragment"] {
        assert_eq!(server.get(path).unwrap(), b"pixels", "{path}");
    }
}

#[test]
fn an_unlisted_private_host_is_never_dialled() {
    let server = Server::start();
    for origin in ["http://127.0.0.1", "HTTPS://127.0.0.1", "http://localhost"] {
        let url = format!("{origin}:{}/a.png", server.port);
        let result = read(&url, 1000, &Access::default(), &Limits::default());
        assert_refused(result, "not allowed by --allowed-media-domains");
    }
    assert_eq!(server.connections(), 0);
}

#[test]
fn a_redirect_is_checked_afresh() {
    let server = Server::start();
    assert_refused(server.get("/unlisted"), "localhost is not allowed");
    assert_eq!(server.connections(), 1);
}

#[test]
fn bad_replies_are_refused() {
    let server = Server::start();
    assert_refused(server.get("/absent"), "HTTP status 404");
    assert_refused(server.get("/loop"), "redirects more than 5 times");
    assert_refused(server.get("/declared"), "has 5,000,000,000 bytes; the limit is 1,000");
    assert_refused(server.get("/undeclared"), "past the limit of 1,000 bytes");
    assert_refused(server.get("/short"), "could not be read");
}

#[test]
fn the_time_limit_covers_a_dripping_body() {
    let limits = Limits { fetch_timeout: Duration::from_millis(300), ..Limits::default() };
    assert_refused(Server::start().get_within("/drip", &limits), "longer than the limit of 300ms");
}

#[test]
fn https_opens_with_a_tls_handshake() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/a.png", listener.local_addr().unwrap());
    let server = thread::spawn(move || {
        let mut first = [0];
        listener.accept().unwrap().0.peek(&mut first).unwrap();
        first
    });
    let access = Access { domains: vec!["127.0.0.1".into()], ..Access::default() };
    assert_refused(read(&url, 1000, &access, &Limits::default()), "could not be read");
    assert_eq!(server.join().unwrap(), [22], "not a handshake record");
}
