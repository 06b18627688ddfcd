//! Connections between jumar's processes. Internal to jumar.
//!
//! A [`Link`] listens and dials, in clear or under mutual TLS 1.3. A [`Connection`] carries frames of
//! a bounded length both ways, and no call waits for longer than it is told to. Nothing here knows
//! what a frame means.
//!
//! The HTTPS listeners read their certificates through this crate too.

mod connection;
mod error;
pub mod file_watch;
mod given;
mod link;
mod strangers;
mod stream;
mod tls;

pub use self::connection::Connection;
pub use self::error::{Error, Result};
pub use self::given::{Given, SettingError};
pub use self::link::{Incoming, Link, Listener, Name};
pub use self::strangers::{Stranger, Strangers};
pub use self::tls::{Clients, Reloaded, Tls, refusal};
