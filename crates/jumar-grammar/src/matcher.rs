//! Follows one answer through its grammar.
//!
//! All answers under grammars share the few threads that build masks. So each keeps accounts, and
//! gives up on a grammar that is steadily costly or that outgrows its memory.

use std::sync::Arc;

use llguidance::TokenParser;
use llguidance::api::StopReason;
use llguidance::toktrie::SimpleVob;

use crate::Error;
use crate::source::USUAL_TOKENS;

/// What a matcher that is at work may hold beyond its own share, until that token is done.
pub const STEP_BYTES: u64 = 4 << 20;
/// Work that an answer may do, in the library's units of about 60 ns: this much at any time, and
/// this much more for each token. The library itself bounds a single token, at about 20 ms.
const WORK_IN_HAND: u64 = 2_000_000;
const WORK_A_TOKEN: u64 = 30_000;
/// A request's answers share the first, but each keeps enough for a costly token or two.
const LEAST_IN_HAND: u64 = 300_000;
/// Where a rule recurses at every character, a mask takes the parser through each byte of the
/// vocabulary, at a unit each. A request's answers share this many, for each token of that.
const FREE_STEPS: usize = 8;
/// Adding an item to a row of the chart takes a unit for each so many that are there already.
const ITEMS_A_UNIT: usize = 16;
/// What the parser keeps for each byte of the answer, and for each item of its chart.
const BYTE_COST: usize = 40;
const ITEM_COST: usize = 12;

/// The state of one answer.
pub struct Matcher {
    /// As it was before the first token.
    start: Arc<TokenParser>,
    parser: TokenParser,
    tokens: Vec<u32>,
    /// The items of its chart.
    items: usize,
    work_left: u64,
    most_work: u64,
    free_steps: usize,
    most_bytes: u64,
}

/// The tokens that may come next.
pub struct Mask(SimpleVob);

impl Matcher {
    /// Tries the first token too, so that most faults show before the request is accepted.
    pub(crate) fn start(mut parser: TokenParser, most_bytes: u64) -> Result<Self, Error> {
        parser.start_without_prompt();
        let (start, tokens) = (Arc::new(parser.deep_clone()), Vec::new());
        let mut matcher = Self {
            free_steps: FREE_STEPS * parser.token_env.tok_trie().vocab_size(),
            start,
            parser,
            tokens,
            items: 0,
            work_left: WORK_IN_HAND,
            most_work: WORK_IN_HAND,
            most_bytes,
        };
        matcher.mask()?;
        Ok(matcher)
    }

    /// Divides the work in hand among `answers`, of which each will have a fork.
    pub fn shared_by(self, answers: usize) -> Self {
        let most_work = LEAST_IN_HAND.max(WORK_IN_HAND / answers.max(1) as u64);
        let free_steps = self.free_steps / answers.max(1);
        Self { work_left: self.work_left.min(most_work), most_work, free_steps, ..self }
    }

    /// Another in the same state. They share nothing that changes, so neither affects the other.
    pub fn fork(&self) -> Self {
        let (start, tokens) = (Arc::clone(&self.start), self.tokens.clone());
        Self { start, parser: self.parser.deep_clone(), tokens, ..*self }
    }

    /// What may come next. The model's end tokens are among that if the answer could end here.
    pub fn mask(&mut self) -> Result<Mask, Error> {
        let mask = self.charged(TokenParser::compute_mask)?;
        if self.bytes() > self.most_bytes * 3 / 4 {
            self.forget()?;
        }
        Ok(Mask(mask))
    }

    /// Takes a token of the last mask. True if nothing can follow it.
    pub fn push(&mut self, id: u32) -> Result<bool, Error> {
        self.work_left = self.most_work.min(self.work_left + WORK_A_TOKEN);
        self.tokens.push(id);
        self.consume(id)?;
        self.charged(TokenParser::check_stop)
    }

    fn consume(&mut self, id: u32) -> Result<(), Error> {
        let before = self.parser.parser_stats().all_items;
        self.charged(|parser| parser.consume_token(id))?;
        self.items += self.parser.parser_stats().all_items.saturating_sub(before);
        Ok(())
    }

    /// The lexer keeps every state that any token could have led to. In a string with a `maxLength`
    /// that is a dozen for each character. Reading the answer afresh leaves only those it passed.
    fn forget(&mut self) -> Result<(), Error> {
        (self.parser, self.items) = (self.start.deep_clone(), 0);
        (0..self.tokens.len()).try_for_each(|place| self.consume(self.tokens[place]))?;
        if self.bytes() > self.most_bytes * 5 / 8 {
            let limit = self.most_bytes >> 20;
            let problem = format!(
                "following it takes over {limit} MiB; a max_tokens above {USUAL_TOKENS} gives \
                 it more"
            );
            return Err(Error::new(problem));
        }
        Ok(())
    }

    /// The memory that it holds, apart from the compiled rules. The lexer leaves out spare room.
    fn bytes(&self) -> u64 {
        let (lexer, answer) = (self.parser.parser.lexer_stats(), self.parser.final_bytes().len());
        (lexer.num_bytes * 3 / 2 + answer * BYTE_COST + self.items * ITEM_COST) as u64
    }

    fn charged<T, E: std::fmt::Display>(
        &mut self,
        work: impl FnOnce(&mut TokenParser) -> Result<T, E>,
    ) -> Result<T, Error> {
        let counts = |parser: &TokenParser| {
            let (lexer, chart) = (parser.parser.lexer_stats(), parser.parser_stats());
            [lexer.total_fuel_spent, chart.all_items, chart.rows, chart.cached_rows]
        };
        let before = counts(&self.parser);
        let done = work(&mut self.parser).map_err(|error| match self.parser.stop_reason() {
            StopReason::NoExtensionBias => Error::new("no text can satisfy it"),
            _ => Error::new(error),
        })?;
        let after = counts(&self.parser);
        let [fuel, items, rows, steps] =
            std::array::from_fn(|i| after[i].saturating_sub(before[i]));
        let chart = items * (1 + items / rows.max(1) / ITEMS_A_UNIT);
        let work = fuel + chart + steps.saturating_sub(self.free_steps);
        let left = self.work_left.checked_sub(work as u64);
        self.work_left = left.ok_or_else(|| Error::new("it takes too much work for each token; lower n, or make it less ambiguous and recursive"))?;
        Ok(done)
    }
}

impl Mask {
    /// Whether this token may come next.
    pub fn allows(&self, id: u32) -> bool {
        self.0.is_allowed(id)
    }

    /// Bit `id % 32` of word `id / 32` is set if that token may come next.
    pub fn into_words(self) -> Vec<u32> {
        self.0.into()
    }

    /// Adds a token that the grammar will not be given.
    pub fn allow(&mut self, id: u32) {
        self.0.allow_token(id);
    }
}
