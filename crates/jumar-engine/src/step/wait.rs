//! How long an answer waits for its turns.

use std::time::{Duration, Instant};

use crate::Turn;

pub struct Wait {
    /// When it was queued, or last left a step.
    since: Instant,
    waited: Duration,
    batch_size: usize,
}

impl Wait {
    pub fn begin() -> Self {
        Self { since: Instant::now(), waited: Duration::ZERO, batch_size: 0 }
    }

    pub fn since(&self) -> Instant {
        self.since
    }

    /// It enters a step of `batch_size` sequences.
    pub fn end(&mut self, now: Instant, batch_size: usize) {
        self.waited += now.saturating_duration_since(self.since);
        self.batch_size = batch_size;
    }

    /// It leaves that step.
    pub fn resume(&mut self, now: Instant) {
        self.since = now;
    }

    pub fn turn(&self) -> Turn {
        let queue_micros = self.waited.as_micros().try_into().unwrap_or(u32::MAX);
        Turn { batch_size: self.batch_size as u32, queue_micros }
    }

    /// The turn of a token. The next token's wait starts from nothing.
    pub fn take(&mut self) -> Turn {
        let turn = self.turn();
        self.waited = Duration::ZERO;
        turn
    }
}
