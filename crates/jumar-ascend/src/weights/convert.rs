//! Turns the rows of a checkpoint's matrix into what a kernel reads.

use jumar_graph::{Affine, Bits, Checkpoint, Encoding, Error, Float, Matrix, Result, StaticInput};

use super::{Kernel, Linear};
use crate::half::Half;

/// The input of a [`Kernel::Rescaled`], whose rows have been brought to between -1 and 1.
const UNIT_ROWS: StaticInput = StaticInput { scale: 1.0 / 127.0, offset: 0.0, zero: 0 };

pub struct Converter<'a> {
    matrix: &'a Matrix,
    pub encoding: Encoding,
    affine: Affine,
    kernel: Kernel,
    half: Half,
    reals: Vec<f32>,
    halves: Vec<u16>,
    integers: Vec<u8>,
}

/// What goes with one row of weights.
pub struct RowTerms<'a> {
    pub bias: &'a mut f32,
    /// One, or one for each group, or none for a float kernel.
    pub scale: &'a mut [f32],
    /// As `scale`. It is f64 so that it can hold any i32.
    pub offset: &'a mut [f64],
}

impl<'a> Converter<'a> {
    pub fn new(checkpoint: &dyn Checkpoint, matrix: &'a Matrix, linear: &Linear) -> Result<Self> {
        let width = matrix.inputs();
        let converter = Self {
            matrix,
            encoding: checkpoint.encoding(matrix)?,
            affine: checkpoint.read_affine(matrix)?,
            kernel: linear.kernel,
            half: linear.half,
            reals: vec![0.0; width],
            halves: vec![0; width],
            integers: vec![0; width],
        };
        if linear.kernel == Kernel::Static && !converter.input().0.is_normal() {
            return Err(Error::at(&matrix.path, "its input_scale is outside the range of f16"));
        }
        Ok(converter)
    }

    /// The scale and the offset of a static layer's input, rounded as the device holds them.
    pub fn input(&self) -> (f32, i8) {
        let input = if self.kernel == Kernel::Rescaled { UNIT_ROWS } else { self.affine.input };
        (self.half.value(self.half.bits(input.scale)), input.offset.round_ties_even() as i8)
    }

    /// The elements of one row, from those that are `stored`.
    pub fn row<'b>(
        &'b mut self,
        row: usize,
        stored: &'b [u8],
        terms: RowTerms,
    ) -> Result<&'b [u8]> {
        let affine = &self.affine;
        let unit = if self.kernel == Kernel::Rescaled { self.input().0 } else { 1.0 };
        *terms.bias = affine.bias[row];
        match (self.kernel, self.encoding) {
            (Kernel::Float, Encoding::Float(float)) if float == self.half.float() => {}
            (kernel, encoding) if !kernel.keeps(encoding) => {
                *terms.bias += affine.decode_row(encoding, row, stored, &mut self.reals);
                let (bits, group, float) = match kernel {
                    Kernel::Float => return self.narrow(),
                    Kernel::WeightOnly { bits, group, .. } => (bits, group, self.half.float()),
                    _ => (Bits::Eight, 0, Float::F32),
                };
                let size = if group == 0 { self.reals.len() } else { group };
                let groups = self.reals.chunks(size).zip(self.integers.chunks_mut(size));
                for (scale, (reals, integers)) in terms.scale.iter_mut().zip(groups) {
                    *scale = bits.round(reals, float, integers).scale * unit;
                }
                return Ok(&self.integers);
            }
            (Kernel::Static, _) => {
                // The terms are worked out again for the input's scale and offset as they were
                // rounded. If rounding changed neither, they are the checkpoint's own.
                let ((scale, offset), sum) = (self.input(), Affine::sum_of(stored));
                let growth = f64::from(scale) / f64::from(affine.input.scale);
                terms.scale[0] = (f64::from(affine.scale[row]) * growth) as f32;
                terms.offset[0] = affine.static_shift(row, sum) / growth - f64::from(offset) * sum;
            }
            (Kernel::WeightOnly { .. }, _) => {
                let groups = row * terms.scale.len()..(row + 1) * terms.scale.len();
                terms.scale.copy_from_slice(&affine.scale[groups.clone()]);
                // The kernel adds its offset, where the checkpoint's is subtracted.
                let offsets = terms.offset.iter_mut().zip(&affine.offset[groups]);
                offsets.for_each(|(out, &offset)| *out = -f64::from(offset));
            }
            _ => terms.scale[0] = affine.scale[row] * unit,
        }
        Ok(stored)
    }

    fn narrow(&mut self) -> Result<&[u8]> {
        self.half.encode(&self.reals, &mut self.halves);
        if self.half.check(&self.halves).is_err() && self.reals.iter().all(|x| x.is_finite()) {
            return Err(Error::at(&self.matrix.path, "a weight is too large for f16"));
        }
        Ok(bytemuck::cast_slice(&self.halves))
    }
}
