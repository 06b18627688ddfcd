//! From flags to a running engine, with everything that can fail quickly done first.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use jumar_cpu::Cpu;
use jumar_engine::{Engine, Planned, Settings, Text};
use jumar_graph::Backend;
use jumar_hub::Fetch;
use jumar_models::{Model, Options};

use crate::flags::{Compute, EngineFlags, Source};
use crate::process;

/// A model that has been checked and planned.
pub struct Launch {
    pub model: Model,
    pub backend: Cpu,
    pub planned: Planned,
    pub settings: Settings,
    folder: PathBuf,
}

impl Source {
    pub fn fetch(&self, what: Fetch) -> Result<PathBuf> {
        Ok(jumar_hub::resolve(&self.model, self.revision.as_deref(), what)?)
    }
}

impl Compute {
    /// The model in `folder` as it comes, and the backend that these flags give it.
    pub fn open(&self, folder: &Path) -> Result<(Model, Cpu)> {
        let model = Model::open(folder, &Options { dtype: self.float(), ..Options::default() })?;
        let backend = self.backend(&model)?;
        Ok((model, backend))
    }
}

impl Launch {
    /// Plans from whatever is at hand. It downloads configs, but no weights.
    pub fn estimate(flags: &EngineFlags, settings: Settings) -> Result<Self> {
        Self::plan(flags, settings, flags.source.fetch(Fetch::WithoutWeights)?, true)
    }

    /// Plans to start, downloading the weights only if they will fit.
    pub fn prepare(flags: &EngineFlags, settings: Settings) -> Result<Self> {
        let fits = |launch: Self| match launch.planned.plan.fits() {
            true => Ok(launch),
            false => Err(launch.does_not_fit()),
        };
        let folder = flags.source.fetch(Fetch::WithoutWeights)?;
        if !has_weights(&folder) {
            fits(Self::plan(flags, settings.clone(), folder, true)?)?;
        }
        fits(Self::plan(flags, settings, flags.source.fetch(Fetch::Everything)?, false)?)
    }

    fn plan(
        flags: &EngineFlags,
        settings: Settings,
        folder: PathBuf,
        weights_optional: bool,
    ) -> Result<Self> {
        let media = flags.media.mm_processor_kwargs.clone().unwrap_or_default();
        let model = Model::open(
            &folder,
            &Options { dtype: flags.compute.float(), media, weights_optional },
        )?;
        let backend = flags.compute.backend(&model)?;
        let planned = Planned::new(&model, &backend, &settings)?;
        Ok(Self { model, backend, planned, settings, folder })
    }

    /// Reads the tokenizer and the weights.
    pub fn start(self) -> Result<Engine> {
        let (began, plan) = (Instant::now(), self.planned.plan.clone());
        let text = Text::open(&self.folder)?;
        if self.settings.max_model_len.is_none() && plan.context < self.model.text.context {
            let (most, context) = (self.model.text.context, plan.context);
            tracing::warn!("the model's context of {most} does not fit in memory; using {context}");
        }
        let (family, bar) =
            (self.model.family, process::progress("loading", plan.parts[0].bytes.0));
        let engine = Engine::start(self.model, text, self.planned, &|bytes| bar.inc(bytes))?;
        bar.finish_and_clear();
        tracing::info!(
            "loaded {family} in {:.2} s on {}; context {}, cache {} tokens, at most {}",
            began.elapsed().as_secs_f32(),
            self.backend.describe(),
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
