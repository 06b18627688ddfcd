//! What the routes answer, and what their parameters do.

use serde_json::{Value, json};

use super::{PROMPT, TRITON, TRITON_INFER, TRITON_STREAM, asking, configured, for_route, speaking};
use crate::support::{CHAT, COMPLETIONS, Server, call, fixture, variant, with};
use crate::{chat, completion, list, llama, says, text};

/// Each stream, and where in its events the text is.
const STREAMS: [(&str, &str); 5] = [
    (COMPLETIONS, "/choices/0/text"),
    ("/generate", "/text/0"),
    ("/generate_stream", "/token/text"),
    (TRITON_STREAM, "/text_output"),
    ("/infer", "/token/text"),
];

/// A body for any of [`STREAMS`], with `sampling` in the place that each looks for it.
fn streamed(sampling: Value) -> Value {
    let parameters = with(&sampling, json!({"max_new_tokens": 24, "ignore_eos": true}));
    let top = json!({"prompt": PROMPT, "max_tokens": 24, "ignore_eos": true, "stream": true});
    with(&with(&asking(parameters), top), sampling)
}

fn pieces(server: &Server, (path, place): (&str, &str), body: &Value) -> Vec<String> {
    let events = server.post(path, &for_route(path, body)).values();
    let pieces = events.iter().filter_map(|event| event.pointer(place)?.as_str());
    pieces.map(String::from).collect()
}

fn generated(server: &Server, path: &str, parameters: Value) -> String {
    server.post(path, &asking(parameters)).ok()["generated_text"].as_str().unwrap().to_owned()
}

#[test]
fn every_route_gives_the_same_answer_whole_or_streamed() {
    let server = llama(&speaking("mindie", &[]));
    let body = streamed(json!({"temperature": 1.3, "top_k": 50, "top_p": 0.95, "seed": 7}));
    let whole = with(&body, json!({"stream": false}));
    let expected = text(&server.ask(&whole)).to_owned();
    let tgi = with(&whole, json!({"prompt": null}));

    let post = |path, body: &Value| server.post(path, &for_route(path, body));
    assert_eq!(post("/generate", &whole).ok()["text"][0], format!("{PROMPT} {expected}"));
    assert_eq!(post("/generate", &tgi).ok()["generated_text"], expected);
    assert_eq!(post("/", &tgi).ok()[0]["generated_text"], expected);
    assert_eq!(post(TRITON, &whole).ok()["text_output"], expected);
    assert_eq!(post("/infer", &whole).ok()["generated_text"], expected);
    for stream in &STREAMS[..4] {
        assert_eq!(pieces(&server, *stream, &body).concat(), expected, "{stream:?}");
    }
    for path in ["/generate_stream", "/infer"] {
        assert_eq!(pieces(&server, (path, "/generated_text"), &body), [expected.as_str()]);
    }

    let (ids, parameters) = (server.tokenize(&json!({"prompt": PROMPT})), &body["parameters"]);
    let detailed = with(parameters, json!({"details": true}));
    let native =
        server.post("/infer_token", &json!({"input_id": ids, "parameters": detailed})).ok();
    assert_eq!(native["generated_text"], expected);
    let input = json!({"name": "input0", "shape": [ids.len()], "datatype": "UINT32", "data": ids});
    for body in [
        json!({"inputs": [input], "parameters": parameters}),
        json!({"inputs": [with(&input, json!({"parameters": {}}))], "parameters": parameters}),
        json!({"inputs": [with(&input, json!({"parameters": parameters}))]}),
    ] {
        let output = &server.post(TRITON_INFER, &body).ok()["outputs"][0];
        assert_eq!(output["data"], native["details"]["generated_token_ids"]);
    }
}

#[test]
fn with_full_text_each_event_has_all_the_text_so_far() {
    let [plain, full] = [false, true].map(|on| configured(json!({"fullTextEnabled": on})));
    let body = with(&streamed(json!({"temperature": 0.5, "seed": 1})), json!({"echo": true}));
    let talk = chat(json!({"stream": true}));
    let streams = STREAMS.map(|stream| (stream, &body));
    for (stream, body) in streams.into_iter().chain([((CHAT, "/choices/0/delta/content"), &talk)]) {
        let pieces_so_far = pieces(&plain, stream, body);
        let sums = (1..=pieces_so_far.len()).map(|count| pieces_so_far[..count].concat());
        assert!(pieces_so_far.len() > 3);
        assert_eq!(pieces(&full, stream, body), sums.collect::<Vec<_>>(), "{stream:?}");
    }
    let whole = plain.ask(&chat(json!({})));
    assert_eq!(pieces(&full, (CHAT, "/full_text"), &talk), [text(&whole)]);
    assert_eq!(pieces(&plain, (CHAT, "/full_text"), &talk), [""; 0]);
}

#[test]
fn each_dialect_has_its_own_defaults() {
    let silent = json!({"do_sample": null, "temperature": null, "top_p": null});
    let model = variant("llama", "generation_config.json", silent);
    let [openai, mindie] = ["openai", "mindie"]
        .map(|dialect| Server::start(model.path(), &speaking(dialect, &["--max-model-len", "64"])));

    let unsaid = completion(json!({"temperature": null, "max_tokens": null, "seed": 1}));
    let greedy = with(&unsaid, json!({"temperature": 0}));
    assert_ne!(text(&openai.ask(&unsaid)), text(&openai.ask(&greedy)));
    assert_eq!(text(&mindie.ask(&unsaid)), text(&mindie.ask(&greedy)));
    assert_eq!(openai.ask(&unsaid)["usage"]["completion_tokens"], 16);
    assert_eq!(mindie.ask(&unsaid)["usage"]["total_tokens"], 64);

    let base = json!({"max_new_tokens": 12, "ignore_eos": true, "seed": 1});
    let samples = |server: &Server, edits: Value| {
        generated(server, "/generate", with(&base, edits))
            != generated(server, "/generate", base.clone())
    };
    for (edits, expected) in [
        (json!({"temperature": 0}), [false, false]),
        (json!({"do_sample": true}), [true, true]),
        (json!({"top_k": 300}), [true, true]),
        (json!({"do_sample": false, "temperature": 2}), [true, false]),
    ] {
        assert_eq!([&openai, &mindie].map(|it| samples(it, edits.clone())), expected, "{edits}");
    }
    let unlimited = asking(json!({"details": true, "ignore_eos": true}));
    let [open, capped] = [&openai, &mindie].map(|it| it.post("/generate", &unlimited).ok());
    let count = |reply: &Value, name| reply["details"][name].as_u64().unwrap();
    assert_eq!(count(&open, "input_length") + count(&open, "generated_tokens"), 64);
    assert_eq!(count(&capped, "generated_tokens"), 20);

    // TGI keeps the stop sequence, and MindIE does not.
    let whole = generated(&mindie, "/generate", base.clone());
    let stop = whole.chars().skip(2).find(char::is_ascii_alphabetic).unwrap();
    let (before, _) = whole.split_once(stop).unwrap();
    let stopping = with(&base, json!({"stop": [stop], "details": true}));
    assert_eq!(generated(&openai, "/generate", stopping.clone()), format!("{before}{stop}"));
    let reply = mindie.post("/infer", &asking(stopping)).ok();
    assert_eq!(reply["generated_text"], before);
    assert_eq!(reply["details"]["finish_reason"], "stop_sequence");
}

#[test]
fn a_grammar_gives_the_answer_its_form() {
    let server = llama(&speaking("openai", &[]));
    let held = |kind, value| json!({"grammar": {"type": kind, "value": value}});
    let schema = json!({"const": 42});
    for grammar in [json!("42"), schema.clone(), json!(schema.to_string())] {
        let kind = if grammar == "42" { "regex" } else { "json" };
        assert_eq!(generated(&server, "/generate", held(kind, grammar)), "42");
    }
    let vllm = json!({"prompt": "a", "guided_regex": "42"});
    assert_eq!(server.post("/generate", &vllm).ok()["text"][0], "a42");
    for wrong in [json!("("), schema] {
        server.post("/infer", &asking(held("regex", wrong))).refused("parameters.grammar.value");
    }
}

#[test]
fn vllms_names_work_in_parameters() {
    let server = llama(&speaking("mindie", &[]));
    let ids = |edits: Value| {
        let parameters = with(&json!({"details": true, "do_sample": false}), edits);
        server.post("/infer", &asking(parameters)).ok()["details"]["generated_token_ids"].take()
    };
    let three = ids(json!({"max_tokens": 3}));
    let first = &three[0];
    assert_eq!(list(&three).len(), 3);
    assert_eq!(ids(json!({"stop_token_ids": [first]})), json!([first]));
    assert!(list(&ids(json!({"stop_token_ids": [first], "min_tokens": 2}))).len() > 2);
}

#[test]
fn a_prompt_is_repeated_as_it_was_sent_or_refused_if_there_is_no_room() {
    let server = llama(&speaking("openai", &["--max-num-seqs", "1"]));
    let prompt = format!("<|endoftext|>{}", "\u{1}a".repeat(40_000));
    let body = json!({"prompt": prompt, "truncate_prompt_tokens": 4, "max_tokens": 0});
    assert_eq!(server.post("/generate", &body).ok()["text"][0], prompt);
    let crowd = server.post("/generate", &with(&body, json!({"n": 128})));
    assert!(crowd.flat_error(422, "validation").contains("the reply could take more"));
    server.post(COMPLETIONS, &with(&body, json!({"n": 128, "echo": true}))).refused("max_tokens");
}

#[test]
fn the_seed_in_the_details_repeats_the_answer() {
    let server = llama(&speaking("mindie", &[]));
    let parameters = json!({"temperature": 2, "details": true, "ignore_eos": true});
    for path in ["/generate", "/infer"] {
        let first = server.post(path, &asking(parameters.clone())).ok();
        let seeded = with(&parameters, json!({"seed": first["details"]["seed"]}));
        assert_eq!(server.post(path, &asking(seeded)).ok(), first);
    }
}

#[test]
fn a_prompt_with_a_picture_is_a_users_turn() {
    let server = Server::start(fixture("qwen2_5_vl"), &speaking("mindie", &[]));
    let cases = std::fs::read(fixture("qwen2_5_vl").with_file_name("cases.json")).unwrap();
    let cases: Value = serde_json::from_slice(&cases).unwrap();
    let case = list(&cases["cases"]).iter().find(|case| case["name"] == "image").unwrap();
    let url = &case["request"]["messages"][0]["content"][0]["image_url"]["url"];
    let asking = |url: &Value| {
        let parts = json!([{"type": "image_url", "image_url": url}, {"type": "text", "text": "?"}]);
        let parameters = json!({"max_new_tokens": 8, "do_sample": false, "ignore_eos": true});
        let others = json!({"inputs": parts, "text_input": parts, "parameters": parameters});
        with(&chat(json!({"messages": [says("user", parts)]})), others)
    };

    let body = asking(url);
    let expected = text(&server.ask(&body)).to_owned();
    let post = |path, body: &Value| server.post(path, &for_route(path, body));
    assert_eq!(post("/generate", &body).ok()["generated_text"], expected);
    assert_eq!(post("/infer", &body).ok()["generated_text"], expected);
    assert_eq!(post(TRITON, &body).ok()["text_output"], expected);
    let vllm = with(&body, json!({"prompt": body["inputs"]}));
    assert_eq!(post("/generate", &vllm).ok()["text"][0], format!("? {expected}"));

    let broken = post(TRITON, &asking(&json!("data:image/png;base64,AAAA")));
    let message = broken.flat_error(422, "Input Validation Error");
    assert!(message.starts_with("text_input[0].image_url: "), "{message}");
}

#[test]
fn a_refusal_names_the_field_as_its_protocol_does() {
    let server = llama(&speaking("openai", &[]));
    for (name, value) in [
        ("max_new_tokens", json!(0)),
        ("temperature", json!("warm")),
        ("top_p", json!(2)),
        ("priority", json!(6)),
        ("timeout", json!(0)),
        ("truncate", json!(0)),
        ("typical_p", json!(0.5)),
        ("watermark", json!(true)),
        ("best_of", json!(2)),
        ("n", json!(2)),
        ("min_p", json!(2)),
        ("stop_token_ids", json!([100_000])),
        ("adapter_id", json!("mine")),
    ] {
        let (body, field) = (asking(json!({name: value})), format!("parameters.{name}"));
        server.post("/infer", &body).refused(&field);
        server.post(TRITON_STREAM, &body).refused(&field);
        assert!(server.post("/", &body).flat_error(422, "validation").starts_with(&field));
    }

    let sound = json!({"shape": [1], "datatype": "UINT32", "data": [5]});
    let tensor = |edits| json!({"inputs": [with(&sound, edits)]});
    let twice =
        with(&tensor(json!({"parameters": {"seed": 1}})), json!({"parameters": {"seed": 2}}));
    for (path, body, field) in [
        ("/infer", asking(json!({"return_full_text": true})), "parameters.return_full_text"),
        ("/infer", json!({}), "inputs"),
        ("/infer", json!({"inputs": ""}), "inputs"),
        ("/infer", json!({"inputs": "a", "input_id": [1]}), "inputs"),
        ("/infer_token", json!({"input_id": [100_000]}), "input_id"),
        ("/v1/tokenizer", json!({"inputs": "a".repeat(1 << 20)}), "inputs"),
        (TRITON, json!({"text_input": "a", "id": "a b"}), "id"),
        (TRITON_INFER, json!({"inputs": []}), "inputs"),
        (TRITON_INFER, twice, "parameters"),
        (TRITON_INFER, tensor(json!({"shape": [2, 1]})), "inputs[0].shape"),
        (TRITON_INFER, tensor(json!({"datatype": "FP32"})), "inputs[0].datatype"),
        (TRITON_INFER, tensor(json!({"data": [100_000]})), "inputs[0].data"),
    ] {
        server.post(path, &body).refused(field);
    }
    call(&server.address, "POST", "/infer", &[["req-id", "a b"]], b"{}").refused("req-id");
}

#[test]
fn mindies_own_sample_request_is_served() {
    let server = llama(&speaking("mindie", &[]));
    let idle = json!({"typical_p": 0.5, "watermark": true, "adapter_id": "None", "batch_size": 1});
    let greedy = json!({"do_sample": false});
    assert_eq!(
        generated(&server, "/infer", with(&greedy, idle)),
        generated(&server, "/infer", greedy)
    );
}

#[test]
fn a_body_over_max_request_length_is_refused() {
    let server = configured(json!({"maxRequestLength": 1}));
    let padded = |bytes: usize| json!({"inputs": "a", "padding": " ".repeat(bytes)});
    server.post("/infer", &padded(1_000_000)).ok();
    let reply = server.post("/infer", &padded(1 << 20));
    assert!(reply.flat_error(413, "Payload Too Large").contains("1 MiB"));
    assert!(reply.body.contains(r#""message":"#) && reply.headers.contains_key("requestuuid"));
}
