//! What a client is told when the engine, and not the request, is at fault.

use std::fs;

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Server, eventually, variant};
use crate::{completion, roomy};

#[test]
fn a_failed_step_is_a_500_or_the_last_event_of_a_stream() {
    let model = variant("qwen3", "config.json", json!({}));
    let path = model.path().join("model.safetensors");
    let mut weights = fs::read(&path).unwrap();
    let header = u64::from_le_bytes(*weights.first_chunk().unwrap()) as usize;
    // Every weight becomes NaN.
    weights[8 + header..].fill(0xff);
    fs::write(path, weights).unwrap();
    let server = Server::start(model.path(), &[]);

    let error = server.post(COMPLETIONS, &completion(json!({}))).error(500);
    assert_eq!(error["type"], "server_error");
    let stream = server.post(COMPLETIONS, &completion(json!({"stream": true}))).body;
    let event =
        stream.strip_suffix("\n\ndata: [DONE]\n\n").unwrap().strip_prefix("data: ").unwrap();
    assert_eq!(serde_json::from_str::<Value>(event).unwrap()["error"], error);

    assert_eq!(server.get("/health").status, 200);
    server.await_metric("request_failed_total", 2.);
}

#[test]
fn health_fails_while_a_step_is_overdue() {
    let server = roomy(&["--step-timeout", "0.001"]);
    assert_eq!(server.get("/health").status, 200);
    let long = completion(json!({"prompt": vec![7; 190_000]}));
    // It is well again as soon as the request has been given up, which one try could miss.
    let unhealthy = || {
        std::thread::scope(|scope| {
            let request = scope.spawn(|| server.post(COMPLETIONS, &long));
            let probes = std::iter::repeat_with(|| server.get("/health"));
            let failed = probes.take_while(|_| !request.is_finished()).find(|r| r.status != 200);
            assert_eq!(request.join().unwrap().error(503)["type"], "server_error");
            failed
        })
    };
    assert_eq!(eventually("health to fail", unhealthy).error(503)["type"], "server_error");
}
