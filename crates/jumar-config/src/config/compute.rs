//! What computes, and in which formats.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Error, Result, bail};
use clap::ValueEnum;
use jumar_graph::Float;

/// The facts that choose a rank's backend.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Compute {
    /// The first rank's device. Without one, `npu_ids` or `visible_npus` choose Ascend cards,
    /// and without those, our own kernels run.
    pub device: Option<Device>,
    /// Where ggml's libraries are, if not on the loader's path.
    pub ggml_path: Option<PathBuf>,
    /// `npuDeviceIds`: for each replica, the card of each rank, counted among the visible ones.
    /// It is empty, or has exactly the shape of the split.
    pub npu_ids: Vec<Vec<usize>>,
    /// `ASCEND_RT_VISIBLE_DEVICES`, by which CANN itself renumbers the cards from 0.
    pub visible_npus: Vec<usize>,
    /// `--chip`: the Ascend chip to plan for in place of the machine's, and its free bytes.
    pub chip: Option<(String, Option<u64>)>,
    /// Threads for all ranks and replicas of this process together.
    pub threads: Option<usize>,
    /// The CPU instructions to use, if not the fastest.
    pub kernels: Option<KernelSet>,
    /// The least precision that products may use.
    pub dtype: Dtype,
    /// How the weights are quantized, or are to be.
    pub quantization: Option<Quantization>,
    /// The format of the KV cache.
    pub kv_cache_dtype: CacheDtype,
}

/// The values of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// The CPU, with jumar's own kernels.
    Cpu,
    /// The CPU, through ggml.
    GgmlCpu,
    /// The Ascend chip of this number, through Huawei's own libraries.
    Ascend(usize),
    /// The Ascend card of this number, through ggml.
    Cann(usize),
    /// The NVIDIA card of this number, through ggml.
    Cuda(usize),
    /// The Vulkan device of this number, through ggml.
    Vulkan(usize),
}

/// The values of `--kernels`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[expect(missing_docs, reason = "clap would print them in --help")]
pub enum KernelSet {
    Avx512,
    Avx512Base,
    Avx2,
    I8mm,
    Neon,
    Portable,
}

/// The values of `--dtype`.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
#[expect(missing_docs, reason = "clap would print them in --help")]
pub enum Dtype {
    #[default]
    Auto,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(alias = "half")]
    Float16,
    #[value(alias = "float")]
    Float32,
}

/// The values of `--quantization`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[expect(missing_docs, reason = "clap would print them in --help")]
pub enum Quantization {
    W8a8,
    W4a8,
    Ascend,
    CompressedTensors,
    #[value(alias = "awq_marlin", alias = "auto_awq")]
    Awq,
    #[value(alias = "gptq_marlin", alias = "auto_gptq")]
    Gptq,
    Fp8,
}

/// The values of `--kv-cache-dtype`.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
#[expect(missing_docs, reason = "clap would print them in --help")]
pub enum CacheDtype {
    #[default]
    Auto,
    #[value(alias = "bfloat16")]
    Float16,
    Int8,
}

impl Compute {
    /// Our own kernels, with the same threads and instructions, at full precision.
    pub fn exact(&self) -> Self {
        Self {
            device: Some(Device::Cpu),
            threads: self.threads,
            kernels: self.kernels,
            dtype: Dtype::Float32,
            kv_cache_dtype: CacheDtype::Float16,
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
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, index) = text.split_once(':').unwrap_or((text, "0"));
        Ok(match (kind, index.parse::<u16>().map(usize::from)) {
            ("cpu", Ok(0)) => Self::Cpu,
            ("ggml-cpu", Ok(0)) => Self::GgmlCpu,
            ("ascend" | "npu", Ok(index)) => Self::Ascend(index),
            ("cann", Ok(index)) => Self::Cann(index),
            ("cuda", Ok(index)) => Self::Cuda(index),
            ("vulkan", Ok(index)) => Self::Vulkan(index),
            _ => bail!("it must be cpu, ascend:N, ggml-cpu, cann:N, cuda:N or vulkan:N"),
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::GgmlCpu => f.write_str("ggml-cpu"),
            Self::Ascend(index) => write!(f, "ascend:{index}"),
            Self::Cann(index) => write!(f, "cann:{index}"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Vulkan(index) => write!(f, "vulkan:{index}"),
        }
    }
}
