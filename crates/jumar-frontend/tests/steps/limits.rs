//! What the settings and a request's own fields make of its prompt, its length and its sampling.

use std::sync::atomic::AtomicUsize;
use std::task::{Context, Waker};

use jumar_frontend::{Lease, Limit, Sampling, Truncation};

use super::*;

fn plain(adjust: impl FnOnce(&mut Settings)) -> EngineClient {
    start(adjust, |_| Ok(()))
}

fn cutting(truncation: Truncation, most: usize) -> EngineClient {
    plain(|settings| {
        (settings.requests.truncation, settings.requests.max_input_tokens) =
            (truncation, Some(most))
    })
}

async fn prompt(engine: &EngineClient, request: Request) -> Result<Vec<u32>, Refusal> {
    Ok(engine.generate(request).await?.prompts()[0].clone())
}

#[tokio::test]
async fn a_long_prompt_is_refused_by_the_tighter_limit_or_cut_at_either_end() {
    for (most, limit) in [(10, Limit::Input(10)), (64, Limit::Context(64))] {
        let engine = plain(|s| {
            (s.engine.max_model_len, s.requests.max_input_tokens) = (Some(64), Some(most))
        });
        let (field, tokens) = ("prompt".into(), limit.tokens() + 1);
        assert!(prompt(&engine, text(30, tokens as u32 - 1, 1)).await.is_ok());
        let refusal = prompt(&engine, text(30, tokens as u32, 1)).await;
        let size = jumar_frontend::PromptSize::Tokens(tokens);
        assert_eq!(refusal, Err(Refusal::TooLong { field, size, limit }));
    }
    for (truncation, truncate, kept) in [
        (Truncation::KeepFirst, None, 30..40),
        (Truncation::KeepLast, None, 40..50),
        (Truncation::Refuse, Some(4), 46..50),
        (Truncation::KeepFirst, Some(15), 35..45),
        (Truncation::KeepLast, Some(999), 40..50),
    ] {
        let request = Request { truncate, ..text(30, 20, 1) };
        assert_eq!(prompt(&cutting(truncation, 10), request).await, Ok(kept.collect()));
    }
}

#[tokio::test]
async fn a_picture_is_kept_whole_or_dropped_but_never_cut() {
    let (engine, request) = (plain(|_| ()), || picture(20, "What is in this picture?"));
    let whole = prompt(&engine, request()).await.unwrap();
    let pad = engine.tokenizer().token_id("<|image_pad|>").unwrap();
    let start = whole.iter().position(|&token| token == pad).unwrap();
    let end = whole.iter().rposition(|&token| token == pad).unwrap() + 1;
    let from = |first: usize| Request { truncate: Some(whole.len() - first), ..request() };

    for first in [start + 1, end - 1] {
        let refusal = prompt(&engine, from(first)).await.unwrap_err().to_string();
        assert!(refusal.starts_with("image: truncating"), "{refusal}");
    }
    assert!(prompt(&cutting(Truncation::KeepFirst, end - 1), request()).await.is_err());
    let bare = |tokens: &[u32]| greedy(Prompt::Tokens(tokens.to_vec()), 4);
    assert!(answer(&engine, from(end)).await == answer(&engine, bare(&whole[end..])).await);
    assert!(answer(&engine, from(start)).await != answer(&engine, bare(&whole[start..])).await);
    let before = answer(&cutting(Truncation::KeepFirst, start), request()).await;
    assert!(before == answer(&engine, bare(&whole[..start])).await);
}

#[tokio::test]
async fn answers_are_capped_and_numbers_out_of_range_are_refused() {
    let engine = plain(|settings| {
        (settings.requests.max_output_tokens, settings.requests.max_n) = (Some(7), 2)
    });
    assert_eq!(answer(&engine, Request { n: 2, ..text(30, 5, 100) }).await.len(), 2 * 7);
    assert_eq!(answer(&engine, text(30, 5, 3)).await.len(), 3);
    for (request, named) in [
        (Request { n: 3, ..text(30, 5, 1) }, "n:"),
        (Request { priority: 0, ..text(30, 5, 1) }, "priority:"),
        (Request { priority: 10, ..text(30, 5, 1) }, "priority:"),
        (Request { truncate: Some(0), ..text(30, 5, 1) }, "truncate_prompt_tokens:"),
    ] {
        assert!(prompt(&engine, request).await.unwrap_err().to_string().starts_with(named));
    }
}

fn sampled(sampling: Sampling) -> Request {
    Request { sampling, ..text(30, 5, 30) }
}

#[tokio::test]
async fn the_seeds_given_out_follow_from_the_servers_and_repeat_their_answers() {
    let warm = |seed| sampled(Sampling { temperature: Some(5.0), seed, ..Sampling::default() });
    let mut runs = Vec::new();
    for seed in [7, 7, 8] {
        let (engine, mut seeds) =
            (plain(|settings| settings.requests.seed = Some(seed)), Vec::new());
        for _ in 0..2 {
            let generation = engine.generate(warm(None)).await.unwrap();
            let seed = generation.seed();
            assert!(drain(generation).await.unwrap() == answer(&engine, warm(Some(seed))).await);
            seeds.push(seed);
        }
        runs.push(seeds);
    }
    assert!(runs[0] == runs[1] && runs[0] != runs[2] && runs[0][0] != runs[0][1]);
}

#[tokio::test]
async fn who_decides_whether_to_sample() {
    let usual = Sampling::default;
    let mindie = || Sampling { greedy_unless_asked: true, ..usual() };
    // This model's `generation_config.json` asks for sampling.
    for (use_config, sampling, samples) in [
        (true, mindie(), true),
        (false, mindie(), false),
        (false, usual(), true),
        (false, Sampling { top_p: Some(0.99), ..mindie() }, true),
        (false, Sampling { temperature: Some(2.0), ..mindie() }, true),
        (false, Sampling { do_sample: Some(true), ..mindie() }, true),
        (true, Sampling { do_sample: Some(true), temperature: Some(0.0), ..mindie() }, false),
        (true, Sampling { do_sample: Some(false), temperature: Some(2.0), ..usual() }, false),
    ] {
        let adjust = |settings: &mut Settings| settings.requests.use_generation_config = use_config;
        let engine = try_start("qwen2", &[&hooked(|_| Ok(()))], adjust).unwrap();
        let seeded = |seed| sampled(Sampling { seed: Some(seed), ..sampling.clone() });
        let differ = answer(&engine, seeded(1)).await != answer(&engine, seeded(2)).await;
        assert_eq!(differ, samples, "{use_config}, {sampling:?}");
    }
}

#[test]
fn as_many_prompts_are_tokenized_at_once_as_the_settings_say() {
    for tokenizers in [1, 3, 12] {
        // No thread gets to work while the gate is closed, so each prompt that starts needs one.
        let (gate, threads) = (Gate::default(), Arc::new(AtomicUsize::new(0)));
        let (inside, counter) = (gate.clone(), threads.clone());
        let runtime = tokio::runtime::Builder::new_current_thread()
            .thread_name_fn(move || counter.fetch_add(1, Ordering::SeqCst).to_string())
            .on_thread_start(move || inside.pass())
            .build()
            .unwrap();
        let (engine, _entered) = (plain(|s| s.requests.tokenizers = tokenizers), runtime.enter());
        let prompt = || Prompt::Text { text: "Hello".into(), add_special_tokens: false };
        gate.set_closed(true);
        for mut call in [(); 20].map(|()| Box::pin(engine.tokenize(prompt(), Lease::default()))) {
            assert!(call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        let started = threads.load(Ordering::SeqCst);
        gate.set_closed(false);
        assert_eq!(started, tokenizers);
    }
}

#[tokio::test]
async fn room_for_a_larger_body_is_planned() {
    let (usual, roomy) =
        (plain(|_| ()), plain(|settings| settings.requests.body_room = Bytes(100 << 20)));
    assert_eq!([usual.max_body_bytes(), roomy.max_body_bytes()], [48 << 20, 100 << 20]);
    assert!(roomy.plan().total().0 >= usual.plan().total().0 + 3 * (52 << 20));
}
