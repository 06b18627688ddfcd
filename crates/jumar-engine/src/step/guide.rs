//! Narrows an answer's choice of tokens: to its grammar, and to its budget for thinking.
//!
//! It sees only the tokens that were chosen, in order, so a preemption leaves nothing here to undo.

use std::sync::{Arc, Mutex};

use jumar_grammar::{Error, Matcher};
use jumar_graph::TokenId;
use jumar_text::{Phase, TextStream};

use super::Job;
use super::masks::{AllowedTokens, MaskBuilder, MaskSlot, lock};
use crate::intake::Thought;

/// A character has at most this many more bytes, and so tokens, than have been seen of it.
const REST_OF_CHARACTER: usize = 3;

#[derive(Default)]
pub struct Guide {
    pub slot: MaskSlot,
    /// Whether the first token's mask has been asked for.
    pub has_begun: bool,
    /// Another thread locks it to build a mask. No token comes until that is done, so nobody waits.
    matcher: Option<Arc<Mutex<Matcher>>>,
    /// Tokens of thinking so far, and those of the closing tag that have been forced.
    thought: usize,
    forced: usize,
    /// The one token which the last mask allowed though it is no part of the answer.
    aside: Option<u32>,
    has_paused: bool,
}

impl Guide {
    pub fn new(matcher: Option<Matcher>) -> Self {
        Self { matcher: matcher.map(|matcher| Arc::new(Mutex::new(matcher))), ..Self::default() }
    }

    /// Has the slot filled with the tokens that may come next: at once, or by `masks` if the grammar
    /// decides.
    pub fn prepare(&mut self, job: &Arc<Job>, text: &TextStream, masks: &MaskBuilder) {
        let (phase, rules) = (text.phase(), job.terms.thought.as_ref());
        self.has_begun = true;
        if let (Phase::Thinking, Some(rules)) = (phase, rules) {
            let allowed = self.think(rules, text.is_mid_character());
            return self.slot.fill(allowed);
        }
        self.forced = 0;
        let Some(matcher) = self.matcher.clone() else { return self.slot.fill(AllowedTokens::Any) };
        let aside = rules.and_then(|rules| match phase {
            Phase::Opening => rules.opener,
            Phase::Pause if !self.has_paused => rules.pause,
            _ => None,
        });
        self.aside = aside;
        masks.submit(job, &self.slot, move || {
            let mut mask = lock(&matcher).mask()?;
            aside.into_iter().for_each(|id| mask.allow(id));
            Ok(mask)
        });
    }

    /// Whether it will allow every token from here on.
    pub fn is_done(&self, text: &TextStream) -> bool {
        self.matcher.is_none() && text.phase() == Phase::Answer
    }

    /// Takes the chosen token, before `text` does. True if the grammar allows nothing after it.
    pub fn follow(&mut self, TokenId(id): TokenId, text: &mut TextStream) -> Result<bool, Error> {
        let phase = text.phase();
        match &self.matcher {
            Some(_) if phase == Phase::Thinking => {}
            Some(_) if self.aside == Some(id) => self.has_paused = phase == Phase::Pause,
            Some(matcher) => {
                text.begin_answer();
                return lock(matcher).push(id);
            }
            None => {}
        }
        Ok(false)
    }

    fn think(&mut self, rules: &Thought, is_mid_character: bool) -> AllowedTokens {
        let grace = if is_mid_character { REST_OF_CHARACTER } else { 0 };
        let is_spent = self.thought >= rules.budget.saturating_add(grace);
        self.thought += 1;
        match rules.closer.get(self.forced) {
            Some(&id) if is_spent => {
                self.forced += 1;
                AllowedTokens::Only(TokenId(id))
            }
            _ if self.matcher.is_some() && !rules.may_end => AllowedTokens::NotEnd,
            _ => AllowedTokens::Any,
        }
    }
}
