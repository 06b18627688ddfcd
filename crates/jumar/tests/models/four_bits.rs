//! Whole models at four bits: quantized as they load, and written by `jumar quantize`.

use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::memory::{large_config, plan};
use crate::quantized::{divergence, rescaled};
use crate::support::{Server, fixture, variant, with};
use crate::{
    assert_fails, assert_will_not_start, bits, edit_json, jumar, printed, probe, read_json,
    together,
};

const W4A8: [&str; 2] = ["--quantization", "w4a8"];

pub fn released() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/released/quantize-w4a8")
}

/// Those of each token of the prompt of `request` but the first.
fn prompt_logprobs(server: &Server, request: &Value) -> Vec<f64> {
    let request = with(request, json!({"echo": true}));
    let logprobs = bits(server, &request)[0]["logprobs"]["token_logprobs"].take();
    logprobs.as_array().unwrap()[1..request["prompt"].as_array().unwrap().len()]
        .iter()
        .map(|it| it.as_f64().unwrap())
        .collect()
}

fn mean_square(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>() / a.len() as f64
}

#[test]
fn a_request_has_the_same_bits_alone_and_among_others() {
    let requests = [probe(70, 0, 6), probe(3, 1, 9), probe(21, 2, 4), probe(9, 3, 9)];
    for name in ["qwen3_moe", "deepseek_v3"] {
        let server =
            Server::start(fixture(name), &[W4A8[0], W4A8[1], "--no-enable-prefix-caching"]);
        let alone = requests.each_ref().map(|request| bits(&server, request));
        assert_eq!(together(&server, &requests), alone, "{name}");
    }
}

#[test]
fn small_columns_with_large_inputs_cost_little_more() {
    let loss = |model: &Path| {
        let [exact, rounded] = [&[][..], &W4A8]
            .map(|flags| prompt_logprobs(&Server::start(model, flags), &probe(200, 0, 1)));
        mean_square(&exact, &rounded)
    };
    let uneven = rescaled("qwen3", |name, row, column| {
        let is_read = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]
            .iter()
            .any(|it| name.contains(it));
        let (grows, shrinks) =
            (row % 32 == 5 && name.contains("layernorm"), column % 32 == 5 && is_read);
        16f32.powi(i32::from(grows) - i32::from(shrinks))
    });
    let (even, uneven) = (loss(&fixture("qwen3")), loss(uneven.path()));
    assert!(even < 0.3 && uneven < 2.5 * even, "{uneven} against {even}");
}

#[test]
fn a_text_to_measure_on_is_checked_first() {
    let folder = TempDir::new().unwrap();
    let text = folder.path().join("text.txt");
    for (bytes, problem) in [(vec![0xff; 9], "UTF-8"), (vec![b'a'; 70_000], "64 KiB")] {
        std::fs::write(&text, bytes).unwrap();
        let flags = ["--text", text.to_str().unwrap()];
        assert_fails(jumar("doctor", fixture("qwen3"), &flags), &["--text", problem]);
    }
}

#[test]
fn the_plan_counts_four_bits_and_offers_them() {
    let (folder, limit) = (large_config(), ["--memory-limit", "2GiB"]);
    // Of 32.76 billion parameters, 1.56 billion are in the table and the head.
    let gigabytes = |flags: &[&str]| {
        plan(folder.path(), &[&limit, flags].concat())["weights_bytes"].as_u64().unwrap()
            / 1_000_000_000
    };
    assert_eq!(gigabytes(&W4A8), 18);
    let remedies = plan(folder.path(), &["--memory-limit", "24GiB"])["would_fit_with"].to_string();
    assert!(remedies.contains("--quantization w4a8") && !remedies.contains("w8a8"), "{remedies}");

    for (scheme, size) in [("awq", 19), ("fp8", 35)] {
        edit_json(folder.path().join("config.json"), |config| {
            config["quantization_config"] =
                json!({"quant_method": scheme, "weight_block_size": [128, 128]});
        });
        assert_eq!(gigabytes(&["--quantization", scheme]), size);
    }
}

#[test]
fn what_quantize_writes_is_read_as_transformers_reads_it() {
    let parent = TempDir::new().unwrap();
    let out = parent.path().join("out");
    let flags = ["--scheme", "w4a8", "--out", out.to_str().unwrap()];
    let report = printed(jumar("quantize", fixture("mistral"), &flags));
    assert!(report.contains("layers in int4") && divergence(&report) < 0.1, "{report}");
    let scheme =
        |folder: &Path| read_json(folder.join("config.json"))["quantization_config"].clone();
    assert_eq!(scheme(&out), scheme(&released()));

    for flags in [&[][..], &["--tensor-parallel-size", "2"]] {
        assert_reads_as_transformers(&Server::start(released(), flags));
    }
}

/// The `server` has the [`released`] folder.
#[track_caller]
pub fn assert_reads_as_transformers(server: &Server) {
    let record = read_json(released().with_extension("json"));
    let request = with(&probe(1, 0, 1), json!({"prompt": record["prompt"]}));
    let expected: Vec<f64> = serde_json::from_value(record["logprobs"].clone()).unwrap();
    // transformers rounds the inputs to other int8 steps. Four bits themselves cost about 0.15.
    let error = mean_square(&prompt_logprobs(server, &request), &expected);
    assert!(error < 0.01, "{error}");
}

#[test]
fn a_damaged_scale_ends_the_start() {
    const DAMAGED: &str = "model.layers.1.mlp.up_proj.weight_scale";
    let folder = TempDir::new().unwrap();
    for file in std::fs::read_dir(released()).unwrap().map(Result::unwrap) {
        let mut bytes = std::fs::read(file.path()).unwrap();
        if file.path().extension().is_some_and(|it| it == "safetensors") {
            let (length, header) = SafeTensors::read_metadata(&bytes).unwrap();
            let (start, _) = header.info(DAMAGED).unwrap().data_offsets;
            bytes[8 + length + start..][..2].fill(0xff);
        }
        std::fs::write(folder.path().join(file.file_name()), bytes).unwrap();
    }
    assert_will_not_start(folder.path(), &[], &[DAMAGED, "not finite"]);
}

#[test]
fn a_folder_that_quarot_has_turned_is_not_pooled() {
    let model = variant("qwen3", "config.json", json!({}));
    for (file, content) in [
        ("quant_model_description.json", json!({"optional": {"quarot": {}}})),
        ("modules.json", json!([{"type": "Pooling", "path": "pool"}])),
        ("pool/config.json", json!({"pooling_mode_lasttoken": true})),
    ] {
        let path = model.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content.to_string()).unwrap();
    }
    assert_fails(jumar("plan", model.path(), &["--runner", "pooling"]), &["QuaRot"]);
}
