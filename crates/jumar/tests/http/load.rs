//! Clients that leave, crowd or stop reading, and shutdown.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Server, call, eventually, fixture, spare_port, with};
use crate::{chat, completion, roomy, says};

/// A request that outlasts any test.
fn endless() -> Value {
    completion(json!({"max_tokens": 200_000}))
}

#[track_caller]
fn await_load(server: &Server, running: f64, waiting: f64) {
    server.await_metric("num_requests_running", running);
    server.await_metric("num_requests_waiting", waiting);
}

fn read_until(socket: &mut TcpStream, ending: &str) {
    let mut read = Vec::new();
    while !read.ends_with(ending.as_bytes()) {
        let mut byte = [0];
        socket.read_exact(&mut byte).unwrap();
        read.extend(byte);
    }
}

fn read_rest(mut socket: TcpStream) -> String {
    let mut rest = String::new();
    socket.read_to_string(&mut rest).unwrap();
    rest
}

#[test]
fn a_client_that_leaves_stops_its_work_and_frees_its_blocks() {
    let server = roomy(&["--max-num-seqs", "1"]);
    for stream in [false, true] {
        let body = with(&endless(), json!({"stream": stream}));
        let running = server.send(&body);
        await_load(&server, 1., 0.);
        let queued = server.send(&body);
        await_load(&server, 1., 1.);
        assert!(server.metric("npu_cache_usage_perc") > 0.);

        drop(queued);
        await_load(&server, 1., 0.);
        drop(running);
        await_load(&server, 0., 0.);
        server.await_metric("npu_cache_usage_perc", 0.);
    }
    assert!(server.metric("generation_tokens_total") < 100_000., "the work ran to its end");
    server.await_metric("request_failed_total", 4.);
    eventually("four log lines", || (server.log().matches("cancelled").count() == 4).then_some(()));
}

#[test]
fn a_full_queue_is_told_to_retry() {
    let server = roomy(&["--max-num-seqs", "1", "--max-waiting-requests", "1"]);
    let running = server.send(&endless());
    await_load(&server, 1., 0.);
    let queued = server.send(&completion(json!({})));
    await_load(&server, 1., 1.);

    let reply = server.post(COMPLETIONS, &completion(json!({"stream": true})));
    assert_eq!(reply.error(429)["type"], "rate_limit_error");
    assert_eq!(reply.headers["retry-after"], "1");
    drop(running);
    assert!(read_rest(queued).contains(r#""completion_tokens":8"#));
}

#[test]
fn a_stalled_reader_holds_up_nobody_and_loses_nothing() {
    let server = roomy(&["--max-num-seqs", "2"]);
    // Some ten megabytes, which is more than the sockets will buffer.
    let edits = json!({"max_tokens": 6000, "logprobs": true, "top_logprobs": 20, "stream": true});
    let stalled = server.send(&chat(edits));
    server.await_metric("generation_tokens_total", 6000.);
    assert_eq!(server.ask(&completion(json!({})))["usage"]["completion_tokens"], 8);
    assert_eq!(read_rest(stalled).matches("top_logprobs").count(), 6000);
}

#[cfg(unix)]
#[test]
fn shutdown_finishes_what_has_begun_and_waits_for_nothing_else() {
    let mut server = roomy(&[]);
    let mut silent = server.send_raw("");
    let mut idle = server.send_raw("GET /health HTTP/1.1\r\n\r\n");
    read_until(&mut idle, "\r\n\r\n");
    let mut streaming = server.send(&completion(json!({"max_tokens": 3000, "stream": true})));
    read_until(&mut streaming, "data: ");
    // This one cannot end before the signal, however fast the model is.
    let body = completion(json!({})).to_string();
    let headers = format!("expect: 100-continue\r\ncontent-length: {}", body.len());
    let mut uploading =
        server.send_raw(format!("POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n"));
    read_until(&mut uploading, "100 Continue\r\n\r\n");

    server.terminate();
    assert_eq!([silent.read(&mut [0]).unwrap(), idle.read(&mut [0]).unwrap()], [0, 0]);
    uploading.write_all(body.as_bytes()).unwrap();
    assert!(read_rest(uploading).contains(r#""completion_tokens":8"#));
    let rest = read_rest(streaming);
    assert!(rest.contains(r#""finish_reason":"length""#) && rest.contains("[DONE]"));
    assert!(server.wait().success());
    assert!(!server.log().contains("still busy"));
}

const KEEP_ALIVE: &str = ": keep-alive\n\n";

#[test]
fn a_stream_that_waits_its_turn_is_kept_alive_by_default() {
    let server = roomy(&["--max-num-seqs", "1"]);
    let running = server.send(&endless());
    await_load(&server, 1., 0.);
    let mut queued = server.send(&chat(json!({"stream": true})));
    read_until(&mut queued, "\r\n\r\n");
    queued.set_read_timeout(Some(std::time::Duration::from_secs(15))).unwrap();
    read_until(&mut queued, KEEP_ALIVE);
    drop(running);
    let rest = read_rest(queued);
    assert!(rest.contains(r#""finish_reason":"length""#) && rest.contains("[DONE]"), "{rest}");
}

#[test]
fn a_stream_that_waits_for_its_picture_is_kept_alive_and_then_told_its_fate() {
    let flags = ["--sse-keep-alive-interval", "0.05", "--allowed-media-domains", "127.0.0.1"];
    let server = Server::start(fixture("qwen2_5_vl"), &flags);
    let gallery = TcpListener::bind("127.0.0.1:0").unwrap();
    let part = json!({"image_url": format!("http://{}/a.png", gallery.local_addr().unwrap())});
    let body = chat(json!({"messages": [says("user", json!([part]))], "stream": true}));
    let mut waiting = server.send(&body);
    let (mut fetch, _) = gallery.accept().unwrap();
    (0..3).for_each(|_| read_until(&mut waiting, KEEP_ALIVE));

    read_until(&mut fetch, "\r\n\r\n");
    fetch.write_all(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n").unwrap();
    let rest = read_rest(waiting);
    assert!(rest.contains(r#""param":"messages[0].content[0].image_url""#), "{rest}");
    assert!(rest.contains("[DONE]"), "{rest}");
    server.await_log("outcome=refused");
}

#[test]
fn with_few_file_descriptors_a_crowd_on_one_port_leaves_the_others_reachable() {
    let limited = |files: &str, flags: &[&str]| {
        let mut command = Command::new("sh");
        let script = format!(r#"ulimit -n {files} && exec "$@""#);
        command.args(["-c", &script, "sh", env!("CARGO_BIN_EXE_jumar"), "serve"]);
        command.arg(fixture("llama")).args(["--port", "0", "--threads", "1"]).args(flags);
        command
    };
    let management = spare_port().to_string();
    let server = Server::spawn(limited("96", &["--management-port", &management]));
    let _crowd: Vec<_> = (0..150).map(|_| server.send_raw("")).collect();
    // The kernel hands connections over in order, so the whole crowd has been seen by now.
    _ = server.send_raw("").read(&mut [0]);
    assert_eq!(call(&format!("127.0.0.1:{management}"), "GET", "/health", &[], b"").status, 200);
    server.await_log("(ulimit -n)");
    assert!(!server.log().contains("cannot accept"));

    let refused = limited("32", &[]).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("ulimit -n 32: "), "{refused:?}");
}
