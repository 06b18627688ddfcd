//! The life of a connection: how it is admitted, how long it may dawdle, and how it ends.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

use crate::error::ApiError;

/// The most that a connection buffers in each direction, and so the limit on headers.
const BUFFER_BYTES: usize = 32 << 10;
/// How long a connection beyond the limit may take to ask and be refused.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// How long input is discarded before closing, in all and with none arriving.
const LINGER_TIME: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Limits {
    /// For each listener, so that a crowd on one port leaves the others reachable.
    pub connections: usize,
    /// To send a request's headers, counted from connecting or from the reply before.
    pub headers: Duration,
    /// For a reader to accept any part of its reply.
    pub stall: Duration,
    /// For requests in progress to end, after shutdown has begun.
    pub drain: Duration,
}

impl Limits {
    pub fn new(connections: usize, drain: Duration) -> Self {
        Self {
            connections,
            // Load balancers commonly keep an idle connection for 60 s. If we closed it first,
            // some request would cross our FIN and be lost.
            headers: Duration::from_secs(75),
            stall: Duration::from_secs(120),
            drain,
        }
    }
}

/// Serves `router` on `listener` until `shutdown`, and then drains.
pub async fn accept(
    listener: TcpListener,
    router: Router,
    limits: Limits,
    shutdown: impl Future<Output = ()>,
) {
    let full = format!("{} connections are open already; try again shortly", limits.connections);
    let full = ApiError::unread(StatusCode::SERVICE_UNAVAILABLE, full);
    let refusal = Router::new().fallback(move || std::future::ready(full.clone()));

    let places = Arc::new(Semaphore::new(limits.connections));
    let refusals = Arc::new(Semaphore::new(jumar_engine::SIDE_CONNECTIONS));
    let (draining, _) = watch::channel(());
    let mut connections = JoinSet::new();
    let mut shutdown = pin!(shutdown);
    loop {
        let stream = tokio::select! {
            biased;
            () = &mut shutdown => break,
            Some(_) = connections.join_next() => continue,
            stream = next_stream(&listener) => stream,
        };
        let draining = draining.subscribe();
        if let Ok(place) = places.clone().try_acquire_owned() {
            let conversation = converse(stream, router.clone(), limits, draining);
            connections.spawn(async move {
                conversation.await;
                drop(place);
            });
        } else if let Ok(place) = refusals.clone().try_acquire_owned() {
            // Even a refusal takes memory, so beyond a few, connections are simply closed.
            let conversation = converse(stream, refusal.clone(), limits, draining);
            connections.spawn(async move {
                _ = timeout(REFUSAL_TIME, conversation).await;
                drop(place);
            });
        }
    }

    drop(listener);
    draining.send_replace(());
    if timeout(limits.drain, draining.closed()).await.is_err() {
        let (left, seconds) = (draining.receiver_count(), limits.drain.as_secs_f32());
        tracing::warn!("closing {left} connections that were still busy after {seconds} s");
    }
    connections.shutdown().await;
}

async fn next_stream(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            // Most likely out of file descriptors. Trying again at once would spin.
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(250)).await;
            }
        }
    }
}

/// Answers one connection's requests. Shutdown waits for as long as `draining` is held.
///
/// hyper keeps reading while a handler runs and drops it at end of file. That is what cancels the
/// request of a client that has left, even if nothing is being written to it.
async fn converse(
    mut stream: TcpStream,
    router: Router,
    limits: Limits,
    mut draining: watch::Receiver<()>,
) {
    // A token must not wait for the one before it to be acknowledged. If this fails the
    // connection is dead, as its first read will show.
    _ = stream.set_nodelay(true);
    {
        let mut io = pin!(TimeoutWriter::new(&mut stream));
        io.as_mut().set_timeout_pinned(Some(limits.stall));
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(limits.headers)
                .max_buf_size(BUFFER_BYTES)
                // Replies are queued as they are; otherwise a large one would be copied whole.
                .writev(true)
                .serve_connection(TokioIo::new(io), TowerToHyperService::new(router))
        );
        let ended = tokio::select! {
            ended = connection.as_mut() => ended,
            _ = draining.changed() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = ended {
            tracing::debug!("a connection ended early: {error}");
        }
    }
    drop(draining);
    _ = timeout(LINGER_TIME, discard_input(stream)).await;
}

/// Closing a socket with unread input resets it, which can destroy the reply on its way. Many
/// clients also read nothing until they have sent all of a body that we refused at its headers.
async fn discard_input(mut stream: TcpStream) {
    _ = stream.shutdown().await;
    let mut scrap = vec![0; BUFFER_BYTES];
    while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, stream.read(&mut scrap)).await {}
}
