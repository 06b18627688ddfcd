//! Runs an op graph on the CPU. Internal to jumar.
//!
//! A row's result never depends on what else is in the step, or on how many threads there are.
//! Every sum runs along its inputs in order, within one lane of one accumulator, and threads
//! divide outputs, never sums. Attention does divide its keys, but at fixed positions, and it
//! merges the pieces in order.

mod adapters;
mod kernels;
mod lower;
mod machine;
mod memory;
mod sampler;
mod simd;
mod thread_pool;
mod weights;

use std::fmt;

use jumar_graph::conformance::{Case, Subject};
use jumar_graph::{Backend, Bits, Checkpoint, Compiled, Error, Graph, KvFormat, Result};

use crate::machine::Blueprint;
pub use crate::sampler::Sampler;
use crate::simd::{Portable, Simd};

/// The CPU backend.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    /// The instructions to use.
    pub kernels: Kernels,
    /// Threads that run a step, the caller's among them.
    pub threads: usize,
    /// What float linear layers are quantized to while they load.
    pub quantize: Option<Bits>,
    /// Which layers of the KV cache have 8 bits rather than 16.
    pub kv_format: KvFormat,
}

impl Cpu {
    /// The error, as conformance measures it, that rounding can explain with these settings.
    pub fn tolerance(self, subject: Subject) -> f32 {
        use Subject::*;
        match subject {
            Linear | Experts | SigmoidRouting if self.quantize == Some(Bits::Four) => 0.25,
            Embed | Linear | Experts | SigmoidRouting if self.quantize.is_some() => 4e-2,
            // Float inputs are rounded to int8, with a step for each 32 or 64.
            Int4 => 1e-2,
            Embed | Linear | HeadLinear | Experts | SigmoidRouting
                if self.kernels.rounds_inputs() =>
            {
                1e-2
            }
            PagedAttention | WindowAttention | LatentAttention | IndexedAttention
                if self.kv_format != KvFormat::Wide =>
            {
                2e-2
            }
            // Keys and values are kept in 16 bits.
            PagedAttention | WindowAttention | SegmentAttention => 2e-3,
            LatentAttention | IndexedAttention => 2e-3,
            _ => 2e-5,
        }
    }

    /// Runs one small case of each subject on one thread, in a few milliseconds, and says which is
    /// the first to go wrong.
    pub fn check(self) -> Result<()> {
        Subject::ALL.into_iter().try_for_each(|subject| {
            let case = Case::small(subject)?;
            let error = case.run(&Self { threads: 1, ..self })?.error(&case.expected()?);
            if error <= self.tolerance(subject) {
                return Ok(());
            }
            Err(Error::at(format!("{subject:?}"), format!("it is {error} off the reference")))
        })
    }
}

/// A set of kernels. All give the same accuracy, but for those that round inputs to bf16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernels {
    /// As `Avx512Vnni`, but the inputs of a product with bf16 weights are rounded to bf16, as they
    /// are on an accelerator, which doubles its speed.
    Avx512Bf16,
    /// AVX-512 with VNNI.
    Avx512Vnni,
    /// AVX-512 alone.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// As `NeonI8mm`, but with Arm's bf16 products, whose inputs are rounded as for `Avx512Bf16`.
    NeonBf16,
    /// NEON with the matrix product for int8.
    NeonI8mm,
    /// NEON with the dot-product extension.
    Neon,
    /// Plain Rust, for any CPU.
    Portable,
}

/// Work that needs the vector type of a set of kernels.
trait WithSimd {
    type Output;
    fn with<S: Simd>(self, simd: S) -> Self::Output;
}

impl Kernels {
    /// Every set, fastest first.
    pub const ALL: [Self; 8] = [
        Self::Avx512Bf16,
        Self::Avx512Vnni,
        Self::Avx512,
        Self::Avx2,
        Self::NeonBf16,
        Self::NeonI8mm,
        Self::Neon,
        Self::Portable,
    ];

    /// The sets that this CPU can run, fastest first. There is always at least one.
    pub fn available() -> impl Iterator<Item = Self> {
        struct Probe;
        impl WithSimd for Probe {
            type Output = ();
            fn with<S: Simd>(self, _: S) {}
        }
        Self::ALL.into_iter().filter(|kernels| kernels.dispatch(Probe).is_some())
    }

    /// Whether it rounds the inputs of some products to bf16.
    pub fn rounds_inputs(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::NeonBf16)
    }

    fn dispatch<W: WithSimd>(self, work: W) -> Option<W::Output> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => simd::Avx512Bf16::detect().map(|simd| work.with(simd)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => simd::Avx512Vnni::detect().map(|simd| work.with(simd)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => <simd::Avx512>::detect().map(|simd| work.with(simd)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => simd::Avx2::detect().map(|simd| work.with(simd)),
            #[cfg(target_arch = "aarch64")]
            Self::NeonBf16 => simd::NeonBf16::detect().map(|simd| work.with(simd)),
            #[cfg(target_arch = "aarch64")]
            Self::NeonI8mm => simd::NeonI8mm::detect().map(|simd| work.with(simd)),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => <simd::Neon>::detect().map(|simd| work.with(simd)),
            _ => (self == Self::Portable).then(|| work.with(Portable)),
        }
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Avx512Bf16 => "AVX-512 + BF16",
            Self::Avx512Vnni => "AVX-512 + VNNI",
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::NeonBf16 => "NEON + BF16",
            Self::NeonI8mm => "NEON + I8MM",
            Self::Neon => "NEON",
            Self::Portable => "portable",
        })
    }
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        let plural = if self.threads == 1 { "" } else { "s" };
        format!("CPU, {} kernels, {} thread{plural}", self.kernels, self.threads)
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        struct Compile<'a>(Cpu, &'a [Graph], &'a dyn Checkpoint);
        impl WithSimd for Compile<'_> {
            type Output = Result<Box<dyn Compiled>>;
            fn with<S: Simd>(self, simd: S) -> Self::Output {
                Ok(Box::new(Blueprint::new(simd, self.0, self.1, self.2)?))
            }
        }
        let missing = || Error::at("cpu", format!("it cannot run the {} kernels", self.kernels));
        self.kernels.dispatch(Compile(*self, graphs, checkpoint)).ok_or_else(missing)?
    }
}
