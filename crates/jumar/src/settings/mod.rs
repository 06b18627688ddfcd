//! All that an operator can decide, in one type.
//!
//! It starts from the defaults. MindIE's file, the environment and the flags are then laid over it
//! in that order, each changing only what it mentions.

mod compute;
mod environment;
mod memory;
mod split;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use jumar_engine::{Bytes, MediaOptions, host_memory};
use jumar_hub::Fetch;

pub use self::compute::{CacheDtype, Compute, Device, Dtype, KernelSet, Quantization};
pub use self::environment::Environment;
pub use self::memory::{LEAST_MEDIA_MEMORY, Memory};
pub use self::split::Split;

/// What to run, where, and how to serve it.
#[derive(Clone)]
pub struct Settings {
    pub source: Source,
    /// Replaces the limits in the processor's config.
    pub pictures: MediaOptions,
    pub compute: Compute,
    pub split: Split,
    pub memory: Memory,
    /// Its limit and its cache's size follow from `memory`, in [`Settings::for_engine`].
    pub engine: jumar_engine::Settings,
    pub http: Http,
}

/// Where a model is.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A folder or a Hugging Face id.
    pub model: String,
    pub revision: Option<String>,
}

/// Where the server listens, and how it presents itself.
#[derive(Clone)]
pub struct Http {
    pub host: String,
    pub port: u16,
    pub management_port: Option<u16>,
    pub metrics_port: Option<u16>,
    pub model_names: Vec<String>,
    pub api_key: Option<String>,
    pub drain_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            source: Source::default(),
            pictures: MediaOptions::default(),
            compute: Compute::default(),
            split: Split::default(),
            memory: Memory::default(),
            engine: jumar_engine::Settings::new(Bytes(0)),
            http: Http {
                host: "127.0.0.1".into(),
                port: 8000,
                management_port: None,
                metrics_port: None,
                model_names: Vec::new(),
                api_key: None,
                drain_timeout: Duration::from_secs(120),
            },
        }
    }
}

impl Settings {
    /// The engine's settings on this host.
    pub fn for_engine(&self) -> Result<jumar_engine::Settings> {
        let (memory_limit, cache_size) =
            (self.memory.limit(host_memory())?, self.memory.cache_size());
        Ok(jumar_engine::Settings { memory_limit, cache_size, ..self.engine.clone() })
    }
}

impl Source {
    pub fn fetch(&self, what: Fetch) -> Result<PathBuf> {
        Ok(jumar_hub::resolve(&self.model, self.revision.as_deref(), what)?)
    }
}
