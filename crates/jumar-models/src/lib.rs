//! Configs, checkpoints and one graph builder per model family. Internal to jumar.

mod checkpoint;
mod config;
pub mod decoder;
mod experts;
mod generation;
mod graphs;
mod json;
mod mlp;
mod rope;
pub mod vision;

use std::path::Path;

use jumar_graph::{Float, Result};

pub use crate::checkpoint::{
    Calibration, Coverage, Exported, Recipe, Tensor, Tensors, Weights, export_w8a8,
};
pub use crate::config::TextConfig;
pub use crate::generation::GenerationConfig;
pub use crate::graphs::{Capacity, Graphs, Role};
use crate::json::Json;
pub use crate::rope::Rope;
pub use crate::vision::MediaOptions;
use crate::vision::Vision;

/// A model's folder, of which only the configs and the tensor headers have been read.
pub struct Model {
    /// Its `model_type`.
    pub family: &'static str,
    /// Its decoder.
    pub text: TextConfig,
    /// Its tower and its processor, if it can see.
    pub vision: Option<Box<dyn Vision>>,
    /// Its sampling defaults and end tokens.
    pub generation: GenerationConfig,
    /// The same without the folder's sampling defaults, so with only [`Options::generation`].
    pub neutral_generation: GenerationConfig,
    /// Its tensors.
    pub weights: Weights,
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
}

/// What sets a `model_type` apart. Everything else comes from its config.
struct Family {
    name: &'static str,
    attention: config::Attention,
    sparse: bool,
    vision: Option<vision::Open>,
}

const FAMILIES: [Family; 7] = {
    use config::Attention::{Llama, Qwen2, Qwen3};
    const fn text(name: &'static str, attention: config::Attention) -> Family {
        Family { name, attention, sparse: false, vision: None }
    }
    [
        text("llama", Llama),
        text("qwen2", Qwen2),
        text("qwen3", Qwen3),
        Family { sparse: true, ..text("qwen3_moe", Qwen3) },
        Family { vision: Some(vision::qwen::open_2_5), ..text("qwen2_5_vl", Qwen2) },
        Family { vision: Some(vision::qwen::open_3), ..text("qwen3_vl", Qwen3) },
        Family { vision: Some(vision::idefics3::open), ..text("idefics3", Llama) },
    ]
};

impl Model {
    /// Reads and checks the configs and tensor headers in `folder`.
    pub fn open(folder: &Path, options: &Options) -> Result<Self> {
        let config = Json::read(&folder.join("config.json"))?.overridden(&options.overrides);
        let model_type: String = config.need("model_type")?;
        let Some(family) = FAMILIES.iter().find(|family| family.name == model_type) else {
            let known = FAMILIES.map(|family| family.name).join(", ");
            let problem = format!("{model_type:?} is not supported; these are: {known}");
            return Err(config.error("model_type", problem));
        };

        let text = config.overlaid_by("text_config");
        let weights = Weights::open(folder, &text, options)?;
        let text_config = TextConfig::read(&text, family, &weights)?;
        let sources =
            vision::Sources { folder, config: &config, text: &text_config, weights: &weights };
        let vision = family.vision.map(|open| open(&sources, &options.media)).transpose()?;
        let own = GenerationConfig::read(folder, &text)?;
        let neutral =
            GenerationConfig { end_tokens: own.end_tokens.clone(), ..GenerationConfig::default() };
        Ok(Self {
            family: family.name,
            text: text_config,
            vision,
            generation: own.overridden(&options.generation)?,
            neutral_generation: neutral.overridden(&options.generation)?,
            weights,
        })
    }
}
