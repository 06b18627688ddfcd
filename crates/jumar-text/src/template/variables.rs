//! Turns a chat into the variables that templates expect.

use minijinja::{Value, context};
use serde_json::{Map, Value as Json};

use super::capabilities::Capabilities;
use super::media;
use super::messages::CALLS;
use super::shield::{CUT, Shield};
use crate::{Chat, Ending, Message, Part, Role, Tokenizer};

/// Names under which clients send a turn's reasoning, in order of preference.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Every string that comes from the client, keys included, passes through `shield` here.
pub struct Variables<'a> {
    pub capabilities: &'a Capabilities,
    pub tokenizer: &'a Tokenizer,
    pub shield: Shield<'a>,
    /// What goes between two text parts, for a template that takes only text.
    pub separator: &'a str,
}

/// A part of a message, as the template is to get it.
enum Item {
    Text(String),
    /// The tokens for a picture that the template would not write itself.
    Marker(&'static str),
    /// The `type` of a picture that it does write.
    Medium(&'static str),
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
        let reasoning = self.capabilities.reasoning.translate([&chat.template_kwargs, defaults]);
        let given = defaults.iter().chain(&chat.template_kwargs).chain(&reasoning);
        variables.extend(given.map(|field| self.field(field)));
        variables.extend([
            ("messages".into(), messages.collect()),
            ("tools".into(), tools.into()),
            ("add_generation_prompt".into(), (chat.ending == Ending::NewTurn).into()),
        ]);
        variables
    }

    fn message(&self, message: &Message, continued: bool) -> Value {
        let role = match message.role {
            Role::Developer if !self.capabilities.knows_developer => Role::System,
            role => role,
        };
        let mut fields = vec![
            ("role".into(), Value::from_serialize(role)),
            ("content".into(), self.content(message, continued)),
        ];
        // Templates test `'tool_calls' in message`, which a null or an empty list would satisfy.
        let extra = message.extra.iter().filter(|(name, value)| {
            let has_no_calls = *name == CALLS && value.as_array().is_some_and(Vec::is_empty);
            !value.is_null() && !has_no_calls && !matches!(name.as_str(), "role" | "content")
        });
        fields.extend(extra.map(|field| self.field(field)));

        let sent = |name| message.extra.get(name).filter(|value| !value.is_null());
        if let Some(reasoning) = REASONING_FIELDS.into_iter().find_map(sent) {
            fields.push(("reasoning_content".into(), self.json(reasoning)));
            fields.push(("thinking".into(), self.json(sent("thinking").unwrap_or(reasoning))));
        }
        Value::from_iter(fields)
    }

    /// A list of parts where the template needs or walks one, and otherwise a string.
    fn content(&self, message: &Message, continued: bool) -> Value {
        let walks = self.capabilities.walks_parts(message.role);
        let mut items: Vec<_> = message.content.iter().map(|it| self.item(it, walks)).collect();
        let has_media = items.iter().any(|item| matches!(item, Item::Medium(_)));
        let is_list = has_media || (walks && items.len() > 1);
        if !is_list {
            items = vec![Item::Text(self.join(items))];
        }
        let last_text = items.iter_mut().rfind(|item| matches!(item, Item::Text(_)));
        if let (Some(Item::Text(text)), true) = (last_text, continued) {
            // The space after the mark shows whether the template trims its messages.
            text.extend([CUT, ' ']);
        }
        let part = |item: &Item| match item {
            Item::Text(text) => context! { type => "text", text },
            Item::Marker(text) => context! { type => "text", text },
            Item::Medium(kind) => context! { type => kind },
        };
        match &items[..] {
            [Item::Text(text)] if !self.capabilities.needs_parts => text.into(),
            items => items.iter().map(part).collect(),
        }
    }

    fn item(&self, part: &Part, walks: bool) -> Item {
        let kind = match part {
            Part::Text(text) => return Item::Text(self.shield.disguise(text)),
            Part::Image => "image",
            Part::Video => "video",
        };
        let is_written =
            |placeholder| walks && self.capabilities.media_sample.contains(placeholder);
        match media::marker(part, self.tokenizer) {
            Some(marker) if !is_written(marker.placeholder) => Item::Marker(marker.text),
            _ => Item::Medium(kind),
        }
    }

    /// Text parts are kept apart by the separator. A picture's marker needs none.
    fn join(&self, items: Vec<Item>) -> String {
        let (mut joined, mut gap) = (String::new(), "");
        for item in items {
            match item {
                Item::Text(text) if !text.is_empty() => {
                    joined.extend([gap, &text]);
                    gap = self.separator;
                }
                Item::Marker(marker) => {
                    joined += marker;
                    gap = "";
                }
                Item::Text(_) | Item::Medium(_) => {}
            }
        }
        joined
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
