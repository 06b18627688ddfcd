//! The flags that choose a backend and its formats.

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use jumar_cpu::{Cpu, Kernels};
use jumar_graph::Float;
use jumar_models::Model;

use super::values::count;
use crate::process;

/// What computes, and in which formats.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Compute")]
pub struct Compute {
    /// Where to run
    #[arg(long, value_enum, default_value_t)]
    device: Device,
    /// Threads for the kernels [default: every CPU that this process may use]
    #[arg(long, value_parser = count(1024))]
    threads: Option<usize>,
    /// The CPU instructions to use [default: the fastest]
    #[arg(long, value_enum)]
    kernels: Option<KernelSet>,
    /// The least precision that products may use; float16 and float32 keep their inputs in f32
    #[arg(long, value_enum, default_value_t)]
    dtype: Dtype,
    /// w8a8 quantizes a float model as it loads; W8A8 checkpoints need no flag
    #[arg(long, short, value_enum)]
    quantization: Option<Quantization>,
    /// The format of the KV cache; auto is f16
    #[arg(long, value_enum, default_value_t)]
    kv_cache_dtype: CacheDtype,
    /// Log the time, GB/s and GFLOP/s of each op whenever the engine runs out of work
    #[arg(long)]
    pub profile: bool,
    /// Only 1 is supported
    #[arg(long, hide = true)]
    tensor_parallel_size: Option<usize>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Device {
    #[default]
    #[value(alias = "auto")]
    Cpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum KernelSet {
    Avx512,
    Avx2,
    Neon,
    Portable,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Dtype {
    #[default]
    Auto,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(alias = "half")]
    Float16,
    #[value(alias = "float")]
    Float32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Quantization {
    W8a8,
    Ascend,
    CompressedTensors,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum CacheDtype {
    #[default]
    #[value(alias = "float16")]
    Auto,
    Int8,
}

impl Compute {
    /// The same threads and instructions, at full precision.
    pub fn exact(&self) -> Self {
        Self {
            threads: self.threads,
            kernels: self.kernels,
            dtype: Dtype::Float32,
            ..Self::default()
        }
    }

    /// What f32 weights are kept as, if a flag says.
    pub fn float(&self) -> Option<Float> {
        match self.dtype {
            Dtype::Auto => None,
            Dtype::Bfloat16 => Some(Float::Bf16),
            Dtype::Float16 => Some(Float::F16),
            Dtype::Float32 => Some(Float::F32),
        }
    }

    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(process::cpus)
    }

    pub fn backend(&self, model: &Model) -> Result<Cpu> {
        let (Device::Cpu, ranks) = (self.device, self.tensor_parallel_size.unwrap_or(1));
        ensure!(ranks == 1, "--tensor-parallel-size: {ranks} is not supported, only 1");
        let quantize = match self.quantization {
            None => false,
            _ if model.weights.is_quantized() => false,
            Some(Quantization::W8a8) => true,
            Some(Quantization::Ascend | Quantization::CompressedTensors) => bail!(
                "--quantization: this checkpoint is not quantized; leave the flag out, or give \
                 w8a8 to quantize it as it loads"
            ),
        };
        let may_round = matches!(self.dtype, Dtype::Auto | Dtype::Bfloat16);
        let named = |kernels: Kernels| match self.kernels {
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
        let int8_cache = self.kv_cache_dtype == CacheDtype::Int8;
        Ok(Cpu { kernels, threads: self.threads(), quantize, int8_cache })
    }
}
