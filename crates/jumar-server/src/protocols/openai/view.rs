//! One answer as OpenAI's routes see it.

use std::borrow::Cow;

use jumar_frontend::Finish;
use serde::Serialize;
use utoipa::ToSchema;

use super::token_names::TokenNamer;
use crate::answer::Answer;
use crate::reply::Reply;

/// An answer, and what it takes to write its new part as an item of `choices`.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub reply: &'a Reply,
    pub index: usize,
    pub answer: &'a Answer,
    pub prompt_index: usize,
    pub prompt: &'a [u32],
    pub namer: TokenNamer<'a>,
    pub is_chunk: bool,
}

/// Which of the request's own stops was met.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum StopReason<'a> {
    Token(u32),
    Text(&'a str),
}

impl<'a> View<'a> {
    /// Whether it is a chunk that repeats the text of those before it.
    pub fn has_full_text(self) -> bool {
        self.is_chunk && self.reply.app.settings.full_text
    }

    pub fn text(self) -> Cow<'a, str> {
        if self.is_chunk { self.reply.streamed_text(self.index) } else { self.answer.text() }
    }

    pub fn finish_reason(self) -> Option<&'static str> {
        self.answer.finish.as_ref().map(|finish| match finish {
            Finish::Length => "length",
            _ if self.answer.has_complete_calls() => "tool_calls",
            Finish::Eos | Finish::StopToken(_) | Finish::StopString(_) => "stop",
        })
    }

    pub fn stop_reason(self) -> Option<StopReason<'a>> {
        match self.answer.finish.as_ref()? {
            Finish::StopToken(id) => Some(StopReason::Token(*id)),
            Finish::StopString(text) => Some(StopReason::Text(text)),
            Finish::Eos | Finish::Length => None,
        }
    }
}
