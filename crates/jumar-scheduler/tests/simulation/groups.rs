//! Groups of ranks that each have their own cache, and run in lock step.

use crate::*;

const PAIR: Limits = Limits { groups: 2, ..ROOMY };

#[test]
fn groups_share_the_sequences_evenly_but_keep_a_prefix_together() {
    let mut world = World::new(Limits { max_sequences: 4, max_tokens: 64, ..PAIR });
    let mut start = |token: u32, now: usize| {
        let id = world.add(&plain(vec![token; 9], 30));
        world.step(now);
        (world.group(id), world.scheduler[id].cached())
    };
    let (first, _) = start(1, 0);
    let other = 1 - first;
    // The same prompt may lead by one sequence, and then spills over.
    assert_eq!([start(1, 1), start(1, 2), start(2, 3)], [(first, 8), (other, 0), (other, 0)]);
}

#[test]
fn each_group_has_its_own_places_and_slots_for_only_those() {
    let blocks = ByPool { state: 4, ..full(64) };
    let mut world = World::new(Limits { groups: 3, max_sequences: 2, blocks, ..ROOMY });
    (0..9).for_each(|token| _ = world.add(&plain(vec![token; 3], 20)));
    assert!((0..20).all(|now| world.step(now).chunks.len() == 6));
}

#[test]
fn groups_read_long_prompts_side_by_side() {
    let read = |max_step_tokens, prompts: &[usize]| {
        let blocks = ByPool { state: 16, ..full(64) };
        let mut world = World::new(Limits { groups: 3, max_step_tokens, blocks, ..ROOMY });
        (0..).zip(prompts).for_each(|(token, &len)| _ = world.add(&plain(vec![token; len], 1)));
        let first = sizes(&world.step(0));
        (1..60).for_each(|now| drop(world.step(now)));
        assert!(world.live.is_empty());
        first
    };
    assert_eq!(read(48, &[100; 4]), [16; 3]);
    // A step that is too small for that is shared evenly by those that have a use for it.
    assert_eq!(read(24, &[100; 4]), [8; 3]);
    assert_eq!(read(24, &[100, 2, 100]), [11, 2, 11]);
    assert_eq!(read(24, &[100]), [16]);
}

#[test]
fn a_prompt_passes_a_group_that_is_reading_unless_its_prefix_is_worth_the_wait() {
    let mut world = World::new(Limits { blocks: full(200), ..PAIR });
    let cached = world.add(&plain(vec![1; 200], 9));
    (0..14).for_each(|now| drop(world.step(now)));
    let home = world.group(cached);
    world.scheduler.remove(cached);
    world.live.clear();

    let going_on = |token, len| plain([vec![1; 200], vec![token; len]].concat(), 9);
    let [long, patient, other] =
        [going_on(2, 40), going_on(3, 2), plain(vec![4; 9], 9)].map(|job| world.add(&job));
    assert_eq!(Vec::from_iter(world.step(14).chunks.iter().map(|it| it.id)), [long, other]);
    (15..18).for_each(|now| drop(world.step(now)));
    assert_eq!([long, patient, other].map(|id| world.group(id)), [home, home, 1 - home]);
}

#[test]
fn a_swapped_sequence_holds_up_only_its_own_group() {
    let swap_blocks = full(40);
    let mut world =
        World::new(Limits { blocks: full(20), max_tokens: 99, swap_blocks, max_swaps: 1, ..PAIR });
    // The second shares a block with the first, which draws it to the same group.
    let [first, second] = [1, 2].map(|token| {
        let id = world.add(&plain([vec![9; 4], vec![token; 28]].concat(), 45));
        world.step(0);
        id
    });
    let home = world.group(first);
    assert_eq!(world.until_preemption(1).swapped_out, [second]);

    let later = [5, 6, 7].map(|token| world.add(&plain(vec![token; 4], 9)));
    world.step(20);
    assert_eq!(later.map(|id| world.group(id)), [1 - home; 3]);
    assert_eq!(Vec::from_iter(world.scheduler.swapped()), [second]);
    (21..120).for_each(|now| drop(world.step(now)));
    assert!(world.live.is_empty());
}

#[test]
fn fair_shares_make_room_in_one_group() {
    let mut world = World::new(Limits { groups: 4, blocks: full(40), max_tokens: 999, ..ROOMY });
    let flood = |token| Job { tenant: 1, ..plain(vec![token; 21], 30) };
    (0..20).for_each(|token| _ = world.add(&flood(token)));
    world.step(0);
    let homes = BTreeMap::from_iter(world.scheduler.running().map(|id| (id, world.group(id))));

    // Each group has ten blocks free, and a victim gives six.
    let newcomer = world.add(&Job { tenant: 2, ..plain(vec![99; 72], 3) });
    let victims = world.step(1).preempted;
    world.step(2);
    assert_eq!(Vec::from_iter(victims.iter().map(|id| homes[id])), [world.group(newcomer); 2]);
}
