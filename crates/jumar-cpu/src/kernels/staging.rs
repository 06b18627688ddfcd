//! Puts the input rows of a product into the form that its weights multiply.

use bytemuck::cast_slice_mut;
use jumar_graph::{Encoding, Float};

use super::nibbles::{self, Preparation, Runs};
use super::panels::{Layout, Packed};
use crate::simd::math::{self, ROTATION};
use crate::simd::{IntDot, LANES, Simd, enter};

/// The form of a staged row. It is padded with zeros, and its last word is its scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    F32,
    Bf16,
    /// Int8 with a scale of its own.
    Dynamic,
    /// Int8 with a scale of its own, after a rotation.
    Rotated,
    /// Int8 with the calibrated scale of a certain matrix.
    Static {
        matrix: usize,
    },
    /// Int8 in the runs of a four-bit matrix.
    Runs(Runs, Option<Preparation>),
}

/// A matrix, by its number in the catalogue, and the form of what it multiplies.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    pub matrix: usize,
    pub form: Form,
}

impl Factor {
    pub fn new<S: Simd>((matrix, layout): (usize, Layout)) -> Self {
        Self { matrix, form: Form::of::<S>(matrix, layout) }
    }
}

impl Form {
    /// What matrix number `matrix`, of this layout, multiplies.
    pub fn of<S: Simd>(matrix: usize, layout: Layout) -> Self {
        match layout.encoding {
            Encoding::Float(Float::Bf16) if S::DOT_BF16 => Self::Bf16,
            Encoding::Float(_) | Encoding::WeightOnly { .. } | Encoding::Fp8 { .. } => Self::F32,
            Encoding::Dynamic if layout.quantized_from.is_some() => Self::Rotated,
            Encoding::Dynamic => Self::Dynamic,
            Encoding::Static => Self::Static { matrix },
            Encoding::Int4(int4) => {
                let blocks = layout.blocks(int4);
                Self::Runs(blocks.runs, blocks.preparation(matrix))
            }
        }
    }

    /// Words in a staged row of `width` inputs. The spare vector holds the scale, and also keeps
    /// rows of a power-of-two width out of the same cache sets.
    pub fn stride<S: Simd>(self, width: usize) -> usize {
        let per_word = match self {
            Self::F32 => 1,
            Self::Bf16 => 2,
            Self::Dynamic | Self::Rotated | Self::Static { .. } => S::INT_DOT.inputs(),
            Self::Runs(runs, _) => return runs.words() + LANES,
        };
        width.next_multiple_of(ROTATION) / per_word + LANES
    }
}

/// Stages one row. `matrices` gives the one that the form names, if it names any.
pub fn stage<'a, S: Simd>(
    s: S,
    form: (Form, &(dyn Fn(usize) -> Packed<'a> + Sync)),
    x: &[f32],
    out: &mut [f32],
    scratch: &mut [f32],
) {
    enter!(s, convert(s, form, x, out, scratch));
}

#[inline(always)]
fn convert<'a, S: Simd>(
    s: S,
    (form, matrices): (Form, impl Fn(usize) -> Packed<'a>),
    x: &[f32],
    out: &mut [f32],
    scratch: &mut [f32],
) {
    let (words, spare) = out.split_at_mut(out.len() - LANES);
    spare[LANES - 1] = match form {
        Form::F32 => {
            pad(x, words);
            1.0
        }
        Form::Bf16 => {
            let (halves, padding) = cast_slice_mut::<f32, u16>(words).split_at_mut(x.len());
            for (half, &x) in halves.iter_mut().zip(x) {
                *half = round_to_bf16(x);
            }
            padding.fill(0);
            1.0
        }
        Form::Rotated => {
            let row = &mut scratch[..x.len().next_multiple_of(ROTATION)];
            let (whole, rest) = x.as_chunks();
            for (out, run) in row.as_chunks_mut().0.iter_mut().zip(whole) {
                *out = math::rotated(s, run);
            }
            if let tail @ [_, ..] = &mut row[x.len() - rest.len()..] {
                pad(rest, tail);
                math::rotate(s, tail);
            }
            let (step, inverse) = math::int8_step(row);
            quantize::<S>(
                row,
                words,
                #[inline(always)]
                |x| x * inverse,
            );
            step
        }
        // These two divide, as the checkpoint's maker did, so that ties fall alike.
        Form::Dynamic => {
            let (row, (step, inverse)) = (padded(x, scratch), math::int8_step(x));
            let divisor = if inverse > 0.0 { step } else { 1.0 };
            quantize::<S>(
                row,
                words,
                #[inline(always)]
                |x| x / divisor,
            );
            step
        }
        Form::Runs(runs, preparation) => nibbles::stage(
            s,
            (runs, preparation),
            |matrix| matrices(matrix).bytes,
            x,
            words,
            scratch,
        ),
        Form::Static { matrix } => {
            let input = matrices(matrix).input;
            quantize::<S>(
                padded(x, scratch),
                words,
                #[inline(always)]
                |x| x / input.scale + input.offset,
            );
            if math::peak(x).is_finite() { 1.0 } else { f32::NAN }
        }
    };
}

/// `x` in whole runs, copied to `scratch` only if it is not so already.
#[inline(always)]
fn padded<'a>(x: &'a [f32], scratch: &'a mut [f32]) -> &'a [f32] {
    let row = &mut scratch[..x.len().next_multiple_of(ROTATION)];
    if row.len() == x.len() {
        return x;
    }
    pad(x, row);
    row
}

#[inline(always)]
fn pad(x: &[f32], out: &mut [f32]) {
    let (copy, padding) = out.split_at_mut(x.len());
    copy.copy_from_slice(x);
    padding.fill(0.0);
}

#[inline(always)]
fn round_to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if x.is_nan() { f32::NAN.to_bits() } else { rounded } >> 16) as u16
}

/// Rounds each `scale(x)` to int8, in the form that [`Simd::dot_int`] takes.
#[inline(always)]
fn quantize<S: Simd>(row: &[f32], words: &mut [f32], scale: impl Fn(f32) -> f32) {
    let round = |x: f32| math::round_to_i8(scale(x));
    if S::INT_DOT != IntDot::Pairs {
        for (byte, &x) in cast_slice_mut::<f32, u8>(words).iter_mut().zip(row) {
            *byte = round(x).cast_unsigned().wrapping_add(S::INT_DOT.excess());
        }
    } else {
        for (short, &x) in cast_slice_mut::<f32, i16>(words).iter_mut().zip(row) {
            *short = round(x).into();
        }
    }
}
