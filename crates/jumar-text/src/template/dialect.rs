//! What a particular template can take, found by trying it.
//!
//! A template that is given what it does not expect may fail, but as often it silently prints
//! nothing. So each trial puts a word in some place of a chat, and looks for it in the prompt.

use serde_json::{Value, json};

use crate::{CallFormat, END_THINK, THINK};

const WORD: &str = "c0ffee";

#[derive(Clone, Copy)]
pub struct Dialect {
    /// It understands content only as a list of parts, even when all of it is text.
    pub needs_parts: bool,
    pub knows_developer: bool,
    /// It shows a system message that opens the chat.
    pub shows_system: bool,
    /// It shows one that comes later, too.
    pub shows_late_system: bool,
    /// It refuses two user turns in a row.
    pub alternates: bool,
    pub mentions_thinking: bool,
    pub calls: CallFormat,
    /// It shows the tools on offer, and has calls written in that format.
    pub offers_tools: bool,
    /// `None` if it does not show the calls of earlier turns.
    pub history: Option<CallDialect>,
}

#[derive(Clone, Copy)]
pub struct CallDialect {
    /// It takes a call's arguments as JSON text, where most take an object.
    pub arguments_as_text: bool,
    /// It shows more than one call in a turn.
    pub parallel: bool,
}

/// Renders `messages` and `tools`, or fails.
type Render<'a> = &'a dyn Fn(Value, Value) -> Option<String>;

struct Trials<'a> {
    render: Render<'a>,
    needs_parts: bool,
}

impl Dialect {
    /// `calls` is the format that the operator named, if any.
    pub fn probe(source: &str, render: Render, calls: Option<CallFormat>) -> Self {
        let shows_user = |needs_parts| Trials { render, needs_parts }.shows(&[("user", WORD)]);
        let as_text = shows_user(false);
        let needs_parts = !as_text && shows_user(true);
        let trials = Trials { render, needs_parts };
        // If even a user's words are not shown, the trials say nothing, and nothing is changed.
        let fails = |turns: &[_]| (as_text || needs_parts) && !trials.shows(turns);

        let written = trials.written_call().and_then(|(_, prompt)| format_of(&prompt));
        let calls = calls.or(written);
        Self {
            needs_parts,
            // Trying does not tell here: many templates print any role that they are given.
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            shows_system: !fails(&[("system", WORD), ("user", "a")]),
            shows_late_system: !fails(&[("user", "a"), ("assistant", "b"), ("system", WORD)]),
            alternates: fails(&[("user", "a"), ("user", WORD)]),
            mentions_thinking: source.contains(THINK) || source.contains(END_THINK),
            calls: calls.unwrap_or(CallFormat::Hermes),
            offers_tools: calls.is_some() && trials.exchange(WORD, &[]).is_some(),
            history: trials.history(),
        }
    }
}

impl Trials<'_> {
    fn turn(&self, role: &str, text: &str) -> Value {
        let parts = json!([{"type": "text", "text": text}]);
        json!({"role": role, "content": if self.needs_parts { parts } else { text.into() }})
    }

    fn shows(&self, turns: &[(&str, &str)]) -> bool {
        let messages = turns.iter().map(|(role, text)| self.turn(role, text)).collect();
        (self.render)(messages, Value::Null).is_some_and(|prompt| prompt.contains(WORD))
    }

    /// The prompt for a question about `tool` and a turn of `calls`, if it shows the word.
    fn exchange(&self, tool: &str, calls: &[(&str, Value)]) -> Option<String> {
        let call = |(name, arguments): &(&str, Value)| {
            let function = json!({"name": name, "arguments": arguments});
            json!({"id": "012345678", "type": "function", "function": function})
        };
        let mut messages = vec![self.turn("user", "a")];
        if !calls.is_empty() {
            messages.push(self.turn("assistant", ""));
            messages[1]["tool_calls"] = calls.iter().map(call).collect();
        }
        let parameters = json!({"type": "object", "properties": {}});
        let function = json!({"name": tool, "description": "d", "parameters": parameters});
        let tools = json!([{"type": "function", "function": function}]);
        (self.render)(messages.into(), tools).filter(|prompt| prompt.contains(WORD))
    }

    /// The arguments that the template takes for a call, and the prompt that it makes of it.
    fn written_call(&self) -> Option<(Value, String)> {
        [json!({}), json!("{}")].into_iter().find_map(|arguments| {
            let prompt = self.exchange("f", &[(WORD, arguments.clone())])?;
            Some((arguments, prompt))
        })
    }

    fn history(&self) -> Option<CallDialect> {
        let (arguments, _) = self.written_call()?;
        let two = [("f", arguments.clone()), (WORD, arguments.clone())];
        let parallel = self.exchange("f", &two).is_some();
        Some(CallDialect { arguments_as_text: arguments.is_string(), parallel })
    }
}

/// The format of the call that `prompt` ends with. A model writes calls as its template does.
fn format_of(prompt: &str) -> Option<CallFormat> {
    let dense: String = prompt.split_whitespace().collect();
    if dense.contains(&format!(r#"<tool_call>{{"name":"{WORD}""#)) {
        return Some(CallFormat::Hermes);
    }
    dense.contains(&format!(r#"{{"name":"{WORD}","parameters":"#)).then_some(CallFormat::Llama3)
}
