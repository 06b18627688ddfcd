//! Finds the tool calls in an answer.
//!
//! Text is held back from a call's marker until its name is known and its arguments have opened.
//! Whatever goes wrong until then makes it ordinary text again. After that the call has been
//! announced, so its arguments are passed on as the model writes them.
//!
//! It reads a character at a time, so the result cannot depend on where tokens end.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::nesting::{Nesting, Turn};
use crate::CallFormat;

/// Models of either format use both.
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// Which calls to look for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallOptions {
    /// How they are written.
    pub format: CallFormat,
    /// The tools on offer. Where no marker is needed, only these tell a call from other JSON.
    pub names: Arc<[String]>,
    /// Without this, the reply ends with its first call.
    pub parallel: bool,
}

/// A step in a reply's tool calls. They never overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CallDelta {
    /// A call of this tool begins.
    Begin(String),
    /// More of its arguments. Together they are a JSON object, if the model wrote one.
    Arguments(String),
    /// The call is whole. This does not come if the reply was cut short.
    End,
}

/// What a stretch of the answer released.
#[derive(Default)]
pub struct Found {
    pub text: String,
    pub calls: Vec<CallDelta>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Where a call may begin.
    Text,
    /// After a call's opening marker.
    Marked,
    /// In what may be a call's object. Only its first nested object can be streamed.
    Object {
        nested: bool,
    },
    Arguments,
    /// In a call's object, after its arguments.
    Rest,
    /// No call can follow.
    Prose,
    /// The one call that was allowed is over.
    Done,
}

pub struct CallFinder {
    options: CallOptions,
    state: State,
    nesting: Nesting,
    /// White space, with any marker after it. It is dropped if a call follows.
    lead: String,
    /// The start of a marker, or of a call's object.
    held: String,
    /// Nothing but white space has been seen since a call.
    after_call: bool,
}

impl CallFinder {
    pub fn new(options: CallOptions) -> Self {
        let (lead, held, nesting) = Default::default();
        Self { options, state: State::Text, nesting, lead, held, after_call: false }
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    pub fn push(&mut self, text: &str) -> Found {
        let mut out = Found::default();
        text.chars().for_each(|c| self.read(c, &mut out));
        out
    }

    /// The text that was held back for a call that never came.
    pub fn finish(&mut self) -> String {
        let (_, closer) = self.options.format.markers();
        let is_residue = self.after_call && self.state == State::Text;
        if is_residue && closer.starts_with(&self.held) {
            return String::new();
        }
        std::mem::take(&mut self.lead) + &std::mem::take(&mut self.held)
    }

    fn read(&mut self, c: char, out: &mut Found) {
        match self.state {
            State::Text => self.text(c, out),
            State::Marked if c.is_whitespace() => self.lead.push(c),
            State::Marked if c == '{' => self.open_object(out),
            State::Marked => self.reread(c, out),
            State::Object { nested } => self.object(c, nested, out),
            State::Arguments => self.arguments(c, out),
            State::Rest => match self.nesting.push(c) {
                Turn::Closed(0) => self.state = State::Text,
                Turn::Tag => {
                    self.state = State::Text;
                    self.text(c, out);
                }
                _ => {}
            },
            State::Prose => out.text.push(c),
            State::Done => {}
        }
    }

    fn text(&mut self, c: char, out: &mut Found) {
        let (opener, closer) = self.options.format.markers();
        if self.held.is_empty() {
            if c.is_whitespace() {
                return self.lead.push(c);
            }
            // Separators, and the brace too many that small models write.
            if self.after_call && matches!(c, ';' | ',' | '}') {
                return;
            }
            if c == '{' && (self.is_bare() || self.after_call) {
                return self.open_object(out);
            }
        }
        self.held.push(c);
        if self.held == opener {
            self.lead += &std::mem::take(&mut self.held);
            self.state = State::Marked;
        } else if self.after_call && self.held == closer {
            self.lead.clear();
            self.held.clear();
        } else if !(opener.starts_with(&self.held)
            || self.after_call && closer.starts_with(&self.held))
        {
            if self.held.len() == c.len_utf8() {
                return self.release(out);
            }
            self.held.pop();
            self.reread(c, out);
        }
    }

    fn open_object(&mut self, out: &mut Found) {
        self.nesting = Nesting::default();
        self.state = State::Object { nested: false };
        self.read('{', out);
    }

    fn object(&mut self, c: char, nested: bool, out: &mut Found) {
        let turn = self.nesting.push(c);
        if turn == Turn::Tag {
            return self.reread(c, out);
        }
        self.held.push(c);
        match turn {
            Turn::Opened(2) if !nested => {
                self.state = State::Object { nested: true };
                let is_arguments = |key: &String| ARGUMENT_KEYS.contains(&key.as_str());
                let so_far = self.call(&format!("{}}}}}", self.held));
                if let Some((name, members)) = so_far
                    && members.keys().next_back().is_some_and(is_arguments)
                {
                    self.begin(name, "{".into(), out);
                    self.state = State::Arguments;
                }
            }
            // The name came last, or the arguments are missing or in a string.
            Turn::Closed(0) => match self.call(&self.held).and_then(with_arguments) {
                Some((name, arguments)) => {
                    self.begin(name, arguments, out);
                    self.end(State::Text, out);
                }
                None => self.release(out),
            },
            _ => {}
        }
    }

    fn arguments(&mut self, c: char, out: &mut Found) {
        let turn = self.nesting.push(c);
        if turn == Turn::Tag {
            self.end(State::Text, out);
            return self.read(c, out);
        }
        match out.calls.last_mut() {
            Some(CallDelta::Arguments(text)) => text.push(c),
            _ => out.calls.push(CallDelta::Arguments(c.into())),
        }
        if turn == Turn::Closed(1) {
            self.end(State::Rest, out);
        }
    }

    /// The name in `json` and all its members, if it is a call.
    fn call(&self, json: &str) -> Option<(String, Map<String, Value>)> {
        let members: Map<String, Value> = serde_json::from_str(json).ok()?;
        let name = members.get("name")?.as_str()?.to_owned();
        // A marked call of a tool that does not exist is for the client to answer.
        let is_marked = !self.lead.trim().is_empty() && !name.is_empty();
        (is_marked || self.options.names.contains(&name)).then_some((name, members))
    }

    fn begin(&mut self, name: String, arguments: String, out: &mut Found) {
        self.lead.clear();
        self.held.clear();
        out.calls.extend([CallDelta::Begin(name), CallDelta::Arguments(arguments)]);
    }

    fn end(&mut self, next: State, out: &mut Found) {
        out.calls.push(CallDelta::End);
        self.after_call = true;
        self.state = if self.options.parallel { next } else { State::Done };
    }

    /// What is held is no call after all.
    fn release(&mut self, out: &mut Found) {
        out.text.extend(self.lead.drain(..).chain(self.held.drain(..)));
        self.after_call = false;
        self.state = if self.is_bare() { State::Prose } else { State::Text };
    }

    /// The same, where `c` showed it and may itself begin a call.
    fn reread(&mut self, c: char, out: &mut Found) {
        self.release(out);
        self.read(c, out);
    }

    /// Calls need no marker, and so count only at the start of the answer.
    fn is_bare(&self) -> bool {
        self.options.format == CallFormat::Llama3
    }
}

fn with_arguments((name, members): (String, Map<String, Value>)) -> Option<(String, String)> {
    let arguments = match ARGUMENT_KEYS.iter().find_map(|&key| members.get(key)) {
        // Other members would be arguments in the wrong place, or show that this is no call.
        None if members.keys().any(|key| key != "name" && key != "type") => return None,
        None | Some(Value::Null) => "{}".into(),
        Some(Value::String(text)) if text.trim().is_empty() => "{}".into(),
        Some(Value::String(text)) => text.clone(),
        Some(object @ Value::Object(_)) => object.to_string(),
        Some(_) => return None,
    };
    Some((name, arguments))
}
