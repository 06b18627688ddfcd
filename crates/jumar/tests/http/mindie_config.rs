//! `jumar serve --config`: what its keys do, seen from outside.

use std::fs;
use std::net::SocketAddr;
use std::process::Output;

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, ConfigFile, Server, call, fixture, jumar, spare_port, variant};
use crate::{completion, text};

fn config(parts: Value) -> ConfigFile {
    ConfigFile::new(fixture("llama"), parts)
}

fn plan(config: &ConfigFile, flags: &[&str]) -> Output {
    jumar()
        .args(["plan", "--device", "cpu", "--config"])
        .arg(config.path())
        .args(flags)
        .output()
        .unwrap()
}

fn tokens(count: u32) -> Vec<u32> {
    (20..20 + count).collect()
}

#[test]
fn it_serves_on_three_listeners_and_says_when_it_is_ready() {
    let (near, far) = ([127, 0, 1, 1], [127, 0, 1, 2]);
    let [port, management, metrics] =
        [near, far, far].map(|ip| SocketAddr::from((ip, spare_port())));
    let server = json!({
        "ipAddress": port.ip(), "managementIpAddress": management.ip(), "port": port.port(),
        "managementPort": management.port(), "metricsPort": metrics.port(), "interCommPort": 1121,
    });
    let (backend, model) =
        (json!({"npuDeviceIds": [[0, 1]]}), json!({"worldSize": 2, "backendType": "atb"}));
    let config = config(json!({"server": server, "backend": backend, "model": model}));
    let mut command = jumar();
    command
        .args(["serve", "--threads", "1", "--device", "cpu"])
        .env("MIES_CONFIG_JSON_PATH", config.path());
    let server = Server::spawn(command);

    server.await_log("Daemon start success!\n");
    assert!(server.log().contains("change a result: interCommPort, backendType\n"));
    assert_eq!(server.address, port.to_string());
    assert_eq!(server.ask(&completion(json!({"model": "tiny"})))["model"], "tiny");
    let status =
        |address: SocketAddr, path| call(&address.to_string(), "GET", path, &[], b"").status;
    assert_eq!([status(management, "/health"), status(metrics, "/metrics")], [200, 200]);
    assert_eq!([status(management, "/v1/models"), status(port, "/metrics")], [404, 404]);
}

#[test]
fn prompts_and_answers_keep_to_their_limits() {
    let deploy = json!({"maxSeqLen": 40, "maxInputTokenLen": 35});
    let config = config(json!({"deploy": deploy, "schedule": {"maxIterTimes": 12}}));
    let server = config.serve(&[]);
    let request = |length| completion(json!({"prompt": tokens(length), "max_tokens": 100}));
    let written = |length| server.ask(&request(length))["usage"]["completion_tokens"].take();
    assert_eq!([written(5), written(35)], [12, 5]);
    assert_eq!(server.post(COMPLETIONS, &request(36)).status, 424);

    let overridden = config.serve(&["--dialect", "openai", "--max-input-tokens", "20"]);
    overridden.post(COMPLETIONS, &request(21)).refused("prompt");
}

#[test]
fn truncation_keeps_the_start_or_the_end() {
    for (truncation, kept) in [(json!(true), 0..10), (json!(1), 20..30)] {
        let config = config(json!({"deploy": {"maxInputTokenLen": 10, "truncation": truncation}}));
        let (server, long) = (config.serve(&[]), tokens(30));
        let [cut, short] =
            [&long, &long[kept]].map(|prompt| server.ask(&completion(json!({"prompt": prompt}))));
        assert_eq!((text(&cut), &cut["usage"]), (text(&short), &short["usage"]));
    }
}

#[test]
fn the_prefix_cache_needs_its_plugin_and_works_in_whole_blocks() {
    let cached = |plugins: &str| {
        let model = json!({"plugin_params": json!({"plugin_type": plugins}).to_string()});
        let config = config(json!({"model": model, "schedule": {"cacheBlockSize": 48}}));
        let server = config.serve(&["--dialect", "openai"]);
        let request = completion(json!({"prompt": tokens(70)}));
        server.ask(&request);
        server.ask(&request)["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    assert_eq!([cached("splitfuse"), cached("prefix_cache")], [0, 48]);
}

#[test]
fn a_full_batch_makes_others_wait_and_timeouts_end_both() {
    let model = variant("llama", "config.json", json!({"max_position_embeddings": 200_000}));
    let endless = completion(json!({"max_tokens": 200_000}));
    let serve = |server: Value| {
        let schedule = json!({"maxBatchSize": 1, "maxIterTimes": 200_000});
        let parts =
            json!({"server": server, "deploy": {"maxSeqLen": 200_000}, "schedule": schedule});
        ConfigFile::new(model.path(), parts).serve(&[])
    };
    let reply = serve(json!({"e2eTimeout": 1})).post(COMPLETIONS, &endless);
    assert!(reply.status == 500 && reply.body.contains("e2eTimeout"), "{}", reply.body);

    // If the first is ever kept from a token for that long, it is sent again.
    let (server, mut running) = (serve(json!({"tokenTimeout": 1})), Vec::new());
    let reply = crate::support::eventually("a request to wait in vain", || {
        running.push(server.send(&endless));
        Some(server.post(COMPLETIONS, &completion(json!({})))).filter(|reply| reply.status != 200)
    });
    assert!(reply.body.contains("tokenTimeout"), "{}", reply.body);
}

#[test]
fn the_plan_follows_the_file_and_flags_override_it() {
    let schedule = json!({"maxPrefillTokens": 3000, "maxPreemptCount": 1});
    let config = config(json!({"model": {"npuMemSize": 1, "cpuMemSize": 1}, "schedule": schedule}));
    let gib = |flags: &[&str], part: &str| {
        let report: Value = serde_json::from_slice(&plan(&config, flags).stdout).unwrap();
        (report[part].as_f64().unwrap() / f64::from(1 << 30)).round()
    };
    assert_eq!([gib(&["--json"], "kv_cache_bytes"), gib(&["--json"], "swap_bytes")], [1.0, 1.0]);
    assert_eq!(gib(&["--json", "--kv-cache-memory-bytes", "2GiB"], "kv_cache_bytes"), 2.0);
    let table = String::from_utf8(plan(&config, &[]).stdout).unwrap();
    // `maxSeqLen` is 2560 by default, which is more than this model has.
    assert!(
        table.contains("a step of 3000 tokens") && table.contains("context of 2048"),
        "{table}"
    );
}

#[test]
fn the_plan_shows_each_rank_of_each_instance() {
    let backend = json!({"modelInstanceNumber": 2, "npuDeviceIds": [[0, 1], [2, 3]]});
    let config = config(json!({"backend": backend, "model": {"worldSize": 2}}));
    let report: Value =
        serde_json::from_slice(&plan(&config, &["--json", "--device", "cpu"]).stdout).unwrap();
    let places = crate::list(&report["places"]);
    assert_eq!(Vec::from_iter(places.iter().map(|place| &place["replicas"][0])), [0, 0, 1, 1]);
    let weights = places.iter().map(|place| place["weights_bytes"].as_u64().unwrap());
    assert_eq!(report["weights_bytes"], weights.sum::<u64>());
    let table = String::from_utf8(plan(&config, &["--device", "cpu"]).stdout).unwrap();
    assert_eq!(table.lines().filter(|line| line.starts_with("  rank ")).count(), 4, "{table}");
}

#[test]
fn an_error_names_the_key_unless_a_flag_set_it() {
    let message = |config, flags: &[&str]| String::from_utf8(plan(config, flags).stderr).unwrap();
    let (sized, lost) =
        (config(json!({"model": {"npuMemSize": 1}})), ConfigFile::new("/no/such/model", json!({})));
    let cramped = message(&sized, &["--memory-limit", "1GiB"]);
    assert!(cramped.contains("no npuMemSize") && !cramped.contains("--kv-cache"), "{cramped}");
    let small = message(&sized, &["--kv-cache-memory-bytes", "1"]);
    assert!(small.contains("--kv-cache-memory-bytes: ") && small.contains("maxSeqLen"), "{small}");
    assert!(message(&lost, &[]).contains("ModelConfig[0].modelWeightPath: /no/such/model"));
}

#[test]
fn nothing_is_weakened_or_passed_over_in_silence() {
    let said = |server: Value, flags: &[&str]| {
        String::from_utf8(plan(&config(json!({"server": server})), flags).stderr).unwrap()
    };
    let renewed = said(json!({"httpsEnabled": true}), &["--ssl-certfile", "new.pem"]);
    assert!(renewed.contains("error: --ssl-certfile: the file has httpsEnabled"), "{renewed}");
    // A plan binds nothing.
    let warns = |flags: &[&str]| {
        said(json!({"managementPort": 1026}), flags).contains("/stopService is off")
    };
    assert!(warns(&["--host", "0.0.0.0"]));
    assert!(!warns(&[]) && !warns(&["--host", "0.0.0.0", "--api-key", "rope"]));

    let other = config(json!({"model": {"models": {"qwen3": {"enable_reasoning": true}}}}));
    assert!(other.serve(&[]).log().contains("models.qwen3 does not apply"));
}

#[test]
fn the_log_has_its_level_and_is_rotated_by_size() {
    for (level, informs) in [("Info", true), ("Warning", false)] {
        let log = json!({"logLevel": level, "logFileSize": 1, "logFileNum": 1, "logPath": "a.log"});
        let config = config(json!({"log": log, "server": {"colour": "red"}}));
        let [current, older] = ["a.log", "a.log.1"].map(|name| config.home().join(name));
        fs::write(&current, vec![b'\n'; 1 << 20]).unwrap();
        let server = Server::launch(config.command(&[]));
        server.await_log("Daemon start success!");

        let written = fs::read_to_string(&current).unwrap();
        assert!(written.contains("ServerConfig.colour"), "{written}");
        assert_eq!(written.contains("listening on"), informs);
        assert_eq!(fs::metadata(older).unwrap().len(), 1 << 20);
    }
}
