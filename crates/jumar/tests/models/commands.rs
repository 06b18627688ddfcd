//! `jumar run` and `jumar doctor`, on the real models.

use std::io::Write;
use std::process::Stdio;

use image::{Rgb, RgbImage};

use crate::support::{self, fixture};
use crate::{assert_fails, jumar, printed, vision};

const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
fn run_answers_and_then_gives_its_timings() {
    let output = jumar("run", SMOLLM, &["--prompt", "What is the capital of France?", "--profile"]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("model.layers.*.mlp.down_proj"));
    assert!(String::from_utf8_lossy(&output.stderr).contains("tokens/s"));
    assert_eq!(printed(output), "The capital of France is Paris.\n");
    assert_fails(jumar("run", fixture("qwen2"), &[]), &["--prompt"]);
    assert_fails(
        jumar("run", fixture("idefics3"), &["--image", "none.png"]),
        &["--image none.png"],
    );
}

#[test]
fn piped_text_follows_the_prompt() {
    // This template refuses every chat, and quotes what it was given.
    let template = "{{ raise_exception('<' + messages[0].content + '>') }}";
    let mut run = support::jumar();
    run.arg("run").arg(fixture("qwen2"));
    run.args(["--prompt", "Translate:", "--chat-template", template]);
    let mut child = run.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"Rain fell").unwrap();
    let message = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(message.contains("<Translate:\n\nRain fell>"), "{message}");
}

#[test]
fn cards_that_are_asked_for_must_be_there_unless_the_cpu_is_chosen() {
    let empty = tempfile::tempdir().unwrap();
    let plan = |flags: [&str; 2]| {
        let mut plan = support::jumar();
        plan.arg("plan").arg(fixture("qwen2")).args(flags);
        plan.env("ASCEND_RT_VISIBLE_DEVICES", "0").output().unwrap()
    };
    let words = ["ASCEND_RT_VISIBLE_DEVICES asks for Ascend cards", "--device cpu"];
    assert_fails(plan(["--ggml-path", empty.path().to_str().unwrap()]), &words);
    assert!(printed(plan(["--device", "cpu"])).contains("fits"));
}

#[test]
fn run_sees_a_red_circle() {
    let inside = |x: u32, y: u32| x.abs_diff(256).pow(2) + y.abs_diff(256).pow(2) < 150 * 150;
    let circle =
        RgbImage::from_fn(512, 512, |x, y| Rgb(if inside(x, y) { [220, 0, 0] } else { [255; 3] }));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, vision::png(circle)).unwrap();
    let one_tile = r#"{"size": {"longest_edge": 512}}"#;
    let path = file.path().to_str().unwrap();
    let flags = ["--image", path, "--max-tokens", "40", "--mm-processor-kwargs", one_tile];
    let answer = printed(jumar("run", "HuggingFaceTB/SmolVLM-256M-Instruct", &flags));
    assert!(answer.contains("red") && answer.contains("circ"), "{answer}");
}

/// The limits are those of llama.cpp's Q8_0, with some room. 26.86 is transformers' perplexity.
#[test]
fn quantizing_while_loading_costs_little_accuracy() {
    let report = printed(jumar("doctor", SMOLLM, &["--quantization", "w8a8"]));
    let numbers = |label: &str| -> Vec<f64> {
        let line = report.lines().find(|line| line.contains(label)).unwrap();
        line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
    };
    let (divergence, perplexity) = (numbers("KL divergence")[0], numbers("perplexity"));
    assert!((perplexity[0] - 26.8635).abs() < 0.01, "{report}");
    assert!(divergence <= 0.007 && perplexity[1] <= 1.015 * perplexity[0], "{report}");
}
