//! Which group's cache a sequence starts in, where one model has several.

use std::cmp::Reverse;

use crate::fair_share::Reserved;
use crate::router::lead;
use crate::{Scheduler, Sequence, SequenceId};

impl Scheduler {
    pub(crate) fn running_in(&self, group: usize) -> impl Iterator<Item = &Sequence> + Clone {
        self.running.iter().map(|&id| &self[id]).filter(move |sequence| sequence.group == group)
    }

    /// Of the groups that have room for a waiting sequence, the one that has most of its prompt,
    /// unless that one is busy. Every step waits for the busiest. Among equals, requests take turns.
    pub(crate) fn best_group(&self, id: SequenceId, reserved: Reserved) -> usize {
        let (sequence, limits) = (&self[id], self.limits());
        if limits.groups == 1 || sequence.is_swapped() {
            return sequence.group;
        }
        let offer = |(group, cache): (usize, &crate::cache::CacheManager)| {
            let (start, running) = (cache.look_up(sequence), self.running_in(group));
            let fits = cache.has_room(sequence, &start, running.clone(), reserved.blocks);
            (fits && !cache.is_out_of_slots()).then(|| (group, start.matched, running.count()))
        };
        let offers = Vec::from_iter(self.caches.iter().enumerate().filter_map(offer));
        let least = offers.iter().map(|&(.., load)| load).min().unwrap_or(0);
        let (wanted, places) = (
            sequence.reusable(limits.block_size).len(),
            limits.max_sequences.div_ceil(limits.groups),
        );
        let fair = offers
            .into_iter()
            .filter(|&(_, hits, load)| load <= least + lead(hits, wanted, places));
        let turn = |group: usize| (group + sequence.request as usize) % limits.groups;
        let best = fair.min_by_key(|&(group, hits, load)| (Reverse(hits), load, turn(group)));
        best.map_or(sequence.group, |(group, ..)| group)
    }
}
