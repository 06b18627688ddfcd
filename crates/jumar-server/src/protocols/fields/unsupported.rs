//! The one table of fields that would change the result, and that some route does not honour.
//!
//! Ignoring one would give a wrong answer that looks right, so each is refused by name. Clients
//! often send them switched off, though, and that is accepted.

use std::collections::HashMap;
use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::error::ApiError;
use crate::json::{Json, lax};

/// The top of a body on the routes for chats and completions.
const OPENAI: u8 = 1;
/// Inside `parameters`, on TGI's, Triton's and the native routes.
const PARAMETERS: u8 = 2;
/// The top of a body on those routes. No field of the table is read there.
const OUTSIDE_PARAMETERS: u8 = 4;
/// The top of a body in the form of vLLM's `/generate`.
const VLLM: u8 = 8;
/// The top of a body on Anthropic's routes, and on `/v1/responses`.
const MESSAGES: u8 = 16;
const RESPONSES: u8 = 32;
/// Wherever the sampling fields stand at the top of a body.
const FLAT: u8 = OPENAI | VLLM | MESSAGES | RESPONSES;
/// Wherever a conversation is taken.
const CHATS: u8 = OPENAI | MESSAGES | RESPONSES;

struct Field {
    name: &'static str,
    /// The values besides `null` with which it changes nothing.
    neutral: &'static [&'static str],
    /// The locations above in which it is not refused.
    allowed: u8,
    /// What to send instead.
    advice: Option<&'static str>,
}

type Neutral = &'static [&'static str];

const fn never(name: &'static str, neutral: Neutral) -> Field {
    Field { name, neutral, allowed: 0, advice: None }
}

const fn respelt(name: &'static str, neutral: Neutral, advice: &'static str) -> Field {
    Field { advice: Some(advice), ..never(name, neutral) }
}

const fn only(allowed: u8, name: &'static str, neutral: Neutral) -> Field {
    Field { allowed, ..never(name, neutral) }
}

/// A field that every route has, inside `parameters` on the routes that take those.
const fn common(name: &'static str) -> Field {
    only(FLAT | PARAMETERS, name, &[])
}

/// A field of `parameters` that is not part of OpenAI's or vLLM's protocol, whose routes skip it.
const fn parameter(name: &'static str, neutral: Neutral) -> Field {
    only(FLAT | PARAMETERS, name, neutral)
}

/// Those of OpenAI, vLLM, llama-server, SGLang, Ollama, OpenRouter and Qwen's hosted service.
const FIELDS: &[Field] = &[
    // Wrappers that an SDK or another server would have opened.
    respelt("extra_body", &["{}"], "put its fields at the top of the body"),
    respelt("sampling_params", &["{}"], "send its fields one by one"),
    respelt("sampling_parameters", &["{}"], "send its fields one by one"),
    // Tools.
    respelt("functions", &["[]"], "send tools"),
    respelt("function_call", &[r#""none""#, r#""auto""#], "send tool_choice"),
    only(CHATS, "tools", &["[]"]),
    never("web_search_options", &[]),
    never("enable_search", &["false"]),
    // Constrained output.
    only(FLAT, "response_format", &[r#"{"type":"text"}"#]),
    only(FLAT, "structured_outputs", &["{}"]),
    only(FLAT, "guided_json", &[]),
    only(FLAT, "guided_regex", &[]),
    only(FLAT, "guided_choice", &[]),
    only(FLAT, "guided_grammar", &[]),
    only(FLAT, "json_schema", &[]),
    only(FLAT, "regex", &[]),
    only(FLAT, "ebnf", &[]),
    only(FLAT | PARAMETERS, "grammar", &[]),
    respelt("format", &[r#""""#], "send response_format"),
    respelt("guided_decoding", &["{}"], "send structured_outputs"),
    never("structural_tag", &[]),
    never("guided_whitespace_pattern", &[]),
    never("grammar_lazy", &["false"]),
    never("grammar_triggers", &["[]"]),
    // Thinking.
    only(CHATS, "enable_thinking", &[]),
    only(OPENAI, "reasoning_effort", &[]),
    only(OPENAI, "thinking_token_budget", &["-1"]),
    only(OPENAI, "thinking_budget", &["-1"]),
    only(CHATS, "chat_template_kwargs", &["{}"]),
    respelt("think", &[], "send enable_thinking"),
    Field {
        allowed: MESSAGES,
        ..respelt("thinking", &["{}"], "send enable_thinking and thinking_token_budget")
    },
    Field {
        allowed: RESPONSES,
        ..respelt("reasoning", &["{}"], "send reasoning_effort and include_reasoning")
    },
    respelt("reasoning_budget", &["-1"], "send thinking_token_budget"),
    respelt("reasoning_budget_tokens", &["-1"], "send thinking_token_budget"),
    respelt("thinking_budget_tokens", &["-1"], "send thinking_token_budget"),
    respelt("preserve_thinking", &["false"], "send it in chat_template_kwargs"),
    respelt("reasoning_format", &[r#""auto""#, r#""deepseek""#], "read reasoning_content"),
    respelt("separate_reasoning", &["true"], "read reasoning_content"),
    never("thinking_forced_open", &["false"]),
    never("verbosity", &[r#""medium""#]),
    // Sampling.
    common("temperature"),
    common("top_k"),
    common("top_p"),
    common("min_p"),
    common("do_sample"),
    common("seed"),
    common("repetition_penalty"),
    common("presence_penalty"),
    common("frequency_penalty"),
    only(OPENAI | VLLM | PARAMETERS, "n", &["1"]),
    only(OPENAI | VLLM | PARAMETERS, "best_of", &["1"]),
    only(FLAT, "logit_bias", &["{}"]),
    only(PARAMETERS, "typical_p", &["1"]),
    respelt("repeat_penalty", &["1"], "send repetition_penalty"),
    never("use_beam_search", &["false"]),
    never("num_beams", &["1"]),
    never("bad_words", &["[]"]),
    never("allowed_token_ids", &[]),
    never("logits_processors", &["[]"]),
    never("custom_logit_processor", &[]),
    never("no_repeat_ngram_size", &["0"]),
    never("repetition_detection", &[]),
    parameter("watermark", &["false"]),
    never("watermarking", &["false"]),
    never("mirostat", &["0"]),
    never("dynatemp_range", &["0"]),
    never("dry_multiplier", &["0"]),
    never("xtc_probability", &["0"]),
    never("top_n_sigma", &["-1", "0"]),
    // Stopping.
    common("max_tokens"),
    common("max_new_tokens"),
    common("min_tokens"),
    common("stop"),
    common("stop_token_ids"),
    common("include_stop_str_in_output"),
    common("ignore_eos"),
    only(FLAT, "max_completion_tokens", &[]),
    Field { allowed: PARAMETERS, ..respelt("min_new_tokens", &["0"], "send min_tokens") },
    Field { allowed: PARAMETERS | MESSAGES, ..respelt("stop_sequences", &["[]"], "send stop") },
    respelt("n_predict", &["-1"], "send max_tokens"),
    respelt("no_stop_trim", &["false"], "send include_stop_str_in_output"),
    never("stop_regex", &["[]"]),
    // The prompt.
    only(FLAT, "truncate_prompt_tokens", &[]),
    only(OPENAI, "add_special_tokens", &["true"]),
    only(CHATS, "mm_processor_kwargs", &["{}"]),
    only(CHATS, "media_io_kwargs", &["{}"]),
    parameter("truncate", &[]),
    never("suffix", &[r#""""#]),
    never("chat_template", &[]),
    never("documents", &["[]"]),
    never("prompt_embeds", &[]),
    // The reply.
    common("skip_special_tokens"),
    only(OPENAI | VLLM, "echo", &["false"]),
    only(OPENAI, "logprobs", &["false"]),
    only(OPENAI, "prompt_logprobs", &[]),
    respelt("n_probs", &["0"], "send logprobs"),
    parameter("details", &["false"]),
    parameter("decoder_input_details", &["false"]),
    parameter("return_full_text", &["false"]),
    parameter("top_n_tokens", &["0"]),
    never("modalities", &[r#"["text"]"#]),
    never("audio", &[]),
    never("moderation", &[]),
    never("logprob_token_ids", &[]),
    never("return_token_ids", &["false"]),
    never("return_prompt_text", &["false"]),
    never("return_hidden_states", &["false"]),
    // The engine. A salt changes no token, but its sender relies on a private prefix cache.
    only(FLAT | PARAMETERS, "cache_salt", &[]),
    common("priority"),
    parameter("timeout", &[]),
    parameter("adapter_id", &[r#""None""#]),
    never("lora", &["[]"]),
    never("lora_path", &[]),
    only(FLAT, "kv_transfer_params", &["{}"]),
    never("ec_transfer_params", &["{}"]),
    never("vllm_xargs", &["{}"]),
];

/// Checks a body on OpenAI's routes.
pub fn refuse_unsupported(json: &Json) -> Result<(), ApiError> {
    json.read::<Offender<OPENAI>>()?.refuse("")
}

pub fn refuse_unsupported_by_messages(json: &Json) -> Result<(), ApiError> {
    json.read::<Offender<MESSAGES>>()?.refuse("")
}

pub fn refuse_unsupported_by_responses(json: &Json) -> Result<(), ApiError> {
    json.read::<Offender<RESPONSES>>()?.refuse("")
}

/// Checks a body in the form of vLLM's `/generate`.
pub fn refuse_unsupported_by_vllm(json: &Json) -> Result<(), ApiError> {
    #[derive(Deserialize)]
    struct Nest {
        parameters: Option<HashMap<String, Option<IgnoredAny>>>,
    }

    if json.read::<Nest>()?.parameters.iter().flatten().any(|(_, value)| value.is_some()) {
        let problem = "goes with inputs; with prompt, put its fields at the top of the body";
        return Err(unsupported("parameters", problem));
    }
    json.read::<Offender<VLLM>>()?.refuse("")
}

/// Checks a body whose fields belong in `parameters`. Triton's tensors may have their own.
pub fn refuse_unsupported_parameters(json: &Json, has_tensors: bool) -> Result<(), ApiError> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object")]
    struct Nest {
        parameters: Option<Offender<PARAMETERS>>,
    }
    #[derive(Deserialize)]
    struct Tensors {
        inputs: Vec<Nest>,
    }

    let inner = if has_tensors { json.read::<Tensors>()?.inputs } else { Vec::new() };
    let nests = inner.into_iter().map(|nest| ("inputs[0].parameters.", nest));
    for (prefix, Nest { parameters }) in nests.chain([("parameters.", json.read()?)]) {
        parameters.map_or(Ok(()), |offender| offender.refuse(prefix))?;
    }
    json.read::<Offender<OUTSIDE_PARAMETERS>>()?.refuse("")
}

pub fn unsupported(field: &str, problem: impl fmt::Display) -> ApiError {
    ApiError::invalid(field, problem).coded("unsupported_parameter")
}

/// Refuses the first of a route's own `fields` that is on. Each is a name, that, and some advice.
pub fn refuse_lacking(fields: &[(&str, bool, &str)]) -> Result<(), ApiError> {
    fields.iter().find(|(_, is_on, _)| *is_on).map_or(Ok(()), |(name, _, advice)| {
        Err(unsupported(name, format_args!("is not supported; {advice}")))
    })
}

impl Field {
    fn is_off(&self, mut value: Value) -> bool {
        if let Value::Object(members) = &mut value {
            members.retain(|_, member| !member.is_null());
        }
        let spells = |text: &&str| match serde_json::from_str(text) {
            Ok(Value::Bool(neutral)) => lax::boolean(&value) == Some(neutral),
            Ok(Value::Number(neutral)) => lax::number(&value) == neutral.as_f64(),
            neutral => neutral.is_ok_and(|neutral| neutral == value),
        };
        value.is_null() || self.neutral.iter().any(spells)
    }
}

/// The first of [`FIELDS`] that an object has switched on, though it is not allowed in `LOCATION`.
struct Offender<const LOCATION: u8>(Option<&'static Field>);

impl<const LOCATION: u8> Offender<LOCATION> {
    fn refuse(self, prefix: &str) -> Result<(), ApiError> {
        let Some(field) = self.0 else { return Ok(()) };
        let is_allowed_in = |location: u8| field.allowed & location != 0;
        let problem = match (field.advice, field.neutral) {
            // The advice names the fields of chats, which these routes may lack too.
            _ if LOCATION & (MESSAGES | RESPONSES) != 0 => "is not supported on this route".into(),
            _ if LOCATION & FLAT == 0 && is_allowed_in(PARAMETERS) => {
                "belongs in parameters".into()
            }
            _ if is_allowed_in(OPENAI) => "is supported only on OpenAI's routes".into(),
            (Some(advice), _) => format!("is not supported; {advice}"),
            (None, []) => "is not supported".into(),
            (None, neutral) => format!("is supported only as {}", neutral.join(" or ")),
        };
        Err(unsupported(&format!("{prefix}{}", field.name), problem))
    }
}

impl<'de, const LOCATION: u8> Deserialize<'de> for Offender<LOCATION> {
    fn deserialize<D: Deserializer<'de>>(body: D) -> Result<Self, D::Error> {
        body.deserialize_map(Self(None))
    }
}

impl<'de, const LOCATION: u8> Visitor<'de> for Offender<LOCATION> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some(key) = members.next_key::<String>()? {
            let is_refused = |field: &&Field| field.name == key && field.allowed & LOCATION == 0;
            let Some(field) = FIELDS.iter().find(is_refused) else {
                members.next_value::<IgnoredAny>()?;
                continue;
            };
            if !field.is_off(members.next_value()?) {
                self.0.get_or_insert(field);
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use utoipa::PartialSchema;

    use super::*;
    use crate::protocols::fields::constraint::Constraints;
    use crate::protocols::fields::options::Options;

    /// The field that is blamed when `name` has `value` in `location`.
    fn blamed(location: u8, name: &str, value: &str) -> Option<String> {
        let mut body = match location {
            PARAMETERS => format!(r#"{{"parameters": {{"{name}": {value}}}}}"#),
            OUTSIDE_PARAMETERS => format!(r#"{{"parameters": {{}}, "{name}": {value}}}"#),
            _ => format!(r#"{{"{name}": {value}}}"#),
        }
        .into_bytes();
        let json = Json::new(&mut body, usize::MAX).unwrap();
        let checked = match location {
            OPENAI => refuse_unsupported(&json),
            VLLM => refuse_unsupported_by_vllm(&json),
            MESSAGES => refuse_unsupported_by_messages(&json),
            RESPONSES => refuse_unsupported_by_responses(&json),
            _ => refuse_unsupported_parameters(&json, false),
        };
        checked.err().and_then(|error| error.param)
    }

    #[test]
    fn each_field_is_refused_by_name_where_it_does_not_work_unless_it_is_off() {
        for Field { name, neutral, allowed, .. } in FIELDS {
            for location in [OPENAI, VLLM, MESSAGES, RESPONSES, PARAMETERS, OUTSIDE_PARAMETERS] {
                let prefix = if location == PARAMETERS { "parameters." } else { "" };
                let expected = (allowed & location == 0).then(|| format!("{prefix}{name}"));
                assert_eq!(blamed(location, name, r#"["on"]"#), expected);
                for value in neutral.iter().chain(&["null"]) {
                    assert_eq!(blamed(location, name, value), None, "{name}: {value}");
                }
            }
        }
    }

    #[test]
    fn a_field_can_be_off_in_a_loose_spelling() {
        assert_eq!(blamed(OPENAI, "use_beam_search", r#""false""#), None);
        assert_eq!(blamed(OPENAI, "repeat_penalty", "1.0"), None);
        assert!(blamed(OPENAI, "use_beam_search", "1").is_some());
    }

    /// Otherwise a field that is added to OpenAI's routes would be dropped by the others.
    #[test]
    fn each_field_of_openais_routes_has_a_fate_on_the_others() {
        let harmless = ["model", "stream", "stream_options", "return_tokens_as_token_ids"];
        for schema in [Options::schema(), Constraints::schema()] {
            for name in serde_json::json!(schema)["properties"].as_object().unwrap().keys() {
                let is_listed =
                    FIELDS.iter().any(|field| field.name == name && field.allowed & OPENAI != 0);
                assert!(is_listed || harmless.contains(&name.as_str()), "{name}");
            }
        }
    }

    #[test]
    fn each_field_is_documented() {
        let pages = [
            include_str!("../../../../../docs/api.md"),
            include_str!("../../../../../docs/agents.md"),
            include_str!("../../../../../docs/mindie-routes.md"),
        ];
        for Field { name, .. } in FIELDS {
            assert!(pages.concat().contains(&format!("`{name}`")), "docs/api.md lacks {name}");
        }
    }
}
