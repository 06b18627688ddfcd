//! The flags that change how answers are generated when a request does not say.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail};
use clap::Args;
use jumar_frontend::MAX_LOGPROBS;
use jumar_models::GenerationConfig;
use serde_json::{Map, Value};

use super::values::json;
use super::{FlagGroup, set_if_given};
use crate::Config;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct GenerationFlags {
    /// Replaces the model's sampling defaults, as in '{"temperature": 0.6}'
    #[arg(long, value_name = "JSON", value_parser = overrides)]
    override_generation_config: Option<Overrides>,
    /// The most alternatives that a request may ask logprobs to list [default and limit: 20]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    max_logprobs: Option<i64>,
    /// vLLM's choice of a library for grammars
    #[arg(long, hide = true, value_parser = only_a_backend)]
    structured_outputs_config: Option<()>,
}

#[derive(Clone)]
struct Overrides {
    sampling: Map<String, Value>,
    /// As in vLLM, this is the longest answer that any request gets.
    max_new_tokens: Option<usize>,
}

fn overrides(text: &str) -> Result<Overrides> {
    let mut sampling: Map<String, Value> = json(text)?;
    let most = sampling.remove("max_new_tokens").unwrap_or_default();
    let most: Option<NonZeroUsize> = serde_json::from_value(most)
        .ok()
        .context("max_new_tokens must be a whole number above 0")?;
    if let Some(key) = sampling.keys().find(|key| !GenerationConfig::KEYS.contains(&key.as_str())) {
        bail!(
            "{key} is not supported; these are: max_new_tokens, {}",
            GenerationConfig::KEYS.join(", ")
        );
    }
    Ok(Overrides { sampling, max_new_tokens: most.map(usize::from) })
}

fn only_a_backend(text: &str) -> Result<()> {
    let config: Map<String, Value> = json(text)?;
    match config.keys().find(|key| !matches!(key.as_str(), "backend" | "disable_fallback")) {
        Some(key) => bail!("{key} is not supported, only backend and disable_fallback"),
        None => Ok(()),
    }
}

impl FlagGroup for GenerationFlags {
    fn apply(&self, config: &mut Config) {
        if let Some(overrides) = &self.override_generation_config {
            config.model.generation.clone_from(&overrides.sampling);
            set_if_given(&mut config.requests.max_output_tokens, &overrides.max_new_tokens);
        }
        // To vLLM, -1 means any number. A line that asks for more than there are must still start.
        match self.max_logprobs.map(|most| (most, usize::try_from(most))) {
            Some((_, Ok(most @ ..=MAX_LOGPROBS))) => config.requests.max_logprobs = most,
            Some((most, _)) => config.notes.warnings.push(format!(
                "--max-logprobs is {most}, but a request for more than {MAX_LOGPROBS} is refused"
            )),
            None => {}
        }
        if self.structured_outputs_config.is_some() {
            config.notes.ignored.push("--structured-outputs-config".into());
        }
    }
}
