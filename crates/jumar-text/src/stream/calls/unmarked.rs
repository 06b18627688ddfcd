//! Holds back an answer that may be nothing but calls, written without the right markers.
//!
//! Such calls stand bare, in a list, in a Markdown fence, or between tags of the model's own
//! invention. Any word before or after them makes the whole answer text.

use serde_json::{Map, Value};

use super::nesting::{DepthChange, Nesting};
use super::{ARGUMENT_KEYS, CallDelta, CallOptions, arguments_of};

/// All that a call's object may have. A tool's definition has a `description`, and is no call.
const MEMBERS: [&str; 6] = ["name", "arguments", "parameters", "type", "id", "function"];
/// The bytes of a tag, or of a fence with the name of its language.
const LONGEST_TAG: usize = 32;

pub enum Verdict {
    Undecided,
    /// The text up to `end` is calls. A call with the right marker may follow.
    Calls {
        end: usize,
    },
    Text,
}

#[derive(Clone, Copy)]
enum State {
    Between,
    Fence,
    Tag { closer: char },
    Object { has_key: bool },
}

pub struct Unmarked {
    /// The answer so far, and the calls in it.
    pub text: String,
    pub calls: Vec<CallDelta>,
    options: CallOptions,
    state: State,
    /// Where the present fence, tag or object begins in the text.
    start: usize,
    nesting: Nesting,
}

impl Unmarked {
    pub fn new(options: CallOptions) -> Self {
        let (text, calls, nesting) = Default::default();
        Self { text, calls, options, state: State::Between, start: 0, nesting }
    }

    pub fn push(&mut self, c: char) -> Verdict {
        self.text.push(c);
        let so_far = &self.text[self.start..];
        let is_short = so_far.len() <= LONGEST_TAG;
        match self.state {
            State::Object { has_key } => self.object(c, has_key),
            State::Fence if is_short && (c == '`' || c == '_' || c.is_ascii_alphabetic()) => {
                Verdict::Undecided
            }
            State::Tag { .. } if so_far == self.options.format.syntax().open => {
                self.calls_until(self.start)
            }
            State::Tag { closer } if c == closer => self.enter(State::Between),
            State::Tag { .. } if is_short && (c.is_ascii_alphabetic() || "/|_-".contains(c)) => {
                Verdict::Undecided
            }
            // A bracket that no word follows opens a list.
            State::Tag { closer: ']' } if self.start + 1 + c.len_utf8() == self.text.len() => {
                self.between(c)
            }
            State::Tag { .. } => Verdict::Text,
            State::Between | State::Fence => self.between(c),
        }
    }

    pub fn finish(&self) -> Verdict {
        match self.state {
            State::Object { .. } => Verdict::Text,
            _ => self.calls_until(self.text.len()),
        }
    }

    fn between(&mut self, c: char) -> Verdict {
        self.start = self.text.len() - c.len_utf8();
        let is_bare = self.options.format.syntax().is_bare();
        match c {
            // This is how Llama writes every call, so it need not wait for the end.
            '{' if is_bare && self.text.trim_start().len() == 1 => Verdict::Text,
            '{' => self.object(c, false),
            '`' => self.enter(State::Fence),
            '<' => self.enter(State::Tag { closer: '>' }),
            '[' => self.enter(State::Tag { closer: ']' }),
            ']' | ',' | ';' => self.enter(State::Between),
            _ if c.is_whitespace() => self.enter(State::Between),
            _ => Verdict::Text,
        }
    }

    fn object(&mut self, c: char, has_key: bool) -> Verdict {
        let json = &self.text[self.start..];
        match self.nesting.push(c) {
            DepthChange::Tag => Verdict::Text,
            DepthChange::Closed(0) => match self.call(json) {
                Some(call) => {
                    self.calls.extend(call);
                    self.enter(State::Between)
                }
                None => Verdict::Text,
            },
            // Most JSON shows by its first key that it is no call, and can then be streamed.
            _ if c == ':' && !has_key => {
                match MEMBERS.contains(&json[1..json.len() - 1].trim().trim_matches('"')) {
                    true => self.enter(State::Object { has_key: true }),
                    false => Verdict::Text,
                }
            }
            _ => self.enter(State::Object { has_key }),
        }
    }

    fn call(&self, json: &str) -> Option<[CallDelta; 3]> {
        let outer: Map<String, Value> = serde_json::from_str(json).ok()?;
        let members = outer.get("function").and_then(Value::as_object).unwrap_or(&outer);
        let name = members.get("name")?.as_str()?;
        let is_call = outer.keys().chain(members.keys()).all(|key| MEMBERS.contains(&key.as_str()))
            && ARGUMENT_KEYS.iter().any(|&key| members.contains_key(key));
        let arguments = arguments_of(members).filter(|_| is_call)?;
        Some(CallDelta::whole(name, self.options.admit(name, arguments)?))
    }

    fn calls_until(&self, end: usize) -> Verdict {
        if self.calls.is_empty() { Verdict::Text } else { Verdict::Calls { end } }
    }

    fn enter(&mut self, state: State) -> Verdict {
        self.state = state;
        Verdict::Undecided
    }
}
