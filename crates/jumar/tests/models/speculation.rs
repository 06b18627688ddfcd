//! `--speculative-config` with a prediction layer or a draft model, as an operator meets it.

use std::path::Path;

use serde_json::{Value, json};

use crate::memory::{only_config, plan};
use crate::parity::cases;
use crate::ranks::mpi::{Job, has_mpich};
use crate::support::{Server, fixture, variant, with};
use crate::{Tensor, assert_will_not_start, bits, copy, edit_tensors, probe, read_json, together};

/// Its drafts do not follow timing, so their counts can be compared.
pub const MTP: &str =
    r#"--speculative-config={"method": "mtp", "num_speculative_tokens": 2, "adaptive": false}"#;

fn drafted_by(model: impl AsRef<Path>, more: Value) -> String {
    format!(
        "--speculative-config={}",
        with(&json!({"model": model.as_ref(), "adaptive": false}), more)
    )
}

/// The draft tokens that the server has tried, and those that it has accepted.
fn guesses(server: &Server) -> [f64; 2] {
    ["draft", "accepted"]
        .map(|it| server.metric(&format!("vllm:spec_decode_num_{it}_tokens_total")))
}

/// The counts of guesses in a long answer of few tokens, which is guessed rightly about half the
/// time. Other guesses would give other counts.
fn fingerprint(server: &Server) -> [f64; 2] {
    let bias = json!({"logit_bias": {"40": 60, "41": 60}, "temperature": 1, "seed": 1});
    server.ask(&with(&probe(33, 0, 60), bias));
    server.await_metric("vllm:num_requests_running", 0.0);
    guesses(server)
}

/// Checks that `server`, which runs the fixture `deepseek_v3` with [`MTP`], guesses as the CPU does.
pub fn assert_guesses_as_the_cpu_does(server: &Server) {
    let expected = fingerprint(&Server::start(fixture("deepseek_v3"), &[MTP]));
    assert!(expected[1] > 10.0, "{expected:?}");
    assert_eq!(fingerprint(server), expected, "{}", server.log());
}

/// Each tensor that is added undoes a change of sign in one of the layer's own.
#[test]
fn a_prediction_layer_from_modelslim_uses_its_rotation_table_and_head() {
    let (model, flag) =
        (copy("deepseek_v3"), r#"--speculative-config={"method": "mtp", "adaptive": false}"#);
    let expected = fingerprint(&Server::start(model.path(), &[flag]));
    let negate = |tensor: &mut Tensor| tensor.change(|all| all.iter_mut().for_each(|x| *x = -*x));
    edit_tensors(model.path().join("model.safetensors"), |tensors| {
        let name = |part: &str| format!("model.layers.2.{part}.weight");
        for norm in ["enorm", "hnorm", "shared_head.norm"] {
            negate(tensors.get_mut(&name(norm)).unwrap());
        }
        let mut table = tensors["model.embed_tokens.weight"].clone();
        negate(&mut table);
        let (dtype, size) = (table.dtype, table.shape[1]);
        let bytes = vec![0; size * size * dtype.bitsize() / 8];
        let mut rotation = Tensor { dtype, shape: vec![size, size], bytes };
        rotation.change(|all| all.iter_mut().step_by(size + 1).for_each(|x| *x = -1.0));
        tensors.insert("rot.weight".into(), rotation);
        tensors.extend(["embed_tokens", "shared_head.head"].map(|it| (name(it), table.clone())));
    });
    assert_ne!(fingerprint(&Server::start(model.path(), &[flag])), expected);
    let description = model.path().join("quant_model_description.json");
    std::fs::write(description, r#"{"is_rot_used": true}"#).unwrap();
    assert_eq!(fingerprint(&Server::start(model.path(), &[flag])), expected);
}

#[test]
fn processes_guess_as_one_does() {
    if has_mpich() {
        assert_guesses_as_the_cpu_does(&Job::start("deepseek_v3", 2, &[MTP]).server);
    }
}

#[test]
fn a_prediction_layer_changes_no_bit() {
    let model = copy("qwen3_5");
    let layer = fixture("qwen3_5").join("../../../prediction/qwen3_5/layer.safetensors");
    let [usual, other] =
        ["model", "other"].map(|it| model.path().join(format!("{it}.safetensors")));
    std::fs::rename(usual, other).unwrap();
    std::fs::copy(layer, model.path().join("layer.safetensors")).unwrap();
    // An answer of two tokens is often guessed, rightly and wrongly.
    let biased = json!({"logit_bias": {"40": 60, "41": 60}, "temperature": 3, "seed": 1, "n": 2});
    let scored = with(&probe(90, 1, 12), json!({"prompt_logprobs": 2}));
    let mut requests = vec![with(&probe(33, 0, 40), biased), scored];
    requests.push(cases("qwen3_5").pop().unwrap()["request"].take());
    for mode in [&["-q", "w8a8", "--kv-cache-dtype", "int8"][..], &["-tp", "2"]] {
        let plain = Server::start(model.path(), &[mode, &[NO_GUESSES]].concat());
        let expected: Vec<_> = requests.iter().map(|request| bits(&plain, request)).collect();
        let server = Server::start(model.path(), &[mode, &[MTP]].concat());
        assert!(together(&server, &requests) == expected, "{mode:?}");
        let [tried, accepted] = guesses(&server);
        assert!(tried > accepted && accepted > 0.0, "{accepted} of {tried} with {mode:?}");
    }
}

#[test]
fn a_quantized_draft_model_changes_no_bit() {
    let (model, request, ranks) = (fixture("llama"), probe(33, 0, 40), ["-tp", "2"]);
    let expected = bits(&Server::start(&model, &[&ranks[..], &[NO_GUESSES]].concat()), &request);
    // The fixture's weights are less than a page in either format.
    let wide = only_config(&with(
        &read_json(model.join("config.json")),
        json!({"intermediate_size": 1 << 17}),
    ));
    let weights = ["w8a8", "w4a8"].map(|format| {
        let flag = drafted_by(&model, json!({"quantization": format}));
        let flags = [&ranks[..], &[&flag]].concat();
        let server = Server::start(&model, &flags);
        assert!(bits(&server, &request) == expected);
        let [tried, accepted] = guesses(&server);
        assert!(accepted > tried / 3.0, "{accepted} of {tried} in {format}");
        plan(&model, &[&drafted_by(wide.path(), json!({"quantization": format}))])["weights_bytes"]
            .as_u64()
            .unwrap()
    });
    assert!(weights[1] < weights[0], "{weights:?}");
}

pub const NO_GUESSES: &str = r#"--speculative-config={"method": "none"}"#;

/// The fixture `deepseek_v3`, with its second layer repeated until there are forty.
fn deep_model() -> tempfile::TempDir {
    let model = copy("deepseek_v3");
    let config =
        with(&read_json(model.path().join("config.json")), json!({"num_hidden_layers": 40}));
    std::fs::write(model.path().join("config.json"), config.to_string()).unwrap();
    edit_tensors(model.path().join("model.safetensors"), |tensors| {
        let originals = tensors.clone();
        tensors.retain(|name, _| !name.starts_with("model.layers.2."));
        for (from, to) in (2..40).map(|to| (1, to)).chain([(2, 40)]) {
            for (name, tensor) in &originals {
                if let Some(rest) = name.strip_prefix(&format!("model.layers.{from}.")) {
                    tensors.insert(format!("model.layers.{to}.{rest}"), tensor.clone());
                }
            }
        }
    });
    model
}

#[test]
fn a_server_guesses_unless_it_is_told_not_to() {
    let (deep, hybrid) = (deep_model(), fixture("qwen3_5"));
    for (model, tokens) in [(deep.path(), 24), (hybrid.as_path(), 300)] {
        let request = with(&probe(33, 0, tokens), json!({"logit_bias": {"40": 100}}));
        let [usual, plain] = [&[][..], &[NO_GUESSES]].map(|flags| Server::start(model, flags));
        assert!(bits(&usual, &request) == bits(&plain, &request));
        usual.await_metric("vllm:num_requests_running", 0.0);
        assert!(guesses(&usual)[1] > 0.0 && guesses(&plain)[0] == 0.0);
    }
}

#[test]
fn by_default_guessing_takes_only_what_the_plan_can_spare() {
    let has_layer = |plan: &Value| plan.get("drafter_bytes").is_some();
    let says = |plan: &Value, words: &str| plan["notes"].to_string().contains(words);
    let shallow = plan(fixture("deepseek_v3"), &[]);
    assert!(!has_layer(&shallow) && says(&shallow, "because with it prompts"), "{shallow}");
    let deep = deep_model();
    let fitted = |more: &[&str]| {
        plan(deep.path(), &[&["--max-model-len=256", "--max-num-seqs=2"][..], more].concat())
    };
    assert!(has_layer(&fitted(&[])) && !has_layer(&fitted(&[NO_GUESSES])));
    let least = fitted(&["--memory-limit=1", NO_GUESSES])["total_bytes"].to_string();
    let tight = fitted(&["--memory-limit", &least]);
    assert!(tight["fits"] == true && says(&tight, "The prediction layer is off"), "{tight}");

    // A recurrent model that only just fits has no room for the states after guesses.
    let (model, flags) = (fixture("qwen3_5"), ["--max-model-len=256", "--max-num-seqs=2"]);
    let fitted = |more: &[&str]| plan(&model, &[&flags[..], more].concat());
    let least = fitted(&["--memory-limit=1", NO_GUESSES])["total_bytes"].to_string();
    let tight = fitted(&["--memory-limit", &least]);
    assert!(tight["fits"] == true && says(&tight, "Speculation is off"), "{tight}");
    assert!(fitted(&[])["state_bytes"].as_u64() > tight["state_bytes"].as_u64());
}

#[test]
fn a_draft_model_may_have_fewer_tokens_and_a_shorter_context() {
    let plain = Server::start(fixture("qwen3"), &[NO_GUESSES]);
    let draft = variant("qwen2", "config.json", json!({"max_position_embeddings": 50}));
    let size = |model: &Path| read_json(model.join("config.json"))["vocab_size"].as_u64().unwrap();
    let padding = size(&fixture("qwen3")) - 1;
    assert!(padding >= size(draft.path()));
    let server = Server::start(fixture("qwen3"), &[&drafted_by(draft.path(), json!({}))]);
    let bias = json!({"40": 100, padding.to_string(): 1});
    let request = with(&probe(0, 0, 90), json!({"prompt": [30, padding, 31], "logit_bias": bias}));
    for penalty in [1.1, 1.0] {
        let request = with(&request, json!({"repetition_penalty": penalty}));
        assert!(bits(&server, &request) == bits(&plain, &request));
    }
    // The second answer has a draft of three after every fourth token, as far as position 50.
    server.await_metric("vllm:num_requests_running", 0.0);
    assert_eq!(guesses(&server), [36.0; 2]);
    assert!(!server.log().contains("guessing failed"), "{}", server.log());
}

#[test]
fn a_drafter_that_cannot_run_is_refused_by_name() {
    let refused = |model, flag: &str, reason| {
        assert_will_not_start(fixture(model), &[flag], &["--speculative-config", reason]);
    };
    refused("qwen3_5", MTP, "no tensor mtp.fc.weight");
    refused("qwen3", MTP, "this family of models has none");
    refused("qwen3", &drafted_by(fixture("qwen3_5"), json!({})), "recurrent layers");
    let other = variant("qwen3", "config.json", json!({"vocab_size": 32000}));
    refused("qwen3", &drafted_by(other.path(), json!({})), "a vocabulary of 32000");
    refused("qwen3", &drafted_by("/no/such/folder", json!({})), "/no/such/folder");
}
