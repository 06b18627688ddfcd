//! Which connections a listener serves, which wait, and which are turned away.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::pin::pin;
use std::time::Duration;

use axum::http::StatusCode;
use jumar_engine::SIDE_CONNECTIONS;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::connections::{Service, Signals, refusing};

/// How long a connection beyond the limit may take to ask and be refused.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// How many connections one listener holds. Each has its own, so that a crowd on one port leaves
/// the others reachable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Places {
    pub served: usize,
    /// These are not read from, so they have no buffers.
    pub waiting: usize,
    /// Even a refusal takes memory, so beyond these, connections are simply closed.
    pub refused: usize,
}

impl Places {
    /// The plan has `room` for so many plain connections. Those of `max_links` that do not fit wait
    /// with the rest, so that a listener always holds as many as MindIE's would.
    pub fn new(room: usize, max_links: Option<usize>, tls: bool) -> Self {
        // TLS has buffers of its own, which add half to what a connection costs.
        let afford = |room| if tls { room * 2 / 3 } else { room };
        let served = afford(room).min(max_links.unwrap_or(usize::MAX));
        let waiting = max_links.map_or(0, |links| links.saturating_mul(3) - served);
        Self { served, waiting, refused: afford(SIDE_CONNECTIONS) }
    }
}

/// Serves on `listener` until `shutdown`, and then drains.
pub async fn accept(
    listener: TcpListener,
    service: Service,
    places: Places,
    shutdown: impl Future<Output = ()>,
) {
    let open = places.served + places.waiting;
    let full = format!("{open} connections are open already; try again shortly");
    let router = refusing(StatusCode::SERVICE_UNAVAILABLE, &full, service.voice);
    let refusal = Service { router, ..service.clone() };

    let (draining, crowded) = (watch::Sender::new(()), watch::Sender::new(false));
    let signals = || Signals { draining: draining.subscribe(), crowded: crowded.subscribe() };
    let (mut served, mut refused) = (JoinSet::new(), JoinSet::new());
    let mut waiting = VecDeque::new();
    let mut shutdown = pin!(shutdown);
    loop {
        tokio::select! {
            biased;
            () = &mut shutdown => break,
            Some(_) = served.join_next() => {}
            Some(_) = refused.join_next() => {}
            stream = next_stream(&listener) => {
                if served.len() + waiting.len() < open {
                    waiting.push_back(stream);
                } else if refused.len() < places.refused {
                    let telling = refusal.clone().attend(stream, signals());
                    refused.spawn(timeout(REFUSAL_TIME, telling));
                }
            }
        }
        let next = if served.len() < places.served { waiting.pop_front() } else { None };
        let any_wait = !waiting.is_empty();
        if *crowded.borrow() != any_wait {
            crowded.send_replace(any_wait);
        }
        if let Some(stream) = next {
            served.spawn(service.clone().attend(stream, signals()));
        }
    }

    drop((listener, waiting));
    draining.send_replace(());
    let drain = service.limits.drain;
    if timeout(drain, draining.closed()).await.is_err() {
        let (left, seconds) = (draining.receiver_count(), drain.as_secs_f32());
        tracing::warn!("closing {left} connections that were still busy after {seconds} s");
    }
    served.shutdown().await;
    refused.shutdown().await;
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
