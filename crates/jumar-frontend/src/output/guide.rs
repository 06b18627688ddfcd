//! Guided decoding: holds an answer to its grammar, and to its budget for thinking.
//!
//! It sees only the tokens that were chosen, in order, so a preemption leaves nothing here to undo.

use std::sync::{Arc, Mutex, PoisonError};

use jumar_engine::{AllowedTokens, Fault, NextMask};
use jumar_grammar::{Error, Matcher};
use jumar_graph::TokenId;
use jumar_text::{Phase, TextStream};

use crate::input::{RequestParams, ThinkingRules};

/// A character that has begun needs at most this many more bytes, and so tokens.
const REST_OF_CHARACTER: usize = 3;

#[derive(Default)]
pub struct Guide {
    grammar: Option<Arc<Grammar>>,
    thinking: Option<ThinkingRules>,
    thinking_tokens: usize,
    /// Tokens of the closing tag that have been forced, after the budget for thinking was spent.
    forced_tokens: usize,
    /// A token that the last mask allowed although the grammar does not: the tag that opens the
    /// thinking, or the blank line after it.
    extra_token: Option<u32>,
    has_blank_line: bool,
}

struct Grammar {
    /// A mask thread locks it to build a mask. No token comes until that is done, so nobody waits.
    matcher: Mutex<Matcher>,
    /// The request field that gave the grammar.
    field: String,
}

impl Guide {
    /// A guide with its own copy of `matcher`. `None` if the answer may have any token anywhere.
    pub fn new(params: &RequestParams, matcher: Option<&Matcher>) -> Option<Self> {
        let grammar = matcher.zip(params.grammar_field.clone()).map(|(matcher, field)| {
            Arc::new(Grammar { matcher: Mutex::new(matcher.fork()), field })
        });
        let thinking = params.thinking.clone();
        (grammar.is_some() || thinking.is_some()).then(|| Self {
            grammar,
            thinking,
            ..Self::default()
        })
    }

    pub fn next_mask(&mut self, text: &TextStream) -> NextMask {
        let phase = text.phase();
        if phase == Phase::Thinking && self.thinking.is_some() {
            return NextMask::Ready(self.next_in_thinking(text.is_mid_character()));
        }
        self.forced_tokens = 0;
        let Some(grammar) = self.grammar.clone() else {
            return NextMask::Ready(AllowedTokens::Any);
        };
        let extra = self.thinking.as_ref().and_then(|rules| match phase {
            Phase::Opening => rules.opener,
            Phase::Pause if !self.has_blank_line => rules.blank_line,
            _ => None,
        });
        self.extra_token = extra;
        NextMask::Build(Box::new(move || {
            let mut mask = grammar.with(Matcher::mask)?;
            extra.into_iter().for_each(|id| mask.allow(id));
            Ok(AllowedTokens::Within(mask.into_words()))
        }))
    }

    /// Whether it will allow every token from here on.
    pub fn is_done(&self, text: &TextStream) -> bool {
        self.grammar.is_none() && text.phase() == Phase::Answer
    }

    /// Takes the chosen token, before `text` does. True if the grammar allows nothing after it.
    pub fn follow(&mut self, TokenId(id): TokenId, text: &mut TextStream) -> Result<bool, Fault> {
        let phase = text.phase();
        match &self.grammar {
            Some(_) if phase == Phase::Thinking => {}
            Some(_) if self.extra_token == Some(id) => self.has_blank_line = phase == Phase::Pause,
            Some(grammar) => {
                text.begin_answer();
                return grammar.with(|matcher| matcher.push(id));
            }
            None => {}
        }
        Ok(false)
    }

    fn next_in_thinking(&mut self, is_mid_character: bool) -> AllowedTokens {
        let Some(rules) = &self.thinking else { return AllowedTokens::Any };
        let grace = if is_mid_character { REST_OF_CHARACTER } else { 0 };
        let is_spent = self.thinking_tokens >= rules.budget.saturating_add(grace);
        self.thinking_tokens += 1;
        match rules.closer.get(self.forced_tokens) {
            Some(&id) if is_spent => {
                self.forced_tokens += 1;
                AllowedTokens::Only(TokenId(id))
            }
            // Ending now would leave no answer, where the grammar promises one.
            _ if self.grammar.is_some() && !rules.may_end => AllowedTokens::NotEnd,
            _ => AllowedTokens::Any,
        }
    }
}

impl Grammar {
    /// Does `work` on the matcher, and blames the grammar's field for an error.
    fn with<T>(&self, work: impl FnOnce(&mut Matcher) -> Result<T, Error>) -> Result<T, Fault> {
        let mut matcher = self.matcher.lock().unwrap_or_else(PoisonError::into_inner);
        work(&mut matcher).map_err(|error| Fault::Grammar {
            field: self.field.clone(),
            problem: error.to_string(),
        })
    }
}
