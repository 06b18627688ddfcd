//! Bounds the number of requests that are being prepared, are queued or are running.
//!
//! One tenant may fill the queue. Another is then still admitted, up to an even share, and the
//! first is refused until the total is back within the limit. The memory plan does not depend on
//! that total, since each request leases what it takes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jumar_engine::TenantId;

use crate::refusal::Refusal;
use crate::settings::Settings;

pub struct Admission {
    /// The tickets of each tenant that has any.
    held: Mutex<BTreeMap<TenantId, usize>>,
    /// Requests that can run, and those that may wait besides.
    running: usize,
    waiting: usize,
}

/// A request holds this from before it is prepared until its work ends.
pub struct Ticket {
    admission: Arc<Admission>,
    tenant: TenantId,
}

impl Admission {
    pub fn new(settings: &Settings) -> Self {
        Self { held: Mutex::default(), running: settings.slots(), waiting: settings.queue() }
    }

    pub fn admit(self: &Arc<Self>, tenant: TenantId) -> Result<Ticket, Refusal> {
        let (mut held, limit) = (self.held(), self.running + self.waiting);
        let (total, own) = (held.values().sum::<usize>(), held.get(&tenant).copied());
        if total >= limit && own.is_some_and(|own| own >= limit / held.len()) {
            return Err(Refusal::Busy { waiting: self.waiting });
        }
        *held.entry(tenant).or_default() += 1;
        Ok(Ticket { admission: Arc::clone(self), tenant })
    }

    /// How many requests hold a ticket.
    pub fn admitted(&self) -> usize {
        self.held().values().sum()
    }

    fn held(&self) -> MutexGuard<'_, BTreeMap<TenantId, usize>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut held = self.admission.held();
        if let Some(own @ 2..) = held.remove(&self.tenant) {
            held.insert(self.tenant, own - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_still_admits_another_tenants_share() {
        let admission = Arc::new(Admission { held: Mutex::default(), running: 2, waiting: 10 });
        let flood = |tenant| -> Vec<_> {
            std::iter::from_fn(|| admission.admit(TenantId(tenant)).ok()).collect()
        };
        let (mut first, second) = (flood(1), flood(2));
        assert_eq!((first.len(), second.len()), (12, 6));
        first.truncate(5);
        assert_eq!(flood(1).len(), 1);
        drop((first, second));
        assert_eq!((admission.admitted(), flood(2).len()), (0, 12));
    }
}
