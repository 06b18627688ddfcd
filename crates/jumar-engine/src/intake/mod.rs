//! Turns a prompt into tokens and pixels, off the engine's thread and within the memory plan.

mod chat;
mod grammar;
mod media;
mod reading;
mod terms;

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use jumar_grammar::{Compiler, Source};
use jumar_models::GenerationConfig;
use jumar_models::vision::{Positions, View};
use rand::Rng;
use rand::rngs::SmallRng;
use tokio::sync::Semaphore;

pub use self::grammar::MAX_COMPILERS;
use self::grammar::Wish;
use self::media::Attached;
pub use self::media::MediaProcessor;
pub use self::reading::Thought;
pub use self::terms::{MAX_CHOICES, MAX_LOGPROBS, MAX_N, MAX_STOPS, Terms, sampling_rules};
use crate::budget::{Lease, Pools, TOKENIZING_COST};
use crate::{Fault, Limit, Prompt, PromptSize, Refusal, Request, Settings, Text, Truncation};

/// Room for a copy of a request's schemas, which may have come as text.
const CHECKING_BYTES: u64 = 16 << 20;
/// The most that they can take for each byte of their body's lease.
const CHECKING_COST: u64 = 64;

/// All that preparing a request needs.
pub struct Intake {
    pub text: Text,
    pub media: Option<Arc<MediaProcessor>>,
    pub compiler: Arc<Compiler>,
    /// Turns at compiling a grammar.
    pub compilers: Arc<Semaphore>,
    /// Turns at rendering or tokenizing a prompt.
    pub tokenizers: Arc<Semaphore>,
    pub defaults: GenerationConfig,
    pub settings: Settings,
    /// For requests that bring none.
    pub seeds: Mutex<SmallRng>,
    pub pools: Pools,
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
        let shape = request.constraint.as_ref().map(|constraint| &constraint.shape);
        let room = Source::preparing_bytes(shape);
        if let Some(constraint) = &request.constraint {
            self.check_compiling_room(&constraint.field, room)?;
        }
        let (intake, room) =
            (Arc::clone(self), room + CHECKING_BYTES.min(CHECKING_COST * body.bytes()));
        let check = move || {
            Terms::check(&request, &intake).map(|(terms, wish)| (request, body, terms, wish))
        };
        if is_light {
            return check();
        }
        blocking(self.pools.work.lease(room).await, check).await?
    }

    /// Tokenizes a prompt. `body` is the lease on its own memory.
    pub async fn draft(&self, prompt: Prompt, body: &Arc<Lease>) -> Result<Draft, Refusal> {
        let field = "prompt";
        let tokens = match prompt {
            Prompt::Chat { chat, attachments } => {
                return self.draft_chat(chat, attachments, body).await;
            }
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text { text, add_special_tokens } => {
                let (tokenizer, bytes) = (Arc::clone(&self.text.tokenizer), text.len());
                let encode = move || tokenizer.encode(&text, add_special_tokens);
                let tokens = self.work_on_text(field, (bytes, TOKENIZING_COST), encode).await;
                tokens.map_err(Refusal::of_prompt)?
            }
        };
        Ok(Draft { tokens, field, attached: None })
    }

    /// Checks that a draft can run, and only then decodes its pictures.
    pub async fn complete(&self, draft: Draft, terms: &Terms) -> Result<Prepared, Refusal> {
        let Draft { mut tokens, field, mut attached } = draft;
        if tokens.is_empty() {
            return Err(Refusal::invalid(field, "it has no tokens").of_prompt());
        }
        let kept = self.kept(field, tokens.len(), terms)?;
        if kept.len() < tokens.len() {
            attached.iter_mut().try_for_each(|attached| attached.truncate(&tokens, &kept))?;
            tokens = tokens[kept].to_vec();
        }
        terms::check_tokens(field, tokens.iter().copied(), self.vocabulary)
            .map_err(Refusal::of_prompt)?;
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

    /// Does `work` on another thread, for a text of `bytes` that takes `cost` for each of them.
    /// Text beyond what the pool allows is far longer than the context, and is refused as that.
    async fn work_on_text<T: Send + 'static>(
        &self,
        field: &str,
        (bytes, cost): (usize, u64),
        work: impl FnOnce() -> Result<T, jumar_text::Error> + Send + 'static,
    ) -> Result<T, Refusal> {
        let most = (self.pools.work.limit() / cost) as usize;
        if bytes > most {
            return Err(self.too_long(field, PromptSize::Text { bytes, most }));
        }
        let lease = self.pools.work.lease(bytes as u64 * cost).await;
        let turn = Arc::clone(&self.tokenizers).acquire_owned().await;
        blocking((lease, turn), work).await?.map_err(|error| Refusal::invalid(field, error))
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
