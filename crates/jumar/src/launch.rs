//! From settings to a running engine, with everything that can fail quickly done first.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use jumar_engine::{Engine, Planned, Text};
use jumar_graph::{Backend, Float};
use jumar_hub::Fetch;
use jumar_models::{Model, Options};
use jumar_server::{Deployment, Dialect};

use crate::device::{self, Place};
use crate::settings::{Compute, Settings};
use crate::{pace, process, ranks};

/// A model that has been checked and planned.
pub struct Launch {
    pub model: Model,
    /// One for each replica.
    pub backends: Vec<Box<dyn Backend>>,
    pub planned: Planned,
    pub settings: Settings,
    folder: PathBuf,
}

impl Compute {
    /// The model in `folder` as it comes, and the backend that it gets on one rank.
    pub fn open(&self, folder: &Path) -> Result<(Model, Box<dyn Backend>)> {
        let model = Model::open(folder, &Options { dtype: self.float(), ..Options::default() })?;
        let backend = device::backend(self, Place::alone(self), &model)?;
        Ok((model, backend))
    }
}

impl Settings {
    /// The model in `folder`, as these settings have it.
    pub fn open(&self, folder: &Path, weights_optional: bool) -> Result<Model> {
        let dtype = self.compute.float();
        Ok(Model::open(folder, &Options { dtype, weights_optional, ..self.model.clone() })?)
    }
}

impl Launch {
    /// Plans from whatever is at hand. It downloads configs, but no weights.
    pub fn estimate(settings: &Settings) -> Result<Self> {
        Self::plan(settings, settings.fetch(Fetch::WithoutWeights)?, true)
    }

    /// Plans to start, downloading the weights only if they will fit.
    pub fn prepare(settings: &Settings) -> Result<Self> {
        let fits = |launch: Self| match launch.planned.plan.fits() {
            true => Ok(launch),
            false => Err(launch.does_not_fit()),
        };
        let folder = settings.fetch(Fetch::WithoutWeights)?;
        if !has_weights(&folder) {
            fits(Self::plan(settings, folder, true)?)?;
        }
        fits(Self::plan(settings, settings.fetch(Fetch::Everything)?, false)?)
    }

    fn plan(settings: &Settings, folder: PathBuf, weights_optional: bool) -> Result<Self> {
        let model = settings.open(&folder, weights_optional)?;
        let mut settings = settings.clone();
        // MindIE starts with a `maxSeqLen` beyond the model's context, so its users' files have it.
        if settings.keys.get("--max-model-len").is_some() {
            let asked = settings.engine.max_model_len;
            settings.engine.max_model_len = asked.map(|asked| asked.min(model.text.context));
        }
        let int8 = model.weights.is_quantized() || device::quantizes(&settings.compute, &model)?;
        settings.engine.prompt_tokens_beside_streams =
            pace::prompt_tokens(&settings, model.text.hidden, int8);
        let backends = ranks::backends(&settings, &model)?;
        let each: Vec<_> = backends.iter().map(AsRef::as_ref).collect();
        let planned = Planned::new(&model, &each, &settings.for_engine()?)?;
        Ok(Self { model, backends, planned, settings, folder })
    }

    /// What the status routes report.
    pub fn deployment(&self) -> Deployment {
        let Settings { compute, split, memory, server, .. } = &self.settings;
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
            world_size: ranks::count(split),
            npu_mem_size: memory.cache.map_or(-1, |bytes| (bytes.0 >> 30) as i64),
            ..server.deployment.clone()
        }
    }

    /// Reads the tokenizer and the weights.
    pub fn start(self) -> Result<Engine> {
        let (began, plan) = (Instant::now(), self.planned.plan.clone());
        self.settings.chat.warn_of_others(self.model.family);
        let mut chat = self.settings.chat.of(self.model.family).clone();
        chat.bare_join = self.settings.server.dialect == Dialect::Mindie;
        let text = Text::open_with(&self.folder, &chat)?;
        if self.settings.engine.max_model_len.is_none() && plan.context < self.model.text.context {
            let (most, context) = (self.model.text.context, plan.context);
            tracing::warn!("the model's context of {most} does not fit in memory; using {context}");
        }
        if let Some(limits) = plan.lowered_limits() {
            tracing::info!("{limits}");
        }
        if let Some(asked) = self.settings.memory.limit.filter(|&asked| asked > plan.limit) {
            tracing::warn!(
                "--memory-limit is {asked}, but there is only {}; using that",
                plan.limit
            );
        }
        let (family, bar) =
            (self.model.family, process::progress("loading", plan.parts[0].bytes.0));
        let engine = Engine::start(self.model, text, self.planned, &|bytes| bar.inc(bytes))?;
        bar.finish_and_clear();
        tracing::info!(
            "loaded {family} in {:.2} s on {}; context {}, cache {} tokens, at most {}",
            began.elapsed().as_secs_f32(),
            self.backends[0].describe(),
            plan.context,
            plan.cache_tokens(),
            plan.total(),
        );
        Ok(engine)
    }
}

fn has_weights(folder: &Path) -> bool {
    let mut entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| entry.path().extension().is_some_and(|kind| kind == "safetensors"))
}
