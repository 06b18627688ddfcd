//! Configs, checkpoints and one graph builder per model family. Internal to jumar.

mod checkpoint;
mod config;
pub mod decoder;
mod generation;
mod json;
mod mlp;
mod rope;
pub mod vision;

use std::path::Path;

use jumar_graph::{Float, Result};

pub use crate::checkpoint::{Exported, Tensor, Tensors, Weights, export_w8a8};
pub use crate::config::TextConfig;
pub use crate::generation::Generation;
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
    pub generation: Generation,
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
}

/// What sets a `model_type` apart. Everything else comes from its config.
struct Family {
    name: &'static str,
    attention: config::Attention,
    vision: Option<vision::Open>,
}

const FAMILIES: [Family; 6] = {
    use config::Attention::{Llama, Qwen2, Qwen3};
    [
        Family { name: "llama", attention: Llama, vision: None },
        Family { name: "qwen2", attention: Qwen2, vision: None },
        Family { name: "qwen3", attention: Qwen3, vision: None },
        Family { name: "qwen2_5_vl", attention: Qwen2, vision: Some(vision::qwen::open_2_5) },
        Family { name: "qwen3_vl", attention: Qwen3, vision: Some(vision::qwen::open_3) },
        Family { name: "idefics3", attention: Llama, vision: Some(vision::idefics3::open) },
    ]
};

impl Model {
    /// Reads and checks the configs and tensor headers in `folder`.
    pub fn open(folder: &Path, options: &Options) -> Result<Self> {
        let config = Json::read(&folder.join("config.json"))?;
        let model_type: String = config.need("model_type")?;
        let Some(family) = FAMILIES.iter().find(|family| family.name == model_type) else {
            let known = FAMILIES.map(|family| family.name).join(", ");
            let problem = format!("{model_type:?} is not supported; these are: {known}");
            return Err(config.error("model_type", problem));
        };

        let text = config.overlaid_by("text_config");
        let weights = Weights::open(folder, &text, options)?;
        let text_config = TextConfig::read(&text, family.attention, &weights)?;
        let sources =
            vision::Sources { folder, config: &config, text: &text_config, weights: &weights };
        let vision = family.vision.map(|open| open(&sources, &options.media)).transpose()?;
        let generation = Generation::read(folder, &text)?;
        Ok(Self { family: family.name, text: text_config, vision, generation, weights })
    }
}
