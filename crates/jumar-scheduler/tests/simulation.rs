//! The scheduler against a simulated cache, in which every slot remembers what was written to it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use jumar_graph::{BlockCopy, BlockId, ByPool, CachePool, TokenId};
use jumar_scheduler::{
    Batch, Chunk, Limits, MediaSpan, Order, Policy, Prompt, Scheduler, SequenceId, StageWeights,
    TenantId,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const LONGEST: usize = 40;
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

fn jobs() -> impl Strategy<Value = Vec<Job>> {
    let prompt = prop::collection::vec(prop_oneof![9 => Just(0u32), 1 => Just(1)], 1..LONGEST / 2);
    let picture = prop::option::weighted(0.3, (0..6usize, 0..2u8, 0..6usize));
    let leaves = prop::option::weighted(0.2, (0..30usize, any::<bool>()));
    let job = (0..30usize, prompt, picture, 1..LONGEST / 2, prop::bool::weighted(0.9), leaves)
        .prop_map(|(arrives, prompt, picture, answer, reuse, leaves)| {
            let picture = picture.filter(|&(start, ..)| start < prompt.len());
            let (guesses, priority) = (arrives % 4 * 2, 1 + ((arrives + answer) % 5) as u8);
            let (salt, sibling) = ((answer % 4 == 0).then_some([1; 32]), prompt.len() % 3 > 0);
            Job {
                arrives,
                prompt,
                picture,
                answer,
                guesses,
                reuse,
                salt,
                sibling,
                tenant: (answer % 3 * (arrives % 2)) as u64,
                priority,
                leaves,
            }
        });
    prop::collection::vec(job, 1..14)
}

fn limits() -> impl Strategy<Value = Limits> {
    let swap = (0..30u32, 0..3usize);
    let layers = (prop::option::of(1..12usize), prop::option::of(0..9u32));
    let step = prop_oneof![1..5usize, 1..30usize];
    (1..9usize, 0..24u32, 1..7usize, step, prop::bool::weighted(0.8), swap, layers).prop_map(
        |(block_size, spare, max_sequences, max_tokens, prefix_cache, swap, (window, slots))| {
            let (swap_blocks, max_swaps) = swap;
            let swap_blocks =
                ByPool { full: swap_blocks, window: swap_blocks / 2, state: swap_blocks % 4 };
            let max_tokens_beside_decodes = 1 + spare as usize * 2;
            let longest = LONGEST.div_ceil(block_size);
            let span = |window| Limits::window_span(window, max_tokens, block_size).min(longest);
            let blocks = ByPool {
                full: longest as u32 + spare,
                window: window.map_or(0, |window| span(window) as u32 + spare * 7 % 13),
                state: slots.map_or(0, |spare| 2 * max_sequences as u32 + spare),
            };
            Limits {
                window,
                kv_pool: CachePool::Full,
                block_size,
                blocks,
                max_sequences,
                max_tokens,
                max_tokens_beside_decodes,
                prefix_cache,
                swap_blocks,
                max_swaps,
            }
        },
    )
}

fn policies() -> impl Strategy<Value = Policy> {
    let order = || prop::sample::select(&ORDERS[..]);
    let weights = (0..4u32, 0..4u32).prop_map(|(prefill, decode)| StageWeights { prefill, decode });
    let (prefills, weights) = (prop::option::of(1..3usize), prop::option::weighted(0.3, weights));
    (prefills, 0..4u32, weights, order(), order()).prop_map(
        |(max_prefills, delay, stage_weights, prefill_order, decode_order)| Policy {
            max_prefills,
            queue_delay: delay * TICK,
            stage_weights,
            prefill_order,
            decode_order,
        },
    )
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
    /// That of the job that was added last.
    tenant: TenantId,
}

impl World {
    fn step(&mut self, now: usize) -> Batch {
        let ready = |id, from| match self.live[&id].picture {
            Some((start, _, takes)) if now < self.live[&id].arrives + takes => start.max(from),
            _ => usize::MAX,
        };
        let mut batch = self.scheduler.schedule(now as u32 * TICK, ready);
        let tokens: usize = batch.chunks.iter().map(|chunk| chunk.positions.len()).sum();
        assert!(tokens <= self.limits.max_tokens);
        assert!(batch.chunks.iter().all(|c| c.positions.end <= ready(c.id, c.positions.start)));
        assert!(self.scheduler.running().len() <= self.limits.max_sequences);
        if self.policy.decode_order == Order::FirstCome {
            assert!(batch.preempted.iter().all(|id| Some(id) != self.live.keys().next()));
        }
        let reads =
            |chunk: &&Chunk| self.scheduler[chunk.id].tokens().len() > chunk.positions.start + 1;
        let prefills = batch.chunks.iter().filter(reads).count();
        assert!(prefills <= self.policy.max_prefills.unwrap_or(usize::MAX));
        self.copy(&mut batch, self.flaky && now.is_multiple_of(3));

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
        assert!(job.reuse || sequence.cached() == 0);
        assert!(chunk.positions.end < job.prompt.len() + job.answer, "it ran past its last token");
        let known = tokens.len();
        tokens.extend(sequence.draft());
        let (positions, tables) = (&chunk.positions, &chunk.tables);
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
        let room = job.prompt.len() + job.answer - self.scheduler[chunk.id].tokens().len();
        if room == 0 {
            self.scheduler.remove(chunk.id);
            self.live.remove(&chunk.id);
        } else if !chosen.is_empty() && !self.overlaps {
            // Mostly right, sometimes not.
            self.scheduler.propose(chunk.id, vec![TokenId(0); job.guesses.min(room - 1)]);
        }
    }

    fn copy(&mut self, batch: &mut Batch, fails: bool) {
        let Limits { blocks, swap_blocks, block_size, max_swaps, .. } = self.limits;
        assert!(batch.swapped_out.len() <= max_swaps);
        for &BlockCopy { pool, from, to } in &batch.copies {
            let (blocks, swap_blocks) = (blocks[pool], swap_blocks[pool]);
            assert!((from.0 < blocks) != (to.0 < blocks) && from.max(to).0 < blocks + swap_blocks);
            let uses =
                batch.copies.iter().filter(|it| it.pool == pool && (it.from == to || it.to == to));
            assert_eq!(uses.count(), 1, "the order of the copies matters");
            for at in 0..block_size {
                let keys = self.slots.get(&(pool, from, at)).filter(|_| !fails);
                self.slots.insert((pool, to, at), keys.copied().unwrap_or(0));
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
            tenant: TenantId::default(),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 6000,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_block_is_leaked_or_wrongly_shared_and_nobody_starves(
        limits in limits(),
        policy in prop_oneof![1 => Just(Policy::default()), 3 => policies()],
        flaky in prop::bool::weighted(0.1),
        overlaps in any::<bool>(),
        jobs in jobs(),
    ) {
        let mut world = World { flaky, overlaps, ..World::under(policy, limits) };
        // Even one at a time, a token a step, they would be done by then. A token that was not
        // chosen costs up to two more steps, and with a state, its whole chunk.
        let deadline = 40 + jobs.len() * (LONGEST + 6) * (1 + usize::from(flaky));
        for now in 0..deadline {
            for job in jobs.iter().filter(|job| job.arrives == now) {
                world.add(job);
            }
            for (id, job) in world.live.clone() {
                match job.leaves {
                    Some((after, _)) if now != job.arrives + after => continue,
                    Some((_, true)) => world.scheduler.discard(id),
                    Some((_, false)) => world.scheduler.remove(id),
                    None => continue,
                }
                world.live.remove(&id);
            }
            let was_busy = !world.in_flight.is_empty();
            let idle = world.step(now).chunks.is_empty() && !was_busy;
            let excused = world.live.is_empty() || now < 40 || flaky && now.is_multiple_of(3);
            prop_assert!(!idle || excused, "it stalled at step {now}");
            if now >= 30 && world.live.is_empty() {
                break;
            }
        }
        prop_assert!(world.live.is_empty(), "{} never finished", world.live.len());
        prop_assert_eq!(world.scheduler.used_blocks(), ByPool::default());
        prop_assert_eq!(world.scheduler.used_swap_blocks(), ByPool::default());
    }
}

const fn full(blocks: u32) -> ByPool<u32> {
    ByPool { full: blocks, window: 0, state: 0 }
}

const ROOMY: Limits = Limits {
    block_size: 4,
    blocks: full(64),
    window: None,
    kv_pool: CachePool::Full,
    max_sequences: 8,
    max_tokens: 16,
    max_tokens_beside_decodes: usize::MAX,
    prefix_cache: true,
    swap_blocks: full(0),
    max_swaps: 0,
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

#[test]
fn a_long_prompt_is_chunked_behind_the_decodes() {
    let mut world = World::new(ROOMY);
    world.add(&plain(vec![1; 3], 9));
    world.add(&plain(vec![2; 35], 2));
    let steps: Vec<_> = (0..4).map(|now| sizes(&world.step(now))).collect();
    assert_eq!(steps, [vec![3, 13], vec![1, 15], vec![1, 7], vec![1, 1]]);
}

#[test]
fn a_step_is_planned_on_promised_tokens_but_never_past_the_last() {
    let mut world = World { overlaps: true, ..World::new(ROOMY) };
    world.add(&plain(vec![1; 3], 4));
    world.add(&plain(vec![2; 20], 2));
    let steps: Vec<_> = (0..5).map(|now| sizes(&world.step(now))).collect();
    assert_eq!(steps, [vec![3, 13], vec![1, 7], vec![1, 1], vec![1], vec![]]);
    assert!(world.live.is_empty());
}

#[test]
fn a_paused_sequence_sits_steps_out_and_keeps_its_place() {
    let mut world = World::new(Limits { max_sequences: 2, ..ROOMY });
    let ids = [1, 2, 3].map(|token| world.add(&plain(vec![token; 3], 9)));
    world.step(0);
    let mut step = |is_paused| {
        world.scheduler.set_paused(ids[0], is_paused);
        world.step(1).chunks.iter().map(|chunk| chunk.id).collect::<Vec<_>>()
    };
    assert_eq!([step(true), step(false)], [&ids[1..2], &ids[..2]]);
}

#[test]
fn prompts_get_fewer_tokens_only_while_somebody_decodes() {
    let mut world = World::new(Limits { max_tokens_beside_decodes: 4, ..ROOMY });
    world.add(&plain(vec![1; 3], 3));
    world.add(&plain(vec![2; 50], 2));
    let steps: Vec<_> = (0..4).map(|now| sizes(&world.step(now))).collect();
    assert_eq!(steps, [vec![3, 13], vec![1, 4], vec![1, 4], vec![16]]);
}

#[test]
fn the_limit_beside_decodes_holds_from_the_first_token() {
    let mut world = World::new(Limits { max_tokens_beside_decodes: 4, ..ROOMY });
    world.add(&plain(vec![1; 3], 2));
    let mut after = |now| {
        world.step(now);
        world.scheduler.prompt_tokens()
    };
    assert_eq!([after(0), after(1)], [4, 16]);
}

#[test]
fn drafts_hold_a_stream_up_no_more_than_prompts_may() {
    let mut world = World::new(Limits { max_tokens_beside_decodes: 4, ..ROOMY });
    let ids = [1, 2].map(|token| world.add(&plain(vec![token; 3], 20)));
    world.step(0);
    ids.into_iter().for_each(|id| world.scheduler.propose(id, vec![TokenId(9); 3]));
    assert_eq!(sizes(&world.step(1)), [1 + 3, 1 + 1]);
}

#[test]
fn equal_prompts_that_arrive_together_are_computed_once() {
    let mut world = World::new(ROOMY);
    let ids = [(); 3].map(|()| world.add(&plain(vec![7; 13], 5)));
    assert_eq!([sizes(&world.step(0)), sizes(&world.step(1))], [vec![13], vec![1, 1, 1]]);
    assert_eq!(ids.map(|id| world.scheduler[id].cached()), [0, 12, 12]);
}

#[test]
fn prompts_share_blocks_only_under_the_same_salt() {
    let mut world = World::new(ROOMY);
    let cached = [None, Some([0; 32]), Some([1; 32]), Some([1; 32]), None].map(|salt| {
        let id = world.add(&Job { salt, ..plain(vec![7; 9], 20) });
        world.step(0);
        world.scheduler[id].cached()
    });
    assert_eq!(cached, [0, 0, 0, 8, 8]);
}

/// Adds a request for `n` answers to each of `prompts` prompts of `length` tokens.
fn add_request(world: &mut World, prompts: u32, n: u32, length: usize) -> Vec<SequenceId> {
    let first = world.live.len() as u32;
    let job = |index| Job { sibling: index > 0, ..plain(vec![first + index / n; length], 30) };
    (0..prompts * n).map(|index| world.add(&Job { priority: 1, ..job(index) })).collect()
}

#[test]
fn a_request_with_many_answers_takes_every_place_only_while_it_is_alone() {
    for order in ORDERS {
        let policy = Policy { prefill_order: order, decode_order: order, ..Policy::default() };
        let mut world = World::under(policy, Limits { blocks: full(200), max_tokens: 64, ..ROOMY });
        add_request(&mut world, 16, 128, 3);
        assert_eq!(world.step(0).chunks.len(), ROOMY.max_sequences);

        let newcomer = world.add(&plain(vec![9999; 40], 30));
        assert_eq!(world.step(1).preempted.len(), 1);
        assert!(world.step(2).chunks.iter().any(|chunk| chunk.id == newcomer), "{order:?}");

        // A second large request gets its share of the other seven places, and then all is still.
        let second = add_request(&mut world, 1, 100, 3);
        let preempted: usize = (3..20).map(|now| world.step(now).preempted.len()).sum();
        let held = world.scheduler.running().filter(|id| second.contains(id)).count();
        assert_eq!((preempted, held), (3, 3), "{order:?}");
    }
}

#[test]
fn a_request_with_many_answers_gives_up_blocks_to_a_newcomer() {
    let mut world = World::new(Limits { blocks: full(40), max_tokens: 200, ..ROOMY });
    add_request(&mut world, 16, 1, 24);
    assert_eq!(world.step(0).chunks.len(), 5);
    let newcomer = world.add(&plain(vec![9999; 60], 2));
    assert_eq!(world.step(1).preempted.len(), 2);
    assert!(world.step(2).chunks.iter().any(|chunk| chunk.id == newcomer));
}

/// Adds `count` separate requests of `tenant`.
fn add_flood(world: &mut World, tenant: u64, count: u32) -> Vec<SequenceId> {
    let first = world.live.len() as u32;
    let job = |index| Job { tenant, priority: 1, ..plain(vec![first + index; 3], 60) };
    (0..count).map(|index| world.add(&job(index))).collect()
}

#[test]
fn a_tenant_takes_every_place_only_while_it_is_alone() {
    for order in ORDERS {
        let policy = Policy { prefill_order: order, decode_order: order, ..Policy::default() };
        let mut world = World::under(policy, Limits { blocks: full(200), max_tokens: 64, ..ROOMY });
        add_flood(&mut world, 1, 200);
        assert_eq!(world.step(0).chunks.len(), ROOMY.max_sequences);

        let newcomer = world.add(&Job { tenant: 2, ..plain(vec![9999; 40], 50) });
        assert_eq!(world.step(1).preempted.len(), 1);
        assert!(world.step(2).chunks.iter().any(|chunk| chunk.id == newcomer), "{order:?}");

        // One request with many answers gets as much as many requests do, and then all is still.
        let job = |index| Job { tenant: 3, sibling: index > 0, ..plain(vec![8888; 3], 50) };
        let third: Vec<_> = (0..100).map(|index| world.add(&job(index))).collect();
        let preempted: usize = (3..30).map(|now| world.step(now).preempted.len()).sum();
        let held = world.scheduler.running().filter(|id| third.contains(id)).count();
        assert_eq!((preempted, held), (3, 3), "{order:?}");
    }
}

#[test]
fn a_tenant_without_a_place_gets_the_first_that_comes_free() {
    let mut world = World::new(Limits { max_sequences: 2, ..ROOMY });
    let [first, _] = [1, 2].map(|tenant| add_flood(&mut world, tenant, 1)[0]);
    add_flood(&mut world, 2, 200);
    let newcomer = add_flood(&mut world, 3, 1)[0];
    assert!((0..5).all(|now| world.step(now).preempted.is_empty()));
    world.scheduler.remove(first);
    assert!(world.step(5).chunks.iter().any(|chunk| chunk.id == newcomer));
}

#[test]
fn a_discarded_sequence_leaves_nothing_in_the_cache() {
    let mut world = World::new(ROOMY);
    let faulty = world.add(&plain(vec![7; 13], 5));
    world.step(0);
    world.scheduler.discard(faulty);
    world.live.remove(&faulty);
    world.add(&plain(vec![7; 13], 5));
    assert_eq!(sizes(&world.step(1)), [13]);
}

#[test]
fn text_does_not_wait_behind_a_queue_of_pictures() {
    let mut world = World::new(Limits { max_sequences: 4, ..ROOMY });
    for token in 0..10 {
        world.add(&Job { picture: Some((0, 0, 100)), ..plain(vec![token; 9], 2) });
    }
    let text = world.add(&plain(vec![77; 5], 2));
    assert_eq!(world.step(0).chunks.iter().map(|chunk| chunk.id).collect::<Vec<_>>(), [text]);
}

#[test]
fn no_stream_of_better_sequences_starves_one() {
    // Two of those that come take all the blocks, and they come faster than they are served.
    let limits =
        Limits { blocks: full(14), max_sequences: 3, swap_blocks: full(12), max_swaps: 1, ..ROOMY };
    for (prefill_order, decode_order) in ORDERS.iter().flat_map(|&a| ORDERS.map(|b| (a, b))) {
        for stage_weights in [None, Some(StageWeights { prefill: 150, decode: 0 })] {
            let policy = Policy { prefill_order, decode_order, stage_weights, ..Policy::default() };
            let mut world = World::under(policy, limits);
            let better = |token| Job { priority: 1, ..plain(vec![token; 12], 10) };
            world.add(&better(1));
            let unlucky = world.add(&plain(vec![0; 36], 20));
            let served = (2..30_000).any(|now| {
                while world.live.len() < 8 {
                    world.add(&better(now));
                }
                world.step(now as usize);
                !world.live.contains_key(&unlucky)
            });
            assert!(served, "{policy:?}");
        }
    }
}

#[test]
fn the_prefill_order_decides_who_starts() {
    let job = |length, priority| Job { priority, ..plain(vec![priority.into(); length], 2) };
    let jobs = [job(100, 5), job(200, 1), job(10, 3), job(40, 4)];
    let expected = [[0, 1, 2, 3], [0, 1, 2, 3], [1, 2, 3, 0], [2, 3, 0, 1]];
    for (prefill_order, expected) in ORDERS.into_iter().zip(expected) {
        let policy = Policy { prefill_order, ..Policy::default() };
        let world = World::under(policy, Limits { max_sequences: 1, ..ROOMY });
        assert_eq!(world.finishing_order(&jobs), expected, "{prefill_order:?}");
    }
}

#[test]
fn an_urgent_prompt_interrupts_the_reading_of_a_long_one() {
    let mut world =
        World::under(Policy { prefill_order: Order::Priority, ..<_>::default() }, ROOMY);
    world.add(&plain(vec![1; 100], 2));
    world.step(0);
    world.add(&Job { priority: 1, ..plain(vec![2; 10], 2) });
    assert_eq!(sizes(&world.step(1)), [10, 6]);
}

#[test]
fn an_urgent_prompt_does_not_wait_for_a_lesser_one_with_its_prefix_or_a_picture() {
    let policy = Policy { prefill_order: Order::Priority, ..Policy::default() };
    let mut world = World::under(policy, ROOMY);
    world.add(&plain(vec![1; 100], 2));
    (2..4).for_each(|t| _ = world.add(&Job { picture: Some((0, 0, 99)), ..plain(vec![t; 9], 2) }));
    world.step(0);
    let urgent =
        world.add(&Job { priority: 1, picture: Some((50, 1, 9)), ..plain(vec![1; 60], 2) });
    assert_eq!(world.step(1).chunks[0].id, urgent);
}

#[test]
fn many_answers_to_one_request_do_not_age_the_queue() {
    let policy = Policy { prefill_order: Order::Priority, ..Policy::default() };
    let mut scheduler = Scheduler::new(Limits { max_sequences: 1, ..ROOMY }, policy);
    let mut add = |priority, sibling| {
        let prompt = Prompt { tokens: vec![TokenId(0)], priority, sibling, ..Prompt::default() };
        scheduler.add(prompt, Duration::ZERO)
    };
    (0..2000).for_each(|answer| _ = add(5, answer > 0));
    let urgent = add(1, false);
    assert_eq!(scheduler.schedule(Duration::ZERO, |_, _| usize::MAX).chunks[0].id, urgent);
}

#[test]
fn the_decode_order_decides_who_is_preempted() {
    for (decode_order, victim) in ORDERS.into_iter().zip([2, 2, 1, 0]) {
        let policy = Policy { decode_order, ..Policy::default() };
        let mut world = World::under(policy, Limits { blocks: full(24), ..ROOMY });
        let job = |priority| Job { priority, ..plain(vec![priority.into(); 4], 90) };
        let first = world.add(&job(1));
        (0..40).for_each(|now| drop(world.step(now)));
        let ids = [first, world.add(&job(5)), world.add(&job(2))];
        assert_eq!(world.until_preemption(40).preempted, [ids[victim]], "{decode_order:?}");
    }
}

#[test]
fn the_preempted_last_order_spares_those_never_preempted() {
    for (decode_order, victim) in [(Order::FirstCome, 1), (Order::PreemptedLast, 0)] {
        let policy = Policy { decode_order, ..Policy::default() };
        let mut world = World::under(policy, Limits { blocks: full(16), ..ROOMY });
        let first = world.add(&plain(vec![1; 4], 50));
        let second = world.add(&plain(vec![2; 4], 50));
        assert_eq!(world.until_preemption(0).preempted, [second]);
        world.scheduler.remove(first);
        world.live.remove(&first);
        let ids = [second, world.add(&plain(vec![3; 4], 50))];
        assert_eq!(world.until_preemption(100).preempted, [ids[victim]], "{decode_order:?}");
    }
}

#[test]
fn a_step_reads_no_more_prompts_than_it_may() {
    let mut world = World::under(Policy { max_prefills: Some(2), ..Policy::default() }, ROOMY);
    (0..5).for_each(|token| _ = world.add(&plain(vec![token; 3], 9)));
    let steps: Vec<_> = (0..3).map(|now| sizes(&world.step(now))).collect();
    assert_eq!(steps, [vec![3, 3], vec![1, 1, 3, 3], vec![1, 1, 1, 1, 3]]);
}

#[test]
fn the_queue_gathers_until_the_delay_ends_or_enough_have_come() {
    let policy = Policy { queue_delay: 5 * TICK, max_prefills: Some(3), ..Policy::default() };
    for (arrivals, start) in [(&[2, 4][..], 7), (&[2, 3, 4], 4)] {
        let mut world = World::under(policy, ROOMY);
        for now in 2..=start {
            if arrivals.contains(&now) {
                world.add(&Job { arrives: now, ..plain(vec![now as u32; 3], 9) });
            }
            let batch = world.step(now);
            let expected = if now < start { (0, Some(7 * TICK)) } else { (arrivals.len(), None) };
            assert_eq!((batch.chunks.len(), batch.held_until), expected);
        }
    }
}

#[test]
fn stage_weights_put_off_a_prefill_as_mindie_does() {
    let stage_weights = Some(StageWeights { prefill: 150, decode: 50 });
    let limits = Limits { blocks: full(2000), max_sequences: 200, max_tokens: 500, ..ROOMY };
    let mut world = World::under(Policy { stage_weights, ..Policy::default() }, limits);
    (0..120).for_each(|token| _ = world.add(&plain(vec![token], 30)));
    assert_eq!(world.step(0).chunks.len(), 120);
    for round in 0..2 {
        // Each step wastes 80 places at 50, and a prefill would hold up 120 at 150.
        world.add(&plain(vec![7; 3], 1));
        let steps: Vec<_> = (1..6).map(|now| world.step(5 * round + now).chunks.len()).collect();
        assert_eq!(steps, [120, 120, 120, 120, 121]);
    }
}

#[test]
fn victims_are_swapped_up_to_the_count_and_the_space() {
    for (swap_blocks, max_swaps, swapped) in [(64, 0, 0), (64, 1, 1), (64, 8, 2), (5, 8, 1)] {
        let limits = Limits {
            blocks: full(32),
            max_tokens: 64,
            swap_blocks: full(swap_blocks),
            max_swaps,
            ..ROOMY
        };
        let mut world = World::new(Limits { prefix_cache: false, ..limits });
        // All eight need a fifth block in the same step.
        (0..8).for_each(|token| _ = world.add(&plain(vec![token; 4], 16)));
        let batch = world.until_preemption(0);
        assert_eq!((batch.preempted.len(), batch.swapped_out.len()), (2, swapped));
        assert_eq!(world.scheduler.swapped().count(), swapped);
        let later = (20..100).flat_map(|now| sizes(&world.step(now)));
        assert_eq!(later.filter(|&size| size > 1).count(), 2 - swapped, "those computed again");
        assert!(world.live.is_empty());
    }
}

/// With a window of 8, and with a state.
const WINDOWED: Limits =
    Limits { blocks: ByPool { full: 64, window: 40, state: 0 }, window: Some(8), ..ROOMY };
const RECURRENT: Limits = Limits { blocks: ByPool { full: 64, window: 0, state: 24 }, ..ROOMY };

impl World {
    /// Runs `prompts` together to their ends. Returns how many tokens of each were cached.
    fn serve(&mut self, prompts: &[Vec<u32>], answer: usize) -> Vec<usize> {
        let ids: Vec<_> = prompts.iter().map(|it| self.add(&plain(it.clone(), answer))).collect();
        let mut cached = vec![0; ids.len()];
        while !self.live.is_empty() {
            self.step(0);
            for (id, cached) in
                ids.iter().zip(&mut cached).filter(|it| self.live.contains_key(it.0))
            {
                *cached = self.scheduler[*id].cached();
            }
        }
        cached
    }
}

#[test]
fn a_long_sequence_holds_only_its_window_and_the_steps_ahead() {
    let mut world = World { overlaps: true, ..World::new(WINDOWED) };
    let id = world.add(&plain(vec![1; 200], 30));
    let held: Vec<_> = (0..30)
        .map(|now| (sizes(&world.step(now)), world.scheduler.used_blocks().window))
        .collect();
    assert!(held[..12].iter().all(|(sizes, blocks)| *sizes == [16] && *blocks <= 11), "{held:?}");
    assert!(held[15..].iter().all(|(sizes, blocks)| *sizes == [1] && *blocks <= 4), "{held:?}");
    assert!(world.scheduler[id].blocks().full.len() > 50);
}

#[test]
fn two_slots_are_enough_for_two_steps_in_flight() {
    let blocks = ByPool { state: 4, ..RECURRENT.blocks };
    let limits = Limits { blocks, max_sequences: 2, prefix_cache: false, ..RECURRENT };
    let mut world = World { overlaps: true, ..World::new(limits) };
    (1..3).for_each(|token| _ = world.add(&plain(vec![token; 3], 20)));
    world.step(0);
    assert!((1..19).all(|now| sizes(&world.step(now)) == [1, 1]));
}

#[test]
fn a_follow_up_turn_hits_with_a_window_or_a_state() {
    let answer = (21..32).map(|position| u32::from(position % 5 == 0));
    for (limits, overlaps) in [(WINDOWED, false), (RECURRENT, false), (RECURRENT, true)] {
        let mut world = World { overlaps, ..World::new(limits) };
        world.serve(&[vec![7; 21]], 11);
        let continued = vec![7; 21].into_iter().chain(answer.clone()).chain([9; 5]).collect();
        let rewritten = [vec![7; 15], vec![9; 20]].concat();
        assert_eq!(world.serve(&[continued, vec![7; 21], rewritten], 3), [28, 20, 12]);
    }
}

#[test]
fn a_shared_system_prompt_is_computed_twice_with_a_state_and_once_with_a_window() {
    let prompts: Vec<_> = (0..5).map(|token| [vec![7; 24], vec![token; 14]].concat()).collect();
    assert_eq!(World::new(WINDOWED).serve(&prompts, 3), [0, 24, 24, 24, 24]);
    assert_eq!(World::new(RECURRENT).serve(&prompts, 3), [0, 0, 24, 24, 24]);
    assert_eq!(World::new(RECURRENT).serve(&vec![prompts[0].clone(); 3], 3), [0, 36, 36]);
}

#[test]
fn a_long_answer_does_not_push_other_snapshots_out() {
    let mut world = World::new(RECURRENT);
    world.serve(&[vec![7; 21]], 2);
    world.serve(&[vec![8; 3]], 200);
    assert_eq!(world.serve(&[vec![7; 21]], 2), [20]);
}

#[test]
fn a_discarded_sequence_leaves_no_window_or_snapshot() {
    let blocks = ByPool { state: 24, ..WINDOWED.blocks };
    for limits in [WINDOWED, RECURRENT, Limits { blocks, ..WINDOWED }] {
        let mut world = World::new(Limits { max_tokens: 64, ..limits });
        let faulty = world.add(&plain(vec![7; 21], 5));
        world.step(0);
        // Whoever reads any of this fails.
        world.slots.values_mut().for_each(|keys| *keys = 0);
        world.scheduler.discard(faulty);
        world.live.remove(&faulty);
        world.serve(&[vec![7; 60]], 2);
        assert_eq!(world.serve(&[vec![7; 21]], 2).len(), 1);
    }
}

#[test]
fn a_full_batch_of_answers_evicts_no_snapshot_of_a_prompt() {
    let prompts: Vec<_> = (1..=8).map(|token| vec![token + 10; 7]).collect();
    for overlaps in [false, true] {
        let limits = Limits {
            blocks: ByPool { full: 200, ..RECURRENT.blocks },
            max_tokens: 64,
            ..RECURRENT
        };
        let mut world = World { overlaps, ..World::new(limits) };
        world.serve(&prompts, 40);
        assert_eq!(world.serve(&prompts, 3), [4; 8], "{overlaps}");
    }
}

#[test]
fn a_long_prompt_evicts_no_last_window_and_a_shared_prefix_still_comes_to_hit() {
    let blocks = ByPool { full: 900, window: 30, state: 0 };
    let mut world = World::new(Limits { blocks, ..WINDOWED });
    world.serve(&[vec![7; 41]], 2);
    world.serve(&[vec![8; 600]], 2);
    assert_eq!(world.serve(&[vec![7; 41]], 2), [40]);
    let mut ask = |token| world.serve(&[[vec![9; 100], vec![token; 300]].concat()], 2)[0];
    assert_eq!([1, 2, 3].map(&mut ask), [0, 0, 100]);
}

/// Each of the long prompts will need a whole span of its own, once it has left the shared window.
#[test]
fn a_prompt_that_shares_a_window_starts_only_if_it_can_slide_past_it() {
    let blocks = ByPool { full: 900, window: 0, state: 0 };
    for window in 31..70 {
        let limits = Limits { blocks: ByPool { window, ..blocks }, window: Some(40), ..WINDOWED };
        let mut world = World::new(limits);
        let first = world.add(&plain(vec![7; 41], 2));
        (0..3).for_each(|now| drop(world.step(now)));
        world.scheduler.set_paused(first, true);
        (1..4).for_each(|token| _ = world.add(&plain([vec![7; 40], vec![token; 200]].concat(), 1)));
        assert!((0..60).all(|now| world.step(now).preempted.is_empty()), "{window} blocks");
        assert_eq!(world.live.len(), 1, "{window} blocks");
    }
}
