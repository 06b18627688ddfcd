//! Ports and connections. Nothing here knows what is served on them.

mod admission;
mod connections;
mod cors;
mod drain;
mod endpoints;
mod handshake;
mod hosts;
mod idle;
mod listeners;
#[cfg(test)]
mod tests;

use jumar_link::{Given, SettingError, Tls};

pub use self::connections::Peer;
pub use self::cors::Cors;
pub use self::endpoints::{Endpoint, Endpoints, Plane};
pub use self::hosts::HostCheck;
pub use self::listeners::{ListenerInfo, ListenerOptions, Listeners};

/// The most that a connection buffers in each direction, and so the limit on headers.
const BUFFER_BYTES: usize = 32 << 10;
