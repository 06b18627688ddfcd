//! One reply's ids to text, a token at a time.
//!
//! The stages are: whole characters, thinking, stop strings, tool calls. So neither a stop string
//! nor a call counts in the thinking.

mod calls;
mod decoder;
mod nesting;
mod stop;
mod thinking;

use std::sync::Arc;

pub use self::calls::{CallDelta, CallOptions};
use self::calls::{CallFinder, Found};
use self::decoder::Decoder;
use self::stop::StopFilter;
pub use self::thinking::{END_THINK, Phase, THINK, ThinkingOptions};
use self::thinking::{Split, Splitter};
use crate::{CallFormat, Tokenizer};

/// What a request asks of its reply's text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StreamOptions {
    /// The reply ends as soon as it holds one of these. Empty strings are ignored.
    pub stop: Vec<String>,
    /// Keep the stop string at the end of the reply.
    pub include_stop: bool,
    /// Leave special tokens out of the text.
    pub skip_special_tokens: bool,
    /// Look for thinking.
    pub thinking: Option<ThinkingOptions>,
    /// Look for tool calls.
    pub calls: Option<CallOptions>,
}

/// What one token released.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Emitted {
    /// Whole characters that no later token can take back. May be empty.
    pub text: String,
    /// If the token is part of the thinking or of its tags, what it released of that. It is empty
    /// where thinking stays in the text.
    pub reasoning: Option<String>,
    /// What it added to the tool calls.
    pub calls: Vec<CallDelta>,
    /// The stop string that this token completed. The stream gives nothing after it.
    pub stopped_by: Option<String>,
}

/// Reads one reply.
///
/// What it releases in all depends only on the reply's bytes, not on how tokens divide them, and a
/// token costs the same however long the reply has grown.
pub struct TextStream {
    decoder: Decoder,
    splitter: Option<Splitter>,
    filter: StopFilter,
    finder: Option<CallFinder>,
    stopped: bool,
}

impl TextStream {
    /// Starts the reply to `prompt`. The prompt decides whether a leading space is real and whether
    /// the thinking has begun, and may end inside a character that the reply completes.
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], options: StreamOptions) -> Self {
        let splitter = options.thinking.map(|thinking| Splitter::new(&tokenizer, prompt, thinking));
        let mut decoder = Decoder::new(tokenizer, prompt, options.skip_special_tokens);
        if splitter.is_some() {
            decoder.always_show([THINK, END_THINK]);
        }
        if options.calls.as_ref().is_some_and(|calls| calls.format == CallFormat::Hermes) {
            decoder.always_show(CallFormat::Hermes.markers().into());
        }
        let filter = StopFilter::new(options.stop, options.include_stop);
        let finder = options.calls.map(CallFinder::new);
        Self { decoder, splitter, filter, finder, stopped: false }
    }

    /// Takes the next token. Unless `may_stop`, a stop string that it completes is ordinary text,
    /// which is how `min_tokens` is kept.
    pub fn push(&mut self, id: u32, may_stop: bool) -> Emitted {
        let mut out = Emitted::default();
        if !self.stopped {
            let text = self.decoder.push(id);
            self.read(text, may_stop, &mut out);
        }
        out
    }

    /// Ends the reply, and adds to `last` what was held back: the start of a stop string or a tag
    /// that never came, and U+FFFD for an unfinished character.
    pub fn finish(&mut self, last: &mut Emitted) {
        if self.stopped {
            return;
        }
        let broken = self.decoder.finish();
        self.read(broken, false, last);
        if let Some(split) = self.splitter.as_mut().map(Splitter::finish) {
            self.divide(split, false, last);
        }
        let rest = self.filter.finish();
        self.answer(rest, true, last);
    }

    /// Where the reply stands with its thinking.
    pub fn phase(&self) -> Phase {
        self.splitter.as_ref().map_or(Phase::Answer, Splitter::phase)
    }

    /// Takes all that follows as the answer, just as it comes.
    pub fn begin_answer(&mut self) {
        if let Some(splitter) = self.splitter.as_mut().filter(|it| it.phase() != Phase::Answer) {
            splitter.begin_answer();
            self.decoder.finish();
        }
    }

    /// Whether the last token ended inside a character.
    pub fn is_mid_character(&self) -> bool {
        self.decoder.is_mid_character()
    }

    /// Whether the reply has made the one tool call that it may.
    pub fn is_complete(&self) -> bool {
        self.finder.as_ref().is_some_and(CallFinder::is_done)
    }

    fn read(&mut self, text: String, may_stop: bool, out: &mut Emitted) {
        let split = match &mut self.splitter {
            Some(splitter) if splitter.phase() != Phase::Answer => {
                let before = splitter.phase();
                let split = splitter.push(&text);
                if [before, splitter.phase()].contains(&Phase::Thinking) {
                    out.reasoning.get_or_insert_default();
                }
                split
            }
            _ => Split { thinking: String::new(), answer: text },
        };
        self.divide(split, may_stop, out);
    }

    fn divide(&mut self, Split { thinking, answer }: Split, may_stop: bool, out: &mut Emitted) {
        if self.splitter.as_ref().is_some_and(Splitter::is_inline) {
            append(&mut out.text, thinking);
        } else if !thinking.is_empty() {
            append(out.reasoning.get_or_insert_default(), thinking);
        }
        let (text, stopped_by) = self.filter.push(&answer, may_stop);
        self.answer(text, stopped_by.is_some(), out);
        out.stopped_by = stopped_by.filter(|_| !self.is_complete());
    }

    fn answer(&mut self, text: String, is_last: bool, out: &mut Emitted) {
        self.stopped |= is_last;
        let Some(finder) = &mut self.finder else { return append(&mut out.text, text) };
        let Found { text, calls } = finder.push(&text);
        append(&mut out.text, text);
        out.calls.extend(calls);
        if is_last {
            out.text += &finder.finish();
        }
    }
}

/// Spares a copy where there is nothing to add to, as for nearly every token.
fn append(text: &mut String, more: String) {
    if text.is_empty() { *text = more } else { *text += &more }
}
