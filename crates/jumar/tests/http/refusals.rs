//! A mistake gets OpenAI's error, naming the field, before any stream starts.

use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, call, route, with};
use crate::{VOCABULARY, chat, completion, llama, says};

#[track_caller]
fn all_refused(request: impl Fn(Value) -> Value, cases: &[(&str, Value)]) {
    let server = llama(&[]);
    for (field, edits) in cases {
        for stream in [false, true] {
            let body = with(&request(json!({"stream": stream})), edits.clone());
            server.post(route(&body), &body).refused(field);
        }
    }
    assert_eq!(server.ask(&request(json!({})))["usage"]["completion_tokens"], 8);
}

#[test]
fn fields_of_both_routes() {
    let values = [
        ("max_tokens", json!(-5)),
        ("max_tokens", json!(2.5)),
        ("max_completion_tokens", json!("many")),
        ("temperature", json!(-1)),
        ("temperature", json!(1e300)),
        ("top_p", json!(1.5)),
        ("top_k", json!(-7)),
        ("min_p", json!(2)),
        ("presence_penalty", json!(9)),
        ("frequency_penalty", json!(-9)),
        ("repetition_penalty", json!(0)),
        ("n", json!(0)),
        ("n", json!(u64::MAX)),
        ("best_of", json!(2)),
        ("seed", json!("lucky")),
        ("stop", json!(7)),
        ("stop_token_ids", json!([VOCABULARY])),
        ("stream", json!("please")),
        ("stream_options", json!(true)),
        ("prompt_logprobs", json!(21)),
        ("logit_bias", json!({"rope": 5})),
        ("logit_bias", json!({VOCABULARY.to_string(): 5})),
        ("response_format", json!("haiku")),
        ("guided_choice", json!([])),
        ("truncate_prompt_tokens", json!(0)),
        ("use_beam_search", json!(true)),
    ];
    let cases = values.map(|(field, value)| (field, json!({field: value})));
    all_refused(completion, &cases);
    all_refused(chat, &cases);
}

#[test]
fn fields_of_completions() {
    let cases = [
        ("prompt", json!({"prompt": null})),
        ("prompt", json!({"prompt": {"text": "a"}})),
        ("prompt", json!({"prompt": []})),
        ("prompt", json!({"prompt": [[5], []]})),
        ("prompt", json!({"prompt": [5, VOCABULARY]})),
        ("prompt[0]", json!({"prompt": [u64::MAX]})),
        ("prompt[1]", json!({"prompt": [5, -1]})),
        ("prompt[1]", json!({"prompt": ["a", [5]]})),
        ("logprobs", json!({"logprobs": 21})),
        ("logprobs", json!({"logprobs": 21, "echo": true})),
        ("prompt_logprobs", json!({"prompt_logprobs": 1, "stream": true})),
        ("suffix", json!({"suffix": "the end"})),
    ];
    all_refused(completion, &cases);
}

#[test]
fn fields_of_chat() {
    let one = |message: Value| json!({"messages": [message]});
    let cases = [
        ("messages", json!({"messages": []})),
        ("messages", json!({"messages": "Hello"})),
        ("messages", one(says("user", "one two three ".repeat(2000)))),
        ("messages[0].role", one(json!({"content": "Hello"}))),
        ("messages[0].role", one(says("narrator", "Hello"))),
        ("messages[0].content", one(json!({"role": "user", "contents": "Hello"}))),
        ("messages[0].content", one(says("user", 7))),
        ("messages[0].content[0].type", one(says("user", json!([{"type": "input_audio"}])))),
        ("messages[0].content[0].text", one(says("user", json!([{"type": "text"}])))),
        ("top_logprobs", json!({"logprobs": true, "top_logprobs": 21})),
        ("top_logprobs", json!({"logprobs": false, "top_logprobs": 1})),
        (
            "continue_final_message",
            json!({"continue_final_message": true, "add_generation_prompt": true}),
        ),
        ("chat_template_kwargs", json!({"chat_template_kwargs": []})),
        ("add_special_tokens", json!({"add_special_tokens": true})),
        ("echo", json!({"echo": true})),
    ];
    all_refused(chat, &cases);
}

#[test]
fn null_neutral_and_unknown_fields_change_nothing() {
    let server = llama(&[]);
    let nulls = "model n seed stop top_p logit_bias logprobs top_logprobs echo stream stream_options \
        tools tool_choice response_format prompt_logprobs max_completion_tokens chat_template_kwargs";
    let nulls: Value = nulls.split_whitespace().map(|name| (name, Value::Null)).collect();
    let harmless = json!({
        "best_of": 1, "use_beam_search": false, "suffix": "", "bad_words": [], "stop": [],
        "response_format": {"type": "text", "json_schema": null},
        "user": "ann", "priority": 3, "invented": {"by": ["a", "client"]},
    });
    for request in [completion, chat] {
        let plain = server.ask(&request(json!({})))["choices"].take();
        assert_eq!(server.ask(&request(nulls.clone()))["choices"], plain);
        assert_eq!(server.ask(&request(harmless.clone()))["choices"], plain);
    }
}

#[test]
fn a_body_that_is_not_a_json_object() {
    let server = llama(&[]);
    let bodies: [&[u8]; 5] =
        [b"", b"[1, 2]", b"{\"prompt\": \"He", b"{\"prompt\": \"caf\xe9\"}", b"{} x"];
    for body in bodies {
        let error = call(&server.address, "POST", COMPLETIONS, &[], body).error(400);
        assert!(error["message"].as_str().unwrap().contains("not valid JSON"), "{error}");
    }
}

#[test]
fn unknown_routes_methods_and_models() {
    let server = llama(&[]);
    let error = server.post("/v1/complete", &completion(json!({}))).error(404);
    assert!(error["message"].as_str().unwrap().starts_with("/v1/complete"));
    for (reply, allowed) in
        [(server.get(CHAT), "POST"), (server.post("/health", &json!({})), "GET,HEAD")]
    {
        reply.error(405);
        assert_eq!(reply.headers["allow"], allowed);
    }
    let error = server.post(CHAT, &chat(json!({"model": "other"}))).error(404);
    assert_eq!([&error["param"], &error["code"]], ["model", "model_not_found"]);
}

#[test]
fn every_refusal_for_length_has_the_sentence_that_agents_look_for() {
    let long = "one two three ".repeat(100_000);
    for (flag, most) in [("--max-model-len", 128), ("--max-input-tokens", 100)] {
        let server = llama(&[flag, &most.to_string()]);
        let sentence = format!("This model's maximum context length is {most} tokens.");
        let tool =
            json!({"type": "function", "function": {"name": "f", "description": long[..2000]}});
        for (body, size) in [
            (completion(json!({"prompt": vec![7; 610]})), "610 tokens"),
            (completion(json!({"prompt": [[7], vec![7; 610]], "stream": true})), "610 tokens"),
            (completion(json!({"prompt": long})), "1400000 bytes"),
            (chat(json!({"messages": [says("user", long.as_str())]})), "bytes"),
            (chat(json!({"tools": [tool]})), "tokens"),
        ] {
            let error = server.post(route(&body), &body).error(400);
            let message = error["message"].as_str().unwrap();
            let after = message.split_once(&sentence).map(|(_, after)| after);
            assert!(after.is_some_and(|after| after.contains(size)), "{message}");
            assert_eq!(error["code"], "context_length_exceeded");
        }
        for (messages, status) in
            [(vec![says("user", "a"); 30_000], 400), (vec![says("user", long.as_str()); 13], 413)]
        {
            let error = server.post(CHAT, &chat(json!({"messages": messages}))).error(status);
            assert!(error["message"].as_str().unwrap().ends_with(&sentence), "{error}");
        }
    }
}
