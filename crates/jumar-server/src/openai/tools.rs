//! `tool_choice`, and the calls in a reply.

use jumar_engine::ToolChoice;
use jumar_text::CallDelta;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{ApiError, shorten};

/// `none`, `auto` or `required`, or an object that names a function.
#[derive(Deserialize, ToSchema)]
pub struct Choice {
    #[serde(skip)]
    word: String,
    function: Option<Named>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with a name")]
struct Named {
    name: String,
}

impl From<String> for Choice {
    fn from(word: String) -> Self {
        Self { word, function: None }
    }
}

impl Choice {
    /// `None` if no tool may be called.
    pub fn into_engine(self) -> Result<Option<ToolChoice>, ApiError> {
        match (self.function, self.word.as_str()) {
            (Some(Named { name }), _) => Ok(Some(ToolChoice::Named(name))),
            (None, "none") => Ok(None),
            (None, "auto") => Ok(Some(ToolChoice::Auto)),
            (None, "required") => Ok(Some(ToolChoice::Required)),
            (None, word) => {
                let found =
                    if word.is_empty() { "".into() } else { format!(", not {:?}", shorten(word)) };
                let problem = format!("expected none, auto, required or a function's name{found}");
                Err(ApiError::invalid("tool_choice", problem))
            }
        }
    }
}

/// The calls of one choice.
#[derive(Default)]
pub struct Calls {
    /// What the client has not yet been told.
    pub unsent: Vec<Call>,
    begun: usize,
    ended: usize,
}

/// A call, or in a stream the next part of one. Only its first part has an id, a type and a name.
#[derive(Serialize, ToSchema)]
pub struct Call {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Function,
}

#[derive(Serialize, ToSchema)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// JSON, as the model wrote it.
    arguments: String,
}

impl Calls {
    pub fn add(&mut self, delta: CallDelta) {
        match (delta, self.unsent.last_mut()) {
            (CallDelta::Begin(name), _) => {
                self.begun += 1;
                self.push(Some(name), String::new());
            }
            (CallDelta::Arguments(more), Some(call)) => call.function.arguments += &more,
            (CallDelta::Arguments(more), None) => self.push(None, more),
            (CallDelta::End, _) => self.ended += 1,
        }
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.iter().map(|call| call.function.arguments.len()).sum()
    }

    /// Whether there are calls, and none was cut short.
    pub fn are_ready(&self) -> bool {
        self.begun > 0 && self.ended == self.begun
    }

    fn push(&mut self, name: Option<String>, arguments: String) {
        // Agents keep calls by their ids, across turns, so an id must never come twice.
        let id = name.as_ref().map(|_| format!("call_{:024x}", rand::random::<u128>() >> 32));
        let (index, r#type) = (self.begun - 1, name.as_ref().map(|_| "function"));
        self.unsent.push(Call { index, id, r#type, function: Function { name, arguments } });
    }
}
