//! Server-sent events.

use serde_json::{Value, json};

use crate::support::with;
use crate::{EOS, chat, completion, forcing, list, llama};

/// Adds a chunk's choice to what came before, as a client does.
fn join(whole: &mut Value, part: &Value) {
    match (whole, part) {
        (_, Value::Null) => {}
        (Value::String(whole), Value::String(part)) => whole.push_str(part),
        (Value::Array(whole), Value::Array(part)) => whole.extend_from_slice(part),
        (Value::Object(whole), Value::Object(part)) => {
            part.iter().for_each(|(key, part)| join(whole.entry(key).or_insert(Value::Null), part));
        }
        (whole, part) => *whole = part.clone(),
    }
}

#[test]
fn the_chunks_add_up_to_the_plain_reply() {
    let server = llama(&["--no-enable-prefix-caching"]);
    let sampled = json!({"temperature": 1.5, "seed": 3, "n": 3, "max_tokens": 90});
    let long = "An old porter tied down the stoves. ".repeat(10);
    for body in [
        chat(sampled.clone()),
        with(&chat(sampled.clone()), json!({"logprobs": true, "top_logprobs": 2, "stop": "e"})),
        chat(json!({"max_tokens": 0})),
        with(&completion(sampled.clone()), json!({"prompt": ["a", "b"], "stop": ["e ", "th"]})),
        with(&completion(sampled), json!({"prompt": ["a", long], "echo": true, "logprobs": 2})),
        completion(json!({"echo": true, "max_tokens": 0})),
        completion(json!({"logit_bias": forcing(EOS), "ignore_eos": false})),
    ] {
        let plain = server.ask(&body);
        let mut chunks =
            server.stream(&with(&body, json!({"stream_options": {"include_usage": true}})));
        let last = chunks.pop().unwrap();
        assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &plain["usage"]), "{body}");

        let mut choices = vec![Value::Null; list(&plain["choices"]).len()];
        for chunk in &chunks {
            assert_eq!((&chunk["id"], &chunk["usage"]), (&last["id"], &Value::Null));
            let [part] = list(&chunk["choices"]) else { panic!("not one choice: {chunk}") };
            let whole = &mut choices[part["index"].as_u64().unwrap() as usize];
            assert!(whole["finish_reason"].is_null(), "a chunk after the last: {chunk}");
            join(whole, part);
        }
        let joined = json!(choices).to_string().replace(r#""delta":"#, r#""message":"#);
        assert_eq!(joined, plain["choices"].to_string(), "{body}");
    }
}

#[test]
fn each_token_is_one_event_and_the_role_comes_with_the_first() {
    let server = llama(&[]);
    let chunks =
        server.stream(&chat(json!({"logit_bias": forcing(server.ids("a")[0]), "max_tokens": 3})));
    assert!(chunks.iter().all(|chunk| chunk["object"] == "chat.completion.chunk"));
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
    let said: Value =
        choices.map(|choice| json!([choice["delta"], choice["finish_reason"]])).collect();
    let expected = json!([
        [{"role": "assistant", "content": "a"}, null],
        [{"content": "a"}, null],
        [{"content": "a"}, "length"],
    ]);
    assert_eq!(said, expected);
}

#[test]
fn a_token_without_text_is_sent_only_for_its_logprobs() {
    let server = llama(&[]);
    let silent = completion(json!({"logit_bias": forcing(EOS)}));
    assert_eq!(server.stream(&silent).len(), 1);
    assert_eq!(server.stream(&with(&silent, json!({"logprobs": 0}))).len(), 8);
}

#[test]
fn continuous_usage_counts_each_choice_as_it_goes() {
    let server = llama(&[]);
    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let edits = json!({"prompt": [5, 6], "n": 2, "max_tokens": 3, "logprobs": 0, "stream_options": options});
    let chunks = server.stream(&completion(edits));
    let totals = |index: Value| -> Value {
        let own = chunks.iter().filter(|chunk| chunk["choices"][0]["index"] == index);
        own.map(|chunk| chunk["usage"]["total_tokens"].clone()).collect()
    };
    assert_eq!(totals(json!(0)), json!([3, 4, 5]));
    assert_eq!(totals(json!(1)), json!([3, 4, 5]));
    assert_eq!(totals(Value::Null), json!([8]));
}
