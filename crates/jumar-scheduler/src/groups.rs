//! Which group's cache a sequence starts in, where one model has several.

use crate::chunks::Budget;
use crate::fair_share::Claim;
use crate::router::lead;
use crate::{Limits, Scheduler, SequenceId};

/// A group that has room for a sequence.
struct Offer {
    group: usize,
    /// The sequence's blocks that it has cached.
    hits: usize,
    /// The sequences that run in it.
    load: usize,
    /// The tokens that it would read before the sequence's first answer, those of other prompts too.
    unread: usize,
}

impl Scheduler {
    /// The one of several groups that a waiting sequence must start in, since it was swapped out there.
    pub(crate) fn bound_to(&self, id: SequenceId) -> Option<usize> {
        (self.limits.groups > 1 && self[id].is_swapped()).then_some(self[id].group)
    }

    /// Of the groups that have room for a waiting sequence, the one that would answer it first, unless
    /// that one is busy. Every step waits for the busiest. Among equals, requests take turns.
    pub(crate) fn best_group(&self, id: SequenceId, claims: &[Claim], budget: &Budget) -> usize {
        let (sequence, Limits { groups, block_size, max_sequences, .. }) = (&self[id], self.limits);
        if groups == 1 || sequence.is_swapped() {
            return sequence.group;
        }
        let mut running = vec![Vec::new(); groups];
        self.running().for_each(|other| running[self[other].group].push(&self[other]));
        let offer = |group: usize| {
            let (cache, running) = (&self.caches[group], &running[group][..]);
            let start = cache.look_up(sequence);
            let backlog: usize = running.iter().map(|other| other.gap().saturating_sub(1)).sum();
            let unread = backlog + sequence.tokens().len() - start.matched * block_size;
            (self.has_room(sequence, &start, (group, running), claims) && !cache.is_out_of_slots())
                .then_some(Offer { group, hits: start.matched, load: running.len(), unread })
        };
        let offers = Vec::from_iter((0..groups).filter_map(offer));

        // A group that has read its fill in this step is not idle, however few its sequences.
        let idlest = offers.iter().min_by_key(|it| (budget.of(it.group) == 0, it.load));
        let (least, wanted) = (idlest.map_or(0, |it| it.load), sequence.reusable(block_size).len());
        let fair =
            offers.iter().filter(|it| it.load <= least + lead(it.hits, wanted, max_sequences));
        let turn = |group: usize| (group + sequence.request as usize) % groups;
        let best = fair.min_by_key(|it| (it.unread, it.load, turn(it.group)));
        best.map_or(sequence.group, |it| it.group)
    }
}
