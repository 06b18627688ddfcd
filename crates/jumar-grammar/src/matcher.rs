//! Follows one answer through its grammar.
//!
//! This runs between steps, where every other answer waits for it. So it keeps accounts, and gives
//! up on a grammar that is steadily costly or that outgrows its memory.

use llguidance::TokenParser;
use llguidance::toktrie::SimpleVob;

use crate::Error;

/// Work that an answer may do, in the library's units of about 60 ns: this much at any time, and
/// this much more for each token. The library itself bounds a single token, at about 20 ms.
const WORK_IN_HAND: u64 = 2_000_000;
const WORK_A_TOKEN: u64 = 30_000;
/// What the parser keeps for each byte of the answer, and for each item of its chart.
const BYTE_COST: u64 = 48;
const ITEM_COST: u64 = 16;

/// The state of one answer.
pub struct Matcher {
    parser: TokenParser,
    work_left: u64,
    /// The memory that it may hold, and the items of its chart.
    most_bytes: u64,
    items: u64,
}

/// The tokens that may come next.
pub struct Mask(SimpleVob);

impl Matcher {
    /// Tries the first token too, so that most faults show before the request is accepted.
    pub(crate) fn start(mut parser: TokenParser, most_bytes: u64) -> Result<Self, Error> {
        parser.start_without_prompt();
        let mut matcher = Self { parser, work_left: WORK_IN_HAND, most_bytes, items: 0 };
        matcher.mask()?;
        Ok(matcher)
    }

    /// Another in the same state. They share nothing that changes, so neither affects the other.
    pub fn fork(&self) -> Self {
        Self { parser: self.parser.deep_clone(), ..*self }
    }

    /// What may come next. The model's end tokens are among that if the answer could end here.
    pub fn mask(&mut self) -> Result<Mask, Error> {
        let before = self.work_done();
        let mask = self.parser.compute_mask().map_err(|error| self.explain(error))?;
        self.settle(before)?;
        Ok(Mask(mask))
    }

    /// Takes a token of the last mask. True if nothing can follow it.
    pub fn push(&mut self, id: u32) -> Result<bool, Error> {
        let (before, items) = (self.work_done(), self.parser.parser_stats().all_items);
        let ended = self.parser.consume_token(id).and_then(|_| self.parser.check_stop());
        let ended = ended.map_err(|error| self.explain(error))?;
        self.items += self.parser.parser_stats().all_items.saturating_sub(items) as u64;
        self.work_left = WORK_IN_HAND.min(self.work_left + WORK_A_TOKEN);
        self.settle(before)?;
        Ok(ended)
    }

    /// The memory that it holds, apart from the compiled rules.
    pub fn bytes(&self) -> u64 {
        let (lexer, answer) = (self.parser.parser.lexer_stats(), self.parser.final_bytes().len());
        lexer.num_bytes as u64 + answer as u64 * BYTE_COST + self.items * ITEM_COST
    }

    fn work_done(&self) -> u64 {
        let lexer = self.parser.parser.lexer_stats().total_fuel_spent;
        (lexer + self.parser.parser_stats().all_items) as u64
    }

    fn settle(&mut self, work_before: u64) -> Result<(), Error> {
        let left = self.work_left.checked_sub(self.work_done().saturating_sub(work_before));
        self.work_left = left.ok_or_else(|| Error::new("it takes too much work for each token"))?;
        if self.bytes() > self.most_bytes {
            let limit = self.most_bytes >> 20;
            return Err(Error::new(format!("following it takes over the limit of {limit} MiB")));
        }
        Ok(())
    }

    fn explain(&self, error: impl std::fmt::Display) -> Error {
        match self.parser.stop_reason() {
            llguidance::api::StopReason::NoExtensionBias => Error::new("no text can satisfy it"),
            _ => Error::new(error),
        }
    }
}

impl Mask {
    /// Whether this token may come next.
    pub fn allows(&self, id: u32) -> bool {
        self.0.is_allowed(id)
    }

    /// Adds a token that the grammar will not be given.
    pub fn allow(&mut self, id: u32) {
        self.0.allow_token(id);
    }

    /// Sets the logits of all other tokens to minus infinity.
    pub fn apply(&self, logits: &mut [f32]) {
        for (run, &bits) in logits.chunks_mut(32).zip(self.0.as_slice()) {
            match bits {
                u32::MAX => {}
                0 => run.fill(f32::NEG_INFINITY),
                _ => {
                    let others = run.iter_mut().enumerate().filter(|(at, _)| bits >> at & 1 == 0);
                    others.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
                }
            }
        }
    }
}
