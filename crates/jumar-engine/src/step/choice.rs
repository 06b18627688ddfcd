//! One answer in progress: it is given logits, and sends events.

use std::sync::Arc;

use jumar_grammar::{Error, Matcher};
use jumar_scheduler::{Mark, Prompt};
use jumar_text::{Emitted, TextStream, Tokenizer};
use tokio::sync::mpsc::UnboundedSender;

use super::guide::{Guide, Leave};
use super::lookup::Lookup;
use super::wait::Wait;
use crate::intake::{Prepared, Terms};
use crate::replicas::Ticket;
use crate::sampling::{Allowed, Sampler, Scratch, logits};
use crate::{Event, Fault, Finish, Lease, Logprobs, News, Speculation};

/// What the answers to one request share. The channel is unbounded, so that a slow reader holds
/// up nobody; the memory for all that it could hold was reserved beforehand.
pub struct Job {
    pub terms: Terms,
    events: UnboundedSender<Result<Event, Fault>>,
    _ticket: Ticket,
    /// The memory of its answers' grammars.
    _matchers: Option<Lease>,
}

pub struct Choice {
    index: usize,
    pub job: Arc<Job>,
    pub prompt: Arc<Prepared>,
    pub wait: Wait,
    sampler: Sampler,
    text: TextStream,
    /// Only if there is a grammar, or a budget for thinking.
    guide: Option<Box<Guide>>,
    max_tokens: usize,
    generated: usize,
    lookup: Lookup,
    /// The logprobs of the prompt so far, until they are sent.
    scores: Vec<Logprobs>,
}

impl Job {
    pub fn new(
        terms: Terms,
        events: UnboundedSender<Result<Event, Fault>>,
        ticket: Ticket,
        matchers: Option<Lease>,
    ) -> Self {
        Self { terms, events, _ticket: ticket, _matchers: matchers }
    }

    pub fn is_abandoned(&self) -> bool {
        self.events.is_closed()
    }

    pub fn send(&self, event: Result<Event, Fault>) {
        // If the client has left, the next step notices.
        let _ = self.events.send(event);
    }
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
            sampler: Sampler::new(&terms.sampling, tokens, seed),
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
            tokens: self.prompt.tokens.clone(),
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

    /// What may follow `tokens`, given whether its last guess, if that was tried, began right.
    pub fn guess(&mut self, rules: Speculation, tokens: &[u32], right: Option<bool>) -> Vec<u32> {
        right.into_iter().for_each(|right| self.lookup.learn(right));
        self.lookup.guess(rules, tokens, self.max_tokens - self.generated - 1).to_vec()
    }

    pub fn has_begun(&self) -> bool {
        self.generated > 0
    }

    /// Records what `row` says of the next token of the prompt. False if there is none.
    pub fn score(&mut self, row: &[f32], scratch: &mut Scratch) -> bool {
        let next = self.prompt.tokens.get(self.wants_from() + 1);
        let (Some(&token), Some(count)) = (next, self.job.terms.prompt_logprobs) else {
            return false;
        };
        self.scores.push(logits::logprobs(row, token, count, &mut scratch.weights));
        true
    }

    /// Tells the client that the prompt has been read. False if no answer is wanted.
    pub fn begin(&mut self, cached_tokens: usize) -> bool {
        let news = News::Prompt { cached_tokens, logprobs: std::mem::take(&mut self.scores) };
        let finish = (self.max_tokens == 0).then_some(Finish::Length);
        self.job.send(Ok(Event { choice: self.index, news, finish, turn: self.wait.turn() }));
        self.max_tokens > 0
    }

    /// Chooses and sends a token. Returns it, unless it ends the answer.
    pub fn sample(&mut self, row: &[f32], scratch: &mut Scratch) -> Option<u32> {
        self.try_sample(row, scratch).unwrap_or_else(|error| {
            // That closes the request's channel, so its other answers are dropped as abandoned.
            let field = self.job.terms.grammar_field.clone().unwrap_or_default();
            self.job.send(Err(Fault::Grammar { field, problem: error.to_string() }));
            None
        })
    }

    fn try_sample(&mut self, row: &[f32], scratch: &mut Scratch) -> Result<Option<u32>, Error> {
        let id = self.choose(row, scratch)?;
        let terms = &self.job.terms;
        let describe = |count| Box::new(logits::logprobs(row, id, count, &mut scratch.weights));
        let logprobs = terms.logprobs.map(describe);
        self.generated += 1;

        let stop = terms.stop_tokens.iter().position(|&token| token == id);
        let mut finish = stop.map(|place| match place < terms.own_stop_tokens {
            true => Finish::StopToken(id),
            false => Finish::Eos,
        });
        let is_whole = match &mut self.guide {
            Some(guide) if finish.is_none() => guide.follow(id, &mut self.text)?,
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
        self.job.send(Ok(Event { choice: self.index, news, finish, turn: self.wait.take() }));
        Ok(goes_on.then_some(id))
    }

    fn choose(&mut self, row: &[f32], scratch: &mut Scratch) -> Result<u32, Error> {
        let terms = &self.job.terms;
        let leave = match &mut self.guide {
            Some(guide) => guide.leave(terms.thought.as_ref(), &self.text)?,
            None => Leave::Any,
        };
        let mut allowed = Allowed::default();
        match &leave {
            Leave::Any => {}
            Leave::NoEnd => allowed.banned = &terms.stop_tokens[terms.own_stop_tokens..],
            Leave::Only(id) => return Ok(*id),
            Leave::Within(mask) => allowed.mask = Some(mask),
        }
        if self.generated < terms.min_tokens {
            allowed.banned = &terms.stop_tokens;
        }
        Ok(self.sampler.choose(&terms.sampling, row, allowed, scratch))
    }
}
