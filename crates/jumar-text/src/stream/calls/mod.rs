//! Finds the tool calls in a reply.
//!
//! A call between its markers is streamed as it is written. Two other kinds are calls only if the
//! reply ends with them, so they are held until it does: an answer that is nothing but calls with
//! the wrong markers, and calls at the end of thinking that was never closed.
//!
//! Every part reads a character at a time, so the result cannot depend on where tokens end.

mod finder;
mod in_thinking;
mod nesting;
mod parameters;
mod tags;
mod unmarked;

use std::fmt::Debug;
use std::sync::Arc;

use serde_json::{Map, Value};

use self::finder::Finder;
use self::in_thinking::CallInThinking;
use self::unmarked::{Unmarked, Verdict};
use crate::{CallFormat, Signature};

/// Models use both of these, whatever their format.
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// Which calls to look for.
#[derive(Clone, Debug)]
pub struct CallOptions {
    /// How they are written.
    pub format: CallFormat,
    /// The tools on offer. Where there is no marker, only these tell a call from other JSON.
    pub tools: Arc<[Signature]>,
    /// Without this, the reply ends with its first call.
    pub parallel: bool,
    /// The client asked for structured output, so JSON without markers is that output.
    pub is_structured: bool,
    /// Checks the calls that should have followed a grammar, but were written outside it.
    pub validator: Option<Arc<dyn Validator>>,
}

/// Knows the schemas of tools whose arguments are promised to be valid.
pub trait Validator: Debug + Send + Sync {
    /// Whether `arguments` are certain to satisfy the schema of `tool`.
    fn is_valid(&self, tool: &str, arguments: &Value) -> bool;
}

impl CallOptions {
    fn tool(&self, name: &str) -> Option<&Signature> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    /// The arguments to pass on for a call that no grammar has seen, if it counts as a call.
    fn admit(&self, name: &str, arguments: String) -> Option<String> {
        if !self.tool(name)?.is_enforced {
            return Some(arguments);
        }
        // They are written out again, so that a repeated key cannot hide a value from the check.
        let arguments: Value = serde_json::from_str(&arguments).ok()?;
        self.validator.as_ref()?.is_valid(name, &arguments).then(|| arguments.to_string())
    }

    /// Admits a list of calls, of which each must be whole and must count.
    fn admit_all(&self, calls: &[CallDelta]) -> Option<Vec<CallDelta>> {
        let mut admitted = Vec::new();
        for call in calls.split_inclusive(|delta| *delta == CallDelta::End) {
            let [CallDelta::Begin(name), CallDelta::Arguments(arguments), CallDelta::End] = call
            else {
                return None;
            };
            admitted.extend(CallDelta::whole(name, self.admit(name, arguments.clone())?));
        }
        Some(admitted)
    }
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

impl CallDelta {
    fn whole(name: &str, arguments: String) -> [Self; 3] {
        [Self::Begin(name.into()), Self::Arguments(arguments), Self::End]
    }
}

/// What a stretch of the reply released.
#[derive(Default)]
pub struct Found {
    pub text: String,
    pub calls: Vec<CallDelta>,
}

impl Found {
    fn add_arguments(&mut self, more: &str) {
        match self.calls.last_mut() {
            _ if more.is_empty() => {}
            Some(CallDelta::Arguments(text)) => *text += more,
            _ => self.calls.push(CallDelta::Arguments(more.into())),
        }
    }
}

pub struct CallReader {
    in_thinking: CallInThinking,
    /// Present for as long as the whole answer may be calls without their markers.
    unmarked: Option<Unmarked>,
    finder: Finder,
}

impl CallReader {
    pub fn new(options: CallOptions) -> Self {
        Self {
            in_thinking: CallInThinking::new(options.clone()),
            unmarked: (!options.is_structured).then(|| Unmarked::new(options.clone())),
            finder: Finder::new(options),
        }
    }

    /// Whether the one call that was allowed is over.
    pub fn is_done(&self) -> bool {
        self.finder.is_done()
    }

    /// Takes more of the thinking, and returns what is certainly no call. `closed_at` is the place
    /// in `text` up to which the thinking is known to have been closed.
    pub fn push_thinking(&mut self, text: &str, closed_at: Option<usize>) -> String {
        let (closed, open) = text.split_at(closed_at.unwrap_or(0));
        let mut released =
            closed_at.map_or_else(String::new, |_| self.in_thinking.release()) + closed;
        open.chars().for_each(|c| self.in_thinking.push(c, &mut released));
        released
    }

    /// Ends the reply's thinking. Returns what was held back of it, or else the calls that it held.
    pub fn finish_thinking(&mut self, is_cut_off: bool) -> Found {
        let mut out = Found::default();
        match self.in_thinking.take_calls().filter(|_| !is_cut_off) {
            Some(calls) => self.finder.accept(calls, &mut out),
            None => out.text = self.in_thinking.release(),
        }
        out
    }

    /// Takes more of the answer.
    pub fn push(&mut self, text: &str) -> Found {
        let mut out = Found::default();
        for c in text.chars() {
            match self.unmarked.as_mut().map(|unmarked| unmarked.push(c)) {
                None => self.finder.push(c, &mut out),
                Some(Verdict::Undecided) => {}
                Some(verdict) => self.hand_over(verdict, &mut out),
            }
        }
        out
    }

    /// Ends the answer, and returns what was held back.
    pub fn finish(&mut self, is_cut_off: bool) -> Found {
        let mut out = Found::default();
        if let Some(verdict) = self.unmarked.as_ref().map(Unmarked::finish) {
            self.hand_over(verdict, &mut out);
        }
        self.finder.finish(is_cut_off, &mut out);
        out
    }

    fn hand_over(&mut self, verdict: Verdict, out: &mut Found) {
        let Some(Unmarked { text, calls, .. }) = self.unmarked.take() else { return };
        let mut rest = text.as_str();
        if let Verdict::Calls { end } = verdict {
            self.finder.accept(calls, out);
            rest = &rest[end..];
        }
        rest.chars().for_each(|c| self.finder.push(c, out));
    }
}

/// The arguments of the call whose object has these `members`, as JSON text.
fn arguments_of(members: &Map<String, Value>) -> Option<String> {
    match ARGUMENT_KEYS.iter().find_map(|&key| members.get(key)) {
        // Other members would be arguments in the wrong place, or show that this is no call.
        None if members.keys().any(|key| key != "name" && key != "type") => None,
        None | Some(Value::Null) => Some("{}".into()),
        Some(Value::String(text)) if text.trim().is_empty() => Some("{}".into()),
        Some(Value::String(text)) => Some(text.clone()),
        Some(object @ Value::Object(_)) => Some(object.to_string()),
        Some(_) => None,
    }
}
