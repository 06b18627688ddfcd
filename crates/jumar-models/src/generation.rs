//! The model's own defaults for sampling, and the tokens that end its answers.

use std::path::Path;

use jumar_graph::Result;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::json::Json;

/// What `generation_config.json` says.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "these are the file's own keys")]
pub struct GenerationConfig {
    /// From both `generation_config.json` and `config.json`.
    pub end_tokens: Vec<u32>,
    pub do_sample: Option<bool>,
    pub temperature: Option<f32>,
    pub top_k: Option<i64>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum Tokens {
    One(u32),
    Several(Vec<u32>),
}

impl GenerationConfig {
    /// The keys that give sampling defaults.
    pub const KEYS: [&str; 8] = [
        "do_sample",
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
    ];

    pub(crate) fn read(folder: &Path, config: &Json) -> Result<Self> {
        let mut generation = Self::default();
        if let Some(json) = Json::read_if_present(&folder.join("generation_config.json"))? {
            generation = Self { end_tokens: end_tokens(&json)?, ..generation }.updated(&json)?;
        }
        generation.end_tokens.extend(end_tokens(config)?);
        Ok(generation)
    }

    /// These defaults, changed as the operator asks.
    pub(crate) fn overridden(mut self, overrides: &Map<String, Value>) -> Result<Self> {
        let json = Json::of("--override-generation-config", overrides.clone().into());
        // Otherwise a model that is greedy by default would take no notice of it.
        if json.has("temperature") {
            self.do_sample = Some(true);
        }
        self.updated(&json)
    }

    fn updated(self, json: &Json) -> Result<Self> {
        Ok(Self {
            end_tokens: self.end_tokens,
            do_sample: json.get("do_sample")?.or(self.do_sample),
            temperature: json.get("temperature")?.or(self.temperature),
            top_k: json.get("top_k")?.or(self.top_k),
            top_p: json.get("top_p")?.or(self.top_p),
            min_p: json.get("min_p")?.or(self.min_p),
            repetition_penalty: json.get("repetition_penalty")?.or(self.repetition_penalty),
            presence_penalty: json.get("presence_penalty")?.or(self.presence_penalty),
            frequency_penalty: json.get("frequency_penalty")?.or(self.frequency_penalty),
        })
    }
}

fn end_tokens(json: &Json) -> Result<Vec<u32>> {
    Ok(match json.get("eos_token_id")? {
        None => Vec::new(),
        Some(Tokens::One(token)) => vec![token],
        Some(Tokens::Several(tokens)) => tokens,
    })
}
