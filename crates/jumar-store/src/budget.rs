//! A limited amount of something, such as the bytes of blocks in transit, lent in parts.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::lock;

/// How often a thread that waits asks whether it is still wanted.
const PATIENCE: Duration = Duration::from_millis(250);

/// Threads are served in the order that they came, so a large part is not starved by small ones.
#[derive(Clone)]
pub struct Budget(Arc<(Mutex<State>, Condvar)>);

struct State {
    left: u64,
    queue: VecDeque<ThreadId>,
}

/// A part, which goes back when this is dropped.
pub struct Lease(Budget, u64);

impl Budget {
    pub fn new(amount: u64) -> Self {
        Self(Arc::new((Mutex::new(State { left: amount, queue: VecDeque::new() }), Condvar::new())))
    }

    pub fn try_lease(&self, amount: u64) -> Option<Lease> {
        self.lease(amount, &|| false)
    }

    /// Waits for room, for as long as it `is_wanted`.
    pub fn lease(&self, amount: u64, is_wanted: &dyn Fn() -> bool) -> Option<Lease> {
        let ((state, changed), own) = (&*self.0, thread::current().id());
        let is_served = |state: &State| state.queue.front() == Some(&own) && state.left >= amount;
        let mut state = lock(state);
        state.queue.push_back(own);
        while !is_served(&state) && is_wanted() {
            (state, _) =
                changed.wait_timeout(state, PATIENCE).unwrap_or_else(PoisonError::into_inner);
        }
        let lease = is_served(&state).then(|| Lease(self.clone(), amount));
        state.left -= lease.as_ref().map_or(0, |_| amount);
        state.queue.retain(|&thread| thread != own);
        changed.notify_all();
        lease
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Self(Budget(shared), amount) = self;
        lock(&shared.0).left += *amount;
        shared.1.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_part_does_not_overtake_a_large_one() {
        let budget = Budget::new(4);
        let held = budget.try_lease(1).unwrap();
        thread::scope(|scope| {
            let large = scope.spawn(|| budget.lease(4, &|| true).is_some());
            while budget.try_lease(1).is_some() {}
            drop(held);
            assert!(large.join().unwrap());
        });
        assert!(budget.try_lease(4).is_some());
    }
}
