//! Turns a chat into the variables that templates expect.

use minijinja::{Value, context};
use serde_json::{Map, Value as Json};

use super::dialect::Dialect;
use super::shield::{CUT, Shield};
use crate::{Chat, Ending, Message, Part, Role};

/// Names under which clients send a turn's reasoning, in order of preference.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Every string that comes from the client, keys included, passes through `shield` here.
pub struct Variables<'a> {
    pub dialect: Dialect,
    pub shield: Shield<'a>,
}

impl Variables<'_> {
    /// Of two pairs with the same name the later counts, so that a client's own variables cannot
    /// replace the messages, and do replace the operator's `defaults`.
    pub fn of(&self, chat: &Chat, defaults: &Map<String, Json>) -> Vec<(String, Value)> {
        let continued = chat.ending == Ending::ContinueFinalMessage;
        let messages = chat.messages.iter().zip(1..).map(|(message, count)| {
            self.message(message, continued && count == chat.messages.len())
        });
        let tools = (!chat.tools.is_empty()).then(|| self.list(&chat.tools));

        let mut variables = vec![("documents".into(), Value::from(()))];
        variables
            .extend(defaults.iter().chain(&chat.template_kwargs).map(|field| self.field(field)));
        variables.extend([
            ("messages".into(), messages.collect()),
            ("tools".into(), tools.into()),
            ("add_generation_prompt".into(), (chat.ending == Ending::NewTurn).into()),
        ]);
        variables
    }

    fn message(&self, message: &Message, continued: bool) -> Value {
        let role = match message.role {
            Role::Developer if !self.dialect.knows_developer => Role::System,
            role => role,
        };
        let mut fields = vec![
            ("role".into(), Value::from_serialize(role)),
            ("content".into(), self.content(&message.content, continued)),
        ];
        // Templates test `'tool_calls' in message`, which a null from the client would satisfy.
        let extra = message.extra.iter().filter(|(name, value)| {
            !value.is_null() && !matches!(name.as_str(), "role" | "content")
        });
        fields.extend(extra.map(|field| self.field(field)));

        let sent = |name| message.extra.get(name).filter(|value| !value.is_null());
        if let Some(reasoning) = REASONING_FIELDS.into_iter().find_map(sent) {
            fields.push(("reasoning_content".into(), self.json(reasoning)));
            fields.push(("thinking".into(), self.json(sent("thinking").unwrap_or(reasoning))));
        }
        Value::from_iter(fields)
    }

    fn content(&self, parts: &[Part], continued: bool) -> Value {
        // The space after the mark shows whether the template trims its messages.
        let text = |text: &str, is_last: bool| match self.shield.disguise(text) {
            text if continued && is_last => format!("{text}{CUT} "),
            text => text,
        };
        let text_part = |text: String| context! { type => "text", text };

        if let Some(joined) = parts.iter().map(as_text).collect::<Option<String>>() {
            let joined = text(&joined, true);
            return if self.dialect.needs_parts {
                vec![text_part(joined)].into()
            } else {
                joined.into()
            };
        }
        let last_text = parts.iter().rposition(|part| as_text(part).is_some());
        let parts = parts.iter().enumerate().map(|(i, part)| match part {
            Part::Text(part) => text_part(text(part, Some(i) == last_text)),
            Part::Image => context! { type => "image" },
            Part::Video => context! { type => "video" },
        });
        parts.collect()
    }

    fn json(&self, json: &Json) -> Value {
        match json {
            Json::String(text) => self.shield.disguise(text).into(),
            Json::Array(items) => self.list(items),
            Json::Object(fields) => fields.iter().map(|field| self.field(field)).collect(),
            Json::Null | Json::Bool(_) | Json::Number(_) => Value::from_serialize(json),
        }
    }

    fn list(&self, items: &[Json]) -> Value {
        items.iter().map(|item| self.json(item)).collect()
    }

    fn field(&self, (name, value): (&String, &Json)) -> (String, Value) {
        (self.shield.disguise(name), self.json(value))
    }
}

fn as_text(part: &Part) -> Option<&str> {
    match part {
        Part::Text(text) => Some(text),
        Part::Image | Part::Video => None,
    }
}
