//! Each key reaches its setting. What a setting does is tested where it is used.

use std::collections::BTreeSet;
use std::time::Duration;

use jumar_engine::{Bytes, CacheSize, Order, Policy, StageWeights, Swap};
use jumar_frontend::Truncation;
use jumar_graph::Mesh;
use jumar_graph::Setting;
use jumar_text::{CallFormat, ReasoningParser};
use serde_json::json;
use tracing::level_filters::LevelFilter;

use super::section::Fate;
use super::*;
use crate::{Console, Host, Rotation};

const EXAMPLE: &str = include_str!("../../../../deploy/mindie-config.json");
const MANUAL: &str = include_str!("../../../../docs/mindie-config.md");
const HOST: Host =
    Host { memory: Some(Bytes(1 << 40)), accelerated: false, prompt_tokens_beside_streams: None };

/// A file with the keys in `parts`, whose members are named after the sections.
fn file(mut parts: Value) -> Value {
    let mut model = json!({"modelName": "m", "modelWeightPath": "/weights"});
    let extra = parts["model"].as_object().cloned().unwrap_or_default();
    model.as_object_mut().unwrap().extend(extra);
    parts["deploy"]["ModelConfig"] = json!([model]);
    parts["backend"]["ModelDeployConfig"] = parts["deploy"].take();
    parts["backend"]["ScheduleConfig"] = parts["schedule"].take();
    json!({"LogConfig": parts["log"], "ServerConfig": parts["server"], "BackendConfig": parts["backend"]})
}

fn read_bytes(bytes: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Config> {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, bytes).unwrap();
    let variables = [&[("MIES_INSTALL_PATH", "/mindie")], variables].concat();
    let environment = Environment::from_iter(variables);
    let mut config = read(saved.path(), &environment)?;
    environment.apply(&mut config)?;
    Ok(config)
}

#[track_caller]
fn under(variables: &[(&str, &str)], parts: Value) -> Config {
    read_bytes(file(parts).to_string(), variables).unwrap()
}

#[track_caller]
fn config(parts: Value) -> Config {
    under(&[], parts)
}

#[track_caller]
fn problems(parts: Value) -> String {
    read_bytes(file(parts).to_string(), &[]).err().expect("it was accepted").to_string()
}

#[test]
fn the_manual_gives_every_key_its_true_fate() {
    let (home, environment) = (PathBuf::new(), &Environment::default());
    let document = file(json!({"model": {"models": {"FAMILY": {}}}}));
    let (_, ledger) = interpret(document.as_object().unwrap(), &Installation { home, environment });
    // The sections are its headings.
    let is_section = |key: &&section::Known| {
        let named = |other: &section::Known| other.section.split(['.', '[']).any(|s| s == key.key);
        key.key != "plugin_params" && ledger.known.iter().any(named)
    };
    let read = ledger.known.iter().filter(|key| !is_section(key));
    let read: BTreeSet<_> = read.map(|key| (key.key.as_str(), key.fate)).collect();

    let mut listed = BTreeSet::new();
    for row in MANUAL.lines().map(|line| line.split(" | ").collect::<Vec<_>>()) {
        let fate = match row.get(1).copied() {
            Some("Works") => Fate::Works,
            Some("Harmless") => Fate::Harmless,
            Some("Refused") => Fate::Refused,
            _ => continue,
        };
        listed.extend(row[0].split('`').skip(1).step_by(2).map(|key| (key, fate)));
    }
    let differing: Vec<_> = read.symmetric_difference(&listed).collect();
    assert!(differing.is_empty(), "docs/mindie-config.md disagrees about {differing:?}");
}

#[test]
fn the_schedule_reaches_the_engine() {
    let schedule = json!({
        "maxBatchSize": 9, "maxPrefillBatchSize": 3, "maxPrefillTokens": 3000, "maxIterTimes": 77,
        "cacheBlockSize": 48, "maxN": 4, "maxPreemptCount": 2,
        "supportSelectBatch": true, "prefillTimeMsPerReq": 11, "decodeTimeMsPerReq": 13,
        "prefillPolicyType": 2, "decodePolicyType": 3,
    });
    let backend = json!({"tokenizerProcessNumber": 3});
    let parts = json!({"schedule": schedule, "backend": backend, "model": {"cpuMemSize": 7}});
    let Config { engine, requests, .. } = config(parts);
    let sizes = [engine.max_num_seqs, engine.max_num_batched_tokens, engine.block_size];
    assert_eq!((sizes, requests.max_n, requests.tokenizers), ([9, 3000, 48], 4, 3));
    assert_eq!(requests.max_output_tokens, Some(77));
    assert_eq!(engine.swap, Some(Swap { space: Bytes(7 << 30), max_preempt_count: 2 }));
    let policy = Policy {
        max_prefills: Some(3),
        queue_delay: Duration::ZERO,
        stage_weights: Some(StageWeights { prefill: 11, decode: 13 }),
        prefill_order: Order::Priority,
        decode_order: Order::Feedback,
    };
    assert_eq!(engine.policy, policy);

    let off =
        json!({"maxQueueDelayMicroseconds": 700, "maxPreemptCount": 0, "maxPrefillBatchSize": 0});
    let engine = config(json!({"schedule": off})).engine;
    let usual = Policy { queue_delay: Duration::from_micros(700), ..Policy::default() };
    assert_eq!((engine.policy, engine.swap), (usual, None));
}

#[test]
fn a_setting_is_explicit_only_if_the_file_or_a_variable_gives_it() {
    let step = |schedule: Value| {
        let origins = config(json!({"schedule": schedule})).origins;
        assert_eq!(origins.name(Setting::MaxNumBatchedTokens), "maxPrefillTokens");
        origins.is_explicit(Setting::MaxNumBatchedTokens)
    };
    assert_eq!([step(json!({})), step(json!({"maxPrefillTokens": 8192}))], [false, true]);

    let origins = under(&[("NPU_MEMORY_FRACTION", "0.5")], json!({})).origins;
    assert_eq!(origins.name(Setting::GpuMemoryUtilization), "NPU_MEMORY_FRACTION");
}

#[test]
fn the_servers_limits_reach_it() {
    let server = json!({
        "maxLinkNum": 7, "tokenTimeout": 8, "e2eTimeout": 9, "maxRequestLength": 60,
        "fullTextEnabled": true,
    });
    let config = config(json!({"server": server}));
    let (server, listen, requests) =
        (&config.server, &config.listen, config.engine_settings(HOST).unwrap().requests);
    let seconds = |count| Some(Duration::from_secs(count));
    assert_eq!((server.token_timeout, server.e2e_timeout), (seconds(8), seconds(9)));
    assert_eq!((server.max_body_bytes, requests.body_room), (Some(60 << 20), Bytes(60 << 20)));
    assert_eq!((listen.endpoints().max_links, server.full_text), (Some(7), true));
}

#[test]
fn truncation_tells_true_from_one() {
    let found = [json!(true), json!(-1), json!(1), json!("1"), json!(0), json!("False")]
        .map(|value| config(json!({"deploy": {"truncation": value}})).requests.truncation);
    use Truncation::{KeepFirst, KeepLast, Refuse};
    assert_eq!(found, [KeepFirst, KeepFirst, KeepLast, KeepLast, Refuse, Refuse]);
}

#[test]
fn plugins_switch_on_the_prefix_cache_and_speculation() {
    let found = |params: Value| {
        let engine = config(json!({"model": {"plugin_params": params}})).engine;
        (engine.enable_prefix_caching, engine.speculation.map(|guess| guess.tokens))
    };
    assert_eq!(found(json!("")), (false, None));
    assert_eq!(found(json!(r#"{"plugin_type": "splitfuse, prefix_cache"}"#)), (true, None));
    assert_eq!(found(json!({"plugin_type": "la", "level": 7})), (false, Some(6)));
    assert_eq!(found(json!({"plugin_type": "memory_decoding", "decoding_length": 9})).1, Some(9));
    let mtp = json!(r#"{"plugin_type": "mtp,prefix_cache", "num_speculative_tokens": 2}"#);
    assert_eq!(found(mtp.clone()), (true, Some(2)));
    assert!(config(json!({"model": {"plugin_params": mtp}})).drafter.is_some());
}

#[test]
fn a_world_divides_into_replicas_and_ranks() {
    let backend = json!({"modelInstanceNumber": 2, "npuDeviceIds": [[0, 1, 2, 3], [7, 6, 5, 4]]});
    let model = json!({"worldSize": 4, "dp": 2, "tp": 2, "npuMemSize": 3});
    let found = config(json!({"backend": backend, "model": model}));
    let split = &found.parallel;
    assert_eq!((split.replicas, split.ranks, split.expert_parallel), (4, Some(2), false));
    assert_eq!(found.compute.npu_ids, [[0, 1], [2, 3], [7, 6], [5, 4]]);
    assert_eq!(
        found.engine_settings(HOST).unwrap().resources.cache_size,
        CacheSize::Exactly(Bytes(3 << 30))
    );

    // Groups that share their experts are one model.
    let model = json!({"worldSize": 4, "dp": 2, "tp": 2, "sp": 2, "moe_tp": 2, "moe_ep": 2});
    let found = config(json!({"backend": backend, "model": model}));
    assert_eq!((found.parallel.replicas, found.parallel.ranks), (2, Some(4)));
    assert_eq!(found.compute.npu_ids, [[0, 1, 2, 3], [7, 6, 5, 4]]);
    let mesh = Mesh { data: 2, sequence: 2, expert_groups: 2, exchanges: true, ..Mesh::tensor(2) };
    assert_eq!(found.parallel.mesh(4), Ok(mesh));

    let (backend, model) = (json!({"npuDeviceIds": [[0, 1, 2, 3]]}), json!({"pp": 2, "moe_ep": 2}));
    let found = config(json!({"backend": backend, "model": model}));
    assert_eq!((found.parallel.ranks, found.parallel.partition.stages()), (Some(2), 2));
    assert_eq!(found.compute.npu_ids, [[0, 1, 2, 3]]);

    let backend = json!({"multiNodesInferEnabled": true, "npuDeviceIds": [[0]]});
    let parts = json!({"backend": backend, "model": {"worldSize": 16}});
    let Config { parallel, links, .. } = under(&[("RANK_TABLE_FILE", "/ranks.json")], parts);
    assert_eq!((links.rank_table, parallel.ranks), (Some("/ranks.json".into()), None));
    assert_eq!((links.rank_tls.is_some(), links.master_port), (true, Some(1120)));
}

#[test]
fn each_link_has_certificates_of_its_own() {
    let backend = json!({
        "interNodeTLSEnabled": true, "interNodeTlsCert": "a.pem", "interNodeTlsPkPwd": "a.txt",
        "interNodeTlsCaPath": "ca/", "interNodeTlsCrlFiles": ["crl.pem"],
    });
    let links = config(json!({"backend": backend, "server": {"interCommPk": "b.key"}})).links;
    let files = [links.rank_tls, links.kv_tls].map(|tls| {
        let (clients, tls) = tls.map(|mut tls| (tls.clients.take().unwrap(), tls)).unwrap();
        let all = [tls.certificate, tls.key].into_iter().chain(tls.passphrase);
        let all = all.chain(clients.authorities).chain(clients.revocations);
        let all = all.map(|file| file.value.display().to_string()).collect::<Vec<_>>();
        all.join(" ").replace("/mindie/", "").replace("security/grpc/", "~/")
    });
    assert_eq!(files[0], "a.pem ~/keys/server.key.pem a.txt ca/ca.pem ~/certs/crl.pem");
    assert_eq!(files[1], "~/certs/server.pem b.key ~/ca/ca.pem");
    assert_eq!(config(json!({"server": {"interCommTLSEnabled": false}})).links.kv_tls, None);
}

#[test]
fn thinking_is_split_out_only_for_a_family_that_asks() {
    let qwen3 = json!({
        "enable_reasoning": true, "chat_template": "/t.jinja",
        "tool_call_options": {"tool_call_parser": "llama3"},
    });
    let chat = config(json!({"model": {"models": {"qwen3": qwen3}}})).chat;
    let (asked, other) = (chat.of("qwen3"), chat.of("qwen2"));
    assert_eq!((asked.reasoning, other.reasoning), (ReasoningParser::Auto, ReasoningParser::Off));
    assert_eq!(asked.template.as_deref(), Some("/t.jinja"));
    assert_eq!(asked.tool_calls, Some(CallFormat::Llama3));
}

#[test]
fn certificates_are_found_under_the_home_and_each_listener_inherits_them() {
    let server = json!({
        "httpsEnabled": true, "tlsCaPath": "ca/", "tlsCaFile": ["a.pem", "b.pem"],
        "tlsCert": "one.pem", "tlsPk": "/etc/one.key", "tlsPkPwd": "pass.txt",
        "tlsCrlPath": "crl/", "tlsCrlFiles": ["old.pem"],
        "managementTlsCert": "two.pem", "managementTlsCaFile": ["c.pem"],
    });
    let files = config(json!({"server": server})).listen.tls.unwrap().map(|tls| {
        let clients = tls.clients.unwrap();
        assert!(tls.only_1_3 && clients.required);
        let all = [tls.certificate, tls.key, tls.passphrase.unwrap()].into_iter();
        let all = all.chain(clients.authorities).chain(clients.revocations);
        all.map(|file| file.value.display().to_string()).collect::<Vec<_>>().join(" ")
    });
    let files = files.map(|files| files.replace("/mindie/", "~/"));
    assert_eq!(files[0], "~/one.pem /etc/one.key ~/pass.txt ~/ca/a.pem ~/ca/b.pem ~/crl/old.pem");
    assert_eq!(files[1], "~/two.pem /etc/one.key ~/pass.txt ~/ca/c.pem");
    assert_eq!(files[2], files[1]);
    assert!(config(json!({"server": {"tlsCert": "one.pem"}})).listen.tls.is_some());
}

#[test]
fn the_environment_overrides_the_file() {
    let log = json!({"logLevel": "verbose", "logFileSize": 3, "logFileNum": 4, "logPath": "a.log"});
    let parts = json!({"log": log, "server": {"ipAddress": "0.0.0.0"}});
    let address = ("MIES_CONTAINER_IP", "127.0.0.3");
    let log = under(&[address], parts.clone()).log;
    let file = Rotation { path: "/mindie/a.log".into(), bytes: 3 << 20, kept: 4 };
    assert_eq!((log.level, log.file), (LevelFilter::DEBUG, Some(file)));

    let variables = [
        address,
        ("MIES_CONTAINER_MANAGEMENT_IP", "::1"),
        ("MINDIE_LOG_LEVEL", "WARN"),
        ("MINDIE_LOG_PATH", "/logs"),
        ("MINDIE_LOG_ROTATE", "-s 30 -fs 5 -r 6"),
        ("MINDIE_LOG_TO_STDOUT", "1"),
        ("NPU_MEMORY_FRACTION", "0.5"),
        ("ALLOWED_MEDIA_DOMAINS_ENV", "a.example, b.example"),
        ("REMOVE_GENERATION_CONFIG_DICT", "1"),
    ];
    let Config { log, listen, memory, requests, .. } = under(&variables, parts);
    let (endpoints, access) = (listen.endpoints(), requests.media.access);
    assert_eq!(
        [endpoints.inference.host.value, endpoints.metrics.host.value],
        ["127.0.0.3", "::1"]
    );
    let file = Rotation { path: "/logs/jumar.log".into(), bytes: 5 << 20, kept: 6 };
    assert_eq!(
        (log.level, log.console, log.file),
        (LevelFilter::WARN, Console::Stdout, Some(file))
    );
    assert_eq!((memory.share, requests.use_generation_config), (Some(0.5), false));
    assert_eq!(access.domains, ["a.example", "b.example"]);
}

#[test]
fn log_variables_may_give_each_component_its_own_value() {
    for (list, level) in [
        ("info ; server:debug", LevelFilter::DEBUG),
        ("server:debug;warn", LevelFilter::WARN),
        ("llm:error ; debug", LevelFilter::DEBUG),
        ("SERVER : Error; llmmodels:debug; sd:other;", LevelFilter::ERROR),
        (":warn", LevelFilter::WARN),
        ("llm:error ; client:debug", LevelFilter::INFO),
    ] {
        assert_eq!(under(&[("MINDIE_LOG_LEVEL", list)], json!({})).log.level, level, "{list}");
    }
    let variables = [
        ("MINDIE_LOG_TO_STDOUT", "llm: false; server: true"),
        ("MINDIE_LOG_TO_FILE", "1; llm:0"),
        ("MINDIE_LOG_PATH", "server:/old; /logs/12:00; llm: /llm"),
        ("MINDIE_LOG_ROTATE", "-fs 1; server: -fs 5 -r 6"),
    ];
    let log = under(&variables, json!({})).log;
    let file = Rotation { path: "/logs/12:00/jumar.log".into(), bytes: 5 << 20, kept: 6 };
    assert_eq!((log.console, log.file), (Console::Stdout, Some(file)));
    assert!(read_bytes(EXAMPLE, &[("MINDIE_LOG_LEVEL", "info; server:loud")]).is_err());
}

#[test]
fn bytes_that_are_not_text_are_refused_with_their_line() {
    let error = read_bytes(b"{\n\"Version\": \"\xc4\xa3\xd0\xcd\"}", &[]).err().unwrap();
    assert!(error.to_string().contains("line 2 is not valid UTF-8"), "{error}");
}

#[test]
fn every_problem_is_reported_at_once() {
    let text = problems(json!({
        "server": {"port": 80, "managementIpAddress": "::", "inferMode": "pd"},
        "backend": {"npuDeviceIds": [[0, 1]]},
        "deploy": {"maxSeqlen": 9, "LoraModules": [{"name": "a"}], "maxInputTokenLen": "2,048"},
        "model": {"modelName": null, "worldSize": 4, "sp": 0, "moe_ep": 2, "cpuMemSize": 0},
        "schedule": {"maxBatchSize": 8, "maxPreemptCount": 9, "truncation": true},
    }));
    let expected = [
        "has 13 problems",
        "ServerConfig.port is 80: it must be a whole number from 1024 to 65535",
        "ServerConfig.managementIpAddress is \"::\": that listens on every network",
        "ServerConfig.inferMode is \"pd\": it must be one of standard, dmi",
        "BackendConfig.npuDeviceIds is [[0,1]]: it must have modelInstanceNumber (1) lists of",
        "ModelDeployConfig.maxSeqlen is not a known key: did you mean maxSeqLen?",
        "ModelDeployConfig.LoraModules is [{\"name\":\"a\"}]: it must be a list of objects",
        "ModelDeployConfig.maxInputTokenLen is \"2,048\": it must be a whole number",
        "ModelConfig[0].modelName is missing",
        "ModelConfig[0].sp is 0: it must be a whole number",
        "ModelConfig[0].moe_ep is 2: moe_tp times moe_ep must be worldSize",
        "ScheduleConfig.maxPreemptCount is 9: it must be at most maxBatchSize, which is 8",
        "ScheduleConfig.maxPreemptCount is 9: swapping needs a cpuMemSize above 0",
        "truncation is not a known key: did you mean BackendConfig.ModelDeployConfig.truncation?",
    ];
    expected.iter().for_each(|line| assert!(text.contains(line), "{line:?} is not in: {text}"));
}

#[test]
fn what_cannot_matter_is_listed_and_does_not_stop_the_start() {
    let server = json!({"ipAddress": "0.0.0.0", "allowAllZeroIpListening": true, "colour": "red"});
    let backend = json!({"interNodeTLSEnabled": true, "kvPoolConfig": {"backend": ""}});
    let model = json!({"backendType": "atb", "trustRemotCode": true, "pp": 1});
    let notes = config(json!({"server": server, "backend": backend, "model": model})).notes;
    assert_eq!(notes.ignored, ["backendType"]);
    let unknown = &notes.warnings[0];
    assert!(unknown.contains("ServerConfig.colour") && unknown.contains("mean trustRemoteCode?"));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let digest = |bytes: &[u8]| {
        let Config { engine, listen, source, notes, .. } = read_bytes(bytes, &[]).unwrap();
        format!("{engine:?} {} {source:?} {notes:?}", listen.port.value)
    };
    let windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    let edited = EXAMPLE
        .replace("1025,", "\"1025\", // 推理端口")
        .replace("500\n", "500.0, /* and no more */\n")
        .replace("false", "\"False\"");
    let utf16 =
        |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
    for bytes in [windows.as_bytes(), edited.as_bytes(), &little, &big] {
        assert_eq!(digest(bytes), digest(EXAMPLE.as_bytes()));
    }
}

#[test]
fn a_broken_file_gets_its_line() {
    let message = |text: &str| read_bytes(text, &[]).err().unwrap().to_string();
    assert!(message(&EXAMPLE.replace("\"port\":", "\"port\"")).contains("line 10"));
    assert!(message(&EXAMPLE.replace("1025,", "1025，")).ends_with("\"port\": 1025，"));
    assert!(message(&EXAMPLE[..200]).contains("line 11"));
    assert!(message("").contains("empty") && message("[1]").contains("one object"));
    assert!(message(&"[".repeat(100_000)).contains("line 1"));
}
