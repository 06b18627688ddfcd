//! What the step loop tells everybody else: its figures, and that it is alive.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{Fault, Refusal};

/// The engine's load, and its running totals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    /// Requests that hold cache blocks.
    pub running: u64,
    /// Requests that are being prepared or are queued.
    pub waiting: u64,
    /// Cache blocks that running requests hold.
    pub used_blocks: u64,
    /// Cache blocks in all.
    pub blocks: u64,
    /// Times that a sequence gave up its blocks.
    pub preemptions: u64,
    /// Tokens of the prompts read.
    pub prompt_tokens: u64,
    /// Those of them that came from the prefix cache.
    pub cached_tokens: u64,
    /// Tokens generated.
    pub generated_tokens: u64,
}

pub struct Status {
    state: Mutex<State>,
    /// Requests that can run, and those that may wait besides.
    places: (usize, usize),
    step_timeout: Duration,
}

#[derive(Default)]
struct State {
    stats: Stats,
    admitted: usize,
    step_began: Option<Instant>,
    stopped: bool,
}

/// A request's place in the engine, from before it is prepared until its work ends.
pub struct Ticket(Arc<Status>);

impl Status {
    pub fn new(running: usize, waiting: usize, step_timeout: Duration) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), places: (running, waiting), step_timeout })
    }

    pub fn admit(self: &Arc<Self>) -> Result<Ticket, Refusal> {
        self.health()?;
        let (mut state, (running, waiting)) = (self.lock(), self.places);
        if state.admitted >= running + waiting {
            return Err(Refusal::Busy { waiting });
        }
        state.admitted += 1;
        Ok(Ticket(Arc::clone(self)))
    }

    pub fn health(&self) -> Result<(), Fault> {
        let state = self.lock();
        match state.step_began {
            _ if state.stopped => Err(Fault::Stopped),
            Some(at) if at.elapsed() > self.step_timeout => Err(Fault::Stalled(self.step_timeout)),
            _ => Ok(()),
        }
    }

    pub fn stats(&self) -> Stats {
        let state = self.lock();
        Stats {
            waiting: (state.admitted as u64).saturating_sub(state.stats.running),
            ..state.stats
        }
    }

    /// Publishes `stats`, as a step begins or as the loop goes idle.
    pub fn report(&self, stats: Stats, working: bool) {
        let mut state = self.lock();
        (state.stats, state.step_began) = (stats, working.then(Instant::now));
    }

    pub fn stop(&self) {
        self.lock().stopped = true;
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.lock().admitted -= 1;
    }
}
