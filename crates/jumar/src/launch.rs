//! From flags to a running engine, with everything that can fail quickly done first.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Error, Result, anyhow};
use jumar_cpu::Cpu;
use jumar_engine::{Bytes, CacheSize, Engine, Plan, Planned, Settings, Text};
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
    settings: Settings,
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

    /// What is needed, what there is, and settings that would fit.
    pub fn does_not_fit(&self) -> Error {
        let plan = &self.planned.plan;
        let mut parts: Vec<_> = plan.parts.iter().collect();
        parts.sort_by_key(|part| std::cmp::Reverse(part.bytes));
        let largest: Vec<_> =
            parts[..3].iter().map(|p| format!("{} {}", p.name, p.bytes)).collect();
        let (Bytes(needed), Bytes(limit)) = (plan.total(), plan.limit);
        anyhow!(
            "not enough memory: {} ({needed} bytes) are needed, and the limit is {} ({limit} bytes)\n\
             The largest parts: {}. `jumar plan` shows them all.\n\
             It would fit with:\n  {}",
            plan.total(),
            plan.limit,
            largest.join(", "),
            self.remedies().join("\n  or "),
        )
    }

    /// Changes to the flags, each of which has been planned and found to fit.
    pub fn remedies(&self) -> Vec<String> {
        let fitting = |backend: Cpu, max_model_len| {
            let settings =
                Settings { max_model_len, cache_size: CacheSize::Fill, ..self.settings.clone() };
            Planned::new(&self.model, &backend, &settings).ok().map(|p| p.plan).filter(Plan::fits)
        };
        let (plan, mut remedies) = (&self.planned.plan, Vec::new());
        let may_quantize = !self.backend.quantize && !self.model.weights.is_quantized();
        for quantize in [false, true].into_iter().filter(|&quantize| !quantize || may_quantize) {
            let backend = Cpu { quantize: self.backend.quantize || quantize, ..self.backend };
            let mut contexts =
                std::iter::successors(Some(plan.context), |&c| (c >= 512).then_some(c / 2));
            let Some(found) = contexts.find_map(|context| fitting(backend, Some(context))) else {
                continue;
            };
            let fixed_cache = matches!(self.settings.cache_size, CacheSize::Exactly(_));
            let flags = [
                quantize.then(|| "--quantization w8a8".to_owned()),
                (found.context < plan.context)
                    .then(|| format!("--max-model-len {}", found.context)),
                fixed_cache.then(|| "no --kv-cache-memory-bytes".to_owned()),
            ];
            remedies.push(flags.into_iter().flatten().collect::<Vec<_>>().join(" and "));
        }
        let mib = plan.total().0.div_ceil(1 << 20);
        remedies.push(format!("--memory-limit {mib}MiB, on a machine that has it"));
        remedies
    }
}

fn has_weights(folder: &Path) -> bool {
    let mut entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| entry.path().extension().is_some_and(|kind| kind == "safetensors"))
}
