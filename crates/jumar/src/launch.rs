//! From a config to a running engine, with everything that can fail quickly done first.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use jumar_config::{Config, Host};
use jumar_frontend::{ChatTokenizer, EngineClient, Planned, Settings};
use jumar_graph::{Backend, Float, Setting};
use jumar_hub::Fetch;
use jumar_models::lora::Lora;
use jumar_models::{DrafterSource, Model};
use jumar_server::{Deployment, Dialect, Models};

use crate::companions::{self, Companion};
use crate::model::{fetch, fetch_tokenizer, open};
use crate::ranks::numa;
use crate::{device, pace, process, ranks, speculation};

/// A model that has been checked and planned.
pub struct Launch {
    pub model: Model,
    /// One for each replica.
    pub backends: Vec<Box<dyn Backend>>,
    pub planned: Planned,
    pub companions: Vec<Companion>,
    pub config: Config,
    folder: PathBuf,
    /// The folder of `--tokenizer`.
    tokenizer: Option<PathBuf>,
    /// What the log must say of the defaults that were chosen or given up.
    pub notes: Vec<String>,
}

/// The engine's settings for running `model` on this host.
pub fn engine_settings(config: &Config, model: &Model) -> Result<Settings> {
    let int8 = model.weights.is_quantized() || device::quantizes(&config.compute, model)?.is_some();
    config.engine_settings(Host {
        memory: ranks::host_memory(),
        accelerated: device::is_accelerated(&config.compute),
        prompt_tokens_beside_streams: pace::prompt_tokens(config, model.text.hidden, int8),
    })
}

impl Launch {
    /// Plans from whatever is at hand. It downloads configs, but no weights.
    pub fn estimate(config: &Config) -> Result<Self> {
        Self::plan(config, fetch(config, Fetch::WithoutWeights)?, true)
    }

    /// Plans to start, downloading the weights only if they will fit.
    pub fn prepare(config: &Config) -> Result<Self> {
        let fits = |launch: Self| match launch.planned.plan.fits() {
            true => Ok(launch),
            false => Err(launch.does_not_fit()),
        };
        let folder = fetch(config, Fetch::WithoutWeights)?;
        let has_draft_model = matches!(config.drafter, Some(DrafterSource::Model { .. }));
        if !has_weights(&folder) || has_draft_model || !config.pooling_models.is_empty() {
            fits(Self::plan(config, folder, true)?)?;
        }
        fits(Self::plan(config, fetch(config, Fetch::Everything)?, false)?)
    }

    fn plan(config: &Config, folder: PathBuf, weights_optional: bool) -> Result<Self> {
        let plan = |config: &Config| Self::plan_exactly(config, folder.clone(), weights_optional);
        numa::choose(config, (&numa::candidates(config), numa::LEAST_WEIGHTS), plan)
    }

    /// Plans with the split that `config` has, where none means one rank.
    fn plan_exactly(config: &Config, folder: PathBuf, weights_optional: bool) -> Result<Self> {
        let mut model = open(config, &folder, weights_optional)?;
        model.lora = Lora::open(&model, &config.lora)?;
        let mut config = config.clone();
        // MindIE starts with a `maxSeqLen` beyond the model's context, so its users' files have it.
        if config.origins.key(Setting::MaxModelLen).is_some() {
            let asked = config.engine.max_model_len;
            config.engine.max_model_len = asked.map(|asked| asked.min(model.text.context));
        }
        let backends = ranks::backends(&config, &model)?;
        let each: Vec<_> = backends.iter().map(AsRef::as_ref).collect();
        let what = if weights_optional { Fetch::WithoutWeights } else { Fetch::Everything };
        let (companions, mut settings) =
            (companions::plan_all(&config, what)?, engine_settings(&config, &model)?);
        settings.resources.other_models = companions::memory_of(&companions);
        let (mut planned, forgone) = speculation::plan(&config, &mut model, &each, settings)?;
        planned.plan.notes.extend(forgone.clone());
        let tokenizer = fetch_tokenizer(&config)?;
        let notes = Vec::from_iter(forgone);
        Ok(Self { model, backends, planned, companions, config, folder, tokenizer, notes })
    }

    /// What the status routes report.
    pub fn deployment(&self) -> Deployment {
        let Config { compute, parallel, memory, server, .. } = &self.config;
        let stored = self.model.weights.tensors().iter().filter(|tensor| tensor.float().is_some());
        let stored = stored.max_by_key(|tensor| tensor.bytes()).and_then(|tensor| tensor.float());
        let dtype = match compute.float().or(stored) {
            Some(Float::Bf16) => "bfloat16",
            Some(Float::F16) => "float16",
            _ => "float32",
        };
        Deployment {
            weight_path: self.folder.display().to_string(),
            dtype: dtype.into(),
            device: device::name(compute),
            world_size: ranks::count(parallel),
            npu_mem_size: memory.cache.map_or(-1, |bytes| (bytes.0 >> 30) as i64),
            ..server.deployment.clone()
        }
    }

    /// Reads the tokenizers and the weights.
    pub fn start(self) -> Result<Models> {
        let (began, plan) = (Instant::now(), self.planned.plan.clone());
        self.config.chat.warn_of_others(self.model.family);
        let mut chat = self.config.chat.of(self.model.family).clone();
        chat.bare_join = self.config.server.dialect == Dialect::Mindie;
        let text =
            ChatTokenizer::open_with(self.tokenizer.as_ref().unwrap_or(&self.folder), &chat)?;
        let (tokens, vocabulary) = (text.vocabulary(), self.model.text.vocabulary);
        ensure!(
            self.tokenizer.is_none() || tokens <= vocabulary,
            "--tokenizer: it has {tokens} tokens, but the model has only {vocabulary}"
        );
        if self.config.engine.max_model_len.is_none() && plan.context < self.model.text.context {
            let (most, context) = (self.model.text.context, plan.context);
            tracing::warn!("the model's context of {most} does not fit in memory; using {context}");
        }
        if matches!(self.config.drafter, Some(DrafterSource::Model { quantize: Some(_), .. }))
            && device::likely_kernels(&self.config.compute).is_none()
        {
            tracing::warn!(
                "ignoring --speculative-config.quantization, which only the CPU applies; give it a \
                 draft model from `jumar quantize`"
            );
        }
        if self.model.pooling.is_some() && self.config.engine.speculation.is_some() {
            tracing::warn!("ignoring --speculative-config, since this model generates no tokens");
        }
        let (engine, is_linked) = (&self.config.engine, self.config.kv_transfer.is_on);
        if self.model.pooling.is_some() && (is_linked || engine.store.is_on()) {
            tracing::warn!("this model generates no tokens, so no KV blocks are kept or exchanged");
        } else if engine.store.extends_prefix_cache() && !engine.enable_prefix_caching {
            tracing::warn!("no KV blocks are kept for later requests, since prefix caching is off");
        }
        for note in self.notes.into_iter().chain(self.planned.lowered_limits()) {
            tracing::info!("{note}");
        }
        if let Some(asked) = self.config.memory.limit.filter(|&asked| asked > plan.limit) {
            tracing::warn!(
                "--memory-limit is {asked}, but there is only {}; using that",
                plan.limit
            );
        }
        let (family, bar) =
            (self.model.family, process::progress("loading", plan.parts[0].bytes.0));
        let engine = EngineClient::start(self.model, text, self.planned, &|bytes| bar.inc(bytes))?;
        bar.finish_and_clear();
        tracing::info!(
            "loaded {family} in {:.2} s on {}; context {}, cache {} tokens, at most {}",
            began.elapsed().as_secs_f32(),
            self.backends[0].describe(),
            plan.context,
            plan.cache_tokens(),
            plan.total(),
        );
        let others = self.companions.into_iter().map(|other| other.start(&engine));
        Ok(Models { others: others.collect::<Result<_>>()?, first: engine })
    }
}

fn has_weights(folder: &Path) -> bool {
    let mut entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| entry.path().extension().is_some_and(|kind| kind == "safetensors"))
}
