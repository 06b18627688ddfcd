//! Guesses by running the drafter: the checkpoint's prediction layer, or a draft model.
//!
//! Its keys and values are in the model's own blocks, so they are shared, swapped and freed with
//! those. It therefore reads every position that the model has before it guesses, and keeps nothing
//! else between steps. Entries made from guesses lie beyond those, and are overwritten in turn.
//!
//! A draft model's entry at position `t` is made from token `t`. A prediction layer's is made from
//! the hidden state at `t` and from token `t + 1`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use jumar_graph::{
    BlockTables, Error, Result, Sampled, SamplingParams, SamplingRow, SequenceRows, TokenId,
};
use jumar_models::decoder::{self, HIDDEN};
use jumar_models::{Model, Role, TextConfig};
use jumar_scheduler::{Sequence, SequenceId};

use super::Seen;
use super::costs::Prices;
use super::draft::Draft;
use crate::request::ProcessedPrompt;
use crate::step::{Choice, Device, guarded};

/// A sequence with more rows than this in a pass is catching up, so the pass is not a usual one.
const USUAL_ROWS: usize = 16;

/// A sequence just after one of its chunks has run.
pub struct DraftRequest {
    pub id: SequenceId,
    pub draft: Draft,
    has_failed: Arc<AtomicBool>,
    /// The positions that the drafter has to read next.
    positions: Range<usize>,
    /// The last hidden state at each of those, if the drafter is a prediction layer.
    hidden: Vec<f32>,
    /// The chunk's blocks. Nobody else is given them before the next step is planned.
    tables: BlockTables,
    /// A guess is drawn as the token itself will be, with the same random numbers.
    sampling: SamplingParams,
    seed: u64,
    prompt: Arc<ProcessedPrompt>,
    /// The generated tokens, and then the guesses.
    answer: Vec<TokenId>,
}

/// What came of some requests.
pub struct Drafted {
    pub requests: Vec<DraftRequest>,
    pub took: Duration,
    /// The mean time of a pass, if all were usual ones.
    pub pass: Option<Duration>,
}

/// It runs on the device's thread.
pub struct DraftRunner {
    config: TextConfig,
    /// See [`Drafter::shift`](jumar_models::Drafter::shift).
    shift: usize,
    /// The model's vocabulary. A draft model's may have more padding, or less.
    vocabulary: usize,
    block_size: usize,
    inputs: decoder::Inputs,
    prices: Prices,
    has_warned: bool,
}

/// What a step of the drafter gives for one sequence.
struct Prediction {
    row: Sampled,
    /// The prediction layer's own hidden state, which stands in for the model's in the next guess.
    hidden: Vec<f32>,
}

impl DraftRequest {
    /// Asks the drafter to read a sequence `from` a position on, and then to fill `draft`.
    pub(super) fn new(
        Seen { chunk, hidden, .. }: Seen,
        from: usize,
        draft: Draft,
        (choice, sequence): (&Choice, &Sequence),
    ) -> Self {
        Self {
            id: chunk.id,
            draft,
            has_failed: Arc::clone(&choice.guesser.has_failed),
            positions: from..sequence.computed(),
            hidden,
            tables: chunk.tables,
            sampling: choice.request.params.sampling.clone(),
            seed: choice.seed,
            prompt: Arc::clone(&choice.prompt),
            answer: sequence.tokens()[choice.prompt.tokens.len()..].to_vec(),
        }
    }

    /// The prompt, the answer and the guesses.
    fn tokens(&self) -> impl Iterator<Item = TokenId> {
        self.prompt.tokens.iter().chain(&self.answer).copied()
    }
}

impl DraftRunner {
    /// `None` if the model has no drafter.
    pub fn new(model: &Model, block_size: usize) -> Option<Self> {
        model.drafter.as_ref().map(|drafter| Self {
            config: drafter.config().clone(),
            shift: drafter.shift(),
            vocabulary: model.text.vocabulary,
            block_size,
            inputs: decoder::Inputs::default(),
            prices: Prices::default(),
            has_warned: false,
        })
    }

    /// Reads what each request asks for, and guesses as far as pays at these `prices`. If it fails,
    /// it guesses less.
    pub fn run(
        &mut self,
        device: &mut Device,
        mut requests: Vec<DraftRequest>,
        prices: Prices,
    ) -> Drafted {
        let began = Instant::now();
        self.prices = prices;
        let is_usual = requests.iter().all(|request| request.positions.len() <= USUAL_ROWS);
        let passes = guarded("draft", || self.passes(device, &mut requests));
        let passes = passes.inspect_err(|error| self.warn(error)).unwrap_or(0);
        let took = began.elapsed();
        Drafted { requests, took, pass: took.checked_div(passes).filter(|_| is_usual) }
    }

    /// Returns how many it ran.
    fn passes(&mut self, device: &mut Device, requests: &mut [DraftRequest]) -> u32 {
        requests.iter_mut().for_each(|request| self.prepare(request));
        self.catch_up(device, requests);
        let (mut batch, mut passes) = (Vec::from_iter(requests), 0);
        loop {
            batch.retain(|request| !request.positions.is_empty());
            let drafts = batch.iter().map(|request| &request.draft);
            if batch.is_empty() || passes > 0 && !Draft::pays_to_go_on(drafts, self.prices) {
                return passes;
            }
            self.step(device, &mut batch);
            passes += 1;
        }
    }

    /// Reads the longest backlogs alone, until all that is left fits in one pass. Only a draft model
    /// falls so far behind, and its pass has a row for every sequence.
    fn catch_up(&mut self, device: &mut Device, requests: &mut [DraftRequest]) {
        let most = device.graphs[Role::Drafter].extents()[0].most;
        while requests.iter().map(|request| request.positions.len()).sum::<usize>() > most
            && let Some(longest) = requests.iter_mut().max_by_key(|it| it.positions.len())
        {
            let (Range { start, end }, draft) =
                (longest.positions.clone(), std::mem::take(&mut longest.draft));
            longest.positions.end = start + (end - start - 1).clamp(1, most);
            self.step(device, &mut [&mut *longest]);
            if !longest.has_failed.load(Relaxed) {
                (longest.positions.end, longest.draft) = (end, draft);
            }
        }
    }

    fn warn(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("guessing failed at {error}; no answer is affected");
        }
    }

    /// Keeps a request within its blocks and within the drafter's context and vocabulary, and has
    /// its first step take in the token that was just chosen.
    fn prepare(&self, request: &mut DraftRequest) {
        let TextConfig { context, vocabulary, .. } = self.config;
        if vocabulary < self.vocabulary {
            request.sampling.logit_bias.retain(|&(id, _)| (id as usize) < vocabulary);
            if request.sampling.has_penalties()
                && request.tokens().any(|it| it.index() >= vocabulary)
            {
                request.draft.wanted = 0;
            }
        }
        let BlockTables { full, window, .. } = &request.tables;
        let blocks = if window.is_empty() { full.len() } else { full.len().min(window.len()) };
        let most = context.min(blocks * self.block_size);
        let room = (most + self.shift).saturating_sub(request.positions.end);
        request.positions.end = request.positions.end.min(most);
        request.draft.wanted = request.draft.wanted.min(room);
        if request.draft.wanted > 0 {
            request.positions.end += 1 - self.shift;
        }
    }

    /// Runs each request's `positions`, and sets those that its next guess needs, if any. As with
    /// the model, a batch that fails is run again one request at a time.
    fn step(&mut self, device: &mut Device, batch: &mut [&mut DraftRequest]) {
        match (self.forward(device, batch), batch) {
            (Ok(guesses), batch) => {
                let mut guesses = guesses.into_iter();
                for request in batch {
                    let guess = if request.draft.wanted > 0 { guesses.next() } else { None };
                    self.advance(request, guess);
                }
            }
            (Err(error), [alone]) => {
                if device.lost().is_none() {
                    self.warn(&error);
                }
                alone.has_failed.store(true, Relaxed);
                self.advance(alone, None);
            }
            (Err(_), batch) => batch.chunks_mut(1).for_each(|alone| self.step(device, alone)),
        }
    }

    fn advance(&self, request: &mut DraftRequest, guess: Option<Prediction>) {
        let end = request.positions.end;
        // This also drops the mark of logits that are not finite.
        match guess.filter(|guess| guess.row.token.index() < self.vocabulary) {
            Some(Prediction { row, hidden }) => {
                request.answer.push(row.token);
                request.draft.push(row.token, row.logprob.exp(), self.prices);
                request.hidden = hidden;
            }
            None => request.draft.wanted = 0,
        }
        request.positions = end..end + request.draft.wanted.min(1);
    }

    /// A guess for each request that wants one.
    fn forward(
        &mut self,
        device: &mut Device,
        batch: &[&mut DraftRequest],
    ) -> Result<Vec<Prediction>> {
        self.inputs.clear();
        batch.iter().for_each(|request| self.append_rows(request));
        let sequences: Vec<_> = (batch.iter())
            .map(|it| SequenceRows { positions: it.positions.clone(), tables: &it.tables })
            .collect();
        device.body(Role::Drafter, &self.inputs, &sequences, false)?;
        let hidden = device.output(Role::Drafter, HIDDEN).to_vec();

        let sampling: Vec<_> = (batch.iter().filter(|request| request.draft.wanted > 0))
            .map(|request| SamplingRow {
                prompt: &request.prompt.tokens,
                answer: &request.answer,
                // The guess's own logprob tells how sure the drafter is.
                logprobs: (self.prices.row > 0.0).then_some(0),
                ..SamplingRow::new(&request.sampling, request.seed)
            })
            .collect();
        let (rows, most) = (Vec::from_iter(0..sampling.len() as u32), device.logit_rows());
        let (mut guesses, mut hidden) = (Vec::new(), hidden.chunks(self.config.hidden));
        for (rows, sampling) in rows.chunks(most).zip(sampling.chunks(most)) {
            for &row in device.head(Role::Drafter, &self.inputs, rows, sampling)? {
                let hidden = hidden.next().unwrap_or_default().to_vec();
                guesses.push(Prediction { row, hidden });
            }
        }
        Ok(guesses)
    }

    /// A row has its token's place in RoPE, wherever its entry is in the cache.
    fn append_rows(&mut self, request: &DraftRequest) {
        let (first, count) = (request.positions.start + self.shift, request.positions.len());
        // Any token will do in place of one that a draft model's table is too short for.
        let id = |token: TokenId| if token.index() < self.config.vocabulary { token.0 } else { 0 };
        let tokens = request.tokens().skip(first).take(count).map(id).collect();
        let places = (first..first + count).map(|at| request.prompt.positions.at(at));
        let mut rows = decoder::Inputs::new(&self.config, tokens, places);
        rows.kept.extend((request.draft.wanted > 0).then_some(count as u32 - 1));
        self.inputs.append(&rows);
        self.inputs.hidden.extend(request.hidden.iter().take(count * self.config.hidden));
    }
}
