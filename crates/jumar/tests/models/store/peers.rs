//! Prefill and decode apart, with the test as the router.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::{Value, json};

use super::{FAILURES, LINK, first_leg, loaded, outcome, second_leg};
use crate::support::{COMPLETIONS, ConfigFile, Server, call, fixture, spare_port, with};
use crate::{assert_fails, bits, jumar, probe};

fn llama(flags: &[&str]) -> Server {
    Server::start(fixture("llama"), flags)
}

#[test]
fn a_ticket_gives_one_servers_bits_whether_or_not_prefixes_are_cached() {
    let alone = Server::start(fixture("qwen3_5"), &[]);
    let uncached = Server::start(fixture("qwen3_5"), &[LINK, "--no-enable-prefix-caching"]);
    let cached =
        Server::start(fixture("qwen3_5"), &[LINK, "--data-parallel-size", "2", "--threads", "2"]);
    for (seed, prefill, decode) in [(0, &uncached, &cached), (1, &cached, &uncached)] {
        let several = json!({"n": 3, "temperature": 1, "seed": 4, "max_completion_tokens": 9});
        let request = with(&probe(150, seed, 9), several);
        assert_eq!(prefill.ask(&first_leg(&request))["usage"]["completion_tokens"], 3);
        let split = outcome(decode.ask(&second_leg(prefill, &request)));
        assert!(split == (bits(&alone, &request), 128));
        assert_eq!(outcome(uncached.ask(&request)).1, 0);
    }
    assert_eq!(loaded(&cached, "peer"), 5.0, "the answers of one request share their blocks");

    // Only what it lacks is fetched: two more blocks, and the state after them.
    let longer = probe(200, 0, 4);
    assert_eq!(outcome(cached.ask(&second_leg(&uncached, &longer))).1, 192);
    assert_eq!(loaded(&cached, "peer"), 8.0);
}

#[test]
fn every_route_that_a_router_splits_answers_with_a_ticket() {
    let (server, text) = (llama(&[LINK]), "The rope was frozen. ".repeat(12));
    let messages = json!([{"role": "user", "content": text}]);
    for (route, body) in [
        ("/v1/chat/completions", json!({"messages": messages})),
        ("/v1/messages", json!({"messages": messages})),
        ("/v1/responses", json!({"input": text})),
    ] {
        let reply = server.post(route, &first_leg(&body)).ok();
        assert_eq!(reply["kv_transfer_params"]["remote_host"], "127.0.0.1", "{reply}");
    }
    let leg = first_leg(&probe(40, 0, 1));
    server.post(COMPLETIONS, &with(&leg, json!({"stream": true}))).refused("kv_transfer_params");
    let room = json!({"bootstrap_host": "127.0.0.1", "bootstrap_room": 1});
    assert!(
        server
            .post(COMPLETIONS, &with(&probe(40, 0, 1), room))
            .refused("bootstrap_room")
            .contains("role")
    );
    server
        .post(COMPLETIONS, &with(&leg, json!({"kv_transfer_params": null, "bootstrap_room": 1})))
        .refused("bootstrap_room");
    assert!(
        llama(&[])
            .post(COMPLETIONS, &leg)
            .refused("kv_transfer_params")
            .contains("--kv-transfer-config")
    );
}

#[test]
fn whatever_fails_the_decode_server_reads_the_prompt_itself() {
    let (prefill, other) = (llama(&[LINK]), llama(&[LINK, "--block-size", "64"]));
    let decode = llama(&[
        LINK,
        "--no-enable-prefix-caching",
        "--kv-transfer-timeout",
        "1",
        "--kv-peers",
        "127.0.0.1",
    ]);
    let request = probe(100, 0, 8);
    let expected = bits(&prefill, &request);
    let edited = |edits: Value| {
        let mut leg = second_leg(&prefill, &request);
        leg["kv_transfer_params"] = with(&leg["kv_transfer_params"], edits);
        leg
    };
    let [silent, unlisted] =
        ["127.0.0.1", "127.0.0.2"].map(|host| TcpListener::bind((host, 0)).unwrap());
    let at = |listener: &TcpListener| {
        let address = listener.local_addr().unwrap();
        edited(json!({"remote_host": address.ip(), "remote_port": address.port()}))
    };
    let used = second_leg(&prefill, &request);
    assert!(outcome(decode.ask(&used)) == (expected.clone(), 96));
    let legs = [
        (used, "no such offer"),
        (second_leg(&other, &request), "another format"),
        (at(&silent), "did not answer"),
        (at(&unlisted), "--kv-peers"),
        (second_leg(&llama(&[LINK]), &request), "cannot be reached"),
        (edited(json!({"remote_request_id": null})), "no ticket"),
        (with(&second_leg(&prefill, &probe(100, 1, 8)), request.clone()), "lacks 3 blocks"),
    ];
    for (leg, cause) in legs {
        assert!(outcome(decode.ask(&leg)) == (expected.clone(), 0), "{cause}");
        decode.await_log(cause);
    }
    assert_eq!(decode.metric(FAILURES), 7.0);
    unlisted.set_nonblocking(true).unwrap();
    assert!(unlisted.accept().is_err());
}

#[test]
fn a_port_that_is_not_listed_is_not_dialled() {
    let (port, other) = (spare_port(), TcpListener::bind("127.0.0.1:0").unwrap());
    let prefill = llama(&[&format!(r#"--kv-transfer-config={{"kv_port": {port}}}"#)]);
    let decode = llama(&[LINK, &format!("--kv-peers=127.0.0.1:{port}")]);
    assert_eq!(outcome(decode.ask(&second_leg(&prefill, &probe(100, 0, 1)))).1, 96);
    let mut leg = second_leg(&prefill, &probe(100, 1, 1));
    leg["kv_transfer_params"]["remote_port"] = other.local_addr().unwrap().port().into();
    assert_eq!(outcome(decode.ask(&leg)).1, 0);
    decode.await_log("--kv-peers");
    other.set_nonblocking(true).unwrap();
    assert!(other.accept().is_err());
}

#[test]
fn with_few_files_crowds_on_both_ports_keep_no_peer_out() {
    let (port, mut command) = (spare_port(), Command::new("sh"));
    command.args(["-c", r#"ulimit -n 128 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_jumar")]);
    command.arg("serve").arg(fixture("llama")).args(["--port", "0", "--threads", "1"]);
    command.arg(format!(r#"--kv-transfer-config={{"kv_port": {port}}}"#));
    command.arg("--kv-transfer-timeout=100");
    let (prefill, decode) = (Server::spawn(command), llama(&[LINK]));
    let leg = second_leg(&prefill, &probe(100, 0, 1));
    let at_kv = || TcpStream::connect(("127.0.0.1", port)).unwrap();
    let _crowd = Vec::from_iter((0..150).map(|_| (prefill.send_raw(""), at_kv())));
    // The kernel hands connections over in order, so the whole crowd has been seen by now.
    _ = prefill.send_raw("").read(&mut [0]);
    assert_eq!(outcome(decode.ask(&leg)).1, 96);
    let log = prefill.log();
    assert!(
        log.contains("16 KV transfers") && log.contains(", 48 connections are served"),
        "{log}"
    );
    assert!(!log.contains("cannot accept"), "{log}");
}

#[test]
fn a_server_that_is_stopped_serves_through_its_delay_and_hands_over_its_last_blocks() {
    let (mut prefill, decode) = (llama(&[LINK, "--shutdown-delay=100"]), llama(&[LINK]));
    prefill.terminate();
    prefill.await_log("stopping in 100 s");
    assert_eq!(prefill.get("/health").status, 503);
    assert_eq!(outcome(decode.ask(&second_leg(&prefill, &probe(100, 0, 1)))).1, 96);

    prefill = llama(&[LINK, "--shutdown-delay=0.05"]);
    let leg = second_leg(&prefill, &probe(100, 1, 1));
    prefill.terminate();
    prefill.await_log("requests in progress");
    assert_eq!(outcome(decode.ask(&leg)).1, 96);
    assert!(prefill.wait().success());
}

#[test]
fn both_servers_meet_in_a_room_whichever_comes_first() {
    let port = spare_port();
    let prefill = llama(&[
        "--disaggregation-mode",
        "prefill",
        &format!("--disaggregation-bootstrap-port={port}"),
    ]);
    let decode = llama(&["--disaggregation-mode", "decode", "--kv-transfer-timeout", "100"]);
    let in_room = |seed, room: Value, host: Value, port: Value| {
        with(
            &probe(100, seed, 8),
            json!({"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room}),
        )
    };
    let body = in_room(1, json!(u64::MAX >> 1), json!("localhost"), json!(port));
    assert_eq!(prefill.ask(&body)["usage"]["completion_tokens"], 1);
    assert!(outcome(decode.ask(&body)) == (bits(&prefill, &probe(100, 1, 8)), 96));

    let body = in_room(2, json!([7, 8]), json!(["127.0.0.1", "127.0.0.1"]), json!([port, port]));
    let early = std::thread::scope(|scope| {
        let early = scope.spawn(|| outcome(decode.ask(&body)));
        decode.await_metric("vllm:num_requests_waiting", 1.0);
        // Others are served meanwhile.
        decode.ask(&probe(50, 3, 2));
        prefill.stream(&body);
        early.join().unwrap()
    });
    assert!(early == (bits(&prefill, &probe(100, 2, 8)), 96));
}

#[test]
fn mindies_file_opens_the_link_and_its_controller_is_refused() {
    let file = |port| {
        let server =
            json!({"inferMode": "dmi", "interCommPort": port, "interCommTLSEnabled": false});
        ConfigFile::new(fixture("llama"), json!({"server": server}))
    };
    let ports = [spare_port(), spare_port()];
    let [prefill, decode] = ports.map(|port| file(port).serve(&[]));
    let leg = second_leg(&prefill, &with(&probe(300, 0, 4), json!({"model": "tiny"})));
    assert_eq!(leg["kv_transfer_params"]["remote_port"], ports[0]);
    assert_eq!(outcome(decode.ask(&leg)).1, 256);

    let headers = [["req-type", "prefill"], ["d-target", "127.0.0.1;1121"]];
    let reply = call(&prefill.address, "POST", COMPLETIONS, &headers, leg.to_string().as_bytes());
    assert!(reply.status >= 400 && reply.body.contains("cpcd_separate"), "{}", reply.body);
}

#[test]
fn blocks_do_not_cross_the_network_in_clear_unless_that_is_allowed() {
    let link = r#"--kv-transfer-config={"kv_ip": "0.0.0.0"}"#;
    assert_fails(
        jumar("serve", fixture("llama"), &["--port", "0", link]),
        &["kv_ip", "--allow-unencrypted-kv"],
    );
    let flags = ["--port", "0", "--disaggregation-mode", "decode", "--kv-peers", "192.0.2.0/24"];
    assert_fails(
        jumar("serve", fixture("llama"), &flags),
        &["--kv-peers 192.0.2.0/24", "in clear"],
    );
}
