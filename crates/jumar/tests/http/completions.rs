//! `/v1/completions`, and the sampling and stopping fields that chat shares.

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, with};
use crate::{BOS, EOS, completion, forcing, list, llama, text};

fn ending(reply: &Value) -> Value {
    let choice = &reply["choices"][0];
    let tokens = &reply["usage"]["completion_tokens"];
    json!([choice["text"], choice["finish_reason"], choice["stop_reason"], tokens])
}

#[test]
fn a_bare_prompt_gets_sixteen_tokens_in_openais_shape() {
    let server = llama(&["--served-model-name", "tiny"]);
    let a = server.ids("a")[0];
    let reply = server.ask(&json!({"prompt": [5, 6, 7], "logit_bias": forcing(a)}));
    assert!(reply["id"].as_str().unwrap().starts_with("cmpl-"));
    assert!(reply["created"].as_u64().unwrap() > 1_700_000_000);
    let expected = json!({
        "id": reply["id"], "object": "text_completion", "created": reply["created"], "model": "tiny",
        "choices": [{
            "index": 0, "text": "a".repeat(16), "logprobs": null,
            "finish_reason": "length", "stop_reason": null,
        }],
        "usage": {
            "prompt_tokens": 3, "completion_tokens": 16, "total_tokens": 19,
            "prompt_tokens_details": {"cached_tokens": 0},
        },
    });
    assert_eq!(reply, expected);
}

#[test]
fn a_batch_of_texts_or_ids_is_answered_like_its_prompts_alone() {
    let server = llama(&[]);
    let texts = ["The rope", "An old porter tied down the stoves"];
    let ids = texts.map(|text| server.tokenize(&json!({"prompt": text})));
    let ask = |prompt, n| server.ask(&completion(json!({"prompt": prompt, "n": n})));
    let alone = texts.map(|prompt| text(&ask(json!(prompt), 1)).to_owned());
    assert_ne!(alone[0], alone[1]);
    assert_eq!(text(&ask(json!(ids[1]), 1)), alone[1]);

    for batch in [json!(texts), json!(ids)] {
        let reply = ask(batch, 2);
        assert_eq!(list(&reply["choices"]).len(), 4);
        for (index, choice) in list(&reply["choices"]).iter().enumerate() {
            assert_eq!(
                (&choice["index"], &choice["text"]),
                (&json!(index), &json!(alone[index / 2]))
            );
        }
        assert_eq!(reply["usage"]["prompt_tokens"], ids[0].len() + ids[1].len());
        assert_eq!(reply["usage"]["completion_tokens"], 4 * 8);
    }
}

#[test]
fn a_seed_repeats_a_sampled_reply_and_minus_one_is_no_seed() {
    let server = llama(&[]);
    let sample = |seed: Value| {
        let edits = json!({"seed": seed, "n": 2, "temperature": 2, "top_p": 1, "max_tokens": 24});
        server.ask(&completion(edits))["choices"].take()
    };
    for seed in [json!(7), json!(-7), json!(i64::MIN), json!(u64::MAX - 1)] {
        let choices = sample(seed.clone());
        assert_eq!(choices, sample(seed));
        assert_ne!(choices[0]["text"], choices[1]["text"]);
    }
    assert_ne!(sample(json!(7)), sample(json!(-7)));
    assert_ne!(sample(json!(-1)), sample(json!(-1)));
}

#[test]
fn each_sampling_field_reaches_the_sampler() {
    let server = llama(&[]);
    let ask = |base: &Value, edits| text(&server.ask(&with(base, edits))).to_owned();
    let greedy = completion(json!({"max_tokens": 200}));
    let hot = with(&greedy, json!({"temperature": 2, "top_p": 1, "seed": 1}));
    let plain = ask(&greedy, json!({}));
    assert_ne!(ask(&hot, json!({})), plain);
    for narrow in [json!({"top_k": 1}), json!({"top_p": 1e-6}), json!({"min_p": 1})] {
        assert_eq!(ask(&hot, narrow.clone()), plain, "{narrow}");
    }
    let penalties = ["repetition_penalty", "presence_penalty", "frequency_penalty"];
    for name in penalties {
        assert_ne!(ask(&greedy, json!({name: 2})), plain, "{name}");
    }
}

#[test]
fn stops_are_reported_and_left_out_unless_asked_for() {
    let server = llama(&[]);
    let a = server.ids("a")[0];
    let end =
        |edits| ending(&server.ask(&with(&completion(json!({"logit_bias": forcing(a)})), edits)));
    assert_eq!(end(json!({"stop": "aaa"})), json!(["", "stop", "aaa", 3]));
    assert_eq!(end(json!({"stop": ["b", "ab"]})), json!(["aaaaaaaa", "length", null, 8]));
    assert_eq!(end(json!({"stop_token_ids": [a]})), json!(["", "stop", a, 1]));
    assert_eq!(
        end(json!({"stop": ["b", "aa"], "include_stop_str_in_output": true})),
        json!(["aa", "stop", "aa", 2])
    );
}

#[test]
fn the_end_token_obeys_min_tokens_ignore_eos_and_skip_special_tokens() {
    let server = llama(&[]);
    let eager =
        completion(json!({"logit_bias": forcing(EOS), "max_tokens": 5, "ignore_eos": false}));
    let end = |edits| ending(&server.ask(&with(&eager, edits)));
    assert_eq!(end(json!({})), json!(["", "stop", null, 1]));
    assert_eq!(list(&end(json!({"min_tokens": 3})))[1..], [json!("stop"), json!(null), json!(4)]);
    assert_eq!(end(json!({"ignore_eos": true})), json!(["", "length", null, 5]));
    assert_eq!(
        end(json!({"ignore_eos": true, "skip_special_tokens": false})),
        json!(["<|im_end|>".repeat(5), "length", null, 5])
    );
}

#[test]
fn add_special_tokens_decides_the_bos() {
    let server = llama(&[]);
    let first = |edits| {
        let body = json!({"echo": true, "logprobs": 0, "return_tokens_as_token_ids": true});
        server.ask(&with(&completion(body), edits))["choices"][0]["logprobs"]["tokens"][0].take()
    };
    assert_eq!(first(json!({"prompt": "a"})), format!("token_id:{BOS}"));
    assert_eq!(
        first(json!({"prompt": "a", "add_special_tokens": false})),
        format!("token_id:{}", server.ids("a")[0])
    );
}

#[test]
fn echo_puts_the_prompt_before_the_answer() {
    let server = llama(&[]);
    for prompt in [json!("The rope"), json!(server.ids("The rope"))] {
        let body = completion(json!({"prompt": prompt}));
        let answer = text(&server.ask(&body)).to_owned();
        assert_eq!(
            text(&server.ask(&with(&body, json!({"echo": true})))),
            format!("The rope{answer}")
        );
        let only = server.ask(&with(&body, json!({"echo": true, "max_tokens": 0})));
        assert_eq!(ending(&only), json!(["The rope", "length", null, 0]));
    }
}

#[test]
fn a_repeated_prompt_reports_its_cached_tokens_once() {
    let server = llama(&["--block-size", "16"]);
    let body = completion(json!({"prompt": (10..110).collect::<Vec<_>>(), "n": 3}));
    let cached = || server.ask(&body)["usage"]["prompt_tokens_details"]["cached_tokens"].take();
    assert_eq!([cached(), cached()], [0, 96]);
}

#[test]
fn a_huge_max_tokens_is_capped_but_a_long_prompt_is_refused() {
    let server = llama(&["--max-model-len", "256"]);
    let body = |length| completion(json!({"prompt": vec![7; length], "max_tokens": 32000}));
    let reply = server.ask(&body(200));
    assert_eq!(reply["usage"]["completion_tokens"], 56);
    assert_eq!(reply["choices"][0]["finish_reason"], "length");

    let reply = server.post(COMPLETIONS, &body(300));
    let message = reply.refused("prompt");
    assert!(message.contains("300") && message.contains("256"), "{message}");
    assert_eq!(reply.error(400)["code"], "context_length_exceeded");
}
