//! Speculative decoding: between two steps, lookup or a drafter guesses the tokens that come next.
//!
//! A draft is only ever a way to compute several positions in one step. Each token is still chosen
//! from its own logits, so no guess can change an answer.
//!
//! Guesses need the last token, so a step that checks them cannot be planned while the one before it
//! runs. The [`Pacer`] says when they are worth that, and at all other times steps overlap as usual.

mod average;
mod costs;
mod draft;
mod drafter;
mod lookup;
mod odds;
mod pacing;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use jumar_graph::{BlockId, TokenId};
use jumar_models::{Drafter, Model};
use jumar_scheduler::{Chunk, Limits, Sequence};

use self::costs::{Prices, Timing};
use self::draft::Draft;
pub use self::drafter::DraftRunner;
use self::drafter::{DraftRequest, Drafted};
use self::pacing::{Answer, Order, Pacer, SHORT_BACKLOG, Trails};
use super::StepLoop;
use super::choice::Choice;
use super::runner::Runner;
use super::task::Task;
use crate::settings::Speculation;

/// A draft model that is further behind in an answer would hold up the others while it caught up.
const LONGEST_BACKLOG: usize = 512;

/// A replica's speculation, on the engine's thread.
pub struct Speculator {
    pacer: Pacer,
    /// How many positions of an answer the drafter may leave for later, if there is a drafter.
    most_backlog: Option<usize>,
    /// The complete blocks that the drafter has not read. Its entries there are still those of the
    /// blocks' earlier owners, so a sequence that finds them in the prefix cache must not use them.
    unread: HashSet<BlockId>,
    block_size: usize,
    /// The chunks of the latest step whose sequences go on.
    latest: Vec<Seen>,
    /// What the drafter is to run before the next step is planned.
    requests: Vec<DraftRequest>,
    /// When the latest step ended.
    ended: Option<Instant>,
    /// Since when the device has had nothing to do but wait for the next step.
    idle_since: Option<Instant>,
}

/// What speculation knows of one answer.
#[derive(Default)]
pub struct Guesser {
    trails: Trails,
    /// Where its latest chunk left it.
    computed: usize,
    /// How many of its positions the drafter has read.
    read: usize,
    /// The drafter has failed on it, and is not run on it again.
    has_failed: Arc<AtomicBool>,
}

/// What came of a chunk.
pub struct Outcome<'a> {
    pub chunk: Chunk,
    /// The model's last hidden state at each of its positions, if a prediction layer reads those.
    pub hidden: Vec<f32>,
    pub chosen: &'a [TokenId],
    pub goes_on: bool,
}

struct Seen {
    chunk: Chunk,
    hidden: Vec<f32>,
    wants_token: bool,
}

impl Speculator {
    pub fn new(speculation: Speculation, model: &Model, limits: &Limits) -> Self {
        // Hidden states are not kept for later, and the blocks of a window are given away.
        let may_lag = |drafter: &Drafter| drafter.shift() == 0 && limits.window.is_none();
        let most_backlog =
            model.drafter.as_ref().map(|it| if may_lag(it) { LONGEST_BACKLOG } else { 0 });
        // Any further guesses would take their slots from the snapshots in the prefix cache.
        let slots = match limits.blocks.state {
            0 => usize::MAX,
            _ => limits.groups * speculation.state_slots(limits.max_sequences),
        };
        let pacer = Pacer::new(speculation, model.drafter.is_some(), slots);
        let (unread, latest, requests, ended, idle_since) = Default::default();
        let block_size = limits.block_size;
        Self { pacer, most_backlog, unread, block_size, latest, requests, ended, idle_since }
    }

    /// Whether a step should wait for the tokens of the one before.
    pub fn is_guessing(&self) -> bool {
        self.pacer.is_guessing()
    }

    /// Learns what a step of these `tasks` cost.
    pub fn time(&mut self, tasks: &[Task], ran: Range<Instant>) {
        let (sequences, seconds) = (tasks.len(), (ran.end - ran.start).as_secs_f32());
        let guesses: Option<usize> = tasks.iter().map(Task::guesses).sum();
        let costs = &mut self.pacer.costs;
        costs.record_step(guesses.map(|guesses| Timing { sequences, guesses, seconds }));
        if let Some(since) = self.idle_since.take() {
            costs.record_wait(ran.start.saturating_duration_since(since).as_secs_f32());
        }
        self.ended = Some(ran.end);
    }

    /// Learns from a chunk, just after the scheduler has.
    pub fn observe(&mut self, outcome: Outcome, (choice, sequence): (&mut Choice, &Sequence)) {
        let Outcome { chunk, hidden, chosen, goes_on } = outcome;
        let (is_greedy, guesser) =
            (choice.request.params.sampling.is_greedy(), &mut choice.guesser);
        if chunk.positions.start != guesser.computed {
            // It was preempted, or found a prefix in the cache.
            let mut found = chunk.tables.full.iter().take(chunk.positions.start / self.block_size);
            let gap = found.position(|block| self.unread.contains(block));
            guesser.read = gap.map_or(chunk.positions.start, |gap| gap * self.block_size);
            guesser.trails.drafter.guesses.clear();
        }
        if !chosen.is_empty() {
            let made = guesser.trails.drafter.guesses.len();
            let right = self.pacer.learn(&mut guesser.trails, is_greedy, chosen);
            if made > 0 && hidden.is_empty() {
                // As it guessed, a draft model read the last token and all its guesses but the last.
                guesser.read = sequence.computed().min(guesser.read + made.min(right + 1));
            }
        }
        guesser.computed = sequence.computed();
        let seen = Seen { chunk, hidden, wants_token: goes_on && !chosen.is_empty() };
        if goes_on {
            self.latest.push(seen);
        } else {
            self.order(seen, Draft::default(), (choice, sequence));
        }
    }

    /// How far the drafter is behind in an answer, unless it cannot catch up.
    fn backlog(&self, guesser: &Guesser, chunk: &Chunk) -> Option<usize> {
        let behind = chunk.positions.start.saturating_sub(guesser.read);
        let most = self.most_backlog.filter(|_| !guesser.has_failed.load(Relaxed))?;
        (behind <= most).then_some(behind)
    }

    /// Has the drafter read a chunk, if it must, and make the guesses that `draft` wants. It reads
    /// every prompt, as other requests may find those blocks in the prefix cache.
    fn order(&mut self, seen: Seen, draft: Draft, (choice, sequence): (&mut Choice, &Sequence)) {
        if self.most_backlog.is_none() {
            return;
        }
        let (start, from) = (seen.chunk.positions.start, choice.guesser.read);
        let reads = self.backlog(&choice.guesser, &seen.chunk).is_some_and(|backlog| {
            let is_due =
                !seen.wants_token || backlog >= SHORT_BACKLOG || self.most_backlog == Some(0);
            let is_prompt = start < choice.prompt.tokens.len();
            draft.wanted > 0 || is_prompt || is_due && self.pacer.wants_drafter()
        });
        let (first, read) =
            if reads { (from.min(start), sequence.computed()) } else { (start, from) };
        for index in first / self.block_size..sequence.computed() / self.block_size {
            let block = seen.chunk.tables.full[index];
            if index < read / self.block_size {
                self.unread.remove(&block);
            } else {
                self.unread.insert(block);
            }
        }
        choice.guesser.read = read;
        if reads {
            self.requests.push(DraftRequest::new(seen, from, draft, (choice, sequence)));
        }
    }
}

impl StepLoop {
    /// Guesses what follows the latest step, whose tokens have gone out already.
    pub(super) fn speculate(&mut self) {
        let Some(speculator) = &mut self.speculator else { return };
        let mut latest = std::mem::take(&mut speculator.latest);
        // A request fails as a whole, so a sequence may have ended since it was seen.
        latest.retain(|seen| self.choices.contains_key(&seen.chunk.id));
        latest.sort_unstable_by_key(|seen| seen.chunk.id);
        let mut answers = Vec::new();
        let mut wanting = latest.iter().filter(|seen| seen.wants_token).peekable();
        for (&id, choice) in &mut self.choices {
            let Some(seen) = wanting.next_if(|seen| seen.chunk.id == id) else { continue };
            answers.push(Answer {
                room: choice.room_for_guesses(),
                is_greedy: choice.request.params.sampling.is_greedy(),
                backlog: speculator.backlog(&choice.guesser, &seen.chunk),
                tokens: self.scheduler[id].tokens(),
                trails: &mut choice.guesser.trails,
            });
        }
        let is_awaited = self.in_flight.is_empty() && !answers.is_empty();
        let (orders, prices) = speculator.pacer.plan(&mut answers, !self.in_flight.is_empty());

        let mut orders = orders.into_iter();
        for seen in latest {
            let (id, mut draft) = (seen.chunk.id, Draft::default());
            match if seen.wants_token { orders.next() } else { None } {
                Some(Order::LookedUp(tokens)) => self.scheduler.propose(id, tokens),
                Some(Order::Draft(wanted, odds)) => draft = Draft::new(wanted, odds),
                None => {}
            }
            let choice = self.choices.get_mut(&id).expect("it is running");
            speculator.order(seen, draft, (choice, &self.scheduler[id]));
        }
        let (requests, ended) = (std::mem::take(&mut speculator.requests), speculator.ended);
        let drafting = self.run_drafter(requests, prices);
        // Before the next step, the device may have other work than waiting.
        let drafting = drafting.filter(|_| is_awaited && !self.tower_has_work());
        let speculator = self.speculator.as_mut().expect("it is still there");
        speculator.idle_since = ended.zip(drafting).map(|(ended, drafting)| ended + drafting);
    }

    /// Queues `requests` for the drafter, and returns how long it took. If none of them wants
    /// guesses, it is not waited for, and that is not known.
    fn run_drafter(&mut self, requests: Vec<DraftRequest>, prices: Prices) -> Option<Duration> {
        if requests.is_empty() {
            return Some(Duration::ZERO);
        }
        let guessing = requests.iter().filter(|request| request.draft.was_wanted()).count();
        let pending = self.on_device(move |Runner { device, drafter, .. }| {
            drafter.as_mut().expect("the model has one").run(device, requests, prices)
        });
        if guessing == 0 {
            return None;
        }
        let Drafted { requests, took, pass } = pending.wait();
        if let (Some(speculator), Some(pass)) = (&mut self.speculator, pass) {
            speculator.pacer.costs.record_pass(pass.as_secs_f32(), guessing);
        }
        for DraftRequest { id, draft, .. } in requests {
            if let Some(choice) = self.choices.get_mut(&id).filter(|_| draft.was_wanted()) {
                self.scheduler.propose(id, draft.tokens());
                choice.guesser.trails.drafter.expect(draft.guesses);
            }
        }
        Some(took)
    }
}
