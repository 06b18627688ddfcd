//! What goes into a step, and what the prefix cache spares it.

use crate::*;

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
fn the_steps_in_a_pipeline_share_the_decodes_and_read_one_prompt_together() {
    let mut world = World::new(ROOMY);
    (0..5).for_each(|first| _ = world.add(&plain(vec![first], 20)));
    world.step(0);
    world.scheduler.set_stages(3);
    let plan = |world: &mut World| world.scheduler.schedule(TICK, |_, _| usize::MAX);
    let mut in_flight = [(); 3].map(|()| plan(&mut world));
    assert_eq!(in_flight.each_ref().map(|batch| batch.chunks.len()), [2, 2, 1]);
    assert!(plan(&mut world).chunks.is_empty());
    for turn in (0..3).cycle().take(9) {
        let ids = |batch: &Batch| Vec::from_iter(batch.chunks.iter().map(|chunk| chunk.id));
        in_flight[turn].chunks.iter().for_each(|it| world.scheduler.advance(it, &[TokenId(0)]));
        let next = plan(&mut world);
        assert_eq!(ids(&next), ids(&in_flight[turn]));
        in_flight[turn] = next;
    }

    for (state, expected) in [(0, [&[16][..], &[16], &[8], &[]]), (16, [&[16], &[], &[], &[]])] {
        let mut world = World::new(Limits { blocks: ByPool { state, ..ROOMY.blocks }, ..ROOMY });
        world.scheduler.set_stages(4);
        world.add(&plain(vec![0; 40], 5));
        assert_eq!([(); 4].map(|()| sizes(&plan(&mut world))), expected);
    }
}
