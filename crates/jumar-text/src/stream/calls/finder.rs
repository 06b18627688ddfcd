//! Finds the calls that are written in the model's format.
//!
//! Text is held back from a call's marker until its name is known and its arguments have opened.
//! Whatever goes wrong until then makes it ordinary text again. After that the call has been
//! announced, so its arguments are passed on as the model writes them. Only a call of a strict tool
//! that lacks its marker is held to its end, because no grammar has checked it.

use serde_json::{Map, Value};

use super::nesting::{DepthChange, Nesting};
use super::parameters::Parameters;
use super::tags::{self, Miss, Next};
use super::{ARGUMENT_KEYS, CallDelta, CallOptions, Found, arguments_of};
use crate::call_format::QWEN_TAGS;
use crate::{Signature, Syntax, Tags};

enum State {
    /// Where a call may begin.
    Text,
    /// After a call's opening marker.
    Marked,
    /// In what may be a call's object. Only its first nested object can be streamed.
    Object {
        nested: bool,
    },
    /// In arguments in JSON, which may be inside a call's object.
    Arguments {
        in_object: bool,
    },
    /// In a call's object, after its arguments.
    Rest,
    /// In what may be the opening tags of a call.
    Heading,
    Parameters(Box<Parameters>),
    /// In the parameters of a call that is held until it can be checked.
    Unchecked(Box<Parameters>, Found),
    /// No call can follow.
    Prose,
    /// The one call that was allowed is over.
    Done,
}

pub struct Finder {
    options: CallOptions,
    syntax: &'static Syntax,
    state: State,
    nesting: Nesting,
    /// White space, with any marker after it. It is dropped if a call follows.
    lead: String,
    /// The start of a marker, or of a call.
    held: String,
    /// An opening marker has come, and nothing since but calls. A list of them may share one.
    is_marked: bool,
    /// Nothing but white space has been seen since a call.
    after_call: bool,
    /// Some text has been released since the start, or since the last call.
    after_text: bool,
}

impl Finder {
    pub fn new(options: CallOptions) -> Self {
        let (lead, held, nesting, is_marked, after_call, after_text) = Default::default();
        let (syntax, state) = (options.format.syntax(), State::Text);
        Self { options, syntax, state, nesting, lead, held, is_marked, after_call, after_text }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// The bytes that are held back for a call that has not been announced.
    pub fn held_len(&self) -> usize {
        self.lead.len() + self.held.len()
    }

    /// Passes on whole calls that were found elsewhere, as far as more than one is allowed.
    pub fn accept(&mut self, calls: Vec<CallDelta>, out: &mut Found) {
        for delta in calls {
            match delta {
                _ if self.is_done() => break,
                CallDelta::End => self.end(State::Text, out),
                delta => out.calls.push(delta),
            }
        }
    }

    /// Releases the text that was held back for a call that never came.
    pub fn finish(&mut self, is_cut_off: bool, out: &mut Found) {
        let is_closing = self.closers().any(|tag| tag.starts_with(&self.held));
        match &mut self.state {
            State::Parameters(parameters) => {
                if parameters.finish(is_cut_off, out) {
                    self.end(State::Text, out);
                }
            }
            State::Unchecked(parameters, call) => {
                if parameters.finish(is_cut_off, call) {
                    call.calls.push(CallDelta::End);
                }
                let call = std::mem::take(&mut call.calls);
                self.settle(&call, out);
            }
            State::Text if is_closing => {}
            _ => out.text.extend(self.lead.drain(..).chain(self.held.drain(..))),
        }
    }

    pub fn push(&mut self, c: char, out: &mut Found) {
        match &mut self.state {
            State::Text => self.text(c, out),
            State::Marked => self.marked(c, out),
            &mut State::Object { nested } => self.object(c, nested, out),
            &mut State::Arguments { in_object } => self.arguments(c, in_object, out),
            State::Rest => match self.nesting.push(c) {
                DepthChange::Closed(0) => self.state = State::Text,
                DepthChange::Tag => {
                    self.state = State::Text;
                    self.text(c, out);
                }
                _ => {}
            },
            State::Heading => self.heading(c, out),
            State::Parameters(parameters) => {
                if parameters.push(c, out) {
                    self.end(State::Text, out);
                }
            }
            State::Unchecked(parameters, call) => {
                self.held.push(c);
                if parameters.push(c, call) {
                    call.calls.push(CallDelta::End);
                    let call = std::mem::take(&mut call.calls);
                    self.settle(&call, out);
                }
            }
            State::Prose => out.text.push(c),
            State::Done => {}
        }
    }

    fn text(&mut self, c: char, out: &mut Found) {
        if self.held.is_empty() {
            if c.is_whitespace() {
                return self.lead.push(c);
            }
            // Separators, the end of a list, and the brace too many that small models write.
            if self.after_call && matches!(c, ';' | ',' | ']' | '}') {
                return;
            }
            if c == '{' && (self.syntax.is_bare() || self.after_call) {
                return self.open_object(out);
            }
        }
        self.held.push(c);
        let first_tag = self.first_tag();
        if self.held == self.syntax.open {
            self.lead += &std::mem::take(&mut self.held);
            (self.state, self.is_marked) = (State::Marked, true);
        } else if first_tag == Some(&self.held) {
            self.state = State::Heading;
        } else if self.closers().any(|tag| tag == self.held) {
            self.is_marked &= self.held != self.syntax.close;
            self.lead.clear();
            self.held.clear();
        } else if !(self.closers().chain(first_tag).chain([self.syntax.open]))
            .any(|tag| tag.starts_with(&self.held))
        {
            if self.held.len() == c.len_utf8() {
                return self.release(out);
            }
            self.held.pop();
            self.reread(c, out);
        }
    }

    /// The tag with which a call may begin here, with no marker just before it. That is so within
    /// a section. Models also leave the marker out, and open a line with the call's own tag.
    fn first_tag(&self) -> Option<&'static str> {
        let tags = self.syntax.tags()?;
        let opens_line = || !self.after_text || self.lead.trim_end_matches(' ').ends_with('\n');
        let may_begin = self.is_marked || (tags.parameters.is_some() && opens_line());
        may_begin.then_some(tags.before_name)
    }

    /// The tags that are dropped after a call: its end, with or without a fence, and its marker.
    fn closers(&self) -> impl Iterator<Item = &'static str> + use<> {
        let end = self.syntax.tags().map_or("", |tags| tags.end.trim_start());
        let closers = [end, end.trim_start_matches('`'), self.syntax.close];
        self.after_call.then_some(closers).into_iter().flatten()
    }

    /// After the marker may come an object, a list of them, or a call's tags.
    fn marked(&mut self, c: char, out: &mut Found) {
        if c == '{' {
            self.open_object(out);
        } else if c == '[' || c.is_whitespace() {
            self.lead.push(c);
        } else {
            self.state = State::Heading;
            self.heading(c, out);
        }
    }

    fn heading(&mut self, c: char, out: &mut Found) {
        self.held.push(c);
        // Models that should write an object sometimes write Qwen3-Coder's tags.
        let tags = self.syntax.tags().unwrap_or(&QWEN_TAGS);
        // A word alone between the markers is more likely prose about them.
        let is_word = |name| tags.before_name.is_empty() && self.options.tool(name).is_none();
        match tags::heading(&self.held, tags, self.syntax.close) {
            Err(Miss::Partial) => return,
            Ok((name, Next::End)) if self.is_callable(name) && !is_word(name) => {
                self.pass_on(name.into(), "{}".into(), out);
            }
            Ok((name, Next::Key)) if self.is_callable(name) => {
                self.open_arguments(name.into(), tags, out);
            }
            _ => {
                let held = std::mem::take(&mut self.held);
                self.release(out);
                return held.chars().for_each(|c| self.push(c, out));
            }
        }
        // The call's tags may take the closing marker with them.
        self.is_marked &= self.syntax.is_section;
    }

    fn open_arguments(&mut self, name: String, tags: &'static Tags, out: &mut Found) {
        let Some(parameter_tags) = &tags.parameters else {
            self.nesting = Nesting::default();
            self.nesting.push('{');
            self.state = State::Arguments { in_object: false };
            return self.begin(name, "{".into(), out);
        };
        let tool = self.options.tool(&name).cloned();
        let tool = tool.unwrap_or_else(|| Signature::new(&name, None, false));
        let parameters = Parameters::new(tool, tags, parameter_tags, self.syntax.close).into();
        if self.needs_check(&name) {
            let calls = vec![CallDelta::Begin(name), CallDelta::Arguments("{".into())];
            self.state = State::Unchecked(parameters, Found { calls, ..Found::default() });
        } else {
            self.begin(name, "{".into(), out);
            self.state = State::Parameters(parameters);
        }
    }

    fn open_object(&mut self, out: &mut Found) {
        self.nesting = Nesting::default();
        self.state = State::Object { nested: false };
        self.push('{', out);
    }

    fn object(&mut self, c: char, nested: bool, out: &mut Found) {
        let turn = self.nesting.push(c);
        if turn == DepthChange::Tag {
            return self.reread(c, out);
        }
        self.held.push(c);
        match turn {
            DepthChange::Opened(2) if !nested => {
                self.state = State::Object { nested: true };
                let is_arguments = |key: &String| ARGUMENT_KEYS.contains(&key.as_str());
                let so_far = self.call(&format!("{}}}}}", self.held));
                if let Some((name, members)) = so_far
                    && members.keys().next_back().is_some_and(is_arguments)
                    && !self.needs_check(&name)
                {
                    self.begin(name, "{".into(), out);
                    self.state = State::Arguments { in_object: true };
                }
            }
            // The name came last, or the arguments are missing or in a string.
            DepthChange::Closed(0) => match self.whole_call() {
                Some((name, arguments)) => self.pass_on(name, arguments, out),
                None => self.release(out),
            },
            _ => {}
        }
    }

    fn arguments(&mut self, c: char, in_object: bool, out: &mut Found) {
        let turn = self.nesting.push(c);
        if turn == DepthChange::Tag {
            self.end(State::Text, out);
            return self.push(c, out);
        }
        out.add_arguments(c.encode_utf8(&mut [0; 4]));
        if turn == DepthChange::Closed(in_object.into()) {
            self.end(if in_object { State::Rest } else { State::Text }, out);
        }
    }

    /// The name in `json` and all its members, if it is a call.
    fn call(&self, json: &str) -> Option<(String, Map<String, Value>)> {
        let members: Map<String, Value> = serde_json::from_str(json).ok()?;
        let name = members.get("name")?.as_str()?.to_owned();
        self.is_callable(&name).then_some((name, members))
    }

    /// The name and the arguments in the object that is held.
    fn whole_call(&self) -> Option<(String, String)> {
        let (name, members) = self.call(&self.held)?;
        Some((name, arguments_of(&members)?))
    }

    /// A marked call of a tool that does not exist is for the client to answer.
    fn is_callable(&self, name: &str) -> bool {
        if self.is_marked { !name.is_empty() } else { self.options.tool(name).is_some() }
    }

    /// Whether this call's arguments are promised to be valid, though no grammar sees them.
    fn needs_check(&self, name: &str) -> bool {
        let is_enforced = self.options.tool(name).is_some_and(|tool| tool.is_enforced);
        is_enforced && !self.is_marked && !self.syntax.is_bare()
    }

    /// Passes on a call that has been held to its end.
    fn pass_on(&mut self, name: String, arguments: String, out: &mut Found) {
        if self.needs_check(&name) {
            return self.settle(&CallDelta::whole(&name, arguments), out);
        }
        self.begin(name, arguments, out);
        self.end(State::Text, out);
    }

    /// Passes on the `call` that is held if it is valid, and otherwise releases it as text.
    fn settle(&mut self, call: &[CallDelta], out: &mut Found) {
        let Some(call) = self.options.admit_all(call) else { return self.release(out) };
        self.lead.clear();
        self.held.clear();
        self.accept(call, out);
    }

    fn begin(&mut self, name: String, arguments: String, out: &mut Found) {
        self.lead.clear();
        self.held.clear();
        out.calls.extend([CallDelta::Begin(name), CallDelta::Arguments(arguments)]);
    }

    fn end(&mut self, next: State, out: &mut Found) {
        out.calls.push(CallDelta::End);
        (self.after_call, self.after_text) = (true, false);
        self.state = if self.options.parallel { next } else { State::Done };
    }

    /// What is held is no call after all.
    fn release(&mut self, out: &mut Found) {
        out.text.extend(self.lead.drain(..).chain(self.held.drain(..)));
        (self.is_marked, self.after_call, self.after_text) = (false, false, true);
        self.state = if self.syntax.is_bare() { State::Prose } else { State::Text };
    }

    /// Releases what is held, and reads `c` again, since it may itself begin a call.
    fn reread(&mut self, c: char, out: &mut Found) {
        self.release(out);
        self.push(c, out);
    }
}
