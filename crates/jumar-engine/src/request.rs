//! A request as the engine takes it: checked, tokenized, and with its pictures decoded.

use std::ops::Range;
use std::sync::Arc;

use jumar_graph::{SamplingParams, TokenId};
use jumar_models::vision::{Positions, View};
use jumar_scheduler::TenantId;

use crate::adapters::Adapter;
use crate::fault::Fault;
use crate::output::{End, OutputProcessor};
use crate::store::Transfer;

/// One or more sequences that share their parameters, and that fail or are cancelled together.
pub struct EngineRequest {
    /// How their tokens are chosen, and when they end.
    pub params: GenerationParams,
    /// The sequences. There is at least one.
    pub sequences: Vec<NewSequence>,
    /// What it has to do with another server.
    pub transfer: Transfer,
    /// The engine keeps this until no work for the request is left.
    pub client: Box<dyn Client>,
}

/// Whoever waits for a request's answers.
pub trait Client: Send + Sync {
    /// Whether it has stopped waiting. The request's work is then skipped from the next step on.
    fn is_gone(&self) -> bool;

    /// Tells it that the request has failed.
    fn fail(&self, fault: Fault);
}

/// A prompt to continue.
pub struct NewSequence {
    /// The prompt, which is no longer than the context. Several sequences may share it.
    pub prompt: Arc<ProcessedPrompt>,
    /// With a token's position, this fixes the random numbers that choose it.
    pub seed: u64,
    /// Where its tokens go.
    pub output: Box<dyn OutputProcessor>,
}

/// How a request's tokens are chosen, and when its sequences end.
#[derive(Clone, Debug)]
pub struct GenerationParams {
    /// The sampler's parameters.
    pub sampling: SamplingParams,
    /// The most tokens in an answer. The context may end it sooner.
    pub max_tokens: usize,
    /// No stop token is chosen before an answer has this many.
    pub min_tokens: usize,
    /// The request's stop tokens, and after those, the model's end tokens.
    pub stop_tokens: Vec<TokenId>,
    /// How many of `stop_tokens` are the request's.
    pub own_stop_tokens: usize,
    /// Report each generated token's logprob, and this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// Report the logprob of each token of the prompt, and this many alternatives.
    pub prompt_logprobs: Option<usize>,
    /// From 1, which goes first, to 9.
    pub priority: u8,
    /// Whether it may take the blocks of other requests' prompts.
    pub reuses_prefixes: bool,
    /// Seeds the hash chain of the prefix cache.
    pub cache_salt: Option<[u8; 32]>,
    /// The LoRA adapter that answers, if any. It keeps its slot for as long as this is held.
    pub adapter: Option<Arc<Adapter>>,
    /// Whose share of the places it draws on.
    pub tenant: TenantId,
}

/// A prompt that is ready to run.
#[derive(Default)]
pub struct ProcessedPrompt {
    /// Its tokens, with a placeholder for each token of a picture.
    pub tokens: Vec<TokenId>,
    /// Its pictures, in order.
    pub pictures: Vec<Picture>,
    /// The positions that RoPE gives its tokens.
    pub positions: Positions,
    /// The claim on the pictures' memory, which is released when the prompt is dropped.
    pub reservation: Option<Box<dyn Send + Sync>>,
}

/// An image, a tile of one or a part of a video, in its place in a prompt.
pub struct Picture {
    /// The positions of its placeholders.
    pub tokens: Range<usize>,
    /// Its pixels.
    pub view: Arc<View>,
    /// Stands for it in the prefix cache.
    pub digest: [u8; 32],
}

impl GenerationParams {
    /// What sets its blocks apart in the prefix cache, besides their tokens and pictures.
    pub(crate) fn block_salt(&self) -> Option<[u8; 32]> {
        self.adapter.as_ref().map(|adapter| adapter.salted(self.cache_salt)).or(self.cache_salt)
    }

    /// Why `token` ends an answer, if it is a stop token.
    pub(crate) fn end_at(&self, token: TokenId) -> Option<End> {
        let index = self.stop_tokens.iter().position(|&stop| stop == token)?;
        Some(if index < self.own_stop_tokens { End::StopToken } else { End::Eos })
    }
}

impl ProcessedPrompt {
    /// The pictures that have tokens at or after `position`.
    pub(crate) fn pictures_from(&self, position: usize) -> &[Picture] {
        &self.pictures[self.pictures.partition_point(|picture| picture.tokens.end <= position)..]
    }
}
