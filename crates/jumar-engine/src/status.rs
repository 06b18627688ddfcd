//! What a step loop tells everybody else: its figures, and that it is alive.

use std::ops::Add;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use jumar_scheduler::Limits;

use crate::fault::Fault;

/// The load and the running totals of an engine, or of one replica.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    /// Requests that hold cache blocks.
    pub running: u64,
    /// Requests that are being prepared or are queued.
    pub waiting: u64,
    /// Requests that wait with their blocks in swap space.
    pub swapped: u64,
    /// Sequences that can run at once.
    pub max_sequences: u64,
    /// How many more could run than do.
    pub free_sequences: u64,
    /// Cache blocks that running requests hold.
    pub used_blocks: u64,
    /// Blocks in the full pool or, if all layers have a sliding window, in the window pool.
    pub blocks: u64,
    /// Blocks of swap space that are in use.
    pub used_swap_blocks: u64,
    /// Blocks of swap space in all.
    pub swap_blocks: u64,
    /// Tokens in a block.
    pub block_size: u64,
    /// Times that a sequence gave up its blocks.
    pub preemptions: u64,
    /// Preemptions in which the sequence was swapped out.
    pub swaps: u64,
    /// Tokens of the prompts read.
    pub prompt_tokens: u64,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: u64,
    /// Prompt tokens that steps have computed. It grows while a long prompt is being read, leaves
    /// out what the prefix cache supplied, and counts again what a preemption lost.
    pub computed_prompt_tokens: u64,
    /// Tokens generated.
    pub generated_tokens: u64,
    /// Times that speculation had a draft verified.
    pub drafts: u64,
    /// The tokens of those drafts.
    pub draft_tokens: u64,
    /// Draft tokens that were accepted.
    pub accepted_tokens: u64,
    /// Steps by their size. Entry `i` counts those of up to `2^i` tokens that no earlier entry
    /// counts, and the last one counts all the rest.
    pub steps: [u64; 16],
    /// The tokens of all those steps.
    pub step_tokens: u64,
}

/// The figures and the health of one replica.
pub struct Status {
    state: Mutex<State>,
    /// Why the engine stopped. The replicas share it, so that they stop together.
    ending: Arc<OnceLock<Fault>>,
    step_timeout: Duration,
}

#[derive(Default)]
struct State {
    stats: Stats,
    /// Sequences that have been sent to it, and those of them that have ended.
    assigned: usize,
    ended: usize,
    step_began: Option<Instant>,
}

impl Stats {
    /// Those of a replica that has done nothing yet.
    pub(crate) fn idle(limits: &Limits) -> Self {
        Self {
            blocks: limits.in_all(limits.blocks)[limits.kv_pool].into(),
            swap_blocks: limits.in_all(limits.swap_blocks)[limits.kv_pool].into(),
            block_size: limits.block_size as u64,
            max_sequences: limits.places() as u64,
            free_sequences: limits.places() as u64,
            ..Self::default()
        }
    }

    pub(crate) fn count_step(&mut self, tokens: u64) {
        let size = (tokens.next_power_of_two().ilog2() as usize).min(self.steps.len() - 1);
        self.steps[size] += u64::from(tokens > 0);
        self.step_tokens += tokens;
    }
}

impl Add for Stats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            running: self.running + other.running,
            waiting: self.waiting + other.waiting,
            swapped: self.swapped + other.swapped,
            max_sequences: self.max_sequences + other.max_sequences,
            free_sequences: self.free_sequences + other.free_sequences,
            used_blocks: self.used_blocks + other.used_blocks,
            blocks: self.blocks + other.blocks,
            used_swap_blocks: self.used_swap_blocks + other.used_swap_blocks,
            swap_blocks: self.swap_blocks + other.swap_blocks,
            block_size: self.block_size.max(other.block_size),
            preemptions: self.preemptions + other.preemptions,
            swaps: self.swaps + other.swaps,
            prompt_tokens: self.prompt_tokens + other.prompt_tokens,
            cached_tokens: self.cached_tokens + other.cached_tokens,
            computed_prompt_tokens: self.computed_prompt_tokens + other.computed_prompt_tokens,
            generated_tokens: self.generated_tokens + other.generated_tokens,
            drafts: self.drafts + other.drafts,
            draft_tokens: self.draft_tokens + other.draft_tokens,
            accepted_tokens: self.accepted_tokens + other.accepted_tokens,
            steps: std::array::from_fn(|size| self.steps[size] + other.steps[size]),
            step_tokens: self.step_tokens + other.step_tokens,
        }
    }
}

impl Status {
    pub(crate) fn new(ending: &Arc<OnceLock<Fault>>, step_timeout: Duration) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), ending: Arc::clone(ending), step_timeout })
    }

    /// An error if the engine has stopped, or if this replica's step is stuck.
    pub fn health(&self) -> Result<(), Fault> {
        match (self.ending.get(), self.lock().step_began) {
            (Some(fault), _) => Err(fault.clone()),
            (_, Some(at)) if at.elapsed() > self.step_timeout => {
                Err(Fault::Stalled(self.step_timeout))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        self.lock().stats
    }

    /// How many unfinished sequences it has been sent, if it can take more.
    pub(crate) fn load(&self) -> Option<usize> {
        self.health().ok()?;
        let state = self.lock();
        Some(state.assigned - state.ended)
    }

    pub(crate) fn assign(&self, sequences: usize) {
        self.lock().assigned += sequences;
    }

    /// Publishes `stats` and how many sequences have `ended`, as a step begins or as the loop goes
    /// idle.
    pub(crate) fn report(&self, stats: Stats, ended: usize, working: bool) {
        let mut state = self.lock();
        (state.stats, state.ended, state.step_began) = (stats, ended, working.then(Instant::now));
    }

    /// Ends the whole engine. The first reason given is the one that everybody is told.
    pub(crate) fn stop(&self, reason: Fault) {
        self.ending.get_or_init(|| reason);
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.ending.get().is_some()
    }

    /// What to tell a request that the loop has let go of unfinished.
    pub fn ending(&self) -> Fault {
        self.ending.get().cloned().unwrap_or(Fault::Stopped)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
