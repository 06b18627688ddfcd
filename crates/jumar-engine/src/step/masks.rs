//! Builds grammar masks on threads of their own, while the device runs the body of the next step.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use jumar_grammar::Mask;
use jumar_graph::{Result, TokenId};

use super::Job;
use super::device::guarded;
use super::inbox::Message;
use super::worker::Worker;
use crate::Fault;

/// A request whose masks take longer than this on average has them built on the second thread. So
/// costly grammars wait only for each other, and take at most one core between them.
const COSTLY_MICROS: u64 = 1000;

/// Which tokens may come next.
pub enum AllowedTokens {
    Any,
    /// Any but the model's end tokens: ending now would leave no answer where a grammar promises one.
    NotEnd,
    Only(TokenId),
    Within(Mask),
}

/// Where an answer's allowed tokens wait for the step that samples its next token. That step may
/// have been submitted before the token before it was known.
#[derive(Clone, Default)]
pub struct MaskSlot(Arc<Mutex<Option<AllowedTokens>>>);

/// A moving average of the microseconds that a request's masks have taken.
#[derive(Default)]
pub struct MaskCost(AtomicU64);

pub struct MaskBuilder {
    threads: [Worker<Sender<Message>>; Self::THREADS],
}

impl MaskSlot {
    pub fn fill(&self, allowed: AllowedTokens) {
        *lock(&self.0) = Some(allowed);
    }

    pub fn is_filled(&self) -> bool {
        lock(&self.0).is_some()
    }

    pub fn take(&self) -> Option<AllowedTokens> {
        lock(&self.0).take()
    }
}

impl MaskBuilder {
    pub const THREADS: usize = 2;

    /// Each finished mask is announced to `inbox`.
    pub fn start(inbox: &Sender<Message>) -> Result<Self> {
        let start = |name| Worker::start(name, inbox.clone());
        Ok(Self { threads: [start("jumar-masks-0")?, start("jumar-masks-1")?] })
    }

    /// Has `slot` filled with what `build` makes. If that fails, so does the request.
    pub fn submit(
        &self,
        job: &Arc<Job>,
        slot: &MaskSlot,
        build: impl FnOnce() -> Result<Mask, jumar_grammar::Error> + Send + 'static,
    ) {
        let (job, slot) = (Arc::clone(job), slot.clone());
        let is_costly = job.mask_cost.0.load(Relaxed) > COSTLY_MICROS;
        self.threads[usize::from(is_costly)].submit(move |inbox| {
            let began = Instant::now();
            match (!job.is_abandoned()).then(|| guarded("grammar", build)) {
                Some(Ok(Ok(mask))) => slot.fill(AllowedTokens::Within(mask)),
                Some(Ok(Err(error))) => job.fail_grammar(&error),
                Some(Err(panic)) => job.fail(Fault::Failed(panic.to_string())),
                None => {}
            }
            let (MaskCost(average), latest) = (&job.mask_cost, began.elapsed().as_micros() as u64);
            average.store((3 * average.load(Relaxed) + latest) / 4, Relaxed);
            let _ = inbox.send(Message::MaskReady);
        });
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
