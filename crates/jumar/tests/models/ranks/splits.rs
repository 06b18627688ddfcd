//! The splits beyond that by tensor, and which of them keep which bits.

use serde_json::{Value, json};

use super::requests;
use crate::lora::{BOTH, check_adapters};
use crate::memory::{number, plan};
use crate::parity::{self, EXACT};
use crate::speculation::{MTP, assert_guesses_as_the_cpu_does};
use crate::store::assert_moves_blocks;
use crate::support::{COMPLETIONS, ConfigFile, Server, fixture, with};
use crate::{assert_will_not_start, bits, copy, edit_tensors, probe, together};

/// Other steps and blocks than a quiet server's.
const CROWDED: &str = "--max-num-batched-tokens 53 --block-size 16";

pub fn words(flags: &str) -> Vec<&str> {
    flags.split_whitespace().collect()
}

pub fn start(name: &str, flags: &str) -> Server {
    Server::start(fixture(name), &words(flags))
}

/// Checks that requests get together under each of the `splits` what they get alone under `plain`.
fn assert_same_bits(name: &str, plain: &str, splits: &[&str]) {
    let (quiet, requests) = (start(name, plain), requests(name));
    let alone: Vec<_> = requests.iter().map(|request| bits(&quiet, request)).collect();
    for split in splits {
        let server = start(name, &format!("{plain} {split} {CROWDED}"));
        assert!(together(&server, &requests) == alone, "{name} {plain} differs with {split}");
    }
}

#[test]
fn groups_that_share_experts_give_the_bits_of_one_rank() {
    for (name, plain) in [
        ("qwen3_moe", ""),
        ("qwen3_next", "-q w8a8"),
        ("deepseek_v3", "--kv-cache-dtype int8"),
        ("qwen3_vl_moe", ""),
        ("gemma3", ""),
    ] {
        assert_same_bits(name, plain, &["-dp 3 -ep"]);
    }
}

#[test]
fn exchanged_experts_give_the_same_bits_wherever_they_are() {
    let redundant = "-dp 2 --eplb-config.num_redundant_experts 6 --eplb-config.step_interval 2";
    assert_same_bits("deepseek_v3", "-tp 2 -ep --enable-eplb", &["-dp 2", "-pcp 2", redundant]);
}

#[test]
fn experts_that_each_rank_adds_up_keep_their_own_bits() {
    assert_same_bits("qwen3_moe", "-tp 3 -ep", &[""]);
}

/// Each group keeps the whole of those matrices.
#[test]
fn a_file_that_divides_matrices_across_groups_gives_the_bits_of_one_rank() {
    let options = json!({"parallel_options": {"o_proj_local_tp": 2, "lm_head_local_tp": 2}});
    let split = json!({"worldSize": 2, "dp": 2, "moe_ep": 2, "models": {"deepseekv2": options}});
    let request = with(&probe(40, 1, 8), json!({"model": "tiny"}));
    let [alone, divided] = [json!({"worldSize": 1}), split].map(|model| {
        let config = ConfigFile::new(fixture("deepseek_v3"), json!({"model": model}));
        bits(&config.serve(&words("--kv-cache-memory-bytes 4MiB")), &request)
    });
    assert_eq!(alone, divided);
}

#[test]
fn groups_that_divide_rows_give_the_bits_of_one_group() {
    for (name, plain, split) in [
        ("qwen3", "-tp 2", "-pcp 2"),
        ("qwen3_moe", "", "-pcp 2 -ep"),
        ("qwen3_5", "", "-pcp 3"),
        ("glm_moe_dsa", "", "-pcp 2"),
        ("mistral", "", "-pcp 2"),
    ] {
        assert_same_bits(name, plain, &[split]);
    }
}

#[test]
fn a_cache_dealt_by_position_passes_and_keeps_its_own_bits() {
    for (name, split) in [
        ("gemma3", "-tp 4 -dcp 2"),
        ("qwen3_moe", "-tp 4 -dcp 2"),
        ("qwen3_5", "-tp 4 -dcp 2"),
        ("deepseek_v3", "-tp 4 -dcp 4"),
        ("glm_moe_dsa", "-tp 2 -dcp 2"),
    ] {
        parity::check(&start(name, &format!("{split} --kernels portable")), name, EXACT);
    }
    assert_same_bits("qwen3_moe", "-tp 4 -dcp 2 --kv-cache-dtype int8 --block-size 96", &[""]);
    assert_same_bits("deepseek_v3", "-tp 2 -dcp 2", &["", "-pcp 2", "-pp 2"]);
    assert_same_bits("deepseek_v32", "-tp 2 -dcp 2 --block-size 96", &["-pcp 2"]);
}

#[test]
fn stages_of_groups_give_the_bits_of_one_rank() {
    for (name, split) in [
        ("deepseek_v32", "-pp 2 -dp 2 -ep"),
        ("qwen3_next", "-pp 2 -dp 2 -ep"),
        ("qwen3_vl", "-pp 2 -pcp 2"),
    ] {
        assert_same_bits(name, "", &[split]);
    }
}

/// DeepSeek's usual file for two hosts, at a quarter of its size.
#[test]
fn experts_may_be_both_dealt_and_sliced() {
    let split = json!({"worldSize": 4, "dp": 2, "tp": 2, "sp": 2, "moe_ep": 2});
    let config = ConfigFile::new(fixture("deepseek_v3"), json!({"model": split}));
    let server = config.serve(&words("--kernels portable --kv-cache-memory-bytes 4MiB"));
    let mut cases = parity::cases("deepseek_v3");
    cases.retain(|case| case["request"]["messages"].is_null());
    cases.iter_mut().for_each(|case| case["request"]["model"] = "tiny".into());
    parity::check_cases(&server, "deepseek_v3", cases, EXACT);
}

#[test]
fn a_prediction_layer_guesses_as_on_one_rank() {
    for split in ["-dp 2 -ep", "-pcp 2"] {
        let flags = [&words(split)[..], &[MTP]].concat();
        assert_guesses_as_the_cpu_does(&Server::start(fixture("deepseek_v3"), &flags));
    }
}

#[test]
fn adapters_apply_in_every_group() {
    for (adapters, name, split) in [
        (&BOTH[..], "qwen3", "-dp 2 -ep"),
        (&["hybrid"], "qwen3_5", "-pcp 2"),
        (&["latent"], "deepseek_v3", "-tp 2 -dcp 2 -pcp 2"),
    ] {
        let flags = [&words(split)[..], &["--kernels", "portable"]].concat();
        check_adapters(adapters, EXACT, |modules| {
            Server::start(fixture(name), &[&flags, modules].concat())
        });
    }
}

#[test]
fn blocks_move_to_peers_and_to_disk() {
    for (name, split) in [("qwen3_next", "-dp 2 -ep"), ("deepseek_v3", "-tp 2 -dcp 2 -pcp 2")] {
        let serve = |more: &[&str]| Server::start(fixture(name), &[&words(split), more].concat());
        assert_moves_blocks(serve, &probe(200, 1, 6));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn processes_give_the_bits_of_threads() {
    if !super::mpi::has_mpich() {
        return;
    }
    let split = "-dp 2 -tp 2 -dcp 2 -ep --enable-eplb --eplb-config.step_interval 2";
    let (job, requests) =
        (super::mpi::Job::start("deepseek_v3", 4, &words(split)), requests("deepseek_v3"));
    assert!(together(&job.server, &requests) == together(&start("deepseek_v3", split), &requests));
}

#[test]
fn the_plan_has_one_copy_of_the_experts_and_a_part_of_the_cache_on_each_rank() {
    let of = |flags: &str| plan(fixture("deepseek_v3"), &words(flags));
    let token = |plan: &Value| {
        number(&plan["places"][1], "kv_cache_bytes") / number(plan, "kv_cache_tokens")
    };
    let (whole, groups, dealt) = (of("-tp 2"), of("-dp 2 -tp 2 -ep"), of("-tp 2 -dcp 2"));
    assert_eq!(groups["places"].as_array().unwrap().len(), 4, "{groups}");
    assert_eq!([2 * token(&groups), 2 * token(&dealt)], [token(&whole); 2]);
    assert!(number(&groups, "weights_bytes") < number(&of("-dp 2 -tp 2"), "weights_bytes"));
}

#[test]
fn groups_each_have_a_step_until_they_must_share_one() {
    for (flags, step) in [("", 1536), ("--max-num-batched-tokens 16384", 4096)] {
        let flags = format!("-dp 3 -ep {flags}");
        let table = crate::printed(crate::jumar("plan", fixture("qwen3_moe"), &words(&flags)));
        assert!(table.contains(&format!("a step of {step} tokens")), "{table}");
    }
}

#[test]
fn each_group_swaps_within_its_own_cache() {
    let request = with(&probe(20, 0, 50), json!({"n": 4, "temperature": 1, "seed": 3}));
    for (name, split) in [("qwen3_next", "-dp 2 -ep"), ("deepseek_v3", "-tp 2 -dcp 2")] {
        let roomy = plan(fixture(name), &words(split));
        let rank = number(&roomy, "kv_cache_bytes") / 2 / number(&roomy, "kv_cache_tokens");
        let small =
            format!("--max-model-len 128 --kv-cache-memory-bytes {} --swap-space 0.1", 256 * rank);
        let cramped = start(name, &format!("{split} {small} --no-enable-prefix-caching"));
        assert!(bits(&cramped, &request) == bits(&start(name, split), &request), "{name}");
        assert!(cramped.metric("num_preemptions_total") > 0.0, "{name}");
    }
}

#[test]
fn a_token_that_is_not_finite_spoils_no_other_group() {
    const POISON: usize = 10;
    let folder = copy("deepseek_v3");
    edit_tensors(folder.path().join("model.safetensors"), |tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        let (head, width) = (table.clone(), table.shape[1]);
        table.change(|values| values[POISON * width] = f32::NAN);
        tensors.insert("lm_head.weight".into(), head);
    });
    let server = Server::start(folder.path(), &words("-dp 2 -tp 2 -dcp 2 -ep"));
    let sound = with(&probe(40, 1, 30), json!({"logit_bias": {POISON.to_string(): -100}}));
    let (alone, mut spoilt) = (bits(&server, &sound), probe(50, 2, 4));
    spoilt["prompt"][49] = POISON.into();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| bits(&server, &sound));
        loop {
            let error = server.post(COMPLETIONS, &spoilt).error(500);
            assert!(error["message"].as_str().unwrap().contains("embed_tokens"), "{error}");
            if other.is_finished() {
                break assert!(other.join().unwrap() == alone);
            }
        }
    });
}

#[test]
fn a_split_that_does_not_suit_the_model_is_refused_by_name() {
    const DCP: &str = "--decode-context-parallel-size";
    for (name, flags, expected) in [
        ("qwen3_moe", "-tp 2 -dcp 2", [DCP, "a multiple of 4 ranks"]),
        ("qwen3", "-tp 4 -dcp 2", [DCP, "equally many heads"]),
        ("deepseek_v3", "-tp 2 -dcp 4", [DCP, "divides the 2 ranks"]),
        ("deepseek_v3", "-dp 2 -ep -pcp 2", ["--prefill-context-parallel-size", "excludes"]),
        ("deepseek_v3", "-dp 2 -ep -pp 2 --enable-eplb", ["--pipeline-parallel-size", "eplb"]),
        ("deepseek_v3", "-dp 4 -ep -dpl 3", ["--data-parallel-size-local", "equally"]),
        ("deepseek_v3", "-dp 4 -ep -dpl 2 -dpr 1", ["--data-parallel-start-rank", "multiple"]),
        ("deepseek_v3", "-dp 4 -ep -dpl 2 -dpr 2 --node-rank 0", ["-start-rank 2", "--node-rank"]),
        ("deepseek_v3", "-dp 19 -ep", ["--enable-expert-parallel", "18 experts for 19 ranks"]),
    ] {
        assert_will_not_start(fixture(name), &words(flags), &expected);
    }
}
