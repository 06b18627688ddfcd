//! Bodies that are too large, too deep, too dear to parse or too slow.

use std::io::Read;
use std::net::TcpStream;

use serde_json::json;

use crate::scripted::{QWEN, saying};
use crate::support::{CHAT, COMPLETIONS, call};
use crate::{completion, list, llama};

const MIB: usize = 1 << 20;

fn post(headers: &str) -> String {
    format!("POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n")
}

#[track_caller]
fn assert_too_large(mut socket: TcpStream) {
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 413") && reply.contains("limit is 16 MiB"), "{reply}");
}

#[test]
fn a_body_declared_too_large_is_refused_before_it_is_sent() {
    let server = llama(&[]);
    assert_too_large(server.send_raw(post(&format!("content-length: {}", 16 * MIB + 1))));
}

#[test]
fn a_client_that_sends_everything_first_still_reads_its_refusal() {
    let server = llama(&[]);
    let spaces = " ".repeat(40 * MIB);
    let declared = post(&format!("content-length: {}", spaces.len())) + &spaces;
    let chunks = format!("{:x}\r\n{spaces}\r\n0\r\n\r\n", spaces.len());
    assert_too_large(server.send_raw(declared));
    assert_too_large(server.send_raw(post("transfer-encoding: chunked") + &chunks));
}

#[test]
fn large_bodies_take_turns_and_one_at_the_limit_is_served() {
    let server = llama(&[]);
    let send = |size| {
        let mut body = completion(json!({})).to_string().into_bytes();
        body.resize(size, b' ');
        let reply = call(&server.address, "POST", COMPLETIONS, &[], &body).ok();
        assert_eq!(reply["usage"]["completion_tokens"], 8);
    };
    std::thread::scope(|scope| {
        for size in [16 * MIB, 16 * MIB - 1, 8 * MIB + 1, 8 * MIB - 1, MIB, 33 << 10] {
            scope.spawn(move || send(size));
        }
    });
}

#[test]
fn oversized_headers_are_refused() {
    let (server, mut reply) = (llama(&[]), String::new());
    let request = post(&format!("cookie: {}", "a".repeat(100 << 10)));
    server.send_raw(request).read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 431"), "{reply}");
}

#[test]
fn deep_nesting_is_refused() {
    let server = llama(&[]);
    let body = format!(r#"{{"prompt": "a", "x": {}"#, "[".repeat(MIB));
    let error = call(&server.address, "POST", COMPLETIONS, &[], body.as_bytes()).error(400);
    assert!(error["message"].as_str().unwrap().ends_with("depth of 64"), "{error}");
}

#[cfg(target_os = "linux")]
#[test]
fn parsing_takes_at_most_three_times_the_body() {
    let turn = r#""messages": [{"role": "user", "content": "a"}]"#;
    let kwargs = format!(r#"{{{turn}, "chat_template_kwargs": {{"x": ["#);
    for (path, opening, item, closing, complaint) in [
        (COMPLETIONS, r#"{"prompt": ["#, "0,", "0]}", "context"),
        (COMPLETIONS, r#"{"prompt": ["#, "[],", "[]]}", "65536 values"),
        (COMPLETIONS, r#"{"prompt": "a", "n": ""#, "\u{7f}", r#""}"#, "expected"),
        (COMPLETIONS, r#"{""#, r"a\n", r#"": 0}"#, "a key may have"),
        (COMPLETIONS, r#"{"logit_bias": {"#, r#""0":0,"#, r#""0":0}}"#, "entries"),
        (CHAT, r#"{"tools": ["#, "{},", "{}]}", "65536 values"),
        (CHAT, &kwargs, "0,", "0]}}", "65536 values"),
        (CHAT, &kwargs, r#"{"a":0},"#, "0]}}", "65536 values"),
    ] {
        let server = llama(&[]);
        let peak = || {
            let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
            let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
            kib.parse::<usize>().unwrap() << 10
        };
        server.ask(&completion(json!({})));
        let before = peak();
        let body = [opening, &item.repeat((16 * MIB - 200) / item.len()), closing].concat();
        let error = call(&server.address, "POST", path, &[], body.as_bytes()).error(400);
        assert!(error["message"].as_str().unwrap().contains(complaint), "{error}");
        // Beyond the lease: a thread's stack, and code that had not run before.
        let growth = (peak() - before) / MIB;
        assert!(growth <= 3 * 16 + 4, "{opening}{item}... took {growth} MiB");
    }
}

#[test]
fn slow_senders_hold_up_nobody() {
    let server = llama(&[]);
    let opening = post(&format!("content-length: {}", 16 * MIB)) + &" ".repeat(40 << 10);
    let _senders: Vec<_> = (0..32).map(|_| server.send_raw(&opening)).collect();
    server.await_metric("request_received_total", 32.);
    assert_eq!(server.ask(&completion(json!({})))["usage"]["completion_tokens"], 8);
    assert_eq!(server.metric("request_failed_total"), 0., "it waited for a sender to time out");
}

#[test]
fn an_echo_of_token_ids_is_weighed_by_its_text_and_written_choice_by_choice() {
    let word = "w".repeat(1000);
    let server = saying(QWEN, &[&word], &["--max-num-seqs", "1"]);
    let first = json!({"max_tokens": 1, "logprobs": 0, "return_tokens_as_token_ids": true});
    let name = server.ask(&completion(first))["choices"][0]["logprobs"]["tokens"][0].take();
    let id: u32 = name.as_str().unwrap().strip_prefix("token_id:").unwrap().parse().unwrap();
    let echo = |tokens: usize, n: usize| {
        let edits = json!({"prompt": vec![id; tokens], "echo": true, "max_tokens": 0, "n": n});
        server.post(COMPLETIONS, &completion(edits))
    };
    assert!(echo(2000, 128).refused("max_tokens").contains("the reply could take more"));

    let reply = echo(100, 3);
    assert_eq!(reply.headers["transfer-encoding"], "chunked");
    let reply = reply.ok();
    assert_eq!(list(&reply["choices"]).len(), 3);
    for (index, choice) in list(&reply["choices"]).iter().enumerate() {
        assert!(choice["index"] == index && choice["text"] == word.repeat(100));
    }
    assert_eq!(reply["usage"]["prompt_tokens"], 100);
}
