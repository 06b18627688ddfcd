//! What the processes of an MPI job must have in common.

use std::fmt::Debug;

use anyhow::Result;
use jumar_graph::Backend;
use jumar_models::Model;
use jumar_ranks::Facts;

use crate::device::Target;
use crate::settings::Settings;

/// Bytes that stand for a tensor. Reading all of it would have every rank read the whole model.
const SAMPLE: usize = 1024;

/// A name and a value.
pub type Fact = (String, String);

pub fn of_settings(settings: &Settings) -> Facts {
    let (compute, engine) = (&settings.compute, &settings.engine);
    let facts = [
        ("jumar's version", Some(env!("CARGO_PKG_VERSION").into())),
        ("--dtype", Some(shown(compute.dtype))),
        ("--quantization", compute.quantization.map(shown)),
        ("--kv-cache-dtype", Some(shown(compute.kv_cache_dtype))),
        ("--tensor-parallel-size", settings.split.ranks.map(shown)),
        ("--enable-expert-parallel", Some(shown(settings.split.expert_parallel))),
        ("--allow-unencrypted-ranks", Some(shown(settings.split.allow_unencrypted))),
        ("--max-model-len", engine.max_model_len.map(shown)),
        ("--max-num-seqs", Some(shown(engine.max_num_seqs))),
        ("--max-num-batched-tokens", Some(shown(engine.max_num_batched_tokens))),
        ("--block-size", Some(shown(engine.block_size))),
    ];
    facts
        .into_iter()
        .map(|(name, value)| (name.into(), value.unwrap_or("not set".into())))
        .collect()
}

/// Its config and, unless `weights_optional`, the shape and a sample of each tensor.
pub fn of_model(model: &Model, weights_optional: bool) -> Result<Facts> {
    let config = digest(format!("{:?}", model.text).as_bytes());
    let mut facts = Facts::from([("config.json".into(), format!("{} {config}", model.family))]);
    for tensor in model.weights.tensors().iter().filter(|_| !weights_optional) {
        let mut sample = vec![0; tensor.bytes().min(SAMPLE)];
        tensor.read((tensor.bytes() - sample.len()) / 2, &mut sample)?;
        let (name, shape) = (format!("tensor {}", tensor.name), &tensor.shape);
        facts.insert(name, format!("{:?} {shape:?} {}", tensor.dtype, digest(&sample)));
    }
    Ok(facts)
}

/// What a rank has ended up computing with, which equal flags do not settle: a host may lack the
/// instructions, or fall back from its cards. Ranks repeat the small ops and must get the same
/// bits from them, or they might choose different experts.
pub fn of_backend(target: Option<Target>, backend: &dyn Backend) -> Fact {
    let described = backend.describe();
    let without_threads = described.rsplit_once(", ").map_or(&*described, |(kernels, _)| kernels);
    let kind =
        target.map_or(without_threads.into(), |target| target.kind.name(0).replace(":0", ""));
    ("--device or --kernels".into(), kind)
}

fn shown(value: impl Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn digest(bytes: &[u8]) -> String {
    format!("#{}", &blake3::hash(bytes).to_hex()[..12])
}
