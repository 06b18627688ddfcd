//! The step loop. One thread owns the scheduler and every answer in progress, and another owns the
//! device.
//!
//! The loop keeps two steps in flight. While the device runs one, the loop hands out the tokens of
//! the one before, and plans the one after. So the device finds its next step waiting. A pipeline has
//! a step in flight for each of its stages.

mod active_request;
mod choice;
mod device;
mod encoder;
mod inbox;
mod masks;
mod pipeline;
mod queue_timer;
mod runner;
mod speculation;
mod task;
mod tiers;
mod warm_up;
mod worker;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use jumar_graph::{ByPool, CachePool, Error, Result};
use jumar_models::{Model, TextConfig};
use jumar_scheduler::{Batch, Chunk, Limits, Scheduler, SequenceId};

pub use self::choice::Choice;
pub use self::device::{Device, guarded};
pub use self::encoder::Encoder;
use self::inbox::Message;
pub use self::inbox::{AdapterWriter, Inbox};
pub use self::masks::MASK_THREADS;
use self::masks::MaskBuilder;
use self::runner::{Runner, StepOutput};
use self::speculation::{DraftRunner, Outcome, Speculator};
use self::task::Task;
use self::tiers::Tiers;
pub use self::warm_up::WarmUp;
use self::worker::{Pending, Worker};
use crate::fault::Fault;
use crate::plan::STEPS_IN_FLIGHT;
use crate::settings::EngineSettings;
use crate::status::{Stats, Status};
use crate::store::BlockStore;

/// How often an idle loop asks whether its device is still there.
pub const WATCH: Duration = Duration::from_secs(1);

pub struct StepLoop {
    runner: Worker<Runner>,
    /// A step in a pipeline is `None`, as it is finished only when its tokens are wanted.
    in_flight: VecDeque<Option<Pending<StepOutput>>>,
    stages: usize,
    scheduler: Scheduler,
    choices: BTreeMap<SequenceId, Choice>,
    masks: MaskBuilder,
    /// The sequences whose masks were late for a step. They sit out steps until those are ready.
    paused: Vec<SequenceId>,
    encoder: Option<Encoder>,
    tiers: Option<Tiers>,
    config: TextConfig,
    speculator: Option<Speculator>,
    messages: Receiver<Message>,
    is_closed: bool,
    status: Arc<Status>,
    stats: Stats,
    /// Choices that have arrived.
    received: usize,
    /// Where the scheduler's time starts.
    epoch: Instant,
}

impl StepLoop {
    /// Starts the loop's threads.
    pub fn start(
        mut device: Device,
        (encoder, store): (Option<Encoder>, Option<Arc<BlockStore>>),
        model: &Model,
        settings: &EngineSettings,
        limits: Limits,
        status: Arc<Status>,
    ) -> Result<Inbox> {
        let stats = Stats::idle(&limits);
        status.report(stats, 0, false);
        // A request may be there before the loop has ever been idle.
        device.start_profile();
        let stages = device.stages();
        let runner = Runner::new(device, DraftRunner::new(model, limits.block_size));
        let (inbox, messages) = Inbox::open();
        let steps = Self {
            runner: Worker::start("jumar-device", runner)?,
            in_flight: VecDeque::new(),
            stages,
            scheduler: Scheduler::new(limits, settings.policy),
            choices: BTreeMap::new(),
            masks: MaskBuilder::start(inbox.waker())?,
            paused: Vec::new(),
            encoder,
            tiers: store.map(|store| Tiers::new(store, inbox.waker())),
            config: model.text.clone(),
            speculator: settings.speculation.map(|it| Speculator::new(it, model, &limits)),
            messages,
            is_closed: false,
            status,
            stats,
            received: 0,
            epoch: Instant::now(),
        };
        let thread = std::thread::Builder::new().name("jumar-engine".into());
        thread.spawn(move || steps.run()).map_err(|error| Error::at("jumar-engine", error))?;
        Ok(inbox)
    }

    /// Runs until no more work can come and none is left, or until the engine stops. In that case
    /// each request learns the cause when its choices are dropped.
    fn run(mut self) {
        let mut rest = Duration::ZERO;
        while !(self.status.has_stopped() || self.is_closed && self.choices.is_empty()) {
            self.receive(rest);
            self.remove_where(|choice| choice.request.is_abandoned());
            self.resume_paused();
            self.move_blocks();
            rest = Duration::ZERO;
            while self.in_flight.len() < self.depth() && rest.is_zero() {
                rest = self.submit();
            }
            if let Some(step) = self.in_flight.pop_front() {
                self.report(true);
                self.finish(step.unwrap_or_else(|| self.queue(Runner::finish)).wait());
                self.speculate();
                rest = Duration::ZERO;
            }
            if self.in_flight.is_empty() && self.tower_has_work() {
                self.encode();
                rest = Duration::ZERO;
            }
            if !rest.is_zero() {
                self.report(false);
                let is_idle = self.choices.is_empty();
                self.on_device(move |runner| is_idle.then(|| runner.device.log_profile()));
            }
        }
    }

    /// Takes every message that has come, after waiting up to `rest` for the first.
    fn receive(&mut self, rest: Duration) {
        let mut next = self.messages.recv_timeout(rest).ok();
        while let Some(message) = next {
            match message {
                Message::Request(choices) => {
                    choices.into_iter().for_each(|choice| self.add(choice))
                }
                Message::Adapter(slot, layers, reply) => {
                    self.on_device(move |runner| {
                        _ = reply.send(runner.device.write_adapter(slot, &layers))
                    });
                }
                Message::Wake => {}
                Message::Closed => self.is_closed = true,
            }
            next = self.messages.try_recv().ok();
        }
    }

    fn add(&mut self, choice: Choice) {
        let arrived = choice.timer.since().saturating_duration_since(self.epoch);
        let id = self.scheduler.add(choice.sequence(), arrived);
        self.choices.insert(id, choice);
        self.look_in_store(id);
        self.received += 1;
    }

    fn resume_paused(&mut self) {
        let is_ready = |id: &mut _| self.choices.get(id).is_none_or(Choice::is_mask_ready);
        self.paused.extract_if(.., is_ready).for_each(|id| self.scheduler.set_paused(id, false));
    }

    /// How many steps may be in flight. A draft needs the tokens before it to be known, and the
    /// tower takes its turns between steps.
    fn depth(&self) -> usize {
        // In a pipeline, the time of a step would show its wait behind others and not its cost.
        let waits = self.speculator.as_ref().is_some_and(|it| it.is_guessing() || self.stages > 1);
        if waits || self.tower_has_work() { 1 } else { STEPS_IN_FLIGHT.max(self.stages) }
    }

    /// Plans a step and hands it to the device. If there is nothing to run, it returns how long
    /// that will last, unless a message comes or a step returns.
    fn submit(&mut self) -> Duration {
        self.scheduler.set_stages(self.stages.min(self.depth()));
        let (now, encoder) = (self.epoch.elapsed(), self.encoder.as_ref());
        let mut batch = self.scheduler.schedule(now, |id, from| {
            let missing =
                encoder.and_then(|it| it.first_missing(self.choices[&id].pictures_from(from)));
            missing.unwrap_or(usize::MAX)
        });
        self.begin_loads(&batch);
        if batch.chunks.is_empty() && batch.preempted.is_empty() && batch.copies.is_empty() {
            return batch.held_until.map_or(WATCH, |until| WATCH.min(until - now));
        }
        self.stats.preemptions += batch.preempted.len() as u64;
        self.stats.swaps += batch.swapped_out.len() as u64;
        self.swap(&mut batch);

        let task = |chunk: Chunk| {
            let choice = self.choices.get_mut(&chunk.id).expect("it is running");
            choice.prepare_first_mask(&self.masks);
            let owner = (&*choice, &self.scheduler[chunk.id]);
            Task::new(chunk, owner, &self.config, self.encoder.as_ref())
        };
        let tasks = batch.chunks.into_iter().map(task).collect();
        if self.stages == 1 {
            self.in_flight.push_back(Some(self.queue(|runner| runner.step(tasks))));
        } else {
            self.queue(|runner| runner.begin(tasks));
            self.in_flight.push_back(None);
        }
        Duration::ZERO
    }

    /// Runs a batch's swap copies. If they fail, no request does: the sequences are recomputed.
    fn swap(&mut self, batch: &mut Batch) {
        if batch.copies.is_empty() {
            return;
        }
        self.report(true);
        let copies = batch.copies.clone();
        if let Err(error) = self.on_device(move |runner| runner.device.copy_blocks(&copies)).wait()
        {
            if !self.status.has_stopped() {
                tracing::warn!("swapping failed at {error}; the blocks will be computed again");
            }
            self.scheduler.abort_swaps(batch);
        }
    }

    fn finish(&mut self, StepOutput { mut tasks, began, ended }: StepOutput) {
        // This thread may have woken on the device thread's core. Let that one start its next step.
        std::thread::yield_now();
        tasks.retain(|task| task.has_run);
        let batch_size = tasks.len();
        self.stats.count_step(tasks.iter().map(|task| task.chunk.positions.len() as u64).sum());
        self.speculator.iter_mut().for_each(|it| it.time(&tasks, began..ended));
        for task in tasks {
            let id = task.chunk.id;
            // Its request may have ended since the step was submitted.
            let Some(choice) = self.choices.get_mut(&id) else { continue };
            choice.timer.record(began..ended, batch_size);
            if let Err(error) = guarded("answer", || self.advance(task)).flatten() {
                self.fail(id, &error);
            }
        }
    }

    /// Hands out the tokens of a task, and prepares the sequence for its next token.
    fn advance(&mut self, Task { chunk, result, hidden, .. }: Task) -> Result<()> {
        let (id, sequence, rows) = (chunk.id, &self.scheduler[chunk.id], result?);
        let choice = self.choices.get_mut(&id).expect("it is running");
        let (prompt, known) = (choice.prompt.tokens.len(), sequence.tokens().len());
        let read = chunk.positions.end.min(prompt).saturating_sub(chunk.positions.start);
        self.stats.computed_prompt_tokens += read as u64;

        let rows = choice.score(&rows);
        let mut goes_on = true;
        if !rows.is_empty() && !choice.has_begun() {
            self.stats.prompt_tokens += prompt as u64;
            self.stats.cached_tokens += sequence.cached() as u64;
            goes_on = choice.begin(self.epoch + sequence.started(), sequence.cached());
        }
        let mut chosen = Vec::new();
        while goes_on && let Some(row) = rows.get(chosen.len()) {
            goes_on = choice.accept(row);
            chosen.push(row.token);
        }
        self.stats.generated_tokens += chosen.len() as u64;
        if chunk.positions.end > known {
            self.stats.drafts += 1;
            self.stats.draft_tokens += (chunk.positions.end - known) as u64;
            self.stats.accepted_tokens += chosen.len().saturating_sub(1) as u64;
        }
        self.scheduler.advance(&chunk, &chosen);

        let wants_token = goes_on && !chosen.is_empty();
        if wants_token {
            choice.prepare_mask(&self.masks);
        } else if goes_on && chunk.positions.end >= known {
            self.scheduler.set_paused(id, true);
            self.paused.push(id);
        }
        if let Some(speculator) = &mut self.speculator {
            let owner = (choice, &self.scheduler[id]);
            speculator.observe(Outcome { chunk, hidden, chosen: &chosen, goes_on }, owner);
        }
        self.note_blocks(id, !goes_on);
        if !goes_on {
            self.scheduler.remove(id);
            self.choices.remove(&id);
        }
        Ok(())
    }

    fn tower_has_work(&self) -> bool {
        let unread = |id| self.choices[&id].pictures_from(self.scheduler[id].computed());
        let encoder = self.encoder.as_ref();
        encoder.is_some_and(|encoder| encoder.has_work(self.scheduler.running().map(unread)))
    }

    /// Runs the vision encoder between two steps, for the FLOPs of one step's prefill budget. So a
    /// picture slows a stream down no more than a long prompt does.
    fn encode(&mut self) {
        self.report(true);
        let Some(mut encoder) = self.encoder.take() else { return };
        let unread =
            |id: SequenceId| self.choices[&id].pictures_from(self.scheduler[id].computed());
        encoder.keep_pass_if(|key| self.choices.keys().any(|&id| unread(id).shows(key)));
        let queues: Vec<_> = self.scheduler.prefill_order().into_iter().map(unread).collect();
        let tokens = self.scheduler.prompt_tokens();
        let turn =
            move |runner: &mut Runner| (encoder.work(&mut runner.device, tokens, &queues), encoder);
        let (outcome, encoder) = self.on_device(turn).wait();
        self.encoder = Some(encoder);
        if let Err((key, error)) = outcome {
            let victims: Vec<_> =
                self.choices.keys().copied().filter(|&id| unread(id).shows(key)).collect();
            victims.into_iter().for_each(|id| self.fail(id, &error));
        }
    }

    /// Queues `work` behind the steps in flight.
    fn on_device<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Runner) -> R + Send + 'static,
    ) -> Pending<R> {
        self.queue(|runner| {
            runner.drain();
            work(runner)
        })
    }

    /// Queues `work` for the device's thread. If the device is then lost, the engine stops.
    fn queue<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Runner) -> R + Send + 'static,
    ) -> Pending<R> {
        let status = Arc::clone(&self.status);
        self.runner.submit(move |runner| {
            let result = work(runner);
            if let Some(cause) = runner.device.lost() {
                status.stop(Fault::Lost(cause.to_string()));
            }
            result
        })
    }

    /// Fails the request that `id` belongs to. If the engine has stopped, it gets that error.
    fn fail(&mut self, id: SequenceId, error: &Error) {
        if self.status.has_stopped() {
            return;
        }
        let Some(Choice { request, .. }) = self.choices.remove(&id) else { return };
        tracing::error!("a request failed at {error}");
        self.forget_blocks(id);
        self.scheduler.discard(id);
        self.remove_where(|choice| Arc::ptr_eq(&choice.request, &request));
        request.fail(Fault::Failed(error.to_string()));
    }

    fn remove_where(&mut self, doomed: impl Fn(&Choice) -> bool) {
        for (id, _) in self.choices.extract_if(.., |_, choice| doomed(choice)) {
            self.scheduler.remove(id);
        }
    }

    fn report(&mut self, working: bool) {
        // A request counts once, in the most advanced state that any of its choices is in.
        let mut requests = HashSet::new();
        let mut count = |ids: &mut dyn Iterator<Item = SequenceId>| {
            ids.filter(|id| requests.insert(Arc::as_ptr(&self.choices[id].request))).count() as u64
        };
        self.stats.running = count(&mut self.scheduler.running());
        self.stats.swapped = count(&mut self.scheduler.swapped());
        self.stats.waiting = count(&mut self.choices.keys().copied());
        let limits = self.scheduler.limits();
        self.stats.used_swap_blocks =
            fullest(self.scheduler.used_swap_blocks(), limits.swap_blocks, limits.kv_pool);
        self.stats.free_sequences =
            self.stats.max_sequences - self.scheduler.running().len() as u64;
        self.stats.used_blocks =
            fullest(self.scheduler.used_blocks(), limits.blocks, limits.kv_pool);
        self.status.report(self.stats, self.received - self.choices.len(), working);
    }
}

/// The usage of whichever KV pool is more heavily used, scaled to the size of the `reported` one.
fn fullest(used: ByPool<usize>, blocks: ByPool<u32>, reported: CachePool) -> u64 {
    let scaled =
        |pool| used[pool] as u64 * u64::from(blocks[reported]) / u64::from(blocks[pool].max(1));
    scaled(CachePool::Full).max(scaled(CachePool::Window))
}

impl Drop for StepLoop {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.status.stop(Fault::Stopped);
        }
    }
}
