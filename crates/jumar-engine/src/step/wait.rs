//! How long an answer waits for its turns.

use std::ops::Range;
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

    /// It was in a step of `batch_size` sequences for that time.
    pub fn record(&mut self, step: Range<Instant>, batch_size: usize) {
        self.waited += step.start.saturating_duration_since(self.since);
        (self.since, self.batch_size) = (step.end, batch_size);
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
