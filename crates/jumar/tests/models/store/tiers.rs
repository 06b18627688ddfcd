//! The prefix cache, extended to host memory and to disk.

use std::fs;
use std::process::Command;

use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::{FAILURES, files, in_folder, loaded, outcome, stop};
use crate::memory::{number, plan};
use crate::support::{COMPLETIONS, Server, fixture, with};
use crate::{assert_will_not_start, copy, edit_tensors, probe, together};

#[test]
fn host_memory_keeps_what_the_device_has_evicted() {
    let token = plan(fixture("qwen3"), &[]);
    let cache =
        (640 * number(&token, "kv_cache_bytes") / number(&token, "kv_cache_tokens")).to_string();
    let small = ["--max-model-len", "512", "--kv-cache-memory-bytes", &cache];
    let flags =
        [&small[..], &["--kv-offloading-size", "0.05", "--kv-offloading-backend", "native"]]
            .concat();
    let planned = number(&plan(fixture("qwen3"), &flags), "kv_store_bytes");
    assert!((50 << 20..60 << 20).contains(&planned), "{planned}");

    let server = Server::start(fixture("qwen3"), &flags);
    let requests = Vec::from_iter((0..6).map(|seed| probe(200, seed, 100)));
    let cold = Vec::from_iter(requests.iter().map(|request| outcome(server.ask(request)).0));
    assert!(outcome(server.ask(&requests[0])) == (cold[0].clone(), 192));
    assert_eq!(loaded(&server, "memory"), 6.0);
    // Now they load, and preempt each other, all at once.
    assert!(together(&server, &requests) == cold);
    assert_eq!(server.metric(FAILURES), 0.0);
}

#[test]
fn a_damaged_folder_is_a_miss_and_is_mended() {
    let (folder, request) = (TempDir::new().unwrap(), probe(300, 0, 8));
    let ask = || {
        let server = Server::start(fixture("qwen3_5"), &[&in_folder(&folder)]);
        let found = (outcome(server.ask(&request)), server.metric(FAILURES));
        stop(server);
        found
    };
    let ((expected, _), _) = ask();
    for path in files(&folder) {
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(path, bytes).unwrap();
    }
    assert!(ask() == ((expected.clone(), 0), 1.0));
    assert!(ask() == ((expected, 288), 0.0));
}

/// Opening a named pipe blocks until somebody opens its other end.
#[test]
fn a_request_does_not_wait_for_a_disk_that_hangs() {
    let (folder, request) = (TempDir::new().unwrap(), probe(100, 0, 4));
    let start =
        || Server::start(fixture("qwen3"), &[&in_folder(&folder), "--kv-transfer-timeout=1"]);
    let first = start();
    let expected = outcome(first.ask(&request));
    stop(first);
    let second = start();
    for path in files(&folder) {
        fs::remove_file(&path).unwrap();
        assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
    }
    assert!(outcome(second.ask(&request)) == expected);
    second.await_log("the disk has not answered");
}

#[test]
fn only_the_same_weights_formats_tenant_salt_and_adapter_hit() {
    let (folder, model, request) = (TempDir::new().unwrap(), copy("qwen3"), probe(100, 0, 1));
    let keys = NamedTempFile::new().unwrap();
    fs::write(&keys, "north key-of-the-north-01234567890123456789\nsouth key-of-the-south-01234567890123456789\n")
        .unwrap();
    let keys = format!("--api-key-file={}", keys.path().display());
    let adapter = fixture("../lora/everywhere");
    let adapter = format!("--lora-modules=tuned={}", adapter.display());
    let start = |more: &[&str]| {
        Server::start(model.path(), &[&[&*in_folder(&folder), &keys, &adapter], more].concat())
    };
    let hits = |server: &Server, tenant: &str, edits| {
        let key = format!("key-of-the-{tenant}-01234567890123456789");
        outcome(server.post_as(&key, COMPLETIONS, &with(&request, edits)).ok()).1
    };
    let all = |server: Server, tenant| {
        let edits = [json!({}), json!({"cache_salt": "s"}), json!({"model": "tuned"})];
        let found = edits.map(|edits| hits(&server, tenant, edits));
        stop(server);
        found
    };
    assert_eq!(all(start(&[]), "north"), [0; 3]);
    assert_eq!(all(start(&["--threads", "2", "--max-model-len", "512"]), "north"), [96; 3]);
    assert_eq!(all(start(&[]), "south"), [0; 3]);
    assert_eq!(all(start(&["--quantization", "w8a8"]), "north"), [0; 3]);
    edit_tensors(model.path().join("model.safetensors"), |tensors| {
        tensors.get_mut("model.embed_tokens.weight").unwrap().bytes[0] ^= 1;
    });
    assert_eq!(all(start(&[]), "north"), [0; 3]);
}

#[test]
fn a_store_that_cannot_work_stops_the_start() {
    let file = NamedTempFile::new().unwrap();
    let flags = ["--kv-offloading-dir", file.path().to_str().unwrap()];
    assert_will_not_start(fixture("qwen3"), &flags, &["--kv-offloading-dir", "Not a directory"]);
    let flags = ["--kv-offloading-size", "0.000001"];
    assert_will_not_start(
        fixture("qwen3"),
        &flags,
        &["--kv-offloading-size", "less than one block"],
    );
}
