//! `tokenizer_config.json` and `special_tokens_map.json`: what `tokenizer.json` leaves unsaid.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::Error;
use crate::files::read_json;

pub const FILE: &str = "tokenizer_config.json";

#[derive(Default, Deserialize)]
pub struct Config {
    tokenizer_class: Option<String>,
    pub legacy: Option<bool>,
    pub add_prefix_space: Option<bool>,
    pub add_bos_token: Option<bool>,
    pub add_eos_token: Option<bool>,
    added_tokens_decoder: Option<BTreeMap<u32, Added>>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// As [`AddedToken`], but older files leave flags out.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Added {
    content: String,
    special: bool,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
}

impl Config {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let mut config: Self = read_json(&folder.join(FILE))?.unwrap_or_default();
        // The map predates `added_tokens_decoder`, and transformers reads it only in its absence.
        if config.added_tokens_decoder.is_none() {
            let map: Option<Map<_, _>> = read_json(&folder.join("special_tokens_map.json"))?;
            config.other.extend(map.into_iter().flatten());
        }
        Ok(config)
    }

    /// The tokenizer's class, less the suffix of its fast variant.
    pub fn class(&self) -> Option<&str> {
        self.tokenizer_class.as_deref().map(|class| class.trim_end_matches("Fast"))
    }

    /// Whether the class is the one that comes as Python code with Kimi's checkpoints.
    pub fn is_kimi(&self) -> bool {
        self.class() == Some("TikTokenTokenizer")
    }

    /// A key that has no meaning to the tokenizer.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.other.get(key)
    }

    /// The added tokens, in order of id.
    pub fn added_tokens(&self) -> impl Iterator<Item = (u32, AddedToken)> {
        self.added_tokens_decoder.iter().flatten().map(|(&id, token)| {
            let added = AddedToken::from(&token.content, token.special)
                .single_word(token.single_word)
                .lstrip(token.lstrip)
                .rstrip(token.rstrip)
                .normalized(token.normalized.unwrap_or(!token.special));
            (id, added)
        })
    }

    /// The spelling of the token with a name such as `bos_token`.
    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens().find_map(|(key, spelling)| (key == name).then_some(spelling))
    }

    /// Pairs such as `("bos_token", "<s>")`. Templates see them as variables.
    pub fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let model_specific = self.other.get("extra_special_tokens").and_then(Value::as_object);
        self.other
            .iter()
            .filter(|(name, _)| name.ends_with("_token"))
            .chain(model_specific.into_iter().flatten())
            .filter_map(|(name, token)| Some((name.as_str(), spelling(token)?)))
    }

    /// Every spelling that is declared special, with a name or without.
    pub fn special_spellings(&self) -> impl Iterator<Item = &str> {
        ["additional_special_tokens", "extra_special_tokens"]
            .into_iter()
            .filter_map(|key| self.other.get(key)?.as_array())
            .flatten()
            .filter_map(spelling)
            .chain(self.named_tokens().map(|(_, spelling)| spelling))
    }
}

/// A token is saved either as its spelling or as an object with flags.
fn spelling(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}
