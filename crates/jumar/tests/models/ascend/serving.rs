//! What is computed on each chip, and at what cost in calls and copies.

use image::RgbImage;
use serde_json::{Value, json};

use super::{B910, BF16, FIRST_910, INT8, P310, ROUNDED, SMALL, StandIn, TWO_RANKS};
use crate::four_bits::{assert_reads_as_transformers, released};
use crate::lora::{BOTH, check_adapters};
use crate::parity::{OTHER_KEYS, check};
use crate::ranks::mpi::{MPIEXEC, has_mpich, serve};
use crate::ranks::nodes::{Certificates, host};
use crate::speculation::{MTP, assert_guesses_as_the_cpu_does};
use crate::store::assert_moves_blocks;
use crate::support::pooling::folder;
use crate::support::{self, ConfigFile, Server, fixture, variant, with};
use crate::vision::{about, png};
use crate::{assert_fails, assert_will_not_start, jumar, pooling, printed, probe, together};

/// Also checks that the trial found nothing to fall back from.
fn matches(chip: &'static str, flags: &[&str], names: &[&str], tolerance: (f64, f64)) {
    let stand_in = StandIn::new(chip);
    for name in names {
        let server = stand_in.serve(name, flags);
        check(&server, name, tolerance);
        assert!(!server.log().contains("accepted"), "{}", server.log());
        assert_eq!(stand_in.count(&server, "HcclAllReduce") > 0, flags.contains(&TWO_RANKS[0]));
    }
}

#[test]
fn a_910b_matches_transformers() {
    matches(B910, &[], &["llama", "qwen3_vl"], BF16);
    matches(B910, &["--dtype", "float16"], &["qwen3_moe"], ROUNDED);
    matches(B910, &[], &["qwen2_static", "qwen2_mixed"], INT8);
    matches(B910, &["--quantization", "w8a8"], &["qwen3_moe"], INT8);
}

#[test]
fn a_310p_matches_transformers() {
    matches(P310, &[], &["qwen3", "qwen3_moe", "qwen2_5_vl", "idefics3"], ROUNDED);
    matches(P310, &[], &["qwen2_legacy", "qwen2_mixed", "qwen2_compressed"], INT8);
}

#[test]
fn a_first_910_matches_transformers() {
    matches(FIRST_910, &[], &["qwen2_yarn", "qwen2_5_vl"], ROUNDED);
    matches(FIRST_910, &[], &["qwen2_static", "qwen2_mixed"], INT8);
}

#[test]
fn blocks_move_between_chips_and_to_disk() {
    let setups: [(_, _, &[&str]); 3] =
        [(P310, "gemma3", &[]), (B910, "qwen3_5", &[]), (B910, "deepseek_v3", &TWO_RANKS)];
    for (chip, name, flags) in setups {
        let stand_in = StandIn::new(chip);
        assert_moves_blocks(
            |more| stand_in.serve(name, &[flags, more].concat()),
            &probe(140, 1, 4),
        );
    }
}

#[test]
fn embedders_and_rerankers_run_on_every_chip() {
    let [bert, xlm_roberta, qwen3] = pooling::KINDS;
    for (chip, name, flags, tolerance) in [
        (B910, bert, &[][..], pooling::ROUNDED),
        (B910, xlm_roberta, &["--quantization", "w8a8"], pooling::INT8),
        (P310, qwen3, &[], pooling::ROUNDED),
        (P310, bert, &["--quantization", "w8a8"], pooling::INT8),
        (FIRST_910, xlm_roberta, &[], pooling::ROUNDED),
    ] {
        let stand_in = StandIn::new(chip);
        let server = stand_in.serve_folder(folder(name), &[flags, &SMALL[..4]].concat());
        server.check_pooling(name, tolerance);
        assert!(!server.log().contains("accepted"), "{}", server.log());
    }
}

#[test]
fn an_embedder_shares_a_card_with_a_chat_model() {
    let (stand_in, name) = (StandIn::new(P310), pooling::KINDS[0]);
    let server = stand_in.serve("qwen3", &["--pooling-model", folder(name).to_str().unwrap()]);
    std::thread::scope(|scope| {
        scope.spawn(|| server.check_pooling(name, pooling::ROUNDED));
        check(&server, "qwen3", ROUNDED);
    });
}

#[test]
fn sliding_windows_run_on_every_chip() {
    matches(B910, &[], &["mistral"], BF16);
    matches(P310, &[], &["gemma3"], ROUNDED);
    matches(FIRST_910, &[], &["mistral"], ROUNDED);
}

#[test]
fn a_hybrid_matches_transformers() {
    matches(P310, &[], &["qwen3_5"], ROUNDED);
    matches(B910, &[&TWO_RANKS[..], &["--dtype", "float16"]].concat(), &["qwen3_next"], ROUNDED);
}

#[test]
fn latent_attention_runs_on_every_chip() {
    matches(B910, &["--dtype", "float16"], &["deepseek_v3"], ROUNDED);
    matches(B910, &[], &["glm_moe_dsa"], OTHER_KEYS);
    matches(P310, &[], &["deepseek_v3"], ROUNDED);
    matches(FIRST_910, &[], &["deepseek_v32"], OTHER_KEYS);
}

#[test]
fn a_four_bit_checkpoint_runs_on_every_chip_and_on_ranks() {
    for (chip, flags) in [(B910, &TWO_RANKS[..]), (P310, &[]), (FIRST_910, &[])] {
        let stand_in = StandIn::new(chip);
        let server = stand_in.serve_folder(released(), &[&SMALL, flags].concat());
        assert_reads_as_transformers(&server);
        assert!(!server.log().contains("accepted"), "{}", server.log());
    }
}

#[test]
fn a_prediction_layer_guesses_as_on_the_cpu() {
    let flags = [&TWO_RANKS[..], &["--dtype", "float16", MTP]].concat();
    let stand_in = StandIn::new(B910);
    assert_guesses_as_the_cpu_does(&stand_in.serve("deepseek_v3", &flags));
}

#[test]
fn adapters_match_transformers_on_every_chip_and_on_ranks() {
    let int8 = [&TWO_RANKS[..], &["--quantization", "w8a8"]].concat();
    for (chip, flags, tolerance) in [
        (B910, &[][..], BF16),
        (B910, &int8, INT8),
        (P310, &[], ROUNDED),
        (FIRST_910, &[], ROUNDED),
    ] {
        let stand_in = StandIn::new(chip);
        check_adapters(&BOTH, tolerance, |more| stand_in.serve("qwen3", &[flags, more].concat()));
    }
    let stand_in = StandIn::new(B910);
    check_adapters(&["hybrid"], BF16, |modules| stand_in.serve("qwen3_5", modules));
    check_adapters(&["latent"], BF16, |modules| stand_in.serve("deepseek_v3", modules));
}

#[test]
fn two_ranks_add_up_over_hccl() {
    matches(B910, &TWO_RANKS, &["qwen3_vl"], BF16);
    matches(P310, &TWO_RANKS, &["qwen2_static"], INT8);
    matches(P310, &TWO_RANKS, &["minimax_m2"], ROUNDED);
    matches(
        FIRST_910,
        &[&TWO_RANKS[..], &["--enable-expert-parallel"]].concat(),
        &["qwen3_moe"],
        ROUNDED,
    );
}

#[test]
fn pipeline_stages_match_transformers() {
    matches(B910, &["-pp", "2"], &["qwen3_vl", "qwen3_5", "deepseek_v3"], BF16);
    matches(P310, &["-pp", "2"], &["qwen3_moe"], ROUNDED);
}

/// Alone in its steps, a request meets the same kernels at the same sizes.
#[test]
fn the_residual_crosses_a_cut_unrounded() {
    let (stand_in, request) = (StandIn::new(B910), probe(40, 1, 6));
    let answer = |stages| crate::bits(&stand_in.serve("qwen2", &["-pp", stages]), &request);
    assert_eq!(answer("2"), answer("1"));
}

#[test]
fn under_tls_only_a_pipeline_spans_hosts_without_leave() {
    let (stand_in, certificates) = (StandIn::new(P310), Certificates::new());
    let hosts = |split: &str| {
        let (mut flags, port) = (certificates.of_master(), support::spare_port());
        flags.extend(SMALL.into_iter().chain(["--device=ascend:0", split]).map(String::from));
        [0, 1].map(|node| stand_in.around(&host(node, port, &flags)))
    };
    let [mut first, second] = hosts("--tensor-parallel-size=2");
    let _follower = Server::launch(second);
    assert_fails(first.output().unwrap(), &["HCCL", "--allow-unencrypted-ranks"]);
    let [first, second] = hosts("--pipeline-parallel-size=2");
    let _follower = Server::launch(second);
    check(&Server::spawn(first), "qwen3", ROUNDED);
}

#[test]
fn processes_add_up_over_hccl_or_else_on_the_host() {
    for fault in ["", "HcclAllReduce@1:1:4"].into_iter().filter(|_| has_mpich()) {
        let stand_in = StandIn::new(P310).with("FAULTS", fault);
        let mut job = std::process::Command::new(MPIEXEC);
        job.args(["-n", "2"]).args(serve(&fixture("qwen3"), &SMALL)).args(["--device", "ascend:0"]);
        let mut server = Server::spawn(stand_in.around(&job));
        check(&server, "qwen3", ROUNDED);
        let log = server.log();
        assert_eq!(log.matches("host memory").count(), usize::from(!fault.is_empty()), "{log}");
        server.terminate();
        server.wait();
    }
}

#[test]
fn each_step_of_a_tower_ends_before_the_next_is_queued() {
    let stand_in = StandIn::new(B910);
    let server = stand_in.serve("qwen2_5_vl", &[]);
    let counts = || ["Execute.SelfAttention", "waits"].map(|name| stand_in.count(&server, name));
    let before = counts();
    server.ask(&with(&about(&png(RgbImage::new(420, 420))), json!({"max_tokens": 1})));
    let [attentions, waits] = [0, 1].map(|at| counts()[at] - before[at]);
    // A request that arrives meanwhile would otherwise wait for all of the picture. The prompt's
    // few steps wait too.
    assert!(waits >= attentions + 6, "{waits} waits for {attentions}");
}

#[test]
fn a_mixed_batch_gives_each_request_its_own_answer() {
    let requests = [3, 140, 141, 150, 290, 9].map(|length| probe(length, length % 2, 4));
    let first = |choices: &Value| choices[0]["logprobs"]["token_logprobs"][0].as_f64().unwrap();
    let alone = together(&Server::start(fixture("qwen2"), &["--dtype", "float32"]), &requests);
    let stand_in = StandIn::new(P310);
    let server = stand_in.serve("qwen2", &[]);
    // The second time, much of each prompt comes from the prefix cache.
    for batched in [together(&server, &requests), together(&server, &requests)] {
        for (found, expected) in batched.iter().map(first).zip(alone.iter().map(first)) {
            assert!((found - expected).abs() < 0.02, "{found} is not {expected}");
        }
    }
    assert_eq!(server.ask(&requests[4])["usage"]["prompt_tokens_details"]["cached_tokens"], 256);
}

#[test]
fn a_decode_step_waits_once_and_makes_fourteen_calls_a_layer() {
    // Four candidates come back, each as a value and an index, and on the 310P two pairs of extremes.
    for (chip, expected) in [(B910, 40.0), (P310, 40.0 + 256.0)] {
        let [(one, _), (two, [waits, bytes])] = [2, 3].map(|layers| {
            let model = variant("qwen2", "config.json", json!({"num_hidden_layers": layers}));
            let stand_in = StandIn::new(chip);
            let flags = [&SMALL[..], &["--dtype", "bfloat16"]].concat();
            let server = stand_in.serve_folder(model.path(), &flags);
            let counts =
                || ["launches", "waits", "bytes_to_host"].map(|name| stand_in.count(&server, name));
            let cost = |tokens| {
                let (before, edits) =
                    (counts(), json!({"logprobs": null, "repetition_penalty": 1.0}));
                server.ask(&with(&probe(5, 0, tokens), edits));
                [0, 1, 2].map(|at| counts()[at] - before[at])
            };
            let (short, long) = (cost(1), cost(11));
            let [launches, waits, bytes] = [0, 1, 2].map(|at| (long[at] - short[at]) as f64 / 10.0);
            (launches, [waits, bytes])
        });
        assert_eq!([two - one, waits, bytes], [14.0, 1.0, expected]);
    }
}

#[test]
fn candidates_give_the_tokens_that_whole_rows_do() {
    let stand_in = StandIn::new(P310);
    let server = stand_in.serve("qwen2", &TWO_RANKS);
    for sampling in [json!({}), json!({"temperature": 0.9, "top_k": 20, "top_p": 0.8, "seed": 3})] {
        // Logprobs need the whole row. The model has a repetition penalty by default.
        let whole = with(&probe(30, 1, 24), sampling);
        let [whole, few] =
            [whole.clone(), with(&whole, json!({"logprobs": null}))].map(|request| {
                let before = stand_in.count(&server, "aclnnTopk");
                let text = server.ask(&request)["choices"][0]["text"].take();
                (text, stand_in.count(&server, "aclnnTopk") - before)
            });
        assert_eq!((&whole.0, whole.1, few.1), (&few.0, 0, 2 * 24));
    }
}

#[test]
fn mindies_file_and_the_variable_choose_the_chips() {
    let stand_in = StandIn::new(P310);
    let config = ConfigFile::new(fixture("qwen2"), json!({"backend": {"npuDeviceIds": [[1]]}}));
    let log = Server::spawn(stand_in.around(&config.command(&SMALL))).log();
    assert!(log.contains("on ascend:1 (Ascend310P3)"), "{log}");

    let mut plan = support::jumar();
    plan.arg("plan").arg(fixture("qwen2")).env("ASCEND_RT_VISIBLE_DEVICES", "1");
    assert!(printed(stand_in.around(&plan).output().unwrap()).contains("ascend:0 (Ascend310P3)"));
    let output = stand_in.around(plan.args(TWO_RANKS)).output().unwrap();
    assert_fails(
        output,
        &["ascend:1", "finds 1 device", "ASCEND_RT_VISIBLE_DEVICES", "--device cpu"],
    );
}

#[test]
fn a_plan_needs_no_card() {
    let plan = |flags: &[&str]| {
        jumar("plan", fixture("qwen3"), &[&["--device", "ascend:0"], flags].concat())
    };
    let table = printed(plan(&[&["--chip", P310], &TWO_RANKS[..]].concat()));
    for words in [
        "rank 1 (ascend:1 (Ascend310P3))",
        "fits in 42.00 GiB",
        "400 MiB for HCCL",
        "blocks of 128",
    ] {
        assert!(table.contains(words), "{table}");
    }
    for (chip, words) in [(B910, "layers run at 4 bits"), (FIRST_910, "layers run at 8 bits")] {
        let table = printed(plan(&["--chip", chip, "--quantization", "w4a8"]));
        assert!(table.contains(words), "{table}");
    }
    assert_fails(
        plan(&["--chip", B910, "--chip-memory", "512MiB"]),
        &["not enough memory on ascend:0"],
    );
    assert_fails(plan(&["--chip", "Ascend310B1"]), &["--chip", "Ascend310P3"]);
    assert_fails(plan(&["--chip", B910, "--dtype", "float32"]), &["--dtype", "16 bits"]);
    assert_will_not_start(
        fixture("qwen3"),
        &["--device", "ascend:0"],
        &["libascendcl.so", "set_env.sh"],
    );
}

#[test]
fn the_doctor_checks_every_op_and_times_the_model() {
    let stand_in = StandIn::new(P310).with("FAULTS", "Execute.PagedAttention.chunk:1+:wrong");
    let output = stand_in.output("doctor", fixture("qwen2"), &[]);
    let report = String::from_utf8_lossy(&output.stdout).into_owned();
    let wrong: Vec<_> = report.lines().filter(|line| line.contains("WRONG")).collect();
    assert!(
        wrong.len() == 3 && wrong.iter().all(|line| line.to_lowercase().contains("attention")),
        "{report}"
    );
    for words in [
        "9.1.0",
        "ascend:0 (Ascend310P3), one of 2",
        "When serving, each token",
        "64 sequences decoding",
    ] {
        assert!(report.contains(words), "{report}");
    }
    assert_fails(output, &["3 of", "checks failed on ascend:0"]);
}
