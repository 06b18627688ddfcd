//! HTTP: each protocol is a thin translation to the engine's one request type and event stream.
//!
//! This crate is internal to jumar and makes no promise of a stable API.
//!
//! A request comes in through `net`, which bounds what a connection can cost. `body` receives it
//! within the memory plan, and `json` reads it into a protocol's types. The protocol, so far only
//! `openai`, starts a `job` and writes its events out. Every failure is an `ApiError`.

mod app;
mod auth;
mod body;
mod dialect;
mod error;
mod fields;
mod job;
mod json;
mod metrics;
mod net;
mod openai;
#[allow(dead_code, unused_imports, reason = "not every kind of route exists yet")]
mod openapi;
mod page;
mod patience;
mod record;
mod respond;
mod routes;
mod settings;

use std::io;
use std::sync::Arc;

use jumar_engine::Engine;

use self::app::App;
pub use self::dialect::Dialect;
pub use self::net::{
    Addresses, Clients, Cors, Endpoint, Endpoints, Given, ListenError, Listeners, Tls,
};
#[doc(hidden)]
pub use self::openai::parse_both_ways;
pub use self::settings::{Deployment, Settings};

/// Why the server could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The runtime would not take a listener.
    #[error("cannot accept connections: {0}")]
    Accept(io::Error),
    /// [`Settings::model_names`] is empty.
    #[error("--served-model-name: the model needs at least one name")]
    Unnamed,
}

/// Serves `engine` until `shutdown` completes, and then until the requests in progress have ended
/// or [`Settings::drain_timeout`] has passed.
pub async fn serve(
    listeners: Listeners,
    engine: Engine,
    settings: Settings,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> Result<(), Error> {
    let (room, drain) = (engine.max_connections(), settings.drain_timeout);
    let manner = net::Manner { room, drain, voice: settings.dialect.voice() };
    let app = Arc::new(App::new(engine, settings)?);
    let routes = |planes: &[net::Plane]| routes::router(&app, planes);
    listeners.serve(manner, routes, shutdown).await.map_err(Error::Accept)
}
