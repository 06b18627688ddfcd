//! The limits are too large to reach in an end-to-end test, so these run with small ones.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures_util::stream;
use rustls::ServerConfig;
use rustls::server::ResolvesServerCertUsingSni;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::admission::{Capacity, accept};
use super::connections::{Limits, Service};
use super::drain::Drain;
use super::handshake::Acceptor;
use super::*;
use crate::dialect::ErrorFormat;

const BRIEF: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(20);
const FOREVER: Duration = Duration::from_secs(3600);
const LAX: Limits = Limits { handshake: FOREVER, headers: FOREVER, idle: FOREVER, stall: FOREVER };
const ROOMY: Capacity = Capacity { served: 8, waiting: 0, refused: 8 };
const HELLO: &str = "GET / HTTP/1.1\r\nconnection: close\r\n\r\n";

fn at(host: &str, port: u16) -> Endpoint {
    Endpoint { host: Given::new(host.into(), "address"), port: Given::new(port, "port"), tls: None }
}

struct Server {
    address: SocketAddr,
    drain: Drain,
    task: JoinHandle<()>,
    /// Told when a reply to `/endless` is dropped.
    dropped: Arc<Notify>,
}

struct Tell(Arc<Notify>);

impl Drop for Tell {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

impl Server {
    async fn start(limits: Limits, capacity: Capacity) -> Self {
        Self::start_with(None, limits, capacity).await
    }

    async fn start_with(tls: Option<Acceptor>, limits: Limits, capacity: Capacity) -> Self {
        let dropped = Arc::new(Notify::new());
        let told = dropped.clone();
        let endless = async move || {
            let piece = async |tell| Some((Ok::<_, Infallible>(vec![b'x'; 1 << 16]), tell));
            Body::from_stream(stream::unfold(Tell(told), piece))
        };
        let router = Router::new().route("/", get("hello")).route("/endless", get(endless));

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, service) = (
            listener.local_addr().unwrap(),
            Service { router, tls, error_format: ErrorFormat::OpenAi, limits },
        );
        let drain = Drain::default();
        let task = tokio::spawn(accept(listener, service, capacity, drain.clone()));
        Self { address, drain, task, dropped }
    }

    async fn send(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        stream
    }

    async fn ask(&self, request: &str) -> String {
        rest_of(self.send(request).await).await
    }
}

async fn await_hello(stream: &mut TcpStream) {
    let mut reply = Vec::new();
    while !reply.ends_with(b"hello") {
        reply.push(timeout(TIMEOUT, stream.read_u8()).await.unwrap().unwrap());
    }
}

/// All that the server says before it closes the connection.
async fn rest_of(mut stream: TcpStream) -> String {
    let mut reply = String::new();
    timeout(TIMEOUT, stream.read_to_string(&mut reply)).await.unwrap().unwrap();
    reply
}

#[test]
fn equal_addresses_share_a_listener() {
    let purposes = |management, metrics| {
        let inference = Endpoints::single(at("127.0.0.1", 0));
        let endpoints =
            Endpoints { management: at(management, 0), metrics: at(metrics, 0), ..inference };
        let lines = Listeners::open(&endpoints).unwrap().describe();
        lines.iter().map(|line| line.rsplit_once(':').unwrap().0.to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(purposes("localhost", "127.0.0.1"), ["listening on http://127.0.0.1"]);
    // Only Linux gives loopback more than one address.
    if cfg!(target_os = "linux") {
        let side = &purposes("127.0.0.2", "127.0.0.2")[1..];
        assert_eq!(side, ["management and metrics on http://127.0.0.2"]);
        assert_eq!(purposes("127.0.0.1", "127.0.0.2")[1..], ["metrics on http://127.0.0.2"]);
    }
}

#[test]
fn an_address_that_cannot_be_had_is_named_with_its_setting() {
    let single = Endpoints::single(at("127.0.0.1", 0));
    let first = Listeners::open(&single).unwrap();
    let taken = first.address().port();
    let problem = |metrics| {
        Listeners::open(&Endpoints { metrics, ..single.clone() }).unwrap_err().to_string()
    };

    let message =
        problem(Endpoint { port: Given::new(taken, "metricsPort"), ..at("127.0.0.1", 0) });
    assert!(message.starts_with(&format!("metricsPort {taken}: the port is in use")), "{message}");
    assert_eq!(problem(at("192.0.2.1", 0)), "address 192.0.2.1: this machine has no such address");
}

#[test]
fn links_beyond_the_plan_wait() {
    let capacity = |max_links, tls| {
        let Capacity { served, waiting, .. } = Capacity::new(1200, 64, max_links, tls);
        (served, waiting)
    };
    assert_eq!([capacity(None, false), capacity(None, true)], [(1200, 0), (800, 0)]);
    assert_eq!(
        [capacity(Some(1000), false), capacity(Some(1000), true)],
        [(1000, 2000), (800, 2200)]
    );
}

#[tokio::test]
async fn those_who_wait_are_served_in_turn() {
    let server = Server::start(LAX, Capacity::new(8, 8, Some(1), false)).await;
    let mut holder = server.send("").await;
    let waiting = [server.send(HELLO).await, server.send(HELLO).await];
    assert!(server.ask(HELLO).await.contains("3 connections are open"));
    assert!(waiting[0].try_read(&mut [0]).is_err(), "it was served beside the first");

    // It would keep its connection, but others are waiting.
    holder.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    assert!(rest_of(holder).await.contains("connection: close"));
    for stream in waiting {
        assert!(rest_of(stream).await.ends_with("hello"));
    }
}

#[tokio::test]
async fn an_idle_connection_makes_way_only_when_another_waits() {
    let server =
        Server::start(Limits { idle: BRIEF, ..LAX }, Capacity::new(8, 8, Some(1), false)).await;
    let mut idler = server.send("GET / HTTP/1.1\r\n\r\n").await;
    await_hello(&mut idler).await;
    tokio::time::sleep(3 * BRIEF).await;
    idler.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    await_hello(&mut idler).await;

    let (heard, next) = tokio::join!(rest_of(idler), server.ask(HELLO));
    assert!(heard.is_empty() && next.ends_with("hello"), "{heard}{next}");
}

#[tokio::test]
async fn a_connection_beyond_the_limit_is_told_to_retry() {
    let server = Server::start(LAX, Capacity { served: 1, ..ROOMY }).await;
    let holder = server.send("").await;
    let reply = server.ask(HELLO).await;
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains("retry-after: 1"), "{reply}");
    assert!(reply.contains(r#"{"error":{"message":"1 connections are open"#), "{reply}");

    drop(holder);
    let served = async { while !server.ask(HELLO).await.ends_with("hello") {} };
    timeout(TIMEOUT, served).await.expect("the place was not given back");
}

#[tokio::test]
async fn unfinished_headers_and_idle_connections_are_closed() {
    let server = Server::start(Limits { headers: BRIEF, ..LAX }, ROOMY).await;
    assert_eq!(server.ask("GET / HTTP/1.1\r\nhost: a").await, "");
    assert!(server.ask("GET / HTTP/1.1\r\n\r\n").await.ends_with("hello"));
}

#[tokio::test]
async fn a_handshake_that_is_not_finished_gives_up_its_place() {
    #[allow(deprecated, reason = "it is the provider that the server has")]
    let config =
        ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls = Acceptor::new(config.with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new())));
    let capacity = Capacity { served: 1, waiting: 1, refused: 0 };
    let server = Server::start_with(Some(tls), Limits { handshake: BRIEF, ..LAX }, capacity).await;
    for stream in [server.send("").await, server.send("").await] {
        assert_eq!(rest_of(stream).await, "");
    }
}

#[test]
fn cors_that_could_not_mean_what_it_says_is_refused() {
    let problem = |origin: &str, credentials| {
        let (origins, any) = (vec![origin.into()], vec!["*".to_owned()]);
        let cors = Cors { origins, methods: any.clone(), headers: any, credentials };
        cors.layer().err().map(|error| error.to_string())
    };
    for origin in ["app.example", "https://app.example/chat", "https://*.example", "null", ""] {
        let message = problem(origin, false).unwrap();
        assert!(message.starts_with(&format!("--allowed-origins {origin}: an origin is")));
    }
    assert!(problem("*", true).unwrap().ends_with("name the origins"));
    assert_eq!([problem("*", false), problem("http://[::1]:3000", true)], [None, None]);
}

#[tokio::test]
async fn a_reader_that_accepts_nothing_loses_its_reply() {
    let server = Server::start(Limits { stall: BRIEF, ..LAX }, ROOMY).await;
    let _reader = server.send("GET /endless HTTP/1.1\r\n\r\n").await;
    timeout(TIMEOUT, server.dropped.notified()).await.expect("the reply is still held");
}

#[tokio::test]
async fn draining_gives_up_on_a_reply_that_never_ends() {
    let server = Server::start(LAX, ROOMY).await;
    let mut reader = server.send("GET /endless HTTP/1.1\r\n\r\n").await;
    reader.read_u8().await.unwrap();
    timeout(TIMEOUT, server.drain.run(BRIEF)).await.expect("still draining");
    server.task.abort();
    timeout(TIMEOUT, server.dropped.notified()).await.expect("the reply is still held");
}

#[tokio::test]
async fn draining_serves_latecomers_and_does_not_wait_for_them() {
    let server = Server::start(LAX, ROOMY).await;
    let mut reader = server.send("GET /endless HTTP/1.1\r\n\r\n").await;
    reader.read_u8().await.unwrap();
    let latecomer = async {
        let mut stream = server.send("GET / HTTP/1.1\r\n\r\n").await;
        await_hello(&mut stream).await;
        drop(reader);
        stream
    };
    let (drained, _open) = tokio::join!(timeout(TIMEOUT, server.drain.run(FOREVER)), latecomer);
    drained.expect("it waited for the latecomer");
}
