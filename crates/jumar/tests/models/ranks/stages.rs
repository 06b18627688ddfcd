//! Pipeline stages, as threads.

use serde_json::{Value, json};

use super::{TWO, requests};
use crate::lora::{BOTH, check_adapters};
use crate::memory::{number, plan};
use crate::parity::{self, EXACT, ROUNDED};
use crate::speculation::{MTP, assert_guesses_as_the_cpu_does};
use crate::support::{self, Server, fixture, pooling, with};
use crate::{assert_fails, assert_will_not_start, bits, copy, edit_tensors, probe, together};

const STAGES: [&str; 2] = ["--pipeline-parallel-size", "2"];
/// A long prompt is then in several steps at once.
const SMALL_STEPS: [&str; 2] = ["--max-num-batched-tokens", "37"];

#[test]
fn dense_expert_hybrid_and_latent_families_pass() {
    for name in ["qwen2", "qwen3_moe", "qwen3_5", "deepseek_v3"] {
        let flags = [&STAGES[..], &["--dtype", "float32"]].concat();
        parity::check(&Server::start(fixture(name), &flags), name, EXACT);
    }
}

#[test]
fn stages_change_no_bit() {
    let experts = [&TWO[..], &["--enable-expert-parallel"]].concat();
    for (name, stages, split) in [
        ("qwen2_static", "3", &[][..]),
        ("qwen3_moe", "2", &experts),
        ("qwen3_5", "3", &TWO),
        ("deepseek_v32", "2", &TWO),
        ("gemma3", "3", &[]),
        ("qwen3_vl", "3", &[]),
    ] {
        let scored = with(&probe(90, 9, 4), json!({"prompt_logprobs": 2}));
        let requests = [requests(name), vec![scored]].concat();
        let whole = together(&Server::start(fixture(name), split), &requests);
        let staged =
            Server::start(fixture(name), &[split, &SMALL_STEPS, &["-pp", stages]].concat());
        assert!(together(&staged, &requests) == whole, "{name} differs in {stages} stages");
    }
}

#[test]
fn preemption_and_swapping_change_no_bit() {
    let request = with(&probe(20, 0, 150), json!({"n": 8, "temperature": 1, "seed": 3}));
    let roomy = bits(&Server::start(fixture("qwen3"), &[]), &request);
    let plan = plan(fixture("qwen3"), &[]);
    let cache = 320 * (number(&plan, "kv_cache_bytes") / number(&plan, "kv_cache_tokens"));
    let cache = format!("--kv-cache-memory-bytes={cache}");
    for swap in ["--swap-space=0", "--swap-space=0.01"] {
        let flags = [&STAGES[..], &["--max-model-len=512", &cache, swap]].concat();
        let cramped = Server::start(fixture("qwen3"), &flags);
        assert!(bits(&cramped, &request) == roomy, "it differs with {swap}");
        assert!(cramped.metric("num_preemptions_total") > 0.0);
    }
}

#[test]
fn adapters_guesses_and_pooling_work() {
    check_adapters(&BOTH, ROUNDED, |it| Server::start(fixture("qwen3"), &[it, &STAGES].concat()));
    assert_guesses_as_the_cpu_does(&Server::start(fixture("deepseek_v3"), &[MTP, "-pp", "2"]));
    Server::start(pooling::folder("qwen3_embedder"), &STAGES).check_pooling("qwen3_embedder", 1e-3);
}

/// A failed step is run again while others are in the pipeline, and those are then run again too.
#[test]
fn a_fault_spoils_only_its_own_request() {
    const POISON: usize = 10;
    for name in ["qwen2", "qwen3_5"] {
        let folder = copy(name);
        edit_tensors(folder.path().join("model.safetensors"), |tensors| {
            let (_, table) =
                tensors.iter_mut().find(|it| it.0.ends_with("embed_tokens.weight")).unwrap();
            let (head, width) = (table.clone(), table.shape[1]);
            table.change(|values| values[POISON * width] = f32::NAN);
            tensors.insert("lm_head.weight".into(), head);
        });
        let flags = [&SMALL_STEPS[..], &["-pp", "3", "--no-enable-prefix-caching"]].concat();
        let server = Server::start(folder.path(), &flags);
        let bias = json!({"logit_bias": {POISON.to_string(): -100}});
        let requests = [9, 10, 11, 300].map(|length| with(&probe(length, 1, 30), bias.clone()));
        let (alone, mut spoilt) = (together(&server, &requests), probe(50, 2, 4));
        spoilt["prompt"][49] = POISON.into();
        let crowded = super::beside_failures(&server, &spoilt, || together(&server, &requests));
        assert!(crowded == alone, "{name}");
    }
}

#[test]
fn the_plan_shows_each_rank_with_the_layers_that_it_was_given() {
    let planned = |partition: &str| {
        let mut command = support::jumar();
        command.arg("plan").arg(fixture("qwen2")).args(STAGES).args(TWO).arg("--json");
        command.env("VLLM_PP_LAYER_PARTITION", partition).output().unwrap()
    };
    let caches = |partition| {
        let plan: Value = serde_json::from_str(&crate::printed(planned(partition))).unwrap();
        let places = plan["places"].as_array().unwrap();
        assert!(places[3]["name"].as_str().unwrap().starts_with("stage 1, rank 1 ("), "{plan}");
        [0, 2].map(|place| number(&places[place], "kv_cache_bytes"))
    };
    let ([first, second], [more, less]) = (caches(""), caches("2, 1"));
    assert_eq!([2 * first, 2 * less], [second, more]);
    for wrong in ["1,1", "3,0", "1,1,1", "two,one"] {
        assert_fails(planned(wrong), &["VLLM_PP_LAYER_PARTITION"]);
    }
    assert_will_not_start(fixture("qwen2"), &["-pp", "4"], &[STAGES[0], "only 3 layers"]);
    assert_will_not_start(fixture("glm_moe_dsa"), &STAGES, &[STAGES[0], "share"]);
}
