//! One rank's backend.

mod chosen;
mod placement;
pub mod probe;
pub mod proof;
mod target;

use anyhow::{Context, Result, bail, ensure};
use jumar_config::{CacheDtype, Compute, Dtype, KernelSet, Quantization};
use jumar_cpu::{Cpu, Kernels};
use jumar_ggml::Kind;
use jumar_graph::{Backend, Bits, KvFormat};
use jumar_models::Model;

pub use self::chosen::Chosen;
pub use self::placement::{Placement, threads};
pub use self::target::{Driver, Target};

/// The backend of the rank at `placement`. A plan that does not fit calls this several times.
pub fn backend(compute: &Compute, placement: Placement, model: &Model) -> Result<Box<dyn Backend>> {
    choose(compute, placement, model).map(Chosen::into_backend)
}

/// The backend of the rank at `placement`, for a caller that needs to know which kind it is.
pub fn choose(compute: &Compute, placement: Placement, model: &Model) -> Result<Chosen> {
    Ok(match Target::of(compute, placement)? {
        Some(target) => {
            proof::prove(target.for_model(compute, model)?, model, placement.share)?.open(None)?
        }
        None => {
            let (quantize, kv_format) = (quantizes(compute, model)?, kv_format(compute, model));
            Chosen::Cpu(own_kernels(compute, placement, quantize, kv_format)?)
        }
    })
}

/// What `--device` would call the first rank's device.
pub fn name(compute: &Compute) -> String {
    first(compute).map_or("cpu".into(), |target| target.name())
}

/// Whether the model runs anywhere but on the host's CPU.
pub fn is_accelerated(compute: &Compute) -> bool {
    first(compute).is_some_and(|target| target.driver != Driver::Ggml(Kind::Cpu))
}

/// The set of our own kernels that will run if it passes its check. On a device there is none.
pub fn likely_kernels(compute: &Compute) -> Option<Kernels> {
    allowed_kernels(compute).next().filter(|_| first(compute).is_none())
}

/// Whatever is wrong with the settings, [`backend`] reports.
fn first(compute: &Compute) -> Option<Target> {
    Target::of(compute, Placement::alone(compute)).ok().flatten()
}

/// What float weights are quantized to as they load.
pub fn quantizes(compute: &Compute, model: &Model) -> Result<Option<Bits>> {
    Ok(match compute.quantization {
        None => None,
        _ if model.weights.is_quantized() => None,
        Some(Quantization::W8a8) => Some(Bits::Eight),
        Some(Quantization::W4a8) => Some(Bits::Four),
        Some(_) => bail!(
            "--quantization: this checkpoint is not quantized; leave the flag out, or give \
             w8a8 or w4a8 to quantize it as it loads"
        ),
    })
}

/// Which layers of the KV cache are to have eight bits.
fn kv_format(compute: &Compute, model: &Model) -> KvFormat {
    match compute.kv_cache_dtype {
        CacheDtype::Auto if model.weights.wants_int8_cache() => KvFormat::Calibrated,
        CacheDtype::Int8 => KvFormat::Int8,
        _ => KvFormat::Wide,
    }
}

/// The sets of kernels that this CPU has and the settings allow, fastest first.
fn allowed_kernels(compute: &Compute) -> impl Iterator<Item = Kernels> {
    let may_round = matches!(compute.dtype, Dtype::Auto | Dtype::Bfloat16);
    let named = move |kernels: Kernels| match compute.kernels {
        None => true,
        Some(KernelSet::Avx512) => {
            matches!(kernels, Kernels::Avx512 | Kernels::Avx512Vnni | Kernels::Avx512Bf16)
        }
        Some(KernelSet::Avx512Base) => kernels == Kernels::Avx512,
        Some(KernelSet::Avx2) => kernels == Kernels::Avx2,
        Some(KernelSet::I8mm) => matches!(kernels, Kernels::NeonI8mm | Kernels::NeonBf16),
        Some(KernelSet::Neon) => kernels == Kernels::Neon,
        Some(KernelSet::Portable) => kernels == Kernels::Portable,
    };
    Kernels::available()
        .filter(move |&kernels| named(kernels) && (may_round || !kernels.rounds_inputs()))
}

fn own_kernels(
    compute: &Compute,
    placement: Placement,
    quantize: Option<Bits>,
    kv_format: KvFormat,
) -> Result<Cpu> {
    let candidates: Vec<_> = allowed_kernels(compute)
        .map(|kernels| Cpu { kernels, threads: placement.threads, quantize, kv_format })
        .collect();
    ensure!(!candidates.is_empty(), "--kernels: this CPU cannot run those");
    let sound = |cpu: &Cpu| {
        let warn = |error: &_| tracing::warn!("not using the {} kernels: {error}", cpu.kernels);
        cpu.check().inspect_err(warn).is_ok()
    };
    let chosen = candidates.into_iter().find(sound);
    chosen.context("--kernels: every set that it allows failed the check against the reference")
}
