//! A conversation, in terms that belong to no protocol and no template.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Everything that a client gives a chat template.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    /// The turns so far, oldest first.
    pub messages: Vec<Message>,
    /// Tool definitions as the client sent them. Empty means no tools.
    pub tools: Vec<Value>,
    /// Where the prompt stops.
    pub ending: Ending,
    /// Further variables for the template, such as `enable_thinking`.
    pub template_kwargs: Map<String, Value>,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Who speaks.
    pub role: Role,
    /// What they say. For a template that takes only text, text parts are joined by a newline.
    pub content: Vec<Part>,
    /// Other fields for the template: `name`, `tool_calls`, `tool_call_id`, `reasoning_content`.
    pub extra: Map<String, Value>,
}

impl Message {
    /// A message that is only text.
    pub fn text(role: Role, text: impl Into<String>) -> Self {
        Self { role, content: vec![Part::Text(text.into())], extra: Map::new() }
    }
}

/// The speaker of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Instructions for the whole conversation.
    System,
    /// OpenAI's newer name for `System`, and rendered as that unless the template knows it.
    Developer,
    /// The person asking.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    #[serde(alias = "function")]
    Tool,
}

/// One part of a message. A template needs only the place of a picture, not its pixels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// Text, in which the spelling of a special token has no special meaning.
    Text(String),
    /// The place of an image.
    Image,
    /// The place of a video.
    Video,
}

/// Where a rendered chat stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// After the opening of a new assistant turn (`add_generation_prompt`).
    #[default]
    NewTurn,
    /// At the end of the last message's text, so that the model carries on from there.
    ContinueFinalMessage,
    /// After the last message has been closed.
    Closed,
}
