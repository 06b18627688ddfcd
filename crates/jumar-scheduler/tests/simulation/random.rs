//! Random jobs under random limits and policies.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::*;

const LONGEST: usize = 40;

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
                groups: 1 + (spare as usize + block_size) % 4 / 2 * (1 + max_sequences % 2),
                kv_pool: CachePool::Full,
                block_size,
                blocks,
                max_sequences,
                max_tokens,
                max_step_tokens: max_tokens + spare as usize % 3 * max_tokens / 2,
                max_tokens_beside_decodes,
                prefix_cache,
                swap_blocks,
                max_swaps,
                lookahead: Lookahead { hashed: spare as usize % 2, slots: max_tokens % 3 * 2 },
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
        has_store in prop::bool::weighted(0.3),
    ) {
        let store = (has_store && limits.prefix_cache).then(tiers::Store::default);
        let mut world = World { flaky, overlaps, store, ..World::under(policy, limits) };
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
            let idle = world.step(now).chunks.is_empty() && !was_busy && !world.is_loading();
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
