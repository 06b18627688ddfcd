//! A limited amount of something, such as the bytes of blocks in transit, lent in parts.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;

/// How often a thread that waits asks whether it is still wanted.
pub const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Budget(Arc<(Mutex<u64>, Condvar)>);

/// A part, which goes back when this is dropped.
pub struct Lease(Budget, u64);

impl Budget {
    pub fn new(amount: u64) -> Self {
        Self(Arc::new((Mutex::new(amount), Condvar::new())))
    }

    pub fn try_lease(&self, amount: u64) -> Option<Lease> {
        self.lease(amount, &|| false)
    }

    /// Waits for room, for as long as it `is_wanted`.
    pub fn lease(&self, amount: u64, is_wanted: &dyn Fn() -> bool) -> Option<Lease> {
        let (left, returned) = &*self.0;
        let mut left = lock(left);
        while *left < amount {
            if !is_wanted() {
                return None;
            }
            (left, _) =
                returned.wait_timeout(left, PATIENCE).unwrap_or_else(PoisonError::into_inner);
        }
        *left -= amount;
        Some(Lease(self.clone(), amount))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Self(Budget(shared), amount) = self;
        *lock(&shared.0) += *amount;
        shared.1.notify_all();
    }
}
