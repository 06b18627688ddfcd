//! The limits are too large to reach in an end-to-end test, so these run with small ones.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures_util::stream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::*;

const BRIEF: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(20);
const FOREVER: Duration = Duration::from_secs(3600);
const LAX: Limits = Limits { connections: 8, headers: FOREVER, stall: FOREVER, drain: FOREVER };

fn ports(port: u16, management_port: u16, metrics_port: u16) -> Addresses {
    Addresses { host: "127.0.0.1".into(), port, management_port, metrics_port }
}

struct Server {
    address: SocketAddr,
    stop: oneshot::Sender<()>,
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
    fn start(limits: Limits) -> Self {
        let dropped = Arc::new(Notify::new());
        let told = dropped.clone();
        let endless = async move || {
            let piece = async |tell| Some((Ok::<_, Infallible>(vec![b'x'; 1 << 16]), tell));
            Body::from_stream(stream::unfold(Tell(told), piece))
        };
        let router = Router::new().route("/", get("hello")).route("/endless", get(endless));

        let listeners = Listeners::bind(&ports(0, 0, 0)).unwrap();
        let address = listeners.address();
        let (listener, _) = listeners.register().unwrap().remove(0);
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(accept(listener, router, limits, async { _ = stopped.await }));
        Self { address, stop, task, dropped }
    }

    async fn send(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        stream
    }

    /// All that the server says before it closes the connection.
    async fn ask(&self, request: &str) -> String {
        let (mut stream, mut reply) = (self.send(request).await, String::new());
        timeout(PATIENCE, stream.read_to_string(&mut reply)).await.unwrap().unwrap();
        reply
    }
}

#[tokio::test]
async fn equal_ports_share_a_listener() {
    let listeners = Listeners::bind(&ports(0, 0, 0)).unwrap().register().unwrap();
    let planes: Vec<_> = listeners.into_iter().map(|(_, planes)| planes).collect();
    assert_eq!(planes, [[Plane::Inference, Plane::Management, Plane::Metrics]]);
}

#[test]
fn a_port_in_use_is_named_with_its_flag() {
    let first = Listeners::bind(&ports(0, 0, 0)).unwrap();
    let taken = first.address().port();
    let message = Listeners::bind(&ports(0, 0, taken)).unwrap_err().to_string();
    assert!(
        message.starts_with(&format!("--metrics-port {taken}: the port is in use")),
        "{message}"
    );
}

#[tokio::test]
async fn a_connection_beyond_the_limit_is_told_to_retry() {
    let server = Server::start(Limits { connections: 1, ..LAX });
    let request = "GET / HTTP/1.1\r\nconnection: close\r\n\r\n";
    let holder = server.send("").await;
    let reply = server.ask(request).await;
    assert!(reply.starts_with("HTTP/1.1 503") && reply.contains("retry-after: 1"), "{reply}");
    assert!(reply.contains(r#"{"error":{"message":"1 connections are open"#), "{reply}");

    drop(holder);
    let served = async { while !server.ask(request).await.ends_with("hello") {} };
    timeout(PATIENCE, served).await.expect("the place was not given back");
}

#[tokio::test]
async fn unfinished_headers_and_idle_connections_are_closed() {
    let server = Server::start(Limits { headers: BRIEF, ..LAX });
    assert_eq!(server.ask("GET / HTTP/1.1\r\nhost: a").await, "");
    assert!(server.ask("GET / HTTP/1.1\r\n\r\n").await.ends_with("hello"));
}

#[tokio::test]
async fn a_reader_that_accepts_nothing_loses_its_reply() {
    let server = Server::start(Limits { stall: BRIEF, ..LAX });
    let _reader = server.send("GET /endless HTTP/1.1\r\n\r\n").await;
    timeout(PATIENCE, server.dropped.notified()).await.expect("the reply is still held");
}

#[tokio::test]
async fn draining_gives_up_on_a_reply_that_never_ends() {
    let server = Server::start(Limits { drain: BRIEF, ..LAX });
    let mut reader = server.send("GET /endless HTTP/1.1\r\n\r\n").await;
    reader.read_u8().await.unwrap();
    server.stop.send(()).unwrap();
    timeout(PATIENCE, server.task).await.expect("still draining").unwrap();
    timeout(PATIENCE, server.dropped.notified()).await.expect("the reply is still held");
}
