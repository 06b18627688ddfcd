//! One reply's ids to text, a token at a time.
//!
//! The stages are: whole characters, thinking, stop strings, tool calls. So neither a stop string
//! nor a call counts in the thinking, unless the reply ends there with a call.

mod calls;
mod decoder;
mod stop;
mod thinking;

use std::sync::Arc;

pub use self::calls::{CallDelta, CallOptions, Validator};
use self::calls::{CallReader, Found};
use self::decoder::Decoder;
use self::stop::StopFilter;
pub use self::thinking::{END_THINK, Phase, THINK, ThinkingOptions};
use self::thinking::{Split, Splitter};
use crate::Tokenizer;

/// What a request asks of its reply's text.
#[derive(Clone, Debug, Default)]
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
    calls: Option<CallReader>,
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
        if let Some(calls) = &options.calls {
            decoder.always_show(calls.format.syntax().markup());
        }
        let filter = StopFilter::new(options.stop, options.include_stop);
        let calls = options.calls.map(CallReader::new);
        Self { decoder, splitter, filter, calls, stopped: false }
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
        self.end(false, last);
    }

    /// Ends a reply that the model would have continued. It differs from [`finish`](Self::finish)
    /// in that a call in open thinking stays thinking, and a call that lacks its end stays open.
    pub fn cut_off(&mut self, last: &mut Emitted) {
        self.end(true, last);
    }

    fn end(&mut self, is_cut_off: bool, last: &mut Emitted) {
        if self.stopped {
            return;
        }
        let broken = self.decoder.finish();
        self.read(broken, false, last);
        if let Some(split) = self.splitter.as_mut().map(Splitter::finish) {
            self.divide(split, false, last);
        }
        if let Some(drafted) = self.calls.as_mut().map(|it| it.finish_thinking(is_cut_off)) {
            self.think(drafted.text, last);
            last.calls.extend(drafted.calls);
        }
        let rest = self.filter.finish();
        self.answer(rest, last);
        self.stop(is_cut_off, last);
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
        self.calls.as_ref().is_some_and(CallReader::is_done)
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
            _ => Split { answer: text, ..Split::default() },
        };
        self.divide(split, may_stop, out);
    }

    fn divide(&mut self, split: Split, may_stop: bool, out: &mut Emitted) {
        let thinking = match &mut self.calls {
            Some(calls) => calls.push_thinking(&split.thinking, split.closed_at),
            None => split.thinking,
        };
        self.think(thinking, out);
        let (text, stopped_by) = self.filter.push(&split.answer, may_stop);
        self.answer(text, out);
        if stopped_by.is_some() && !self.is_complete() {
            out.stopped_by = stopped_by;
            self.stop(false, out);
        }
    }

    fn think(&self, thinking: String, out: &mut Emitted) {
        if self.splitter.as_ref().is_some_and(Splitter::is_inline) {
            append(&mut out.text, thinking);
        } else if !thinking.is_empty() {
            append(out.reasoning.get_or_insert_default(), thinking);
        }
    }

    fn answer(&mut self, text: String, out: &mut Emitted) {
        match &mut self.calls {
            Some(calls) => out.add(calls.push(&text)),
            None => append(&mut out.text, text),
        }
    }

    fn stop(&mut self, is_cut_off: bool, out: &mut Emitted) {
        self.stopped = true;
        if let Some(calls) = &mut self.calls {
            out.add(calls.finish(is_cut_off));
        }
    }
}

impl Emitted {
    fn add(&mut self, Found { text, calls }: Found) {
        append(&mut self.text, text);
        self.calls.extend(calls);
    }
}

/// Spares a copy where there is nothing to add to, as for nearly every token.
fn append(text: &mut String, more: String) {
    if text.is_empty() { *text = more } else { *text += &more }
}
