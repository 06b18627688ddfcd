//! The binary on ggml's CPU device, and on mock Ascend cards that are made from it.
//!
//! All but the first tests need ggml, in the folder that `JUMAR_TEST_GGML` names.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::Once;

use jumar_cpu::Kernels;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::lora::{BOTH, check_adapters};
use crate::parity::{OTHER_KEYS, check};
use crate::speculation::{MTP, assert_guesses_as_the_cpu_does};
use crate::store::assert_moves_blocks;
use crate::support::pooling::folder;
use crate::support::{ConfigFile, Server, fixture};
use crate::{assert_fails, assert_will_not_start, jumar, pooling, printed, probe, together};

const P310: &str = "Ascend310P3:310p";
const B910: &str = "Ascend910B4:910b";
/// As for our own kernels.
const ROUNDED: (f64, f64) = (0.1, 0.02);
const INT8: (f64, f64) = (0.5, 0.1);

/// A ggml with some mock cards.
struct Cards(TempDir);

impl Cards {
    fn new(cards: &[&str]) -> Option<Self> {
        let Some(real) = std::env::var_os("JUMAR_TEST_GGML") else {
            static SAID: Once = Once::new();
            let note = b"NOT RUN: models on ggml. JUMAR_TEST_GGML must name its folder.\n";
            SAID.call_once(|| std::io::stderr().write_all(note).unwrap());
            return None;
        };
        let build = Path::new(env!("CARGO_MANIFEST_DIR")).join("../jumar-ggml/tests/cards/build");
        let folder = TempDir::new().unwrap();
        printed(Command::new(build).arg(real).arg(folder.path()).args(cards).output().unwrap());
        Some(Self(folder))
    }

    fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    fn flags<'a>(&'a self, device: &'a str, more: &[&'a str]) -> Vec<&'a str> {
        [&["--ggml-path", self.path(), "--device", device, "--threads", "1"], more].concat()
    }

    fn serve(&self, model: &str, device: &str, more: &[&str]) -> Server {
        // A start fills the cache with zeros and runs the largest step, so both are kept small.
        let small = ["--kv-cache-memory-bytes", "16MiB", "--max-num-batched-tokens", "64"];
        let more = [more, &small].concat();
        Server::start(fixture(model), &self.flags(device, &more))
    }

    fn break_with(&self, fault: &str) {
        std::fs::write(self.0.path().join("fault"), fault).unwrap();
    }
}

#[test]
fn a_missing_or_unknown_library_says_what_to_install() {
    let folder = TempDir::new().unwrap();
    let flags = ["--device", "cann:0", "--ggml-path", folder.path().to_str().unwrap()];
    assert_will_not_start(fixture("qwen2"), &flags, &["there is no libggml", "Install ggml 0.12"]);

    std::fs::write(folder.path().join("libggml.so"), "not a library").unwrap();
    assert_will_not_start(fixture("qwen2"), &flags, &["libggml.so: ", "Install ggml 0.12"]);

    let source = folder.path().join("old.c");
    std::fs::write(&source, r#"const char *ggml_version(void) { return "0.9.4"; }"#).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o", "libggml.so"]).arg(source).current_dir(folder.path());
    printed(cc.output().unwrap());
    assert_will_not_start(fixture("qwen2"), &flags, &["version 0.9.4", "Install ggml 0.12"]);
}

#[test]
fn each_set_of_kernels_that_this_cpu_has_can_be_chosen() {
    for kernels in Kernels::available() {
        let flags: &[&str] = match kernels {
            Kernels::Avx512Bf16 => &["--kernels", "avx512"],
            Kernels::Avx512Vnni => &["--kernels", "avx512", "--dtype", "float32"],
            Kernels::Avx512 => &["--kernels", "avx512-base"],
            Kernels::Avx2 => &["--kernels", "avx2"],
            Kernels::NeonBf16 => &["--kernels", "i8mm"],
            Kernels::NeonI8mm => &["--kernels", "i8mm", "--dtype", "float32"],
            Kernels::Neon => &["--kernels", "neon"],
            Kernels::Portable => &["--kernels", "portable"],
        };
        let plan = printed(jumar("plan", fixture("qwen2"), flags));
        assert!(plan.contains(&format!("CPU, {kernels} kernels")), "{flags:?}: {plan}");
    }
}

#[test]
fn embedders_and_rerankers_run_on_ggml() {
    let Some(cards) = Cards::new(&[]) else { return };
    for (more, tolerance) in
        [(&[][..], pooling::ROUNDED), (&["--quantization", "w8a8"], pooling::INT8)]
    {
        for name in pooling::KINDS {
            Server::start(folder(name), &cards.flags("ggml-cpu", more))
                .check_pooling(name, tolerance);
        }
    }
}

#[test]
fn settings_that_ggml_cannot_honour_are_refused() {
    for flags in [["--kernels", "portable"], ["--kv-cache-dtype", "int8"]] {
        let all = [&["--device", "ggml-cpu"], &flags[..]].concat();
        assert_will_not_start(fixture("qwen2"), &all, &[flags[0], "ggml-cpu"]);
    }
    assert_will_not_start(fixture("qwen2"), &["--ggml-path", "."], &["--ggml-path", "--device"]);
}

#[test]
fn every_family_matches_transformers() {
    let Some(cards) = Cards::new(&[P310, B910]) else { return };
    for name in ["llama", "qwen2_yarn", "qwen3", "qwen3_moe", "qwen2_5_vl", "qwen3_vl", "idefics3"]
    {
        check(&cards.serve(name, "ggml-cpu", &[]), name, ROUNDED);
    }
    for name in ["mistral", "gemma3"] {
        check(&cards.serve(name, "ggml-cpu", &[]), name, ROUNDED);
    }
    for device in ["cann:0", "cann:1"] {
        for (name, tolerance) in
            [("qwen3_moe", ROUNDED), ("qwen2_5_vl", ROUNDED), ("gemma3", ROUNDED)]
        {
            check(&cards.serve(name, device, &[]), name, tolerance);
        }
        check(&cards.serve("qwen2_mixed", device, &[]), "qwen2_mixed", INT8);
    }
}

#[test]
fn recurrent_and_latent_families_match_transformers() {
    let Some(cards) = Cards::new(&[P310, B910]) else { return };
    for (name, device, more, tolerance) in [
        ("qwen3_5_moe", "ggml-cpu", &[MTP][..], ROUNDED),
        ("qwen3_5", "cann:0", &[], ROUNDED),
        ("deepseek_v3", "ggml-cpu", &[MTP], ROUNDED),
        ("deepseek_v32", "cann:1", &[], OTHER_KEYS),
        // Its ranks share a norm. It runs in f32, so that rounding sends no token to another expert.
        ("minimax_m2", "cann:0", &["--tensor-parallel-size", "2", "--dtype", "float32"], ROUNDED),
    ] {
        check(&cards.serve(name, device, more), name, tolerance);
    }
}

#[test]
fn a_prediction_layer_guesses_as_on_the_cpu() {
    let Some(cards) = Cards::new(&[P310]) else { return };
    assert_guesses_as_the_cpu_does(&cards.serve("deepseek_v3", "ggml-cpu", &[MTP]));
}

#[test]
fn adapters_match_transformers() {
    let Some(cards) = Cards::new(&[P310, B910]) else { return };
    let int8 = ["--tensor-parallel-size", "2", "--quantization", "w8a8"];
    for (device, flags, tolerance) in
        [("ggml-cpu", &[][..], ROUNDED), ("cann:1", &[], ROUNDED), ("cann:0", &int8, INT8)]
    {
        let serve = |modules: &[&str]| cards.serve("qwen3", device, &[flags, modules].concat());
        check(&check_adapters(&BOTH, tolerance, serve), "qwen3", tolerance);
    }
    check_adapters(&["hybrid"], ROUNDED, |modules| cards.serve("qwen3_5", "ggml-cpu", modules));
}

#[test]
fn ranks_take_a_card_each() {
    let Some(cards) = Cards::new(&[P310, B910, B910]) else { return };
    let two = ["--tensor-parallel-size", "2"];
    check(&cards.serve("qwen3_vl", "cann:1", &two), "qwen3_vl", ROUNDED);
    let by_expert = [two[0], two[1], "--enable-expert-parallel"];
    check(&cards.serve("qwen3_moe", "cann:0", &by_expert), "qwen3_moe", ROUNDED);
    // The trial is of a rank's own share of the experts.
    cards.break_with("MUL_MAT_ID abort");
    let words = ["half of them held", "failed at MUL_MAT_ID"];
    assert_will_not_start(fixture("qwen3_moe"), &cards.flags("cann:1", &by_expert), &words);
    cards.break_with("");
    assert_will_not_start(fixture("qwen2"), &cards.flags("cann:2", &two), &["there is no cann:3"]);
    for (flags, name) in [
        (&["-dp", "2", "-ep"][..], "--data-parallel-size"),
        (&["-pcp", "2"], "--prefill-context-parallel-size"),
        (&["-tp", "2", "-dcp", "2"], "--decode-context-parallel-size"),
    ] {
        let words = ["ggml cannot exchange", name];
        assert_will_not_start(fixture("deepseek_v3"), &cards.flags("ggml-cpu", flags), &words);
    }
}

#[test]
fn a_mixed_batch_gives_each_request_its_own_answer() {
    let Some(cards) = Cards::new(&[P310]) else { return };
    let requests = [3, 40, 41, 150, 290, 9].map(|length| probe(length, length % 2, 4));
    let first = |choices: &Value| choices[0]["logprobs"]["token_logprobs"][0].as_f64().unwrap();
    let alone = together(&Server::start(fixture("qwen2"), &["--dtype", "float32"]), &requests);
    for device in ["ggml-cpu", "cann:0"] {
        let server = cards.serve("qwen2", device, &["--dtype", "float32"]);
        // The second time, most of each prompt comes from the prefix cache.
        for batched in [together(&server, &requests), together(&server, &requests)] {
            for (found, expected) in batched.iter().map(first).zip(alone.iter().map(first)) {
                assert!((found - expected).abs() < 0.02, "{device}: {found} is not {expected}");
            }
        }
    }
}

#[test]
fn npu_device_ids_choose_cards_that_must_be_there() {
    let config = ConfigFile::new(fixture("qwen2"), json!({"backend": {"npuDeviceIds": [[1]]}}));
    let Some(cards) = Cards::new(&[P310, "Ascend910A:910b"]) else { return };
    let log =
        config.serve(&["--ggml-path", cards.path(), "--kv-cache-memory-bytes", "16MiB"]).log();
    assert!(
        log.contains("on cann:1 (Ascend910A)") && log.contains("first-generation 910"),
        "{log}"
    );

    let none = Cards::new(&[]).unwrap();
    let output = config.command(&["--ggml-path", none.path()]).output().unwrap();
    assert_fails(output, &["npuDeviceIds", "libascendcl.so", "--device cpu"]);
}

#[test]
fn the_plan_covers_the_card_and_says_how_w8a8_runs() {
    let Some(cards) = Cards::new(&[P310, B910]) else { return };
    let plan = |device, more: &[&str]| {
        let flags = [&cards.flags(device, &["--quantization", "w8a8"])[..], more].concat();
        jumar("plan", fixture("qwen3"), &flags)
    };
    for (device, bits) in [("cann:0", "run at 16 bits"), ("cann:1", "run at 8 bits")] {
        let table = printed(plan(device, &[]));
        assert!(
            [bits, "in reserve", "fits in 4.00 GiB"].iter().all(|word| table.contains(word)),
            "{table}"
        );
    }
    let half = printed(plan("cann:0", &["--gpu-memory-utilization", "0.5"]));
    assert!(half.contains("fits in 2048.0 MiB"), "{half}");
    assert_fails(plan("cann:0", &["--kv-cache-memory-bytes", "4GiB"]), &["cann:0"]);
}

#[test]
fn a_device_that_accepts_an_op_and_then_fails_is_caught_before_the_weights() {
    let Some(cards) = Cards::new(&[P310]) else { return };
    let faults = [
        ("SOFT_MAX abort", "failed at SOFT_MAX: cann:0 (Ascend310P3) aborted: CANN error: EZ9999"),
        ("SOFT_MAX crash", "failed at SOFT_MAX: cann:0 (Ascend310P3) aborted: it crashed"),
        ("SOFT_MAX fail", "a step failed"),
        ("SOFT_MAX skip", "its result is off"),
    ];
    for (fault, cause) in faults {
        cards.break_with(fault);
        let words = ["layers.0.self_attn (attention", cause, "kernels package"];
        assert_will_not_start(fixture("qwen2"), &cards.flags("cann:0", &[]), &words);
    }
}

#[test]
fn the_doctor_reports_every_op_even_past_an_abort() {
    let Some(cards) = Cards::new(&[B910]) else { return };
    cards.break_with("CONCAT abort");
    let output = jumar("doctor", fixture("qwen2"), &cards.flags("cann:0", &[]));
    let report = String::from_utf8_lossy(&output.stdout).into_owned();
    let failed: Vec<_> = report.lines().filter(|line| line.contains("failed at CONCAT")).collect();
    let expected = ["Elementwise", "Columns", "LatentAttention", "IndexedAttention", "(rope"];
    assert!(expected.iter().enumerate().all(|(at, it)| failed[at].contains(it)), "{report}");
    assert!(report.contains("cann:0 (Ascend910B4)") && !report.contains("WRONG"), "{report}");
    assert!(report.lines().last().unwrap().contains(" ok "), "{report}");
    assert_fails(output, &["checks failed on cann:0"]);
}

#[test]
fn the_doctor_examines_the_card_that_would_serve() {
    let Some(cards) = Cards::new(&[B910]) else { return };
    let mut doctor = crate::support::jumar();
    doctor.arg("doctor").args(cards.flags("auto", &[])).env("ASCEND_RT_VISIBLE_DEVICES", "0");
    assert!(printed(doctor.output().unwrap()).contains("All passed. cann:0"));
}

#[test]
fn a_device_that_fails_while_serving_ends_the_process_with_one_message() {
    let Some(cards) = Cards::new(&[P310]) else { return };
    for (fault, cause) in [("ADD abort", "no kernel binary"), ("ADD fail", "a step failed")] {
        cards.break_with("");
        let mut server = cards.serve("qwen2", "cann:0", &[]);
        cards.break_with(fault);
        let _waiting = server.send(&probe(5, 0, 2));
        assert_eq!(server.wait().code(), Some(1));
        let log = server.log();
        let errors: Vec<_> = log.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(
            matches!(errors[..], [line] if line.contains("cann:0") && line.contains(cause)),
            "{log}"
        );
    }
}

#[test]
fn blocks_move_between_cards_and_to_disk() {
    let Some(cards) = Cards::new(&[B910]) else { return };
    for name in ["gemma3", "qwen3_5"] {
        assert_moves_blocks(|more| cards.serve(name, "cann:0", more), &probe(100, 1, 4));
    }
}
