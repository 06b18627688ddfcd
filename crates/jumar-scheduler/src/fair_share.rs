//! Who holds how many of the places, and so who must give one up.

use std::collections::BTreeMap;

use crate::sequence::{Sequence, TenantId};

/// The places of the running sequences, by tenant and then by request.
pub(crate) struct Places {
    tenants: BTreeMap<TenantId, Holding>,
    /// The holding of the tenant with the most running sequences.
    largest: Holding,
}

#[derive(Clone, Copy, Default)]
struct Holding {
    places: usize,
    /// The tenant's request with most places, and how many it has. Of equals, it is the youngest.
    request: u64,
    request_places: usize,
}

impl Places {
    pub fn of<'a>(running: impl Iterator<Item = &'a Sequence>) -> Self {
        let mut requests = BTreeMap::<_, usize>::new();
        running.for_each(|it| *requests.entry((it.prompt.tenant, it.request)).or_default() += 1);
        let mut tenants = BTreeMap::<_, Holding>::new();
        for ((tenant, request), places) in requests {
            let holding = tenants.entry(tenant).or_default();
            holding.places += places;
            if places >= holding.request_places {
                (holding.request, holding.request_places) = (request, places);
            }
        }
        let largest = tenants.values().copied().max_by_key(|holding| holding.places);
        Self { tenants, largest: largest.unwrap_or_default() }
    }

    /// The request to preempt for a waiting sequence of `tenant` that has `turn` siblings ahead of
    /// it. The donor must have at least two more running, or the two would preempt each other.
    pub fn donor(&self, tenant: TenantId, turn: usize) -> Option<u64> {
        let own = self.tenants.get(&tenant).copied().unwrap_or_default();
        if own.places + 2 <= self.largest.places {
            return Some(self.largest.request);
        }
        (turn + 2 <= own.request_places).then_some(own.request)
    }
}
