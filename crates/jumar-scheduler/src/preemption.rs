//! Who gives up blocks, when there are too few or when another's share is too small.

use jumar_graph::CachePool;

use crate::admission::Admission;
use crate::chunks::Budget;
use crate::fair_share::{Claim, Holdings};
use crate::policy::Stage;
use crate::{Batch, Scheduler, SequenceId};

/// A sequence must be preempted but has a chunk in flight, so planning must wait for that step.
pub(crate) struct VictimInFlight;

impl Scheduler {
    /// Enforces fair shares. While a waiting sequence of an under-served tenant or request does not
    /// fit, this preempts the youngest sequence of the one that holds too much. It returns the
    /// holdings that it has left, if it had to count them.
    pub(crate) fn rebalance(
        &mut self,
        ready: impl Fn(SequenceId, usize) -> usize,
        batch: &mut Batch,
    ) -> Result<Option<Holdings>, VictimInFlight> {
        while !self.waiting.is_empty() {
            let (holdings, groups) = (self.holdings(), 0..self.limits.groups);
            // This is the usual case, and it spares sorting the queue.
            let anywhere = Vec::from_iter(groups.clone().map(|group| (group, 0)));
            if self.waiting.iter().all(|&id| holdings.victim(&self[id], 0, &anywhere).is_none()) {
                return Ok(Some(holdings));
            }
            let mut lines: Vec<_> = self.lines(self.queue(&holdings)).into_values().collect();
            lines.sort_by_cached_key(|line| self.claim(&holdings, line[0].0).rank);
            let (mut wanted, budget) = (vec![0; groups.len()], Budget::new(&self.limits));
            let owed = lines.into_iter().find_map(|line| {
                // Blocks that come free go to the better claims first.
                let claim = self.claim(&holdings, line[0].0);
                let claimed = groups.clone().filter(|&group| claim.is_on(group));
                claimed.for_each(|group| wanted[group] += claim.blocks.full);
                // Those that wait for their own group, and so let later ones try the others.
                let mut passed: Vec<Claim> = Vec::new();
                for (id, turn) in line {
                    let mut open = self.shortages(id, &wanted);
                    open.retain(|&(group, _)| !passed.iter().any(|claim| claim.is_on(group)));
                    let victim = holdings.victim(&self[id], turn, &open);
                    if victim.is_none() && self.bound_to(id).is_none() {
                        return None;
                    }
                    match (self.admission(id, &passed, &budget, &ready), victim) {
                        (Admission::Deferred, _) => {}
                        (Admission::NoRoom, None) => passed.push(self.claim(&holdings, id)),
                        (verdict, victim) => return Some((verdict, victim?)),
                    }
                }
                None
            });
            let Some((Admission::NoRoom, victim)) = owed else { return Ok(Some(holdings)) };
            self.preempt(victim, batch)?;
        }
        Ok(None)
    }

    /// The groups that a waiting sequence may start in, each with what it lacks of the blocks that are
    /// `wanted` there. The least short is first, so one victim after another comes from the same.
    fn shortages(&self, id: SequenceId, wanted: &[usize]) -> Vec<(usize, usize)> {
        let free = |group: usize| self.caches[group].pools[CachePool::Full].available();
        let groups = (0..wanted.len()).filter(|&it| self.bound_to(id).is_none_or(|own| own == it));
        let mut all = Vec::from_iter(groups.map(|it| (it, wanted[it].saturating_sub(free(it)))));
        all.sort_by_key(|&(_, short)| short);
        all
    }

    pub(crate) fn holdings(&self) -> Holdings {
        let mut holdings = Holdings::new(self.limits);
        self.running().for_each(|id| self.count(id, &mut holdings));
        holdings
    }

    /// Adds a running sequence to `holdings`.
    pub(crate) fn count(&self, id: SequenceId, holdings: &mut Holdings) {
        holdings.add(id, &self[id], self.caches[self[id].group].usage(&self[id]));
    }

    /// Gives every running sequence room for its known and promised tokens, preempting as needed
    /// from the tenant with the largest share, and from the back of the decode order. Returns the
    /// sequences still running, in that order.
    pub(crate) fn grow(&mut self, batch: &mut Batch) -> Result<Vec<SequenceId>, VictimInFlight> {
        let (mut order, mut served) = (self.ranked(Stage::Decode, self.running().collect()), 0);
        while let Some(&id) = order.get(served) {
            let sequence = self.sequences.get_mut(&id).expect("it is running");
            if self.caches[sequence.group].fill(sequence, sequence.length()) {
                served += 1;
            } else {
                let holdings = self.holdings();
                let share = |&at: &usize| holdings.share(self[order[at]].prompt.tenant);
                // Only a sequence of the same group has blocks that it could take.
                let mut rivals =
                    (0..order.len()).filter(|&at| self[order[at]].group == self[id].group);
                let first = rivals.next().expect("it is one of them");
                let victim = rivals.max_by_key(share).unwrap_or(first);
                self.preempt(order.remove(victim), batch)?;
                served -= usize::from(victim < served);
            }
        }
        Ok(order)
    }

    fn preempt(&mut self, id: SequenceId, batch: &mut Batch) -> Result<(), VictimInFlight> {
        let sequence = self
            .sequences
            .get_mut(&id)
            .filter(|sequence| !sequence.is_in_flight())
            .ok_or(VictimInFlight)?;
        let may_swap = batch.swapped_out.len() < self.limits.max_swaps;
        match may_swap.then(|| self.caches[sequence.group].swap_out(sequence)).flatten() {
            Some(copies) => {
                batch.copies.extend(copies);
                batch.swapped_out.push(id);
            }
            None => sequence.restart_at(0),
        }
        sequence.was_preempted = true;
        batch.preempted.push(id);
        self.requeue(id);
        Ok(())
    }
}
