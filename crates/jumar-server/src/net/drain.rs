//! Shutting down without cutting a request short.
//!
//! The ports stay open meanwhile. A liveness probe that found them closed would have the process
//! killed with work in hand.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

/// Shared by all listeners. It holds whether shutdown has begun.
#[derive(Clone, Default)]
pub struct Drain(watch::Sender<bool>);

/// Shutdown waits until this is dropped, unless it was taken after shutdown began.
pub struct DrainGuard(Option<watch::Receiver<bool>>);

impl Drain {
    /// For a new connection. If latecomers counted, a steady flow of probes would never let go.
    pub fn hold(&self) -> DrainGuard {
        DrainGuard(Some(self.0.subscribe()).filter(|has_begun| !*has_begun.borrow()))
    }

    /// Tells the open connections to finish, and waits for them for at most `limit`.
    pub async fn run(&self, limit: Duration) {
        self.0.send_replace(true);
        if timeout(limit, self.0.closed()).await.is_err() {
            let (left, seconds) = (self.0.receiver_count(), limit.as_secs_f32());
            tracing::warn!("closing {left} connections that were still busy after {seconds} s");
        }
    }
}

impl DrainGuard {
    /// Resolves when shutdown begins to wait for this hold.
    pub async fn wanted(&mut self) {
        match &mut self.0 {
            Some(has_begun) => _ = has_begun.changed().await,
            None => std::future::pending().await,
        }
    }
}
