//! A simulated store behind the prefix cache, whose loads take time and sometimes break off.

use jumar_scheduler::Load;

use crate::*;

/// What a block holds at each position: the model's keys, and a drafter's.
type Contents = Vec<(Option<u64>, Option<u64>)>;

#[derive(Default)]
pub struct Store {
    blocks: HashMap<(CachePool, [u8; 32]), Contents>,
    /// Each with the step at which it ends.
    loads: BTreeMap<SequenceId, (Load, usize)>,
}

impl World {
    pub fn look_in_store(&mut self, id: SequenceId) {
        if let Some(store) = &self.store {
            self.scheduler
                .look_in_store(id, |pool, hash| store.blocks.contains_key(&(pool, *hash)));
        }
    }

    pub fn is_loading(&self) -> bool {
        self.scheduler.running().any(|id| self.scheduler[id].is_loading())
    }

    pub fn begin_loads(&mut self, batch: &mut Batch, now: usize) {
        let Some(store) = &mut self.store else { return assert!(batch.loads.is_empty()) };
        store.loads.extend(batch.loads.drain(..).map(|load| (load.id, (load, now + 1 + now % 3))));
    }

    pub fn finish_loads(&mut self, now: usize) {
        let Some(store) = &mut self.store else { return };
        store.loads.retain(|id, _| self.live.contains_key(id) && self.scheduler[*id].is_loading());
        let ended = Vec::from_iter(store.loads.extract_if(.., |_, (_, end)| *end <= now));
        for (id, (Load { blocks, .. }, _)) in ended {
            let most = if now.is_multiple_of(5) { blocks.len() / 2 } else { blocks.len() };
            let found = |(key, block): &(jumar_scheduler::BlockKey, BlockId)| {
                Some((key.pool, *block, store.blocks.get(&(key.pool, key.hash))?))
            };
            let arrived = Vec::from_iter(blocks[..most].iter().map_while(found));
            for &(pool, block, contents) in &arrived {
                for (at, (keys, drafted)) in contents.iter().enumerate() {
                    self.slots.extend(keys.map(|keys| ((pool, block, at), keys)));
                    self.drafted.extend(drafted.map(|keys| ((block, at), keys)));
                }
            }
            self.scheduler.finish_load(id, arrived.len());
        }
    }

    pub fn save(&mut self, id: SequenceId, is_ending: bool) {
        let Some(store) = &mut self.store else { return };
        for key in self.scheduler.worth_storing(id, is_ending) {
            let Some(block) = self.scheduler.find_block(&key) else { continue };
            let at = |at| {
                let drafted =
                    self.drafted.get(&(block, at)).filter(|_| key.pool == CachePool::Full);
                (self.slots.get(&(key.pool, block, at)).copied(), drafted.copied())
            };
            store
                .blocks
                .insert((key.pool, key.hash), (0..self.limits.block_size).map(at).collect());
        }
    }

    /// Runs the `jobs` to their ends, and returns how many tokens of each were not computed.
    fn hits(&mut self, jobs: &[Job], from: usize) -> Vec<usize> {
        let ids = Vec::from_iter(jobs.iter().map(|job| self.add(job)));
        let mut hits = vec![0; ids.len()];
        for now in from..from + 100 {
            self.step(now);
            for (hit, id) in hits.iter_mut().zip(&ids).filter(|it| self.live.contains_key(it.1)) {
                *hit = self.scheduler[*id].cached();
            }
        }
        assert!(self.live.is_empty());
        hits
    }
}

#[test]
fn a_new_scheduler_takes_a_prompt_from_the_store_in_every_pool() {
    let job = plain((0..42).collect(), 3);
    for (window, state) in [(None, 0), (Some(8), 0), (None, 24), (Some(8), 24)] {
        let blocks = ByPool { full: 64, window: window.map_or(0, |_| 40), state };
        let limits = Limits { blocks, window, ..ROOMY };
        let mut first = World { store: Some(Store::default()), ..World::new(limits) };
        assert_eq!(first.hits(std::slice::from_ref(&job), 0), [0]);

        // The second of these waits for the first one's load, and then hits the prefix cache.
        let mut second = World { store: first.store, ..World::new(limits) };
        assert_eq!(second.hits(&[job.clone(), job.clone()], 0), [40, 40]);

        // This load ends at step 5, and so breaks off. What has arrived is still a hit.
        let mut third = World { store: second.store, ..World::new(limits) };
        let kept = if window.is_none() && state == 0 { 20 } else { 0 };
        assert_eq!(third.hits(std::slice::from_ref(&job), 2), [kept]);
    }
}
