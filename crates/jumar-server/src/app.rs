//! What all requests share.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use jumar_frontend::{Adapter, EngineClient, Request, Task};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::sync::{Mutex, SetOnce};

use crate::call::log::Recorders;
use crate::call::metrics::Metrics;
use crate::call::{ActiveCalls, Call, Tracer};
use crate::dialect::Conventions;
use crate::error::ApiError;
use crate::models::{Models, Named, Names};
use crate::settings::Settings;
use crate::tenants::Tenants;

/// The part of a route's path that names a model.
pub type PathName = Result<Path<String>, PathRejection>;

pub struct App {
    /// For what the first model is and how it is doing. A request does its work through its tenant.
    pub engine: EngineClient,
    pub models: Names,
    pub tenants: Arc<Tenants>,
    pub conventions: &'static Conventions,
    pub metrics: Arc<Metrics>,
    pub recorders: Arc<Recorders>,
    pub active: ActiveCalls,
    /// Held by a health probe while it generates, so that only one does at a time.
    pub probing: Mutex<()>,
    /// Set when `/stopService` has drained the server.
    pub stopped: SetOnce<()>,
    /// It has at least one model name.
    pub settings: Settings,
    /// In Unix time.
    pub started: u64,
}

impl App {
    /// `None` if the model has no name.
    pub fn new(
        models: Models,
        tenants: Arc<Tenants>,
        traces: Option<&SdkTracerProvider>,
        settings: Settings,
    ) -> Option<Self> {
        let name = settings.model_names.first()?;
        let (engine, models) = (models.first.clone(), Names::new(models, &settings.model_names));
        let metrics = Arc::new(Metrics::new(&models));
        let tracer = traces.map(|provider| Tracer::new(provider, name));
        let logs = settings.logs_requests;
        Some(Self {
            engine,
            models,
            tenants,
            conventions: settings.dialect.conventions(),
            recorders: Arc::new(Recorders { metrics: Arc::clone(&metrics), tracer, logs }),
            metrics,
            active: ActiveCalls::default(),
            probing: Mutex::default(),
            stopped: SetOnce::new(),
            settings,
            started: unix_time(),
        })
    }

    /// Fails its probes for the length of the delay, so that a router has stopped sending requests
    /// before any is refused. A server that cannot answer them has nothing to wait for.
    pub async fn give_notice(&self) {
        let delay = self.settings.shutdown_delay;
        if !delay.is_zero() && self.check_ready().is_ok() {
            self.active.discourage();
            let seconds = delay.as_secs_f32();
            tracing::info!("stopping in {seconds} s; until then, only probes get 503");
            tokio::time::sleep(delay).await;
        }
    }

    /// Whether new requests should be sent here.
    pub fn check_ready(&self) -> Result<(), ApiError> {
        self.models.health()?;
        self.active.check_wanted()
    }

    /// The first model's first name.
    pub fn name(&self) -> &str {
        &self.settings.model_names[0]
    }

    /// The name to generate under. A request that gives none gets the first.
    pub fn model_name(&self, asked: Option<&str>) -> Result<&str, ApiError> {
        Ok(&self.models.find_for(Task::Generate, asked)?.name)
    }

    /// The LoRA adapter that a request names, if it names one that is loaded.
    pub fn adapter(&self, asked: Option<&str>) -> Option<Arc<Adapter>> {
        self.engine.adapters()?.find(asked?)
    }

    /// The name that was `asked` for or, in place of an adapter's, that of its base model.
    pub fn base_of<'a>(&'a self, asked: Option<&'a str>) -> Option<&'a str> {
        self.adapter(asked).map_or(asked, |_| Some(self.name()))
    }

    /// Has the model or the adapter that was `asked` for answer `request`, and gives its name.
    pub fn choose(&self, asked: Option<&str>, request: &mut Request) -> Result<String, ApiError> {
        request.adapter = self.adapter(asked).map(|adapter| adapter.name.clone());
        request.adapter.clone().map_or_else(|| self.model_name(asked).map(String::from), Ok)
    }

    /// The model that a route's path names. An unknown one is a plain 404 in every dialect.
    pub fn model_in_path(&self, name: PathName) -> Result<&Named, ApiError> {
        let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection))?;
        self.models.find(Some(&name)).map_err(|mut error| {
            error.cause = None;
            error
        })
    }

    /// The name in a route's path, if it is that of a model that generates.
    pub fn generator_in_path(&self, name: PathName) -> Result<&str, ApiError> {
        self.model_name(Some(&self.model_in_path(name)?.name))
    }
}

impl FromRequestParts<Arc<App>> for Call {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        Self::begin(head, &app.settings, &app.metrics, &app.active)
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
