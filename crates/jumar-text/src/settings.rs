//! What the operator decides about chats. With the defaults, all is taken from the model's template.

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::{CallFormat, Error};

/// How chats are written for a model, and how its replies are read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChatSettings {
    /// A template to use in place of the model's: the path of a file, or the text itself.
    pub template: Option<String>,
    /// Variables for the template. A request's own take precedence.
    pub template_kwargs: Map<String, Value>,
    /// Whether thinking is told from the answer.
    pub reasoning: ReasoningParser,
    /// How the model writes tool calls, if not as its template suggests.
    pub tool_calls: Option<CallFormat>,
    /// Joins a message's text parts with nothing between them, as MindIE does, and not a newline.
    pub bare_join: bool,
}

/// Whether thinking is told from the answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReasoningParser {
    /// If the template mentions `<think>` or `</think>`.
    #[default]
    Auto,
    /// By those tags, whatever the template says.
    ThinkTags,
    /// Thinking stays in the text, tags and all.
    Off,
    /// Thinking stays in the text, which opens with `<think>` even if the prompt wrote that tag.
    AppendThink,
}

impl FromStr for ReasoningParser {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = [
            ("auto", Self::Auto),
            ("none", Self::Off),
            ("qwen3", Self::ThinkTags),
            ("deepseek_r1", Self::ThinkTags),
            ("deepseek_v3", Self::ThinkTags),
            ("glm45", Self::ThinkTags),
            ("glm47", Self::ThinkTags),
            ("kimi_k2", Self::ThinkTags),
            ("minimax_m2", Self::ThinkTags),
            ("minimax_m2_append_think", Self::AppendThink),
        ];
        look_up("reasoning parser", name, &known)
    }
}

impl FromStr for CallFormat {
    type Err = Error;

    /// Takes vLLM's names and MindIE's.
    fn from_str(name: &str) -> Result<Self, Error> {
        let known = [
            ("hermes", Self::Hermes),
            ("qwen1_5", Self::Hermes),
            ("qwen_1_5", Self::Hermes),
            ("qwen1_5_or_2", Self::Hermes),
            ("qwen_1_5_or_2", Self::Hermes),
            ("qwen2", Self::Hermes),
            ("qwen_2", Self::Hermes),
            ("qwen2_5", Self::Hermes),
            ("qwen_2_5", Self::Hermes),
            ("qwen_auto", Self::Hermes),
            ("qwen3", Self::Hermes),
            ("qwen3_moe", Self::Hermes),
            ("qwen3_json", Self::Hermes),
            ("llama", Self::Llama3),
            ("llama3", Self::Llama3),
            ("llama3_1", Self::Llama3),
            ("llama3_json", Self::Llama3),
            ("llama4_json", Self::Llama3),
            ("qwen3_coder", Self::Qwen3Coder),
            ("qwen3coder", Self::Qwen3Coder),
            ("qwen3_xml", Self::Qwen3Coder),
            ("glm45", Self::Glm45),
            ("glm47", Self::Glm47),
            ("deepseek_v2", Self::DeepSeekV3),
            ("deepseekv2", Self::DeepSeekV3),
            ("deepseek_v3", Self::DeepSeekV3),
            ("deepseekv3", Self::DeepSeekV3),
            ("deepseek_v31", Self::DeepSeekV31),
            ("deepseekv31", Self::DeepSeekV31),
            ("deepseek_v32", Self::DeepSeekV32),
            ("deepseekv32", Self::DeepSeekV32),
            ("minimax_m2", Self::MiniMaxM2),
            ("kimi_k2", Self::KimiK2),
        ];
        look_up("tool call parser", name, &known)
    }
}

fn look_up<T: Copy>(kind: &str, name: &str, known: &[(&str, T)]) -> Result<T, Error> {
    let found = known.iter().find(|(known, _)| *known == name);
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = known.iter().map(|&(name, _)| name).collect();
        Error::new(format!("the {kind} `{name}` is not supported; these are: {}", names.join(", ")))
    })
}
