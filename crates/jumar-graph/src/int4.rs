//! Four-bit weights: which of a row's inputs share a scale.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Bits;
use crate::checkpoint::gcd;

/// Weights from -8 to 7 with a scale for each group of inputs: `y = ((W - offset) * scale) x + bias`.
///
/// They are read a byte each, so that a backend need not know how any file packs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Int4 {
    /// The most inputs in a group.
    pub group: usize,
    /// The groups in a row.
    pub groups: usize,
    /// Whether [`Affine::group_of`](crate::Affine::group_of) gives each input's group. If not,
    /// groups are consecutive, and only the last may be short.
    pub is_scattered: bool,
    /// Whether offsets may be other than 0. They are whole numbers from -8 to 8.
    pub has_offsets: bool,
    /// Whether inputs are first quantized as for [`Encoding::Dynamic`](crate::Encoding::Dynamic).
    pub per_token: bool,
}

impl Int4 {
    /// Consecutive groups in rows of so many `inputs`, with no offsets and with float inputs.
    pub fn new(group: usize, inputs: usize) -> Self {
        let (group, groups) = (group.min(inputs), inputs.div_ceil(group));
        Self { group, groups, is_scattered: false, has_offsets: false, per_token: false }
    }

    /// The group of an input.
    pub fn group_of(self, column: usize, scattered: &[u32]) -> usize {
        if self.is_scattered { scattered[column] as usize } else { column / self.group }
    }

    /// The groups of some of the columns, and the number here of the first of them.
    pub(crate) fn part(self, columns: &Range<usize>, scattered: &[u32]) -> (Self, usize) {
        let first = columns.start / self.group;
        let is_inside = (columns.end - 1) / self.group == first;
        // Groups that are cut stay consecutive as smaller ones, if kernels take that size.
        let size = if is_inside { self.group } else { gcd(self.group, columns.start) };
        if !self.is_scattered && (size == self.group || size.is_multiple_of(Bits::GROUP)) {
            let Self { group, groups, .. } = Self::new(size, columns.len());
            return (Self { group, groups, ..self }, first);
        }
        let mut sizes = vec![0; self.groups];
        columns.clone().for_each(|column| sizes[self.group_of(column, scattered)] += 1);
        let first = sizes.iter().position(|&size| size > 0).unwrap_or(0);
        let last = sizes.iter().rposition(|&size| size > 0).unwrap_or(0);
        let group = sizes.into_iter().max().unwrap_or(1);
        (Self { group, groups: last + 1 - first, is_scattered: true, ..self }, first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Affine, Encoding, Matrix, View};

    #[test]
    fn a_rank_that_cuts_a_group_in_half_keeps_consecutive_groups() {
        let matrix = Matrix {
            path: "down_proj".into(),
            rows: 0..1,
            stored_rows: 1,
            columns: 192..384,
            stored_columns: 768,
            needs_bias: false,
            view: View::Stored,
        };
        let whole = Encoding::Int4(Int4::new(128, 768));
        assert_eq!(whole.part(&matrix, &[]), Encoding::Int4(Int4::new(64, 192)));
        let all = Affine { scale: vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0], ..Affine::default() };
        assert_eq!(all.part(&matrix, whole).scale, [1.0, 2.0, 2.0]);
    }
}
