//! The engine's record of one answer in progress, beside the scheduler's record of its sequence.

use std::sync::Arc;
use std::time::Instant;

use jumar_graph::Sampled;
use jumar_scheduler::{MediaSpan, Prompt};

use super::active_request::ActiveRequest;
use super::encoder::PendingPictures;
use super::masks::{MaskBuilder, MaskSlot};
use super::queue_timer::QueueTimer;
use super::speculation::Guesser;
use super::tiers::StoreState;
use crate::output::{End, Logprobs, NextMask, OutputProcessor, PromptOutput, TokenOutput};
use crate::request::{EngineRequest, NewSequence, ProcessedPrompt};

pub struct Choice {
    pub request: Arc<ActiveRequest>,
    pub prompt: Arc<ProcessedPrompt>,
    pub seed: u64,
    pub timer: QueueTimer,
    /// Set for as long as its output processor is guided.
    pub mask: Option<MaskSlot>,
    pub guesser: Guesser,
    pub store_state: StoreState,
    has_asked_for_mask: bool,
    output: Box<dyn OutputProcessor>,
    /// Whether it is not the first of its request.
    pub is_sibling: bool,
    max_tokens: usize,
    generated: usize,
    /// The logprobs of the prompt so far, until they are sent.
    prompt_logprobs: Vec<Logprobs>,
}

impl Choice {
    /// One for each sequence of a request.
    pub fn all_of(request: EngineRequest, context: usize) -> Vec<Self> {
        let EngineRequest { params, sequences, transfer, client } = request;
        let request = Arc::new(ActiveRequest::new(params, client));
        let choice = |(index, NewSequence { prompt, seed, output })| Self {
            request: Arc::clone(&request),
            max_tokens: request.params.max_tokens.min(context - prompt.tokens.len()),
            prompt,
            seed,
            timer: QueueTimer::start(),
            mask: output.is_guided().then(MaskSlot::default),
            store_state: StoreState::new(transfer.clone()),
            has_asked_for_mask: false,
            output,
            is_sibling: index > 0,
            generated: 0,
            guesser: Guesser::default(),
            prompt_logprobs: Vec::new(),
        };
        sequences.into_iter().enumerate().map(choice).collect()
    }

    /// What the scheduler needs to know of it.
    pub fn sequence(&self) -> Prompt {
        let (params, pictures) = (&self.request.params, self.prompt.pictures.iter());
        Prompt {
            tokens: self.prompt.tokens.clone(),
            max_tokens: Some(self.max_tokens),
            media: pictures
                .map(|p| MediaSpan { positions: p.tokens.clone(), digest: p.digest })
                .collect(),
            reuse: params.reuses_prefixes && params.prompt_logprobs.is_none(),
            salt: params.block_salt(),
            priority: params.priority,
            sibling: self.is_sibling,
            tenant: params.tenant,
        }
    }

    /// The first position whose logits it still needs. It needs all later ones too.
    pub fn first_logits_needed(&self) -> usize {
        match self.request.params.prompt_logprobs {
            Some(_) if self.generated == 0 => self.prompt_logprobs.len(),
            _ => self.prompt.tokens.len() + self.generated - 1,
        }
    }

    /// Its pictures from `position` on.
    pub fn pictures_from(&self, position: usize) -> PendingPictures {
        let salt = self.request.params.cache_salt;
        PendingPictures { prompt: Arc::clone(&self.prompt), position, salt }
    }

    /// How many guesses its next step has a use for. A guided answer has none, as their masks are
    /// not known.
    pub fn room_for_guesses(&self) -> usize {
        if self.mask.is_some() { 0 } else { self.max_tokens.saturating_sub(self.generated + 1) }
    }

    pub fn is_mask_ready(&self) -> bool {
        self.mask.as_ref().is_none_or(MaskSlot::is_filled)
    }

    /// Starts on the mask of its first token, unless that has been done. An answer that is still in
    /// the queue needs none.
    pub fn prepare_first_mask(&mut self, masks: &MaskBuilder) {
        if !self.has_asked_for_mask {
            self.prepare_mask(masks);
        }
    }

    /// Starts on the mask of its next token, if it is guided.
    pub fn prepare_mask(&mut self, masks: &MaskBuilder) {
        self.has_asked_for_mask = true;
        let Some(slot) = &self.mask else { return };
        match self.output.next_mask() {
            NextMask::Ready(allowed) => slot.fill(allowed),
            NextMask::Build(work) => masks.submit(&self.request, slot, work),
        }
        self.mask.take_if(|_| !self.output.is_guided());
    }

    pub fn has_begun(&self) -> bool {
        self.generated > 0
    }

    /// Keeps the logprobs of those of `rows` that score the prompt, and returns the others.
    pub fn score<'a>(&mut self, rows: &'a [Sampled]) -> &'a [Sampled] {
        let Some(count) = self.request.params.prompt_logprobs else { return rows };
        let unscored = (self.prompt.tokens.len() - 1).saturating_sub(self.first_logits_needed());
        let (scored, rest) = rows.split_at(unscored.min(rows.len()));
        self.prompt_logprobs.extend(scored.iter().map(|row| Logprobs::of(row, count)));
        rest
    }

    /// Reports that the prompt has been read. False if no answer is wanted.
    pub fn begin(&mut self, started: Instant, cached_tokens: usize) -> bool {
        let (logprobs, is_last) = (std::mem::take(&mut self.prompt_logprobs), self.max_tokens == 0);
        let step = self.timer.stats();
        self.output.prompt(PromptOutput { started, cached_tokens, logprobs, is_last, step });
        !is_last
    }

    /// Reports the next token. False if it ends the answer.
    pub fn accept(&mut self, row: &Sampled) -> bool {
        let params = &self.request.params;
        self.generated += 1;
        let length = (self.generated == self.max_tokens).then_some(End::Length);
        let end = params.end_at(row.token).or(length);
        let goes_on = self.output.token(TokenOutput {
            id: row.token,
            logprobs: params.logprobs.map(|count| Box::new(Logprobs::of(row, count))),
            may_stop: self.generated >= params.min_tokens,
            end,
            step: self.timer.take(),
        });
        goes_on.map_err(|fault| self.request.fail(fault)) == Ok(true) && end.is_none()
    }
}
