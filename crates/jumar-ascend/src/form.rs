//! The forms of call that a chip may get wrong, each of which has a plainer one to fall back on.

use std::fmt;

use jumar_graph::conformance::Subject;
use serde::{Deserialize, Serialize};

use crate::chip::Family;

/// A way to run something that the backend can do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    /// A float product that adds its bias itself.
    FusedBias,
    /// A gate and its activation as one kernel, after one product.
    SwiGlu,
    /// Paged attention with several queries for a sequence, under a mask.
    Chunks,
    /// Attention over an int8 cache with calibrated scales.
    Int8Cache,
    /// Int8 products with a calibrated scale.
    StaticInt8,
    /// Int8 products with a scale for each token.
    DynamicInt8,
    /// Products of int8 weights and float inputs.
    WeightOnlyInt8,
    /// Products of four-bit weights and float inputs.
    Int4,
    /// A residual in f32, beside values in bf16.
    WideResidual,
    /// A float product that adds its result to such a residual.
    Accumulation,
    /// One product for many experts of a layer.
    GroupedExperts,
    /// Saving the recurrent states of all sequences with one kernel.
    ScatterStates,
    /// Finding the likeliest tokens on the device.
    TopK,
    /// Sums across ranks on the devices.
    Hccl,
}

impl Form {
    /// The forms that may be at fault when a trial of `subject` fails, the likeliest first.
    pub fn behind(subject: Subject) -> &'static [Self] {
        match subject {
            Subject::Linear => &[
                Self::FusedBias,
                Self::SwiGlu,
                Self::Accumulation,
                Self::WideResidual,
                Self::Int4,
                Self::DynamicInt8,
            ],
            Subject::Elementwise => &[Self::WideResidual],
            Subject::Int4 => &[Self::Int4, Self::WeightOnlyInt8, Self::DynamicInt8, Self::SwiGlu],
            Subject::StaticInt8 => &[Self::StaticInt8, Self::SwiGlu],
            Subject::DynamicInt8 => &[Self::DynamicInt8, Self::SwiGlu],
            Subject::WeightOnlyInt8 | Subject::Fp8 => &[Self::WeightOnlyInt8, Self::SwiGlu],
            Subject::PagedAttention | Subject::WindowAttention => &[Self::Chunks, Self::Int8Cache],
            Subject::LatentAttention => &[Self::Int8Cache],
            Subject::GatedDelta => &[Self::ScatterStates],
            Subject::Experts | Subject::SigmoidRouting => &[
                Self::GroupedExperts,
                Self::FusedBias,
                Self::SwiGlu,
                Self::Int4,
                Self::DynamicInt8,
            ],
            Subject::Sample => &[Self::TopK],
            _ => &[],
        }
    }

    /// Whether chips of this family have it.
    pub fn exists_on(self, family: Family) -> bool {
        match self {
            Self::Chunks | Self::WeightOnlyInt8 => family != Family::Ascend910,
            Self::Int4
            | Self::Int8Cache
            | Self::WideResidual
            | Self::Accumulation
            | Self::GroupedExperts
            | Self::ScatterStates => family == Family::Ascend910B,
            _ => true,
        }
    }
}

/// Says what is done in its place.
impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::FusedBias => "biases are added after their products",
            Self::SwiGlu => "gates run without the SwiGLU kernel",
            Self::Chunks => "each token of a prompt attends as a decode does, which is slow",
            Self::Int8Cache => "the KV cache has 16 bits",
            Self::StaticInt8 => "static W8A8 layers run at 16 bits",
            Self::DynamicInt8 => "dynamic W8A8 layers run at 16 bits",
            Self::WeightOnlyInt8 => "int8 weights with float inputs run at 16 bits",
            Self::Int4 => "four-bit layers run at 8 bits",
            Self::WideResidual => "the residual is rounded to bf16 in each layer",
            Self::Accumulation => "products are added to the residual by calls of their own",
            Self::GroupedExperts => "each expert runs as a product of its own",
            Self::ScatterStates => "recurrent states are saved by plain copies",
            Self::TopK => "whole rows of logits are copied to the host",
            Self::Hccl => "ranks add up their results through host memory",
        })
    }
}
