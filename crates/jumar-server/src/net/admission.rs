//! Which connections a listener serves, which wait, and which are turned away.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::Duration;

use axum::http::StatusCode;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::connections::{Service, Signals, refusing};
use super::drain::Drain;

/// How long a connection beyond the limit may take to ask and be refused.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// How many connections one listener holds. Each has its own, so that a crowd on one port leaves
/// the others reachable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub served: usize,
    /// These are not read from, so they have no buffers.
    pub waiting: usize,
    /// Even a refusal takes memory, so beyond these, connections are simply closed.
    pub refused: usize,
}

impl Capacity {
    /// The plan has `room` for so many plain connections, and for so many `refusals`. Those of
    /// `max_links` that do not fit wait with the rest, so that a listener holds as many as MindIE's.
    pub fn new(room: usize, refusals: usize, max_links: Option<usize>, tls: bool) -> Self {
        // TLS has buffers of its own, which add half to what a connection costs.
        let afford = |room| if tls { room * 2 / 3 } else { room };
        let served = afford(room).min(max_links.unwrap_or(usize::MAX));
        let waiting = max_links.map_or(0, |links| links.saturating_mul(3) - served);
        Self { served, waiting, refused: afford(refusals) }
    }

    /// The file descriptors that they take when all are in use.
    pub fn total(self) -> usize {
        self.served + self.waiting + self.refused
    }

    /// As many of them as `files` descriptors can hold.
    pub fn within(self, files: usize) -> Self {
        if self.total() <= files {
            return self;
        }
        let refused = self.refused.min(files / 4);
        let served = self.served.min(files - refused);
        Self { served, waiting: self.waiting.min(files - refused - served), refused }
    }
}

/// Serves on `listener`. Dropping the future closes it and all its connections.
pub async fn accept(listener: TcpListener, service: Service, capacity: Capacity, drain: Drain) {
    let open = capacity.served + capacity.waiting;
    let full = format!("{open} connections are open already; try again shortly");
    let router = refusing(StatusCode::SERVICE_UNAVAILABLE, &full, service.error_format);
    let refusal = Service { router, ..service.clone() };

    let crowded = watch::Sender::new(false);
    let signals = || Signals { hold: drain.hold(), crowded: crowded.subscribe() };
    let (mut served, mut refused) = (JoinSet::new(), JoinSet::new());
    let mut waiting = VecDeque::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = served.join_next() => {}
            Some(_) = refused.join_next() => {}
            stream = next_stream(&listener) => {
                if served.len() + waiting.len() < open {
                    waiting.push_back(stream);
                } else if refused.len() < capacity.refused {
                    let telling = refusal.clone().attend(stream, signals());
                    refused.spawn(timeout(REFUSAL_TIME, telling));
                }
            }
        }
        let next = if served.len() < capacity.served { waiting.pop_front() } else { None };
        let any_wait = !waiting.is_empty();
        if *crowded.borrow() != any_wait {
            crowded.send_replace(any_wait);
        }
        if let Some(stream) = next {
            served.spawn(service.clone().attend(stream, signals()));
        }
    }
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
