//! The scheduler against a simulated cache, in which every slot remembers what was written to it.

mod fair_shares;
mod groups;
mod policies;
mod pools;
mod random;
mod steps;
mod tiers;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use jumar_graph::{BlockCopy, BlockId, ByPool, CachePool, TokenId};
use jumar_scheduler::{
    Batch, Chunk, Limits, Lookahead, MediaSpan, Order, Policy, Prompt, Scheduler, SequenceId,
    StageWeights, TenantId,
};

/// How long a step takes.
const TICK: Duration = Duration::from_millis(1);
const ORDERS: [Order; 4] =
    [Order::FirstCome, Order::PreemptedLast, Order::Priority, Order::Feedback];

#[derive(Clone, Debug)]
struct Job {
    arrives: usize,
    /// From a tiny alphabet, so that prefixes are often shared.
    prompt: Vec<u32>,
    /// Where a picture of up to three tokens starts, which of two it is, and how long it takes.
    picture: Option<(usize, u8, usize)>,
    answer: usize,
    /// How many tokens it guesses ahead.
    guesses: usize,
    reuse: bool,
    salt: Option<[u8; 32]>,
    /// Whether it belongs to the request of the job that was added before it.
    sibling: bool,
    /// A sibling has the tenant of the job before it, whatever this says.
    tenant: u64,
    priority: u8,
    /// When its client leaves, and whether that counts as a fault.
    leaves: Option<(usize, bool)>,
}

impl Job {
    fn span(&self) -> Option<MediaSpan> {
        let (start, which, _) = self.picture?;
        Some(MediaSpan { positions: start..self.prompt.len().min(start + 3), digest: [which; 32] })
    }

    /// Stands for the keys at the last of `tokens`: it depends on all that they would.
    fn keys(&self, tokens: &[TokenId]) -> u64 {
        let mut hasher = DefaultHasher::new();
        let seen = self.span().filter(|span| span.positions.start < tokens.len());
        (self.salt, tokens, seen.map(|span| (span.positions.start, span.digest))).hash(&mut hasher);
        hasher.finish()
    }
}

struct World {
    limits: Limits,
    policy: Policy,
    /// Whether, in some steps, copying fails or no token is chosen.
    flaky: bool,
    /// Whether each step is planned before the one before it has returned.
    overlaps: bool,
    /// The chunks that have run and not yet returned, with the tokens that they chose.
    in_flight: Vec<(Chunk, Vec<TokenId>)>,
    scheduler: Scheduler,
    live: BTreeMap<SequenceId, Job>,
    slots: HashMap<(CachePool, BlockId, usize), u64>,
    /// What a drafter has written in the full pool.
    drafted: HashMap<(BlockId, usize), u64>,
    /// That of the job that was added last.
    tenant: TenantId,
    /// The tiers behind the prefix cache, if it has any.
    store: Option<tiers::Store>,
}

impl World {
    fn step(&mut self, now: usize) -> Batch {
        self.finish_loads(now);
        let ready = |id, from| match self.live[&id].picture {
            Some((start, _, takes)) if now < self.live[&id].arrives + takes => start.max(from),
            _ => usize::MAX,
        };
        let mut batch = self.scheduler.schedule(now as u32 * TICK, ready);
        let tokens: usize = batch.chunks.iter().map(|chunk| chunk.positions.len()).sum();
        assert!(tokens <= self.limits.max_step_tokens);
        assert!(batch.chunks.iter().all(|c| c.positions.end <= ready(c.id, c.positions.start)));
        if self.policy.decode_order == Order::FirstCome {
            assert!(batch.preempted.iter().all(|id| Some(id) != self.live.keys().next()));
        }
        let reads =
            |chunk: &&Chunk| self.scheduler[chunk.id].tokens().len() > chunk.positions.start + 1;
        for group in 0..self.limits.groups {
            let own = batch.chunks.iter().filter(|chunk| self.group(chunk.id) == group);
            let tokens: usize = own.clone().map(|chunk| chunk.positions.len()).sum();
            assert!(tokens <= self.limits.max_tokens);
            assert!(own.filter(reads).count() <= self.policy.max_prefills.unwrap_or(usize::MAX));
            let running = self.scheduler.running().filter(|&id| self.group(id) == group);
            assert!(running.count() <= self.limits.max_sequences);
        }
        self.copy(&mut batch, self.flaky && now.is_multiple_of(3));
        self.begin_loads(&mut batch, now);

        let held: ByPool<Vec<BlockId>> = ByPool::from_fn(|pool| {
            self.scheduler
                .running()
                .flat_map(|id| self.scheduler[id].blocks()[pool].to_vec())
                .collect()
        });
        for pool in [CachePool::Full, CachePool::Window] {
            let distinct = held[pool].iter().collect::<BTreeSet<_>>().len();
            assert_eq!(distinct, self.scheduler.used_blocks()[pool]);
        }
        let state_writes =
            batch.chunks.iter().flat_map(|chunk| &chunk.tables.state_writes).map(|save| save.slot);
        let mut slots: BTreeSet<_> = batch.chunks.iter().flat_map(|it| it.tables.state).collect();
        assert!(
            state_writes.into_iter().all(|slot| slots.insert(slot)),
            "a step writes a slot that it uses"
        );
        let chooses = !(self.flaky && now % 7 == 1);
        let mut ran: Vec<_> =
            batch.chunks.iter().filter_map(|chunk| self.run(chunk, &held, chooses)).collect();
        if self.overlaps {
            std::mem::swap(&mut ran, &mut self.in_flight);
        }
        ran.iter().for_each(|(chunk, chosen)| self.record(chunk, chosen));
        batch
    }

    /// The group that a running sequence is in.
    fn group(&self, id: SequenceId) -> usize {
        let each = self.limits.blocks.full + self.limits.swap_blocks.full;
        (self.scheduler[id].blocks().full[0].0 / each) as usize
    }

    /// Writes and reads a chunk's keys as a device would, unless the chunk must be skipped.
    fn run(
        &mut self,
        chunk: &Chunk,
        held: &ByPool<Vec<BlockId>>,
        chooses: bool,
    ) -> Option<(Chunk, Vec<TokenId>)> {
        let (sequence, job) = (&self.scheduler[chunk.id], &self.live[&chunk.id]);
        let (size, mut tokens) = (self.limits.block_size, sequence.tokens().to_vec());
        if chunk.is_chained {
            let (before, promised) = self.in_flight.iter().find(|(it, _)| it.id == chunk.id)?;
            assert_eq!(chunk.positions.start, before.positions.end);
            tokens.extend(promised);
            tokens.get(chunk.positions.start)?;
        } else {
            assert_eq!(chunk.positions.start, sequence.computed());
        }
        assert!(job.reuse || sequence.cached() == 0 || self.store.is_some());
        assert!(chunk.positions.end < job.prompt.len() + job.answer, "it ran past its last token");
        let known = tokens.len();
        tokens.extend(sequence.draft());
        let (positions, tables) = (&chunk.positions, &chunk.tables);
        let Limits { blocks, swap_blocks, .. } = self.limits;
        let group = |pool, block: &BlockId| block.0 / (blocks[pool] + swap_blocks[pool]);
        let groups = tables.full.iter().map(|block| group(CachePool::Full, block));
        let groups = groups.chain(tables.state.iter().map(|slot| group(CachePool::State, slot)));
        assert_eq!(BTreeSet::from_iter(groups).len(), 1, "its blocks are in several groups");
        let window = self.limits.window.map(|window| (positions.start + 1).saturating_sub(window));
        for (pool, first) in [(CachePool::Full, Some(0)), (CachePool::Window, window)] {
            for at in first.unwrap_or(positions.end)..positions.end {
                let (block, keys) = (tables.blocks(pool)[at / size], job.keys(&tokens[..=at]));
                if positions.contains(&at) {
                    let holders = held[pool].iter().filter(|&&other| other == block).count();
                    assert_eq!(holders, 1, "a shared block was written");
                    self.slots.insert((pool, block, at % size), keys);
                }
                assert_eq!(
                    self.slots.get(&(pool, block, at % size)),
                    Some(&keys),
                    "another's keys were read"
                );
            }
        }
        if self.limits.blocks.state > 0 {
            let state = tables.state.map(|slot| self.slots[&(CachePool::State, slot, 0)]);
            let expected = (positions.start > 0).then(|| job.keys(&tokens[..positions.start]));
            assert_eq!(state, expected, "a wrong state was read");
            for save in &tables.state_writes {
                assert!(positions.contains(&(save.tokens - 1)));
                self.slots
                    .insert((CachePool::State, save.slot, 0), job.keys(&tokens[..save.tokens]));
            }
        }
        let mut chosen = Vec::new();
        for position in (known..=chunk.positions.end).filter(|_| chooses) {
            chosen.push(TokenId((position % 5 == 0).into()));
            if !sequence.draft().starts_with(&chosen) {
                break;
            }
        }
        Some((chunk.clone(), chosen))
    }

    fn record(&mut self, chunk: &Chunk, chosen: &[TokenId]) {
        self.scheduler.advance(chunk, chosen);
        let Some(job) = self.live.get(&chunk.id) else { return };
        let (sequence, size) = (&self.scheduler[chunk.id], self.limits.block_size);
        // A drafter computes what the model has, and its entries may depend on the next token.
        let Lookahead { hashed, slots } = self.limits.lookahead;
        for at in (0..sequence.computed()).filter(|_| !self.overlaps && slots > 0) {
            let place = (chunk.tables.full[at / size], at % size);
            let keys = job.keys(&sequence.tokens()[..=at + hashed]);
            if at >= chunk.positions.start {
                self.drafted.insert(place, keys);
            }
            assert_eq!(self.drafted.get(&place), Some(&keys), "a drafter read another's keys");
        }
        let room = job.prompt.len() + job.answer - sequence.tokens().len();
        let guesses = job.guesses;
        self.save(chunk.id, room == 0);
        if room == 0 {
            self.scheduler.remove(chunk.id);
            self.live.remove(&chunk.id);
        } else if !chosen.is_empty() && !self.overlaps {
            // Mostly right, sometimes not.
            self.scheduler.propose(chunk.id, vec![TokenId(0); guesses.min(room - 1)]);
        }
    }

    fn copy(&mut self, batch: &mut Batch, fails: bool) {
        let Limits { blocks, swap_blocks, block_size, max_swaps, .. } = self.limits;
        assert!(batch.swapped_out.len() <= max_swaps);
        for &BlockCopy { pool, from, to } in &batch.copies {
            let (blocks, swap_blocks) = (blocks[pool], swap_blocks[pool]);
            let [source, target] = [from, to].map(|it| it.0 % (blocks + swap_blocks));
            assert!((source < blocks) != (target < blocks) && from.0 - source == to.0 - target);
            let uses =
                batch.copies.iter().filter(|it| it.pool == pool && (it.from == to || it.to == to));
            assert_eq!(uses.count(), 1, "the order of the copies matters");
            for at in 0..block_size {
                let keys = self.slots.get(&(pool, from, at)).filter(|_| !fails);
                self.slots.insert((pool, to, at), keys.copied().unwrap_or(0));
                if pool == CachePool::Full {
                    let keys = self.drafted.get(&(from, at)).filter(|_| !fails);
                    self.drafted.insert((to, at), keys.copied().unwrap_or(0));
                }
            }
        }
        if fails {
            self.scheduler.abort_swaps(batch);
        }
    }

    /// The order in which `jobs`, all queued at once, finish.
    fn finishing_order(mut self, jobs: &[Job]) -> Vec<usize> {
        let mut left: Vec<_> = jobs.iter().map(|job| self.add(job)).enumerate().collect();
        let mut order = Vec::new();
        for now in 0..1000 {
            self.step(now);
            let ended = left.extract_if(.., |(_, id)| !self.live.contains_key(id));
            order.extend(ended.map(|(index, _)| index));
        }
        order
    }

    /// Steps until somebody is preempted.
    fn until_preemption(&mut self, from: usize) -> Batch {
        (from..1000).map(|now| self.step(now)).find(|batch| !batch.preempted.is_empty()).unwrap()
    }

    fn add(&mut self, job: &Job) -> SequenceId {
        let media = job.span().into_iter().collect();
        let Job { reuse, salt, priority, sibling, arrives, .. } = *job;
        let (tokens, max_tokens) = (TokenId::slice(&job.prompt).to_vec(), Some(job.answer));
        self.tenant = if sibling { self.tenant } else { TenantId(job.tenant) };
        let tenant = self.tenant;
        let prompt = Prompt { tokens, max_tokens, media, reuse, salt, priority, sibling, tenant };
        let id = self.scheduler.add(prompt, arrives as u32 * TICK);
        self.live.insert(id, job.clone());
        self.look_in_store(id);
        id
    }

    fn new(limits: Limits) -> Self {
        Self::under(Policy::default(), limits)
    }

    fn under(policy: Policy, limits: Limits) -> Self {
        let scheduler = Scheduler::new(limits, policy);
        Self {
            limits,
            policy,
            flaky: false,
            overlaps: false,
            in_flight: Vec::new(),
            scheduler,
            live: BTreeMap::new(),
            slots: HashMap::new(),
            drafted: HashMap::new(),
            tenant: TenantId::default(),
            store: None,
        }
    }
}

const fn full(blocks: u32) -> ByPool<u32> {
    ByPool { full: blocks, window: 0, state: 0 }
}

const ROOMY: Limits = Limits {
    block_size: 4,
    blocks: full(64),
    groups: 1,
    window: None,
    kv_pool: CachePool::Full,
    max_sequences: 8,
    max_tokens: 16,
    max_step_tokens: usize::MAX,
    max_tokens_beside_decodes: usize::MAX,
    prefix_cache: true,
    swap_blocks: full(0),
    max_swaps: 0,
    lookahead: Lookahead { hashed: 0, slots: 0 },
};

fn plain(prompt: Vec<u32>, answer: usize) -> Job {
    Job {
        arrives: 0,
        prompt,
        picture: None,
        answer,
        guesses: 0,
        reuse: true,
        salt: None,
        sibling: false,
        tenant: 0,
        priority: 5,
        leaves: None,
    }
}

fn sizes(batch: &Batch) -> Vec<usize> {
    batch.chunks.iter().map(|chunk| chunk.positions.len()).collect()
}
