//! Each scheduling setting shows in the steps that are run, and never in an answer.

use std::time::Instant;

use jumar_engine::{CacheSize, Order, Policy, StageWeights, Swap};

use super::devices::Faked;
use super::*;

/// What happened to some requests.
struct Run {
    answers: Vec<Vec<Event>>,
    /// The length of each chunk of each step.
    steps: Vec<Vec<usize>>,
    stats: Stats,
}

/// Sends the first request, and the others while its first step is running. Its second step has
/// been planned by then, so they can join the third.
async fn run(requests: &[Request], adjust: impl FnOnce(&mut Settings)) -> Run {
    run_on(requests, false, adjust).await
}

async fn run_on(
    requests: &[Request],
    cannot_copy: bool,
    adjust: impl FnOnce(&mut Settings),
) -> Run {
    let (gate, steps) = (Gate::default(), Arc::new(Mutex::new(Vec::<Vec<usize>>::new())));
    let (inside, log) = (gate.clone(), steps.clone());
    let mut backend = Faked::new(move |step| {
        if part_of(step) == BODY {
            log.lock().unwrap().push(step.sequences.iter().map(|s| s.positions.len()).collect());
            inside.pass();
        }
        Ok(())
    });
    backend.fakes.cannot_copy = cannot_copy;
    let (engine, mut generations, mut answers) = (start_on(&backend, adjust), vec![], vec![]);
    gate.set_closed(true);
    for request in requests {
        generations.push(engine.generate(request.clone()).await.unwrap());
        until(|| !steps.lock().unwrap().is_empty()).await;
    }
    gate.set_closed(false);
    for generation in generations {
        answers.push(drain(generation).await.unwrap());
    }
    until(|| engine.stats().running == 0).await;
    Run { answers, steps: steps.lock().unwrap().clone(), stats: engine.stats() }
}

fn under(policy: Policy) -> impl FnOnce(&mut Settings) {
    move |settings| settings.engine.policy = policy
}

impl Run {
    /// The chunks of more than one token, in order.
    fn prefills(&self) -> Vec<usize> {
        self.steps.iter().flatten().copied().filter(|&length| length > 1).collect()
    }
}

/// A cache of 352 tokens, which holds any one of the requests below, and not all. Without a prefix
/// cache, a victim that is not swapped must be computed again.
fn tight(settings: &mut Settings) {
    let sixteen_mib =
        |s: &mut Settings| s.resources.cache_size = CacheSize::Exactly(Bytes(16 << 20));
    let (_, _, planned) = plan(VISION, &[&hooked(|_| Ok(()))], sixteen_mib).unwrap();
    let token = (16u64 << 20).div_ceil(planned.plan.cache_tokens() as u64);
    settings.resources.cache_size = CacheSize::Exactly(Bytes(token * 352));
    (settings.engine.max_model_len, settings.engine.enable_prefix_caching) = (Some(256), false);
}

#[tokio::test]
async fn swapped_requests_resume_with_the_same_bits() {
    let mut requests = [text(30, 5, 200), text(40, 9, 200), picture(12, "a"), text(50, 7, 150)];
    requests[2].stopping.max_tokens = Some(120);
    (requests[3].sampling.temperature, requests[3].sampling.seed) = (Some(1.0), Some(3));
    let swapping = |max_preempt_count| {
        move |settings: &mut Settings| {
            tight(settings);
            settings.engine.swap = Some(Swap { space: Bytes(16 << 20), max_preempt_count });
        }
    };
    let roomy = run(&requests, |_| ()).await;

    let swapped = run(&requests, swapping(4)).await;
    let Stats { swaps, preemptions, used_swap_blocks, swap_blocks, .. } = swapped.stats;
    assert!(swaps > 0 && swaps == preemptions && used_swap_blocks == 0 && swap_blocks > 0);
    assert!(swapped.answers == roomy.answers);
    let computed = |run: &Run| run.steps.iter().flatten().sum::<usize>();
    assert_eq!(computed(&swapped), computed(&roomy), "nothing is computed twice");

    let recomputed = run(&requests, swapping(0)).await;
    assert_eq!((recomputed.stats.swaps, recomputed.stats.swap_blocks), (0, 0));
    let failed = run_on(&requests, true, swapping(4)).await;
    for other in [recomputed, failed] {
        assert!(other.answers == roomy.answers && computed(&other) > computed(&roomy));
    }

    for order in [Order::FirstCome, Order::PreemptedLast, Order::Priority, Order::Feedback] {
        let adjust = |settings: &mut Settings| {
            swapping(1)(settings);
            (settings.engine.policy.prefill_order, settings.engine.policy.decode_order) =
                (order, order);
            settings.engine.enable_prefix_caching = true;
        };
        let cached = run(&requests, adjust).await;
        assert!(cached.answers == roomy.answers && cached.stats.swaps > 0, "{order:?}");
    }
}

#[tokio::test]
async fn the_prefill_order_decides_who_starts() {
    let job = |first, length, priority| Request { priority, ..text(first, length, 2) };
    let requests = [job(30, 3, 5), job(31, 100, 5), job(32, 200, 1), job(33, 10, 3)];
    for (order, expected) in [
        (Order::FirstCome, [3, 100, 200, 10]),
        (Order::Priority, [3, 200, 10, 100]),
        (Order::Feedback, [3, 10, 100, 200]),
    ] {
        let adjust =
            |s: &mut Settings| (s.engine.max_num_seqs, s.engine.policy.prefill_order) = (1, order);
        assert_eq!(run(&requests, adjust).await.prefills(), expected);
    }
}

#[tokio::test]
async fn a_newcomer_is_answered_beside_a_request_that_took_every_place() {
    let many = Request { n: 16, ..text(30, 5, 60) };
    let adjust = |settings: &mut Settings| settings.engine.max_num_seqs = 4;
    let mut shared = run(&[many.clone(), text(40, 9, 2)], adjust).await;
    let started = shared.steps.iter().position(|chunks| chunks.contains(&9));
    assert!(shared.steps[0].len() == 4 && started.is_some_and(|step| step < 7), "{started:?}");

    let mut alone = run(&[many], adjust).await;
    for run in [&mut shared, &mut alone] {
        run.answers[0].sort_by_key(|event| event.choice);
    }
    assert!(shared.answers[0] == alone.answers[0]);
}

#[tokio::test]
async fn computed_prompt_tokens_grow_with_each_step_and_leave_out_the_cached() {
    let gate = Gate::default();
    let inside = gate.clone();
    let hold_the_fourth_chunk = move |step: &Step| {
        if step.sequences.iter().any(|sequence| sequence.positions.start == 60) {
            inside.pass();
        }
        Ok(())
    };
    let engine =
        start(|settings| settings.engine.max_num_batched_tokens = 20, hold_the_fourth_chunk);
    gate.set_closed(true);
    let first = engine.generate(text(30, 100, 3)).await.unwrap();
    until(|| engine.stats().computed_prompt_tokens == 60).await;
    gate.set_closed(false);
    drain(first).await.unwrap();
    answer(&engine, text(30, 100, 3)).await;
    until(|| engine.stats().running == 0).await;
    let Stats { prompt_tokens, cached_tokens, computed_prompt_tokens, .. } = engine.stats();
    assert_eq!((prompt_tokens, cached_tokens, computed_prompt_tokens), (200, 96, 104));
}

#[tokio::test]
async fn the_whole_queue_reaches_a_scheduler_that_reorders_it() {
    let gate = Gate::default();
    let inside = gate.clone();
    let adjust = |s: &mut Settings| {
        (s.engine.max_num_seqs, s.engine.policy.prefill_order) = (1, Order::Priority)
    };
    let engine = start(adjust, move |_| {
        inside.pass();
        Ok(())
    });
    gate.set_closed(true);
    let mut queued = Vec::new();
    for _ in 0..200 {
        let call = engine.generate(Request { logprobs: None, ..text(30, 5, 2000) });
        queued.push(tokio::time::timeout(Duration::from_secs(120), call).await.unwrap().unwrap());
    }
    let Stats { running, waiting, .. } = engine.stats();
    assert_eq!(running + waiting, 200);
    drop(queued);
    gate.set_closed(false);
}

#[tokio::test]
async fn the_decode_order_decides_who_is_preempted() {
    let requests = [text(30, 5, 240), Request { priority: 1, ..text(40, 60, 190) }];
    // The victim's length gives it away, when it is read again.
    for (decode_order, is_the_longer) in [(Order::FirstCome, true), (Order::Priority, false)] {
        let adjust = |settings: &mut Settings| {
            tight(settings);
            settings.engine.policy.decode_order = decode_order;
        };
        let prefills = run(&requests, adjust).await.prefills();
        assert_eq!(prefills[2] > 352 / 2, is_the_longer, "{prefills:?}");
    }
}

#[tokio::test]
async fn prefills_are_limited_in_number_and_size_and_put_off_by_their_weight() {
    let requests = [text(30, 3, 40), text(40, 4, 1), text(50, 5, 1), text(60, 6, 1)];
    let usual = run(&requests, |_| ()).await;
    assert_eq!(usual.steps[2], [1, 4, 5, 6]);

    let few = run(&requests, under(Policy { max_prefills: Some(2), ..Policy::default() })).await;
    assert_eq!(few.steps[2..4], [vec![1, 4, 5], vec![1, 6]]);

    let small =
        run(&requests, |settings| settings.resources.prompt_tokens_beside_streams = Some(7)).await;
    assert_eq!(small.steps[2..4], [vec![1, 4, 3], vec![1, 2, 5]]);

    // Each step wastes 31 empty places, so the tenth tips the balance.
    let stage_weights = Some(StageWeights { prefill: 300, decode: 1 });
    let late = run(&requests, under(Policy { stage_weights, ..Policy::default() })).await;
    assert_eq!(late.steps[10..12], [vec![1], vec![1, 4, 5, 6]]);
    assert!([few, small, late].iter().all(|run| run.answers == usual.answers));
}

#[tokio::test]
async fn the_queue_delay_holds_a_lone_request_but_not_a_full_batch() {
    let queue_delay = Duration::from_millis(200);
    let engine = start(under(Policy { queue_delay, ..Policy::default() }), |_| Ok(()));
    let began = Instant::now();
    let mut generation = engine.generate(text(30, 5, 1)).await.unwrap();
    let first = generation.next().await.unwrap().unwrap();
    assert!(began.elapsed() >= queue_delay && first.step.queue_micros >= 200_000);

    let (queue_delay, max_prefills) = (Duration::from_secs(3600), Some(2));
    let engine = start(under(Policy { queue_delay, max_prefills, ..<_>::default() }), |_| Ok(()));
    let mut generation = engine.generate(text(30, 5, 1)).await.unwrap();
    until(|| engine.replica_stats()[0].waiting == 1).await;
    let _second = engine.generate(text(40, 5, 1)).await.unwrap();
    let first = tokio::time::timeout(Duration::from_secs(120), generation.next()).await;
    assert_eq!(first.unwrap().unwrap().unwrap().step.batch_size, 2);
}
