//! Tells a reply's thinking from its answer.
//!
//! It reads a character at a time, so the result cannot depend on where tokens end.

use crate::Tokenizer;

/// The tag that opens a reply's thinking.
pub const THINK: &str = "<think>";
/// The tag that closes it.
pub const END_THINK: &str = "</think>";

/// How to treat the thinking of a model that may think.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThinkingOptions {
    /// Leave it in the text, with its tags.
    pub inline: bool,
    /// If it is left in the text and the prompt opened it, the text opens with the tag too.
    pub repeats_tag: bool,
    /// The reply carries on from a message that the client began.
    pub continued: bool,
    /// A grammar follows the answer token by token, so the answer may not start inside a token.
    pub whole_tokens: bool,
}

/// How far a reply has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It may yet open with [`THINK`].
    Opening,
    /// It is thinking.
    Thinking,
    /// The thinking is over, and only white space has followed.
    Pause,
    /// All the rest is answer.
    Answer,
}

pub struct Splitter {
    options: ThinkingOptions,
    phase: Phase,
    /// White space, and after it what may be the start of a tag.
    space: String,
    tag: String,
    /// Some thinking has been released, so white space is no longer leading.
    has_thought: bool,
    /// The tag that the prompt wrote, until the text has repeated it.
    opening: &'static str,
}

/// What a stretch of the reply released.
#[derive(Default)]
pub struct Split {
    pub thinking: String,
    pub answer: String,
    /// The bytes of `thinking` that no open thinking follows, if it was ever closed or left.
    pub closed_at: Option<usize>,
}

impl Splitter {
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], options: ThinkingOptions) -> Self {
        let phase = phase_after(&last_turn(tokenizer, prompt), options.continued);
        let has_thought = options.continued;
        let repeats_tag = options.inline && options.repeats_tag && !options.continued;
        let opening = if repeats_tag && phase == Phase::Thinking { THINK } else { "" };
        Self { options, phase, space: String::new(), tag: String::new(), has_thought, opening }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn is_inline(&self) -> bool {
        self.options.inline
    }

    pub fn begin_answer(&mut self) {
        self.phase = Phase::Answer;
        self.take_held();
    }

    pub fn push(&mut self, text: &str) -> Split {
        let mut out =
            Split { thinking: std::mem::take(&mut self.opening).into(), ..Split::default() };
        for c in text.chars() {
            let before = self.phase;
            match before {
                Phase::Opening | Phase::Pause => self.await_answer(c, &mut out),
                Phase::Thinking => self.think(c, &mut out.thinking),
                Phase::Answer => out.answer.push(c),
            }
            if self.phase != Phase::Thinking {
                out.closed_at = Some(out.thinking.len());
            }
            if self.options.whole_tokens && (before, self.phase) == (Phase::Thinking, Phase::Pause)
            {
                break;
            }
        }
        out
    }

    pub fn finish(&mut self) -> Split {
        let mut out = Split::default();
        match self.phase {
            Phase::Thinking if self.tag.is_empty() && !self.options.inline => {}
            Phase::Thinking => out.thinking = self.take_held(),
            _ => out.answer = self.take_held(),
        }
        out
    }

    /// A model that was told not to think may still close its thinking, so either tag may come.
    fn await_answer(&mut self, c: char, out: &mut Split) {
        if self.tag.is_empty() && c.is_whitespace() {
            self.space.push(c);
            if self.phase == Phase::Pause {
                self.pass_over(&mut out.thinking);
            }
            return;
        }
        self.tag.push(c);
        if self.tag == THINK || self.tag == END_THINK {
            self.phase = if self.tag == THINK { Phase::Thinking } else { Phase::Pause };
            self.pass_over(&mut out.thinking);
        } else if !THINK.starts_with(&self.tag) && !END_THINK.starts_with(&self.tag) {
            self.phase = Phase::Answer;
            out.answer += &self.take_held();
        }
    }

    fn think(&mut self, c: char, out: &mut String) {
        if !self.tag.is_empty() && !END_THINK[self.tag.len()..].starts_with(c) {
            self.release(out);
        }
        if self.tag.is_empty() && c.is_whitespace() {
            self.space.push(c);
            if !self.has_thought {
                self.pass_over(out);
            }
            return;
        }
        self.tag.push(c);
        if self.tag == END_THINK {
            self.phase = Phase::Pause;
            self.pass_over(out);
        } else if !END_THINK.starts_with(&self.tag) {
            self.release(out);
        }
    }

    fn release(&mut self, out: &mut String) {
        self.has_thought = true;
        out.extend(self.space.drain(..).chain(self.tag.drain(..)));
    }

    /// Drops a tag or the white space around one, unless thinking is to stay as it was written.
    fn pass_over(&mut self, out: &mut String) {
        let held = self.take_held();
        if self.options.inline {
            *out += &held;
        }
    }

    fn take_held(&mut self) -> String {
        std::mem::take(&mut self.space) + &std::mem::take(&mut self.tag)
    }
}

/// The text of a prompt after the last token that frames a turn, other than the tags themselves.
fn last_turn(tokenizer: &Tokenizer, prompt: &[u32]) -> String {
    let tags = [THINK, END_THINK].map(|tag| tokenizer.token_id(tag));
    let is_border = |&id: &u32| tokenizer.is_reserved(id) && !tags.contains(&Some(id));
    let start = prompt.iter().rposition(is_border).map_or(0, |border| border + 1);
    tokenizer.decode(&prompt[start..], false)
}

/// Templates open the thinking themselves, or switch it off by closing it.
fn phase_after(turn: &str, continued: bool) -> Phase {
    let turn = turn.trim_end();
    if turn.ends_with(THINK) || (continued && turn.rfind(THINK) > turn.rfind(END_THINK)) {
        Phase::Thinking
    } else if continued {
        Phase::Answer
    } else if turn.ends_with(END_THINK) {
        Phase::Pause
    } else {
        Phase::Opening
    }
}
