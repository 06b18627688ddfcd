//! Checkpoints whose attention msModelSlim has calibrated for int8.

use std::fs;
use std::path::Path;

use jumar_graph::{AttentionBounds, Checkpoint, Mesh, Op, Share};
use jumar_models::{Capacity, Model, Options};
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::memory::{number, plan};
use crate::parity::check;
use crate::support::Server;
use crate::{Tensor, assert_fails, copy, edit_json, edit_tensors, jumar, read_json};

const DESCRIPTION: &str = "quant_model_description.json";
/// The scales of each query head, and of each key and value head, for the fixtures' attention.
pub const STEPS: [f32; 2] = [0.06, 0.04];

/// Gives the first so many `layers` of a float model scales, as msModelSlim's FA3 recipes do. Each
/// query head's is a little larger than that of the one before.
pub fn calibrate(folder: &Path, layers: usize, [query, key]: [f32; 2]) {
    let config = read_json(folder.join("config.json"));
    let count = |key: &str| config[key].as_u64().unwrap() as usize;
    let (kind, kv_heads) = match config.get("kv_lora_rank") {
        Some(_) => ("FAKQuant", 1),
        None => ("FAQuant", count("num_key_value_heads")),
    };
    let queries = (0..count("num_attention_heads")).map(|head| query * (1.0 + head as f32 / 64.0));
    let sides = [("q", queries.collect()), ("k", vec![key; kv_heads]), ("v", vec![key; kv_heads])];

    let (mut description, path) = (json!({"fa_quant_type": kind}), folder.join("fa.safetensors"));
    fs::write(&path, b"\x02\0\0\0\0\0\0\0{}").unwrap();
    edit_tensors(path, |tensors| {
        for (layer, (side, steps)) in (0..layers).flat_map(|it| sides.each_ref().map(|s| (it, s))) {
            let scales = steps.iter().flat_map(|step| step.to_le_bytes()).collect();
            for (part, dtype, bytes) in
                [("scale", Dtype::F32, scales), ("offset", Dtype::I8, vec![0; steps.len()])]
            {
                let name = format!("model.layers.{layer}.self_attn.fa_{side}.{part}");
                description[&name] = "FAQuant".into();
                tensors.insert(name, Tensor { dtype, shape: vec![steps.len(), 1], bytes });
            }
        }
    });
    fs::write(folder.join(DESCRIPTION), description.to_string()).unwrap();
}

pub fn calibrated(name: &str, layers: usize) -> TempDir {
    let folder = copy(name);
    calibrate(folder.path(), layers, STEPS);
    folder
}

/// The tokens that a cache of a fixed size is planned to hold.
pub fn tokens(folder: &TempDir, flags: &[&str]) -> u64 {
    let flags = [&["--kv-cache-memory-bytes", "64MiB"], flags].concat();
    number(&plan(folder.path(), &flags), "kv_cache_tokens")
}

#[test]
fn only_calibrated_layers_get_an_int8_cache_unless_told_otherwise() {
    for name in ["qwen3", "deepseek_v3"] {
        let (float, some, all) = (copy(name), calibrated(name, 1), calibrated(name, 9));
        let [wide, int8] = ["auto", "int8"].map(|it| tokens(&float, &["--kv-cache-dtype", it]));
        assert!((wide + 1..int8).contains(&tokens(&some, &[])), "{name}");
        assert_eq!(tokens(&all, &[]), int8, "{name}");
        assert_eq!(tokens(&some, &["--kv-cache-dtype", "int8"]), int8, "{name}");
        assert_eq!(tokens(&all, &["--kv-cache-dtype", "bfloat16"]), wide, "{name}");
        check(&Server::start(some.path(), &[]), name, (0.25, 0.06));

        // A plan needs only the description, and the scales of FP8 attention are not for int8.
        for file in ["fa", "model"] {
            fs::remove_file(all.path().join(format!("{file}.safetensors"))).unwrap();
        }
        assert_eq!(tokens(&all, &[]), int8, "{name}");
        edit_json(some.path().join(DESCRIPTION), |description| {
            description["model.layers.0.self_attn.quant_type"] = "Q_FP8_DYNAMIC_KV_FP8".into();
        });
        assert_eq!(tokens(&some, &[]), wide, "{name}");
    }
}

#[test]
fn a_rank_reads_the_scales_of_its_own_heads() {
    let folder = calibrated("deepseek_v3", 1);
    let model = Model::open(folder.path(), &Options::default()).unwrap();
    let bounds = AttentionBounds { context: 1, sequences: 1 };
    let graphs = model.graphs(Capacity { tokens: 1, logit_rows: 1, bounds, patches: 0 }).unwrap();
    let share = graphs.all()[0].share(Share { rank: 1, mesh: Mesh::tensor(2) }).unwrap();
    let scales = share.nodes().find_map(|(_, node)| match node.op {
        Op::LatentAttention { attention, .. } => {
            model.read_latent_scales(&node.name, attention.stored_heads()).unwrap()
        }
        _ => None,
    });
    let (scales, own) = (scales.unwrap(), [2.0, 3.0].map(|head| STEPS[0] * (1.0 + head / 64.0)));
    assert_eq!((scales.query, scales.latent), (own.into(), STEPS[1]));
}

#[test]
fn a_damaged_latent_scale_is_refused_in_the_plan() {
    let folder = copy("deepseek_v3");
    calibrate(folder.path(), 1, [0.1, 0.0]);
    assert_fails(jumar("plan", folder.path(), &[]), &["fa_k.scale", "not a positive number"]);
}
