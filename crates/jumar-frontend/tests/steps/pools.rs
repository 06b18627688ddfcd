//! Sliding windows, states and latents keep their bits through all that can happen to a sequence.

use std::sync::atomic::AtomicUsize;

use jumar_engine::{CacheSize, Swap};
use jumar_frontend::OutputFormat;
use jumar_graph::Op;

use super::devices::Faked;
use super::overlap::{AMBIGUOUS, constrained, ids};
use super::*;

/// Only windows, windows beside full attention, and states beside it.
const FAMILIES: [&str; 3] = ["mistral", "gemma3", HYBRID];
const HYBRID: &str = "qwen3_5";
const GUESSES: Speculation = Speculation::ngram(3, 1..=3).fixed();

/// Their answers are of two tokens, and so are often guessed, rightly and wrongly.
pub fn repetitive() -> [Request; 4] {
    [(30, 5), (40, 90), (40, 70), (50, 7)].map(|(first, length)| {
        let mut request = text(first, length, 100);
        request.sampling.logit_bias = vec![(40, 60.0), (41, 60.0)];
        (request.sampling.temperature, request.sampling.seed) = (Some(3.0), Some(length.into()));
        request
    })
}

/// The least cache that holds a sequence of 224 tokens.
pub fn least_cache(family: &str, settings: &mut Settings) {
    settings.engine.max_model_len = Some(224);
    let no_memory = |other: &mut Settings| {
        (other.engine, other.resources.memory_limit) = (settings.engine.clone(), Bytes(0));
    };
    let plan = plan(family, &[&hooked(|_| Ok(()))], no_memory).unwrap().2.plan;
    let part = plan.parts.iter().find(|part| part.name == "kv_cache").unwrap();
    settings.resources.cache_size = CacheSize::Exactly(part.bytes);
}

#[tokio::test]
async fn preemption_swapping_and_guessing_change_no_bit() {
    for family in FAMILIES {
        let requests = repetitive();
        let (roomy, _) = all_at_once_in(family, hooked(|_| Ok(())), &requests, |_| ()).await;
        for mode in 0..12 {
            let (caches, guesses, swaps, cannot_copy) =
                (mode % 2 == 1, mode % 4 >= 2, mode >= 4, mode >= 8);
            let mut backend = Faked::new(|_| Ok(()));
            backend.fakes.cannot_copy = cannot_copy;
            let adjust = |settings: &mut Settings| {
                least_cache(family, settings);
                settings.engine.enable_prefix_caching = caches;
                settings.engine.speculation = guesses.then_some(GUESSES);
                settings.engine.swap =
                    swaps.then_some(Swap { space: Bytes(8 << 20), max_preempt_count: 4 });
            };
            let (answers, stats) = all_at_once_in(family, backend, &requests, adjust).await;
            assert!(answers == roomy, "{family} differs in mode {mode}");
            assert!(
                stats.preemptions > 0 && (stats.swaps > 0) == swaps,
                "{family} {mode}: {stats:?}"
            );
        }
    }
}

/// The prompts are longer than the 270 keys that the fixture's indexer chooses.
#[tokio::test]
async fn latents_and_an_indexers_keys_survive_preemption_and_swapping() {
    let mut requests = repetitive();
    requests[1].prompts = vec![Prompt::Tokens((40..340).collect())];
    for family in ["deepseek_v3", "glm_moe_dsa"] {
        let (roomy, _) = all_at_once_in(family, hooked(|_| Ok(())), &requests, |_| ()).await;
        for swaps in [false, true] {
            let adjust = |settings: &mut Settings| {
                least_cache(family, settings);
                if let CacheSize::Exactly(Bytes(bytes)) = &mut settings.resources.cache_size {
                    (*bytes, settings.engine.max_model_len) = (2 * *bytes, Some(448));
                }
                settings.engine.speculation = Some(GUESSES);
                settings.engine.swap =
                    swaps.then_some(Swap { space: Bytes(8 << 20), max_preempt_count: 4 });
            };
            let (answers, stats) =
                all_at_once_in(family, hooked(|_| Ok(())), &requests, adjust).await;
            assert!(answers == roomy, "{family} differs, swaps: {swaps}");
            assert!(stats.preemptions > 0 && (stats.swaps > 0) == swaps, "{family}: {stats:?}");
        }
    }
}

#[test]
fn with_windows_in_all_layers_the_cache_is_reported_by_the_keys_that_it_holds() {
    let backend = hooked(|_| Ok(()));
    let exact = |it: &mut Settings| it.resources.cache_size = CacheSize::Exactly(Bytes(1 << 20));
    let plan = plan("mistral", &[&backend], exact).unwrap().2.plan;
    let stats = try_start("mistral", &[&backend], exact).unwrap().stats();
    // Two layers of two heads take 72 bytes each for a token.
    let tokens = (1 << 20) / (4 * 72) / 32 * 32;
    assert_eq!((plan.cache_tokens() as u64, stats.blocks * stats.block_size), (tokens, tokens));
    assert!(plan.cache.blocks.full > plan.cache.blocks.window);
}

/// The hook runs after a step, so each failed one has already written all its states.
#[tokio::test]
async fn a_step_that_failed_can_be_run_again() {
    let requests = repetitive();
    let (sound, _) = all_at_once_in(HYBRID, hooked(|_| Ok(())), &requests, |_| ()).await;
    for speculation in [None, Some(GUESSES)] {
        let steps = AtomicUsize::new(0);
        let flaky = hooked(move |step| match step.sequences {
            [_, _, ..] if !steps.fetch_add(1, Ordering::SeqCst).is_multiple_of(3) => {
                Err(Error::at("a.node", "no"))
            }
            [alone] if alone.positions.start > 90 && alone.positions.len() > 2 => {
                Err(Error::at("a.guess", "no"))
            }
            _ => Ok(()),
        });
        let guessing = |settings: &mut Settings| settings.engine.speculation = speculation;
        assert!(all_at_once_in(HYBRID, flaky, &requests, guessing).await.0 == sound);
    }
}

#[tokio::test]
async fn a_token_whose_mask_was_late_does_not_enter_the_state_twice() {
    let mut costly = constrained(OutputFormat::Grammar(AMBIGUOUS.into()), 25);
    costly.stopping.min_tokens = 25;
    let requests = [costly, text(40, 5, 600)];
    let positions = Arc::new(Mutex::new(Vec::new()));
    let log = positions.clone();
    let note = hooked(move |step| {
        log.lock().unwrap().extend(step.sequences.first().map(|first| first.positions.start));
        Ok(())
    });
    let (together, _) = all_at_once_in(HYBRID, note, &requests, |_| ()).await;
    let positions = positions.lock().unwrap().clone();
    assert!(
        (5..30).any(|at| positions.iter().filter(|&&it| it == at).count() > 2),
        "no mask was late"
    );

    // The same tokens, forced by a prompt that is scored, have the same logprobs.
    let answer = together[0].as_ref().unwrap();
    let prompt = (30..35).chain(ids(&answer[..24])).collect();
    let (alone, _) =
        all_at_once_in(HYBRID, hooked(|_| Ok(())), &[greedy(Prompt::Tokens(prompt), 1)], |_| ())
            .await;
    let top = |event: &Event| match &event.kind {
        EventKind::Token { logprobs, .. } => logprobs.clone().unwrap().top,
        _ => unreachable!("only tokens are kept"),
    };
    assert_eq!(top(&answer[24]), top(&alone[0].as_ref().unwrap()[0]));
}

#[tokio::test]
async fn a_fault_at_a_new_kind_of_op_spares_the_others_and_names_the_node() {
    let requests = [text(30, 5, 6), text(POISON - 5, 6, 2), text(40, 40, 3)];
    for (family, expected) in [("gemma3", 3), ("qwen3_next", 6), ("glm_moe_dsa", 5)] {
        let (sound, _) = all_at_once_in(family, Reference::default(), &requests, |_| ()).await;
        let model = plan(family, &[&Reference::default()], |_| ()).unwrap().0;
        let graph = jumar_models::decoder::body(&model.text, 8).unwrap();
        let mut nodes: Vec<&Node> = Vec::new();
        for (_, node) in graph.nodes() {
            let is_new = node.op.pool().is_some()
                || matches!(
                    node.op,
                    Op::Scale { .. }
                        | Op::Slice { .. }
                        | Op::HeadLinear { .. }
                        | Op::Experts { .. }
                        | Op::Gate { .. }
                );
            if is_new && nodes.iter().all(|it| discriminant(&it.op) != discriminant(&node.op)) {
                nodes.push(node);
            }
        }
        assert_eq!(nodes.len(), expected);
        for (node, panics) in nodes.iter().flat_map(|&node| [(node, false), (node, true)]) {
            let backend = saboteur(BODY, node.clone(), panics);
            let (answers, _) = all_at_once_in(family, backend, &requests, |_| ()).await;
            let Err(fault) = &answers[1] else { panic!("{} went unnoticed", node.name) };
            // An indexer's result is positions, so a bad one shows in the attention that reads it.
            let blamed = if panics { &node.name } else { node.name.trim_end_matches(".indexer") };
            assert!(fault.to_string().contains(&format!("{blamed}:")), "{fault}");
            assert!(
                answers[0] == sound[0] && answers[2] == sound[2],
                "{} reached others",
                node.name
            );
        }
    }
}

#[tokio::test]
async fn a_follow_up_turn_and_a_shared_system_prompt_hit_the_prefix_cache() {
    for family in FAMILIES {
        let backend = hooked(|_| Ok(()));
        let engine = try_start(family, &[&backend], |_| ()).unwrap();
        let cold =
            try_start(family, &[&backend], |it| it.engine.enable_prefix_caching = false).unwrap();
        let ask = async |prompt: Vec<u32>| {
            let (before, request) =
                (engine.stats().cached_tokens, greedy(Prompt::Tokens(prompt), 40));
            let events = answer(&engine, request.clone()).await;
            assert!(events == answer(&cold, request).await, "{family}");
            until(|| engine.stats().running == 0).await;
            (ids(&events), engine.stats().cached_tokens - before)
        };
        let (first, system) = (Vec::from_iter(30..230), Vec::from_iter(30..130));
        let (reply, _) = ask(first.clone()).await;
        assert_eq!(ask([&first[..], &reply, &[50; 9]].concat()).await.1, 224, "{family}");
        assert_eq!(ask([&first[..196], &[50; 9]].concat()).await.1, 192, "{family}");
        // A state is saved at the end of a system prompt only once it is seen to be shared.
        let expected = if family == HYBRID { 0 } else { 96 };
        assert_eq!(ask([&system[..], &[51; 60]].concat()).await.1, expected, "{family}");
        assert_eq!(ask([&system[..], &[52; 60]].concat()).await.1, 96, "{family}");
    }
}
