//! What an operator sets and watches: names, ports, the key, metrics and the log.

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, call, eventually, spare_port};
use crate::{chat, completion, list, llama};

#[test]
fn a_name_may_hold_a_slash() {
    let server =
        llama(&["--served-model-name", "team/Qwen3-8B", "alias", "--max-model-len", "128"]);
    let models = server.get("/v1/models").ok();
    let cards = list(&models["data"]);
    assert_eq!(
        cards.iter().map(|card| &card["id"]).collect::<Vec<_>>(),
        ["team/Qwen3-8B", "alias"]
    );
    assert_eq!((&cards[0]["object"], &cards[0]["max_model_len"]), (&json!("model"), &json!(128)));
    assert_eq!(server.get("/v1/models/team/Qwen3-8B").ok(), cards[0]);
    assert_eq!(server.get("/v1/models/team%2FQwen3-8B").ok(), cards[0]);
    server.get("/v1/models/team").error(404);

    let answered_as = |name: Value| server.ask(&chat(json!({"model": name})))["model"].take();
    assert_eq!(answered_as(json!("team/Qwen3-8B")), "team/Qwen3-8B");
    assert_eq!(answered_as(json!("alias")), "alias");
    assert_eq!(answered_as(Value::Null), "team/Qwen3-8B");
    assert!(!server.log().to_lowercase().contains("permission"));
}

#[test]
fn each_port_has_its_own_routes() {
    let [management, metrics] = [(); 2].map(|()| spare_port().to_string());
    let server = llama(&["--management-port", &management, "--metrics-port", &metrics]);
    let statuses = |address: &str| {
        ["/v1/models", "/health", "/metrics"]
            .map(|path| call(address, "GET", path, &[], b"").status)
    };
    assert_eq!(statuses(&server.address), [200, 200, 404]);
    assert_eq!(statuses(&format!("127.0.0.1:{management}")), [404, 200, 404]);
    assert_eq!(statuses(&format!("127.0.0.1:{metrics}")), [404, 404, 200]);
}

#[test]
fn the_key_guards_all_but_health_and_metrics() {
    let server = llama(&["--api-key", "sesame-42"]);
    let body = completion(json!({})).to_string();
    let post = |authorization| {
        call(
            &server.address,
            "POST",
            COMPLETIONS,
            &[["authorization", authorization]],
            body.as_bytes(),
        )
    };
    for wrong in
        ["", "Bearer", "Bearer sesame-4", "Bearer sesame-420", "Basic sesame-42", "sesame-42"]
    {
        assert_eq!(post(wrong).error(401)["code"], "invalid_api_key", "{wrong}");
    }
    assert_eq!([post("Bearer sesame-42").status, post("bearer sesame-42").status], [200, 200]);
    for path in ["/v1/models", "/v1/models/a", "/tokenize", "/detokenize", "/unknown"] {
        assert_eq!(server.get(path).status, 401, "{path}");
    }
    assert_eq!([server.get("/health").status, server.get("/metrics").status], [200, 200]);
    assert!(!server.log().contains("sesame"));
}

#[test]
fn metrics_count_what_was_served() {
    let server = llama(&["--served-model-name", "tiny", "--block-size", "16"]);
    let body = completion(json!({"prompt": (10..50).collect::<Vec<_>>()}));
    server.ask(&body);
    server.stream(&body);
    server.post(COMPLETIONS, &json!({})).refused("prompt");
    server.post(COMPLETIONS, &completion(json!({"n": 0}))).refused("n");

    for (name, value) in [
        ("request_received_total", 4.),
        ("request_success_total", 2.),
        ("request_failed_total", 2.),
        ("failed_request_perc", 0.5),
        ("prompt_tokens_total", 80.),
        ("generation_tokens_total", 16.),
        ("num_preemptions_total", 0.),
        ("num_requests_running", 0.),
        ("num_requests_waiting", 0.),
        ("num_requests_swapped", 0.),
        ("npu_cache_usage_perc", 0.),
        ("cpu_cache_usage_perc", 0.),
        ("all_radix_match_num", 80.),
        ("npu_radix_match_hit_num", 32.),
        ("npu_prefix_cache_hit_rate", 0.4),
        ("time_to_first_token_seconds_count", 2.),
        ("time_per_output_token_seconds_count", 14.),
        ("e2e_request_latency_seconds_count", 2.),
        ("request_prompt_tokens_sum", 80.),
        ("request_generation_tokens_sum", 16.),
    ] {
        server.await_metric(name, value);
    }
    for name in ["avg_prompt_throughput_toks_per_s", "avg_generation_throughput_toks_per_s"] {
        eventually(name, || {
            server.ask(&body);
            (server.metric(name) > 0.).then_some(())
        });
    }
}

#[test]
fn histograms_include_mindies_buckets_and_every_sample_its_label() {
    let page = llama(&["--served-model-name", "tiny"]).get("/metrics").body;
    let samples = || page.lines().filter(|line| !line.starts_with('#'));
    assert!(samples().all(|line| line.contains(r#"{model_name="tiny""#)), "{page}");
    let tokens = "10 50 100 200 500 1000 2000 5000 10000 16000 20000 32000 50000 64000 128000";
    for (name, bounds) in [
        (
            "time_to_first_token_seconds",
            ".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 10",
        ),
        ("time_per_output_token_seconds", ".01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5"),
        ("e2e_request_latency_seconds", "1 2.5 5 10 15 20 30 40 50 60"),
        ("request_prompt_tokens", tokens),
        ("request_generation_tokens", tokens),
    ] {
        let number = |text: &str| text.parse::<f64>().unwrap();
        let buckets = samples().filter(|line| line.starts_with(&format!("{name}_bucket")));
        let found: Vec<_> = buckets.map(|line| number(line.rsplit('"').nth(1).unwrap())).collect();
        assert!(bounds.split(' ').map(number).all(|bound| found.contains(&bound)), "{found:?}");
        assert!(found[found.len() - 2] > 60., "{name} does not reach minutes");
    }
}

#[test]
fn a_request_is_one_log_line_without_its_prompt() {
    let server = llama(&[]);
    let line_of = |body: Value| {
        let reply = server.post(COMPLETIONS, &body);
        let id = reply.headers["x-request-id"].to_str().unwrap();
        let log = eventually("the line", || Some(server.log()).filter(|log| log.contains(id)));
        assert_eq!(log.matches(id).count(), 1);
        log.lines().find(|line| line.contains(id)).unwrap().to_owned()
    };
    for stream in [false, true] {
        let line = line_of(completion(json!({"prompt": "secret", "stream": stream})));
        let prompt = format!("prompt_tokens={}", server.ids("secret").len() + 1);
        for fact in ["status=200", "answered", &prompt, "generated_tokens=8", "first_token_ms="] {
            assert!(line.contains(fact), "{line}");
        }
    }
    let line = line_of(completion(json!({"prompt": [5, "secret"]})));
    assert!(line.contains("status=400") && line.contains("prompt[1]"), "{line}");
    assert!(!server.log().contains("secret"));
}

#[test]
fn a_clients_request_id_is_echoed_and_logged() {
    let server = llama(&[]);
    let body = completion(json!({})).to_string();
    let traced = [["x-request-id", "my-trace-123"]];
    for path in [COMPLETIONS, "/nowhere"] {
        let reply = call(&server.address, "POST", path, &traced, body.as_bytes());
        assert_eq!(reply.headers["x-request-id"], "my-trace-123");
        let own = reply.headers["requestuuid"].to_str().unwrap();
        server.await_log(&format!(r#"id={own} request_id="my-trace-123""#));
    }
}

#[test]
fn what_a_client_sends_stays_text_in_the_log() {
    let server = llama(&[]);
    let odd = "a\u{2028}\u{202e}b";
    let body = json!({"messages": [], "mm_processor_kwargs": {format!("{odd}\n"): 1}}).to_string();
    let headers = format!("x-request-id: {odd}\" status=200\r\ncontent-length: {}", body.len());
    let _open = [format!("/{odd}"), "/v1/chat/completions".into()]
        .map(|path| server.send_raw(format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}")));
    server.await_log("status=404");
    server.await_log("status=400");
    let log = server.log();
    assert!(!log.contains(['\u{2028}', '\u{202e}']), "{log}");
    assert_eq!(log.matches(r#"request_id="a\u{2028}\u{202e}b\" status=200""#).count(), 2, "{log}");
}
