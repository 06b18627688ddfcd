//! Ports and connections. Nothing here knows what is served on them.

mod connections;
mod listeners;
#[cfg(test)]
mod tests;

pub use self::connections::{Limits, accept};
pub use self::listeners::{Addresses, Listeners, Plane};
