//! W8A8 folders: those that other tools wrote, and those that `jumar quantize` writes.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Server, fixture, variant};
use crate::{
    Tensor, assert_fails, assert_will_not_start, bits, copy, edit_json, edit_tensors, jumar,
    parity, printed, read_json,
};

const DESCRIPTION: &str = "quant_model_description.json";
const UP: &str = "model.layers.0.mlp.up_proj";

fn quantize(name: &str, out: &Path) -> String {
    printed(jumar("quantize", fixture(name), &["--out", out.to_str().unwrap()]))
}

#[test]
fn what_quantize_writes_is_served_with_no_flag() {
    for name in ["llama", "qwen2", "qwen2_yarn", "qwen3_moe", "qwen3_vl", "idefics3"] {
        let parent = TempDir::new().unwrap();
        let out = parent.path().join("new/folder");
        let report = quantize(name, &out);
        assert!(report.contains("mean KL divergence") && report.contains("perplexity"), "{report}");
        assert_eq!(fs::read_dir(out.parent().unwrap()).unwrap().count(), 1);
        assert_eq!(
            read_json(out.join("config.json"))["quantization_config"]["format"],
            "int-quantized"
        );
        edit_tensors(out.join("model.safetensors"), |tensors| {
            let (_, up) =
                tensors.iter().find(|(name, _)| name.ends_with("up_proj.weight")).unwrap();
            assert_eq!(up.dtype, Dtype::I8);
        });
        parity::check(&Server::start(&out, &[]), name, (0.5, 0.1));
    }
}

#[test]
fn what_a_release_wrote_still_opens() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/released/quantize-0.1");
    parity::check(&Server::start(folder, &[]), "qwen2_yarn", (0.5, 0.1));
}

#[test]
fn quantize_neither_overwrites_nor_leaves_half_a_folder() {
    let parent = TempDir::new().unwrap();
    let out = parent.path().join("out");
    let flags = ["--out", out.to_str().unwrap()];
    let faulty = copy("qwen2");
    edit_tensors(faulty.path().join("model.safetensors"), |tensors| {
        tensors.get_mut(&format!("{UP}.weight")).unwrap().change(|values| values[5] = f32::NAN);
    });
    assert_fails(jumar("quantize", faulty.path(), &flags), &[UP, "not finite"]);
    assert_fails(jumar("quantize", fixture("qwen2_static"), &flags), &["quantized already"]);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);

    fs::create_dir(&out).unwrap();
    fs::write(out.join("notes.txt"), "mine").unwrap();
    assert_fails(jumar("quantize", fixture("qwen2"), &flags), &["--out", "exists"]);
    assert_eq!(fs::read_dir(&out).unwrap().count(), 1);
}

/// Qwen3-VL in msModelSlim's current layout, with a float head that its description leaves out.
fn described_vision_model(compressed: &Path) -> TempDir {
    let folder = copy("qwen3_vl");
    let weights = folder.path().join("quant_model_weights.safetensors");
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    fs::copy(compressed.join("model.safetensors"), &weights).unwrap();
    edit_tensors(&weights, |tensors| {
        let label =
            |tensor: &Tensor| if tensor.dtype == Dtype::I8 { "W8A8_DYNAMIC" } else { "FLOAT" };
        let described = tensors.iter().filter(|(name, _)| *name != "lm_head.weight");
        let labels: Value = described.map(|(name, tensor)| (name.clone(), label(tensor))).collect();
        fs::write(folder.path().join(DESCRIPTION), labels.to_string()).unwrap();
        let head = tensors["model.language_model.embed_tokens.weight"].clone();
        tensors.entry("lm_head.weight".into()).or_insert(head);
    });
    folder
}

#[test]
fn an_undescribed_head_is_float_and_a_missing_scale_is_named() {
    let compressed = TempDir::new().unwrap();
    quantize("qwen3_vl", compressed.path());
    let folder = described_vision_model(compressed.path());
    let request = crate::vision::about(&crate::vision::png(crate::vision::pattern(64, 64, 0)));
    let answer = |folder: &TempDir| bits(&Server::start(folder.path(), &[]), &request);
    assert_eq!(answer(&folder), answer(&compressed));

    let scale = "model.language_model.layers.1.self_attn.o_proj.weight_scale";
    let file = "quant_model_weights.safetensors";
    edit_tensors(folder.path().join(file), |tensors| _ = tensors.remove(scale).unwrap());
    assert_will_not_start(folder.path(), &[], &[scale, file]);
}

#[test]
fn other_schemes_are_refused_by_name() {
    let up = format!("{UP}.weight");
    for label in ["W4A8_DYNAMIC", "W8A8SC", "W8A8_MXFP8", "WFP8AFP8_DYNAMIC"] {
        let folder = variant("qwen2_static", DESCRIPTION, json!({&up: label}));
        assert_will_not_start(folder.path(), &[], &[DESCRIPTION, label]);
    }
    let tiled = variant("qwen2_static", DESCRIPTION, json!({"is_nzcasted": true}));
    assert_will_not_start(tiled.path(), &[], &["is_nzcasted"]);
    let unlabelled = variant("qwen2_static", DESCRIPTION, json!({&up: null}));
    assert_will_not_start(unlabelled.path(), &[], &[&up]);

    let rotated = copy("qwen2_mixed");
    edit_tensors(rotated.path().join("quant_model_weights.safetensors"), |tensors| {
        tensors.insert(format!("{UP}.kronecker_rotation_m"), tensors["model.norm.weight"].clone());
    });
    assert_will_not_start(rotated.path(), &[], &["kronecker_rotation_m"]);

    let edits = [
        ("/format", json!("pack-quantized"), "pack-quantized"),
        ("/config_groups/group_0/weights/type", json!("float"), "weights.type"),
        ("/config_groups/group_0/weights/num_bits", json!(4), "num_bits"),
        ("/config_groups/group_0/weights/strategy", json!("group"), "strategy"),
        ("/config_groups/group_0/input_activations", Value::Null, "group_0"),
    ];
    for (pointer, value, word) in edits {
        let folder = copy("qwen2_compressed");
        edit_json(folder.path().join("config.json"), |config| {
            *config["quantization_config"].pointer_mut(pointer).unwrap() = value;
        });
        assert_will_not_start(folder.path(), &[], &["config.json", word]);
    }
    assert_will_not_start(fixture("qwen2"), &["--quantization", "ascend"], &["not quantized"]);
}

/// The fixture has one KV head, so a scale for each head is also one for each channel.
#[test]
fn cache_scales_are_found_under_each_name_and_checked_in_the_plan() {
    let with_scales = |spelling: &str, count: usize, step: f32| {
        let folder = copy("qwen2_mixed");
        edit_tensors(folder.path().join("quant_model_weights.safetensors"), |tensors| {
            let old: Vec<_> = tensors.extract_if(.., |name, _| name.contains("kv_cache")).collect();
            for (name, old) in old.iter().filter(|(name, _)| name.ends_with("scale")) {
                let (layer, side) =
                    name.trim_end_matches("_proj.kv_cache_scale").rsplit_once('.').unwrap();
                let count = count.min(old.shape[0]);
                let tensor = Tensor {
                    dtype: Dtype::F32,
                    shape: vec![count],
                    bytes: step.to_le_bytes().repeat(count),
                };
                tensors.insert(format!("{layer}.{}", spelling.replace('#', side)), tensor);
            }
        });
        folder
    };
    let int8 = ["--kv-cache-dtype", "int8"];
    let answer =
        |folder: TempDir| bits(&Server::start(folder.path(), &int8), &crate::probe(40, 0, 4));
    let by_channel = answer(with_scales("#_proj.kv_cache_scale", usize::MAX, 0.05));
    assert_eq!(answer(with_scales("fa_#.scale", 1, 0.05)), by_channel);
    assert_ne!(answer(with_scales("fa_#.scale", 1, 0.1)), by_channel);
    assert_fails(jumar("plan", with_scales("fa_#.scale", 1, 0.0).path(), &int8), &["fa_k.scale"]);
}

#[test]
fn an_int8_cache_is_warned_of_where_keys_have_biases_and_no_scales() {
    let warns = |name| {
        let server = Server::start(fixture(name), &["--kv-cache-dtype", "int8"]);
        server.await_log("loaded");
        server.log().contains("may ruin")
    };
    assert_eq!(["qwen2", "qwen2_mixed", "llama"].map(warns), [true, false, false]);
}
