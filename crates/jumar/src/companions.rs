//! The embedders and rerankers of `--pooling-model`. They are planned before the first model, which
//! gets the memory that they leave, and started after it.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Error, Result, anyhow, ensure};
use jumar_config::{Config, PoolingModel};
use jumar_engine::{CacheSize, OtherModels};
use jumar_frontend::{ChatTokenizer, EngineClient, Planned};
use jumar_hub::Fetch;
use jumar_models::Model;

use crate::launch::engine_settings;
use crate::model::{fetch, open};
use crate::{process, ranks};

/// Passages are seldom longer, and a decoder's KV cache would take as much as a chat model's.
const DEFAULT_CONTEXT: usize = 8192;

/// One that has been checked and planned.
pub struct Companion {
    pub spec: PoolingModel,
    pub model: Model,
    pub planned: Planned,
    folder: PathBuf,
}

/// Plans each of those in `config`, after downloading `what`.
pub fn plan_all(config: &Config, what: Fetch) -> Result<Vec<Companion>> {
    let plan = |spec| Companion::plan(config, spec, what).map_err(|error| blame(spec, error));
    config.pooling_models.iter().map(plan).collect()
}

/// What the first model's plan must leave for `all`.
pub fn memory_of(all: &[Companion]) -> OtherModels {
    let mut sum = OtherModels::default();
    for Companion { planned: Planned { plan, .. }, .. } in all {
        let cards = plan.devices.iter().filter(|device| device.limit.is_some());
        sum.host.0 += plan.total().0;
        sum.device.0 += cards.map(|card| card.total().0).sum::<u64>();
    }
    sum
}

impl Companion {
    fn plan(first: &Config, spec: &PoolingModel, what: Fetch) -> Result<Self> {
        ensure!(!ranks::is_job(), "where ranks are processes there can be only one model");
        let config = first.of_pooling_model(spec);
        let folder = fetch(&config, what)?;
        let model = open(&config, &folder, what == Fetch::WithoutWeights)?;
        let mut settings = engine_settings(&config, &model)?;
        settings.resources.cache_size = CacheSize::Least;
        settings.engine.max_model_len.get_or_insert(model.text.context.min(DEFAULT_CONTEXT));
        // A stream of the first model waits for each of its steps.
        let (step, pace) = (
            &mut settings.engine.max_num_batched_tokens,
            settings.resources.prompt_tokens_beside_streams,
        );
        *step = pace.filter(|_| !model.text.is_encoder()).map_or(*step, |pace| pace.min(*step));
        let planned = Planned::beside(&model, &*ranks::backends(&config, &model)?[0], &settings)?;
        Ok(Self { spec: spec.clone(), model, planned, folder })
    }

    /// Reads its tokenizer and its weights, and returns it with its name.
    pub fn start(self, first: &EngineClient) -> Result<(String, EngineClient)> {
        let Self { spec, model, planned, folder } = self;
        let (began, family) = (Instant::now(), model.family);
        let bar = process::progress("loading", planned.plan.parts[0].bytes.0);
        let start = || -> Result<_> {
            let parts = (model, ChatTokenizer::open(&folder)?, planned);
            Ok(EngineClient::start_beside(Some(first), parts, &|bytes| bar.inc(bytes))?)
        };
        let engine = start().map_err(|error| blame(&spec, error))?;
        bar.finish_and_clear();
        tracing::info!(
            "loaded {family} as {:?} in {:.2} s, to {}; context {}",
            spec.name,
            began.elapsed().as_secs_f32(),
            engine.task().verb(),
            engine.context(),
        );
        Ok((spec.name, engine))
    }
}

fn blame(PoolingModel { name, key, .. }: &PoolingModel, error: Error) -> Error {
    match key {
        Some(key) => anyhow!("{key}: {error:#}"),
        None => anyhow!("--pooling-model {name}: {error:#}"),
    }
}
