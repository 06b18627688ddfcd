//! LoRA adapters that PEFT saved: their answers, their company, their refusals and their routes.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::memory::plan;
use crate::parity::{EXACT, INT8, ROUNDED, check, check_cases};
use crate::support::{self, COMPLETIONS, ConfigFile, Reply, Server, fixture, with};
use crate::{
    assert_fails, bits, copy, edit_json, edit_tensors, jumar, printed, probe, read_json, together,
};

/// The adapters of the fixture `qwen3`.
pub const BOTH: [&str; 2] = ["everywhere", "patterns"];
const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";
const OPT_IN: &str = "--allow-runtime-lora-updating";
const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const FIRST: &str = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight";

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/lora").join(name).join("model")
}

/// A copy of an adapter, with keys of its config replaced.
fn variant(name: &str, edits: Value) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in [CONFIG, WEIGHTS] {
        fs::copy(folder(name).join(file), copy.path().join(file)).unwrap();
    }
    edit_json(copy.path().join(CONFIG), |config| *config = with(config, edits));
    copy
}

fn module(name: &str, folder: impl AsRef<Path>) -> String {
    format!("{name}={}", folder.as_ref().display())
}

/// Has `serve` start a server with these adapters, and holds each to what transformers answered.
pub fn check_adapters(
    names: &[&str],
    tolerance: (f64, f64),
    serve: impl FnOnce(&[&str]) -> Server,
) -> Server {
    let modules = Vec::from_iter(names.iter().map(|name| module(name, folder(name))));
    let flags = ["--lora-modules"].into_iter().chain(modules.iter().map(String::as_str));
    let server = serve(&Vec::from_iter(flags));
    // All at once, so that their rows share steps.
    std::thread::scope(|scope| {
        for name in names {
            let cases = read_json(folder(name).with_file_name("cases.json"))["cases"].take();
            let (server, cases) = (&server, serde_json::from_value(cases).unwrap());
            scope.spawn(move || check_cases(server, name, cases, tolerance));
        }
    });
    server
}

fn start<'a>(family: &'a str, flags: &'a [&str]) -> impl FnOnce(&[&str]) -> Server + 'a {
    move |modules| Server::start(fixture(family), &[flags, modules].concat())
}

fn asking(model: &str, length: usize) -> Value {
    with(&probe(length, 1, 8), json!({"model": model}))
}

fn load(server: &Server, name: &str, folder: impl AsRef<Path>, replace: bool) -> Reply {
    let body = json!({"lora_name": name, "lora_path": folder.as_ref(), "load_inplace": replace});
    server.post(LOAD, &body)
}

fn listed(server: &Server) -> Vec<Value> {
    let cards = server.get("/v1/models").ok()["data"].take();
    cards.as_array().unwrap().iter().map(|card| json!([card["id"], card["parent"]])).collect()
}

#[test]
fn adapters_match_transformers() {
    let exact = ["--dtype", "float32"];
    check(&check_adapters(&BOTH, EXACT, start("qwen3", &exact)), "qwen3", EXACT);
    check_adapters(&BOTH, ROUNDED, start("qwen3", &[]));
    check_adapters(&BOTH, INT8, start("qwen3", &["--quantization", "w8a8"]));
    // These have products that are rows of one tensor, and rows that are reordered for RoPE.
    let portable = ["--kernels", "portable"];
    check_adapters(&["hybrid"], EXACT, start("qwen3_5", &portable));
    check_adapters(&["latent"], EXACT, start("deepseek_v3", &portable));
}

#[test]
fn ranks_and_replicas_each_take_their_part() {
    let flags = ["--kernels", "portable", "--tensor-parallel-size", "2"];
    let replicas = [&flags[..], &["--data-parallel-size", "2"]].concat();
    check_adapters(&BOTH, EXACT, start("qwen3", &replicas));
    check_adapters(&["hybrid"], EXACT, start("qwen3_5", &flags));
    check_adapters(&["latent"], EXACT, start("deepseek_v3", &flags));
}

#[test]
fn four_adapters_and_the_base_keep_their_bits_in_one_batch() {
    let [third, fourth] = BOTH.map(|name| variant(name, json!({"lora_alpha": 5})));
    let folders = [folder(BOTH[0]), folder(BOTH[1]), third.path().into(), fourth.path().into()];
    let names = ["a", "b", "c", "d", "base"];
    let modules = Vec::from_iter(names.iter().zip(&folders).map(|(name, it)| module(name, it)));
    let requests = [1, 40, 90].map(|length| names.map(|name| asking(name, length))).concat();
    let serve = |flags: &[&str], modules: &[String]| {
        let mut flags = [&["--served-model-name", "base"], flags].concat();
        flags.extend(modules.first().map(|_| "--lora-modules"));
        flags.extend(modules.iter().map(String::as_str));
        Server::start(fixture("qwen3"), &flags)
    };

    // Each is alone, on a server that has no other adapter and so no other blocks.
    let mut alone = vec![Value::Null; requests.len()];
    for index in 0..names.len() {
        let server = serve(&[], modules.get(index..=index).unwrap_or_default());
        for at in (index..requests.len()).step_by(names.len()) {
            alone[at] = bits(&server, &requests[at]);
        }
        assert!(!alone[..index].contains(&alone[index]), "{} changes nothing", names[index]);
    }
    let guessing =
        r#"--speculative-config={"method": "ngram", "prompt_lookup_min": 1, "adaptive": false}"#;
    let setups: [&[&str]; 3] = [
        &["--threads", "3"],
        &["--max-num-batched-tokens", "23", OPT_IN, "--max-lora-rank", "64"],
        &[guessing, "--block-size", "16"],
    ];
    for setup in setups {
        let server = serve(setup, &modules);
        for _ in 0..2 {
            assert!(together(&server, &requests) == alone, "the bits differ with {setup:?}");
        }
        assert!(server.metric("npu_radix_match_hit_num") > 0.0);
    }
}

#[test]
fn every_protocol_can_choose_an_adapter() {
    let named = json!({"name": "tuned", "path": folder(BOTH[0]), "base_model_name": "base"});
    let flags = ["--served-model-name", "base", "--enable-lora", "--lora-modules"];
    let server = Server::start(fixture("qwen3"), &[&flags[..], &[&named.to_string()]].concat());
    assert_eq!(listed(&server), [json!(["base", null]), json!(["tuned", "base"])]);
    assert_eq!(server.get("/v1/models/tuned").ok()["parent"], "base");

    let messages = json!([{"role": "user", "content": "Tell me a story"}]);
    let greedy = json!({"temperature": 0, "max_tokens": 24, "ignore_eos": true});
    for (path, body, text) in [
        ("/v1/chat/completions", json!({"messages": messages}), "/choices/0/message"),
        ("/v1/messages", json!({"messages": messages}), "/content"),
        ("/v1/responses", json!({"input": messages}), "/output/0/content"),
        ("/generate", json!({"prompt": "Once upon a time"}), "/text"),
    ] {
        let body = with(&body, greedy.clone());
        let ask = |model| server.post(path, &with(&body, json!({"model": model})));
        let [base, tuned] = ["base", "tuned"].map(|model| ask(model).ok());
        assert_ne!(base.pointer(text).unwrap(), tuned.pointer(text).unwrap(), "{path}");
        assert!(path == "/generate" || tuned["model"] == "tuned", "{tuned}");
        assert_eq!(ask("other").status, 404, "{path}");
    }
    for path in ["/generate", "/infer"] {
        let parameters = |id| json!({"adapter_id": id, "max_new_tokens": 24});
        let ask =
            |id| server.post(path, &json!({"inputs": "Once upon", "parameters": parameters(id)}));
        assert_ne!(ask("None").ok(), ask("tuned").ok(), "{path}");
        assert!(ask("other").body.contains("parameters.adapter_id: no adapter"), "{path}");
    }
    let generate = |body| server.post("/generate", &body).ok();
    assert_eq!(
        generate(json!({"inputs": "Once upon", "model": "tuned"})),
        generate(json!({"inputs": "Once upon", "parameters": {"adapter_id": "tuned"}}))
    );
    server.post("/tokenize", &json!({"model": "tuned", "prompt": "a"})).ok();
    let refusal = load(&server, "late", folder(BOTH[1]), false);
    assert!(refusal.status == 501 && refusal.body.contains(OPT_IN), "{}", refusal.body);
}

#[test]
fn the_prefix_cache_goes_by_what_an_adapter_holds() {
    let server = Server::start(fixture("qwen3"), &[OPT_IN, "--max-lora-rank", "19"]);
    let ask = |model| {
        let mut reply = server.ask(&asking(model, 70));
        (reply["choices"].take(), reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64)
    };
    let (base, _) = ask("");
    assert_eq!(load(&server, "a", folder(BOTH[0]), false).status, 200);
    let (first, is_hit) = ask("a");
    assert!(first != base && !is_hit);

    assert_eq!(load(&server, "a", folder(BOTH[1]), true).status, 200);
    let (second, is_hit) = ask("a");
    assert!(second != base && second != first && !is_hit);

    // The same numbers under another name, in a config that Windows has saved.
    let resaved = variant(BOTH[0], json!({"lora_alpha": 6.0, "modules_to_save": []}));
    let text = fs::read_to_string(resaved.path().join(CONFIG)).unwrap();
    fs::write(resaved.path().join(CONFIG), format!("\u{feff}{text}\r\n")).unwrap();
    assert_eq!(load(&server, "b", &resaved, false).status, 200);
    assert_eq!(ask("b"), (first, true));

    // This takes a slot that has held an adapter of more layers.
    assert_eq!(server.post(UNLOAD, &json!({"lora_name": "b"})).status, 200);
    assert_eq!(load(&server, "c", folder(BOTH[1]), false).status, 200);
    assert_eq!((ask("c"), ask("")), ((second, true), (base, true)));
}

#[test]
fn a_request_keeps_its_adapter_and_a_failed_load_changes_nothing() {
    let flags = ["--served-model-name", "base", "--max-loras", "1", "--enable-lora"];
    let mut command = support::jumar();
    command.arg("serve").arg(fixture("qwen3")).args(["--port", "0", "--threads", "1"]).args(flags);
    command.env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True");
    let server = Server::spawn(command);
    assert_eq!(load(&server, "a", folder(BOTH[0]), false).status, 200);
    let long = with(&asking("a", 5), json!({"max_tokens": 600, "logprobs": 0}));
    let answer = bits(&server, &long);

    assert!(load(&server, "a", folder(BOTH[0]), false).refused("lora_name").contains("inplace"));
    assert!(load(&server, "b", folder(BOTH[0]), false).refused("lora_name").contains("max-loras"));
    assert!(load(&server, "a", folder(BOTH[1]), true).refused("lora_path").contains("rank 19"));
    load(&server, "base", folder(BOTH[0]), true).refused("lora_name");
    load(&server, "a\nb", folder(BOTH[0]), true).refused("lora_name");
    assert_eq!(load(&server, "a", folder("absent"), true).error(404)["param"], "lora_path");
    let broken = variant(BOTH[0], json!({}));
    edit_tensors(broken.path().join(WEIGHTS), |tensors| {
        tensors.values_mut().last().unwrap().change(|numbers| numbers[0] = f32::NAN);
    });
    assert!(load(&server, "a", &broken, true).refused("lora_path").contains("not finite"));
    assert_eq!(listed(&server), [json!(["base", null]), json!(["a", "base"])]);

    let other = variant(BOTH[0], json!({"lora_alpha": 1}));
    std::thread::scope(|scope| {
        let running = scope.spawn(|| bits(&server, &long));
        support::eventually("the request to start", || {
            (server.metric("num_requests_running") > 0.0 || running.is_finished()).then_some(())
        });
        assert_eq!(server.post(UNLOAD, &json!({"lora_name": "a"})).status, 200);
        assert_eq!(load(&server, "b", &other, false).status, 200);
        assert!(running.join().unwrap() == answer);
    });
    server.post(COMPLETIONS, &long).error(404);
    server.post(UNLOAD, &json!({"lora_name": "a"})).error(404);
    assert!(server.get("/openapi.json").ok()["paths"][LOAD]["post"]["requestBody"].is_object());
}

#[test]
fn only_the_operator_changes_adapters() {
    let (keys, [operator, tenant]) =
        (NamedTempFile::new().unwrap(), ["o", "t"].map(|c| c.repeat(40)));
    fs::write(&keys, format!("team {tenant}\n")).unwrap();
    let flags = ["--api-key-file", keys.path().to_str().unwrap(), "--api-key", &operator, OPT_IN];
    let server = Server::start(fixture("qwen3"), &flags);
    let body = json!({"lora_name": "a", "lora_path": folder(BOTH[0])});
    for path in [LOAD, UNLOAD] {
        server.post(path, &body).error(401);
        server.post_as(&tenant, path, &body).error(403);
        assert_eq!(server.post_as(&operator, path, &body).status, 200);
    }
}

#[track_caller]
fn assert_refused(model: impl AsRef<Path>, adapter: impl AsRef<Path>, words: &[&str]) {
    let flags = ["--lora-modules", &module("a", &adapter)];
    assert_fails(jumar("plan", model.as_ref(), &flags), words);
}

#[test]
fn what_cannot_be_run_is_refused_by_name() {
    let edits = json!({
        "peft_type": "IA3", "use_dora": true, "bias": "lora_only", "lora_bias": true,
        "modules_to_save": ["lm_head"], "target_parameters": ["mlp.experts.down_proj"],
        "trainable_token_indices": [1], "alora_invocation_tokens": [1], "use_qalora": true,
        "layer_replication": [[0, 2]], "init_lora_weights": "pissa_niter_4", "use_bdlora": {},
        "rank_pattern": {"(": 4}, "r": 5,
    });
    for (key, value) in edits.as_object().unwrap() {
        let words = if key == "r" { "the model and r call for" } else { key };
        assert_refused(fixture("qwen3"), variant(BOTH[0], json!({key: value})), &[words]);
    }
    for (name, words) in [
        ("base_model.model.model.embed_tokens.lora_embedding_A", "is not supported"),
        ("base_model.model.lm_head.lora_A.weight", "finds no layer"),
        ("base_model.model.model.layers.2.self_attn.q_proj.lora_A.weight", "finds no layer"),
        ("base_model.model.model.visual.layers.0.self_attn.q_proj.lora_A.weight", "finds no layer"),
        (&FIRST.replace("model.layers", "language_model.layers"), "the same layer"),
    ] {
        let more = variant(BOTH[0], json!({}));
        edit_tensors(more.path().join(WEIGHTS), |all| {
            _ = all.insert(name.into(), all[FIRST].clone())
        });
        assert_refused(fixture("qwen3"), more, &[name, words]);
    }
    let half = variant(BOTH[0], json!({}));
    edit_tensors(half.path().join(WEIGHTS), |tensors| _ = tensors.remove(FIRST));
    assert_refused(fixture("qwen3"), &half, &["layers.0.self_attn.q_proj needs both"]);
    fs::remove_file(half.path().join(WEIGHTS)).unwrap();
    assert_refused(fixture("qwen3"), &half, &["it has no adapter_model.safetensors"]);
    assert_refused(fixture("llama"), folder(BOTH[0]), &["the model and r call for"]);
    let reserved = ["--lora-modules", &module("None", folder(BOTH[0]))];
    assert_fails(jumar("plan", fixture("qwen3"), &reserved), &["stands for the base model"]);
    let twice = ["--lora-modules", &module("a", folder(BOTH[0])), &module("a", folder(BOTH[1]))];
    assert_fails(jumar("plan", fixture("qwen3"), &twice), &["two adapters have this name"]);
}

#[test]
fn a_model_that_may_be_smoothed_takes_only_its_own_adapters() {
    let scratch = TempDir::new().unwrap();
    let quantized = scratch.path().join("qwen3-w8a8");
    printed(jumar(
        "quantize",
        fixture("qwen3"),
        &["--skip-accuracy", "--out", quantized.to_str().unwrap()],
    ));
    assert_refused(&quantized, folder(BOTH[0]), &["base_model_name_or_path", "--quantization"]);
    let namesake = variant(BOTH[0], json!({"base_model_name_or_path": "team/qwen3-w8a8"}));
    let flags = ["--lora-modules", &module("a", &namesake)];
    assert_fails(jumar("plan", &quantized, &flags), &["base_model_name_or_path"]);
    let own = variant(BOTH[0], json!({"base_model_name_or_path": quantized}));
    plan(&quantized, &["--lora-modules", &module("a", &own)]);
    fs::write(quantized.join("recipe.yaml"), "QuantizationModifier:\n  scheme: W8A8\n").unwrap();
    plan(&quantized, &["--lora-modules", &module("a", folder(BOTH[0]))]);
}

#[test]
fn the_plan_has_every_slot() {
    let weights = |flags: &[&str]| plan(fixture("qwen3"), flags)["weights_bytes"].as_u64().unwrap();
    let room = [OPT_IN, "--max-loras", "99", "--max-lora-rank", "512"];
    // Two layers have these inputs and outputs in all, at two bytes each.
    let slots = 100 * 512 * 2 * (2 * 240 + 2 * 112 + 3 * 124) * 2;
    let more = weights(&room) - weights(&[]);
    assert!((slots..slots * 21 / 20).contains(&more), "{more} is not {slots}");
    assert!(plan(fixture("qwen3"), &room)["adapters_bytes"].is_u64());
    assert!(plan(fixture("qwen3"), &["--enable-lora"])["adapters_bytes"].is_null());
}

#[test]
fn mindies_keys_and_its_older_file_name_adapters() {
    let entry = json!({"name": BOTH[0], "path": folder(BOTH[0]), "baseModelName": "tiny"});
    let deploy =
        json!({"LoraModules": [entry], "maxLoras": 2, "maxLoraRank": 32, "maxSeqLen": 2048});
    let config = ConfigFile::new(fixture("qwen3"), json!({"deploy": deploy}));
    let server = check_adapters(&BOTH[..1], ROUNDED, |_| config.serve(&["--management-port", "0"]));
    let body = json!({"lora_name": "b", "lora_path": folder(BOTH[1]), "master_model": "other"});
    assert!(server.post(LOAD, &body).body.contains("master_model"));
    assert_eq!(server.post(LOAD, &with(&body, json!({"master_model": "tiny"}))).status, 200);
    assert_eq!(listed(&server)[2], json!(["b", "tiny"]));

    let model = copy("qwen3");
    let older = json!({"old": folder(BOTH[1])}).to_string();
    fs::write(model.path().join("lora_adapter.json"), older).unwrap();
    let server = ConfigFile::new(&model, json!({})).serve(&[]);
    assert_eq!(listed(&server)[1], json!(["old", "tiny"]));
}
