//! Ports and connections. Nothing here knows what is served on them.

mod admission;
mod connections;
mod cors;
mod drain;
mod endpoints;
mod hosts;
mod listeners;
#[cfg(test)]
mod tests;
mod tls;
mod turns;

pub use self::connections::Peer;
pub use self::cors::Cors;
pub use self::endpoints::{Endpoint, Endpoints, Given, ListenError, Plane};
pub use self::hosts::HostCheck;
pub use self::listeners::{ListenerOptions, Listeners, Site};
pub use self::tls::{Clients, Tls};
