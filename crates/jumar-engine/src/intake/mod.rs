//! Turns a prompt into tokens and pixels, off the engine's thread and within the memory plan.

mod chat;
mod grammar;
mod media;
mod reading;
mod terms;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use jumar_models::Generation;
use jumar_models::vision::{Positions, View};
use rand::Rng;
use rand::rngs::SmallRng;

pub use self::grammar::Grammars;
use self::grammar::Wish;
use self::media::Attached;
pub use self::media::{Eyes, video_limits};
pub use self::reading::Thought;
pub use self::terms::{MAX_CHOICES, MAX_LOGPROBS, MAX_N, MAX_STOPS, Terms, sampling_rules};
use crate::budget::{Budget, Lease, Pools};
use crate::{Fault, Limit, Prompt, PromptSize, Refusal, Request, Settings, Text, Truncation};

/// Room for a copy of a request's schemas, which may have come as text.
const CHECKING_BYTES: u64 = 16 << 20;

/// All that preparing a request needs.
pub struct Intake {
    pub text: Text,
    pub eyes: Option<Arc<Eyes>>,
    pub grammars: Grammars,
    pub defaults: Generation,
    pub settings: Settings,
    /// For requests that bring none.
    pub seeds: Mutex<SmallRng>,
    pub pools: Pools<Budget>,
    pub context: usize,
    pub vocabulary: usize,
}

/// A prompt that is ready to run.
#[derive(Default)]
pub struct Prepared {
    pub tokens: Vec<u32>,
    /// In order.
    pub pictures: Vec<Picture>,
    pub positions: Positions,
    /// The memory of the pictures.
    _pixels: Option<Lease>,
}

/// A view, in its place in a prompt.
pub struct Picture {
    pub tokens: Range<usize>,
    pub view: Arc<View>,
    /// Stands for it in the prefix cache.
    pub digest: [u8; 32],
}

/// A prompt whose length is known, though its pictures have not been decoded.
pub struct Draft {
    pub tokens: Vec<u32>,
    field: &'static str,
    attached: Option<Attached>,
}

impl Prepared {
    /// The pictures that have tokens at or after `position`.
    pub fn pictures_from(&self, position: usize) -> &[Picture] {
        &self.pictures[self.pictures.partition_point(|picture| picture.tokens.end <= position)..]
    }
}

impl Intake {
    /// Checks a request, and gives it back with the lease on its `body`. Schemas take long enough
    /// to check that it is done on another thread.
    pub async fn check(
        self: &Arc<Self>,
        request: Request,
        body: Arc<Lease>,
    ) -> Result<(Request, Arc<Lease>, Terms, Option<Wish>), Refusal> {
        let has_tools =
            request.prompts.iter().filter_map(Prompt::chat).any(|it| !it.tools.is_empty());
        let is_light = !has_tools && request.constraint.is_none();
        let intake = Arc::clone(self);
        let check = move || {
            Terms::check(&request, &intake).map(|(terms, wish)| (request, body, terms, wish))
        };
        if is_light {
            return check();
        }
        blocking(self.pools.text.lease_memory(CHECKING_BYTES).await, check).await?
    }

    /// `body` is the lease on the prompt's own memory. It is given back, perhaps exchanged.
    pub async fn draft(
        &self,
        prompt: Prompt,
        body: Arc<Lease>,
    ) -> Result<(Draft, Arc<Lease>), Refusal> {
        let body = if prompt.has_attachments() { self.pools.step_aside(body)? } else { body };
        let field = "prompt";
        let tokens = match prompt {
            Prompt::Chat { chat, attachments } => {
                return Ok((self.draft_chat(chat, attachments, &body).await?, body));
            }
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text { text, add_special_tokens } => {
                let lease = self.lease_text(field, text.len()).await?;
                let tokenizer = Arc::clone(&self.text.tokenizer);
                let encoded = blocking(lease, move || tokenizer.encode(&text, add_special_tokens));
                encoded.await?.map_err(|error| Refusal::invalid(field, error))?
            }
        };
        Ok((Draft { tokens, field, attached: None }, body))
    }

    /// Checks that a draft can run, and only then decodes its pictures.
    pub async fn complete(&self, draft: Draft, terms: &Terms) -> Result<Prepared, Refusal> {
        let Draft { mut tokens, field, mut attached } = draft;
        if tokens.is_empty() {
            return Err(Refusal::invalid(field, "it has no tokens"));
        }
        let kept = self.kept(field, tokens.len(), terms)?;
        if kept.len() < tokens.len() {
            attached.iter_mut().try_for_each(|attached| attached.truncate(&tokens, &kept))?;
            tokens = tokens[kept].to_vec();
        }
        terms::check_tokens(field, tokens.iter().copied(), self.vocabulary)?;
        match attached {
            Some(attached) => attached.decode(tokens, &self.pools).await,
            None => Ok(Prepared { tokens, ..Prepared::default() }),
        }
    }

    /// What is left of a prompt's `tokens` after the request's truncation, and then the server's.
    fn kept(&self, field: &str, tokens: usize, terms: &Terms) -> Result<Range<usize>, Refusal> {
        let room = self.context - usize::from(terms.max_tokens > 0);
        let most = room.min(self.settings.max_input_tokens.unwrap_or(room));
        let wanted = match terms.truncate {
            // A cap as large as the context says nothing of how long the answer should be.
            Some(Request::AS_MANY_AS_FIT) if terms.max_tokens >= self.context => most,
            Some(Request::AS_MANY_AS_FIT) => most.min(self.context - terms.max_tokens),
            wanted => wanted.unwrap_or(tokens),
        };
        let asked = tokens.saturating_sub(wanted.max(1))..tokens;
        match self.settings.truncation {
            _ if asked.len() <= most => Ok(asked),
            Truncation::KeepFirst if most > 0 => Ok(asked.start..asked.start + most),
            Truncation::KeepLast if most > 0 => Ok(tokens - most..tokens),
            _ => Err(self.too_long(field, PromptSize::Tokens(asked.len()))),
        }
    }

    /// The tighter of the limits on a prompt.
    pub fn limit(&self) -> Limit {
        let input = self.settings.max_input_tokens.filter(|&most| most < self.context);
        input.map_or(Limit::Context(self.context), Limit::Input)
    }

    /// It has 53 bits, so that any reader of JSON can send it back unchanged.
    fn next_seed(&self) -> u64 {
        self.seeds.lock().unwrap_or_else(PoisonError::into_inner).random::<u64>() >> 11
    }

    /// Refuses text so long that tokenizing it would be a waste: over 12 bytes a token.
    fn check_text(&self, field: &str, bytes: usize) -> Result<(), Refusal> {
        let most = self.pools.text.limit() as usize;
        if bytes > most {
            return Err(self.too_long(field, PromptSize::Text { bytes, most }));
        }
        Ok(())
    }

    async fn lease_text(&self, field: &str, bytes: usize) -> Result<Lease, Refusal> {
        self.check_text(field, bytes)?;
        let pool = &self.pools.text;
        Ok(pool.lease((bytes as u64).max(pool.share(self.settings.tokenizers))).await)
    }

    fn too_long(&self, field: &str, size: PromptSize) -> Refusal {
        Refusal::TooLong { field: field.into(), size, limit: self.limit() }
    }
}

/// Runs `work` on a thread of its own. That thread keeps `held`, since it cannot be cancelled
/// and goes on using memory after its client has left.
async fn blocking<T: Send + 'static>(
    held: impl Send + 'static,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Refusal> {
    let done = tokio::task::spawn_blocking(move || (work(), drop(held)).0).await;
    done.map_err(|error| Fault::Failed(format!("preparing the prompt failed: {error}")).into())
}
