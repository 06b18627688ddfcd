//! Counts of replies by route and status, and of requests for generation by outcome.

use axum::http::Method;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::series::{Labels, label, series};
use crate::usage::Outcome;

/// Probes and scrapes, which vLLM leaves out too.
const UNCOUNTED: [&str; 7] =
    ["/metrics", "/health", "/health_generate", "/load", "/ping", "/version", "/server_info"];
/// These start at zero, since `increase` would miss the first reply of a series that appears later.
const WATCHED_STATUSES: [u16; 6] = [200, 400, 401, 429, 500, 503];

#[derive(Default)]
pub struct HttpMetrics {
    by_route: Family<Labels, Counter>,
    by_status: Family<Labels, Counter>,
    by_outcome: [Counter; 4],
}

impl HttpMetrics {
    /// `route` is the pattern that the path matched. No label takes a client's own text, or
    /// clients could add series without end.
    pub fn count_reply(&self, method: &Method, route: Option<&str>, status: u16) {
        let route = route.unwrap_or("none");
        if UNCOUNTED.contains(&route) {
            return;
        }
        let is_usual = [Method::GET, Method::POST].contains(method);
        let labels = vec![
            ("handler", route.into()),
            ("method", if is_usual { method.as_str() } else { "other" }.into()),
            ("status", format!("{}xx", status / 100)),
        ];
        self.by_route.get_or_create(&labels).inc();
        self.by_status.get_or_create(&label("status", status)).inc();
    }

    pub fn count_generation(&self, outcome: Outcome) {
        self.by_outcome[outcome as usize].inc();
    }

    pub fn register(&self, registry: &mut Registry) {
        for status in WATCHED_STATUSES {
            self.by_status.get_or_create_owned(&label("status", status));
        }
        // The first has the name and the labels that vLLM's HTTP server gives it.
        registry.register("http_requests", "Replies by route", self.by_route.clone());
        registry.register("jumar_responses", "Replies by status", self.by_status.clone());
        let outcomes = Outcome::ALL.map(|outcome| label("outcome", outcome.name()));
        let outcomes = series(outcomes.into_iter().zip(self.by_outcome.clone()));
        registry.register("jumar_requests", "Requests for generation that have ended", outcomes);
    }
}
