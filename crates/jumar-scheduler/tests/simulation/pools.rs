//! Sliding windows and recurrent state.

use crate::*;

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
fn a_long_shared_prefix_hits_for_at_least_half_on_its_second_use() {
    for (max_tokens, overlaps) in [(16, false), (100, true), (2000, false)] {
        let blocks = ByPool { full: 900, ..RECURRENT.blocks };
        let mut world =
            World { overlaps, ..World::new(Limits { blocks, max_tokens, ..RECURRENT }) };
        // Earlier prompts have filled the pool with lasting snapshots.
        (100..130).for_each(|token| drop(world.serve(&[vec![token; 9]], 1)));
        let mut ask = |token| world.serve(&[[vec![9; 700], vec![token; 300]].concat()], 3)[0];
        assert_eq!([1, 2, 3].map(&mut ask), [0, 512, 700], "steps of {max_tokens}");
    }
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
