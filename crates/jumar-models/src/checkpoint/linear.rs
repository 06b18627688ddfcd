//! The tensors of one linear layer, in each format that has a byte or more for a weight.

use jumar_graph::{Affine, Encoding, Matrix, Result, StaticInput};
use safetensors::Dtype;

use super::scheme::{Compressed, Label, Scheme};
use super::{NOT_FINITE, Numbers, Tensor, Weights};

/// A layer whose tensors have been found and checked, but not read.
pub struct Linear<'a> {
    pub weight: &'a Tensor,
    pub encoding: Encoding,
    bias: Option<Numbers<'a>>,
    /// It must hold only zeros.
    zero_point: Option<Numbers<'a>>,
    scales: Scales<'a>,
}

enum Scales<'a> {
    None,
    Dynamic {
        scale: Numbers<'a>,
        offset: Option<Numbers<'a>>,
    },
    WeightOnly {
        scale: Numbers<'a>,
        offset: Option<Numbers<'a>>,
    },
    /// msModelSlim has already folded the input's offset and the bias into `sum_bias`.
    Folded {
        input: Numbers<'a>,
        offset: Numbers<'a>,
        scale: &'a Tensor,
        sum_bias: &'a Tensor,
    },
    /// FP8 has one for each block of so many outputs and inputs.
    Blocks {
        scale: Numbers<'a>,
        block: [usize; 2],
    },
    /// compressed-tensors has folded nothing.
    Unfolded {
        input: Numbers<'a>,
        zero: Option<Numbers<'a>>,
        scale: Numbers<'a>,
    },
}

impl<'a> Linear<'a> {
    pub fn find(weights: &'a Weights, matrix: &Matrix) -> Result<Self> {
        let name = |part: &str| format!("{}.{part}", matrix.path);
        let (rows, columns) = (matrix.stored_rows, matrix.stored_columns);
        let weight = weights.need(&name("weight"))?;
        // A convolution's kernel is a row too, once it is flattened.
        if weight.shape.first() != Some(&rows) || weight.elements() != rows * columns {
            let found = &weight.shape;
            let problem =
                format!("has shape {found:?}, but config.json implies [{rows}, {columns}]");
            return Err(weight.error(problem));
        }
        let companion = |part: &str| {
            let lacking = || weight.error(format!("is quantized, but {} is missing", name(part)));
            weights.tensors.get(&name(part)).ok_or_else(lacking)
        };
        let need = |part, count| Numbers::of(companion(part)?, count);
        let optional = |part, count| weights.optional_numbers(&name(part), count);

        let label = label(weights, matrix, weight)?;
        let compressed = matches!(weights.scheme, Scheme::CompressedTensors(_));
        // compressed-tensors may have one scale for the whole weight.
        let row_scales = || match companion("weight_scale")? {
            single if compressed && single.elements() == 1 => Numbers::of(single, 1),
            scales => Numbers::of(scales, rows),
        };
        let (encoding, scales) = match (label, weight.float()) {
            (Label::Float, Some(float)) => (Encoding::Float(float), Scales::None),
            (Label::Float, None) => {
                let problem = format!("is {}, and no file says how it was quantized", weight.dtype);
                return Err(weight.error(problem));
            }
            (Label::Fp8, _) => {
                // Despite its name, it multiplies.
                let inverse = weights.tensors.get(&name("weight_scale_inv"));
                let stored = match (inverse, weights.tensors.get(&name("weight_scale"))) {
                    (None, Some(scales)) => scales,
                    _ => companion("weight_scale_inv")?,
                };
                let block = fp8_block(stored, weights.scheme.fp8().flatten(), [rows, columns])?;
                if stored.is_part() && !rows.is_multiple_of(block[0]) {
                    return Err(stored.error("has blocks that lie across two of the fused layers"));
                }
                let scale = Numbers::of(stored, stored.elements())?;
                (Encoding::Fp8 { group: block[1].min(columns) }, Scales::Blocks { scale, block })
            }
            (Label::W4a8 | Label::W4a16, _) => return Err(weight.error("has four bits")),
            _ if weight.dtype != Dtype::I8 => {
                return Err(weight.error(format!("is {}, but is described as int8", weight.dtype)));
            }
            (Label::Dynamic, _) => {
                let (scale, offset) = (row_scales()?, optional("weight_offset", rows)?);
                (Encoding::Dynamic, Scales::Dynamic { scale, offset })
            }
            (Label::Static, _) if compressed => {
                let (input, zero) = (need("input_scale", 1)?, optional("input_zero_point", 1)?);
                (Encoding::Static, Scales::Unfolded { input, zero, scale: row_scales()? })
            }
            (Label::Static, _) => {
                let (scale, sum_bias) = (companion("deq_scale")?, companion("quant_bias")?);
                super::expect(scale, &[Dtype::F32, Dtype::I64], rows)?;
                super::expect(sum_bias, &[Dtype::I32], rows)?;
                let (input, offset) = (need("input_scale", 1)?, need("input_offset", 1)?);
                (Encoding::Static, Scales::Folded { input, offset, scale, sum_bias })
            }
            (Label::WeightOnly, _) => {
                let stored = companion("weight_scale")?;
                let groups = (stored.elements() / rows).max(1);
                if !columns.is_multiple_of(groups) {
                    return Err(stored.error("does not divide the layer's inputs evenly"));
                }
                let scale = Numbers::of(stored, rows * groups)?;
                let offset = optional("weight_offset", rows * groups)?;
                let group = columns / groups;
                (Encoding::WeightOnly { group }, Scales::WeightOnly { scale, offset })
            }
        };
        let bias = match scales {
            Scales::Folded { .. } => None,
            _ => weights.bias(matrix)?,
        };
        let zero_point = weights.tensors.get(&name("weight_zero_point"));
        let zero_point = zero_point.filter(|_| weight.dtype == Dtype::I8);
        let zero_point = zero_point.map(|it| Numbers::of(it, it.elements())).transpose()?;
        Ok(Self { weight, encoding, bias, zero_point, scales })
    }

    pub fn check_scales(&self, matrix: &Matrix) -> Result<()> {
        match &self.scales {
            // An `Affine` repeats these for each row of a block.
            Scales::Blocks { scale, .. } => scale.finite().map(drop),
            _ => self.read_affine(matrix).map(drop),
        }
    }

    /// Reads all but the weight, and keeps what belongs to `matrix`.
    pub fn read_affine(&self, matrix: &Matrix) -> Result<Affine> {
        let rows = matrix.stored_rows;
        if let Some(zero_point) = &self.zero_point {
            zero_point
                .checked(|zero| zero == 0.0, "a zero point, which int8 weights cannot have")?;
        }
        let or_zeros = |numbers: &Option<Numbers>, count| {
            numbers.as_ref().map_or_else(|| Ok(vec![0.0; count]), Numbers::finite)
        };
        let per_row =
            |scale: &Numbers| Ok(scale.finite()?.into_iter().cycle().take(rows).collect());
        let bias = self.bias.as_ref().map_or_else(|| Ok(vec![0.0; rows]), Numbers::read)?;
        let mut all = Affine { bias, ..Affine::default() };
        match &self.scales {
            Scales::None => {}
            Scales::Dynamic { scale, offset } => {
                if or_zeros(offset, 0)?.iter().any(|&offset| offset != 0.0) {
                    return Err(self.weight.error("has offsets; W8A8 weights must be symmetric"));
                }
                all.scale = per_row(scale)?;
            }
            Scales::Blocks { scale, block } => {
                let (scales, groups) = (scale.finite()?, matrix.stored_columns.div_ceil(block[1]));
                let of_row = |row| &scales[row / block[0] * groups..][..groups];
                all.scale = (0..rows).flat_map(of_row).copied().collect();
            }
            Scales::WeightOnly { scale, offset } => {
                all.scale = scale.finite()?;
                all.offset = or_zeros(offset, all.scale.len())?;
            }
            Scales::Folded { input, offset, scale, sum_bias } => {
                all.input =
                    StaticInput { scale: input.step()?, offset: offset.finite()?[0], zero: 0 };
                all.sum_bias = sum_bias.read_all(i32::from_le_bytes)?;
                all.scale = match scale.dtype {
                    // The low half holds the bits of an f32; it is not a number to convert.
                    Dtype::I64 => {
                        scale.read_all(|v| f32::from_bits(u64::from_le_bytes(v) as u32))?
                    }
                    _ => scale.read_all(f32::from_le_bytes)?,
                };
                if let Some(number) = all.scale.iter().find(|scale| !scale.is_finite()) {
                    return Err(scale.error(format!("has {NOT_FINITE}: {number}")));
                }
            }
            Scales::Unfolded { input, zero, scale } => {
                let (step, zero) = (input.step()?, or_zeros(zero, 1)?[0]);
                all.input = StaticInput { scale: step, offset: zero, zero: zero as i32 };
                all.sum_bias = vec![0; rows];
                all.scale = per_row(scale)?;
                all.scale.iter_mut().for_each(|scale| *scale *= step);
            }
        }
        Ok(all.part(matrix, self.encoding))
    }
}

/// The outputs and the inputs that share each of an FP8 layer's `scales`.
fn fp8_block(
    scales: &Tensor,
    declared: Option<[usize; 2]>,
    [rows, columns]: [usize; 2],
) -> Result<[usize; 2]> {
    // The last block may be short, so the shapes alone do not give its size.
    let shape = |block: [usize; 2]| [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
    let may_be_plain = declared.is_none() || !scales.name.ends_with("_inv");
    match declared {
        Some(block) if scales.shape == shape(block) => Ok(block),
        _ if may_be_plain && scales.elements() == 1 => Ok([rows, columns]),
        _ if may_be_plain && scales.elements() == rows && scales.shape[0] == rows => {
            Ok([1, columns])
        }
        _ => {
            let (found, expected) = (&scales.shape, shape(declared.unwrap_or([1, columns])));
            Err(scales.error(format!("has shape {found:?}, but config.json implies {expected:?}")))
        }
    }
}

fn label(weights: &Weights, matrix: &Matrix, weight: &Tensor) -> Result<Label> {
    Ok(match weights.scheme {
        Scheme::ModelSlim(ref description) => Label::of(description, &weight.stored_name)?,
        _ if weight.dtype == Dtype::F8_E4M3 && weights.scheme.fp8().is_some() => Label::Fp8,
        Scheme::CompressedTensors(Compressed { dynamic, .. }) if weight.dtype == Dtype::I8 => {
            let calibrated = weights.has(&format!("{}.input_scale", matrix.path));
            if dynamic && !calibrated { Label::Dynamic } else { Label::Static }
        }
        _ => Label::Float,
    })
}
