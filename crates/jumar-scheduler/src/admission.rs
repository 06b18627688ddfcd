//! Whether a waiting sequence can start, and starting it.

use std::time::Duration;

use crate::cache::Start;
use crate::chunks::Budget;
use crate::fair_share::Claim;
use crate::policy::Stage;
use crate::{Batch, Limits, Scheduler, Sequence, SequenceId};

#[derive(PartialEq)]
pub(crate) enum Admission {
    Fits(Start),
    /// It waits for a prefix that another sequence is computing, for a state slot or for the
    /// vision encoder. Sequences behind it in the queue may start first.
    Deferred,
    NoRoom,
}

impl Scheduler {
    /// A sequence may start only if all its known tokens fit, so that no prefill is abandoned
    /// halfway. It must also leave the room of the `claims` that come before it.
    pub(crate) fn admission(
        &mut self,
        id: SequenceId,
        claims: &[Claim],
        budget: &Budget,
        ready: impl Fn(SequenceId, usize) -> usize,
    ) -> Admission {
        let Limits { block_size, prefix_cache, max_sequences, .. } = self.limits;
        let sequence = self.sequences.get_mut(&id).expect("it is waiting");
        if prefix_cache {
            sequence.extend_hashes(&self.limits);
        }
        let group = self.best_group(id, claims, budget);
        self.sequences.get_mut(&id).expect("it is waiting").group = group;
        let sequence = &self.sequences[&id];
        let (wanted, start) =
            (sequence.reusable(block_size), self.caches[sequence.group].look_up(sequence));
        let Start { computed, matched, .. } = start;

        // If a running sequence is about to compute a prefix that this one shares, wait and hit
        // the cache. Only sequences of the same or a better level are waited for.
        let level = self.level(Stage::Prefill, id);
        let ahead = || self.running().filter(|&other| self.level(Stage::Prefill, other) <= level);
        let shares = |other: &Sequence, blocks: usize| {
            let hash = wanted.get(blocks - 1).filter(|_| computed < blocks * block_size);
            hash.is_some() && other.hashes.get(blocks - 1) == hash
        };
        let on_its_way = |other: &Sequence| {
            // A load may hang on a peer, so it is waited for only by those who want all of it.
            if other.is_loading() {
                return shares(other, other.computed / block_size);
            }
            let next = (matched + 1).max(computed / block_size + 1);
            shares(other, next) && other.computed < next * block_size
                || matched > 0
                    && shares(other, matched)
                    && self.caches[sequence.group].will_offer(other, matched * block_size)
        };
        if self.caches[sequence.group].is_out_of_slots()
            || ahead().any(|other| self[other].group == group && on_its_way(&self[other]))
        {
            return Admission::Deferred;
        }
        let start = self.caches[sequence.group].reach_into_store(sequence, start);
        // The tower serves one sequence at a time, so a queue for it must not take all the places.
        let stalls = |id, from| ready(id, from) < self[id].tokens().len();
        let stalled = || ahead().filter(|&id| stalls(id, self[id].scheduled)).count();
        let most_stalled = (max_sequences / 2).clamp(1, 2);
        if stalls(id, start.computed) && stalled() >= most_stalled {
            return Admission::Deferred;
        }
        let running =
            Vec::from_iter(self.running().map(|it| &self[it]).filter(|it| it.group == group));
        if !self.has_room(sequence, &start, (group, &running), claims) {
            return Admission::NoRoom;
        }
        Admission::Fits(start)
    }

    /// Whether a `group` in which these are `running` has a place and blocks for a sequence, beside
    /// those of the `claims`. It has none while another of the same tenant is waiting for it.
    pub(crate) fn has_room(
        &self,
        sequence: &Sequence,
        start: &Start,
        (group, running): (usize, &[&Sequence]),
        claims: &[Claim],
    ) -> bool {
        let places = |of: Option<usize>| claims.iter().filter(|it| it.group == of).count();
        let mut here = claims.iter().filter(|claim| claim.is_on(group));
        let blocks = here.clone().fold(Default::default(), |sum, claim| claim.blocks + sum);
        here.all(|claim| claim.tenant != sequence.prompt.tenant)
            && self.running.len() + places(None) < self.limits.places()
            && running.len() + places(Some(group)) < self.limits.max_sequences
            && self.caches[group].has_room(sequence, start, running.iter().copied(), blocks)
    }

    /// Starts a sequence, with what the prefix cache or swap space has for it.
    pub(crate) fn admit(&mut self, id: SequenceId, start: Start, now: Duration, batch: &mut Batch) {
        let sequence = self.sequences.get_mut(&id).expect("it is waiting");
        sequence.started.get_or_insert(now);
        self.last_started.insert(sequence.prompt.tenant, self.clock);
        self.clock += 1;
        batch.swapped_in.extend(sequence.is_swapped().then_some(id));
        batch.copies.extend(self.caches[sequence.group].start(sequence, start));
        batch.loads.extend(sequence.load(id));
        self.waiting.remove(&id);
        self.running.insert(id);
        self.waste = 0;
    }
}
