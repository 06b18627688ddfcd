//! The life of a connection: how long it may dawdle, and how it ends.

use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::middleware::map_response_with_state;
use futures_util::TryFutureExt;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;

use super::BUFFER_BYTES;
use super::drain::DrainGuard;
use super::handshake::{Acceptor, HandshakeOutcome};
use super::idle::IdleTracker;
use crate::dialect::{ErrorFormat, reformat};
use crate::error::ApiError;

/// How long input is discarded before closing, in all and with none arriving.
const LINGER_TIME: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Limits {
    /// To finish a TLS handshake, or to hear why it failed.
    pub handshake: Duration,
    /// To send a request's headers, counted from connecting or from the reply before.
    pub headers: Duration,
    /// To send the next request, while other connections wait to be served.
    pub idle: Duration,
    /// For a reader to accept any part of its reply.
    pub stall: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            handshake: Duration::from_secs(10),
            // Load balancers commonly keep an idle connection for 60 s. If we closed it first,
            // some request would cross our FIN and be lost.
            headers: Duration::from_secs(75),
            idle: Duration::from_secs(2),
            // An unread reply holds memory that other requests may need. nginx allows as long.
            stall: Duration::from_secs(60),
        }
    }
}

/// What a listener does with a connection that it has admitted.
#[derive(Clone)]
pub struct Service {
    pub router: Router,
    pub tls: Option<Acceptor>,
    pub error_format: ErrorFormat,
    pub limits: Limits,
}

/// What a listener tells its connections.
pub struct Signals {
    pub hold: DrainGuard,
    /// Whether others wait to be served.
    pub crowded: watch::Receiver<bool>,
}

/// What a connection has proved of its client. Each of its requests has this as an extension.
#[derive(Clone, Copy, Default)]
pub struct Peer {
    /// The digest of the client's TLS certificate, which has been verified.
    pub certificate: Option<[u8; 32]>,
    /// Which of this host's addresses it has reached.
    pub reached: Option<IpAddr>,
}

/// Gives one answer to every request.
pub fn refusing(status: StatusCode, message: &str, error_format: ErrorFormat) -> Router {
    let error = ApiError::unread(status, message);
    let router = Router::new().fallback(move || std::future::ready(error.clone()));
    router.layer(map_response_with_state(error_format, reformat))
}

impl Service {
    /// Sees one connection to its end.
    pub async fn attend(self, stream: TcpStream, mut signals: Signals) {
        let Self { router, tls, error_format, limits } = self;
        // A token must not wait for the one before it to be acknowledged. If this fails the
        // connection is dead, as its first read will show.
        _ = stream.set_nodelay(true);
        let reached = stream.local_addr().ok().map(|address| address.ip().to_canonical());
        let anonymous = Peer { certificate: None, reached };
        let Some(tls) = tls else {
            return converse(stream, anonymous, router, limits, signals).await;
        };

        let greeting = tokio::select! {
            greeting = timeout(limits.handshake, tls.greet(stream)) => greeting,
            () = signals.hold.wanted() => return,
        };
        match greeting {
            Ok(HandshakeOutcome::Secure(stream)) => {
                let own = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
                let peer = Peer { certificate: own.map(|own| blake3::hash(own).into()), reached };
                converse(*stream, peer, router, limits, signals).await;
            }
            Ok(HandshakeOutcome::Plain(stream)) => {
                let advice = "this port has TLS; use https://";
                let router = refusing(StatusCode::BAD_REQUEST, advice, error_format);
                let advising = converse(stream, anonymous, router, limits, signals);
                _ = timeout(limits.handshake, advising).await;
            }
            Ok(HandshakeOutcome::Refused(stream)) => {
                drop(signals);
                _ = timeout(limits.handshake, discard_input(stream)).await;
            }
            Ok(HandshakeOutcome::Gone) | Err(_) => {}
        }
    }
}

/// Answers one connection's requests.
///
/// hyper keeps reading while a handler runs and drops it at end of file. That is what cancels the
/// request of a client that has left, even if nothing is being written to it.
async fn converse(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    router: Router,
    limits: Limits,
    Signals { mut hold, crowded }: Signals,
) {
    {
        let (idle, routes) = (IdleTracker::new(crowded), TowerToHyperService::new(router));
        let held = idle.clone();
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer);
            let exchange = held.begin();
            routes.call(request).map_ok(move |response| exchange.end_with(response))
        });
        let mut io = pin!(TimeoutWriter::new(&mut stream));
        io.as_mut().set_timeout_pinned(Some(limits.stall));
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(limits.headers)
                .max_buf_size(BUFFER_BYTES)
                // Replies are queued as they are; otherwise a large one would be copied whole.
                .writev(true)
                .serve_connection(TokioIo::new(io), service)
        );
        let must_go = async {
            tokio::select! {
                () = hold.wanted() => {}
                () = idle.should_close(limits.idle) => {}
            }
        };
        let ended = tokio::select! {
            ended = connection.as_mut() => ended,
            () = must_go => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = ended {
            tracing::debug!("a connection ended early: {error}");
        }
    }
    drop(hold);
    _ = timeout(LINGER_TIME, discard_input(stream)).await;
}

/// Closing a socket with unread input resets it, which can destroy the reply on its way. Many
/// clients also read nothing until they have sent all of a body that we refused at its headers.
async fn discard_input(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    _ = stream.shutdown().await;
    let mut scrap = vec![0; BUFFER_BYTES];
    while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, stream.read(&mut scrap)).await {}
}
