//! A request for generation: a [`Call`] until the engine accepts it, and a [`Job`] from then on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::request::Parts;
use jumar_frontend::{EngineClient, Event, EventKind, Generation, Lease, Request};

use super::active::{ActiveCalls, Registration};
use super::deadlines::Deadlines;
use super::log::RequestLog;
use super::metrics::{Attempt, Metrics};
use super::usage::{JobSummary, TokenCounts};
use crate::error::ApiError;
use crate::net::Peer;
use crate::settings::Settings;

#[derive(Clone, Copy, Default)]
struct Progress {
    cached: usize,
    generated: usize,
    last_token: Option<Instant>,
    token_time: Duration,
}

/// A request for generation, from its arrival until it is a [`Job`].
pub struct Call {
    metrics: Arc<Metrics>,
    pub log: Arc<RequestLog>,
    pub deadlines: Deadlines,
    peer: Peer,
    registration: Registration,
    attempt: Attempt,
}

/// A call that the engine is working on. Dropping it cancels the work.
pub struct Job {
    metrics: Arc<Metrics>,
    log: Arc<RequestLog>,
    generation: Generation,
    deadlines: Deadlines,
    registration: Registration,
    attempt: Attempt,
    n: usize,
    choices: Vec<Progress>,
    unfinished: usize,
    summary: JobSummary,
}

impl Call {
    /// Counts a request whose headers have arrived, and starts its deadlines.
    pub fn begin(
        head: &mut Parts,
        settings: &Settings,
        metrics: &Arc<Metrics>,
        active: &ActiveCalls,
    ) -> Result<Self, ApiError> {
        let attempt = metrics.receive();
        let log = head.extensions.remove::<Arc<RequestLog>>();
        let log = log.ok_or_else(|| ApiError::internal("the request has no entry in the log"))?;
        if let Some(id) = head.headers.get("req-id") {
            log.add_alias("req-id", id.as_bytes())?;
        }
        let deadlines = Deadlines::new(settings, log.arrived.into());
        let peer = head.extensions.get().copied().unwrap_or_default();
        // It is registered before its body is read, so that a shutdown waits for its upload.
        let registration = active.register(&log)?;
        Ok(Self { metrics: metrics.clone(), log, deadlines, peer, registration, attempt })
    }

    /// `body` is the lease on the memory of `request`.
    pub async fn start(
        self,
        engine: &EngineClient,
        mut request: Request,
        body: Lease,
    ) -> Result<Job, ApiError> {
        let Self { metrics, log, deadlines, peer, registration, attempt } = self;
        let n = request.n;
        if let Some(certificate) = peer.certificate {
            // Whoever shares a prefix cache can test guesses at the others' prompts.
            let salt = request.cache_salt.unwrap_or_default();
            request.cache_salt = Some(blake3::keyed_hash(&certificate, &salt).into());
        }
        let generation = tokio::select! {
            biased;
            generation = engine.generate_from(request, body) => generation?,
            error = registration.interruption() => return Err(error),
            error = deadlines.expiry() => return Err(error),
        };
        let mut summary = JobSummary::default();
        summary.tokens.prompt = generation.prompts().iter().map(Vec::len).sum();
        let unfinished = generation.choices();
        let choices = vec![Progress::default(); unfinished];
        Ok(Job {
            metrics,
            log,
            generation,
            deadlines,
            registration,
            attempt,
            n,
            choices,
            unfinished,
            summary,
        })
    }
}

impl Job {
    /// The next event of any choice, or `None` when all have finished.
    pub async fn next(&mut self) -> Result<Option<Event>, ApiError> {
        // Events that are ready come before time limits, or a slow reader would run into them.
        let event = tokio::select! {
            biased;
            error = self.registration.interruption(), if self.unfinished > 0 => Err(error),
            event = self.generation.next() => event.transpose().map_err(ApiError::from),
            error = self.deadlines.expiry() => Err(error),
        };
        match &event {
            Ok(Some(event)) => self.count(event),
            Ok(None) => {}
            Err(error) => self.log.note_error(error),
        }
        event
    }

    fn count(&mut self, event: &Event) {
        let (choice, metrics) = (&mut self.choices[event.choice], &self.metrics);
        match event.kind {
            EventKind::Prompt { cached_tokens, .. } => {
                choice.cached = cached_tokens;
                // The later choices find their prompt in the cache because the first put it there.
                if event.choice.is_multiple_of(self.n) {
                    self.summary.tokens.cached += cached_tokens;
                }
            }
            EventKind::Token { .. } => {
                let now = Instant::now();
                self.deadlines.note_token();
                choice.generated += 1;
                self.summary.tokens.generated += 1;
                let previous = choice.last_token.replace(now);
                choice.token_time = now - previous.unwrap_or(self.log.arrived);
                if previous.is_some() {
                    metrics.next_token(choice.token_time);
                } else if self.summary.first_token.is_none() {
                    metrics.first_token(*self.summary.first_token.insert(choice.token_time));
                }
            }
        }
        if event.finish.is_some() {
            self.unfinished -= 1;
            if self.unfinished == 0 {
                self.summary.complete = true;
                metrics.succeed(&mut self.attempt, self.summary.tokens, self.log.arrived.elapsed());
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

    /// How long the latest token of `choice` took, since the one before or the request's arrival.
    pub fn token_time(&self, choice: usize) -> Duration {
        self.choices[choice].token_time
    }

    /// The counts so far.
    pub fn tokens(&self) -> TokenCounts {
        self.summary.tokens
    }

    pub fn tokens_of(&self, choice: usize) -> TokenCounts {
        let Progress { cached, generated, .. } = self.choices[choice];
        TokenCounts { prompt: self.prompt(choice).1.len(), cached, generated }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.log.note_summary(self.summary);
    }
}
