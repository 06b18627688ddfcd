//! All that an operator can decide, in one type.
//!
//! It starts from the defaults, or from MindIE's file. The environment and then the flags are laid
//! over that, each changing only what it mentions.

mod compute;
mod environment;
mod keys;
mod listen;
mod memory;
mod split;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use jumar_engine::Bytes;
use jumar_hub::Fetch;
use jumar_text::ChatSettings;

pub use self::compute::{CacheDtype, Compute, Device, Dtype, KernelSet, Quantization};
pub use self::environment::Environment;
pub use self::keys::Keys;
pub use self::listen::Listen;
pub use self::memory::{LEAST_MEDIA_MEMORY, Memory};
pub use self::split::{Hosts, Split};
use crate::log::Log;

/// What to run, where, and how to serve it.
#[derive(Clone)]
pub struct Settings {
    pub source: Source,
    pub hub: jumar_hub::Options,
    /// Its `dtype` follows from `compute`.
    pub model: jumar_models::Options,
    pub chat: Chat,
    pub compute: Compute,
    pub split: Split,
    pub memory: Memory,
    /// Its memory and its replicas follow from the above, in [`Settings::for_engine`].
    pub engine: jumar_engine::Settings,
    /// Whether the tokens in a step were set, and so are not ours to lower.
    pub step_chosen: bool,
    pub server: jumar_server::Settings,
    pub listen: Listen,
    pub log: Log,
    /// MindIE's file, if it all began with one.
    pub file: Option<PathBuf>,
    pub keys: Keys,
    pub notes: Notes,
}

/// Where a model is.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A folder or a Hugging Face id.
    pub model: String,
    pub revision: Option<String>,
}

/// Templates and parsers. MindIE's file sets them by family, before the family is known.
#[derive(Clone, Default)]
pub struct Chat {
    pub usual: ChatSettings,
    pub by_family: BTreeMap<String, ChatSettings>,
}

/// What the log should say at the start.
#[derive(Clone, Debug, Default)]
pub struct Notes {
    /// Keys and flags that were given, and have no effect.
    pub ignored: Vec<String>,
    pub warnings: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            source: Source::default(),
            hub: jumar_hub::Options::default(),
            model: jumar_models::Options::default(),
            chat: Chat::default(),
            compute: Compute::default(),
            split: Split::default(),
            memory: Memory::default(),
            engine: jumar_engine::Settings::new(Bytes(0)),
            step_chosen: false,
            server: jumar_server::Settings::new(Vec::new()),
            listen: Listen::default(),
            log: Log::default(),
            file: None,
            keys: Keys::default(),
            notes: Notes::default(),
        }
    }
}

impl Settings {
    /// The engine's settings on this host.
    pub fn for_engine(&self) -> Result<jumar_engine::Settings> {
        let accelerated = crate::device::is_accelerated(&self.compute);
        Ok(jumar_engine::Settings {
            memory_limit: self.memory.limit(crate::ranks::host_memory())?,
            cache_size: self.memory.cache_size(accelerated),
            replicas: self.split.replicas,
            ..self.engine.clone()
        })
    }

    /// The model's folder. An error names the key, if a file chose it.
    pub fn fetch(&self, what: Fetch) -> Result<PathBuf> {
        let Source { model, revision } = &self.source;
        let folder = jumar_hub::resolve_with(model, revision.as_deref(), what, &self.hub);
        folder.map_err(|error| match self.keys.get("--model") {
            Some(key) => anyhow!("{key}: {error}"),
            None => error.into(),
        })
    }
}

impl Source {
    pub fn fetch(&self, what: Fetch) -> Result<PathBuf> {
        Ok(jumar_hub::resolve(&self.model, self.revision.as_deref(), what)?)
    }
}

impl Chat {
    pub fn of(&self, family: &str) -> &ChatSettings {
        self.by_family.get(family).unwrap_or(&self.usual)
    }

    /// Warns of the entries that are for other families than the model's.
    pub fn warn_of_others(&self, family: &str) {
        for other in self.by_family.keys().filter(|other| *other != family) {
            tracing::warn!("models.{other} does not apply to this model; models.{family} would");
        }
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut ChatSettings> {
        self.by_family.values_mut().chain([&mut self.usual])
    }
}

impl Notes {
    pub fn log(&self) {
        if !self.ignored.is_empty() {
            tracing::info!("ignoring what cannot change a result: {}", self.ignored.join(", "));
        }
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}
