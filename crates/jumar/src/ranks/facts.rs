//! What the processes of a job must have in common.

use std::fmt::Debug;

use anyhow::Result;
use jumar_config::Config;
use jumar_graph::Setting;
use jumar_models::{Drafter, Model};
use jumar_ranks::Fingerprint;

use crate::device::Chosen;

/// Bytes that stand for a tensor. Reading all of it would have every rank read the whole model.
const SAMPLE: usize = 1024;

/// A name and a value.
pub type Fact = (String, String);

pub fn of_config(config: &Config) -> Fingerprint {
    let (compute, engine) = (&config.compute, &config.engine);
    let facts = [
        ("jumar's version", Some(env!("CARGO_PKG_VERSION").into())),
        ("--dtype", Some(shown(compute.dtype))),
        ("--quantization", compute.quantization.map(shown)),
        ("--kv-cache-dtype", Some(shown(compute.kv_cache_dtype))),
        (Setting::TensorParallelSize.flag(), config.parallel.ranks.map(shown)),
        (Setting::PipelineParallelSize.flag(), Some(shown(config.parallel.partition.stages()))),
        (Setting::EnableExpertParallel.flag(), Some(shown(config.parallel.expert_parallel))),
        // Each rank places its own experts. The mesh comes from rank 0.
        (
            Setting::EplbConfig.flag(),
            Some(digest(shown(&config.parallel.splits.balancing).as_bytes())),
        ),
        ("--allow-unencrypted-ranks", Some(shown(config.parallel.allow_unencrypted))),
        (Setting::MaxModelLen.flag(), engine.max_model_len.map(shown)),
        (Setting::MaxNumSeqs.flag(), Some(shown(engine.max_num_seqs))),
        (Setting::MaxNumBatchedTokens.flag(), Some(shown(engine.max_num_batched_tokens))),
        (Setting::BlockSize.flag(), Some(shown(engine.block_size))),
        (Setting::SpeculativeConfig.flag(), engine.speculation.map(shown)),
    ];
    facts
        .into_iter()
        .map(|(name, value)| (name.into(), value.unwrap_or("not set".into())))
        .collect()
}

/// Its config and, unless `weights_optional`, the shape and a sample of each tensor.
pub fn of_model(model: &Model, weights_optional: bool) -> Result<Fingerprint> {
    let drafter = model.drafter.as_ref().map(Drafter::config);
    let config = digest(format!("{:?}{drafter:?}", model.text).as_bytes());
    let mut facts =
        Fingerprint::from([("config.json".into(), format!("{} {config}", model.family))]);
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
pub fn of_backend(backend: &Chosen) -> Fact {
    let kind = match backend {
        Chosen::Cpu(cpu) => format!("the CPU's {} kernels", cpu.kernels),
        Chosen::Ggml(ggml) => format!("ggml's {} backend", shown(ggml.device.kind)),
        Chosen::Ascend(ascend) => format!("an {:?}", ascend.chip.family),
    };
    ("--device or --kernels".into(), kind)
}

fn shown(value: impl Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn digest(bytes: &[u8]) -> String {
    format!("#{}", &blake3::hash(bytes).to_hex()[..12])
}
