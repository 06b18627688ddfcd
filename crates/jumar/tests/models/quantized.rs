//! W8A8 folders: those that other tools wrote, and those that `jumar quantize` writes.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::memory::plan;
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

/// The mean KL divergence in a report.
pub fn divergence(report: &str) -> f64 {
    let (_, figures) = report.split_once("mean KL divergence").unwrap();
    figures.split_whitespace().next().unwrap().parse().unwrap()
}

/// A copy of a fixture, with each element multiplied by `factor(tensor, row, column)`.
pub fn rescaled(model: &str, factor: impl Fn(&str, usize, usize) -> f32) -> TempDir {
    let folder = copy(model);
    edit_tensors(folder.path().join("model.safetensors"), |tensors| {
        for (name, tensor) in tensors {
            let width: usize = tensor.shape[1..].iter().product();
            tensor.change(|values| {
                for (at, value) in values.iter_mut().enumerate() {
                    *value *= factor(name, at / width, at % width);
                }
            });
        }
    });
    folder
}

#[test]
fn what_quantize_writes_is_served_with_no_flag() {
    for name in
        ["llama", "qwen2", "qwen2_yarn", "qwen3_moe", "qwen3_vl", "idefics3", "gemma3", "qwen3_5"]
    {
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

/// Makes a float matrix int8, and returns its scales.
fn round_rows(weight: &mut Tensor) -> Tensor {
    let (width, mut integers, mut scales) = (weight.shape[1], Vec::new(), Vec::new());
    weight.change(|values| {
        for row in values.chunks(width) {
            let scale = row.iter().fold(0f32, |peak, x| peak.max(x.abs())) / 127.0;
            integers.extend(row.iter().map(|x| ((x / scale).round() as i8).cast_unsigned()));
            scales.push(scale);
        }
    });
    (weight.dtype, weight.bytes) = (Dtype::I8, integers);
    vector(Dtype::F32, scales.into_iter().map(f32::to_le_bytes))
}

fn vector(dtype: Dtype, elements: impl IntoIterator<Item = [u8; 4]>) -> Tensor {
    let bytes = Vec::from_iter(elements.into_iter().flatten());
    Tensor { dtype, shape: vec![bytes.len() / 4], bytes }
}

/// Turns what `jumar quantize` wrote into msModelSlim's layout. As in its recipes for these families,
/// attention is static and the rest dynamic. Unlike them, it has `kv_b_proj` in int8 too.
fn as_modelslim(folder: &Path) {
    const INPUT: (f32, i32) = (0.045, 5);
    let mut description = json!({"version": "1.0.0"});
    edit_tensors(folder.join("model.safetensors"), |tensors| {
        let layers = tensors.keys().filter_map(|name| name.strip_suffix(".weight"));
        for layer in Vec::from_iter(layers.map(String::from)) {
            let name = |part: &str| format!("{layer}.{part}");
            if layer.ends_with("kv_b_proj") {
                let scales = round_rows(tensors.get_mut(&name("weight")).unwrap());
                tensors.insert(name("weight_scale"), scales);
            }
            let Some(mut scales) = tensors.get(&name("weight_scale")).cloned() else { continue };
            let is_static = layer.contains("self_attn") && !tensors.contains_key(&name("bias"));
            description[name("weight")] = if is_static { "W8A8" } else { "W8A8_DYNAMIC" }.into();
            if is_static {
                let (weight, mut steps) = (&tensors[&name("weight")], Vec::new());
                scales.change(|scales| steps.extend(scales.iter().map(|it| it * INPUT.0)));
                let sum = |row: &[u8]| row.iter().map(|w| i32::from(w.cast_signed())).sum::<i32>();
                let sums = weight.bytes.chunks(weight.shape[1]).map(|row| -INPUT.1 * sum(row));
                let parts = [
                    ("quant_bias", vector(Dtype::I32, sums.map(i32::to_le_bytes))),
                    ("deq_scale", vector(Dtype::F32, steps.into_iter().map(f32::to_le_bytes))),
                    ("input_scale", vector(Dtype::F32, [INPUT.0.to_le_bytes()])),
                    ("input_offset", vector(Dtype::F32, [(INPUT.1 as f32).to_le_bytes()])),
                ];
                tensors.extend(parts.map(|(part, tensor)| (name(part), tensor)));
            }
        }
    });
    fs::write(folder.join(DESCRIPTION), description.to_string()).unwrap();
    edit_json(folder.join("config.json"), |config| config["quantization_config"] = Value::Null);
}

/// The limits are those of `tools/parity` for int8, where rounding may change an expert or a key.
#[test]
fn the_newer_mixtures_are_quantized_and_served_in_both_formats() {
    for name in ["qwen3_next", "qwen3_vl_moe", "deepseek_v3", "glm_moe_dsa", "minimax_m2"] {
        let out = TempDir::new().unwrap();
        let flags = ["--out", out.path().to_str().unwrap(), "--skip-accuracy"];
        printed(jumar("quantize", fixture(name), &flags));
        edit_tensors(out.path().join("model.safetensors"), |tensors| {
            let floats =
                ["gate", "in_proj_ba", "shared_expert_gate", "kv_b_proj", "weights_proj", "wk"];
            for (name, tensor) in tensors {
                let is_int8 = tensor.dtype == Dtype::I8;
                assert!(
                    !is_int8 || !floats.iter().any(|it| name.ends_with(&format!(".{it}.weight")))
                );
                assert!(
                    is_int8 || !name.ends_with("model.layers.0.self_attn.o_proj.weight"),
                    "{name}"
                );
            }
        });
        parity::check(&Server::start(out.path(), &[]), name, (1.4, 0.25));
        as_modelslim(out.path());
        parity::check(
            &Server::start(out.path(), &["--tensor-parallel-size", "2"]),
            name,
            (1.4, 0.25),
        );
    }
}

#[test]
fn what_a_release_wrote_still_opens() {
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/released");
    for folder in ["quantize-0.1", "quantize-smoothed"] {
        parity::check(&Server::start(released.join(folder), &[]), "qwen2_yarn", (0.5, 0.1));
    }
}

/// Quantizes the model in `folder` whatever it loses. Gives the report and the layers left float.
fn quantize_anyway(folder: &Path) -> (String, Vec<Value>) {
    let out = TempDir::new().unwrap();
    let flags = ["--out", out.path().to_str().unwrap(), "--max-perplexity-increase", "1000"];
    let report = printed(jumar("quantize", folder, &flags));
    let config = read_json(out.path().join("config.json"));
    (report, config["quantization_config"]["ignore"].as_array().unwrap().clone())
}

#[test]
fn quantize_smooths_away_large_channels() {
    let even = divergence(&quantize_anyway(&fixture("qwen3")).0);
    let cases: [(&[&str], &[&str]); 2] = [
        (&["input_layernorm", "up_proj"], &["q_proj", "k_proj", "v_proj", "down_proj"]),
        (&["v_proj", "post_attention_layernorm"], &["o_proj", "gate_proj", "up_proj"]),
    ];
    for (makers, readers) in cases {
        // One channel in each head's width grows, and the columns that read it shrink as much.
        let uneven = rescaled("qwen3", |name, row, column| {
            let is = |layers: &[&str]| layers.iter().any(|layer| name.contains(layer));
            let (grows, shrinks) = (row % 32 == 5 && is(makers), column % 32 == 5 && is(readers));
            32f32.powi(i32::from(grows) - i32::from(shrinks))
        });
        let (report, float) = quantize_anyway(uneven.path());
        assert!(divergence(&report) < 4.0 * even, "{makers:?}: {report} against {even}");
        assert_eq!(float, ["lm_head"]);
    }
}

#[test]
fn quantize_leaves_an_mlp_with_massive_activations_in_float() {
    // One neuron of layer 1 is then huge, but only for the few tokens that open its gate.
    let massive = copy("qwen2");
    edit_tensors(massive.path().join("model.safetensors"), |tensors| {
        for (layer, factor) in [("gate", 64.0), ("up", 8.0)] {
            let weight =
                tensors.get_mut(&format!("model.layers.1.mlp.{layer}_proj.weight")).unwrap();
            let width = weight.shape[1];
            weight.change(|values| values[..width].iter_mut().for_each(|w| *w *= factor));
        }
    });
    let mlp = ["down", "gate", "up"].map(|layer| format!(r"re:.*\.layers\.1\.mlp\.{layer}_proj$"));
    assert_eq!(quantize_anyway(massive.path()).1[1..], mlp);
}

#[test]
fn a_folder_that_loses_too_much_is_written_only_if_the_user_insists() {
    // Attention this sharp turns on the smallest error.
    let brittle = rescaled("qwen3", |name, _, _| if name.contains("q_norm") { 64.0 } else { 1.0 });
    let parent = TempDir::new().unwrap();
    let out = parent.path().join("out");
    let flags = ["--out", out.to_str().unwrap(), "--skip-accuracy"];
    let words = ["nothing was written", "the limit is 2%", "--max-perplexity-increase"];
    assert_fails(jumar("quantize", brittle.path(), &flags[..2]), &words);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);

    assert!(divergence(&quantize_anyway(brittle.path()).0) > 0.02);
    printed(jumar("quantize", brittle.path(), &flags));
    let ignored = &read_json(out.join("config.json"))["quantization_config"]["ignore"];
    assert!(ignored[1].as_str().unwrap().ends_with("down_proj$"), "{ignored}");
}

/// Sends `signal` to a run that has begun to write its weights. Gives the folder that it wrote into.
fn interrupted(signal: &str) -> TempDir {
    let attempt = |_| {
        let parent = TempDir::new().unwrap();
        let (out, mut command) = (parent.path().join("out"), crate::support::jumar());
        command.arg("quantize").arg(fixture("qwen3")).arg("--out").arg(&out);
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        let has_weights = |entry: fs::DirEntry| entry.path().join("model.safetensors").exists();
        while !fs::read_dir(parent.path()).unwrap().flatten().any(has_weights) {
            assert!(child.try_wait().unwrap().is_none() || out.exists());
            std::thread::sleep(Duration::from_millis(1));
        }
        let kill = format!("kill -{signal} {}", child.id());
        Command::new("sh").args(["-c", &kill]).status().unwrap();
        // On a busy machine, the run may finish before the signal comes.
        (!child.wait().unwrap().success() && !out.exists()).then_some(parent)
    };
    (0..10).find_map(attempt).expect("no run was interrupted")
}

#[test]
fn an_interrupted_quantize_leaves_nothing() {
    for signal in ["INT", "TERM", "HUP"] {
        assert_eq!(fs::read_dir(interrupted(signal).path()).unwrap().count(), 0, "{signal}");
    }
}

#[test]
fn what_a_killed_quantize_leaves_is_not_a_model() {
    let parent = interrupted("KILL");
    let left = fs::read_dir(parent.path()).unwrap().next().unwrap().unwrap().path();
    assert_will_not_start(left, &[], &["config.json"]);
}

/// A limit on the size of files stands in for a full disk.
#[test]
fn a_quantize_that_cannot_write_leaves_nothing() {
    let (parent, mut shell) = (TempDir::new().unwrap(), Command::new("sh"));
    shell.args(["-c", r#"ulimit -f 64 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_jumar")]);
    shell.arg("quantize").arg(fixture("qwen3")).args(["--skip-accuracy", "--out"]);
    assert_fails(shell.arg(parent.path().join("out")).output().unwrap(), &["File too large"]);
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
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
    for label in ["W4A4_DYNAMIC", "W8A8SC", "W8A8_MXFP8", "WFP8AFP8_DYNAMIC"] {
        let folder = variant("qwen2_static", DESCRIPTION, json!({&up: label}));
        assert_will_not_start(folder.path(), &[], &[DESCRIPTION, label]);
    }
    let by_rank = copy("qwen2");
    std::fs::create_dir(by_rank.path().join("part0-of-2")).unwrap();
    assert_will_not_start(by_rank.path(), &[], &["W8A8SC", "W8A8S folder"]);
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
        ("/format", json!("nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        ("/config_groups/group_0/weights/type", json!("ternary"), "weights.type"),
        ("/config_groups/group_0/weights/num_bits", json!(2), "num_bits"),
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

/// What `jumar doctor` measures for an int8 cache.
fn int8_cache_divergence(folder: &Path) -> f64 {
    divergence(&printed(jumar("doctor", folder, &["--kv-cache-dtype", "int8", "--threads", "1"])))
}

/// Channels 3 and 19 of a head of 32, which RoPE turns into each other.
fn is_outlier(channel: usize) -> bool {
    channel % 16 == 3
}

#[test]
fn an_int8_cache_holds_keys_whose_norm_has_outliers() {
    // Queries shrink as much as keys grow, so in exact arithmetic the model is the same.
    let uneven = rescaled("qwen3", |name, row, _| match name {
        _ if !is_outlier(row) => 1.0,
        _ if name.ends_with("k_norm.weight") => 64.0,
        _ if name.ends_with("q_norm.weight") => 1.0 / 64.0,
        _ => 1.0,
    });
    let (even, uneven) =
        (int8_cache_divergence(&fixture("qwen3")), int8_cache_divergence(uneven.path()));
    assert!(uneven <= 1.2 * even && even < 2e-3, "{uneven} against {even}");
}

#[test]
fn an_int8_cache_keeps_a_layer_with_huge_key_biases_at_16_bits() {
    let biased = copy("qwen2");
    edit_tensors(biased.path().join("model.safetensors"), |tensors| {
        let bias = tensors.get_mut("model.layers.0.self_attn.k_proj.bias").unwrap();
        // The last channel turns most slowly, and is where Qwen2 keeps them.
        bias.change(|values| values[values.len() - 1] = 600.0);
    });
    let (even, uneven) =
        (int8_cache_divergence(&fixture("qwen2")), int8_cache_divergence(biased.path()));
    assert!(uneven <= 2.0 * even && even < 2e-3, "{uneven} against {even}");

    let tokens = |folder: &Path, dtype| {
        let flags = ["--kv-cache-memory-bytes", "16MiB", "--kv-cache-dtype", dtype];
        plan(folder, &flags)["kv_cache_tokens"].as_u64().unwrap()
    };
    let (wide, narrow) = (tokens(biased.path(), "auto"), tokens(&fixture("qwen2"), "int8"));
    assert!((wide + 1..narrow).contains(&tokens(biased.path(), "int8")));
}

/// A copy of a fixture, with each tensor under the name that `rename` gives it.
fn renamed(model: &str, file: &str, rename: impl Fn(&str) -> String) -> TempDir {
    let folder = copy(model);
    edit_tensors(folder.path().join(file), |tensors| {
        *tensors = std::mem::take(tensors).into_iter().map(|(n, t)| (rename(&n), t)).collect();
    });
    folder
}

#[test]
fn tensors_are_found_under_any_prefix() {
    type Rename = fn(&str) -> String;
    let cases: [(&str, Rename); 7] = [
        ("qwen3", |name| format!("_orig_mod.{name}")),
        ("qwen3_moe", |name| name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")),
        ("qwen2", |name| name.replacen("model.", "", 1)),
        ("qwen2_5_vl", |name| format!("module.thinker.{name}")),
        ("qwen2_5_vl", |name| {
            name.replacen("model.", "llm.", 1).replacen("visual.", "llm.vit.", 1)
        }),
        ("qwen3_vl", |name| format!("base_model.model.{name}")),
        ("idefics3", |name| format!("policy.{name}")),
    ];
    for (model, rename) in cases {
        let request = parity::cases(model).pop().unwrap();
        let answer = |folder: &Path| bits(&Server::start(folder, &[]), &request["request"]);
        let folder = renamed(model, "model.safetensors", rename);
        assert_eq!(answer(folder.path()), answer(&fixture(model)), "{model}");
    }

    let wrap = |name: &str| format!("module.{name}");
    let described = renamed("qwen2_mixed", "quant_model_weights.safetensors", wrap);
    edit_json(described.path().join(DESCRIPTION), |labels| {
        *labels = labels.as_object().unwrap().iter().map(|(n, l)| (wrap(n), l.clone())).collect();
    });
    let answer = |folder: &Path| bits(&Server::start(folder, &[]), &crate::probe(20, 0, 4));
    assert_eq!(answer(described.path()), answer(&fixture("qwen2_mixed")));
}

#[test]
fn a_choice_of_prefixes_is_listed() {
    let folder = renamed("qwen3", "model.safetensors", |name| format!("student.{name}"));
    edit_tensors(folder.path().join("model.safetensors"), |tensors| {
        let twins = tensors.clone().into_iter().map(|(n, t)| (n.replace("student", "teacher"), t));
        tensors.extend(twins);
    });
    assert_will_not_start(folder.path(), &[], &["student.model.", "teacher.model."]);
}
