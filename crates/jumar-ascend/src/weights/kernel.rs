//! Which kernel multiplies by a matrix: the one with the smallest weights that the chip has.

use jumar_graph::{Bits, Encoding, Int4, Matrix};

use crate::backend::Ascend;
use crate::chip::Family;
use crate::columns::Columns;
use crate::form::Form;

/// The weight-only kernel takes no wider matrix than this.
const WEIGHT_ONLY_WIDTH: usize = 65_535;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Quantized weights that the chip has no kernel for are widened to this too.
    Float,
    Static,
    Dynamic,
    /// Dynamic W8A8 on the first 910, which has only the static kernel. Each row is divided by its
    /// largest magnitude before that, and the result is multiplied by the same.
    Rescaled,
    /// A `group` of 0 is a whole row.
    WeightOnly {
        bits: Bits,
        group: usize,
        has_offsets: bool,
    },
}

impl Kernel {
    /// The kernel for `matrix`, which is stored as `encoding` and reads rows laid out as `inputs`.
    /// `asked` is what floats are to be quantized to.
    pub fn choose(
        backend: &Ascend,
        (matrix, inputs): (&Matrix, Columns),
        encoding: Encoding,
        asked: Option<Bits>,
    ) -> Self {
        let width = matrix.inputs();
        let weight_only = |bits, group: usize, has_offsets| {
            let group = if group >= width { 0 } else { group };
            let keeps_groups = group.is_multiple_of(32) && inputs == Columns::plain(width);
            // Two matrices may be stacked.
            let widest = inputs.padded().max(2 * Columns::plain(matrix.outputs()).padded());
            let form = if bits == Bits::Four { Form::Int4 } else { Form::WeightOnlyInt8 };
            (backend.uses(form) && (group == 0 || keeps_groups) && widest <= WEIGHT_ONLY_WIDTH)
                .then_some(Self::WeightOnly { bits, group, has_offsets })
        };
        let rounded_again =
            weight_only(Bits::Eight, 128, false).or_else(|| weight_only(Bits::Eight, width, false));
        let dynamic = backend.uses(Form::DynamicInt8).then_some(match backend.chip.family {
            Family::Ascend910 => Self::Rescaled,
            _ => Self::Dynamic,
        });
        let kernel = match encoding {
            Encoding::Float(_) => asked.and_then(|bits| match bits {
                Bits::Four => weight_only(bits, Bits::GROUP, false).or(dynamic),
                Bits::Eight => dynamic,
            }),
            Encoding::Static => backend.uses(Form::StaticInt8).then_some(Self::Static),
            Encoding::Dynamic => dynamic,
            Encoding::WeightOnly { group } => weight_only(Bits::Eight, group, true),
            Encoding::Int4(Int4 { is_scattered: true, .. }) | Encoding::Fp8 { .. } => rounded_again,
            Encoding::Int4(Int4 { group, groups, has_offsets, per_token, .. }) => {
                weight_only(Bits::Four, group, has_offsets)
                    .or(dynamic.filter(|_| groups == 1 && per_token && !has_offsets))
                    .or(weight_only(Bits::Eight, group, has_offsets))
                    .or(rounded_again)
            }
        };
        kernel.unwrap_or(Self::Float)
    }

    /// Whether its product is that of static W8A8.
    pub fn is_static(self) -> bool {
        matches!(self, Self::Static | Self::Rescaled)
    }

    /// Whether it takes the integers of `encoding` as they are.
    pub fn keeps(self, encoding: Encoding) -> bool {
        match (self, encoding) {
            (Self::Float, _) | (_, Encoding::Float(_) | Encoding::Fp8 { .. }) => false,
            (Self::WeightOnly { group, .. }, Encoding::Int4(int4)) => {
                !int4.is_scattered && (group == int4.group || int4.groups == 1)
            }
            _ => true,
        }
    }

    /// What a plan says of layers that it runs, unless they run as a user would expect.
    pub fn note(self, encoding: Encoding, asked: Option<Bits>) -> Option<&'static str> {
        Some(match (self, encoding, asked) {
            (Self::Float, Encoding::Float(_), None) => return None,
            (Self::Float, ..) => "quantized layers run at 16 bits, as it has no kernel for them",
            (Self::WeightOnly { bits: Bits::Four, .. }, ..) => {
                "four-bit layers run at 4 bits, with float inputs"
            }
            (_, Encoding::Fp8 { .. }, _) => "FP8 layers are rounded to int8",
            (_, Encoding::Int4(_), _) if !self.keeps(encoding) => {
                "four-bit layers are rounded to int8, as no kernel takes their groups"
            }
            (_, Encoding::Int4(_), _) | (_, Encoding::Float(_), Some(Bits::Four)) => {
                "four-bit layers run at 8 bits"
            }
            _ => return None,
        })
    }
}
