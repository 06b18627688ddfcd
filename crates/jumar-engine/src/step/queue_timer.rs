//! Measures how long a sequence waits between the steps that it is in.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::output::StepStats;

pub struct QueueTimer {
    /// When it was queued, or last left a step.
    since: Instant,
    waited: Duration,
    batch_size: usize,
}

impl QueueTimer {
    pub fn start() -> Self {
        Self { since: Instant::now(), waited: Duration::ZERO, batch_size: 0 }
    }

    pub fn since(&self) -> Instant {
        self.since
    }

    /// Notes that the sequence was in a step of `batch_size` sequences during `step`.
    pub fn record(&mut self, step: Range<Instant>, batch_size: usize) {
        self.waited += step.start.saturating_duration_since(self.since);
        (self.since, self.batch_size) = (step.end, batch_size);
    }

    pub fn stats(&self) -> StepStats {
        let queue_micros = self.waited.as_micros().try_into().unwrap_or(u32::MAX);
        StepStats { batch_size: self.batch_size as u32, queue_micros }
    }

    /// The figures for a token. The next token's wait starts from zero.
    pub fn take(&mut self) -> StepStats {
        let stats = self.stats();
        self.waited = Duration::ZERO;
        stats
    }
}
