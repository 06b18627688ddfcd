//! The ways in which clients, and other servers' manuals, spell the same request.

use serde_json::{Value, json};

use super::{PROMPT, TRITON, TRITON_INFER, asking, speaking};
use crate::support::{CHAT, COMPLETIONS, Server, call, fixture, with};
use crate::{chat, completion, list, llama, says, text};

/// The data URL in one of the vision fixture's cases. `kind` is `image` or `video`.
fn url(kind: &str) -> String {
    let cases = std::fs::read(fixture("qwen2_5_vl").with_file_name("cases.json")).unwrap();
    let cases: Value = serde_json::from_slice(&cases).unwrap();
    let case = list(&cases["cases"]).iter().find(|case| case["name"] == kind).unwrap();
    let part = &case["request"]["messages"][0]["content"][0];
    part[format!("{kind}_url")]["url"].as_str().unwrap().into()
}

#[test]
fn half_a_surrogate_pair_is_read_as_the_replacement_character() {
    let server = llama(&[]);
    let cut = "done \u{fffd}";
    for (path, body, answer) in [
        (CHAT, chat(json!({"messages": [says("user", cut)], "user": cut})), "choices"),
        (COMPLETIONS, completion(json!({"prompt": cut, "stop": cut, "echo": true})), "choices"),
        ("/tokenize", json!({"prompt": cut}), "tokens"),
        ("/infer", json!({"inputs": cut, "parameters": {"do_sample": false}}), "generated_text"),
    ] {
        let sent = body.to_string().replace('\u{fffd}', r"\ud83d");
        let reply = call(&server.address, "POST", path, &[], sent.as_bytes()).ok();
        assert_eq!(reply[answer], server.post(path, &body).ok()[answer], "{sent}");
    }

    let calling = |arguments: &str| {
        let call = json!({"type": "function", "function": {"name": "f", "arguments": arguments}});
        let turn = json!({"role": "assistant", "tool_calls": [call]});
        server.rendered(&json!({"messages": [says("user", "Go"), turn]}))
    };
    assert_eq!(calling(r#"{"a": "\ud83d"}"#), calling(r#"{"a": "\ufffd"}"#));
}

#[test]
fn loose_numbers_and_booleans_mean_what_strict_ones_do() {
    let server = llama(&[]);
    let strict = json!({
        "max_tokens": 6, "temperature": 0.7, "seed": 5, "n": 2, "top_k": 40, "ignore_eos": true,
        "logit_bias": {"9": 2}, "stop_token_ids": [7], "stream": false, "use_beam_search": false,
    });
    let loose = json!({
        "max_tokens": 6.0, "temperature": "0.7", "seed": "5", "n": "2.0", "top_k": 40.0,
        "ignore_eos": "true", "logit_bias": {"9": "2"}, "stop_token_ids": [7.0], "stream": 0,
        "use_beam_search": "False",
    });
    for request in [completion, chat] {
        let [strict, loose] = [&strict, &loose].map(|edits| server.ask(&request(edits.clone())));
        assert_eq!(loose["choices"], strict["choices"]);
    }
    let continued = |ids| server.ask(&completion(json!({"prompt": ids})))["choices"].take();
    assert_eq!(continued(json!([5.0, 6.0])), continued(json!([5, 6])));
    server.post(CHAT, &chat(json!({"max_tokens": 6000.5}))).refused("max_tokens");
}

#[test]
fn a_schema_or_a_grammar_is_obeyed_under_other_servers_names() {
    let server = llama(&[]);
    let (schema, grammar) = (json!({"const": {"a": 1}}), r#"root ::= "{\"a\":1}""#);
    for edits in [
        json!({"response_format": {"type": "json_object", "schema": schema}}),
        json!({"response_format": {"type": "json_schema", "schema": schema}}),
        json!({"json_schema": schema}),
        json!({"json_schema": schema.to_string(), "grammar": ""}),
        json!({"regex": r#"\{"a":1\}"#}),
        json!({"grammar": grammar}),
        json!({"ebnf": grammar}),
    ] {
        let reply = server.ask(&with(&completion(json!({"max_tokens": 100})), edits.clone()));
        let answer = serde_json::from_str::<Value>(text(&reply)).ok();
        assert_eq!(answer, Some(json!({"a": 1})), "{edits}");
    }
}

#[test]
fn a_switch_for_thinking_is_obeyed_or_refused_with_the_spelling_that_works() {
    let server = Server::start(fixture("qwen3"), &[]);
    let off = json!({"chat_template_kwargs": {"enable_thinking": false}});
    let thinks = |edits: Value| !server.rendered(&chat(edits)).contains("</think>");
    assert!(thinks(json!({})) && thinks(json!({"enable_thinking": true})) && !thinks(off.clone()));
    assert!(!thinks(json!({"enable_thinking": false})));
    assert!(!thinks(json!({"chat_template_kwargs": {"enable_thinking": "false"}})));

    for (field, value, advice) in [
        ("extra_body", off, "top of the body"),
        ("think", json!(false), "enable_thinking"),
        ("thinking", json!({"type": "disabled"}), "enable_thinking"),
        ("reasoning", json!({"effort": "none"}), "reasoning_effort"),
        ("reasoning_budget", json!(0), "thinking_token_budget"),
        ("thinking_budget", json!(-2), "-1 or more"),
    ] {
        let message = server.post(CHAT, &chat(json!({field: value}))).refused(field);
        assert!(message.contains(advice), "{message}");
    }
}

#[test]
fn a_thinking_part_is_the_turns_reasoning() {
    let template = "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}]{% endfor %}";
    let server = llama(&["--chat-template", template]);
    let parts = json!([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "Yes"}]);
    let messages = [says("user", "Well?"), says("assistant", parts), says("user", "And?")];
    let prompt = server.rendered(&json!({"messages": messages}));
    assert!(prompt.contains("[hm|Yes]"), "{prompt}");
}

#[test]
fn every_spelling_of_a_picture_shows_the_same_one() {
    let server = Server::start(fixture("qwen2_5_vl"), &[]);
    let seen = |part: Value| {
        let content = json!([part, {"text": "What?"}]);
        server.ask(&chat(json!({"messages": [says("user", content)], "logprobs": true})))["choices"]
            .take()
    };
    for kind in ["image", "video"] {
        let (long, url) = (format!("{kind}_url"), url(kind));
        let expected = seen(json!({"type": long, &long: {"url": url}}));
        for part in [
            json!({"type": kind, kind: url}),
            json!({"type": kind, "url": url}),
            json!({"type": kind, &long: url}),
            json!({&long: url}),
            json!({kind: url}),
        ] {
            assert_eq!(seen(part), expected, "{kind}");
        }
    }
    let image = |kind| seen(json!({"type": kind, "image_url": url("image")}));
    assert_eq!(image("input_image"), image("image_url"));

    let refused = |part: Value, field: &str| {
        let body = chat(json!({"messages": [says("user", json!([part]))]}));
        server.post(CHAT, &body).refused(&format!("messages[0].content[0].{field}"));
    };
    refused(json!({"text": "What?", "image": url("image")}), "type");
    refused(json!({"type": "video", "video": []}), "video");
    refused(json!({"type": "image", "image": "data:image/png;base64,@@@@"}), "image");
}

#[test]
fn tgis_link_is_a_picture_to_a_model_that_can_see() {
    let (image, greedy) = (url("image"), json!({"max_new_tokens": 4, "details": true}));
    let answer = |server: &Server, inputs: Value| {
        server.post("/generate", &json!({"inputs": inputs, "parameters": greedy})).ok()
    };
    let server = Server::start(fixture("qwen2_5_vl"), &[]);
    let parts = json!(["Look: ", {"type": "image_url", "image_url": image}, "What is ![](it?"]);
    let linked = format!("Look: ![]({image})What is ![](it?");
    assert_eq!(answer(&server, json!(linked)), answer(&server, parts));
    let crowd = server.post("/generate", &json!({"inputs": "![]()".repeat(2000)}));
    assert!(crowd.flat_error(422, "validation").starts_with("inputs: may link to"));

    let (blind, markdown) = (llama(&[]), "![](a.png)");
    let length = &answer(&blind, json!(markdown))["details"]["input_length"];
    assert_eq!(*length, blind.tokenize(&json!({"prompt": markdown})).len());
}

#[test]
fn no_route_drops_a_field_that_another_honours_or_refuses() {
    let server = llama(&speaking("openai", &[]));
    let tensor = json!({"shape": [1], "datatype": "UINT32", "data": [5]});
    for (name, value) in [
        ("logit_bias", json!({"5": 100})),
        ("guided_json", json!({"type": "object"})),
        ("response_format", json!({"type": "json_object"})),
        ("bad_words", json!(["rope"])),
    ] {
        let (fields, field) = (json!({name: value}), format!("parameters.{name}"));
        for path in ["/infer", TRITON] {
            server.post(path, &asking(fields.clone())).refused(&field);
            server.post(path, &with(&asking(json!({})), fields.clone())).refused(name);
        }
        let message =
            server.post("/generate", &asking(fields.clone())).flat_error(422, "validation");
        assert!(message.starts_with(&field), "{message}");
        let nested = json!({"inputs": [with(&tensor, json!({"parameters": fields}))]});
        server.post(TRITON_INFER, &nested).refused(&format!("inputs[0].{field}"));
    }
    let scored = server.post("/generate", &completion(json!({"logprobs": 1})));
    assert!(scored.flat_error(422, "validation").starts_with("logprobs: "));
    let misplaced = server.post("/infer", &json!({"inputs": PROMPT, "max_new_tokens": 99}));
    assert!(misplaced.refused("max_new_tokens").ends_with("belongs in parameters"));
}

#[test]
fn a_field_in_the_wrong_place_is_refused_with_the_right_one() {
    let server = llama(&speaking("mindie", &[]));
    let refusal =
        |path, body: &Value| server.post(path, body).flat_error(422, "Input Validation Error");
    let short = json!({"max_new_tokens": 2});
    let tensor = json!({"shape": [1], "datatype": "UINT32", "data": [5]});
    let tensors = json!({"inputs": [tensor], "parameters": short});
    let texts = ["/", "/generate", "/generate_stream", "/infer", TRITON];
    let routes = texts.map(|path| (path, asking(short.clone())));
    for (path, body) in routes.into_iter().chain([(TRITON_INFER, tensors)]) {
        let misplaced = json!({
            "temperature": 0, "seed": 1, "max_tokens": 9, "stop": "a", "ignore_eos": true,
            "details": true, "return_full_text": true, "truncate": 1, "timeout": 5, "priority": 1,
        });
        for (name, value) in misplaced.as_object().unwrap() {
            let message = refusal(path, &with(&body, json!({name: value})));
            assert_eq!(message, format!("{name}: belongs in parameters"), "{path}");
        }
        assert!(refusal(path, &with(&body, json!({"echo": true}))).starts_with("echo: "));

        let harmless = json!({
            "id": "r1", "model": "tiny", "stream": false, "echo": false, "seed": null, "user": "me",
        });
        assert_eq!(server.post(path, &with(&body, harmless)).status, 200, "{path}");
    }

    let message = refusal("/generate", &completion(json!({"parameters": short})));
    assert!(message.starts_with("parameters: ") && message.contains("top of the body"));
    server.post("/generate", &completion(json!({"parameters": {}}))).ok();
}
