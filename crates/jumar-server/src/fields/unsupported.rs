//! Fields of OpenAI and vLLM that would change the result, and that this server does not honour.
//!
//! Ignoring one would give a wrong answer that looks right, so each is refused by name. Clients
//! often send them switched off, though, and that is accepted.

use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::error::ApiError;
use crate::json::Json;

/// A field's name, and the values besides `null` with which it changes nothing.
type Field = (&'static str, &'static [&'static str]);

const FIELDS: &[Field] = &[
    // Tools, in OpenAI's former words.
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("web_search_options", &[]),
    // Constrained output.
    ("structural_tag", &[]),
    ("guided_whitespace_pattern", &[]),
    // Reasoning.
    ("verbosity", &[r#""medium""#]),
    // Sampling.
    ("use_beam_search", &["false"]),
    ("bad_words", &["[]"]),
    ("allowed_token_ids", &[]),
    ("logits_processors", &["[]"]),
    ("repetition_detection", &[]),
    ("watermarking", &["false"]),
    // The prompt.
    ("suffix", &[r#""""#]),
    ("chat_template", &[]),
    ("documents", &["[]"]),
    ("prompt_embeds", &[]),
    ("media_io_kwargs", &["{}"]),
    // The reply.
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("moderation", &[]),
    ("logprob_token_ids", &[]),
    ("return_token_ids", &["false"]),
    ("return_prompt_text", &["false"]),
    // The engine. A salt changes no token, but its sender relies on a private prefix cache.
    ("cache_salt", &[]),
    ("kv_transfer_params", &["{}"]),
    ("ec_transfer_params", &["{}"]),
    ("vllm_xargs", &["{}"]),
];

pub fn refuse_unsupported(json: &Json) -> Result<(), ApiError> {
    match json.read::<Offender>()?.0 {
        None => Ok(()),
        Some((name, [])) => Err(unsupported(name, "is not supported")),
        Some((name, neutral)) => {
            Err(unsupported(name, format_args!("is supported only as {}", neutral.join(" or "))))
        }
    }
}

pub fn unsupported(field: &str, problem: impl fmt::Display) -> ApiError {
    ApiError::invalid(field, problem).coded("unsupported_parameter")
}

fn is_neutral(mut value: Value, neutral: &[&str]) -> bool {
    if let Value::Object(members) = &mut value {
        members.retain(|_, member| !member.is_null());
    }
    let spells = |text: &&str| serde_json::from_str(text).is_ok_and(|read: Value| read == value);
    value.is_null() || neutral.iter().any(spells)
}

/// The first of [`FIELDS`] that a body has switched on.
struct Offender(Option<Field>);

impl<'de> Deserialize<'de> for Offender {
    fn deserialize<D: Deserializer<'de>>(body: D) -> Result<Self, D::Error> {
        body.deserialize_map(Self(None))
    }
}

impl<'de> Visitor<'de> for Offender {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(key) = members.next_key::<String>()? {
            let Some(&(name, neutral)) = FIELDS.iter().find(|(name, _)| *name == key) else {
                members.next_value::<IgnoredAny>()?;
                continue;
            };
            if !is_neutral(members.next_value()?, neutral) {
                self.0.get_or_insert((name, neutral));
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refused(name: &str, value: &str) -> Option<String> {
        let body = format!(r#"{{"prompt": "a", "{name}": {value}}}"#);
        refuse_unsupported(&Json::new(body.as_bytes()).unwrap()).err().and_then(|error| error.param)
    }

    #[test]
    fn each_field_is_refused_by_name_unless_it_is_off() {
        for &(name, neutral) in FIELDS {
            assert_eq!(refused(name, r#"["on"]"#).as_deref(), Some(name));
            for value in neutral.iter().chain(&["null"]) {
                assert_eq!(refused(name, value), None, "{name}: {value}");
            }
        }
    }

    #[test]
    fn each_field_is_documented() {
        let page = include_str!("../../../../docs/api.md");
        for (name, _) in FIELDS {
            assert!(page.contains(&format!("`{name}`")), "docs/api.md lacks {name}");
        }
    }
}
