//! The settings that an error can be about.

use serde::{Deserialize, Serialize};

/// A setting that an operator may have given under another name than its flag, such as a key of
/// MindIE's file. An error carries this, so that whoever shows it can use the operator's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is named after its flag")]
pub enum Setting {
    Model,
    MaxModelLen,
    MaxNumSeqs,
    MaxNumBatchedTokens,
    BlockSize,
    GpuMemoryUtilization,
    KvCacheMemoryBytes,
    SwapSpace,
    TensorParallelSize,
    PipelineParallelSize,
    DataParallelSize,
    EnableExpertParallel,
    EplbConfig,
    DecodeContextParallelSize,
    PrefillContextParallelSize,
    SpeculativeConfig,
}

impl Setting {
    /// Every setting.
    pub const ALL: [Self; 16] = [
        Self::Model,
        Self::MaxModelLen,
        Self::MaxNumSeqs,
        Self::MaxNumBatchedTokens,
        Self::BlockSize,
        Self::GpuMemoryUtilization,
        Self::KvCacheMemoryBytes,
        Self::SwapSpace,
        Self::TensorParallelSize,
        Self::PipelineParallelSize,
        Self::DataParallelSize,
        Self::EnableExpertParallel,
        Self::EplbConfig,
        Self::DecodeContextParallelSize,
        Self::PrefillContextParallelSize,
        Self::SpeculativeConfig,
    ];

    /// Its flag, with the dashes.
    pub fn flag(self) -> &'static str {
        match self {
            Self::Model => "--model",
            Self::MaxModelLen => "--max-model-len",
            Self::MaxNumSeqs => "--max-num-seqs",
            Self::MaxNumBatchedTokens => "--max-num-batched-tokens",
            Self::BlockSize => "--block-size",
            Self::GpuMemoryUtilization => "--gpu-memory-utilization",
            Self::KvCacheMemoryBytes => "--kv-cache-memory-bytes",
            Self::SwapSpace => "--swap-space",
            Self::TensorParallelSize => "--tensor-parallel-size",
            Self::PipelineParallelSize => "--pipeline-parallel-size",
            Self::DataParallelSize => "--data-parallel-size",
            Self::EnableExpertParallel => "--enable-expert-parallel",
            Self::EplbConfig => "--eplb-config",
            Self::DecodeContextParallelSize => "--decode-context-parallel-size",
            Self::PrefillContextParallelSize => "--prefill-context-parallel-size",
            Self::SpeculativeConfig => "--speculative-config",
        }
    }

    /// The setting whose flag is exactly `flag`.
    pub fn from_flag(flag: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|setting| setting.flag() == flag)
    }
}
