//! The three shapes of logprobs must all tell the same numbers.

use serde_json::{Value, json};

use crate::support::with;
use crate::{chat, completion, forcing, list, llama, text};

fn id(name: &Value) -> u32 {
    name.as_str().unwrap().strip_prefix("token_id:").unwrap().parse().unwrap()
}

#[test]
fn chat_and_completions_agree() {
    let server = llama(&[]);
    let ids = json!({"return_tokens_as_token_ids": true});
    let body = with(&chat(ids.clone()), json!({"logprobs": true, "top_logprobs": 3}));
    let entries = server.ask(&body)["choices"][0]["logprobs"]["content"].take();
    let raw = with(&completion(ids), json!({"prompt": server.tokenize(&body), "logprobs": 3}));
    let columns = server.ask(&raw)["choices"][0]["logprobs"].take();

    assert_eq!(list(&entries).len(), 8);
    for (i, entry) in list(&entries).iter().enumerate() {
        assert_eq!(entry["token"], columns["tokens"][i]);
        assert_eq!(entry["logprob"], columns["token_logprobs"][i]);
        let top = list(&entry["top_logprobs"]);
        let pair =
            |other: &Value| (other["token"].as_str().unwrap().to_owned(), other["logprob"].clone());
        assert_eq!(top.iter().map(pair).collect::<Value>(), columns["top_logprobs"][i]);
        assert_eq!((top.len(), pair(&top[0])), (3, pair(entry)));
    }
}

#[test]
fn the_bytes_of_the_tokens_are_the_text() {
    let server = llama(&[]);
    let edits = json!({"logprobs": true, "max_tokens": 64, "skip_special_tokens": false});
    let reply = server.ask(&chat(edits));
    let entries = list(&reply["choices"][0]["logprobs"]["content"]);
    let bytes = entries.iter().flat_map(|entry| list(&entry["bytes"]));
    let bytes: Vec<_> = bytes.map(|byte| byte.as_u64().unwrap() as u8).collect();
    assert_eq!(String::from_utf8_lossy(&bytes), text(&reply));
    assert!(entries.iter().all(|entry| entry["top_logprobs"] == json!([])));
}

#[test]
fn an_unlikely_token_is_listed_beside_the_likeliest() {
    let server = llama(&[]);
    let body = completion(json!({"logit_bias": forcing(server.ids("a")[0]), "logprobs": 2}));
    let columns = server.ask(&body)["choices"][0]["logprobs"].take();
    assert_eq!(columns["top_logprobs"][0].as_object().unwrap().len(), 3);
    assert_eq!(columns["top_logprobs"][0]["a"], columns["token_logprobs"][0]);
}

#[test]
fn tokens_that_are_part_of_a_character_have_names_of_their_own() {
    let server = llama(&[]);
    let edits = json!({"prompt": server.ids("a饕b"), "echo": true, "logprobs": 0, "max_tokens": 0});
    let columns = server.ask(&completion(edits))["choices"][0]["logprobs"].take();
    assert_eq!(columns["tokens"], json!(["a", r"bytes:\xe9", r"bytes:\xa5", r"bytes:\x95", "b"]));
    assert_eq!(columns["text_offset"], json!([0, 1, 2, 2, 2]));
}

/// lm-eval scores a continuation by echoing it, and calls it greedy if each token is its own best.
#[test]
fn echo_scores_a_prompt_as_generating_it_did() {
    let server = llama(&[]);
    let context = server.ids("The rope was frozen");
    let body = completion(json!({"logprobs": 1, "return_tokens_as_token_ids": true}));
    let columns = |edits| server.ask(&with(&body, edits))["choices"][0]["logprobs"].take();
    let generated = columns(json!({"prompt": context}));
    let whole: Vec<_> =
        context.iter().copied().chain(list(&generated["tokens"]).iter().map(id)).collect();

    for max_tokens in [0, 1] {
        let scored = columns(json!({"prompt": whole, "echo": true, "max_tokens": max_tokens}));
        assert_eq!(list(&scored["tokens"]).len(), whole.len() + max_tokens);
        for column in ["token_logprobs", "top_logprobs"] {
            assert!(scored[column][0].is_null());
            assert_eq!(
                &list(&scored[column])[context.len()..whole.len()],
                list(&generated[column])
            );
        }
    }
}

#[test]
fn prompt_logprobs_have_vllms_shape_on_both_routes() {
    let server = llama(&[]);
    let body = chat(json!({"prompt_logprobs": 2}));
    let prompt = server.tokenize(&body);
    let positions = server.ask(&body)["prompt_logprobs"].take();
    let edits =
        json!({"prompt": prompt, "prompt_logprobs": 2, "echo": true, "logprobs": 5, "n": 2});
    let reply = server.ask(&completion(edits));
    for choice in list(&reply["choices"]) {
        assert_eq!(choice["prompt_logprobs"], positions);
    }

    let columns = &reply["choices"][0]["logprobs"];
    assert_eq!((list(&positions).len(), &positions[0]), (prompt.len(), &Value::Null));
    for (i, id) in prompt.iter().enumerate().skip(1) {
        let own = &positions[i][id.to_string()];
        assert_eq!(own["logprob"], columns["token_logprobs"][i]);
        assert_eq!(own["decoded_token"], columns["tokens"][i]);
        let entries = positions[i].as_object().unwrap().values();
        let mut ranks: Vec<_> = entries.map(|entry| entry["rank"].as_u64().unwrap()).collect();
        ranks.sort();
        let rank = own["rank"].as_u64().unwrap();
        assert_eq!(ranks, if rank > 2 { vec![1, 2, rank] } else { vec![1, 2] });
    }
}
