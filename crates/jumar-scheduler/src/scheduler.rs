//! Who runs, who waits, and who gives up blocks when there are too few.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, Range};
use std::time::Duration;

use jumar_graph::{BlockCopy, BlockTables, ByPool, TokenId};

use crate::cache::{CacheManager, Start};
use crate::fair_share::{Claim, Holdings, Reserved};
use crate::policy::Stage;
use crate::{Limits, Load, Policy, Prompt, Sequence, TenantId};

/// Names a sequence. Older ones have lower numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

/// One step's work.
#[derive(Debug, Default)]
pub struct Batch {
    /// At most one for each sequence.
    pub chunks: Vec<Chunk>,
    /// Sequences that lost their blocks. Unless they were swapped out, they are computed again.
    pub preempted: Vec<SequenceId>,
    /// The preempted sequences that were swapped out.
    pub swapped_out: Vec<SequenceId>,
    /// Sequences that were swapped back in.
    pub swapped_in: Vec<SequenceId>,
    /// Blocks to copy before anything is computed. Their order does not matter.
    pub copies: Vec<BlockCopy>,
    /// Sequences that have started, and sit out every step until their blocks have been loaded.
    pub loads: Vec<Load>,
    /// When the queue delay ends, if that is what holds the queue back.
    pub held_until: Option<Duration>,
}

/// Tokens of one sequence to compute.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// The sequence that it belongs to.
    pub id: SequenceId,
    /// The positions to compute. They may go past the known tokens, into the draft or a
    /// promised token.
    pub positions: Range<usize>,
    /// Whether it follows a chunk that is still in flight. It must be skipped if that one fails, or
    /// does not choose the token that it promised.
    pub is_chained: bool,
    /// Where its sequence's past is, and which states it must save.
    pub tables: BlockTables,
}

/// Plans each step: which sequences run, how many tokens each computes, and which are preempted.
///
/// The running sequence that ranks first is never preempted to let another grow. No waiting sequence
/// starts ahead of a higher-ranked one of its tenant that does not fit, or takes the room that a
/// tenant with a smaller share is waiting for. So nobody starves.
///
/// Tenants share the places and the blocks evenly, and the requests of one tenant share its places.
/// Either may take them all while it is alone, but gives some up as soon as one that holds less
/// finds no room.
pub struct Scheduler {
    limits: Limits,
    policy: Policy,
    /// One for each group.
    pub(crate) caches: Vec<CacheManager>,
    pub(crate) sequences: BTreeMap<SequenceId, Sequence>,
    pub(crate) running: BTreeSet<SequenceId>,
    waiting: BTreeSet<SequenceId>,
    /// Counts arrivals and starts. A sequence's id is its value on arrival.
    clock: u64,
    /// When a sequence of each tenant last started, for as long as anybody waits.
    last_started: BTreeMap<TenantId, u64>,
    requests: u64,
    /// The cost of the places left empty since a sequence last started; see
    /// [`StageWeights`](crate::StageWeights).
    waste: u64,
    /// The tenant whose prompts came first in the last step that read any.
    last_leader: TenantId,
    /// See [`set_stages`](Self::set_stages).
    stages: usize,
}

/// Each tenant's sequences that have a prompt to read, in order, each with its *turn*: how many
/// sequences of the same request are running or queued ahead of it.
type Lines = BTreeMap<TenantId, Vec<(SequenceId, usize)>>;

/// A sequence must be preempted but has a chunk in flight, so planning must wait for that step.
struct VictimInFlight;

#[derive(PartialEq)]
enum Admission {
    Fits(Start),
    /// It waits for a prefix that another sequence is computing, for a state slot or for the
    /// vision encoder. Sequences behind it in the queue may start first.
    Deferred,
    NoRoom,
}

impl Index<SequenceId> for Scheduler {
    type Output = Sequence;

    fn index(&self, id: SequenceId) -> &Sequence {
        &self.sequences[&id]
    }
}

impl Scheduler {
    /// A scheduler with no sequences and an empty cache.
    pub fn new(limits: Limits, policy: Policy) -> Self {
        Self {
            limits,
            policy,
            caches: (0..limits.groups).map(|group| CacheManager::new(limits, group)).collect(),
            sequences: BTreeMap::new(),
            running: BTreeSet::new(),
            waiting: BTreeSet::new(),
            clock: 0,
            last_started: BTreeMap::new(),
            requests: 0,
            waste: 0,
            last_leader: TenantId::default(),
            stages: 1,
        }
    }

    /// Plans for so many steps that run at once, each in another stage of a pipeline. They share the
    /// decodes evenly. A step then begins before the one ahead of it is known to have gone well, so a
    /// sequence is in several only with tokens that are known, and only if it has no recurrent state.
    pub fn set_stages(&mut self, stages: usize) {
        self.stages = stages;
    }

    /// What it has to work with.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The sequences that hold blocks, oldest first.
    pub fn running(&self) -> impl ExactSizeIterator<Item = SequenceId> {
        self.running.iter().copied()
    }

    /// The running sequences, in the order that their prompts are prefilled.
    pub fn prefill_order(&self) -> Vec<SequenceId> {
        self.ranked(Stage::Prefill, self.running().collect())
    }

    /// How many blocks the running sequences hold in each pool.
    pub fn used_blocks(&self) -> ByPool<usize> {
        self.caches.iter().fold(ByPool::default(), |sum, cache| sum + cache.used_blocks())
    }

    /// The sequences that wait in swap space.
    pub fn swapped(&self) -> impl Iterator<Item = SequenceId> {
        let any = self.used_swap_blocks().full > 0;
        let waiting = self.waiting.iter().copied().take_while(move |_| any);
        waiting.filter(|&id| self[id].is_swapped())
    }

    /// How many blocks of swap space are in use in each pool.
    pub fn used_swap_blocks(&self) -> ByPool<usize> {
        self.caches.iter().fold(ByPool::default(), |sum, cache| sum + cache.used_swap_blocks())
    }

    /// Puts a sequence at the back of the queue.
    pub fn add(&mut self, prompt: Prompt, arrived: Duration) -> SequenceId {
        let id = SequenceId(self.clock);
        self.clock += 1;
        self.requests += u64::from(!prompt.sibling);
        self.sequences.insert(id, Sequence::new(prompt, arrived, self.requests));
        self.waiting.insert(id);
        id
    }

    /// Plans a step. `ready(id, position)` gives the first position, from that one on, whose
    /// input is not yet at hand: a picture that the tower has still to encode.
    ///
    /// Steps must run in the order that they were planned. Nobody is preempted while a chunk of
    /// theirs is in flight: the batch is left without chunks, until that step has returned.
    pub fn schedule(&mut self, now: Duration, ready: impl Fn(SequenceId, usize) -> usize) -> Batch {
        let (mut batch, mut budget) = (Batch::default(), self.limits.max_tokens);
        let Ok(holdings) = self.rebalance(&ready, &mut batch) else { return batch };
        let Ok(running) = self.grow(&mut batch) else { return batch };
        let (decodes, prefills): (Vec<_>, Vec<_>) =
            running.into_iter().partition(|&id| self[id].gap() == 1);

        // Decodes first: they are cheap, and somebody is watching each one.
        let share = decodes.len().div_ceil(self.stages);
        let chunks = decodes.iter().filter_map(|&id| self.next_chunk(id, &ready, &mut budget));
        batch.chunks.extend(chunks.take(share));
        let mut left = budget.min(self.prompt_tokens());
        self.read_prompts((prefills, holdings), now, &ready, &mut left, &mut batch);
        for chunk in &mut batch.chunks {
            let sequence = self.sequences.get_mut(&chunk.id).expect("it is running");
            self.caches[sequence.group].save_snapshots(sequence, &chunk.positions);
            add_draft(&mut self.caches[sequence.group], sequence, chunk, &mut left);
            self.caches[sequence.group].fill_lookahead(sequence, chunk.positions.end);
            chunk.tables = CacheManager::tables(sequence, chunk.positions.start);
            sequence.promised += usize::from(chunk.positions.end >= sequence.length());
            sequence.scheduled = chunk.positions.end;
        }
        batch
    }

    /// The most tokens that prompts may have in the next step.
    pub fn prompt_tokens(&self) -> usize {
        let Limits { max_tokens, max_tokens_beside_decodes, .. } = self.limits;
        let decoding = self.running().any(|id| self[id].gap() == 1);
        if decoding { max_tokens.min(max_tokens_beside_decodes) } else { max_tokens }
    }

    /// Records that a chunk has been computed, and the tokens that were then `chosen`: one after
    /// the known tokens, and one more for each accepted token of the draft.
    ///
    /// If the chunk should have sampled a token and did not (its grammar mask was late), its last
    /// position is computed again. A recurrent model goes back to its last saved state instead.
    ///
    /// It is not called for a chunk that was skipped.
    pub fn advance(&mut self, chunk: &Chunk, chosen: &[TokenId]) {
        let Some(sequence) = self.sequences.get_mut(&chunk.id) else { return };
        let (known, end) = (sequence.tokens().len(), chunk.positions.end);
        sequence.prompt.tokens.extend(chosen);
        sequence.draft.clear();
        if self.limits.prefix_cache {
            sequence.extend_hashes(&self.limits);
        }
        self.caches[sequence.group].commit(sequence, end.min(known + chosen.len() - 1));
        if sequence.computed < end {
            self.caches[sequence.group].release_state_writes(sequence);
            sequence.restart_at(sequence.computed);
        } else if end >= known {
            sequence.promised -= 1;
        }
    }

    /// Records that a batch's copies could not be made. The sequences that they were for leave the
    /// batch, and will be computed again.
    pub fn abort_swaps(&mut self, batch: &mut Batch) {
        batch.copies.clear();
        batch.chunks.retain(|chunk| !batch.swapped_in.contains(&chunk.id));
        for id in batch.swapped_out.drain(..).chain(batch.swapped_in.drain(..)) {
            let sequence = self.sequences.get_mut(&id).expect("it has not ended");
            self.caches[sequence.group].release_swap(sequence);
            sequence.restart_at(0);
            self.requeue(id);
        }
    }

    /// Sets the draft tokens that follow those known, so that one step may compute them too. None of
    /// its chunks may be in flight.
    pub fn propose(&mut self, id: SequenceId, draft: Vec<TokenId>) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.draft = draft;
        }
    }

    /// A paused sequence keeps its place and its blocks, and sits out every step.
    pub fn set_paused(&mut self, id: SequenceId, is_paused: bool) {
        if let Some(sequence) = self.sequences.get_mut(&id) {
            sequence.is_paused = is_paused;
        }
    }

    /// Ends a sequence. Its full blocks stay in the prefix cache.
    pub fn remove(&mut self, id: SequenceId) {
        self.running.remove(&id);
        self.waiting.remove(&id);
        if let Some(mut sequence) = self.sequences.remove(&id) {
            self.caches[sequence.group].release(&mut sequence);
            self.caches[sequence.group].release_swap(&mut sequence);
        }
    }

    /// Ends a sequence that went wrong. No later one will be given its blocks.
    pub fn discard(&mut self, id: SequenceId) {
        if let Some(sequence) = self.sequences.get(&id) {
            self.caches[sequence.group].uncache(sequence);
        }
        self.remove(id);
    }

    /// Best first. Within a level, work that has begun goes first, and then the oldest.
    fn ranked(&self, stage: Stage, mut ids: Vec<SequenceId>) -> Vec<SequenceId> {
        ids.sort_by_cached_key(|&id| (self.level(stage, id), !self.running.contains(&id), id));
        ids
    }

    fn holdings(&self) -> Holdings {
        let mut holdings = Holdings::new(self.limits);
        self.running().for_each(|id| {
            holdings.add(id, &self[id], self.caches[self[id].group].usage(&self[id]))
        });
        holdings
    }

    /// Each waiting sequence with its turn. Sorting by turn serves requests round-robin.
    fn queue(&self, holdings: &Holdings) -> Vec<(SequenceId, usize)> {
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
    fn lines(&self, sequences: impl IntoIterator<Item = (SequenceId, usize)>) -> Lines {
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
    fn claim(&self, holdings: &Holdings, id: SequenceId) -> Claim {
        let (tenant, tokens) = (self[id].prompt.tenant, self[id].tokens().len());
        let since = self.last_started.get(&tenant).map_or(id.0, |&at| at.max(id.0));
        let blocks = ByPool::from_fn(|pool| self.limits.blocks_for(pool, tokens));
        Claim { rank: (holdings.share(tenant), since), blocks }
    }

    /// Spends `budget` on prompts, whether `begun` or still in the queue. Tenants take turns to come
    /// first in a step, so that none waits for another's backlog.
    fn read_prompts(
        &mut self,
        (begun, holdings): (Vec<SequenceId>, Option<Holdings>),
        now: Duration,
        ready: impl Fn(SequenceId, usize) -> usize,
        budget: &mut usize,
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

        let claim = |(tenant, line): &(TenantId, Vec<(SequenceId, usize)>)| {
            let &(first, _) = line.iter().find(|(id, _)| self.waiting.contains(id))?;
            Some((*tenant, self.claim(&holdings, first)))
        };
        let mut claims: BTreeMap<_, _> = lines.iter().filter_map(claim).collect();
        let decodes = batch.chunks.len();
        for (tenant, line) in lines {
            claims.remove(&tenant);
            for (id, _) in line {
                let prefills = batch.chunks.len() - decodes;
                if *budget == 0 || Some(prefills) == self.policy.max_prefills {
                    return;
                }
                if self.waiting.contains(&id) && !claims.contains_key(&tenant) {
                    let own = self.claim(&holdings, id);
                    let better = claims.values().filter(|other| other.rank < own.rank);
                    match self.admission(
                        id,
                        better.fold(Reserved::default(), Reserved::and),
                        &ready,
                    ) {
                        Admission::Fits(start) => {
                            self.admit(id, start, now, batch);
                            holdings.add(
                                id,
                                &self[id],
                                self.caches[self[id].group].usage(&self[id]),
                            );
                        }
                        Admission::Deferred => {}
                        Admission::NoRoom => _ = claims.insert(tenant, own),
                    }
                }
                if self.running.contains(&id)
                    && let Some(chunk) = self.next_chunk(id, &ready, budget)
                {
                    batch.chunks.push(chunk);
                    self.last_leader = self[batch.chunks[decodes].id].prompt.tenant;
                }
            }
        }
    }

    /// Enforces fair shares. While a waiting sequence of an under-served tenant or request does not
    /// fit, this preempts the youngest sequence of the one that holds too much. It returns the
    /// holdings that it has left, if it had to count them.
    fn rebalance(
        &mut self,
        ready: impl Fn(SequenceId, usize) -> usize,
        batch: &mut Batch,
    ) -> Result<Option<Holdings>, VictimInFlight> {
        while !self.waiting.is_empty() {
            let holdings = self.holdings();
            // This is the usual case, and it spares sorting the queue.
            if self.waiting.iter().all(|&id| holdings.victim(&self[id], 0, 0).is_none()) {
                return Ok(Some(holdings));
            }
            let mut lines: Vec<_> = self.lines(self.queue(&holdings)).into_values().collect();
            lines.sort_by_cached_key(|line| self.claim(&holdings, line[0].0).rank);
            let free =
                self.limits.in_all(self.limits.blocks).full as usize - self.used_blocks().full;
            let mut wanted = 0;
            let owed = lines.into_iter().find_map(|line| {
                // Blocks that come free go to the better claims first.
                wanted += self.claim(&holdings, line[0].0).blocks.full;
                for (id, turn) in line {
                    let victim = holdings.victim(&self[id], turn, wanted.saturating_sub(free))?;
                    match self.admission(id, Reserved::default(), &ready) {
                        Admission::Deferred => {}
                        verdict => return Some((verdict, victim)),
                    }
                }
                None
            });
            let Some((Admission::NoRoom, victim)) = owed else { return Ok(Some(holdings)) };
            self.preempt(victim, batch)?;
        }
        Ok(None)
    }

    fn level(&self, stage: Stage, id: SequenceId) -> u64 {
        self.policy.level(stage, &self[id], self.requests - self[id].request)
    }

    /// A running sequence's next chunk: as many unscheduled tokens as have their inputs ready, have
    /// KV blocks and fit in `budget`. `None` if there are none, or no slot to save the state in.
    fn next_chunk(
        &mut self,
        id: SequenceId,
        ready: impl Fn(SequenceId, usize) -> usize,
        budget: &mut usize,
    ) -> Option<Chunk> {
        let sequence =
            self.sequences.get_mut(&id).filter(|it| !it.is_paused && !it.is_loading())?;
        let (start, is_chained) = (sequence.scheduled, sequence.is_in_flight());
        if is_chained && self.stages > 1 && (sequence.promised > 0 || self.limits.has_state()) {
            return None;
        }
        let end = (start + sequence.gap().min(*budget))
            .min(self.caches[sequence.group].capacity(sequence));
        let positions = start..ready(id, start).min(end);
        if positions.is_empty() || !self.caches[sequence.group].save(sequence, positions.end) {
            return None;
        }
        *budget -= positions.len();
        Some(Chunk { id, positions, is_chained, tables: BlockTables::default() })
    }

    /// Whether this step may start anybody from the queue.
    fn may_admit(&mut self, now: Duration, batch: &mut Batch) -> bool {
        let (running, places) = (self.running.len(), self.limits.max_sequences);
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

    /// Gives every running sequence room for its known and promised tokens, preempting as needed
    /// from the tenant with the largest share, and from the back of the decode order. Returns the
    /// sequences still running, in that order.
    fn grow(&mut self, batch: &mut Batch) -> Result<Vec<SequenceId>, VictimInFlight> {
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

    /// Takes away a sequence's blocks, and has it wait.
    pub(crate) fn requeue(&mut self, id: SequenceId) {
        let sequence = self.sequences.get_mut(&id).expect("it has not ended");
        self.caches[sequence.group].release(sequence);
        self.running.remove(&id);
        self.waiting.insert(id);
    }

    /// A sequence may start only if all its known tokens fit, so that no prefill is abandoned
    /// halfway. It must also leave the room that is `reserved`.
    fn admission(
        &mut self,
        id: SequenceId,
        reserved: Reserved,
        ready: impl Fn(SequenceId, usize) -> usize,
    ) -> Admission {
        let Limits { block_size, prefix_cache, max_sequences, .. } = self.limits;
        let sequence = self.sequences.get_mut(&id).expect("it is waiting");
        if prefix_cache {
            sequence.extend_hashes(&self.limits);
        }
        let group = self.best_group(id, reserved);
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
        if self.running.len() + reserved.places >= max_sequences
            || !self.caches[sequence.group].has_room(
                sequence,
                &start,
                self.running_in(group),
                reserved.blocks,
            )
        {
            return Admission::NoRoom;
        }
        Admission::Fits(start)
    }

    /// Starts a sequence, with what the prefix cache or swap space has for it.
    fn admit(&mut self, id: SequenceId, start: Start, now: Duration, batch: &mut Batch) {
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

/// Appends a sequence's draft tokens to its chunk, as far as spare budget, blocks and state slots
/// allow. The state is saved after each draft token, as any of them may be the last one accepted.
fn add_draft(
    cache: &mut CacheManager,
    sequence: &mut Sequence,
    chunk: &mut Chunk,
    budget: &mut usize,
) {
    let end = &mut chunk.positions.end;
    if *end == sequence.tokens().len() {
        let wanted = *end + sequence.draft.len().min(*budget);
        cache.fill(sequence, wanted);
        while *end < wanted.min(cache.capacity(sequence)) && cache.save(sequence, *end + 1) {
            (*end, *budget) = (*end + 1, *budget - 1);
        }
    }
}
