//! What the operator decides about chats. With the defaults, all is taken from the model's template.

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::Error;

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
}

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`, anywhere in the answer. Qwen's.
    Hermes,
    /// `{"name": "f", "parameters": {}}`, as the whole answer.
    Llama3,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, a tag to a line.
    Qwen3Coder,
}

impl FromStr for ReasoningParser {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = [
            ("auto", Self::Auto),
            ("none", Self::Off),
            ("qwen3", Self::ThinkTags),
            ("deepseek_r1", Self::ThinkTags),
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
            ("llama", Self::Llama3),
            ("llama3", Self::Llama3),
            ("llama3_1", Self::Llama3),
            ("llama3_json", Self::Llama3),
            ("llama4_json", Self::Llama3),
            ("qwen3_coder", Self::Qwen3Coder),
            ("qwen3coder", Self::Qwen3Coder),
            ("qwen3_xml", Self::Qwen3Coder),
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

impl CallFormat {
    /// What stands before and after a call. Llama often leaves its marker out.
    pub fn markers(self) -> (&'static str, &'static str) {
        match self {
            Self::Hermes | Self::Qwen3Coder => ("<tool_call>", "</tool_call>"),
            Self::Llama3 => ("<|python_tag|>", ""),
        }
    }

    /// The member that holds the arguments, where a call is a JSON object.
    pub fn arguments_key(self) -> &'static str {
        match self {
            Self::Hermes | Self::Qwen3Coder => "arguments",
            Self::Llama3 => "parameters",
        }
    }
}
