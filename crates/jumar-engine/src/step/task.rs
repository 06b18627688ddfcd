//! A chunk with all that the device's thread needs to run it, prepared while the step before runs.
//! It comes back with its result, so that the device's thread allocates and frees little.

use std::ops::Range;
use std::sync::{Arc, Weak};

use jumar_graph::{Result, Sampled, SamplingRow, TokenId};
use jumar_models::{TextConfig, decoder};
use jumar_scheduler::{Chunk, Sequence};

use super::active_request::ActiveRequest;
use super::choice::Choice;
use super::encoder::Encoder;
use super::masks::MaskSlot;
use crate::output::AllowedTokens;
use crate::request::{GenerationParams, ProcessedPrompt};

pub struct Task {
    pub chunk: Chunk,
    /// A request that has ended is not kept in the engine by a step that is still queued.
    pub request: Weak<ActiveRequest>,
    /// The decoder's inputs. The rows whose logits are wanted (`kept`) are the chunk's last ones.
    pub inputs: decoder::Inputs,
    /// Set if a grammar or a budget for thinking limits its next token.
    pub mask: Option<MaskSlot>,
    /// `None` until its mask has been collected, and after that if the mask was late.
    pub allowed: Option<AllowedTokens>,
    /// Whether it was run, and not skipped.
    pub has_run: bool,
    /// The tokens that it scored or chose.
    pub result: Result<Vec<Sampled>>,
    /// The last hidden state of each of its rows, if a prediction layer is to read them.
    pub hidden: Vec<f32>,
    prompt: Arc<ProcessedPrompt>,
    seed: u64,
    /// The generated tokens up to the end of the chunk. The last `draft_len` are draft tokens.
    answer: Vec<TokenId>,
    draft_len: usize,
}

impl Task {
    pub fn new(
        chunk: Chunk,
        (choice, sequence): (&Choice, &Sequence),
        config: &TextConfig,
        encoder: Option<&Encoder>,
    ) -> Self {
        let (prompt, positions) = (&choice.prompt, chunk.positions.clone());
        let tokens = |range: Range<usize>| {
            let all = sequence.tokens().iter().chain(sequence.draft()).copied();
            all.skip(range.start).take(range.len())
        };
        let row = |position: usize| (position - positions.start) as u32;
        // There is room in `ids` and `answer` for a token that is only promised.
        let mut ids = Vec::with_capacity(positions.len());
        ids.extend(tokens(positions.clone()).map(|token| token.0));
        let mut answer = Vec::with_capacity(positions.end.saturating_sub(prompt.tokens.len()));
        answer.extend(tokens(prompt.tokens.len()..positions.end));
        let mut inputs =
            decoder::Inputs::new(config, ids, positions.clone().map(|at| prompt.positions.at(at)));
        inputs
            .kept
            .extend((choice.first_logits_needed().max(positions.start)..positions.end).map(row));
        if let Some(encoder) = encoder {
            encoder.add_features(choice.pictures_from(positions.start), positions.end, &mut inputs);
        }
        Self {
            request: Arc::downgrade(&choice.request),
            allowed: None,
            has_run: false,
            result: Ok(Vec::with_capacity(inputs.kept.len())),
            hidden: Vec::new(),
            inputs,
            mask: choice.mask.clone(),
            prompt: Arc::clone(prompt),
            seed: choice.seed,
            answer,
            draft_len: positions
                .end
                .saturating_sub(sequence.tokens().len())
                .min(sequence.draft().len()),
            chunk,
        }
    }

    /// Whether its one token was only promised when it was made.
    pub fn lacks_token(&self) -> bool {
        self.inputs.tokens.is_empty()
    }

    /// Gives it the token that was promised.
    pub fn supply(&mut self, token: TokenId) {
        self.inputs.tokens.push(token.0);
        self.answer.push(token);
    }

    /// The positions to compute.
    pub fn positions(&self) -> Range<usize> {
        self.chunk.positions.start..self.chunk.positions.start + self.inputs.tokens.len()
    }

    /// How many guesses it checks, or `None` if it reads a prompt or computes an answer again.
    pub fn guesses(&self) -> Option<usize> {
        (self.generates() && self.positions().len() == 1 + self.draft_len).then_some(self.draft_len)
    }

    /// Leaves its draft out. False if it has none.
    pub fn drop_draft(&mut self) -> bool {
        let draft_len = std::mem::take(&mut self.draft_len);
        self.inputs.truncate(self.inputs.tokens.len() - draft_len);
        self.answer.truncate(self.answer.len() - draft_len);
        let end = self.positions().end;
        self.chunk.tables.state_writes.retain(|save| save.tokens <= end);
        draft_len > 0
    }

    /// Whether the row that gives the token at `position` is that of a draft token.
    pub fn follows_draft(&self, position: usize) -> bool {
        position + self.draft_len > self.positions().end
    }

    /// The position whose token each kept row gives.
    pub fn predicted(&self) -> Range<usize> {
        let end = self.positions().end + 1;
        end - self.inputs.kept.len()..end
    }

    /// Whether its last row chooses a token of the answer.
    pub fn generates(&self) -> bool {
        !self.predicted().is_empty() && self.predicted().end > self.prompt.tokens.len()
    }

    /// The token that the chunk took to stand at `position`, if it reaches so far.
    pub fn token_at(&self, position: usize) -> Option<TokenId> {
        let prompt = &self.prompt.tokens;
        prompt.get(position).or_else(|| self.answer.get(position - prompt.len())).copied()
    }

    /// How to sample the token at `position`, or to score it if it is in the prompt.
    pub fn sampling<'a>(
        &'a self,
        position: usize,
        params: &'a GenerationParams,
        allowed: &'a AllowedTokens,
    ) -> SamplingRow<'a> {
        let mut row = SamplingRow::new(&params.sampling, self.seed);
        let (prompt, stops) = (&self.prompt.tokens[..], &params.stop_tokens[..]);
        let Some(generated) = position.checked_sub(prompt.len()) else {
            return SamplingRow {
                forced: Some(prompt[position]),
                logprobs: params.prompt_logprobs,
                ..row
            };
        };
        match allowed {
            AllowedTokens::Any => {}
            AllowedTokens::NotEnd => row.banned = &stops[params.own_stop_tokens..],
            AllowedTokens::Only(token) => row.forced = Some(*token),
            AllowedTokens::Within(mask) => row.mask = Some(mask),
        }
        if generated < params.min_tokens {
            row.banned = stops;
        }
        SamplingRow { prompt, answer: &self.answer[..generated], logprobs: params.logprobs, ..row }
    }
}
