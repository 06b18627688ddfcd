//! vLLM's metrics, those that only jumar has, and the log as JSON.

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Server, call, eventually, jumar};
use crate::{completion, forcing, llama, roomy};

#[track_caller]
fn await_metrics(server: &Server, expected: &[(&str, u32)]) {
    expected.iter().for_each(|&(name, value)| server.await_metric(name, value.into()));
}

#[test]
fn vllms_metrics_count_each_answer() {
    let server = llama(&["--block-size", "16"]);
    let body = completion(json!({"prompt": (10..50).collect::<Vec<_>>()}));
    server.ask(&body);
    server.stream(&body);
    server.ask(&completion(
        json!({"prompt": [5], "n": 3, "logit_bias": forcing(9), "stop_token_ids": [9]}),
    ));
    server.post(COMPLETIONS, &json!({})).refused("prompt");
    server.get("/nowhere").error(404);

    await_metrics(
        &server,
        &[
            (r#"vllm:request_success_total engine="0" finished_reason="length""#, 2),
            (r#"vllm:request_success_total finished_reason="stop""#, 3),
            (r#"vllm:request_success_total finished_reason="abort""#, 0),
            ("vllm:prompt_tokens_total", 83),
            ("vllm:generation_tokens_total", 19),
            ("vllm:prefix_cache_queries_total", 83),
            ("vllm:prefix_cache_hits_total", 32),
            ("vllm:time_to_first_token_seconds_count", 5),
            ("vllm:inter_token_latency_seconds_count", 14),
            ("vllm:request_time_per_output_token_seconds_count", 2),
            ("vllm:request_prompt_tokens_sum", 83),
            (r#"vllm:request_prompt_tokens_bucket le="20""#, 3),
            ("vllm:request_prefill_kv_computed_tokens_sum", 51),
            ("vllm:request_generation_tokens_sum", 19),
            ("vllm:request_max_num_generation_tokens_sum", 17),
            ("vllm:request_params_n_sum", 5),
            ("vllm:request_params_max_tokens_sum", 40),
            (r#"vllm:iteration_tokens_total_bucket le="32""#, 16),
            (r#"vllm:iteration_tokens_total_bucket le="64""#, 17),
            (r#"vllm:cache_config_info block_size="16""#, 1),
            (r#"http_requests_total handler="/v1/completions" status="2xx""#, 3),
            (r#"http_requests_total handler="none" method="GET" status="4xx""#, 1),
            (r#"jumar_responses_total status="400""#, 1),
            (r#"jumar_requests_total outcome="answered""#, 3),
            (r#"jumar_requests_total outcome="refused""#, 1),
            (r#"jumar_request_memory_bytes pool="replies""#, 0),
        ],
    );
    let seconds = |name| server.metric(&format!("vllm:{name}_seconds_sum"));
    let [queue, prefill, decode, inference] = ["queue", "prefill", "decode", "inference"]
        .map(|phase| format!("request_{phase}_time"))
        .map(seconds);
    assert!(prefill > 0. && decode > 0. && (prefill + decode - inference).abs() < 1e-6);
    assert!(queue + inference <= seconds("e2e_request_latency".into()));
}

#[test]
fn waiting_and_leaving_show_in_the_metrics() {
    let server = roomy(&["--max-num-seqs", "1"]);
    let long = server.send(&completion(json!({"max_tokens": 100_000})));
    server.await_metric("vllm:num_requests_running", 1.);
    let _short = server.send(&completion(json!({})));
    server.await_metric("vllm:num_requests_waiting", 1.);
    assert_eq!(server.get("/load").ok(), json!({"server_load": 2}));
    assert_eq!(server.get("/health_generate?timeout_s=0.5").status, 200);
    let memory = |name| server.metric(&format!(r#"jumar_request_memory_{name} pool="replies""#));
    assert!(memory("bytes") > 100_000. && memory("bytes") < memory("limit_bytes"));
    assert!(server.metric("vllm:kv_cache_usage_perc") > 0.);

    std::thread::sleep(std::time::Duration::from_millis(400));
    drop(long);
    await_metrics(
        &server,
        &[
            (r#"vllm:request_success_total finished_reason="abort""#, 1),
            ("vllm:request_queue_time_seconds_count", 1),
            (r#"vllm:request_queue_time_seconds_bucket le="0.3""#, 0),
            (r#"jumar_responses_total status="499""#, 1),
        ],
    );
}

#[test]
fn each_replica_is_an_engine_with_its_own_count_of_drafts() {
    let server =
        llama(&["-dp", "2", "--speculative-config", r#"{"method": "ngram", "adaptive": false}"#]);
    server.ask(&completion(json!({"max_tokens": 30, "logit_bias": forcing(9)})));
    server.await_metric(r#"vllm:generation_tokens_total engine="0""#, 30.);
    let count = |name| server.metric(&format!("vllm:spec_decode_num_{name}_total"));
    assert!(count("drafts") > 0. && count("accepted_tokens") > count("drafts"));
    assert_eq!(count("accepted_tokens"), count("draft_tokens"));
    assert_eq!(server.metric(r#"vllm:generation_tokens_total engine="1""#), 0.);
}

#[test]
fn every_line_of_a_json_log_is_an_object_without_prompts_or_keys() {
    let server = llama(&["--log-format", "json", "--api-key", "sesame"]);
    let body = completion(json!({"prompt": "secret"})).to_string();
    let headers = [["authorization", "Bearer sesame"], ["x-request-id", r#"a "b" \c"#]];
    call(&server.address, "POST", COMPLETIONS, &headers, body.as_bytes()).ok();
    let log = eventually("the line", || Some(server.log()).filter(|log| log.contains("total_ms")));
    assert!(!log.contains("secret") && !log.contains("sesame"), "{log}");

    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let expected = json!({
        "level": "INFO", "message": "POST /v1/completions", "request_id": r#"a "b" \c"#,
        "tenant": "key-1", "status": 200, "outcome": "answered", "generated_tokens": 8,
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&lines.last().unwrap()[field], value, "{log}");
    }

    let failed = jumar().args(["serve", "/no/model", "--log-format=json", "--port=0"]).output();
    let line: Value = serde_json::from_slice(&failed.unwrap().stderr).unwrap();
    assert!(line["level"] == "ERROR" && line["message"].as_str().unwrap().contains("/no/model"));
}
