//! Reads a call in Qwen3-Coder's tags, and turns its parameters into a JSON object.
//!
//! ```text
//! <function=NAME>
//! <parameter=KEY>
//! VALUE
//! </parameter>
//! </function>
//! ```
//!
//! Values are not escaped, and may hold these same tags. So a tag ends a value only if the tag that
//! should come next follows it.

use std::collections::HashSet;

use serde_json::Value;

use super::Found;
use crate::Signature;
use crate::signature::Decoding;

pub const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";
const END_CALL: &str = "</tool_call>";

/// These bound the text that is held back, and so the work for each character.
const LONGEST_NAME: usize = 256;
const LONGEST_GAP: usize = 32;

/// Whether some text is a given piece of markup.
pub enum Match<T> {
    No,
    /// It is the start of it.
    Partial,
    Whole(T),
}

/// What follows a function's name, or a value.
pub enum Next {
    Key,
    /// The value of this key, where the model left the last value open.
    Value(String),
    End,
}

/// Matches the text after [`FUNCTION`], up to the tag that shows it to be a call.
pub fn heading(text: &str) -> Match<(&str, Next)> {
    let (name, rest) = text.split_once('>').unwrap_or((text, ""));
    if name.len() > LONGEST_NAME || name.contains(['\n', '<']) {
        return Match::No;
    }
    match next_tag(rest) {
        Match::Whole(next) if !name.is_empty() => Match::Whole((name, next)),
        Match::Partial => Match::Partial,
        _ => Match::No,
    }
}

fn next_tag(text: &str) -> Match<Next> {
    let tag = text.trim_start();
    match tag {
        _ if text.len() - tag.len() > LONGEST_GAP => Match::No,
        PARAMETER => Match::Whole(Next::Key),
        END_FUNCTION | END_CALL => Match::Whole(Next::End),
        _ => start_of(&[PARAMETER, END_FUNCTION, END_CALL], tag),
    }
}

fn start_of<T>(tags: &[&str], text: &str) -> Match<T> {
    if tags.iter().any(|tag| tag.starts_with(text)) { Match::Partial } else { Match::No }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Key,
    /// Right after a key, where a newline is no part of the value.
    ValueStart(Decoding),
    Value(Decoding),
}

/// The parameters of one call, from its first key on.
pub struct Parameters {
    tool: Signature,
    given: HashSet<String>,
    state: State,
    /// A key, or a value that must be whole before its type is known.
    pending: String,
    /// What may be the start of the markup that ends a value.
    held: String,
}

impl Parameters {
    pub fn new(tool: Signature) -> Self {
        let (given, pending, held) = Default::default();
        Self { tool, given, state: State::Key, pending, held }
    }

    /// Takes the next character. True if that completes the call.
    pub fn push(&mut self, c: char, out: &mut Found) -> bool {
        match self.state {
            State::Key if c == '>' => {
                let key = std::mem::take(&mut self.pending);
                self.open_value(key, out);
            }
            State::Key => self.pending.push(c),
            State::ValueStart(decoding) if c == '\n' => self.state = State::Value(decoding),
            State::ValueStart(decoding) | State::Value(decoding) => {
                self.state = State::Value(decoding);
                return self.value(c, decoding, out);
            }
        }
        false
    }

    /// Ends the reply. True if the model ended it after a whole value, which completes the call.
    pub fn finish(&mut self, is_cut_off: bool, out: &mut Found) -> bool {
        let State::Value(decoding) = self.state else { return false };
        let held = self.held.trim_start();
        if is_cut_off || !(held.starts_with(END_PARAMETER) || held.starts_with(END_FUNCTION)) {
            out.add_arguments(&self.pending);
            return false;
        }
        self.close_value(decoding, Next::End, out)
    }

    fn open_value(&mut self, key: String, out: &mut Found) {
        let decoding = self.tool.decoding(&key);
        let comma = if self.given.is_empty() { "" } else { "," };
        let quote = if decoding == Decoding::Text { "\"" } else { "" };
        out.add_arguments(&format!("{comma}{}:{quote}", Value::from(key.as_str())));
        self.given.insert(key);
        self.state = State::ValueStart(decoding);
    }

    fn value(&mut self, c: char, decoding: Decoding, out: &mut Found) -> bool {
        self.held.push(c);
        while !self.held.is_empty() {
            match self.ending() {
                Match::Whole(next) => return self.close_value(decoding, next, out),
                Match::Partial => break,
                Match::No if decoding == Decoding::Text => {
                    let quoted = Value::from(String::from(self.held.remove(0))).to_string();
                    out.add_arguments(&quoted[1..quoted.len() - 1]);
                }
                Match::No => self.pending.push(self.held.remove(0)),
            }
        }
        false
    }

    /// Whether what is held ends the value. A grammar allows only the proper ending, so under one
    /// no other is looked for.
    fn ending(&self) -> Match<Next> {
        let is_lenient = !self.tool.is_enforced;
        let (tag, opens_line) = match self.held.strip_prefix('\n') {
            Some(tag) => (tag, true),
            None if is_lenient => (self.held.as_str(), false),
            None => return Match::No,
        };
        if let Some(rest) = tag.strip_prefix(END_PARAMETER) {
            return next_tag(rest);
        }
        if !(is_lenient && opens_line) {
            return start_of(&[END_PARAMETER], tag);
        }
        if let Some(rest) = tag.strip_prefix(END_FUNCTION) {
            return match rest.strip_prefix('\n').unwrap_or(rest) {
                END_CALL => Match::Whole(Next::End),
                rest => start_of(&[END_CALL], rest),
            };
        }
        let Some(rest) = tag.strip_prefix(PARAMETER) else {
            return start_of(&[END_PARAMETER, END_FUNCTION, PARAMETER], tag);
        };
        match rest.strip_suffix('>') {
            Some(key) if self.tool.declares(key) && !self.given.contains(key) => {
                Match::Whole(Next::Value(key.into()))
            }
            _ if rest.len() > LONGEST_NAME || rest.contains(['>', '\n', '<']) => Match::No,
            _ => Match::Partial,
        }
    }

    /// True if the call ends with this value.
    fn close_value(&mut self, decoding: Decoding, next: Next, out: &mut Found) -> bool {
        self.held.clear();
        match decoding {
            Decoding::Text => out.add_arguments("\""),
            Decoding::Json(_) => {
                out.add_arguments(&decoding.apply(&std::mem::take(&mut self.pending)));
            }
        }
        match next {
            Next::Key => self.state = State::Key,
            Next::Value(key) => self.open_value(key, out),
            Next::End => {
                out.add_arguments("}");
                return true;
            }
        }
        false
    }
}
