//! Small chats with which a template is tried at the start.
//!
//! A template that is given what it does not expect may fail, but as often it silently prints
//! nothing. So a trial puts a word in some place of a chat, and looks for it in the prompt.

use serde_json::{Value, json};

use crate::Tags;

pub const WORD: &str = "c0ffee";

/// Renders an object of variables, or fails.
pub type Render<'a> = &'a dyn Fn(Value) -> Option<String>;

pub struct Trials<'a> {
    render: Render<'a>,
    /// The template understands content only as a list of parts, even when all of it is text.
    pub needs_parts: bool,
    /// It shows a call's id in place of the tool's name, as Kimi's does.
    shows_only_ids: bool,
}

impl<'a> Trials<'a> {
    pub fn new(render: Render<'a>) -> Self {
        let plain = Self { render, needs_parts: false, shows_only_ids: false };
        let shows_user = |needs_parts| Self { needs_parts, ..plain }.shows(&[("user", WORD)]);
        let needs_parts = !shows_user(false) && shows_user(true);
        let shows_call = |shows_only_ids| {
            let trials = Self { render, needs_parts, shows_only_ids };
            let chat = [trials.turn("user", "a"), trials.calling(&[(WORD, &json!({}))])];
            trials.showing(&chat, Some("f")).is_some()
        };
        Self { render, needs_parts, shows_only_ids: !shows_call(false) && shows_call(true) }
    }

    pub fn turn(&self, role: &str, text: &str) -> Value {
        let parts = json!([{"type": "text", "text": text}]);
        json!({"role": role, "content": if self.needs_parts { parts } else { text.into() }})
    }

    /// An assistant's turn with a call for each name and its arguments.
    pub fn calling(&self, calls: &[(&str, &Value)]) -> Value {
        let call = |&(name, arguments): &(&str, &Value)| {
            let function = json!({"name": name, "arguments": arguments});
            json!({"id": self.call_id(name), "type": "function", "function": function})
        };
        let mut turn = self.turn("assistant", "");
        turn["tool_calls"] = calls.iter().map(call).collect();
        turn
    }

    /// The result of a call of the tool `f`.
    pub fn result(&self, text: &str) -> Value {
        let mut turn = self.turn("tool", text);
        (turn["name"], turn["tool_call_id"]) = ("f".into(), self.call_id("f").into());
        turn
    }

    fn call_id(&self, name: &str) -> String {
        // Mistral's templates insist on nine letters or digits.
        if self.shows_only_ids { Tags::id_prefix(name) + "0" } else { "012345678".into() }
    }

    /// The prompt for `messages`, with the named `tool` on offer.
    pub fn prompt(&self, messages: &[Value], tool: Option<&str>) -> Option<String> {
        self.prompt_with(messages, tool, json!({}))
    }

    /// The prompt for `messages` and `tool`, under an object of further `variables`.
    pub fn prompt_with(
        &self,
        messages: &[Value],
        tool: Option<&str>,
        mut variables: Value,
    ) -> Option<String> {
        let tools = tool.map(|name| {
            let parameters = json!({"type": "object", "properties": {}});
            let function = json!({"name": name, "description": "d", "parameters": parameters});
            json!([{"type": "function", "function": function}])
        });
        (variables["messages"], variables["tools"]) = (messages.into(), tools.into());
        (self.render)(variables)
    }

    /// The prompt for `messages` and `tool`, if it shows the word.
    pub fn showing(&self, messages: &[Value], tool: Option<&str>) -> Option<String> {
        self.prompt(messages, tool).filter(|prompt| prompt.contains(WORD))
    }

    /// Whether the word is shown in a chat of these roles and texts.
    pub fn shows(&self, turns: &[(&str, &str)]) -> bool {
        let messages: Vec<_> = turns.iter().map(|(role, text)| self.turn(role, text)).collect();
        self.showing(&messages, None).is_some()
    }
}
