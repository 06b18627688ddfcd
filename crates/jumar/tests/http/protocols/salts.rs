//! `cache_salt`.

use serde_json::{Value, json};

use super::asking;
use crate::support::{COMPLETIONS, with};
use crate::{completion, llama};

#[test]
fn only_requests_with_the_same_salt_share_the_prefix_cache() {
    let server = llama(&["--block-size", "16"]);
    let prompt: Vec<_> = (10..50).collect();
    let body = completion(json!({"prompt": prompt, "logprobs": 1}));
    let expected = server.ask(&body)["choices"].take();
    let cached = |salt: Value| {
        let reply = server.ask(&with(&body, json!({"cache_salt": salt})));
        assert_eq!(reply["choices"], expected);
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    let salts = [json!("secret-a"), json!("secret-b"), json!("secret-a"), Value::Null];
    assert_eq!(salts.map(cached), [0, 0, 32, 32]);

    let native = json!({"input_id": prompt, "parameters": {"cache_salt": "secret-c"}});
    server.post("/infer", &native).ok();
    assert_eq!(cached(json!("secret-c")), 32);
    assert!(!server.log().contains("secret"));
}

#[test]
fn a_bad_or_misplaced_salt_is_refused_and_not_quoted() {
    let server = llama(&[]);
    for salt in [String::new(), "secret".repeat(22), "secret/1".into(), "secret\0".into()] {
        let reply = server.post(COMPLETIONS, &completion(json!({"cache_salt": salt})));
        assert!(!reply.refused("cache_salt").contains("secret"));
    }
    server.ask(&completion(json!({"cache_salt": "盐".repeat(128)})));
    let beside = with(&asking(json!({})), json!({"cache_salt": "secret"}));
    server.post("/infer", &beside).refused("cache_salt");
}
