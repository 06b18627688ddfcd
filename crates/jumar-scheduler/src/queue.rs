//! The order in which prompts are read, among tenants and among the requests of each.

use std::collections::BTreeMap;
use std::time::Duration;

use jumar_graph::ByPool;

use crate::admission::Admission;
use crate::chunks::Budget;
use crate::fair_share::{Claim, Holdings};
use crate::policy::Stage;
use crate::{Batch, Scheduler, SequenceId, TenantId};

/// Each tenant's sequences that have a prompt to read, in order, each with its *turn*: how many
/// sequences of the same request are running or queued ahead of it.
type Lines = BTreeMap<TenantId, Vec<(SequenceId, usize)>>;

impl Scheduler {
    /// Spends `budget` on prompts, whether `begun` or still in the queue. Tenants take turns to come
    /// first in a step, so that none waits for another's backlog.
    pub(crate) fn read_prompts(
        &mut self,
        (begun, holdings): (Vec<SequenceId>, Option<Holdings>),
        now: Duration,
        ready: impl Fn(SequenceId, usize) -> usize,
        mut budget: Budget,
        batch: &mut Batch,
    ) {
        let may_admit = self.may_admit(now, batch);
        if begun.is_empty() && !may_admit {
            return;
        }
        // Since those were counted, a sequence has grown by a block at most, unless any was preempted.
        let counted = holdings.filter(|_| batch.preempted.is_empty());
        let mut holdings = counted.unwrap_or_else(|| self.holdings());
        let queue = if may_admit { self.queue(&holdings) } else { Vec::new() };
        let mut lines =
            Vec::from_iter(self.lines(begun.into_iter().map(|id| (id, 0)).chain(queue)));
        let have_led = lines.partition_point(|&(tenant, _)| tenant <= self.last_leader);
        lines.rotate_left(have_led);

        let claim = |(_, line): &(TenantId, Vec<(SequenceId, usize)>)| {
            let &(first, _) = line.iter().find(|(id, _)| self.waiting.contains(id))?;
            Some(self.claim(&holdings, first))
        };
        let mut claims = Vec::from_iter(lines.iter().filter_map(claim));
        let (decodes, mut prompts) = (batch.chunks.len(), vec![0; self.limits.groups]);
        for (tenant, line) in lines {
            claims.retain(|claim| claim.tenant != tenant);
            let mut is_held_up = false;
            for (id, _) in line {
                if budget.is_spent() {
                    return;
                }
                if self.waiting.contains(&id) && !is_held_up {
                    let own = self.claim(&holdings, id);
                    let ahead =
                        claims.iter().filter(|it| it.tenant == tenant || it.rank < own.rank);
                    match self.admission(id, &Vec::from_iter(ahead.copied()), &budget, &ready) {
                        // Until its group has tokens to spare, those behind it may start in others.
                        Admission::Fits(_) if budget.of(self[id].group) == 0 => {
                            claims.push(Claim { group: Some(self[id].group), ..own });
                        }
                        Admission::Fits(start) => {
                            self.admit(id, start, now, batch);
                            self.count(id, &mut holdings);
                        }
                        Admission::Deferred => {}
                        Admission::NoRoom => {
                            is_held_up = own.group.is_none();
                            claims.push(own);
                        }
                    }
                }
                if self.running.contains(&id)
                    && let Some(chunk) = self.next_chunk(id, &ready, &mut budget)
                {
                    batch.chunks.push(chunk);
                    self.last_leader = self[batch.chunks[decodes].id].prompt.tenant;
                    let group = self[id].group;
                    prompts[group] += 1;
                    if Some(prompts[group]) == self.policy.max_prefills {
                        budget.close(group);
                    }
                }
            }
        }
    }

    /// Whether this step may start anybody from the queue.
    fn may_admit(&mut self, now: Duration, batch: &mut Batch) -> bool {
        let (running, places) = (self.running.len(), self.limits.places());
        let Some(&oldest) = self.waiting.first() else {
            self.waste = 0;
            self.last_started.clear();
            return false;
        };
        let gathered = self.policy.gathered_at(self[oldest].arrived, self.waiting.len(), places);
        batch.held_until = Some(gathered).filter(|&gathered| gathered > now);
        let weights = self.policy.stage_weights;
        weights.is_none_or(|weights| weights.favour_prefill(&mut self.waste, running, places))
            && batch.held_until.is_none()
            && batch.preempted.is_empty()
            && running < places
    }

    /// Each waiting sequence with its turn. Sorting by turn serves requests round-robin.
    pub(crate) fn queue(&self, holdings: &Holdings) -> Vec<(SequenceId, usize)> {
        let mut turns = BTreeMap::new();
        let with_turn = |&id: &SequenceId| {
            let request = self[id].request;
            let turn = turns.entry(request).or_insert(holdings.places_of_request(request));
            *turn += 1;
            (id, *turn - 1)
        };
        self.waiting.iter().map(with_turn).collect()
    }

    /// Orders each tenant's sequences by their turns, and those of one turn by the policy.
    pub(crate) fn lines(&self, sequences: impl IntoIterator<Item = (SequenceId, usize)>) -> Lines {
        let mut sequences = Vec::from_iter(sequences);
        sequences.sort_by_cached_key(|&(id, turn)| {
            (turn, self.level(Stage::Prefill, id), !self.running.contains(&id), id)
        });
        let mut lines = Lines::new();
        for (id, turn) in sequences {
            lines.entry(self[id].prompt.tenant).or_default().push((id, turn));
        }
        lines
    }

    /// A tenant has waited since this sequence came, or since its last start if that was later.
    pub(crate) fn claim(&self, holdings: &Holdings, id: SequenceId) -> Claim {
        let (tenant, tokens) = (self[id].prompt.tenant, self[id].tokens().len());
        let since = self.last_started.get(&tenant).map_or(id.0, |&at| at.max(id.0));
        let blocks = ByPool::from_fn(|pool| self.limits.blocks_for(pool, tokens));
        Claim { tenant, rank: (holdings.share(tenant), since), blocks, group: self.bound_to(id) }
    }
}
