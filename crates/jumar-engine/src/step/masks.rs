//! Builds grammar masks on threads of their own, while the device runs the body of the next step.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use jumar_graph::Result;

use super::active_request::ActiveRequest;
use super::device::guarded;
use super::worker::Worker;
use crate::fault::Fault;
use crate::output::{AllowedTokens, MaskWork};

/// The threads that build masks for each replica.
pub const MASK_THREADS: usize = 2;
/// A request whose masks take longer than this on average has them built on the second thread. So
/// costly grammars wait only for each other, and take at most one core between them.
const COSTLY_MICROS: u64 = 1000;

/// Where an answer's allowed tokens wait for the step that samples its next token. That step may
/// have been submitted before the token before it was known.
#[derive(Clone, Default)]
pub struct MaskSlot(Arc<Mutex<Option<AllowedTokens>>>);

pub struct MaskBuilder {
    threads: [Worker<Box<dyn Fn() + Send>>; MASK_THREADS],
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
    /// `on_ready` is called after each mask.
    pub fn start(on_ready: impl Fn() + Clone + Send + 'static) -> Result<Self> {
        let start = |name| Worker::start(name, Box::new(on_ready.clone()) as Box<dyn Fn() + Send>);
        Ok(Self { threads: [start("jumar-masks-0")?, start("jumar-masks-1")?] })
    }

    /// Has `slot` filled with what `build` makes. If that fails, so does the request.
    pub fn submit(&self, request: &Arc<ActiveRequest>, slot: &MaskSlot, build: MaskWork) {
        let (request, slot) = (Arc::clone(request), slot.clone());
        let is_costly = request.mask_micros.load(Relaxed) > COSTLY_MICROS;
        self.threads[usize::from(is_costly)].submit(move |on_ready| {
            let began = Instant::now();
            match (!request.is_abandoned()).then(|| guarded("grammar", build)) {
                Some(Ok(Ok(allowed))) => slot.fill(allowed),
                Some(Ok(Err(fault))) => request.fail(fault),
                Some(Err(panic)) => request.fail(Fault::Failed(panic.to_string())),
                None => {}
            }
            let (average, latest) = (&request.mask_micros, began.elapsed().as_micros() as u64);
            average.store((3 * average.load(Relaxed) + latest) / 4, Relaxed);
            on_ready();
        });
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
