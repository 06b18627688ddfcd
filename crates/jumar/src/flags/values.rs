//! Parsers for the values of flags.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use jumar_engine::Speculation;
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

pub fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn share(text: &str) -> Result<f64> {
    let share = text.parse()?;
    ensure!(share > 0.0 && share <= 1.0, "it must be above 0 and at most 1");
    Ok(share)
}

pub fn folder(text: &str) -> Result<PathBuf> {
    let path = PathBuf::from(text);
    ensure!(path.is_dir(), "it is not a folder");
    Ok(path)
}

pub fn json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

pub fn speculation(text: &str) -> Result<Speculation> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Config {
        method: String,
        num_speculative_tokens: Option<usize>,
        prompt_lookup_min: Option<usize>,
        prompt_lookup_max: Option<usize>,
    }
    let config: Config = json(text)?;
    ensure!(
        config.method == "ngram",
        "method {:?} is not supported, only \"ngram\"",
        config.method
    );
    let (least, most) = (config.prompt_lookup_min, config.prompt_lookup_max);
    let longest_match = most.unwrap_or(least.unwrap_or(0).max(5));
    let shortest_match = least.unwrap_or(longest_match.min(3));
    let tokens = config.num_speculative_tokens.unwrap_or(5);
    ensure!((1..=64).contains(&tokens), "num_speculative_tokens must be from 1 to 64");
    ensure!(
        (1..=longest_match).contains(&shortest_match) && longest_match <= 64,
        "prompt_lookup_min and prompt_lookup_max must be in order, from 1 to 64"
    );
    Ok(Speculation { tokens, shortest_match, longest_match })
}
