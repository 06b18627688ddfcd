//! Requests that are ended from outside: by a time limit, by `stopInfer` or by `/stopService`.

use std::thread;

use serde_json::{Value, json};

use super::{Management, STOP_INFER, TRITON, TRITON_STREAM, asking, for_route, speaking};
use crate::support::{COMPLETIONS, Server, call, eventually, with};
use crate::{completion, list, llama, roomy};

/// A request for the route at `path`, which would take minutes.
fn endless(path: &str, parameters: Value) -> Value {
    let parameters = with(&json!({"max_new_tokens": 190_000, "ignore_eos": true}), parameters);
    for_route(path, &with(&completion(json!({"max_tokens": 190_000})), asking(parameters)))
}

fn await_tokens(server: &Server) {
    eventually("a token", || {
        (server.metric("time_to_first_token_seconds_count") > 0.).then_some(())
    });
}

#[test]
fn a_request_that_outlasts_the_servers_limit_is_ended() {
    let server = roomy(&speaking("mindie", &["--request-timeout", "0.3"]));
    let reply = server.post(COMPLETIONS, &endless(COMPLETIONS, json!({})));
    let message = reply.flat_error(500, "Incomplete Generation");
    assert_eq!(reply.headers["x-should-retry"], "false");
    assert!(message.starts_with("Engine callback timeout: server e2eTimeout"), "{message}");
    for path in [COMPLETIONS, "/generate", "/generate_stream", TRITON_STREAM, "/infer"] {
        let reply = server.post(path, &with(&endless(path, json!({})), json!({"stream": true})));
        // On a busy machine the time can pass before the stream has begun.
        let last = match reply.status {
            200 => reply.values().pop().unwrap(),
            _ => serde_json::from_str(&reply.body).unwrap(),
        };
        assert_eq!(last, json!({"error": message, "error_type": "Incomplete Generation"}));
    }
    server.await_metric("num_requests_running", 0.);
    server.await_metric("request_failed_total", 6.);
}

#[test]
fn a_request_that_waits_too_long_for_a_token_is_ended() {
    let server = roomy(&speaking("openai", &["--token-timeout", "0.2"]));
    let reply = server.post(COMPLETIONS, &completion(json!({"prompt": vec![7; 190_000]})));
    let error = reply.error(504);
    assert_eq!(error["code"], "timeout");
    assert_eq!(reply.headers["x-should-retry"], "false");
    assert_eq!(error["message"], "no token came within the server's limit of 0.2 s");
    server.await_metric("npu_cache_usage_perc", 0.);
}

#[test]
fn a_request_that_outlasts_its_own_timeout_is_ended() {
    let server = roomy(&speaking("mindie", &["--request-timeout", "600"]));
    let reply = server.post("/infer", &endless("/infer", json!({"timeout": 1})));
    let message = reply.flat_error(500, "Incomplete Generation");
    assert!(message.starts_with("Engine callback timeout: client timeout"), "{message}");
}

#[test]
fn stop_infer_ends_the_one_request_with_its_text_so_far() {
    let server = roomy(&speaking("mindie", &[]));
    let stop = |id: &str| server.post(STOP_INFER, &json!({"id": id}));
    thread::scope(|scope| {
        let body = with(&endless(TRITON, json!({"details": true})), json!({"id": "first"}));
        let server = &server;
        let first = scope.spawn(move || server.post(TRITON, &body).ok());
        await_tokens(server);
        let second = scope.spawn(|| {
            let body = endless(COMPLETIONS, json!({})).to_string();
            call(&server.address, "POST", COMPLETIONS, &[["req-id", "second"]], body.as_bytes())
        });
        server.await_metric("num_requests_running", 2.);

        assert_eq!(stop("first").ok(), json!({"id": "first"}));
        let details = &first.join().unwrap()["details"];
        assert_eq!(details["finish_reason"], "stop_sequence");
        assert!(!list(&details["batch_size"]).is_empty());
        server.await_metric("num_requests_running", 1.);
        stop("second").ok();
        let stopped = second.join().unwrap();
        stopped.flat_error(409, "Conflict");
        assert_eq!(stopped.headers["x-should-retry"], "false");
    });
    server.await_metric("num_requests_running", 0.);
    stop("first").flat_error(404, "NotFoundError");
}

#[test]
fn a_stream_that_stop_infer_ends_has_a_last_frame_with_all_its_text() {
    let server = roomy(&speaking("mindie", &[]));
    let path = "/generate_stream";
    let body = endless(path, json!({"details": true})).to_string();
    let frames = thread::scope(|scope| {
        let send = || call(&server.address, "POST", path, &[["req-id", "r1"]], body.as_bytes());
        let streaming = scope.spawn(send);
        await_tokens(&server);
        server.post(STOP_INFER, &json!({"id": "r1"})).ok();
        streaming.join().unwrap().values()
    });
    let (last, tokens) = frames.split_last().unwrap();
    let text: String = tokens.iter().map(|it| it["token"]["text"].as_str().unwrap()).collect();
    assert_eq!((&last["generated_text"], &last["token"]["id"]), (&json!(text), &json!([])));
    assert_eq!(last["details"]["finish_reason"], "stop_sequence");
    assert_eq!(last["details"]["generated_tokens"], tokens.len());
}

#[test]
fn stop_infer_ends_neither_of_two_requests_that_share_an_id() {
    let server = roomy(&speaking("mindie", &[]));
    let body = with(&endless(TRITON, json!({})), json!({"id": "42"})).to_string();
    let head = format!("POST {TRITON} HTTP/1.1\r\ncontent-length: {}", body.len());
    let [_kept, dropped] = [(); 2].map(|()| server.send_raw(format!("{head}\r\n\r\n{body}")));
    server.await_metric("num_requests_running", 2.);
    server.post(STOP_INFER, &json!({"id": "42"})).flat_error(409, "Conflict");
    drop(dropped);
    server.await_metric("request_failed_total", 1.);
    server.post(STOP_INFER, &json!({"id": "42"})).ok();
}

#[test]
fn stop_service_refuses_new_work_and_waits_for_the_old() {
    let management = Management::new();
    let mut server = roomy(&speaking("mindie", &["--management-port", &management.0]));
    let client = server.send(&endless(COMPLETIONS, json!({})));
    await_tokens(&server);
    thread::scope(|scope| {
        let stopping = scope.spawn(|| management.get("/stopService", &[]).status);
        eventually("the drain", || (server.get("/health").status == 503).then_some(()));
        server.post("/infer", &asking(json!({}))).flat_error(503, "Service Unavailable");
        let paths = ["/v2/health/live", "/v2/health/ready", "/v1/status", "/stopService"];
        assert_eq!(paths.map(|path| management.get(path, &[]).status), [200, 503, 503, 500]);

        assert!(!stopping.is_finished() && server.metric("num_requests_running") == 1.);
        drop(client);
        assert_eq!(stopping.join().unwrap(), 200);
    });
    assert!(server.wait().success());
}

#[test]
fn a_forced_stop_tells_the_requests_that_it_ends() {
    let management = Management::new();
    let mut server = roomy(&speaking("mindie", &["--management-port", &management.0]));
    thread::scope(|scope| {
        let running = scope.spawn(|| server.post("/infer", &endless("/infer", json!({}))));
        await_tokens(&server);
        assert_eq!(management.get("/stopService?mode=Force", &[]).status, 200);
        running.join().unwrap().flat_error(503, "Service Unavailable");
    });
    assert!(server.wait().success());
}

#[test]
fn only_an_operator_can_stop_the_service() {
    let management = Management::new();
    let mut server = llama(&["--management-port", &management.0, "--api-key", "sesame"]);
    let key = ["authorization", "Bearer sesame"];
    call(&server.address, "GET", "/stopService", &[key], b"").error(404);
    management.get("/stopService", &[]).error(401);
    for sign in [
        ["sec-fetch-site", "cross-site"],
        ["referer", "http://page.example/"],
        ["user-agent", "Mozilla/5.0 (X11; Linux x86_64)"],
    ] {
        management.get("/stopService", &[key, sign]).error(403);
    }
    let address = format!("127.0.0.1:{}", management.0);
    assert_eq!(call(&address, "HEAD", "/stopService", &[key], b"").status, 403);
    assert_eq!(server.get("/health").status, 200);
    let shell = ["user-agent", "Mozilla/5.0 (Windows NT 10.0; en-US) WindowsPowerShell/5.1"];
    assert_eq!(management.get("/stopService", &[key, shell]).status, 200);
    assert!(server.wait().success());
}

#[test]
fn after_sigterm_readiness_fails_while_liveness_and_metrics_answer() {
    let management = Management::new();
    for flags in [&[][..], &["--management-port", &management.0]] {
        let mut server = roomy(flags);
        let client = server.send(&endless(COMPLETIONS, json!({})));
        await_tokens(&server);
        server.terminate();
        server.await_log("stopping; 1 requests in progress");

        let probe =
            |path| if flags.is_empty() { server.get(path) } else { management.get(path, &[]) };
        let paths = ["/health", "/ping", "/v2/health/ready", "/v2/health/live"];
        assert_eq!(paths.map(|path| probe(path).status), [503, 503, 503, 200]);
        assert_eq!(server.metric("num_requests_running"), 1.);
        let late = server.post(COMPLETIONS, &completion(json!({})));
        assert!(late.status == 503 && late.headers.contains_key("retry-after"), "{}", late.body);
        drop(client);
        assert!(server.wait().success());
    }
}
