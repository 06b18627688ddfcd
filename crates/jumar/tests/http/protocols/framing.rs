//! The bytes of each route's reply, in both dialects. `INSTA_UPDATE=always` accepts a change.

use serde_json::{Value, json};

use super::{PROMPT, STOP_INFER, TRITON, TRITON_INFER, TRITON_STREAM, speaking};
use crate::support::{CHAT, COMPLETIONS, Server, call};
use crate::{chat, completion, llama};

/// Members that depend on the clock, on chance, on the machine or on the release.
const VOLATILE: [&str; 9] = [
    "created",
    "seed",
    "logprob",
    "prefill_time",
    "decode_time",
    "queue_wait_time",
    "version",
    "root",
    "instance",
];

/// `text` with `_` for the digits and `"_"` for the strings that are the values of [`VOLATILE`].
fn steady(text: &str) -> String {
    VOLATILE.iter().fold(text.replace('\0', "<NUL>"), |text, name| {
        let key = format!("\"{name}\":");
        let mut pieces = text.split(&key);
        let start = pieces.next().unwrap().to_owned();
        pieces.fold(start, |done, piece| {
            let (mask, rest) = match piece.split_at(1) {
                ("n", _) => ("", piece),
                ("\"", rest) => ("\"_\"", rest.split_once('"').unwrap().1),
                ("[", rest) => ("[_]", rest.split_once(']').unwrap().1),
                _ => ("_", &piece[piece.find([',', '}']).unwrap()..]),
            };
            done + &key + mask + rest
        })
    })
}

/// A request with no body is a GET.
fn exchange(server: &Server, (path, body): &(&str, Value)) -> String {
    let (method, sent) =
        if body.is_null() { ("GET", String::new()) } else { ("POST", body.to_string()) };
    let reply = call(&server.address, method, path, &[["req-id", "r0"]], sent.as_bytes());
    let kind = reply.headers.get("content-type").map_or("", |kind| kind.to_str().unwrap());
    let head = [format!("> {method} {path} {sent}"), format!("< {} {kind}", reply.status)];
    format!("{}\n{}\n{}<END>\n", head[0].trim_end(), head[1].trim_end(), steady(&reply.body))
}

fn exchanges() -> [(&'static str, Vec<(&'static str, Value)>); 6] {
    let short = json!({"max_new_tokens": 2, "do_sample": false});
    let detailed = json!({"max_new_tokens": 2, "do_sample": false, "details": true});
    let thorough = json!({
        "max_new_tokens": 1, "do_sample": true, "top_k": 1, "truncate": 2, "top_n_tokens": 1,
        "decoder_input_details": true, "return_full_text": true,
    });
    let usage = json!({"max_tokens": 2, "stream": true, "stream_options": {"include_usage": true}});
    let tensor = json!([{"name": "input0", "shape": [1, 2], "datatype": "UINT32", "data": [0, 9]}]);
    let gets = |paths: &[&'static str]| paths.iter().map(|&path| (path, Value::Null)).collect();
    let openai = vec![
        (CHAT, chat(json!({"max_tokens": 2}))),
        (CHAT, chat(usage.clone())),
        (COMPLETIONS, completion(json!({"max_tokens": 2}))),
        (COMPLETIONS, completion(usage)),
        ("/v1/models", Value::Null),
    ];
    let generate = vec![
        ("/generate", completion(json!({"max_tokens": 2, "n": 2}))),
        ("/generate", completion(json!({"max_tokens": 2, "stream": true}))),
        ("/generate", json!({"inputs": PROMPT, "parameters": short})),
        ("/generate", json!({"inputs": PROMPT, "parameters": detailed})),
        ("/", json!({"inputs": PROMPT, "parameters": thorough})),
        ("/", json!({"inputs": PROMPT, "parameters": short, "stream": true})),
        ("/generate_stream", json!({"inputs": PROMPT, "parameters": detailed})),
    ];
    let triton = vec![
        (TRITON, json!({"text_input": PROMPT, "parameters": short})),
        (TRITON, json!({"id": "r1", "text_input": PROMPT, "parameters": detailed})),
        (TRITON_STREAM, json!({"id": "r1", "text_input": PROMPT, "parameters": short})),
        (TRITON_STREAM, json!({"id": "r1", "text_input": PROMPT, "parameters": detailed})),
        (
            TRITON_INFER,
            json!({"inputs": tensor, "outputs": [{"name": "ids"}], "parameters": short}),
        ),
    ];
    let native = vec![
        ("/infer", json!({"inputs": PROMPT, "parameters": short})),
        ("/infer", json!({"inputs": PROMPT, "parameters": short, "stream": true})),
        ("/infer_token", json!({"input_id": [0, 9], "parameters": detailed})),
        ("/infer_token", json!({"input_id": [0, 9], "parameters": detailed, "stream": true})),
        ("/v1/tokenizer", json!({"inputs": "the rope"})),
        ("/v1/tokenizer", json!({"inputs": "the rope", "do_decode": false})),
    ];
    let management = gets(&[
        "/health",
        "/v2/health/live",
        "/v2/health/ready",
        "/v2/models/tiny/ready",
        "/info",
        "/v2",
        "/v2/models/tiny",
        "/v2/models/tiny/config",
        "/v2/models/tiny/getSlotCount",
        "/v1/config",
        "/v1/status",
        "/v2/status",
        "/metrics-json",
        "/health/timed-600",
    ]);
    let errors = vec![
        (CHAT, json!({"messages": 1})),
        (COMPLETIONS, json!({"prompt": "a", "model": "other"})),
        (COMPLETIONS, json!({"prompt": [999]})),
        ("/generate", json!({})),
        ("/generate_stream", json!({"inputs": "a", "parameters": {"temperature": -1}})),
        ("/generate", json!({"inputs": "a", "parameters": {"adapter_id": "mine"}})),
        ("/infer", json!({"inputs": "x".repeat(70)})),
        ("/v2/models/other/generate", json!({"text_input": "a"})),
        (STOP_INFER, json!({"id": "r9"})),
        ("/v1/models/other", Value::Null),
        ("/infer", Value::Null),
        ("/health/timed-601", Value::Null),
        ("/stopService", Value::Null),
        ("/v1/load_lora_adapter", json!({})),
        ("/v2/role/prefill", json!({})),
    ];
    // Management comes first, while the figures are those of a server that has done nothing.
    [
        ("management", management),
        ("openai", openai),
        ("generate", generate),
        ("triton", triton),
        ("native", native),
        ("errors", errors),
    ]
}

#[test]
fn every_route_keeps_its_framing() {
    let limits = ["--max-model-len", "64", "--kv-cache-memory-bytes", "1MiB"];
    let [openai, mindie] = ["openai", "mindie"].map(|dialect| llama(&speaking(dialect, &limits)));
    for (group, requests) in exchanges() {
        let [openai, mindie] = [&openai, &mindie].map(|server| {
            requests.iter().map(|request| exchange(server, request)).collect::<Vec<_>>().join("\n")
        });
        insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
            if openai == mindie {
                insta::assert_snapshot!(group, mindie);
            } else {
                insta::assert_snapshot!(format!("{group}_in_openai"), openai);
                insta::assert_snapshot!(format!("{group}_in_mindie"), mindie);
            }
        });
    }
}
