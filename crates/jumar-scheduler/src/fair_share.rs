//! Who holds how much of the places and the blocks, and so who must give some up.

use std::collections::BTreeMap;

use jumar_graph::{ByPool, CachePool};

use crate::cache::Usage;
use crate::sequence::{Sequence, TenantId};
use crate::{Limits, SequenceId};

/// What the running sequences hold, by tenant and by request.
///
/// A tenant's *share* is its fraction of the places or of the blocks, whichever is larger, as in
/// dominant resource fairness.
pub(crate) struct Holdings {
    limits: Limits,
    tenants: BTreeMap<TenantId, Holding>,
    requests: BTreeMap<u64, usize>,
    /// The holding with the largest share.
    largest: Holding,
}

#[derive(Clone, Copy, Default)]
struct Holding {
    places: usize,
    usage: Usage,
    victim: Option<Victim>,
}

/// The sequence that a tenant gives up first: the youngest of its request with most places.
#[derive(Clone, Copy)]
struct Victim {
    id: SequenceId,
    blocks: usize,
    request_places: usize,
}

/// The room that a tenant wants for its next sequence.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    /// The lowest has the first right to room: by the tenant's share, then by when it began to wait.
    pub rank: (usize, u64),
    pub blocks: ByPool<usize>,
}

/// The room that is kept for better claims.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reserved {
    pub places: usize,
    pub blocks: ByPool<usize>,
}

impl Reserved {
    pub fn and(self, claim: &Claim) -> Self {
        let blocks = ByPool::from_fn(|pool| self.blocks[pool] + claim.blocks[pool]);
        Self { places: self.places + 1, blocks }
    }
}

impl Holdings {
    pub fn new(limits: Limits) -> Self {
        let (tenants, requests, largest) = Default::default();
        Self { limits, tenants, requests, largest }
    }

    /// Sequences must be added oldest first.
    pub fn add(&mut self, id: SequenceId, sequence: &Sequence, Usage { blocks, private }: Usage) {
        let request_places = self.places_of_request(sequence.request) + 1;
        self.requests.insert(sequence.request, request_places);
        let mut holding = self.holding(sequence.prompt.tenant);
        holding.places += 1;
        holding.usage.blocks += blocks;
        holding.usage.private += private;
        if holding.victim.is_none_or(|victim| victim.request_places <= request_places) {
            holding.victim = Some(Victim { id, blocks, request_places });
        }
        self.tenants.insert(sequence.prompt.tenant, holding);
        if self.share_of(holding) >= self.share_of(self.largest) {
            self.largest = holding;
        }
    }

    pub fn places_of_request(&self, request: u64) -> usize {
        self.requests.get(&request).copied().unwrap_or(0)
    }

    /// In units that serve only to compare shares.
    pub fn share(&self, tenant: TenantId) -> usize {
        self.share_of(self.holding(tenant))
    }

    /// The sequence to preempt for one that is `waiting` with `turn` siblings ahead of it.
    ///
    /// After the exchange the donor must still hold as much as the claimant, or they would preempt
    /// each other. Other tenants give nothing unless they can make up for the blocks that it is
    /// `short` of.
    pub fn victim(&self, waiting: &Sequence, turn: usize, short: usize) -> Option<SequenceId> {
        let (own, donor) = (self.holding(waiting.prompt.tenant), self.largest);
        let wanted = self.limits.blocks_for(CachePool::Full, waiting.tokens().len());
        let claimed = self.dominant(own.places + 1, own.usage.blocks + wanted);
        let kept = |it: &Victim| self.dominant(donor.places - 1, donor.usage.blocks - it.blocks);
        let of_another_tenant =
            donor.victim.filter(|victim| claimed <= kept(victim) && short <= self.surplus(claimed));
        let of_another_request = own.victim.filter(|victim| turn + 2 <= victim.request_places);
        of_another_tenant.or(of_another_request).map(|victim| victim.id)
    }

    /// About how many blocks would come free if every tenant were cut down to `share`.
    fn surplus(&self, share: usize) -> usize {
        let of = |&holding: &Holding| {
            let held = self.share_of(holding);
            holding.usage.private * held.saturating_sub(share) / held
        };
        self.tenants.values().map(of).sum()
    }

    fn holding(&self, tenant: TenantId) -> Holding {
        self.tenants.get(&tenant).copied().unwrap_or_default()
    }

    fn share_of(&self, holding: Holding) -> usize {
        self.dominant(holding.places, holding.usage.blocks)
    }

    fn dominant(&self, places: usize, blocks: usize) -> usize {
        (places * self.limits.groups * self.limits.blocks.full as usize)
            .max(blocks * self.limits.max_sequences)
    }
}
