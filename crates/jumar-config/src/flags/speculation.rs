//! `--speculative-config`, which takes vLLM's keys.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use jumar_engine::Speculation;
use jumar_graph::{Bits, Setting};
use jumar_models::DrafterSource;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Config, Origin, Quantization, Source};

const AUTO: Speculation = Speculation::AUTO;

#[derive(Clone)]
pub enum SpeculativeConfig {
    Known {
        speculation: Option<Speculation>,
        drafter: Option<DrafterSource<Source>>,
        /// Keys that this method has no use for.
        ignored: Vec<String>,
    },
    /// A method that we lack. None changes an answer, so going without costs only speed.
    Other(String),
}

/// The keys that have not been read yet.
struct Keys(Map<String, Value>);

impl SpeculativeConfig {
    pub fn parse(text: &str) -> Result<Self> {
        let mut keys = Keys(serde_json::from_str(text)?);
        let mut model = keys.take::<String>("model")?;
        let method = keys.take("method")?.or_else(|| model.as_deref().map(method_of));
        let method: String = method.context("it needs a method, such as \"ngram\" or \"mtp\"")?;
        keys.0.remove("enforce_eager");
        let (speculation, drafter) = match method.as_str() {
            "none" => (None, None),
            "auto" => (Some(Speculation { tokens: keys.tokens(AUTO.tokens)?, ..AUTO }), None),
            "ngram" | "[ngram]" => (Some(keys.ngram()?), None),
            "draft_model" => {
                (Some(keys.drafting(AUTO.tokens, 3)?), Some(keys.draft_model(model.take())?))
            }
            // vLLM also has a name for each family's layer, and reads them all as "mtp".
            name if name == "mtp" || name.ends_with("_mtp") => {
                (Some(keys.drafting(1, 1)?), Some(DrafterSource::PredictionLayer))
            }
            _ => return Ok(Self::Other(method)),
        };
        ensure!(
            method != "auto" || keys.is_adaptive()?,
            "adaptive: \"auto\" always is; name a method, such as \"ngram\" or \"mtp\""
        );
        let unused = model.filter(|model| *model != method).map(|_| "model".into());
        let ignored = unused.into_iter().chain(keys.0.keys().cloned()).collect();
        Ok(Self::Known { speculation, drafter, ignored })
    }

    pub fn apply(&self, config: &mut Config) {
        let notes = &mut config.notes.ignored;
        match self {
            Self::Known { speculation, drafter, ignored } => {
                notes.extend(ignored.iter().map(|key| format!("--speculative-config.{key}")));
                (config.engine.speculation, config.drafter) = (*speculation, drafter.clone());
                config.speculates_by_default = false;
                config.origins.set(Setting::SpeculativeConfig, Origin::Flag);
            }
            Self::Other(method) => notes.push(format!("--speculative-config with {method}")),
        }
    }
}

/// Without a method, vLLM tells it from the name of the `model`.
fn method_of(model: &str) -> String {
    let name = model.to_lowercase();
    let is_method = matches!(model, "ngram" | "[ngram]" | "mtp" | "suffix");
    let is_other = ["eagle", "medusa", "speculator"].iter().any(|word| name.contains(word));
    if is_method || is_other { model } else { "draft_model" }.into()
}

impl Keys {
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.0.remove(key).unwrap_or_default();
        serde_json::from_value(value).or_else(|error| bail!("{key}: {error}"))
    }

    fn tokens(&mut self, default: usize) -> Result<usize> {
        let tokens = self.take("num_speculative_tokens")?.unwrap_or(default);
        ensure!((1..=64).contains(&tokens), "num_speculative_tokens must be from 1 to 64");
        Ok(tokens)
    }

    fn is_adaptive(&mut self) -> Result<bool> {
        Ok(self.take("adaptive")?.unwrap_or(true))
    }

    /// By default a draft has up to `most` tokens, or exactly `fixed` if it is not to adapt.
    fn drafting(&mut self, most: usize, fixed: usize) -> Result<Speculation> {
        Ok(match self.is_adaptive()? {
            true => Speculation::drafting(self.tokens(most)?),
            false => Speculation::drafting(self.tokens(fixed)?).fixed(),
        })
    }

    fn ngram(&mut self) -> Result<Speculation> {
        let is_adaptive = self.is_adaptive()?;
        let least = self.take::<usize>("prompt_lookup_min")?;
        let longest = self.take("prompt_lookup_max")?.unwrap_or(least.unwrap_or(0).max(5));
        let (shortest, tokens) = (least.unwrap_or(longest.min(3)), self.tokens(5)?);
        ensure!(
            (1..=longest).contains(&shortest) && longest <= 64,
            "prompt_lookup_min and prompt_lookup_max must be in order, from 1 to 64"
        );
        if let Some(key) = self.0.keys().next() {
            bail!("unknown field `{key}` for \"ngram\"");
        }
        let speculation = Speculation::ngram(tokens, shortest..=longest);
        Ok(if is_adaptive { speculation } else { speculation.fixed() })
    }

    fn draft_model(&mut self, model: Option<String>) -> Result<DrafterSource<Source>> {
        let model = model.context("draft_model needs a model: a folder, or an id on the hub")?;
        let quantization = self.take::<String>("quantization")?.map(|name| {
            Quantization::from_str(&name, true).or_else(|error| bail!("quantization: {error}"))
        });
        // The other names are formats of checkpoints, which are told by their tensors.
        let quantize = match quantization.transpose()? {
            Some(Quantization::W8a8) => Some(Bits::Eight),
            Some(Quantization::W4a8) => Some(Bits::Four),
            _ => None,
        };
        let location = Source { model, revision: self.take("revision")? };
        Ok(DrafterSource::Model { location, quantize })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn applied(value: Value) -> Config {
        let mut config = Config::default();
        config.engine.speculation = Some(Speculation::ngram(9, 1..=1));
        SpeculativeConfig::parse(&value.to_string()).unwrap().apply(&mut config);
        config
    }

    #[test]
    fn each_of_vllms_names_for_a_prediction_layer_means_the_same() {
        for method in ["mtp", "deepseek_mtp", "qwen3_5_mtp", "qwen3_next_mtp", "glm4_moe_mtp"] {
            let config = applied(json!({"method": method, "disable_padded_drafter_batch": true}));
            assert_eq!(config.engine.speculation, Some(Speculation::drafting(1)));
            assert!(matches!(config.drafter, Some(DrafterSource::PredictionLayer)));
            assert_eq!(config.notes.ignored, ["--speculative-config.disable_padded_drafter_batch"]);
        }
    }

    #[test]
    fn a_model_alone_is_a_draft_model_unless_its_name_says_otherwise() {
        let config = applied(json!({"model": "a/b", "revision": "c", "quantization": "w4a8"}));
        let Some(DrafterSource::Model { location, quantize: Some(Bits::Four) }) = config.drafter
        else {
            panic!("{:?}", config.drafter);
        };
        assert_eq!((&*location.model, location.revision.as_deref()), ("a/b", Some("c")));
        let config = applied(json!({"model": "a/EAGLE3-b"}));
        assert_eq!(config.notes.ignored, ["--speculative-config with a/EAGLE3-b"]);
        let config = applied(json!({"model": "[ngram]"}));
        assert_eq!(config.engine.speculation, Some(Speculation::ngram(5, 3..=5)));
    }

    #[test]
    fn a_model_beside_another_method_is_listed_as_ignored() {
        let config = applied(json!({"method": "mtp", "model": "/weights/layer"}));
        assert_eq!(config.notes.ignored, ["--speculative-config.model"]);
    }

    #[test]
    fn none_turns_it_off() {
        let config = applied(json!({"method": "none"}));
        assert_eq!((config.engine.speculation, config.speculates_by_default), (None, false));
    }

    #[test]
    fn a_bad_value_is_refused_by_its_key() {
        for (value, key) in [
            (json!({}), "method"),
            (json!({"method": 3}), "method"),
            (json!({"method": "draft_model"}), "model"),
            (json!({"method": "mtp", "num_speculative_tokens": 0}), "num_speculative_tokens"),
            (json!({"model": "a", "quantization": "nf4"}), "quantization"),
            (json!({"method": "mtp", "adaptive": "no"}), "adaptive"),
            (json!({"method": "auto", "adaptive": false}), "adaptive"),
            (json!({"method": "ngram", "prompt_lookup": 2}), "prompt_lookup"),
        ] {
            let error = SpeculativeConfig::parse(&value.to_string()).err().unwrap().to_string();
            assert!(error.contains(key), "{error}");
        }
    }
}
