//! The step loop. One thread owns the program, the scheduler and every answer in progress.

mod choice;
mod device;
mod encoder;
mod forward;
mod guide;
mod lookup;
mod wait;
mod warm_up;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use jumar_graph::Error;
use jumar_models::{TextConfig, decoder};
use jumar_scheduler::{Batch, Chunk, Limits, Scheduler, SequenceId};

pub use self::choice::{Choice, Job};
pub use self::device::Device;
pub use self::encoder::Encoder;
use self::forward::Outcome;
pub use self::warm_up::WarmUp;
use crate::plan::TOWER;
use crate::sampling::Scratch;
use crate::status::Status;
use crate::{Fault, Settings, Speculation, Stats};

/// How often an idle loop asks whether its device is still there.
const WATCH: Duration = Duration::from_secs(1);

pub struct Loop {
    device: Device,
    config: TextConfig,
    scheduler: Scheduler,
    encoder: Option<Encoder>,
    speculation: Option<Speculation>,
    choices: BTreeMap<SequenceId, Choice>,
    status: Arc<Status>,
    stats: Stats,
    /// Choices that have arrived.
    received: usize,
    /// Where the scheduler's time starts.
    epoch: Instant,
    // Buffers that are kept from step to step.
    inputs: decoder::Inputs,
    hidden: Vec<f32>,
    scratch: Scratch,
}

impl Loop {
    pub fn new(
        mut device: Device,
        encoder: Option<Encoder>,
        config: TextConfig,
        settings: &Settings,
        limits: Limits,
        status: Arc<Status>,
    ) -> Self {
        let features = vec![Vec::new(); device.graphs.get(TOWER).map_or(0, |g| g.outputs().len())];
        let stats = Stats {
            blocks: limits.blocks.into(),
            swap_blocks: limits.swap_blocks.into(),
            block_size: limits.block_size as u64,
            slots: settings.max_num_seqs as u64,
            free_slots: settings.max_num_seqs as u64,
            ..Stats::default()
        };
        status.report(stats, 0, false);
        // A request may be there before the loop has ever been idle.
        device.start_profile();
        Self {
            device,
            config,
            scheduler: Scheduler::new(limits, settings.policy),
            encoder,
            speculation: settings.speculation,
            choices: BTreeMap::new(),
            status,
            stats,
            received: 0,
            epoch: Instant::now(),
            inputs: decoder::Inputs { features, ..decoder::Inputs::default() },
            hidden: Vec::new(),
            scratch: Scratch::default(),
        }
    }

    /// Runs until nobody can send more work and none is left, or until the engine stops.
    pub fn run(mut self, arrivals: &Receiver<Vec<Choice>>) {
        let mut rest = Duration::ZERO;
        while !self.status.has_stopped() {
            match arrivals.recv_timeout(rest) {
                Ok(choices) => self.add(choices),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) if self.choices.is_empty() => return,
                Err(RecvTimeoutError::Disconnected) => std::thread::sleep(rest),
            }
            arrivals.try_iter().for_each(|choices| self.add(choices));
            self.remove_where(|choice| choice.job.is_abandoned());
            rest = if self.choices.is_empty() { Duration::ZERO } else { self.step() };
            if let Some(cause) = self.device.lost() {
                // Each request learns of it when its choices are dropped.
                return self.status.stop(Fault::Lost(cause.to_string()));
            }
            if self.choices.is_empty() {
                self.device.log_profile();
                rest = WATCH;
            }
            if !rest.is_zero() {
                self.report(false);
            }
        }
    }

    fn add(&mut self, choices: Vec<Choice>) {
        self.received += choices.len();
        for choice in choices {
            let arrived = choice.wait.since().saturating_duration_since(self.epoch);
            self.choices.insert(self.scheduler.add(choice.sequence(), arrived), choice);
        }
    }

    /// Returns how long there is now nothing to do, unless more arrives.
    fn step(&mut self) -> Duration {
        let now = self.epoch.elapsed();
        let mut batch = self.scheduler.schedule(now, |id, from| {
            let mut pictures = self.choices[&id].prompt.pictures_from(from).iter();
            let ready = |view| self.encoder.as_ref().and_then(|e| e.features(view)).is_some();
            pictures.find(|p| !ready(&p.view)).map_or(usize::MAX, |p| p.tokens.start.max(from))
        });
        if let Some(until) = batch.held_until.filter(|_| self.scheduler.running().len() == 0) {
            return (until - now).min(WATCH);
        }
        self.stats.preemptions += batch.preempted.len() as u64;
        self.stats.swaps += batch.swapped_out.len() as u64;
        self.report(true);
        self.swap(&mut batch);

        let (began, size) = (Instant::now(), batch.chunks.len());
        for chunk in &batch.chunks {
            let choice = self.choices.get_mut(&chunk.id).expect("it is running");
            choice.wait.end(began, size);
            let end = chunk.positions.end.min(choice.prompt.tokens.len());
            self.stats.computed_prompt_tokens += end.saturating_sub(chunk.positions.start) as u64;
        }
        let outcomes =
            if batch.chunks.is_empty() { Vec::new() } else { self.forward(&batch.chunks) };
        let ended = Instant::now();
        for (chunk, outcome) in batch.chunks.iter().zip(outcomes) {
            self.choices
                .get_mut(&chunk.id)
                .into_iter()
                .for_each(|choice| choice.wait.resume(ended));
            match outcome {
                // A fault in one of its request's other answers has ended it.
                _ if !self.choices.contains_key(&chunk.id) => {}
                Outcome::Chose(tokens) => self.advance(chunk, &tokens),
                Outcome::Finished => {
                    self.scheduler.advance(chunk, &[]);
                    self.scheduler.remove(chunk.id);
                    self.choices.remove(&chunk.id);
                }
                Outcome::Garbled => {
                    let error = self.diagnose(chunk);
                    self.fail(chunk.id, &error);
                }
                Outcome::Failed(error) => self.fail(chunk.id, &error),
            }
        }
        self.encode(self.scheduler.prompt_tokens());
        Duration::ZERO
    }

    /// Makes a batch's copies. No request is to blame if that fails, and none needs them to go on.
    fn swap(&mut self, batch: &mut Batch) {
        if !batch.copies.is_empty()
            && let Err(error) = self.device.copy_blocks(&batch.copies)
        {
            if self.device.lost().is_none() {
                tracing::warn!("swapping failed at {error}; the blocks will be computed again");
            }
            self.scheduler.forgo_copies(batch);
        }
    }

    /// Records a chunk, and guesses what follows it.
    fn advance(&mut self, chunk: &Chunk, chosen: &[u32]) {
        let guessed = chunk.positions.end > self.scheduler[chunk.id].tokens().len();
        self.scheduler.advance(chunk, chosen);
        if let (Some(rules), Some(choice), [_, more @ ..]) =
            (self.speculation, self.choices.get_mut(&chunk.id), chosen)
        {
            let right = guessed.then_some(!more.is_empty());
            let draft = choice.guess(rules, self.scheduler[chunk.id].tokens(), right);
            self.scheduler.propose(chunk.id, draft);
        }
    }

    /// Gives the tower its turn. With as much arithmetic as prompts may have `tokens`, a picture
    /// slows a stream down no more than a long prompt does.
    fn encode(&mut self, tokens: usize) {
        let Some(encoder) = &mut self.encoder else { return };
        let unread = |id| self.choices[&id].prompt.pictures_from(self.scheduler[id].computed());
        let queues: Vec<_> = self.scheduler.prefill_order().into_iter().map(unread).collect();
        let shows = |id: &SequenceId, digest| unread(*id).iter().any(|p| p.view.digest() == digest);
        let is_wanted = |digest| self.choices.keys().any(|id| shows(id, digest));
        if let Err((digest, error)) = encoder.work(&mut self.device, tokens, &queues, is_wanted) {
            let victims: Vec<_> =
                self.choices.keys().copied().filter(|id| shows(id, digest)).collect();
            victims.into_iter().for_each(|id| self.fail(id, &error));
        }
    }

    /// Ends the request that `id` belongs to, unless all are about to end.
    fn fail(&mut self, id: SequenceId, error: &Error) {
        if self.device.lost().is_some() {
            return;
        }
        let Some(Choice { job, .. }) = self.choices.remove(&id) else { return };
        tracing::error!("a request failed at {error}");
        self.scheduler.discard(id);
        self.remove_where(|choice| Arc::ptr_eq(&choice.job, &job));
        job.send(Err(Fault::Failed(error.to_string())));
    }

    fn remove_where(&mut self, doomed: impl Fn(&Choice) -> bool) {
        for (id, _) in self.choices.extract_if(.., |_, choice| doomed(choice)) {
            self.scheduler.remove(id);
        }
    }

    fn report(&mut self, working: bool) {
        // A request counts once, in the most advanced state that any of its choices is in.
        let mut jobs = HashSet::new();
        let mut count = |ids: &mut dyn Iterator<Item = SequenceId>| {
            ids.filter(|id| jobs.insert(Arc::as_ptr(&self.choices[id].job))).count() as u64
        };
        self.stats.running = count(&mut self.scheduler.running());
        self.stats.swapped = count(&mut self.scheduler.swapped());
        self.stats.waiting = count(&mut self.choices.keys().copied());
        self.stats.used_swap_blocks = self.scheduler.used_swap_blocks() as u64;
        self.stats.free_slots = self.stats.slots - self.scheduler.running().len() as u64;
        self.stats.used_blocks = self.scheduler.used_blocks() as u64;
        self.status.report(self.stats, self.received - self.choices.len(), working);
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.status.stop(Fault::Stopped);
        }
    }
}
