//! The 16-bit type in which a program keeps its values.

use bytemuck::cast_slice_mut;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use jumar_graph::Float;

/// Numbers of either type are held as their bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    F16,
    Bf16,
}

impl Half {
    pub fn float(self) -> Float {
        match self {
            Self::F16 => Float::F16,
            Self::Bf16 => Float::Bf16,
        }
    }

    /// Rounds `values` into `out`, which is as long.
    pub fn encode(self, values: &[f32], out: &mut [u16]) {
        match self {
            Self::F16 => cast_slice_mut::<_, f16>(out).convert_from_f32_slice(values),
            Self::Bf16 => cast_slice_mut::<_, bf16>(out).convert_from_f32_slice(values),
        }
    }

    /// Widens `bits` into `out`, which is as long.
    pub fn decode(self, bits: &[u16], out: &mut [f32]) {
        match self {
            Self::F16 => bytemuck::cast_slice::<_, f16>(bits).convert_to_f32_slice(out),
            Self::Bf16 => Float::Bf16.decode(bytemuck::cast_slice(bits), out),
        }
    }

    pub fn bits(self, value: f32) -> u16 {
        match self {
            Self::F16 => f16::from_f32(value).to_bits(),
            Self::Bf16 => bf16::from_f32(value).to_bits(),
        }
    }

    pub fn value(self, bits: u16) -> f32 {
        match self {
            Self::F16 => f16::from_bits(bits).to_f32(),
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
        }
    }

    /// The largest f16 counts as not finite, because some chips saturate to it when they overflow.
    pub fn are_finite(self, bits: &[u16]) -> bool {
        let limit = if self == Self::F16 { f16::MAX.to_bits() } else { bf16::INFINITY.to_bits() };
        bits.iter().fold(true, |finite, bits| finite & (bits & 0x7fff < limit))
    }
}
