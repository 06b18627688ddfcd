//! The model runner: it takes a step's tokens and returns the next ones, on the device's thread.
//!
//! When a batch fails, its chunks are run again one by one. A chunk gives the same bits alone as
//! in company, and writes over nothing that it reads, so only the one at fault notices.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jumar_graph::{Error, Result, Sampled, SamplingRow, SequenceRows, TokenId};
use jumar_models::Role;
use jumar_models::decoder::{self, HIDDEN};
use jumar_scheduler::SequenceId;

use super::active_request::ActiveRequest;
use super::device::{Call, Device};
use super::masks::MaskSlot;
use super::pipeline::InFlight;
use super::speculation::DraftRunner;
use super::task::Task;
use crate::output::AllowedTokens;

/// How often a step that has nothing else to do looks for its masks.
const MASK_POLL: Duration = Duration::from_micros(50);

pub struct Runner {
    pub device: Device,
    pub drafter: Option<DraftRunner>,
    /// The sequences of the latest step that can go on, each with the token that it chose, if it
    /// was to choose one. The next step takes its promised tokens from here.
    latest: HashMap<SequenceId, Option<TokenId>>,
    inputs: decoder::Inputs,
    pub in_flight: InFlight,
}

/// What became of a step.
pub struct StepOutput {
    pub tasks: Vec<Task>,
    pub began: Instant,
    pub ended: Instant,
}

/// A step that is under way.
pub struct Flight {
    tasks: Vec<Task>,
    /// The request of each task, unless it is skipped.
    requests: Vec<Option<Arc<ActiveRequest>>>,
    began: Instant,
}

/// A task that is being run.
pub struct Active<'a> {
    task: &'a mut Task,
    request: &'a ActiveRequest,
}

impl Runner {
    pub fn new(device: Device, drafter: Option<DraftRunner>) -> Self {
        let (latest, inputs, in_flight) = Default::default();
        Self { device, drafter, latest, inputs, in_flight }
    }

    pub fn step(&mut self, tasks: Vec<Task>) -> StepOutput {
        let flight = self.admit(tasks);
        self.complete(flight, Call::Run)
    }

    /// Decides which of `tasks` run.
    pub fn admit(&self, mut tasks: Vec<Task>) -> Flight {
        let (began, requests) = (Instant::now(), tasks.iter_mut().map(|it| self.resume(it)));
        let requests: Vec<_> = requests.collect();
        tasks.iter_mut().zip(&requests).for_each(|(task, it)| task.has_run = it.is_some());
        Flight { tasks, requests, began }
    }

    /// Gets the body's result by `call`, and samples.
    pub fn complete(&mut self, mut flight: Flight, call: Call) -> StepOutput {
        let mut batch = flight.batch();
        self.forward(&mut batch, call);
        self.latest.clear();
        batch.into_iter().for_each(|active| self.conclude(active));
        StepOutput { tasks: flight.tasks, began: flight.began, ended: Instant::now() }
    }

    /// Gives a task its promised token. `None` if it is to be skipped, because its request has
    /// ended or because the chunk before it did not go as the scheduler expected.
    fn resume(&self, task: &mut Task) -> Option<Arc<ActiveRequest>> {
        // In a pipeline the chunk before is still under way. It is part of a prompt, so it can only
        // go otherwise than expected by ending the request.
        if task.chunk.is_chained && self.device.stages() == 1 {
            let token = *self.latest.get(&task.chunk.id)?;
            if task.lacks_token() {
                task.supply(token?);
            }
        }
        task.request.upgrade().filter(|request| !request.is_abandoned())
    }

    fn forward(&mut self, batch: &mut [Active], call: Call) {
        if batch.is_empty() {
            return;
        }
        let began = Instant::now();
        match (self.body(batch, call), batch) {
            (Ok(()), batch) => {
                self.keep_hidden(batch);
                collect_masks(batch, began.elapsed());
                self.head(batch);
            }
            (Err(error), [alone]) => match alone.task.drop_draft() {
                // A draft token may be at fault, and the request is not to blame for that.
                true => self.forward(std::slice::from_mut(alone), Call::Run),
                false => alone.task.result = Err(error),
            },
            (Err(_), batch) => batch.chunks_mut(1).for_each(|alone| self.forward(alone, Call::Run)),
        }
    }

    pub fn body(&mut self, batch: &[Active], call: Call) -> Result<()> {
        self.inputs.clear();
        for active in batch {
            match active.slot() {
                Some(slot) => self.inputs.append_adapted(&active.task.inputs, slot),
                None => self.inputs.append(&active.task.inputs),
            }
        }
        let sequences: Vec<_> = (batch.iter())
            .map(|Active { task, .. }| SequenceRows {
                positions: task.positions(),
                tables: &task.chunk.tables,
            })
            .collect();
        self.device.call_body(Role::Decoder, &self.inputs, &sequences, call)
    }

    /// Gives each task its hidden states, if a prediction layer is to read them.
    fn keep_hidden(&self, batch: &mut [Active]) {
        let mut rest = self.device.output(Role::Decoder, HIDDEN);
        let width = rest.len() / self.inputs.tokens.len();
        for Active { task, .. } in batch {
            let own;
            (own, rest) = rest.split_at(task.positions().len() * width);
            task.hidden.extend(own);
        }
    }

    /// Samples the rows that the body kept, but for those whose masks are late.
    fn head(&mut self, batch: &mut [Active]) {
        let (kept, mut numbers) = (self.inputs.kept.len(), 0..);
        let (mut owners, mut rows) = (Vec::with_capacity(kept), Vec::with_capacity(kept));
        let mut sampling = Vec::with_capacity(kept);
        for (owner, Active { task, request }) in batch.iter().enumerate() {
            let wanted = task.predicted().len() - usize::from(task.allowed.is_none());
            let allowed = task.allowed.as_ref().unwrap_or(&AllowedTokens::Any);
            for (index, (position, number)) in task.predicted().zip(&mut numbers).enumerate() {
                if index < wanted {
                    owners.push((owner, position));
                    rows.push(number);
                    sampling.push(task.sampling(position, &request.params, allowed));
                }
            }
        }
        let (most, mut sampled) = (self.device.logit_rows(), Vec::with_capacity(rows.len()));
        for (rows, sampling) in rows.chunks(most).zip(sampling.chunks(most)) {
            self.sample(rows, sampling, &mut sampled);
        }
        for ((owner, position), row) in owners.into_iter().zip(sampled) {
            batch[owner].record(position, row);
        }
    }

    fn sample(&mut self, rows: &[u32], sampling: &[SamplingRow], out: &mut Vec<Result<Sampled>>) {
        match self.device.head(Role::Decoder, &self.inputs, rows, sampling) {
            Ok(sampled) => out.extend(sampled.iter().copied().map(Ok)),
            Err(error) if rows.len() == 1 => out.push(Err(error)),
            Err(_) => {
                (0..rows.len()).for_each(|at| self.sample(&rows[at..=at], &sampling[at..=at], out))
            }
        }
    }

    /// Finds the cause of logits that are not finite, and notes whether the sequence can go on.
    fn conclude(&mut self, active: Active) {
        let Ok(rows) = &active.task.result else { return };
        let last = rows.last().map(|row| row.token);
        if rows.iter().any(|row| row.token == Sampled::NOT_FINITE) {
            active.task.result = Err(self.diagnose(&active));
        } else if !active.task.generates() {
            self.latest.insert(active.task.chunk.id, None);
        } else if active.task.allowed.is_some()
            && last.is_some_and(|token| active.request.params.end_at(token).is_none())
        {
            self.latest.insert(active.task.chunk.id, last);
        }
    }

    /// Runs a chunk again to find the first node whose result is not finite.
    fn diagnose(&mut self, active: &Active) -> Error {
        self.body(std::slice::from_ref(active), Call::Audit).err().unwrap_or_else(|| {
            let graph = &self.device.graphs[Role::Decoder];
            Error::at(&graph.node(graph.outputs()[0]).name, "its result is not finite")
        })
    }
}

impl Flight {
    /// The tasks that run, in the order of their rows.
    pub fn batch(&mut self) -> Vec<Active<'_>> {
        let tasks = self.tasks.iter_mut().zip(&self.requests);
        let mut batch: Vec<_> =
            tasks.filter_map(|(task, it)| Some(Active { task, request: it.as_deref()? })).collect();
        if batch.iter().any(|active| active.slot().is_some()) {
            // The rows of one adapter become one product. Decodes stay first, as Ascend prefers.
            batch.sort_by_key(|active| (active.task.positions().len() > 1, active.slot()));
        }
        batch
    }
}

impl Active<'_> {
    /// Where its adapter is, if it has one.
    fn slot(&self) -> Option<usize> {
        self.request.params.adapter.as_ref().map(|adapter| adapter.slot)
    }

    /// The slot of the mask that its last row needs, if it needs one.
    fn mask(&self) -> Option<&MaskSlot> {
        self.task.mask.as_ref().filter(|_| self.task.generates())
    }

    /// Takes the token at `position`, unless it follows a rejected draft token and so is of no use.
    fn record(&mut self, position: usize, row: Result<Sampled>) {
        // The answer may end before this row, at a stop token or a stop string. If it does not, the
        // next step computes the row again, and only then does the request fail.
        let is_faulty = !row.as_ref().is_ok_and(|row| row.token != Sampled::NOT_FINITE);
        if is_faulty && self.task.follows_draft(position) {
            return;
        }
        let (first, assumed) = (self.task.predicted().start, self.task.token_at(position - 1));
        let Ok(rows) = &mut self.task.result else { return };
        if position == first + rows.len() && rows.last().is_none_or(|it| Some(it.token) == assumed)
        {
            match row {
                Ok(row) => rows.push(row),
                Err(error) => self.task.result = Err(error),
            }
        }
    }
}

/// Takes the masks that are ready. If every task's mask is late, waiting delays nobody, so this
/// first waits for up to `body_time`, which is what running the body again would cost.
fn collect_masks(batch: &mut [Active], body_time: Duration) {
    let (began, is_late) =
        (Instant::now(), |active: &Active| active.mask().is_some_and(|slot| !slot.is_filled()));
    while batch.iter().all(is_late) && began.elapsed() < body_time {
        std::thread::sleep(MASK_POLL);
    }
    for active in batch {
        active.task.allowed = active.mask().map_or(Some(AllowedTokens::Any), MaskSlot::take);
    }
}
