//! What all requests share.

use std::time::{SystemTime, UNIX_EPOCH};

use jumar_engine::Engine;

use crate::auth::Key;
use crate::body::Intake;
use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::{Error, Settings};

pub struct App {
    pub engine: Engine,
    pub intake: Intake,
    pub key: Option<Key>,
    pub metrics: Metrics,
    /// Never empty.
    pub model_names: Vec<String>,
    /// In Unix time.
    pub started: u64,
}

impl App {
    pub fn new(engine: Engine, settings: Settings) -> Result<Self, Error> {
        Ok(Self {
            intake: Intake::new(engine.clone()),
            engine,
            key: settings.api_key.as_deref().map(Key::new),
            metrics: Metrics::new(settings.model_names.first().ok_or(Error::Unnamed)?),
            model_names: settings.model_names,
            started: unix_time(),
        })
    }

    /// The name to answer under. A request that gives none gets the first.
    pub fn model_name(&self, asked: Option<&str>) -> Result<&str, ApiError> {
        let asked = asked.unwrap_or_default();
        let found = self.model_names.iter().find(|&name| asked.is_empty() || name == asked);
        found.map(String::as_str).ok_or_else(|| ApiError::unknown_model(asked, &self.model_names))
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
