//! Closing keep-alive connections while others wait to be served. A client would otherwise keep
//! them out: for ever if it is busy, and until its connection times out if it is not.

use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderValue, header};
use axum::response::Response;
use http_body_util::BodyExt;
use tokio::sync::watch;
use tokio::time::sleep;

/// Whether one connection is idle, and whether others wait.
#[derive(Clone)]
pub struct IdleTracker {
    crowded: watch::Receiver<bool>,
    /// It has had a reply, and has asked nothing since.
    idle: watch::Sender<bool>,
}

/// A request, from its headers to the end of its reply.
pub struct Exchange(IdleTracker);

impl IdleTracker {
    pub fn new(crowded: watch::Receiver<bool>) -> Self {
        Self { crowded, idle: watch::Sender::new(false) }
    }

    pub fn begin(&self) -> Exchange {
        self.idle.send_replace(false);
        Exchange(self.clone())
    }

    /// Resolves once others wait and the connection has been idle for `limit`. Closing it sooner,
    /// with no warning in a reply, would often cross the client's next request.
    pub async fn should_close(&self, limit: Duration) {
        let (mut idle, mut crowded) = (self.idle.subscribe(), self.crowded.clone());
        loop {
            let is_idle = *idle.borrow_and_update();
            let wanted = async {
                sleep(limit).await;
                crowded.wait_for(|&crowded| crowded).await.is_ok()
            };
            tokio::select! {
                biased;
                _ = idle.changed() => {}
                true = wanted, if is_idle => return,
            }
        }
    }
}

impl Exchange {
    /// While others wait, a reply is the last of its connection.
    pub fn end_with(self, mut response: Response) -> Response {
        if *self.0.crowded.borrow() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        // The closure is there only to be dropped with the body.
        let hold = move |error: axum::Error| {
            let _exchange = &self;
            error
        };
        response.map(|body| Body::new(body.map_err(hold)))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.0.idle.send_replace(true);
    }
}
