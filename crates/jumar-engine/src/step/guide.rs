//! Narrows an answer's choice of tokens: to its grammar, and to its budget for thinking.
//!
//! It sees only the tokens that were chosen, in order. So a wrong guess or a preemption leaves
//! nothing here to undo.

use jumar_grammar::{Error, Mask, Matcher};
use jumar_text::{Phase, TextStream};

use crate::intake::Thought;

/// A character has at most this many more bytes, and so tokens, than have been seen of it.
const REST_OF_CHARACTER: usize = 3;

pub struct Guide {
    matcher: Option<Matcher>,
    /// Tokens of thinking so far, and those of the closing tag that have been forced.
    thought: usize,
    forced: usize,
    /// The one token which the last mask allowed though it is no part of the answer.
    aside: Option<u32>,
    has_paused: bool,
}

/// Which tokens may come next.
pub enum Leave {
    Any,
    /// Ending now would leave no answer, where the grammar promises one.
    NoEnd,
    Only(u32),
    Within(Mask),
}

impl Guide {
    pub fn new(matcher: Option<Matcher>) -> Self {
        Self { matcher, thought: 0, forced: 0, aside: None, has_paused: false }
    }

    pub fn leave(&mut self, rules: Option<&Thought>, text: &TextStream) -> Result<Leave, Error> {
        let phase = text.phase();
        if let (Phase::Thinking, Some(rules)) = (phase, rules) {
            return Ok(self.think(rules, text.is_mid_character()));
        }
        self.forced = 0;
        let Some(matcher) = &mut self.matcher else { return Ok(Leave::Any) };
        self.aside = rules.and_then(|rules| match phase {
            Phase::Opening => rules.opener,
            Phase::Pause if !self.has_paused => rules.pause,
            _ => None,
        });
        let mut mask = matcher.mask()?;
        self.aside.into_iter().for_each(|id| mask.allow(id));
        Ok(Leave::Within(mask))
    }

    /// Takes the chosen token, before `text` does. True if the grammar allows nothing after it.
    pub fn follow(&mut self, id: u32, text: &mut TextStream) -> Result<bool, Error> {
        let phase = text.phase();
        match &mut self.matcher {
            Some(_) if phase == Phase::Thinking => {}
            Some(_) if self.aside == Some(id) => self.has_paused = phase == Phase::Pause,
            Some(matcher) => {
                text.begin_answer();
                return matcher.push(id);
            }
            None => {}
        }
        Ok(false)
    }

    fn think(&mut self, rules: &Thought, is_mid_character: bool) -> Leave {
        let grace = if is_mid_character { REST_OF_CHARACTER } else { 0 };
        let is_spent = self.thought >= rules.budget.saturating_add(grace);
        self.thought += 1;
        match rules.closer.get(self.forced) {
            Some(&id) if is_spent => {
                self.forced += 1;
                Leave::Only(id)
            }
            _ if self.matcher.is_some() => Leave::NoEnd,
            _ => Leave::Any,
        }
    }
}
