//! Reads rows of a matrix, in whatever encoding, as one of ggml's types.
//!
//! ggml has no product of int8 by int8 with a checkpoint's own scales. Its Q8_0, Q4_0 and Q4_1 have
//! a scale for each 32 weights, so they can hold a checkpoint's integers as they are, and each
//! device then treats the inputs in its own way.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use jumar_graph::{Affine, Bits, Checkpoint, Encoding, Error, Float, Matrix, Result, StaticInput};

use crate::net::Type;

pub struct Reader<'a> {
    checkpoint: &'a dyn Checkpoint,
    matrix: &'a Matrix,
    encoding: Encoding,
    affine: Affine,
    stored: Vec<u8>,
    reals: Vec<f32>,
    halves: Vec<f16>,
}

/// Whether the quantized type `ty` has enough bits for weights in `encoding`, or for floats that
/// are `asked` to be quantized.
pub fn holds(ty: Type, encoding: Encoding, asked: Option<Bits>) -> bool {
    match encoding {
        _ if ty == Type::Q8 => true,
        Encoding::Float(_) => asked == Some(Bits::Four),
        Encoding::Int4(int4) => fills_blocks(encoding) && (ty != Type::Q4 || !int4.has_offsets),
        _ => false,
    }
}

/// Whether each block is of integers that have one scale.
fn fills_blocks(encoding: Encoding) -> bool {
    match encoding {
        Encoding::Float(_) | Encoding::Fp8 { .. } => false,
        Encoding::Int4(int4) => !int4.is_scattered && int4.group.is_multiple_of(Type::BLOCK),
        Encoding::WeightOnly { group } => group.is_multiple_of(Type::BLOCK),
        Encoding::Dynamic | Encoding::Static => true,
    }
}

impl<'a> Reader<'a> {
    pub fn new(checkpoint: &'a dyn Checkpoint, matrix: &'a Matrix) -> Result<Self> {
        let (encoding, affine) = (checkpoint.encoding(matrix)?, checkpoint.read_affine(matrix)?);
        let (reals, halves) = (vec![0.0; matrix.inputs()], vec![f16::ZERO; matrix.inputs()]);
        Ok(Self { checkpoint, matrix, encoding, affine, stored: Vec::new(), reals, halves })
    }

    /// Fills `out` with `rows`. Each row must be read once.
    pub fn read(&mut self, rows: Range<usize>, ty: Type, out: &mut [u8]) -> Result<()> {
        if matches!(self.encoding, Encoding::Float(float) if Type::from(float) == ty) {
            return self.checkpoint.read_rows(self.matrix, rows, out);
        }
        let (inputs, mut stored) = (self.matrix.inputs(), std::mem::take(&mut self.stored));
        stored.resize(rows.len() * inputs * self.encoding.bytes(), 0);
        self.checkpoint.read_rows(self.matrix, rows.clone(), &mut stored)?;
        let pairs =
            stored.chunks(inputs * self.encoding.bytes()).zip(out.chunks_mut(ty.bytes(inputs)));
        for (row, (stored, out)) in rows.zip(pairs) {
            let shift = self.affine.decode_row(self.encoding, row, stored, &mut self.reals);
            self.affine.bias[row] += shift;
            match ty {
                Type::Q4 | Type::Q4Offset | Type::Q8 => self.write_blocks(ty, row, stored, out),
                Type::F16 => self.write_f16(out)?,
                Type::Bf16 => Float::Bf16.encode(&self.reals, out),
                Type::F32 | Type::I32 => Float::F32.encode(&self.reals, out),
            }
        }
        self.stored = stored;
        Ok(())
    }

    /// The range that its inputs are clipped to, if it is a static layer.
    pub fn clip(&self) -> Option<[f32; 2]> {
        let StaticInput { scale, offset, .. } = self.affine.input;
        (self.encoding == Encoding::Static)
            .then(|| [-128.0, 127.0].map(|end| (end - offset) * scale))
    }

    /// What to add to the product, once all rows have been read.
    pub fn into_bias(self) -> Vec<f32> {
        self.affine.bias
    }

    fn write_blocks(&self, ty: Type, row: usize, stored: &[u8], out: &mut [u8]) {
        let (encoding, mut integers) = (self.encoding, [0; Type::BLOCK]);
        let blocks = out.chunks_mut(ty.bytes(Type::BLOCK));
        for (start, out) in (0..).step_by(Type::BLOCK).zip(blocks) {
            let step = fills_blocks(encoding)
                .then(|| self.affine.step(encoding, row, stored.len(), start));
            let (scale, offset) = match step {
                // Less their offset, only four-bit weights still fit in a byte.
                Some(step) if step.1 == 0.0 || matches!(encoding, Encoding::Int4(_)) => {
                    integers.copy_from_slice(&stored[start..start + Type::BLOCK]);
                    step
                }
                _ => {
                    let bits = if ty == Type::Q8 { Bits::Eight } else { Bits::Four };
                    let reals = &self.reals[start..start + Type::BLOCK];
                    (bits.round(reals, Float::F16, &mut integers).scale, 0.0)
                }
            };
            if ty == Type::Q8 {
                let (head, values) = out.split_at_mut(2);
                Float::F16.encode(&[scale], head);
                values.copy_from_slice(&integers.map(|w| w.wrapping_add_signed(-offset as i8)));
                continue;
            }
            // Only Q4_1 has room for the second number. A byte has a weight of each half of a block.
            let (head, values) = out.split_at_mut(out.len() - Type::BLOCK / 2);
            Float::F16.encode(&[scale, -(8.0 + offset) * scale], head);
            let (low, high) = integers.split_at(Type::BLOCK / 2);
            for (value, (low, high)) in values.iter_mut().zip(low.iter().zip(high)) {
                *value = low.wrapping_add(8) | high.wrapping_add(8) << 4;
            }
        }
    }

    fn write_f16(&mut self, out: &mut [u8]) -> Result<()> {
        self.halves.convert_from_f32_slice(&self.reals);
        if self.halves.iter().fold(false, |any, half| any | half.is_infinite()) {
            let problem = "a weight is too large for f16; --dtype float32 would hold it";
            return Err(Error::at(&self.matrix.path, problem));
        }
        out.copy_from_slice(bytemuck::cast_slice(&self.halves));
        Ok(())
    }
}
