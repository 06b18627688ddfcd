//! `tool_choice`, and the calls in a reply.

use jumar_frontend::ToolChoice;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::answer::{Block, BlockKind};
use crate::error::{ApiError, shorten};

/// `none`, `auto` or `required`, or an object that names a function.
#[derive(Deserialize, ToSchema)]
pub struct ToolChoiceField {
    #[serde(skip)]
    word: String,
    function: Option<Named>,
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object with a name")]
struct Named {
    name: String,
}

impl From<String> for ToolChoiceField {
    fn from(word: String) -> Self {
        Self { word, function: None }
    }
}

impl ToolChoiceField {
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

/// A call, or in a stream the next part of one. Only its first part has an id, a type and a name.
#[derive(Serialize, ToSchema)]
pub struct ToolCall<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Function<'a>,
}

#[derive(Serialize, ToSchema)]
struct Function<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    /// JSON, as the model wrote it.
    arguments: &'a str,
}

impl<'a> ToolCall<'a> {
    /// What is new in `block`, if it is a tool call.
    pub fn of(block: &'a Block) -> Option<Self> {
        let BlockKind::ToolCall { index, id, name } = &block.kind else { return None };
        let once = |text: &'a str| block.is_new().then_some(text);
        let function = Function { name: once(name), arguments: block.new_text() };
        let r#type = block.is_new().then_some("function");
        Some(Self { index: *index, id: once(id), r#type, function })
    }
}
