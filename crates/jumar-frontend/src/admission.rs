//! Bounds the number of requests that are being prepared, are queued or are running.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::refusal::Refusal;
use crate::settings::Settings;

pub struct Admission {
    free: Arc<Semaphore>,
    /// Requests that can run, and those that may wait besides.
    running: usize,
    waiting: usize,
}

/// A request holds this from before it is prepared until its work ends.
pub type Ticket = OwnedSemaphorePermit;

impl Admission {
    pub fn new(settings: &Settings) -> Self {
        let (running, waiting) = (settings.slots(), settings.queue());
        Self { free: Arc::new(Semaphore::new(running + waiting)), running, waiting }
    }

    pub fn admit(&self) -> Result<Ticket, Refusal> {
        let ticket = Arc::clone(&self.free).try_acquire_owned();
        ticket.map_err(|_| Refusal::Busy { waiting: self.waiting })
    }

    /// How many requests hold a ticket.
    pub fn admitted(&self) -> usize {
        self.running + self.waiting - self.free.available_permits()
    }
}
