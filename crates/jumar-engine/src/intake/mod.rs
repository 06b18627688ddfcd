//! Turns a prompt into tokens and pixels, off the engine's thread and within the memory plan.

mod media;
mod terms;

use std::ops::Range;
use std::sync::Arc;

use jumar_models::Generation;
use jumar_models::vision::{Positions, View};
use jumar_text::{Chat, Part, Piece};

use self::media::Attached;
pub use self::media::Eyes;
pub use self::terms::{MAX_CHOICES, MAX_LOGPROBS, MAX_N, Terms, sampling_rules};
use crate::budget::{Budget, Lease, Pools};
use crate::{Attachment, Fault, Prompt, Refusal, Text};

/// Rendering a template takes a small part of what tokenizing its result does.
const RENDERING_SHARE: u64 = 8;
/// No more than this many prompts are tokenized at once, however short.
const TOKENIZERS: u64 = 8;

/// All that preparing a request needs.
pub struct Intake {
    pub text: Text,
    pub eyes: Option<Arc<Eyes>>,
    pub defaults: Generation,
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
    pub async fn draft(&self, prompt: Prompt) -> Result<Draft, Refusal> {
        let field = "prompt";
        let tokens = match prompt {
            Prompt::Chat { chat, attachments } => return self.draft_chat(chat, attachments).await,
            Prompt::Tokens(tokens) => tokens,
            Prompt::Text { text, add_special_tokens } => {
                let (lease, tokenizer) =
                    (self.lease_text(field, text.len()).await?, self.text.tokenizer.clone());
                let encoded = blocking(lease, move || tokenizer.encode(&text, add_special_tokens));
                encoded.await?.map_err(|error| Refusal::invalid(field, error))?
            }
        };
        Ok(Draft { tokens, field, attached: None })
    }

    /// Checks that a draft can run, and only then decodes its pictures.
    pub async fn complete(&self, draft: Draft, answer: bool) -> Result<Prepared, Refusal> {
        let Draft { tokens, field, attached } = draft;
        if tokens.is_empty() {
            return Err(Refusal::invalid(field, "it has no tokens"));
        }
        if tokens.len() + usize::from(answer) > self.context {
            return Err(self.too_long(field, tokens.len(), true));
        }
        terms::check_tokens(field, tokens.iter().copied(), self.vocabulary)?;
        match attached {
            Some(attached) => attached.decode(tokens, &self.pools.pixels).await,
            None => Ok(Prepared { tokens, ..Prepared::default() }),
        }
    }

    async fn draft_chat(&self, chat: Chat, attachments: Vec<Attachment>) -> Result<Draft, Refusal> {
        let field = "messages";
        let invalid = |problem: jumar_text::Error| Refusal::invalid(field, problem);
        let template = self.text.template.clone().ok_or_else(|| {
            Refusal::invalid(field, "this model has no chat template; send a raw prompt instead")
        })?;
        let parts = || chat.messages.iter().flat_map(|message| &message.content);
        let bytes =
            parts().map(|part| if let Part::Text(text) = part { text.len() } else { 0 }).sum();
        self.check_text(field, bytes)?;

        let moving = parts().filter(|part| !matches!(part, Part::Text(_)));
        let media: Vec<_> =
            moving.map(|part| matches!(part, Part::Video)).zip(attachments).collect();
        let attached = match (&self.eyes, media.first()) {
            (_, None) => None,
            (Some(eyes), _) => Some(Attached::open(eyes, media, &self.pools.fetched).await?),
            (None, Some((_, first))) => {
                let problem = "this model reads only text, not an image or a video";
                return Err(Refusal::invalid(&first.field, problem));
            }
        };

        let (lease, tokenizer) = (
            self.pools.text.lease(bytes as u64 / RENDERING_SHARE).await,
            self.text.tokenizer.clone(),
        );
        let mut pieces =
            blocking(lease, move || template.render(&chat, &tokenizer)).await?.map_err(invalid)?;
        if let Some(attached) = &attached {
            if attached.cells() >= self.context {
                return Err(self.too_long(field, attached.cells(), false));
            }
            pieces = attached.spell(pieces, &self.text.tokenizer)?;
        }
        let bytes =
            pieces.iter().map(|piece| if let Piece::Text(text) = piece { text.len() } else { 1 });
        let (lease, tokenizer) =
            (self.lease_text(field, bytes.sum()).await?, self.text.tokenizer.clone());
        let tokens =
            blocking(lease, move || tokenizer.encode_pieces(&pieces)).await?.map_err(invalid)?;
        Ok(Draft { tokens, field, attached })
    }

    /// Refuses text so long that tokenizing it would be a waste: over 16 bytes a token.
    fn check_text(&self, field: &str, bytes: usize) -> Result<(), Refusal> {
        let (limit, context) = (self.pools.text.limit(), self.context);
        if bytes as u64 > limit {
            let problem = format!(
                "the prompt has {bytes} bytes of text; with a context (--max-model-len) of \
                 {context} tokens, the limit is {limit}"
            );
            return Err(Refusal::invalid(field, problem));
        }
        Ok(())
    }

    async fn lease_text(&self, field: &str, bytes: usize) -> Result<Lease, Refusal> {
        self.check_text(field, bytes)?;
        let pool = &self.pools.text;
        Ok(pool.lease((bytes as u64).max(pool.limit() / TOKENIZERS)).await)
    }

    fn too_long(&self, field: &str, tokens: usize, exact: bool) -> Refusal {
        Refusal::TooLong { field: field.into(), tokens, exact, context: self.context }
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
