//! The step loop. One thread owns the program, the scheduler and every answer in progress.

mod choice;
mod device;
mod encoder;
mod forward;
mod lookup;
mod wait;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use jumar_graph::{Cache, Error};
use jumar_models::{TextConfig, decoder};
use jumar_scheduler::{Chunk, Limits, Scheduler, SequenceId};

pub use self::choice::{Choice, Job};
pub use self::device::Device;
pub use self::encoder::Encoder;
use self::forward::Outcome;
use crate::plan::TOWER;
use crate::sampling::Scratch;
use crate::status::Status;
use crate::{Fault, Settings, Speculation, Stats};

pub struct Loop {
    device: Device,
    config: TextConfig,
    scheduler: Scheduler,
    encoder: Option<Encoder>,
    speculation: Option<Speculation>,
    choices: BTreeMap<SequenceId, Choice>,
    status: Arc<Status>,
    stats: Stats,
    // Buffers that are kept from step to step.
    inputs: decoder::Inputs,
    hidden: Vec<f32>,
    scratch: Scratch,
}

impl Loop {
    pub fn new(
        device: Device,
        encoder: Option<Encoder>,
        config: TextConfig,
        settings: &Settings,
        cache: Cache,
        status: Arc<Status>,
    ) -> Self {
        let scheduler = Scheduler::new(Limits {
            block_size: cache.block_size,
            blocks: cache.blocks as u32,
            max_sequences: settings.max_num_seqs,
            max_tokens: settings.max_num_batched_tokens,
            prefix_cache: settings.enable_prefix_caching,
        });
        let features = vec![Vec::new(); device.graphs.get(TOWER).map_or(0, |g| g.outputs().len())];
        let stats = Stats {
            blocks: cache.blocks as u64,
            block_size: cache.block_size as u64,
            slots: settings.max_num_seqs as u64,
            free_slots: settings.max_num_seqs as u64,
            ..Stats::default()
        };
        status.report(stats, false);
        Self {
            device,
            config,
            scheduler,
            encoder,
            speculation: settings.speculation,
            choices: BTreeMap::new(),
            status,
            stats,
            inputs: decoder::Inputs { features, ..decoder::Inputs::default() },
            hidden: Vec::new(),
            scratch: Scratch::default(),
        }
    }

    /// Runs until nobody can send more work and none is left.
    pub fn run(mut self, arrivals: &Receiver<Vec<Choice>>) {
        loop {
            if self.choices.is_empty() {
                self.device.log_profile();
                self.report(false);
                let Ok(choices) = arrivals.recv() else { return };
                self.add(choices);
            }
            arrivals.try_iter().for_each(|choices| self.add(choices));
            self.remove_where(|choice| choice.job.is_abandoned());
            self.step();
        }
    }

    fn add(&mut self, choices: Vec<Choice>) {
        for choice in choices {
            self.choices.insert(self.scheduler.add(choice.sequence()), choice);
        }
    }

    fn step(&mut self) {
        let batch = self.scheduler.schedule(|id, from| {
            let mut pictures = self.choices[&id].prompt.pictures_from(from).iter();
            let ready = |view| self.encoder.as_ref().and_then(|e| e.features(view)).is_some();
            pictures.find(|p| !ready(&p.view)).map_or(usize::MAX, |p| p.tokens.start.max(from))
        });
        self.stats.preemptions += batch.preempted.len() as u64;
        self.report(true);

        let (began, size) = (Instant::now(), batch.chunks.len());
        for chunk in &batch.chunks {
            self.choices.get_mut(&chunk.id).expect("it is running").wait.end(began, size);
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
        self.encode();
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

    /// Gives the tower its turn.
    fn encode(&mut self) {
        let Some(encoder) = &mut self.encoder else { return };
        let unread = |id| self.choices[&id].prompt.pictures_from(self.scheduler[id].computed());
        let queues: Vec<_> = self.scheduler.running().map(unread).collect();
        let shows = |id: &SequenceId, digest| unread(*id).iter().any(|p| p.view.digest() == digest);
        let is_wanted = |digest| self.choices.keys().any(|id| shows(id, digest));
        if let Err((digest, error)) = encoder.work(&mut self.device, &queues, is_wanted) {
            let victims: Vec<_> =
                self.choices.keys().copied().filter(|id| shows(id, digest)).collect();
            victims.into_iter().for_each(|id| self.fail(id, &error));
        }
    }

    /// Ends the request that `id` belongs to.
    fn fail(&mut self, id: SequenceId, error: &Error) {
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
        let jobs = self.scheduler.running().map(|id| Arc::as_ptr(&self.choices[&id].job));
        self.stats.running = jobs.collect::<HashSet<_>>().len() as u64;
        self.stats.free_slots = self.stats.slots - self.scheduler.running().len() as u64;
        self.stats.used_blocks = self.scheduler.used_blocks() as u64;
        self.status.report(self.stats, working);
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        self.status.stop(Fault::Stopped);
    }
}
