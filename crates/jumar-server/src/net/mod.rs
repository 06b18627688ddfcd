//! Ports and connections. Nothing here knows what is served on them.

mod admission;
mod connections;
mod cors;
mod endpoints;
mod listeners;
#[cfg(test)]
mod tests;
mod tls;
mod turns;

pub use self::cors::Cors;
pub use self::endpoints::{Endpoint, Endpoints, Given, ListenError, Plane};
pub use self::listeners::{Listeners, Manner};
pub use self::tls::{Clients, Tls};
