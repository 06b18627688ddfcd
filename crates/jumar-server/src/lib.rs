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
mod patience;
mod record;
mod respond;
mod routes;
mod settings;

use std::io;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use jumar_engine::{Engine, SIDE_CONNECTIONS};

use self::app::App;
pub use self::dialect::Dialect;
pub use self::net::{Addresses, Listeners};
#[doc(hidden)]
pub use self::openai::parse_both_ways;
pub use self::settings::{Deployment, Settings};

/// Why the server could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The host has no address.
    #[error("--host {host}: {problem}")]
    Host {
        /// As it was given.
        host: String,
        /// What the resolver said.
        problem: io::Error,
    },
    /// Something else listens there.
    #[error("{flag} {port}: the port is in use on {host}; stop its user or choose another")]
    PortInUse {
        /// The flag that chose the port.
        flag: &'static str,
        /// As it was given.
        host: String,
        /// The port.
        port: u16,
    },
    /// The system refused the address for another reason.
    #[error("{flag} {port}: cannot bind it on --host {host}: {problem}")]
    Bind {
        /// The flag that chose the port.
        flag: &'static str,
        /// As it was given.
        host: String,
        /// The port.
        port: u16,
        /// What the system said.
        problem: io::Error,
    },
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
    let (connections, drain) = (engine.max_connections(), settings.drain_timeout);
    let app = Arc::new(App::new(engine, settings)?);
    let shutdown = shutdown.shared();
    let doors = listeners.register().map_err(Error::Accept)?;
    join_all(doors.into_iter().map(|(listener, planes)| {
        let infers = planes.contains(&net::Plane::Inference);
        let limits = net::Limits::new(if infers { connections } else { SIDE_CONNECTIONS }, drain);
        net::accept(listener, routes::router(&app, &planes), limits, shutdown.clone())
    }))
    .await;
    Ok(())
}
