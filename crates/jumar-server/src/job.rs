//! A generation, with the accounts that every protocol keeps of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use jumar_engine::{Event, Generation, Lease, News, Request};

use crate::Dialect;
use crate::app::App;
use crate::deadlines::Deadlines;
use crate::error::ApiError;
use crate::metrics::Attempt;
use crate::net::Peer;
use crate::record::Record;
use crate::roster::Place;

/// Token counts. A prompt counts once, however many choices answer it.
#[derive(Clone, Copy, Default)]
pub struct Tokens {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub tokens: Tokens,
    /// Counted from the request's arrival.
    pub first_token: Option<Duration>,
    /// Every choice has finished.
    pub complete: bool,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    cached: usize,
    generated: usize,
    last_token: Option<Instant>,
}

/// A request for generation, from its arrival until it is a [`Job`].
pub struct Call {
    pub app: Arc<App>,
    pub record: Arc<Record>,
    pub deadlines: Deadlines,
    peer: Peer,
    place: Place,
    attempt: Attempt,
}

/// Dropping it cancels the work.
pub struct Job {
    pub app: Arc<App>,
    pub record: Arc<Record>,
    generation: Generation,
    deadlines: Deadlines,
    place: Place,
    attempt: Attempt,
    n: usize,
    choices: Vec<Progress>,
    unfinished: usize,
    tally: Tally,
}

impl Call {
    /// `body` is the lease on the memory of `request`.
    pub async fn start(self, mut request: Request, body: Lease) -> Result<Job, ApiError> {
        let Self { app, record, deadlines, peer, place, attempt } = self;
        let n = request.n;
        if let Some(certificate) = peer.certificate {
            // Whoever shares a prefix cache can test guesses at the others' prompts.
            let salt = request.cache_salt.unwrap_or_default();
            request.cache_salt = Some(blake3::keyed_hash(&certificate, &salt).into());
        }
        request.sampling.greedy_unless_asked |= app.settings.dialect == Dialect::Mindie;
        let generation = tokio::select! {
            biased;
            generation = app.engine.generate_from(request, body) => generation?,
            error = place.interruption() => return Err(error),
            error = deadlines.expiry() => return Err(error),
        };
        let mut tally = Tally::default();
        tally.tokens.prompt = generation.prompts().iter().map(Vec::len).sum();
        let unfinished = generation.choices();
        let choices = vec![Progress::default(); unfinished];
        Ok(Job {
            app,
            record,
            generation,
            deadlines,
            place,
            attempt,
            n,
            choices,
            unfinished,
            tally,
        })
    }
}

impl FromRequestParts<Arc<App>> for Call {
    type Rejection = ApiError;

    async fn from_request_parts(head: &mut Parts, app: &Arc<App>) -> Result<Self, ApiError> {
        let attempt = app.metrics.receive();
        let record = head.extensions.remove::<Arc<Record>>();
        let record = record.ok_or_else(|| ApiError::internal("the request has no record"))?;
        if let Some(id) = head.headers.get("req-id") {
            record.name("req-id", id.as_bytes())?;
        }
        let deadlines = Deadlines::new(&app.settings, record.arrived.into());
        let peer = head.extensions.get().copied().unwrap_or_default();
        // It joins before its body is read, so that a shutdown waits for an upload that has begun.
        let place = app.roster.join(&record)?;
        Ok(Self { app: app.clone(), record, deadlines, peer, place, attempt })
    }
}

impl Job {
    /// The next event of any choice, or `None` when all have finished.
    pub async fn next(&mut self) -> Result<Option<Event>, ApiError> {
        // Events that are ready come before time limits, or a slow reader would run into them.
        let event = tokio::select! {
            biased;
            error = self.place.interruption(), if self.unfinished > 0 => Err(error),
            event = self.generation.next() => event.transpose().map_err(ApiError::from),
            error = self.deadlines.expiry() => Err(error),
        };
        match &event {
            Ok(Some(event)) => self.count(event),
            Ok(None) => {}
            Err(error) => self.record.note_error(error),
        }
        event
    }

    fn count(&mut self, event: &Event) {
        let (choice, metrics) = (&mut self.choices[event.choice], &self.app.metrics);
        match event.news {
            News::Prompt { cached_tokens, .. } => {
                choice.cached = cached_tokens;
                // The later choices find their prompt in the cache because the first put it there.
                if event.choice.is_multiple_of(self.n) {
                    self.tally.tokens.cached += cached_tokens;
                }
            }
            News::Token { .. } => {
                let now = Instant::now();
                self.deadlines.note_token();
                choice.generated += 1;
                self.tally.tokens.generated += 1;
                if let Some(previous) = choice.last_token.replace(now) {
                    metrics.next_token(now - previous);
                } else if self.tally.first_token.is_none() {
                    metrics.first_token(*self.tally.first_token.insert(now - self.record.arrived));
                }
            }
        }
        if event.finish.is_some() {
            self.unfinished -= 1;
            if self.unfinished == 0 {
                self.tally.complete = true;
                metrics.succeed(
                    &mut self.attempt,
                    self.tally.tokens,
                    self.record.arrived.elapsed(),
                );
            }
        }
    }

    pub fn choices(&self) -> usize {
        self.choices.len()
    }

    pub fn seed(&self) -> u64 {
        self.generation.seed()
    }

    /// The index of the prompt that `choice` answers, and its tokens.
    pub fn prompt(&self, choice: usize) -> (usize, &[u32]) {
        let index = choice / self.n;
        (index, &self.generation.prompts()[index])
    }

    /// The counts so far.
    pub fn tokens(&self) -> Tokens {
        self.tally.tokens
    }

    pub fn tokens_of(&self, choice: usize) -> Tokens {
        let Progress { cached, generated, .. } = self.choices[choice];
        Tokens { prompt: self.prompt(choice).1.len(), cached, generated }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.record.note_tally(self.tally);
    }
}
