//! Who holds how much of the places and the blocks, and so who must give some up.

use std::collections::BTreeMap;

use jumar_graph::{ByPool, CachePool};

use crate::cache::Usage;
use crate::sequence::{Sequence, TenantId};
use crate::{Limits, SequenceId};

/// What the running sequences hold, by tenant and by request.
///
/// A tenant's *share* is its fraction of the places or of the blocks, whichever is larger, as in
/// dominant resource fairness. It counts all groups, but room is made in one.
pub(crate) struct Holdings {
    limits: Limits,
    tenants: BTreeMap<TenantId, (Holding, Vec<Stake>)>,
    requests: BTreeMap<u64, usize>,
    /// For each group, the largest holding that has a victim there, and that victim.
    donors: Vec<Option<(Holding, Victim)>>,
}

#[derive(Clone, Copy, Default)]
struct Holding {
    places: usize,
    usage: Usage,
}

/// What a tenant could give up in one group.
#[derive(Clone, Copy, Default)]
struct Stake {
    private: usize,
    victim: Option<Victim>,
}

/// The sequence that a tenant gives up first: the youngest of its request with most places.
#[derive(Clone, Copy)]
struct Victim {
    id: SequenceId,
    blocks: usize,
    request_places: usize,
}

/// The room that a tenant wants for a waiting sequence.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub tenant: TenantId,
    /// The lowest has the first right to room: by the tenant's share, then by when it began to wait.
    pub rank: (usize, u64),
    pub blocks: ByPool<usize>,
    /// Where it wants them, unless any group will do.
    pub group: Option<usize>,
}

impl Claim {
    pub fn is_on(&self, group: usize) -> bool {
        self.group.is_none_or(|own| own == group)
    }
}

impl Holdings {
    pub fn new(limits: Limits) -> Self {
        let (tenants, requests) = Default::default();
        Self { limits, tenants, requests, donors: vec![None; limits.groups] }
    }

    /// Sequences must be added oldest first.
    pub fn add(&mut self, id: SequenceId, sequence: &Sequence, Usage { blocks, private }: Usage) {
        let (limits, request_places) = (&self.limits, self.requests.entry(sequence.request));
        let request_places = *request_places.and_modify(|places| *places += 1).or_insert(1);
        let nothing = || (Holding::default(), vec![Stake::default(); limits.groups]);
        let (holding, stakes) = self.tenants.entry(sequence.prompt.tenant).or_insert_with(nothing);
        holding.places += 1;
        holding.usage.blocks += blocks;
        holding.usage.private += private;
        let stake = &mut stakes[sequence.group];
        stake.private += private;
        // A tenant always keeps its oldest.
        if holding.places > 1 && stake.victim.is_none_or(|it| it.request_places <= request_places) {
            stake.victim = Some(Victim { id, blocks, request_places });
        }
        for (donor, stake) in self.donors.iter_mut().zip(stakes) {
            if donor.is_none_or(|(largest, _)| largest.share(limits) <= holding.share(limits)) {
                *donor = stake.victim.map(|victim| (*holding, victim)).or(*donor);
            }
        }
    }

    pub fn places_of_request(&self, request: u64) -> usize {
        self.requests.get(&request).copied().unwrap_or(0)
    }

    /// In units that serve only to compare shares.
    pub fn share(&self, tenant: TenantId) -> usize {
        self.tenants.get(&tenant).map_or(0, |(holding, _)| holding.share(&self.limits))
    }

    /// The sequence to preempt for one that is `waiting` with `turn` siblings ahead of it. It is in the
    /// first of `groups` that has any. Each comes with the blocks that it is short of.
    ///
    /// After the exchange the donor must still hold as much as the claimant, or they would preempt
    /// each other. Other tenants give nothing unless they can make up for those blocks.
    pub fn victim(
        &self,
        waiting: &Sequence,
        turn: usize,
        groups: &[(usize, usize)],
    ) -> Option<SequenceId> {
        let (limits, own) = (&self.limits, self.tenants.get(&waiting.prompt.tenant));
        let Holding { places, usage } = own.map(|(holding, _)| *holding).unwrap_or_default();
        let wanted = limits.blocks_for(CachePool::Full, waiting.tokens().len());
        let claimed = dominant(limits, places + 1, usage.blocks + wanted);
        let of_another_tenant = |&(group, short): &(usize, usize)| {
            let (donor, victim) = self.donors[group]?;
            let kept = dominant(limits, donor.places - 1, donor.usage.blocks - victim.blocks);
            (claimed <= kept && short <= self.surplus(group, claimed)).then_some(victim.id)
        };
        let of_another_request = |&(group, _): &(usize, usize)| {
            own?.1[group].victim.filter(|it| turn + 2 <= it.request_places).map(|it| it.id)
        };
        let mut groups = groups.iter();
        groups.clone().find_map(of_another_tenant).or_else(|| groups.find_map(of_another_request))
    }

    /// About how many blocks could come free in a `group` if every tenant were cut down to `share`.
    fn surplus(&self, group: usize, share: usize) -> usize {
        let of = |(holding, stakes): &(Holding, Vec<Stake>)| {
            let held = holding.share(&self.limits);
            (holding.usage.private * held.saturating_sub(share) / held).min(stakes[group].private)
        };
        self.tenants.values().map(of).sum()
    }
}

impl Holding {
    fn share(self, limits: &Limits) -> usize {
        dominant(limits, self.places, self.usage.blocks)
    }
}

fn dominant(limits: &Limits, places: usize, blocks: usize) -> usize {
    (places * limits.blocks.full as usize).max(blocks * limits.max_sequences)
}
