//! `jumar plan`, and the server that keeps to it.

use std::ffi::OsStr;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::speculation::NO_GUESSES;
use crate::support::{COMPLETIONS, Server, fixture, with};
use crate::{assert_fails, assert_will_not_start, edit_json, jumar, probe, together};

pub fn plan(model: impl AsRef<OsStr>, flags: &[&str]) -> Value {
    let output = jumar("plan", model, &[flags, &["--json"]].concat());
    let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(plan["fits"], output.status.success());
    plan
}

pub fn number(plan: &Value, key: &str) -> u64 {
    plan[key].as_u64().unwrap()
}

/// The limit that leaves this build as much room as so many MiB leave a release build.
fn as_in_release(mib: u64) -> String {
    // That of a release build is 24 MiB, and a little for the tokenizer.
    let runtime = number(&plan(fixture("qwen2"), &[]), "runtime_bytes");
    format!("{}MiB", mib + (runtime >> 20) - 24)
}

/// The most memory that the server has held.
#[cfg(target_os = "linux")]
fn peak(server: &Server) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
}

/// The config of Qwen2.5-32B, and nothing else.
pub fn large_config() -> TempDir {
    let config = json!({
        "model_type": "qwen2", "hidden_size": 5120, "intermediate_size": 27648,
        "num_hidden_layers": 64, "num_attention_heads": 40, "num_key_value_heads": 8,
        "vocab_size": 152064, "max_position_embeddings": 32768, "rope_theta": 1e6,
        "torch_dtype": "bfloat16",
    });
    only_config(&config)
}

pub fn only_config(config: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

#[test]
fn a_config_alone_is_enough_to_size_a_model() {
    let (folder, flags) = (large_config(), ["--memory-limit", "2GiB"]);
    let float = plan(folder.path(), &flags);
    assert!(float["fits"] == false && float["weights_assumed"] == true);
    // 32.76 billion parameters, and 64 layers of 8 heads of 128, twice, in f16.
    // The headers of compressed weights add a thousandth to the most that those can take.
    assert!((65_550..65_650).contains(&(number(&float, "weights_bytes") / 1_000_000)), "{float}");
    assert_eq!(number(&float, "kv_cache_bytes") >> 30, 8);

    let int8 =
        plan(folder.path(), &[&flags[..], &["-q", "w8a8", "--kv-cache-dtype", "int8"]].concat());
    let ratio = |key| number(&float, key) as f64 / number(&int8, key) as f64;
    assert!(ratio("weights_bytes") > 1.9 && ratio("kv_cache_bytes") > 1.9);
}

#[test]
fn a_long_context_costs_only_the_global_layers() {
    // Gemma 3 27B: 10 of its 62 layers are global, and each has 16 KV heads of 128.
    let folder = only_config(&json!({"model_type": "gemma3", "text_config": {
        "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 16, "sliding_window": 1024,
    }}));
    let least = plan(folder.path(), &["--memory-limit", "1"]);
    // A token takes 8,320 bytes in a layer, and the local ones hold a window and two steps.
    let expected = 8320 * (10 * 131_072 + 52 * (1024 + 2 * 512 + 32));
    assert!(
        (expected..expected + (1 << 20)).contains(&number(&least, "kv_cache_bytes")),
        "{least}"
    );
}

#[test]
fn the_default_number_of_sequences_follows_the_memory_for_states() {
    // The decoder of Qwen3.5 27B, whose state is 150 MiB.
    let folder = only_config(&json!({
        "model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408,
        "num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4,
        "head_dim": 256, "vocab_size": 248320, "max_position_embeddings": 32768, "rope_theta": 1e7,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
    }));
    let sized = |flags: &[&str]| {
        let plan = plan(folder.path(), &[flags, &[NO_GUESSES]].concat());
        let slots = number(&plan, "state_bytes") / (48 * 4 * (48 * 128 * 128 + 3 * 10240));
        (number(&plan, "max_num_seqs"), slots, plan["fits"] == true)
    };
    assert_eq!(sized(&["--memory-limit", "128GiB", "--no-enable-prefix-caching"]), (32, 64, true));
    let (sequences, slots, fits) = sized(&["--memory-limit", "128GiB"]);
    assert!(fits && sequences == 32 && (5 * 32..7 * 32).contains(&slots), "{slots}");
    let (sequences, _, fits) = sized(&["--memory-limit", "64GiB"]);
    assert!(fits && (8..20).contains(&sequences), "{sequences}");
    assert_eq!(sized(&["--memory-limit", "64GiB", "--max-num-seqs", "32"]), (32, 96, false));
}

#[test]
fn a_plan_sizes_the_machine_that_was_named_and_says_that_this_one_is_smaller() {
    let folder = large_config();
    edit_json(folder.path().join("config.json"), |config| {
        config["intermediate_size"] = 1_000_000.into()
    });
    let flags = ["--memory-limit", "16TiB", "--max-model-len", "4096"];
    let plan = plan(folder.path(), &flags);
    assert!(plan["fits"] == true && number(&plan, "limit_bytes") == 16 << 40, "{plan}");
    assert!(plan["notes"][0].as_str().unwrap().contains("allows only"), "{plan}");
    assert_will_not_start(folder.path(), &flags, &["not enough memory", "16777216MiB, where"]);
}

#[test]
fn limits_on_requests_follow_the_memory_limit() {
    let (flags, least) =
        (|limit| ["--max-model-len", "2048", "--memory-limit", limit], as_in_release(120));
    let [tight, middling, roomy] =
        [least.as_str(), "400MiB", "2GiB"].map(|limit| plan(fixture("qwen2"), &flags(limit)));
    for key in ["request_bytes", "max_body_size", "max_connections", "kv_cache_tokens"] {
        let sizes = [&tight, &middling, &roomy].map(|plan| number(plan, key));
        assert!(sizes.is_sorted_by(|a, b| a < b), "{key}: {sizes:?}");
    }
    assert!(tight["notes"][0].as_str().unwrap().contains("requests are limited to"), "{tight}");
    assert_eq!((number(&roomy, "max_body_size"), &roomy["notes"]), (16 << 20, &json!([])));

    let server = Server::start(fixture("qwen2"), &flags(&least));
    let padded = |bytes| with(&probe(8, 0, 2), json!({"user": "x".repeat(bytes as usize)}));
    server.ask(&padded(number(&tight, "max_body_size") - 1000));
    server.post(COMPLETIONS, &padded(number(&tight, "max_body_size"))).error(413);
}

#[test]
fn small_models_fit_in_small_containers() {
    let fits = |folder: &Path, mib| {
        let limit = as_in_release(mib);
        plan(folder, &["--max-model-len", "2048", "--threads", "2", "--memory-limit", &limit])
    };
    let smollm = json!({
        "model_type": "llama", "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
        "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": true,
        "torch_dtype": "bfloat16",
    });
    assert_eq!(fits(only_config(&smollm).path(), 480)["fits"], true);
    assert_eq!(fits(&fixture("qwen2_5_vl"), 400)["fits"], true);
}

#[test]
#[cfg(target_os = "linux")]
fn a_limit_on_address_space_is_part_of_the_plan() {
    let mut shell = std::process::Command::new("sh");
    shell.args([
        "-c",
        "ulimit -v 600000 && exec \"$@\"",
        "sh",
        env!("CARGO_BIN_EXE_jumar"),
        "plan",
    ]);
    assert_fails(shell.arg(fixture("qwen2")).output().unwrap(), &["memory", "ulimit -v"]);
}

#[test]
fn a_vision_model_is_sized_from_its_config_too() {
    for name in ["qwen2_5_vl", "qwen3_vl", "idefics3"] {
        let folder = TempDir::new().unwrap();
        std::fs::copy(fixture(name).join("config.json"), folder.path().join("config.json"))
            .unwrap();
        let (guessed, known) = (plan(folder.path(), &[]), plan(fixture(name), &[]));
        assert_eq!(guessed["total_bytes"], known["total_bytes"], "{name}");
    }
}

#[test]
fn a_context_that_nobody_asked_for_is_halved_until_it_fits() {
    let long = crate::support::variant(
        "qwen3",
        "config.json",
        json!({"max_position_embeddings": 1 << 20}),
    );
    let limit =
        plan(long.path(), &["--max-model-len", "70000", "--memory-limit", "1"])["total_bytes"]
            .to_string();
    assert_eq!(plan(long.path(), &["--memory-limit", &limit])["max_model_len"], 65536);
}

#[test]
fn every_remedy_offered_fits() {
    let least = number(&plan(fixture("qwen3"), &["--memory-limit", "1"]), "total_bytes");
    let limit = (least - 1).to_string();
    let flags = ["--max-model-len", "2048", "--memory-limit", &limit];
    let remedies = plan(fixture("qwen3"), &flags)["would_fit_with"].take();
    let remedies = remedies.as_array().unwrap();
    assert!(remedies[0].as_str().unwrap().starts_with("--max-model-len"), "{remedies:?}");
    for remedy in remedies {
        let words = remedy.as_str().unwrap().split(',').next().unwrap().split(' ');
        let flags: Vec<_> = flags.into_iter().chain(words.filter(|&word| word != "and")).collect();
        assert_eq!(plan(fixture("qwen3"), &flags)["fits"], true, "{remedy}");
    }
    assert_will_not_start(
        fixture("qwen3"),
        &["--memory-limit", "8MiB"],
        &["8388608 bytes", "fit with"],
    );
}

#[test]
fn a_cache_must_hold_the_context_that_was_asked_for() {
    let small = ["--kv-cache-memory-bytes", "100KiB"];
    let shrunk = plan(fixture("qwen3"), &small);
    assert!(
        shrunk["max_model_len"] == shrunk["kv_cache_tokens"]
            && number(&shrunk, "max_model_len") < 1024
    );
    let flags = [&small[..], &["--max-model-len", "1024"]].concat();
    assert_will_not_start(fixture("qwen3"), &flags, &["--kv-cache-memory-bytes", "1024"]);
    assert_will_not_start(fixture("qwen3"), &["--max-model-len", "999999"], &["--max-model-len"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_cache_and_a_large_picture_stay_within_the_plan() {
    // A share of this machine's memory that leaves the cache 2 MiB more than one context.
    let least = plan(fixture("qwen2_5_vl"), &["--threads", "2", "--memory-limit", "1"]);
    let limit = number(&least, "total_bytes") + (2 << 20);
    let share = (limit as f64 / jumar_engine::host_memory().unwrap().0 as f64).to_string();
    let flags = ["--threads", "2", "--gpu-memory-utilization", &share];
    let (plan, server) =
        (plan(fixture("qwen2_5_vl"), &flags), Server::start(fixture("qwen2_5_vl"), &flags));
    assert!((limit - (1 << 16)..=limit).contains(&number(&plan, "total_bytes")), "{plan}");
    assert!(number(&plan, "kv_cache_tokens") < 24 * 900, "the requests below fill it");
    together(&server, &(0..24).map(|seed| probe(900, seed, 30)).collect::<Vec<_>>());
    server.ask(&crate::vision::about(&crate::vision::png(crate::vision::pattern(1200, 1200, 0))));
    // Requests this small need almost none of their own budget.
    let fixed = number(&plan, "total_bytes") - number(&plan, "request_bytes");
    assert!(peak(&server) <= fixed + (16 << 20), "{} of {fixed}", peak(&server));
}

#[test]
#[cfg(target_os = "linux")]
fn a_crowd_of_the_costliest_texts_is_tokenized_within_its_pool() {
    let server = Server::start(fixture("qwen2"), &[]);
    let (before, text) = (peak(&server), json!({"prompt": "a.\n1".repeat(64 << 10)}));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(server.post("/tokenize", &text).ok()["count"], 256 << 10));
        }
    });
    // The pool is 100 MiB, and bodies and replies take a little more.
    assert!(peak(&server) - before < 112 << 20, "{} MiB", (peak(&server) - before) >> 20);
    server.post("/tokenize", &json!({"prompt": "a.\n1".repeat(65 << 10)})).refused("prompt");
}

#[test]
fn a_chat_may_hold_more_text_than_its_template_shows() {
    let server = Server::start(fixture("qwen2"), &[]);
    let tokens = |thinking: String| {
        let answer = json!({"role": "assistant", "content": "a", "reasoning_content": thinking});
        let user = json!({"role": "user", "content": "b"});
        server.post("/tokenize", &json!({"messages": [user, answer, user]})).ok()["count"].take()
    };
    assert_eq!(tokens("hm ".repeat(400_000)), tokens("hm".into()));
}

#[test]
fn uploads_that_pause_hold_up_no_other_large_body() {
    let server = Server::start(fixture("qwen2"), &[]);
    let pause = |framing: &str, kib: usize| {
        let head = format!("POST {COMPLETIONS} HTTP/1.1\r\n{framing}\r\n\r\n");
        let chunk = if framing.ends_with("chunked") { "ffffff\r\n" } else { "" };
        server.send_raw(head + chunk + &" ".repeat(kib << 10))
    };
    let framings = ["transfer-encoding: chunked", "content-length: 16777216"];
    let sizes = [40, 40, 300, 2000];
    let _paused = framings.map(|framing| sizes.map(|kib| pause(framing, kib)));
    server.await_metric("request_received_total", 8.);
    for kib in [41, 3000, 16_000] {
        server.ask(&with(&probe(8, 0, 2), json!({"user": "x".repeat(kib << 10)})));
    }
    assert_eq!(server.metric("request_failed_total"), 0., "it waited for a sender to time out");
}

#[test]
fn more_memory_never_stops_a_model_from_fitting() {
    for mib in (500..1400).step_by(75) {
        let limit = format!("{mib}MiB");
        let flags =
            ["--threads", "2", "--kv-cache-memory-bytes", "16MiB", "--memory-limit", &limit];
        assert_eq!(plan(fixture("qwen2_5_vl"), &flags)["fits"], true, "{limit}");
    }
}

#[test]
fn large_bodies_that_wait_for_memory_hold_up_no_ordinary_chat() {
    let server = Server::start(fixture("qwen2"), &["--memory-limit", &as_in_release(120)]);
    // They fill the pool with what they have sent and with room for the rest, and then pause.
    let pause = |kib: usize| {
        let head = format!("POST {COMPLETIONS} HTTP/1.1\r\ncontent-length: 2000000\r\n\r\n");
        server.send_raw(head + &" ".repeat(kib << 10))
    };
    let _paused = [1000, 1000, 500, 250, 120, 60, 60, 60, 60, 60, 60, 60].map(pause);
    server.await_metric("request_received_total", 12.);
    server.ask(&with(&probe(8, 0, 2), json!({"user": "Some words, and more. ".repeat(1000)})));
    assert_eq!(server.metric("request_failed_total"), 0., "it waited for a sender to time out");
}
