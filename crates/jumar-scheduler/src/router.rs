//! Which replica a request goes to: the one that holds most of its prompt, unless that one is busy.

use std::cmp::Reverse;
use std::time::Duration;

use crate::blocks::{BlockHash, BlockPool, Retention};
use crate::{Limits, Prompt, Sequence};

/// Routes requests by prefix and load. It never asks the replicas what they hold: it simulates each
/// one's KV cache with the block hashes of the prompts sent there. So it may expect a prefix that
/// has been evicted, or whose window blocks or snapshot are gone.
pub struct Router {
    limits: Limits,
    replicas: Vec<Replica>,
    routed: u64,
}

struct Replica {
    cache: BlockPool,
    last_chosen: u64,
}

impl Router {
    /// A router over `replicas` schedulers, each with these limits.
    pub fn new(limits: Limits, replicas: usize) -> Self {
        let replica = |_| Replica {
            cache: BlockPool::new(0, limits.in_all(limits.blocks)[limits.kv_pool]),
            last_chosen: 0,
        };
        Self { limits, replicas: (0..replicas).map(replica).collect(), routed: 0 }
    }

    /// Chooses a replica, given how many unfinished sequences each has. One that cannot serve has
    /// `None`, and if that is all of them, so is the answer.
    pub fn route(&mut self, prompt: Prompt, loads: &[Option<usize>]) -> Option<usize> {
        let (Limits { block_size, prefix_cache, .. }, places) = (self.limits, self.limits.places());
        let mut sequence = Sequence::new(prompt, Duration::ZERO, 0);
        if prefix_cache {
            sequence.extend_hashes(&self.limits);
        }
        let (wanted, least) = (sequence.reusable(block_size), *loads.iter().flatten().min()?);

        let merit = |(index, (replica, load)): (usize, (&Replica, &Option<usize>))| {
            let (load, hits) = ((*load)?, replica.hits(wanted));
            let lead = lead(hits, wanted.len(), places);
            let is_fair = load == least || (load <= least + lead && load < places);
            is_fair.then_some((Reverse(hits), load, replica.last_chosen, index))
        };
        let (.., chosen) = self.replicas.iter().zip(loads).enumerate().filter_map(merit).min()?;
        self.routed += 1;
        self.replicas[chosen].last_chosen = self.routed;
        self.replicas[chosen].remember(&sequence.hashes);
        Some(chosen)
    }
}

/// How many more sequences than the least loaded a cache may have, and still be chosen for its `hits`
/// among the `wanted` blocks. A whole prompt is worth a quarter of the `places`, and never a wait for
/// one. So a hot prefix spills over, and is then held by the next cache too.
pub(crate) fn lead(hits: usize, wanted: usize, places: usize) -> usize {
    (hits * places).div_ceil(4 * wanted.max(1))
}

impl Replica {
    fn hits(&self, hashes: &[BlockHash]) -> usize {
        hashes.iter().map_while(|hash| self.cache.find(hash)).count()
    }

    fn remember(&mut self, hashes: &[BlockHash]) {
        let cache = &mut self.cache;
        let hold = |hash: &BlockHash| match cache.find(hash) {
            Some(block) => Some(block).inspect(|&block| cache.share(block)),
            None => cache.take().inspect(|&block| cache.publish(block, *hash, Retention::Lasting)),
        };
        let blocks: Vec<_> = hashes.iter().map_while(hold).collect();
        cache.release(&blocks);
    }
}

#[cfg(test)]
mod tests {
    use jumar_graph::{ByPool, CachePool, TokenId};

    use super::*;

    const LIMITS: Limits = Limits {
        block_size: 4,
        blocks: ByPool { full: 32, window: 0, state: 0 },
        groups: 1,
        window: None,
        kv_pool: CachePool::Full,
        max_sequences: 16,
        max_tokens: 64,
        max_step_tokens: usize::MAX,
        max_tokens_beside_decodes: 64,
        prefix_cache: true,
        swap_blocks: ByPool { full: 0, window: 0, state: 0 },
        max_swaps: 0,
        lookahead: crate::Lookahead { hashed: 0, slots: 0 },
    };

    /// Routes a prompt that is made of runs of a token.
    fn route(router: &mut Router, runs: &[(u32, usize)], loads: [usize; 3]) -> usize {
        let tokens = runs.iter().flat_map(|&(token, count)| vec![TokenId(token); count]).collect();
        router.route(Prompt { tokens, reuse: true, ..Prompt::default() }, &loads.map(Some)).unwrap()
    }

    #[test]
    fn the_longest_prefix_wins_and_then_the_least_load() {
        let router = &mut Router::new(LIMITS, 3);
        assert_eq!([1, 2, 3].map(|token| route(router, &[(token, 16)], [0; 3])), [0, 1, 2]);
        assert_eq!(route(router, &[(2, 16), (9, 5)], [0, 2, 0]), 1);
        assert_eq!(route(router, &[(7, 16)], [2, 3, 1]), 2);
        assert_eq!(route(router, &[(2, 8), (8, 5)], [0, 9, 9]), 0);
        assert_eq!(route(router, &[(2, 16), (6, 5)], [0, 1, 0]), 1);
    }

    #[test]
    fn a_hot_prefix_spreads_over_all_the_replicas() {
        let (router, mut loads) = (&mut Router::new(LIMITS, 3), [0; 3]);
        for question in 0..30 {
            loads[route(router, &[(1, 40), (question, 2)], loads)] += 1;
            assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 5, "{loads:?}");
        }
        assert_eq!(loads, [10; 3]);
    }

    #[test]
    fn a_prefix_is_not_worth_waiting_for_a_place_and_is_forgotten_in_time() {
        let router = &mut Router::new(LIMITS, 3);
        assert_eq!(route(router, &[(1, 17)], [0, 1, 1]), 0);
        assert_eq!(route(router, &[(1, 17)], [16, 15, 16]), 1);
        assert_eq!(route(router, &[(2, 128)], [0, 1, 1]), 0);
        assert_eq!(route(router, &[(1, 17)], [0, 1, 1]), 1);
    }

    #[test]
    fn a_prefix_draws_only_prompts_with_its_salt() {
        let mut router = Router::new(LIMITS, 2);
        let mut route = |salt, loads: [usize; 2]| {
            let prompt =
                Prompt { tokens: vec![TokenId(1); 17], reuse: true, salt, ..Prompt::default() };
            router.route(prompt, &loads.map(Some)).unwrap()
        };
        assert_eq!(route(Some([1; 32]), [0, 1]), 0);
        assert_eq!([Some([1; 32]), Some([2; 32]), None].map(|salt| route(salt, [1, 0])), [0, 1, 1]);
    }

    #[test]
    fn a_replica_that_cannot_serve_is_passed_over() {
        let prompt = Prompt { tokens: vec![TokenId(1); 9], reuse: true, ..Prompt::default() };
        let mut router = Router::new(LIMITS, 2);
        let loads = [[Some(0), Some(0)], [None, Some(99)], [None, None]];
        assert_eq!(
            loads.map(|loads| router.route(prompt.clone(), &loads)),
            [Some(0), Some(1), None]
        );
    }
}
