//! A linear layer on the device, as the tensors that its kernel reads.

use std::ops::Range;

use jumar_graph::{Bits, Matrix};

use super::Kernel;
use crate::chip::Family;
use crate::columns::Columns;
use crate::device::{Region, Tensor, Type, part_bytes};
use crate::half::Half;

/// The tensors of a layer. Those that its kernel does not read are empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Weight,
    /// What is added to the result.
    Bias,
    /// What multiplies each output, or each group of weights.
    Scale,
    /// What is added to each integer sum, or to each group of weights.
    Offset,
    /// The step of a static layer's input.
    InputScale,
    InputOffset,
}

pub struct Linear {
    /// The layer, or the same layer of each expert. One of several matrices has their products side
    /// by side.
    pub members: Vec<Vec<Matrix>>,
    pub inputs: Columns,
    /// The layout of one matrix's product.
    pub outputs: Columns,
    pub kernel: Kernel,
    pub half: Half,
    pub is_nz: bool,
    /// Whether any of the bias is not zero, which is known once it has been read.
    pub has_bias: bool,
    /// The type of a static layer's scales.
    static_scale: Type,
    /// Where it lies in the allocation.
    pub(super) start: usize,
}

impl Part {
    pub const ALL: [Self; 6] =
        [Self::Weight, Self::Bias, Self::Scale, Self::Offset, Self::InputScale, Self::InputOffset];
}

impl Linear {
    pub fn new(
        (family, half): (Family, Half),
        members: Vec<Vec<Matrix>>,
        [inputs, outputs]: [Columns; 2],
        kernel: Kernel,
    ) -> Self {
        // An i64 scale is the bits of an f32, in its low half.
        let takes_bits = half == Half::F16 && family != Family::Ascend910;
        let static_scale = if takes_bits { Type::I64 } else { Type::F32 };
        let (is_nz, has_bias, start) = (family.is_nz(), false, 0);
        Self { members, inputs, outputs, kernel, half, is_nz, has_bias, static_scale, start }
    }

    /// The width of its result on the device.
    pub fn width(&self) -> usize {
        self.members[0].len() * self.outputs.padded()
    }

    /// Whether its inputs are quantized by a launch of their own.
    pub fn quantizes_apart(&self) -> bool {
        self.kernel.is_static() || self.kernel == Kernel::Dynamic && !self.is_nz
    }

    /// The room that it takes in the allocation.
    pub fn bytes(&self) -> usize {
        Part::ALL.into_iter().map(|part| self.room(part)).sum()
    }

    /// One member's tensor, given the allocation.
    pub fn tensor(&self, weights: Region, part: Part, member: usize) -> Tensor<'static> {
        let (ty, [rows, columns]) = self.shape(part);
        let region = weights.part(self.span(part, member..member + 1));
        match (part, self.kernel) {
            (Part::Weight, _) => region.tensor(ty, &[rows, columns]).nz(self.is_nz),
            (Part::InputScale | Part::InputOffset, _) => region.tensor(ty, &[1]),
            (Part::Scale | Part::Offset, Kernel::Dynamic | Kernel::WeightOnly { group: 0, .. }) => {
                region.tensor(ty, &[rows * columns])
            }
            _ => region.tensor(ty, &[rows, columns]),
        }
    }

    /// All the memory of one member, given the allocation.
    pub fn regions(&self, weights: Region, member: usize) -> Vec<Region> {
        let spans = Part::ALL.into_iter().map(|part| self.span(part, member..member + 1));
        spans.filter(|span| !span.is_empty()).map(|span| weights.part(span)).collect()
    }

    /// That tensor of every member, one after another.
    pub fn stack(&self, weights: Region, part: Part) -> Tensor<'static> {
        let ((ty, [rows, columns]), count) = (self.shape(part), self.members.len());
        weights.part(self.span(part, 0..count)).tensor(ty, &[count, rows, columns])
    }

    /// The type and the two dimensions of one member's tensor.
    pub(super) fn shape(&self, part: Part) -> (Type, [usize; 2]) {
        let (half, outputs, inputs) = (Type::Half(self.half), self.width(), self.inputs.padded());
        match (part, self.kernel) {
            (Part::Weight, Kernel::Float) => (half, [outputs, inputs]),
            // The kernel takes a word for eight weights, the first in its lowest bits.
            (Part::Weight, Kernel::WeightOnly { bits: Bits::Four, .. }) => {
                (Type::I32, [outputs, inputs / 8])
            }
            (Part::Weight, _) => (Type::I8, [outputs, inputs]),
            (Part::Bias, _) => (half, [1, outputs]),
            (Part::Scale, kernel) if kernel.is_static() => (self.static_scale, [1, outputs]),
            (Part::Offset, kernel) if kernel.is_static() => (Type::I32, [1, outputs]),
            (Part::InputScale, kernel) if kernel.is_static() => (half, [1, 1]),
            (Part::InputOffset, kernel) if kernel.is_static() => (Type::I8, [1, 1]),
            (Part::Scale, Kernel::Dynamic) => (Type::F32, [1, outputs]),
            (Part::Scale, Kernel::WeightOnly { group, .. })
            | (Part::Offset, Kernel::WeightOnly { group, has_offsets: true, .. }) => {
                (half, [outputs, if group == 0 { 1 } else { inputs.div_ceil(group) }])
            }
            _ => (half, [0, 0]),
        }
    }

    /// Where that tensor of some members lies in the allocation.
    pub(super) fn span(&self, part: Part, members: Range<usize>) -> Range<usize> {
        let earlier = Part::ALL.into_iter().take_while(|&other| other != part);
        let start = self.start + earlier.map(|other| self.room(other)).sum::<usize>();
        start + members.start * self.pitch(part)..start + members.end * self.pitch(part)
    }

    /// The bytes from one member's tensor to the next one's.
    fn pitch(&self, part: Part) -> usize {
        let (ty, [rows, columns]) = self.shape(part);
        (ty.bytes() * rows * columns).next_multiple_of(64)
    }

    fn room(&self, part: Part) -> usize {
        match self.pitch(part) {
            0 => 0,
            pitch => part_bytes(self.members.len() * pitch),
        }
    }
}
