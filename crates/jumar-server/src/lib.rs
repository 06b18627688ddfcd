//! HTTP: each protocol is a thin translation to the engine's one request type and event stream.
//!
//! This crate is internal to jumar and makes no promise of a stable API.
//!
//! A request comes in through `net`, which bounds what a connection can cost, and `auth` finds its
//! tenant. `body` receives it within the memory plan, and one of the `protocols` parses it with
//! `json`. `reply` starts it as a `call`, builds an `answer` for each choice from the engine's events,
//! and has the protocol write those out. Every failure is an `ApiError`, which `dialect` puts in the
//! form that clients expect.

mod answer;
mod app;
mod auth;
mod body;
mod call;
mod dialect;
mod error;
mod in_process;
mod json;
mod management;
mod models;
mod net;
mod openapi;
mod otlp;
mod page;
mod protocols;
mod reply;
mod respond;
mod routes;
mod settings;
mod tenants;
mod usage;

use std::io;
use std::sync::Arc;

use jumar_frontend::BlockStore;
pub use jumar_link::{Clients, Given, SettingError, Tls};

use self::app::App;
pub use self::dialect::Dialect;
pub use self::in_process::InProcess;
pub use self::json::lax::boolean as spelled_boolean;
pub use self::json::surrogates::mend as mend_surrogates;
pub use self::models::Models;
pub use self::net::{Cors, Endpoint, Endpoints, Listeners};
pub use self::otlp::{Collector, OtlpProtocol};
#[doc(hidden)]
pub use self::protocols::parse_both_ways;
pub use self::settings::{Deployment, Settings};
use self::tenants::Tenants;
pub use self::tenants::{ApiKeys, KeyFileError, Keys};

/// Why the server could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The runtime would not take a listener.
    #[error("cannot accept connections: {0}")]
    Accept(io::Error),
    /// No thread could be started to follow the file of keys.
    #[error("--api-key-file: cannot watch it: {0}")]
    Watch(io::Error),
    /// [`Settings::model_names`] is empty.
    #[error("--served-model-name: the model needs at least one name")]
    Unnamed,
}

/// Serves `models` until [`Settings::shutdown_delay`] after `shutdown`, or until `/stopService` is
/// called; and then until the requests in progress have ended or [`Settings::drain_timeout`] has passed.
pub async fn serve(
    listeners: Listeners,
    keys: Keys,
    models: Models,
    settings: Settings,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<(), Error> {
    let engine = &models.first;
    let tenants = Tenants::new(keys, engine, settings.max_body_bytes).map_err(Error::Watch)?;
    let traces = settings.traces.as_ref().map(Collector::start);
    let options = net::ListenerOptions {
        connections: engine.max_connections(),
        side_connections: engine.max_side_connections(),
        kv_sockets: engine.store().map_or(0, BlockStore::most_sockets),
        has_key: tenants.anonymous.is_none(),
        drain: settings.drain_timeout,
        error_format: settings.dialect.conventions().error_format,
    };
    let app = Arc::new(App::new(models, tenants, traces.as_ref(), settings).ok_or(Error::Unnamed)?);
    let routes = |listener: net::ListenerInfo| routes::router(&app, listener);
    let shutdown = async {
        tokio::select! {
            () = async { shutdown.await; app.give_notice().await } => {}
            _ = app.stopped.wait() => {}
        }
        if app.active.close() {
            let (count, seconds) = (app.active.count(), app.settings.drain_timeout.as_secs_f32());
            tracing::info!("stopping; {count} requests in progress get {seconds} s to finish");
        }
    };
    // `/stopService` has done its own draining, so no connection gets that time again.
    let parted = async {
        app.stopped.wait().await;
        tokio::time::sleep(management::stop::PARTING_TIME).await;
    };
    let served = tokio::select! {
        served = listeners.serve(options, routes, shutdown) => served.map_err(Error::Accept),
        () = parted => Ok(()),
    };
    if let Some(traces) = traces {
        // A failure to send the last spans has been logged, and is no failure of the server.
        _ = tokio::task::spawn_blocking(move || traces.shutdown_with_timeout(otlp::FLUSH_TIME))
            .await;
    }
    served
}
