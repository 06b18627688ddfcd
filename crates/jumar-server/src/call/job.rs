//! A request for generation: a [`Call`] until the engine accepts it, and a [`Job`] from then on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::request::Parts;
use jumar_frontend::{Event, EventKind, Finish, Generation, Lease, Request};

use super::active::{ActiveCalls, Registration};
use super::deadlines::Deadlines;
use super::log::RequestLog;
use super::metrics::{Attempt, FinishedChoice, FinishedReason, Metrics};
use crate::error::ApiError;
use crate::net::Peer;
use crate::settings::Settings;
use crate::tenants::Tenant;
use crate::usage::{Asked, JobSummary, TokenCounts};

#[derive(Clone, Copy, Default)]
struct Progress {
    cached: usize,
    generated: usize,
    /// When it left the queue, and when its prompt had been read.
    prefill: Option<[Instant; 2]>,
    last_token: Option<Instant>,
    token_time: Duration,
}

/// A request for generation, from its arrival until it is a [`Job`].
pub struct Call {
    pub(super) metrics: Arc<Metrics>,
    pub log: Arc<RequestLog>,
    pub tenant: Arc<Tenant>,
    pub deadlines: Deadlines,
    pub peer: Peer,
    registration: Registration,
    pub(super) attempt: Attempt,
}

/// A call that the engine is working on. Dropping it cancels the work.
pub struct Job {
    metrics: Arc<Metrics>,
    log: Arc<RequestLog>,
    generation: Generation,
    deadlines: Deadlines,
    registration: Registration,
    attempt: Attempt,
    context: usize,
    choices: Vec<Progress>,
    unfinished: usize,
    summary: JobSummary,
}

impl Call {
    /// Counts a request whose headers have arrived, and starts its deadlines.
    pub fn begin(
        head: &Parts,
        settings: &Settings,
        metrics: &Arc<Metrics>,
        active: &ActiveCalls,
    ) -> Result<Self, ApiError> {
        let attempt = metrics.mindie.receive();
        let log = Arc::clone(RequestLog::of(&head.extensions)?);
        log.note_generation(&head.headers);
        let tenant = log.tenant()?;
        if head.headers.contains_key("d-target") {
            return Err(ApiError::invalid("d-target", crate::management::refused::CLUSTER));
        }
        if let Some(id) = head.headers.get("req-id") {
            log.add_alias("req-id", id.as_bytes())?;
        }
        let deadlines = Deadlines::new(settings, log.arrived.into());
        let peer = head.extensions.get().copied().unwrap_or_default();
        // It is registered before its body is read, so that a shutdown waits for its upload.
        let registration = active.register(&log)?;
        Ok(Self { metrics: metrics.clone(), log, tenant, deadlines, peer, registration, attempt })
    }

    /// `body` is the lease on the memory of `request`.
    pub async fn start(self, mut request: Request, body: Lease) -> Result<Job, ApiError> {
        let asked = Asked {
            n: request.n,
            max_tokens: request.stopping.max_tokens,
            temperature: request.sampling.temperature,
            top_p: request.sampling.top_p,
        };
        request.cache_salt = self.private_salt(request.cache_salt);
        let generation = self.unless_ended(self.tenant.engine.generate_from(request, body)).await?;
        let Self { metrics, log, tenant, deadlines, registration, attempt, .. } = self;
        let summary = JobSummary::queued(asked, generation.prompts().iter().map(Vec::len).sum());
        let unfinished = generation.choices();
        let choices = vec![Progress::default(); unfinished];
        Ok(Job {
            metrics,
            log,
            generation,
            deadlines,
            registration,
            attempt,
            context: tenant.engine.context(),
            choices,
            unfinished,
            summary,
        })
    }

    /// Whoever shares a prefix cache can test guesses at the others' prompts.
    pub(super) fn private_salt(&self, asked: Option<[u8; 32]>) -> Option<[u8; 32]> {
        let identities = [self.peer.certificate, self.tenant.salt].into_iter().flatten();
        identities.fold(asked, |salt, identity| {
            Some(blake3::keyed_hash(&identity, &salt.unwrap_or_default()).into())
        })
    }

    /// The result of `work`, unless the call is stopped or runs out of time first.
    pub(super) async fn unless_ended<T>(
        &self,
        work: impl Future<Output = Result<T, impl Into<ApiError>>>,
    ) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            result = work => result.map_err(Into::into),
            error = self.registration.interruption() => Err(error),
            error = self.deadlines.expiry() => Err(error),
        }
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
        let (choice, summary, now) =
            (&mut self.choices[event.choice], &mut self.summary, Instant::now());
        let (mindie, vllm) =
            (&self.metrics.mindie, &self.metrics.replicas[self.generation.replica()]);
        match event.kind {
            EventKind::Prompt { started, cached_tokens, .. } => {
                (choice.cached, choice.prefill) = (cached_tokens, Some([started, now]));
                summary.prefill = summary.prefill.or(choice.prefill);
                // The later choices find their prompt in the cache because the first put it there.
                if event.choice.is_multiple_of(summary.asked.n) {
                    summary.tokens.cached += cached_tokens;
                }
            }
            EventKind::Token { .. } => {
                self.deadlines.note_token();
                choice.generated += 1;
                summary.tokens.generated += 1;
                let previous = choice.last_token.replace(now);
                choice.token_time = now - previous.unwrap_or(self.log.arrived);
                if previous.is_some() {
                    mindie.next_token(choice.token_time);
                    vllm.next_token(choice.token_time);
                } else {
                    vllm.first_token(choice.token_time);
                    if summary.first_token.is_none() {
                        mindie.first_token(*summary.first_token.insert(choice.token_time));
                    }
                }
            }
        }
        if let Some(finish) = &event.finish {
            self.count_finish(event.choice, finish, now);
        }
    }

    fn count_finish(&mut self, choice: usize, finish: &Finish, now: Instant) {
        let (tokens, JobSummary { asked, queued, .. }) = (self.tokens_of(choice), self.summary);
        let [started, prefilled] = self.choices[choice].prefill.unwrap_or([now; 2]);
        let (vllm, e2e) =
            (&self.metrics.replicas[self.generation.replica()], now - self.log.arrived);
        vllm.finish_choice(FinishedChoice {
            reason: if *finish == Finish::Length {
                FinishedReason::Length
            } else {
                FinishedReason::Stop
            },
            tokens,
            max_tokens: asked
                .max_tokens
                .unwrap_or(u64::MAX)
                .min((self.context - tokens.prompt) as u64),
            e2e,
            queue: started.saturating_duration_since(queued),
            prefill: prefilled - started,
            decode: now - prefilled,
        });
        self.unfinished -= 1;
        if self.unfinished == 0 {
            self.summary.finished = Some(now);
            let longest = self.choices.iter().map(|choice| choice.generated).max();
            vllm.finish_request(asked.n, longest.unwrap_or(0));
            self.metrics.mindie.succeed(&mut self.attempt, self.summary.tokens, e2e);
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
        let index = choice / self.summary.asked.n;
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
        let reason = FinishedReason::of_unfinished(&self.log);
        self.metrics.replicas[self.generation.replica()].count(reason, self.unfinished);
        self.log.note_summary(self.summary);
    }
}
