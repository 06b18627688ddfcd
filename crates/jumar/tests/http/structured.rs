//! Answers under a grammar, from a model with random weights that would never keep to one.

use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, Server, with};
use crate::{chat, completion, list, llama, text};

fn schema() -> Value {
    let peaks =
        json!({"type": "array", "items": {"enum": ["K2", "梅里"]}, "minItems": 4, "maxItems": 6});
    let height = json!({"type": "integer", "minimum": 6000, "maximum": 8848});
    json!({"type": "object", "properties": {"peaks": peaks, "height": height},
           "required": ["peaks", "height"], "additionalProperties": false})
}

fn is_valid(text: &str) -> bool {
    let json: Value = serde_json::from_str(text).unwrap();
    let (peaks, height) = (list(&json["peaks"]), json["height"].as_u64().unwrap());
    (4..=6).contains(&peaks.len())
        && peaks.iter().all(|peak| peak == "K2" || peak == "梅里")
        && (6000..=8848).contains(&height)
}

/// The model may choose to think, and would never stop.
fn sampled(seed: u64, edits: Value) -> Value {
    let base = json!({"temperature": 1.5, "max_tokens": 400, "thinking_token_budget": 2});
    with(&with(&base, json!({"seed": seed})), edits)
}

#[test]
fn each_form_is_kept_on_both_routes() {
    let server = llama(&[]);
    let format = json!({"type": "json_schema", "json_schema": {"name": "n", "schema": schema()}});
    let is_pitch: fn(&str) -> bool = |text| ["5a", "5b", "6a", "6b"].contains(&text);
    let gbnf = "root ::= [56] (\"a\" | \"b\")";
    for (edits, check) in [
        (json!({"response_format": format}), is_valid as fn(&str) -> bool),
        (json!({"structured_outputs": {"json": schema()}}), is_valid),
        (json!({"guided_json": schema().to_string()}), is_valid),
        (json!({"structured_outputs": {"regex": "[56][ab]"}}), is_pitch),
        (json!({"guided_regex": "[56][ab]", "min_tokens": 9}), is_pitch),
        (json!({"structured_outputs": {"choice": ["5a", "6b"]}}), is_pitch),
        (json!({"guided_choice": ["5a", "6b"], "top_k": 40, "top_p": 0.9}), is_pitch),
        (json!({"structured_outputs": {"grammar": gbnf}}), is_pitch),
        (json!({"guided_grammar": "start: /[56]/ (\"a\" | \"b\")"}), is_pitch),
    ] {
        for body in [chat(sampled(1, edits.clone())), completion(sampled(2, edits))] {
            let reply = server.ask(&body);
            assert!(check(text(&reply)), "{body}: {reply}");
            assert_eq!(reply["choices"][0]["finish_reason"], "stop");
        }
    }
    let batch = server.ask(&completion(json!({"guided_json": schema(), "n": 32, "max_tokens": 1})));
    assert_eq!(list(&batch["choices"]).len(), 32);
    let object = server.ask(&chat(sampled(
        1,
        json!({"response_format": {"type": "json_object"}, "max_tokens": 8}),
    )));
    assert!(text(&object).starts_with('{'));
}

#[test]
fn a_bad_form_is_refused_with_the_reason() {
    let server = llama(&[]);
    let format = |schema| json!({"type": "json_schema", "json_schema": {"schema": schema}});
    for (field, words, edits) in [
        (
            "response_format",
            "at #/type: \"x\" is none of",
            json!({"response_format": format(json!({"type": "x"}))}),
        ),
        (
            "response_format.json_schema",
            "required",
            json!({"response_format": {"type": "json_schema"}}),
        ),
        ("structured_outputs.regex", "unclosed", json!({"structured_outputs": {"regex": "("}})),
        ("guided_json", "not valid JSON", json!({"guided_json": "{"})),
        ("guided_choice", "guided_regex", json!({"guided_regex": "a", "guided_choice": ["a"]})),
        ("guided_regex", "lower n", json!({"guided_regex": "a", "n": 128})),
    ] {
        let message = server.post(CHAT, &chat(edits)).refused(field);
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_tool_that_is_not_strict_never_fails_a_request() {
    let server = llama(&[]);
    let members = json!({
        "id": {"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX},
        "count": {"type": "int"},
        "word": {"type": "string", "pattern": r"\bx"},
    });
    let tools = |strict| {
        let parameters = json!({"type": "object", "properties": members, "required": null});
        let odd = json!({"name": "g", "parameters": parameters, "strict": strict});
        let tools =
            [json!({"name": "f"}), odd].map(|it| json!({"type": "function", "function": it}));
        chat(json!({"tools": tools, "tool_choice": "required"}))
    };
    assert_eq!(server.ask(&tools(false))["usage"]["completion_tokens"], 8);
    let message = server.post(CHAT, &tools(true)).refused("tools[1].function.parameters");
    assert!(message.contains("at #/properties/count/type"), "{message}");
}

fn at_once(server: &Server, bodies: &[Value]) -> Vec<Value> {
    std::thread::scope(|scope| {
        let ask = |body| scope.spawn(move || server.ask(body)["choices"].take());
        let threads: Vec<_> = bodies.iter().map(ask).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn guesses_batches_and_preemption_change_nothing() {
    // The answers of one request crowd the cache, even if no two requests overlap.
    let edits = json!({"guided_json": schema(), "logprobs": 1, "n": 8, "max_tokens": 200});
    let bodies: Vec<_> = (0..3).map(|seed| completion(sampled(seed, edits.clone()))).collect();
    let alone = llama(&[]);
    let expected: Vec<_> = bodies.iter().map(|body| alone.ask(body)["choices"].take()).collect();

    // The cache holds one sequence of the full context, and no more.
    let crowded = llama(&[
        "--speculative-config={\"method\": \"ngram\", \"num_speculative_tokens\": 4, \
         \"prompt_lookup_min\": 1, \"adaptive\": false}",
        "--max-model-len=256",
        "--kv-cache-memory-bytes=65536",
    ]);
    assert_eq!(at_once(&crowded, &bodies), expected);
    assert!(crowded.metric("num_preemptions_total") > 0.0);
}

#[test]
fn a_grammar_that_proves_too_costly_fails_alone() {
    let server = llama(&[]);
    let plain = completion(json!({"max_tokens": 300}));
    let expected = server.ask(&plain)["choices"].take();
    let ambiguous = "start: s \"c\"\ns: s s | /[ab]/";
    let never_ends = json!({server.ids("c")[0].to_string(): -100});
    let costly = json!({"guided_grammar": ambiguous, "max_tokens": 2000, "logit_bias": never_ends});
    std::thread::scope(|scope| {
        scope.spawn(|| server.post(COMPLETIONS, &completion(costly)).refused("guided_grammar"));
        assert_eq!(server.ask(&plain)["choices"], expected);
    });
    server.await_metric("num_requests_running", 0.0);
}

#[test]
fn a_prompt_can_be_cut_to_its_end() {
    let server = llama(&["--max-model-len", "64"]);
    for (edits, kept) in [
        (json!({"truncate_prompt_tokens": 5, "priority": 2}), 5),
        (json!({"truncate_prompt_tokens": -1}), 56),
    ] {
        let body = completion(with(&edits, json!({"prompt": "rope ".repeat(80)})));
        assert_eq!(server.ask(&body)["usage"]["prompt_tokens"], kept);
    }
}
