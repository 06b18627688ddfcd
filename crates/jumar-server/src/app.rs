//! What all requests share.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use jumar_engine::Engine;
use tokio::sync::{Mutex, SetOnce};

use crate::auth::Key;
use crate::body::BodyReader;
use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::roster::Roster;
use crate::{Error, Settings};

/// The part of a route's path that names a model.
pub type PathName = Result<Path<String>, PathRejection>;

pub struct App {
    pub engine: Engine,
    pub intake: BodyReader,
    pub key: Option<Key>,
    pub metrics: Metrics,
    pub roster: Roster,
    /// Held by the health probe whose turn it is to generate.
    pub probing: Mutex<()>,
    /// Set when `/stopService` has drained the server.
    pub stopped: SetOnce<()>,
    /// It has at least one model name, and no API key: only the hash in `key` is kept.
    pub settings: Settings,
    /// In Unix time.
    pub started: u64,
}

impl App {
    pub fn new(engine: Engine, mut settings: Settings) -> Result<Self, Error> {
        Ok(Self {
            intake: BodyReader::new(&engine, settings.max_body_bytes),
            engine,
            key: settings.api_key.take().as_deref().map(Key::new),
            metrics: Metrics::new(settings.model_names.first().ok_or(Error::Unnamed)?),
            roster: Roster::default(),
            probing: Mutex::default(),
            stopped: SetOnce::new(),
            settings,
            started: unix_time(),
        })
    }

    /// Whether new requests are being taken.
    pub fn check_ready(&self) -> Result<(), ApiError> {
        self.engine.health()?;
        self.roster.check_open()
    }

    /// The name to answer under. A request that gives none gets the first.
    pub fn model_name(&self, asked: Option<&str>) -> Result<&str, ApiError> {
        let (asked, names) = (asked.unwrap_or_default(), &self.settings.model_names);
        let found = names.iter().find(|&name| asked.is_empty() || name == asked);
        found.map(String::as_str).ok_or_else(|| ApiError::unknown_model(asked, names))
    }

    /// The same for a name in a route's path, which is a plain 404 in every dialect.
    pub fn model_in_path(&self, name: PathName) -> Result<&str, ApiError> {
        let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection))?;
        self.model_name(Some(&name)).map_err(|mut error| {
            error.cause = None;
            error
        })
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
