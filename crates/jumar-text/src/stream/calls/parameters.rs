//! Turns arguments that each stand between tags into a JSON object.
//!
//! Values are not escaped, and may hold these same tags. So a tag ends a value only if the tag that
//! should come next follows it.

use std::collections::HashSet;

use serde_json::Value;

use super::Found;
use super::nesting::Nesting;
use super::tags::{LONGEST_NAME, Miss, Next, next_tag, start_of};
use crate::signature::Decoding;
use crate::{ParameterTags, Signature, Tags};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Key,
    /// In the tags between a key and its value.
    AfterKey {
        unclosed_tags: usize,
    },
    /// Right after them, where a newline may be no part of the value.
    ValueStart(Decoding),
    Value(Decoding),
}

/// The parameters of one call, from its first key on.
pub struct Parameters {
    tool: Signature,
    call: &'static Tags,
    tags: &'static ParameterTags,
    /// The marker after the call.
    close: &'static str,
    given: HashSet<String>,
    state: State,
    /// A key, or a value that must be whole before its type is known.
    pending: String,
    /// The markup after a key, or what may be the start of the markup that ends a value.
    held: String,
    nesting: Nesting,
}

impl Parameters {
    pub fn new(
        tool: Signature,
        call: &'static Tags,
        tags: &'static ParameterTags,
        close: &'static str,
    ) -> Self {
        let (given, pending, held, nesting) = Default::default();
        Self { tool, call, tags, close, given, state: State::Key, pending, held, nesting }
    }

    /// Takes the next character. True if that completes the call.
    pub fn push(&mut self, c: char, out: &mut Found) -> bool {
        match self.state {
            State::Key if self.tags.ends_key(c) => {
                let unclosed_tags = self.tags.before_value.matches('>').count();
                self.state = State::AfterKey { unclosed_tags };
                return self.push(c, out);
            }
            State::Key => self.pending.push(c),
            State::AfterKey { unclosed_tags: 1 } if c == '>' => {
                let key = std::mem::take(&mut self.pending);
                self.open_value(key, out);
            }
            State::AfterKey { unclosed_tags } => {
                self.held.push(c);
                let unclosed_tags = unclosed_tags - usize::from(c == '>');
                self.state = State::AfterKey { unclosed_tags };
            }
            State::ValueStart(decoding) if c == '\n' && self.tags.is_on_own_lines() => {
                self.state = State::Value(decoding);
            }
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
        let holds = |tag: &str| !tag.is_empty() && self.held.trim_start().starts_with(tag.trim());
        if is_cut_off || !(holds(self.tags.after_value) || holds(self.call.end)) {
            out.add_arguments(&self.pending);
            return false;
        }
        self.close_value(decoding, Next::End, out)
    }

    fn open_value(&mut self, key: String, out: &mut Found) {
        let markup = std::mem::take(&mut self.held) + ">";
        let is_string = match self.tags.before_json {
            Some(_) if markup == self.tags.before_value => Some(true),
            Some(before_json) if markup == before_json => Some(false),
            _ => None,
        };
        let decoding = self.tool.decoding(&key, is_string);
        let comma = if self.given.is_empty() { "" } else { "," };
        let quote = if decoding == Decoding::Text { "\"" } else { "" };
        out.add_arguments(&format!("{comma}{}:{quote}", Value::from(key.as_str())));
        self.given.insert(key);
        (self.state, self.nesting) = (State::ValueStart(decoding), Nesting::default());
    }

    fn value(&mut self, c: char, decoding: Decoding, out: &mut Found) -> bool {
        let is_quoted = decoding == Decoding::Enforced && self.nesting.is_in_string();
        self.nesting.push(c);
        if is_quoted && self.held.is_empty() {
            self.pending.push(c);
            return false;
        }
        self.held.push(c);
        while !self.held.is_empty() {
            match self.ending() {
                Ok(next) => return self.close_value(decoding, next, out),
                Err(Miss::Partial) => break,
                Err(Miss::No) if decoding == Decoding::Text => {
                    let quoted = Value::from(String::from(self.held.remove(0))).to_string();
                    out.add_arguments(&quoted[1..quoted.len() - 1]);
                }
                Err(Miss::No) => self.pending.push(self.held.remove(0)),
            }
        }
        false
    }

    /// Whether what is held ends the value.
    fn ending(&self) -> Result<Next, Miss> {
        // A grammar allows only the proper ending, so under one no other is looked for.
        if self.tool.is_enforced || !self.tags.is_on_own_lines() {
            return self.closed_by(self.tags.after_value, &self.held);
        }
        let closer = self.tags.after_value.trim_start();
        match self.held.strip_prefix('\n') {
            Some(line) => match self.closed_by(closer, line) {
                Err(Miss::No) => self.left_open(line),
                ending => ending,
            },
            None => self.closed_by(closer, &self.held),
        }
    }

    fn closed_by(&self, closer: &str, text: &str) -> Result<Next, Miss> {
        let rest = text.strip_prefix(closer).ok_or(start_of(&[closer], text))?;
        next_tag(rest, self.call, self.close)
    }

    /// Whether a `line` goes on as if the value had been closed: with the end of the call, or with
    /// a parameter of the tool that has not come yet.
    fn left_open(&self, line: &str) -> Result<Next, Miss> {
        let (end, before_key) = (self.call.end, self.tags.before_key);
        if let Some(rest) = line.strip_prefix(end) {
            let rest = rest.strip_prefix('\n').unwrap_or(rest);
            return (rest == self.close).then_some(Next::End).ok_or(start_of(&[self.close], rest));
        }
        let rest = line.strip_prefix(before_key).ok_or(start_of(&[end, before_key], line))?;
        match rest.strip_suffix(self.tags.before_value.trim_end()) {
            Some(key) if self.tool.declares(key) && !self.given.contains(key) => {
                Ok(Next::Value(key.into()))
            }
            _ if rest.len() > LONGEST_NAME || rest.contains(['>', '\n', '<']) => Err(Miss::No),
            _ => Err(Miss::Partial),
        }
    }

    /// True if the call ends with this value.
    fn close_value(&mut self, decoding: Decoding, next: Next, out: &mut Found) -> bool {
        self.held.clear();
        match decoding {
            Decoding::Text => out.add_arguments("\""),
            _ => out.add_arguments(&decoding.apply(&std::mem::take(&mut self.pending))),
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
