//! A request's tokens and logprobs do not depend on how the server is set up, or on its company.

use serde_json::{Value, json};

use crate::parity::cases;
use crate::support::{Server, fixture, with};
use crate::{bits, probe, together};

const GUESS: &str = r#"{"method": "ngram", "prompt_lookup_min": 1, "adaptive": false}"#;
const SETUPS: [&[&str]; 6] = [
    &["--speculative-config", GUESS, "--block-size", "16", "--max-num-batched-tokens", "40"],
    &["--threads", "2", "--block-size", "16"],
    &["--threads", "5", "--block-size", "128"],
    &["--threads", "3", "--max-num-batched-tokens", "7"],
    &["--max-num-batched-tokens", "61", "--block-size", "48", "--no-enable-prefix-caching"],
    &["--max-num-batched-tokens", "4096", "--max-num-seqs", "2"],
];

/// Greedy and sampled requests, on both sides of a tile, a block and a piece of attention.
fn probes() -> Vec<Value> {
    let probe = |(seed, length)| {
        let sampled = json!({"temperature": 0.9 * (seed % 2) as f64, "seed": seed, "top_p": 0.95});
        with(&probe(length, seed, 12), sampled)
    };
    let scored = with(&probe((9, 90)), json!({"prompt_logprobs": 2}));
    [1, 15, 32, 33, 250, 700].into_iter().enumerate().map(probe).chain([scored]).collect()
}

fn assert_same_in_every_setup(name: &str, mode: &[&str], requests: &[Value]) {
    let quiet = Server::start(fixture(name), mode);
    let alone: Vec<_> = requests.iter().map(|request| bits(&quiet, request)).collect();
    assert!(together(&quiet, requests) == alone, "{name} {mode:?} differs from its prefix cache");
    assert!(quiet.metric("npu_radix_match_hit_num") > 0.0);
    for setup in SETUPS {
        let server = Server::start(fixture(name), &[mode, setup].concat());
        assert!(together(&server, requests) == alone, "{name} {mode:?} differs with {setup:?}");
    }
}

#[test]
fn text() {
    assert_same_in_every_setup("qwen3", &[], &probes());
    assert_same_in_every_setup("qwen2", &[], &probes());
    assert_same_in_every_setup("qwen3_moe", &[], &probes());
    assert_same_in_every_setup("llama", &["--kernels", "portable"], &probes());
}

#[test]
fn windows_and_states() {
    assert_same_in_every_setup("mistral", &[], &probes());
    assert_same_in_every_setup("gemma3", &["--kv-cache-dtype", "int8"], &probes());
    assert_same_in_every_setup("qwen3_5", &[], &[probes(), requests("qwen3_5")].concat());
}

#[test]
fn latents_and_indexers() {
    assert_same_in_every_setup(
        "deepseek_v3",
        &["-q", "w8a8", "--kv-cache-dtype", "int8"],
        &probes(),
    );
    assert_same_in_every_setup("glm_moe_dsa", &[], &probes());
}

#[test]
fn int8() {
    let at_load = ["--quantization", "w8a8", "--kv-cache-dtype", "int8"];
    assert_same_in_every_setup("qwen3", &at_load, &probes());
    assert_same_in_every_setup("qwen2_static", &[], &probes());
    assert_same_in_every_setup("qwen2_mixed", &["--kv-cache-dtype", "int8"], &probes());
}

fn requests(name: &str) -> Vec<Value> {
    cases(name).iter().map(|case| case["request"].clone()).collect()
}

/// A small step also cuts the tower's passes into many slices.
#[test]
fn pictures() {
    for name in ["qwen2_5_vl", "qwen3_vl", "idefics3"] {
        assert_same_in_every_setup(name, &[], &requests(name));
    }
    assert_same_in_every_setup("qwen2_5_vl", &["-q", "w8a8"], &requests("qwen2_5_vl"));
}

/// Each request is for several answers, which arrive as one and so must compete for the cache.
#[test]
fn preemption() {
    let crowd = json!({"n": 8, "temperature": 1, "seed": 3, "max_tokens": 150});
    let image = cases("qwen3_vl").into_iter().find(|case| case["name"] == "two_images").unwrap();
    for (name, request) in [("qwen3", probe(20, 0, 0)), ("qwen3_vl", image["request"].clone())] {
        let request = with(&request, crowd.clone());
        let roomy = bits(&Server::start(fixture(name), &[]), &request);
        let plan = crate::memory::plan(fixture(name), &[]);
        let token =
            plan["kv_cache_bytes"].as_u64().unwrap() / plan["kv_cache_tokens"].as_u64().unwrap();
        let cache = (640 * token).to_string();
        let guessing = format!("--speculative-config={GUESS}");
        for mode in ["--enable-prefix-caching", "--no-enable-prefix-caching", &guessing] {
            let flags = ["--max-model-len", "512", "--kv-cache-memory-bytes", &cache, mode];
            let cramped = Server::start(fixture(name), &flags);
            assert!(bits(&cramped, &request) == roomy, "{name} differs with {mode}");
            assert!(cramped.metric("num_preemptions_total") > 0.0, "{name} with {mode}");
        }
    }
}
