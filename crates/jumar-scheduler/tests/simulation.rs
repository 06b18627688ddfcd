//! The scheduler against a simulated cache, in which every slot remembers what was written to it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use jumar_scheduler::{Batch, Limits, Mark, Prompt, Scheduler, SequenceId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const LONGEST: usize = 40;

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
            Job { arrives, prompt, picture, answer, guesses: arrives % 4 * 2, reuse, leaves }
        });
    prop::collection::vec(job, 1..14)
}

fn limits() -> impl Strategy<Value = Limits> {
    (1..9usize, 0..24u32, 1..7usize, 1..30usize, prop::bool::weighted(0.8)).prop_map(
        |(block_size, spare, max_sequences, max_tokens, prefix_cache)| {
            let blocks = LONGEST.div_ceil(block_size) as u32 + spare;
            Limits { block_size, blocks, max_sequences, max_tokens, prefix_cache }
        },
    )
}

impl Job {
    fn mark(&self) -> Option<Mark> {
        let (start, which, _) = self.picture?;
        Some(Mark { positions: start..self.prompt.len().min(start + 3), digest: [which; 32] })
    }

    /// Stands for the keys at the last of `tokens`: it depends on all that they would.
    fn keys(&self, tokens: &[u32]) -> u64 {
        let mut hasher = DefaultHasher::new();
        let seen = self.mark().filter(|mark| mark.positions.start < tokens.len());
        (tokens, seen.map(|mark| (mark.positions.start, mark.digest))).hash(&mut hasher);
        hasher.finish()
    }
}

struct World {
    limits: Limits,
    scheduler: Scheduler,
    live: BTreeMap<SequenceId, Job>,
    slots: HashMap<(u32, usize), u64>,
}

impl World {
    fn step(&mut self, now: usize) -> Batch {
        let ready = |id, from| match self.live[&id].picture {
            Some((start, _, takes)) if now < self.live[&id].arrives + takes => start.max(from),
            _ => usize::MAX,
        };
        let batch = self.scheduler.schedule(ready);
        let tokens: usize = batch.chunks.iter().map(|chunk| chunk.positions.len()).sum();
        assert!(tokens <= self.limits.max_tokens);
        assert!(batch.chunks.iter().all(|c| c.positions.end <= ready(c.id, c.positions.start)));
        assert!(self.scheduler.running().len() <= self.limits.max_sequences);
        assert!(batch.preempted.iter().all(|id| Some(id) != self.live.keys().next()));

        let size = self.limits.block_size;
        let held: Vec<u32> =
            self.scheduler.running().flat_map(|id| self.scheduler[id].blocks().to_vec()).collect();
        assert_eq!(held.iter().collect::<BTreeSet<_>>().len(), self.scheduler.used_blocks());
        for chunk in &batch.chunks {
            let (sequence, job) = (&self.scheduler[chunk.id], &self.live[&chunk.id]);
            assert_eq!(chunk.positions.start, sequence.computed());
            assert!(job.reuse || sequence.cached() == 0);
            for at in 0..chunk.positions.end {
                let slot = (sequence.blocks()[at / size], at % size);
                let keys = job.keys(&[sequence.tokens(), sequence.draft()].concat()[..=at]);
                if chunk.positions.contains(&at) {
                    let holders = held.iter().filter(|&&block| block == slot.0).count();
                    assert_eq!(holders, 1, "a shared block was written");
                    self.slots.insert(slot, keys);
                }
                assert_eq!(self.slots.get(&slot), Some(&keys), "another's keys were read");
            }
        }
        for chunk in &batch.chunks {
            let (sequence, job) = (&self.scheduler[chunk.id], &self.live[&chunk.id]);
            let (known, last) = (sequence.tokens().len(), job.prompt.len() + job.answer);
            let mut chosen = Vec::new();
            for position in known..=chunk.positions.end {
                chosen.push((position % 5 == 0).into());
                if !sequence.draft().starts_with(&chosen) {
                    break;
                }
            }
            self.scheduler.advance(chunk, &chosen);
            let room = last - known - chosen.len();
            if room == 0 {
                self.scheduler.remove(chunk.id);
                self.live.remove(&chunk.id);
            } else if !chosen.is_empty() {
                // Mostly right, sometimes not.
                self.scheduler.propose(chunk.id, vec![0; job.guesses.min(room - 1)]);
            }
        }
        batch
    }

    fn add(&mut self, job: &Job) -> SequenceId {
        let marks = job.mark().into_iter().collect();
        let id = self.scheduler.add(Prompt {
            tokens: job.prompt.clone(),
            marks,
            reuse: job.reuse,
            priority: 5,
        });
        self.live.insert(id, job.clone());
        id
    }

    fn new(limits: Limits) -> Self {
        let scheduler = Scheduler::new(limits);
        Self { limits, scheduler, live: BTreeMap::new(), slots: HashMap::new() }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_block_is_leaked_or_wrongly_shared_and_nobody_starves(limits in limits(), jobs in jobs()) {
        let mut world = World::new(limits);
        // Even one at a time, a token a step, they would be done by then.
        let deadline = 40 + jobs.len() * (LONGEST + 6);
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
            let idle = world.step(now).chunks.is_empty();
            prop_assert!(!idle || world.live.is_empty() || now < 40, "it stalled at step {now}");
        }
        prop_assert!(world.live.is_empty(), "{} never finished", world.live.len());
        prop_assert_eq!(world.scheduler.used_blocks(), 0);
    }
}

const ROOMY: Limits =
    Limits { block_size: 4, blocks: 64, max_sequences: 8, max_tokens: 16, prefix_cache: true };

fn plain(prompt: Vec<u32>, answer: usize) -> Job {
    Job { arrives: 0, prompt, picture: None, answer, guesses: 0, reuse: true, leaves: None }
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
fn equal_prompts_that_arrive_together_are_computed_once() {
    let mut world = World::new(ROOMY);
    let ids = [(); 3].map(|()| world.add(&plain(vec![7; 13], 5)));
    assert_eq!([sizes(&world.step(0)), sizes(&world.step(1))], [vec![13], vec![1, 1, 1]]);
    assert_eq!(ids.map(|id| world.scheduler[id].cached()), [0, 12, 12]);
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
