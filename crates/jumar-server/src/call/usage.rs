//! What a call has used.

use std::time::Duration;

/// A prompt counts once, however many choices answer it.
#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
}

/// What the log says of a job.
#[derive(Clone, Copy, Default)]
pub struct JobSummary {
    pub tokens: TokenCounts,
    /// Counted from the request's arrival.
    pub first_token: Option<Duration>,
    /// Every choice has finished.
    pub complete: bool,
}
