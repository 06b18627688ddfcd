//! One rank's backend.

use anyhow::{Context, Result, bail, ensure};
use jumar_cpu::{Cpu, Kernels};
use jumar_graph::Backend;
use jumar_models::Model;

use crate::settings::{CacheDtype, Compute, Device, Dtype, KernelSet, Quantization};

/// Where a rank stands among those of this process.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub replica: usize,
    /// Its number within the replica.
    pub rank: usize,
    /// The ranks that each replica has in this process.
    pub ranks: usize,
    /// Its share of the threads.
    pub threads: usize,
}

impl Place {
    /// That of the only rank.
    pub fn alone(compute: &Compute) -> Self {
        Self { replica: 0, rank: 0, ranks: 1, threads: compute.threads() }
    }
}

/// The backend of the rank at `place`. A plan that does not fit calls this several times.
pub fn backend(compute: &Compute, place: Place, model: &Model) -> Result<Box<dyn Backend>> {
    let index = place.replica * place.ranks + place.rank;
    match compute.device.unwrap_or(Device::Cpu) {
        Device::Cpu => {}
        device => bail!("--device: {device} is not supported for rank {index}, only cpu"),
    }
    ensure!(compute.ggml_path.is_none(), "--ggml-path: it is not supported");
    Ok(Box::new(own_kernels(compute, place, model)?))
}

fn own_kernels(compute: &Compute, place: Place, model: &Model) -> Result<Cpu> {
    let quantize = match compute.quantization {
        None => false,
        _ if model.weights.is_quantized() => false,
        Some(Quantization::W8a8) => true,
        Some(Quantization::Ascend | Quantization::CompressedTensors) => bail!(
            "--quantization: this checkpoint is not quantized; leave the flag out, or give \
             w8a8 to quantize it as it loads"
        ),
    };
    let may_round = matches!(compute.dtype, Dtype::Auto | Dtype::Bfloat16);
    let named = |kernels: Kernels| match compute.kernels {
        None => true,
        Some(KernelSet::Avx512) => matches!(kernels, Kernels::Avx512 | Kernels::Avx512Bf16),
        Some(KernelSet::Avx2) => kernels == Kernels::Avx2,
        Some(KernelSet::Neon) => kernels == Kernels::Neon,
        Some(KernelSet::Portable) => kernels == Kernels::Portable,
    };
    let sound = |kernels: &Kernels| {
        let warn =
            |wrong: &_| tracing::warn!("not using the {kernels} kernels: {wrong:?} is wrong");
        kernels.first_wrong().inspect(warn).is_none()
    };
    let kernels = Kernels::available()
        .filter(|&kernels| named(kernels) && (may_round || !kernels.rounds_inputs()))
        .find(sound)
        .context("--kernels: this CPU cannot run those")?;
    let int8_cache = compute.kv_cache_dtype == CacheDtype::Int8;
    Ok(Cpu { kernels, threads: place.threads, quantize, int8_cache })
}
