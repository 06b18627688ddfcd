//! Clients that leave, crowd or stop reading, and shutdown.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Server, eventually, with};
use crate::{chat, completion, roomy};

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
    eventually("the port to close", || TcpStream::connect(&server.address).err());
    assert_eq!([silent.read(&mut [0]).unwrap(), idle.read(&mut [0]).unwrap()], [0, 0]);
    uploading.write_all(body.as_bytes()).unwrap();
    assert!(read_rest(uploading).contains(r#""completion_tokens":8"#));
    let rest = read_rest(streaming);
    assert!(rest.contains(r#""finish_reason":"length""#) && rest.contains("[DONE]"));
    assert!(server.wait().success());
    assert!(!server.log().contains("still busy"));
}
