//! One answer in progress: it is given tokens, and sends events.

use std::sync::Arc;

use jumar_grammar::{Error, Matcher};
use jumar_graph::{Sampled, TokenId};
use jumar_scheduler::{Mark, Prompt};
use jumar_text::{Emitted, TextStream, Tokenizer};

use super::Job;
use super::encoder::Unread;
use super::guide::Guide;
use super::lookup::Lookup;
use super::masks::{MaskBuilder, MaskSlot};
use super::wait::Wait;
use crate::intake::Prepared;
use crate::{Event, Finish, Logprobs, News, Speculation};

pub struct Choice {
    index: usize,
    pub job: Arc<Job>,
    pub prompt: Arc<Prepared>,
    pub wait: Wait,
    pub seed: u64,
    text: TextStream,
    /// Only if there is a grammar, or a budget for thinking.
    guide: Option<Box<Guide>>,
    max_tokens: usize,
    generated: usize,
    lookup: Lookup,
    /// The logprobs of the prompt so far, until they are sent.
    scores: Vec<Logprobs>,
}

impl Choice {
    pub fn new(
        index: usize,
        job: &Arc<Job>,
        prompt: &Arc<Prepared>,
        tokenizer: &Arc<Tokenizer>,
        context: usize,
    ) -> Self {
        let (terms, tokens) = (&job.terms, &prompt.tokens);
        // A prompt gets the same answers in a batch as it would alone.
        let seed = terms.seed.wrapping_add((index % terms.n) as u64);
        Self {
            index,
            job: Arc::clone(job),
            prompt: Arc::clone(prompt),
            wait: Wait::begin(),
            seed,
            text: TextStream::new(Arc::clone(tokenizer), tokens, terms.stream.clone()),
            guide: None,
            max_tokens: terms.max_tokens.min(context - tokens.len()),
            generated: 0,
            lookup: Lookup::default(),
            scores: Vec::new(),
        }
    }

    /// Holds it to a copy of `matcher`, and to its terms for thinking.
    pub fn guided(mut self, matcher: Option<&Matcher>) -> Self {
        if matcher.is_some() || self.job.terms.thought.is_some() {
            self.guide = Some(Box::new(Guide::new(matcher.map(Matcher::fork))));
        }
        self
    }

    /// What the scheduler needs to know of it.
    pub fn sequence(&self) -> Prompt {
        let pictures = self.prompt.pictures.iter();
        Prompt {
            tokens: TokenId::slice(&self.prompt.tokens).to_vec(),
            max_tokens: Some(self.max_tokens),
            marks: pictures
                .map(|p| Mark { positions: p.tokens.clone(), digest: p.digest })
                .collect(),
            reuse: self.job.terms.prompt_logprobs.is_none(),
            salt: self.job.terms.cache_salt,
            priority: self.job.terms.priority,
            sibling: self.index > 0,
        }
    }

    /// The first position whose logits it still needs. It needs all later ones too.
    pub fn wants_from(&self) -> usize {
        match self.job.terms.prompt_logprobs {
            Some(_) if self.generated == 0 => self.scores.len(),
            _ => self.prompt.tokens.len() + self.generated - 1,
        }
    }

    /// Its pictures from `position` on.
    pub fn unread(&self, position: usize) -> Unread {
        Unread { prompt: Arc::clone(&self.prompt), position, salt: self.job.terms.cache_salt }
    }

    /// What may follow `tokens`, given whether its last guess, if that was tried, began right. A
    /// guided answer makes no guesses, because the masks for those would not be known.
    pub fn guess(
        &mut self,
        rules: Speculation,
        tokens: &[TokenId],
        right: Option<bool>,
    ) -> Vec<TokenId> {
        if self.guide.is_some() {
            return Vec::new();
        }
        right.into_iter().for_each(|right| self.lookup.learn(right));
        self.lookup.guess(rules, tokens, self.max_tokens - self.generated - 1).to_vec()
    }

    pub fn mask_slot(&self) -> Option<&MaskSlot> {
        self.guide.as_ref().map(|guide| &guide.slot)
    }

    pub fn is_mask_ready(&self) -> bool {
        self.mask_slot().is_none_or(MaskSlot::is_filled)
    }

    /// Starts on the mask of its first token, unless that has been done. An answer that is still in
    /// the queue needs none.
    pub fn prepare_first_mask(&mut self, masks: &MaskBuilder) {
        if self.guide.as_ref().is_some_and(|guide| !guide.has_begun) {
            self.prepare_mask(masks);
        }
    }

    /// Starts on the mask of its next token, if it is guided.
    pub fn prepare_mask(&mut self, masks: &MaskBuilder) {
        if let Some(guide) = &mut self.guide {
            guide.prepare(&self.job, &self.text, masks);
        }
        self.guide.take_if(|guide| guide.is_done(&self.text));
    }

    pub fn has_begun(&self) -> bool {
        self.generated > 0
    }

    /// Keeps the logprobs of those of `rows` that score the prompt, and returns the others.
    pub fn score<'a>(&mut self, rows: &'a [Sampled]) -> &'a [Sampled] {
        let Some(count) = self.job.terms.prompt_logprobs else { return rows };
        let unscored = (self.prompt.tokens.len() - 1).saturating_sub(self.wants_from());
        let (scored, rest) = rows.split_at(unscored.min(rows.len()));
        self.scores.extend(scored.iter().map(|row| logprobs(row, count)));
        rest
    }

    /// Tells the client that the prompt has been read. False if no answer is wanted.
    pub fn begin(&mut self, cached_tokens: usize) -> bool {
        let news = News::Prompt { cached_tokens, logprobs: std::mem::take(&mut self.scores) };
        let finish = (self.max_tokens == 0).then_some(Finish::Length);
        self.job.send(Event { choice: self.index, news, finish, turn: self.wait.turn() });
        self.max_tokens > 0
    }

    /// Sends the next token. False if it ends the answer.
    pub fn accept(&mut self, row: &Sampled) -> bool {
        self.try_accept(row).inspect_err(|error| self.job.fail_grammar(error)).unwrap_or(false)
    }

    fn try_accept(&mut self, row: &Sampled) -> Result<bool, Error> {
        let (terms, TokenId(id)) = (&self.job.terms, row.token);
        let logprobs = terms.logprobs.map(|count| Box::new(logprobs(row, count)));
        self.generated += 1;

        let stop = terms.stop_tokens.iter().position(|&token| token == id);
        let mut finish = stop.map(|place| match place < terms.own_stop_tokens {
            true => Finish::StopToken(id),
            false => Finish::Eos,
        });
        let is_whole = match &mut self.guide {
            Some(guide) if finish.is_none() => guide.follow(row.token, &mut self.text)?,
            _ => false,
        };
        let mut emitted = Emitted::default();
        if finish.is_none() || terms.stream.include_stop {
            emitted = self.text.push(id, self.generated >= terms.min_tokens);
        }
        finish = (emitted.stopped_by.take().map(Finish::StopString).or(finish))
            .or((is_whole || self.text.is_complete()).then_some(Finish::Eos))
            .or((self.generated == self.max_tokens).then_some(Finish::Length));
        let goes_on = finish.is_none();
        match finish {
            None => {}
            Some(Finish::Length) => self.text.cut_off(&mut emitted),
            Some(_) => self.text.finish(&mut emitted),
        }
        let Emitted { text, reasoning, calls, .. } = emitted;
        let news = News::Token { id, text, reasoning, calls: calls.into(), logprobs };
        self.job.send(Event { choice: self.index, news, finish, turn: self.wait.take() });
        Ok(goes_on)
    }
}

fn logprobs(row: &Sampled, alternatives: usize) -> Logprobs {
    let top = row.top_tokens.iter().map(|token| token.0).zip(row.top_logprobs);
    Logprobs { logprob: row.logprob, rank: row.rank, top: top.take(alternatives).collect() }
}
