//! Weights as a backend sees them, whatever files they came from.

use std::ops::Range;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Bits, Int4, KvLayer, Matrix, Norm, Parameter, Result};

/// A source of weights. Its tensors are checked, and memory is planned, before any weight is read.
pub trait Checkpoint: Sync {
    /// How `matrix` is stored, after checking all the tensors that belong to it.
    fn encoding(&self, matrix: &Matrix) -> Result<Encoding>;

    /// What `matrix` should be quantized to as it loads, whatever the others are. That is only asked
    /// for where it changes no result, so a backend may ignore it.
    fn preferred_bits(&self, _matrix: &Matrix) -> Option<Bits> {
        None
    }

    /// Checks the tensors of `norm`.
    fn check_norm(&self, norm: &Norm) -> Result<()>;

    /// Checks the tensor of `parameter`.
    fn check_parameter(&self, parameter: &Parameter) -> Result<()>;

    /// Checks the scales and offsets of `matrix`, and reads none of its weights.
    fn check_scales(&self, _matrix: &Matrix) -> Result<()> {
        Ok(())
    }

    /// Fills `out` with the little-endian bytes of `rows`, counted from the first of `matrix`.
    /// Each has only the columns of `matrix`.
    fn read_rows(&self, matrix: &Matrix, rows: Range<usize>, out: &mut [u8]) -> Result<()>;

    /// The fewest rows of `matrix` that are read at full speed. It is many if they are stored as
    /// columns.
    fn rows_per_read(&self, _matrix: &Matrix) -> usize {
        1
    }

    /// The bias and scales of `matrix`.
    fn read_affine(&self, matrix: &Matrix) -> Result<Affine>;

    /// The weights of `norm`.
    fn read_norm(&self, norm: &Norm) -> Result<NormWeights>;

    /// The rows of `parameter`.
    fn read_parameter(&self, parameter: &Parameter) -> Result<Vec<f32>>;

    /// The scales calibrated for an int8 cache of `layer`, if there are any.
    fn read_kv_scales(&self, layer: &KvLayer) -> Result<Option<KvScales>>;

    /// The scales calibrated for int8 attention in the latent layer at `path`, for these of its `heads`.
    fn read_latent_scales(
        &self,
        _path: &str,
        _heads: Range<usize>,
    ) -> Result<Option<LatentScales>> {
        Ok(None)
    }

    /// What the weights suggest about the keys of `layer`, if they can tell.
    fn estimate_keys(&self, _layer: &KvLayer) -> Result<Option<KeySizes>> {
        Ok(None)
    }
}

/// A floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Float {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

/// How a matrix is stored, and with that, the arithmetic of its product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    /// `y = W x + bias`.
    Float(Float),
    /// Int8 weights, and inputs quantized with `a = max |x| / 127` for each row:
    /// `y = (W round(x / a)) * a * scale + bias`.
    Dynamic,
    /// Int8 weights, and inputs quantized as [`StaticInput`] says:
    /// `y = (W (q - zero) + sum_bias) * scale + bias`.
    Static,
    /// Int8 weights and float inputs, with a scale and an offset for every `group` inputs:
    /// `y = ((W - offset) * scale) x + bias`.
    WeightOnly {
        /// Inputs that share a scale. It divides the row's length.
        group: usize,
    },
    /// Four-bit weights.
    Int4(Int4),
    /// Weights in the E4M3 format of FP8 and float inputs, with a scale for every `group` inputs:
    /// `y = (W * scale) x + bias`.
    Fp8 {
        /// Inputs that share a scale. The last group may be short.
        group: usize,
    },
}

/// All of a linear layer but its weight. What its [`Encoding`] does not use is left empty.
#[derive(Clone, Debug, Default)]
pub struct Affine {
    /// One per output; zeros if the layer has none.
    pub bias: Vec<f32>,
    /// One per output, or `[outputs, groups]`.
    pub scale: Vec<f32>,
    /// As `scale`.
    pub offset: Vec<f32>,
    /// One per output, added to the integer sum.
    pub sum_bias: Vec<i32>,
    /// How inputs are quantized.
    pub input: StaticInput,
    /// The group of each input, if four-bit groups are scattered.
    pub group_of: Vec<u32>,
}

/// `q = clamp(round(x / scale + offset), -128, 127)`.
#[derive(Clone, Copy, Debug, Default)]
pub struct StaticInput {
    /// The size of a step.
    pub scale: f32,
    /// Where zero lands.
    pub offset: f32,
    /// Subtracted from `q` in the product. It is 0 where `sum_bias` already undoes the offset.
    pub zero: i32,
}

/// `y = normalised * gain + bias`.
#[derive(Clone, Debug)]
pub struct NormWeights {
    /// One per element.
    pub gain: Vec<f32>,
    /// One per element; zeros if the norm has none.
    pub bias: Vec<f32>,
}

/// Which layers of the KV cache are to have eight bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum KvFormat {
    /// Every layer keeps 16 bits.
    #[default]
    Wide,
    /// The layers that the checkpoint has scales for.
    Calibrated,
    /// Every layer that the backend can keep in int8.
    Int8,
}

/// The steps of int8 latent attention, which has no offsets. The rotary parts keep 16 bits.
#[derive(Clone, Debug)]
pub struct LatentScales {
    /// One for each head's query in the latent's space.
    pub query: Vec<f32>,
    /// That of the cached latents.
    pub latent: f32,
}

/// `cached = clamp(round(x / scale + offset), -128, 127)`, for each channel of each KV head.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the formula covers the fields")]
pub struct KvScales {
    pub key_scale: Vec<f32>,
    pub key_offset: Vec<f32>,
    pub value_scale: Vec<f32>,
    pub value_offset: Vec<f32>,
}

/// The expected size of each channel of a layer's keys before RoPE, up to a factor for each head.
#[derive(Clone, Debug)]
pub struct KeySizes {
    /// The part that is the same for every token, which comes from a bias.
    pub mean: Vec<f32>,
    /// The standard deviation around that.
    pub spread: Vec<f32>,
}

impl Float {
    /// Bytes in an element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Converts little-endian elements of this format.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], one: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bytes)| *out = one(bytes));
        }
        match self {
            // A shift, unlike `bf16::to_f32`, has no branch for NaN and so is vectorised.
            Self::Bf16 => convert(bytes, out, |[a, b]| f32::from_le_bytes([0, 0, a, b])),
            Self::F16 => convert(bytes, out, |pair| f16::from_le_bytes(pair).to_f32()),
            Self::F32 => convert(bytes, out, f32::from_le_bytes),
        }
    }

    /// Rounds `values` to little-endian elements of this format.
    pub fn encode(self, values: &[f32], out: &mut [u8]) {
        fn convert<const N: usize>(values: &[f32], out: &mut [u8], one: impl Fn(f32) -> [u8; N]) {
            out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &x)| *out = one(x));
        }
        match self {
            Self::Bf16 => convert(values, out, |x| bf16::from_f32(x).to_le_bytes()),
            Self::F16 => convert(values, out, |x| f16::from_f32(x).to_le_bytes()),
            Self::F32 => convert(values, out, f32::to_le_bytes),
        }
    }
}

impl Encoding {
    /// Bytes in a weight, as it is read.
    pub fn bytes(self) -> usize {
        match self {
            Self::Float(float) => float.bytes(),
            _ => 1,
        }
    }

    /// The most memory that [`Checkpoint::read_affine`] takes for `matrix`. It reads the scales and
    /// offsets of the whole tensor, and has up to three copies of each in f32.
    pub fn affine_bytes(self, matrix: &Matrix) -> usize {
        let group = match self {
            Self::WeightOnly { group } | Self::Fp8 { group } | Self::Int4(Int4 { group, .. }) => {
                group
            }
            Self::Float(_) | Self::Dynamic | Self::Static => matrix.stored_columns,
        };
        24 * matrix.stored_rows * matrix.stored_columns.div_ceil(group)
    }

    /// The number that a weight of one byte is, before its offset and its scale.
    pub fn value(self, byte: u8) -> f32 {
        match self {
            Self::Fp8 { .. } => f16::from_bits(Self::e4m3_as_f16(byte)).to_f32() * Self::E4M3_UNIT,
            _ => byte.cast_signed().into(),
        }
    }

    /// What the result of [`e4m3_as_f16`](Self::e4m3_as_f16) is to be multiplied by.
    pub const E4M3_UNIT: f32 = 256.0;

    /// The f16 that has the same sign, exponent and fraction. Only the biases of the exponents differ.
    #[inline(always)]
    pub fn e4m3_as_f16(byte: u8) -> u16 {
        (i16::from(byte.cast_signed()) << 7).cast_unsigned() & 0xbf80
    }

    /// The encoding of `matrix`, if this is that of its whole tensor. Groups that its columns cut
    /// through are divided further. `group_of` is the whole tensor's [`Affine::group_of`].
    pub fn part(self, matrix: &Matrix, group_of: &[u32]) -> Self {
        match self {
            Self::WeightOnly { group } if group == matrix.stored_columns => {
                Self::WeightOnly { group: matrix.inputs() }
            }
            Self::WeightOnly { group } => {
                Self::WeightOnly { group: gcd(gcd(group, matrix.columns.start), matrix.inputs()) }
            }
            Self::Int4(int4) => Self::Int4(int4.part(&matrix.columns, group_of).0),
            Self::Fp8 { group } if group >= matrix.stored_columns => {
                Self::Fp8 { group: matrix.inputs() }
            }
            Self::Fp8 { group } => Self::Fp8 { group: gcd(group, matrix.columns.start) },
            other => other,
        }
    }
}

impl Affine {
    /// Sets `reals` to the numbers that a `stored` row of weights stands for, for a device that
    /// multiplies them by float inputs. It returns what the row's bias then gains.
    pub fn decode_row(
        &self,
        encoding: Encoding,
        row: usize,
        stored: &[u8],
        reals: &mut [f32],
    ) -> f32 {
        let group = match encoding {
            Encoding::Float(float) => {
                float.decode(stored, reals);
                return 0.0;
            }
            Encoding::WeightOnly { group } | Encoding::Fp8 { group } => group,
            Encoding::Int4(Int4 { is_scattered: true, .. }) => 1,
            Encoding::Int4(int4) => int4.group,
            Encoding::Dynamic | Encoding::Static => stored.len(),
        };
        for (start, weights) in (0..).step_by(group).zip(stored.chunks(group)) {
            let (scale, offset) = self.step(encoding, row, stored.len(), start);
            let pairs = reals[start..].iter_mut().zip(weights);
            pairs.for_each(|(real, &w)| *real = (encoding.value(w) - offset) * scale);
        }
        match encoding {
            Encoding::Static => {
                self.static_shift(row, Self::sum_of(stored)) as f32 * self.scale[row]
            }
            _ => 0.0,
        }
    }

    /// The scale and the offset of one quantized weight, in a matrix of so many `inputs`.
    pub fn step(&self, encoding: Encoding, row: usize, inputs: usize, column: usize) -> (f32, f32) {
        match encoding {
            Encoding::WeightOnly { group } => {
                let at = (row * inputs + column) / group;
                (self.scale[at], self.offset[at])
            }
            Encoding::Int4(int4) => {
                let at = row * int4.groups + int4.group_of(column, &self.group_of);
                (self.scale[at], self.offset[at])
            }
            Encoding::Fp8 { group } => {
                (self.scale[row * inputs.div_ceil(group) + column / group], 0.0)
            }
            Encoding::Static => (self.scale[row] / self.input.scale, 0.0),
            _ => (self.scale[row], 0.0),
        }
    }

    /// The integer sum of a static layer's row when every input is 0, given the `sum` of its
    /// weights. In most checkpoints `sum_bias` cancels the input's offset, and leaves the bias.
    pub fn static_shift(&self, row: usize, sum: f64) -> f64 {
        let StaticInput { offset, zero, .. } = self.input;
        (f64::from(offset) - f64::from(zero)) * sum + f64::from(self.sum_bias[row])
    }

    /// The sum of a row of int8 weights.
    pub fn sum_of(stored: &[u8]) -> f64 {
        stored.iter().map(|w| i32::from(w.cast_signed())).sum::<i32>().into()
    }

    /// What belongs to `matrix`, if this is all of its tensor's, which is stored as `whole`.
    pub fn part(self, matrix: &Matrix, whole: Encoding) -> Self {
        fn bias<T: Copy + Default>(all: &[T], matrix: &Matrix) -> Vec<T> {
            let own = (0..matrix.outputs()).filter_map(|output| all.get(matrix.stored_row(output)));
            own.map(|&bias| if matrix.columns.start == 0 { bias } else { T::default() }).collect()
        }
        let mut group_of = Vec::new();
        let groups: Vec<usize> = match (whole, whole.part(matrix, &self.group_of)) {
            (Encoding::WeightOnly { group: stored }, Encoding::WeightOnly { group })
            | (Encoding::Fp8 { group: stored }, Encoding::Fp8 { group }) => {
                matrix.columns.clone().step_by(group).map(|column| column / stored).collect()
            }
            (Encoding::Int4(stored), _) => {
                let (own, first) = stored.part(&matrix.columns, &self.group_of);
                if own.is_scattered {
                    let group = |column| (stored.group_of(column, &self.group_of) - first) as u32;
                    group_of = matrix.columns.clone().map(group).collect();
                    (first..first + own.groups).collect()
                } else {
                    matrix.columns.clone().step_by(own.group).map(|at| at / stored.group).collect()
                }
            }
            _ => vec![0],
        };
        let by_group = |all: &[f32]| {
            let rows = all.chunks((all.len() / matrix.stored_rows).max(1));
            let own =
                (0..matrix.outputs()).filter_map(|at| rows.clone().nth(matrix.stored_row(at)));
            own.flat_map(|row| groups.iter().map(|&group| row[group])).collect()
        };
        Self {
            bias: bias(&self.bias, matrix),
            sum_bias: bias(&self.sum_bias, matrix),
            scale: by_group(&self.scale),
            offset: by_group(&self.offset),
            input: self.input,
            group_of,
        }
    }
}

pub(crate) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
