//! Everything that an operator can decide, in one type.

mod compute;
mod engine;
mod links;
mod listen;
mod log;
mod memory;
mod parallel;
mod pooling;
pub(crate) mod splits;
mod transfer;

use std::collections::BTreeMap;
use std::path::PathBuf;

use jumar_engine::EngineSettings;
use jumar_frontend::RequestSettings;
use jumar_models::DrafterSource;
use jumar_server::ApiKeys;
use jumar_text::ChatSettings;

pub use self::compute::{CacheDtype, Compute, Device, Dtype, KernelSet, Quantization};
pub use self::engine::Host;
pub use self::links::Links;
pub use self::listen::Listen;
pub use self::log::{Console, Log, LogFormat, Rotation};
pub use self::memory::Memory;
pub use self::parallel::Parallel;
pub use self::pooling::PoolingModel;
pub use self::splits::Splits;
pub use self::transfer::KvTransfer;
use crate::Origins;

/// What the operator asked for. It is the same on any machine.
#[derive(Clone)]
pub struct Config {
    /// Which model to run.
    pub source: Source,
    /// Where its tokenizer and chat template are, if not beside it.
    pub tokenizer: Option<Source>,
    /// What guesses tokens for it, if the method of speculation runs a drafter.
    pub drafter: Option<DrafterSource<Source>>,
    /// Nothing has said whether to speculate, so that is decided when the device is known.
    pub speculates_by_default: bool,
    /// The embedders and rerankers that are served beside it.
    pub pooling_models: Vec<PoolingModel>,
    /// How to download them.
    pub hub: jumar_hub::Options,
    /// How to read it. The `dtype` there follows from `compute`, and the `drafter` from the above.
    pub model: jumar_models::Options,
    /// Its LoRA adapters.
    pub lora: jumar_models::lora::Settings,
    /// Chat templates and the parsers of replies.
    pub chat: Chat,
    /// The device and its number formats.
    pub compute: Compute,
    /// Ranks and replicas.
    pub parallel: Parallel,
    /// How it connects to other processes.
    pub links: Links,
    /// Whether it exchanges KV blocks with other servers.
    pub kv_transfer: KvTransfer,
    /// How much memory to take.
    pub memory: Memory,
    /// Batching, scheduling and the limits on requests.
    pub engine: EngineSettings,
    /// Limits on requests, and their defaults.
    pub requests: RequestSettings,
    /// How the HTTP server answers.
    pub server: jumar_server::Settings,
    /// Who may call it.
    pub api_keys: ApiKeys,
    /// Where it listens.
    pub listen: Listen,
    /// Where the log goes.
    pub log: Log,
    /// MindIE's file, if the config was read from one.
    pub file: Option<PathBuf>,
    /// What set the values above.
    pub origins: Origins,
    /// What the log should say about this config at the start.
    pub notes: Notes,
}

/// Where a model is.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A folder or a Hugging Face id.
    pub model: String,
    /// The branch, tag or commit of a model on a hub.
    pub revision: Option<String>,
}

/// Templates and parsers. MindIE's file sets them by family, before the family is known.
#[derive(Clone, Default)]
pub struct Chat {
    /// For a model whose family has no entry.
    pub usual: ChatSettings,
    /// By the name of the family, such as `qwen3`.
    pub by_family: BTreeMap<String, ChatSettings>,
}

/// What the log should say at the start.
#[derive(Clone, Debug, Default)]
pub struct Notes {
    /// Keys and flags that were given, and have no effect.
    pub ignored: Vec<String>,
    /// One line of the log each.
    pub warnings: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            source: Source::default(),
            tokenizer: None,
            drafter: None,
            speculates_by_default: true,
            pooling_models: Vec::new(),
            hub: jumar_hub::Options::default(),
            model: jumar_models::Options::default(),
            lora: jumar_models::lora::Settings::default(),
            chat: Chat::default(),
            compute: Compute::default(),
            parallel: Parallel::default(),
            links: Links::default(),
            kv_transfer: KvTransfer::default(),
            memory: Memory::default(),
            engine: EngineSettings::default(),
            requests: RequestSettings::default(),
            server: jumar_server::Settings::new(Vec::new()),
            api_keys: ApiKeys::default(),
            listen: Listen::default(),
            log: Log::default(),
            file: None,
            origins: Origins::default(),
            notes: Notes::default(),
        }
    }
}

impl Chat {
    /// The template and parsers for a model of this `family`.
    pub fn of(&self, family: &str) -> &ChatSettings {
        let named = self.by_family.iter().find(|(name, _)| names(name, family));
        self.by_family.get(family).or(named.map(|(_, it)| it)).unwrap_or(&self.usual)
    }

    /// Warns of the entries that are for other families than the model's.
    pub fn warn_of_others(&self, family: &str) {
        for other in self.by_family.keys().filter(|other| !names(other, family)) {
            tracing::warn!("models.{other} does not apply to this model; models.{family} would");
        }
    }

    pub(crate) fn each(&mut self) -> impl Iterator<Item = &mut ChatSettings> {
        self.by_family.values_mut().chain([&mut self.usual])
    }
}

/// Whether an entry of this `name` is for `family`. MindIE has one name for all of DeepSeek's.
fn names(name: &str, family: &str) -> bool {
    name == family || name == "deepseekv2" && family.starts_with("deepseek_v3")
}

impl Notes {
    /// Writes the notes to the log.
    pub fn log(&self) {
        if !self.ignored.is_empty() {
            tracing::info!("ignoring what cannot change a result: {}", self.ignored.join(", "));
        }
        self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}
