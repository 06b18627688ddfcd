//! Configs, checkpoints and one graph builder per model family. Internal to jumar.

mod checkpoint;
mod config;
pub mod decoder;
mod digest;
mod drafter;
mod experts;
mod export;
mod families;
mod generation;
mod graphs;
mod json;
pub mod lora;
mod mlp;
pub mod pooling;
mod rope;
pub mod vision;

use std::path::Path;

use jumar_graph::{Error, Float, Result, Setting};

pub use crate::checkpoint::{Tensor, Tensors, Weights};
pub use crate::config::TextConfig;
pub use crate::drafter::{Drafter, DrafterSource};
pub use crate::export::{Calibration, Coverage, Exported, Recipe, export};
use crate::families::FAMILIES;
pub use crate::generation::GenerationConfig;
pub use crate::graphs::{Capacity, Graphs, Role};
use crate::json::Json;
use crate::pooling::{Head, Pooling, Runner};
pub use crate::rope::Rope;
pub use crate::vision::MediaOptions;
use crate::vision::Vision;

/// A model's folder, of which only the configs and the tensor headers have been read.
pub struct Model {
    /// Its `model_type`.
    pub family: &'static str,
    /// Its decoder, or its encoder of text.
    pub text: TextConfig,
    /// Its tower and its processor, if it can see.
    pub vision: Option<Box<dyn Vision>>,
    /// Its sampling defaults and end tokens.
    pub generation: GenerationConfig,
    /// Its end tokens, and only those sampling defaults that [`Options::generation`] gives.
    pub neutral_generation: GenerationConfig,
    /// Its tensors.
    pub weights: Weights,
    /// What guesses tokens for it, if [`Options::drafter`] asked for that.
    pub drafter: Option<Drafter>,
    /// Its prediction layer, if it has one and no drafter was asked for. It may be made the `drafter`.
    pub spare_drafter: Option<Drafter>,
    /// How it pools, if it is an embedder or a reranker.
    pub pooling: Option<Pooling>,
    /// Its adapters, once they have been [opened](lora::Lora::open).
    pub lora: Option<lora::Lora>,
    /// The [`Options::overrides`] that it was opened with.
    pub overrides: serde_json::Map<String, serde_json::Value>,
}

/// How to open a model.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What f32 weights become in memory. By default that is a 16-bit format.
    pub dtype: Option<Float>,
    /// Replaces the limits in the processor's config.
    pub media: MediaOptions,
    /// Accept a folder without weights, and assume their formats. Such a model can be planned
    /// but not loaded.
    pub weights_optional: bool,
    /// Replaces keys of `config.json`. They apply to its `text_config` too, and an object given
    /// for that or for `vision_config` replaces only the keys that it has.
    pub overrides: serde_json::Map<String, serde_json::Value>,
    /// Replaces the sampling defaults of `generation_config.json`, by [`GenerationConfig::KEYS`].
    pub generation: serde_json::Map<String, serde_json::Value>,
    /// Open a drafter too.
    pub drafter: Option<DrafterSource>,
    /// The kind of model that it must be. By default its folder tells.
    pub runner: Option<Runner>,
}

impl Model {
    /// Reads and checks the configs and tensor headers in `folder`.
    pub fn open(folder: &Path, options: &Options) -> Result<Self> {
        let config = Json::read(&folder.join("config.json"))?.overridden(&options.overrides);
        let model_type: String = config.need("model_type")?;
        let Some(family) = FAMILIES.iter().find(|family| family.name == model_type) else {
            let known = Vec::from_iter(FAMILIES.iter().map(|family| family.name)).join(", ");
            let problem = format!("{model_type:?} is not supported; these are: {known}");
            return Err(config.error("model_type", problem));
        };

        let text = config.overlaid_by("text_config");
        let weights = Weights::open(folder, &text, options)?;
        let mut text_config = (family.decoder)(&text, &weights)?;
        let pooling = Pooling::read(folder, &config, (&mut text_config, &weights), options.runner)?;
        if pooling.is_some() && options.drafter.is_some() {
            let problem = "an embedder or a reranker generates no tokens to guess";
            return Err(Error::of_setting(Setting::SpeculativeConfig, problem));
        }
        let reads_states = |it: &Pooling| matches!(it.head, None | Some(Head::Classifier { .. }));
        if pooling.as_ref().is_some_and(reads_states) && weights.is_rotated()? {
            let problem = "QuaRot has turned its hidden states and taken the gains out of its last \
                           norm, so they cannot be pooled; quantize it without that step";
            return Err(Error::at(folder.display(), problem));
        }
        let sources =
            vision::Sources { folder, config: &config, text: &text_config, weights: &weights };
        let vision = family.vision.map(|open| open(&sources, &options.media)).transpose()?;
        let own = GenerationConfig::read(folder, &text)?;
        let neutral =
            GenerationConfig { end_tokens: own.end_tokens.clone(), ..GenerationConfig::default() };
        let model = Self {
            family: family.name,
            text: text_config,
            vision,
            generation: own.overridden(&options.generation)?,
            neutral_generation: neutral.overridden(&options.generation)?,
            weights,
            drafter: None,
            spare_drafter: None,
            pooling,
            lora: None,
            overrides: options.overrides.clone(),
        };
        let open = |it| Drafter::open(it, (&model, &text, family.prediction_layer), options);
        Ok(match &options.drafter {
            Some(source) => Self { drafter: Some(open(source)?), ..model },
            None => Self { spare_drafter: open(&DrafterSource::PredictionLayer).ok(), ..model },
        })
    }
}
