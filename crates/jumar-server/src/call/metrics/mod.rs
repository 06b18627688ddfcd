//! Prometheus metrics: MindIE's, vLLM's, and some that neither has.

mod buckets;
mod experts;
mod http;
mod mindie;
mod series;
mod shares;
mod store;
mod vllm;

use std::sync::Arc;

use axum::body::Bytes;
use jumar_link::file_watch::failed_reloads;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use self::http::HttpMetrics;
pub use self::mindie::Attempt;
use self::mindie::MindieMetrics;
use self::series::{label, series};
pub use self::vllm::{FinishedChoice, FinishedReason, ReplicaMetrics};
use crate::error::ApiError;
use crate::models::{Named, Names};
use crate::respond::{holding, offload};
use crate::tenants::Tenants;

/// Pages that are being written, or are large and being sent. With many tenants, each is megabytes.
const PAGES: usize = 2;
/// A page this small is part of what its connection costs, so a slow reader delays no other scrape.
const SMALL_BYTES: usize = 80 << 10;

pub struct Metrics {
    pub mindie: MindieMetrics,
    /// Those of the first model, and then those of each other.
    pub replicas: Vec<ReplicaMetrics>,
    pub http: HttpMetrics,
    models: Names,
    pages: Arc<Semaphore>,
}

impl Metrics {
    pub fn new(models: &Names) -> Self {
        let replicas = models.models().flat_map(|model| {
            (0..model.engine.replica_stats().len()).map(|index| ReplicaMetrics::new(model, index))
        });
        Self {
            mindie: MindieMetrics::new(),
            replicas: replicas.collect(),
            http: HttpMetrics::default(),
            models: models.clone(),
            pages: Arc::new(Semaphore::new(PAGES)),
        }
    }

    /// The registry is built for each scrape, so that the engine's figures are not kept twice.
    pub async fn scrape(self: Arc<Self>, tenants: &Tenants) -> Result<Bytes, ApiError> {
        let (page, tenants) = (Arc::clone(&self.pages).acquire_owned().await, tenants.named());
        offload(true, move || {
            let mut registry = Registry::default();
            vllm::register(&mut registry, &self.replicas, &self.models);
            // The rest is about the whole server, and goes under the first model's name.
            let Named { name, engine, .. } = &self.models.all()[0];
            let rest = registry.sub_registry_with_label(("model_name".into(), name.clone().into()));
            self.mindie.register(rest, &engine.stats());
            self.http.register(rest);
            shares::register_memory(rest, engine);
            shares::register_tenants(rest, &tenants);
            experts::register(rest, engine);
            engine.store().iter().for_each(|it| store::register(rest, it.stats()));
            register_reloads(rest);
            let mut text = String::new();
            encode(&mut text, &registry).map_err(ApiError::internal)?;
            text.shrink_to_fit();
            let held = (text.len() > SMALL_BYTES).then_some(page);
            Ok(holding(text.into_bytes(), held))
        })
        .await
    }
}

fn register_reloads(registry: &mut Registry) {
    let each = failed_reloads().into_iter();
    let each = each.map(|(what, failed)| (label("what", what), ConstGauge::new(u64::from(failed))));
    let help = "1 while files have changed and cannot be used, so that the old ones still hold";
    registry.register("jumar_reload_failed", help, series(each));
}
