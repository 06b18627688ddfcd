//! Quantizing float weights: which matrices get how many bits, and plain rounding to even levels.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::{Float, Graph, Matrix, Op};

/// The scales that are tried for a four-bit group, as shares of one that clips nothing.
const SHRINKAGE: [f32; 6] = [1.0, 0.96, 0.92, 0.88, 0.84, 0.8];
/// Adding and subtracting this rounds a small number to a whole one, with no call to libm.
const ROUNDER: f32 = 12_582_912.0;

/// What float weights can be quantized to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "they are numbers")]
pub enum Bits {
    Eight,
    Four,
}

/// How a group of weights was rounded.
#[derive(Clone, Copy, Debug)]
pub struct Rounded {
    /// What multiplies the integers. It is NaN if a weight was not finite.
    pub scale: f32,
    /// The sum of the squared errors.
    pub error: f32,
}

impl Bits {
    /// Four-bit weights that share a scale. It is the smallest group that kernels commonly take.
    pub const GROUP: usize = 32;

    /// Rounds a `group` of weights to signed bytes of so many bits, under a scale that `float` holds.
    pub fn round(self, group: &[f32], float: Float, integers: &mut [u8]) -> Rounded {
        let ([least, most], tries) = match self {
            Self::Eight => ([-127.0, 127.0], &SHRINKAGE[..1]),
            Self::Four => ([-8.0, 7.0], &SHRINKAGE[..]),
        };
        let whole = |x: f32, scale: f32| (x / scale).clamp(least, most) + ROUNDER - ROUNDER;
        let reach = group.iter().fold(0f32, |reach, x| reach.max((x / least).max(x / most)));
        let attempt = |shrinkage: &f32| {
            // Never 0, even as an f16.
            let (mut scale, mut stored) = ([(reach * shrinkage).max(1e-7)], [0; 4]);
            float.encode(&scale, &mut stored);
            float.decode(&stored, &mut scale);
            // Several sums let the compiler use vectors.
            let ([scale], mut sums) = (scale, [0.0; 8]);
            for run in group.chunks(sums.len()) {
                let errors = run.iter().map(|&x| x - whole(x, scale) * scale);
                sums.iter_mut().zip(errors).for_each(|(sum, error)| *sum += error * error);
            }
            Rounded { scale, error: sums.iter().sum() }
        };
        let best = tries.iter().map(attempt).min_by(|a, b| a.error.total_cmp(&b.error));
        let Rounded { scale, error } = best.expect("there is a try");
        for (integer, &x) in integers.iter_mut().zip(group) {
            *integer = (whole(x, scale) as i8).cast_unsigned();
        }
        Rounded { scale: if error.is_nan() { f32::NAN } else { scale }, error }
    }

    /// What each float matrix is quantized to, given what is `asked` for it. The
    /// [`Graph::float_matrices`] stay as they are, and at eight bits, so do tables that are only
    /// looked up.
    ///
    /// At four, tables and the head get eight: rounding the head alone to four costs as much as
    /// rounding all the layers. Towers get eight too, because they multiply many rows and gain no
    /// speed.
    pub fn of_matrices(
        graphs: &[Graph],
        asked: impl Fn(&Matrix) -> Option<Self>,
    ) -> HashMap<&Matrix, Self> {
        let mut widths = HashMap::new();
        for graph in graphs {
            let is_tower =
                graph.nodes().any(|(_, node)| matches!(node.op, Op::SegmentAttention { .. }));
            for (_, node) in graph.nodes() {
                let (is_table, is_head) = (matches!(node.op, Op::Embed { .. }), node.stage > 0);
                for matrix in node.op.matrices() {
                    match asked(matrix) {
                        None => {}
                        Some(Self::Eight) if is_table => {}
                        _ if is_table || is_head || is_tower => {
                            _ = widths.insert(matrix, Self::Eight);
                        }
                        Some(bits) => _ = widths.entry(matrix).or_insert(bits),
                    }
                }
            }
        }
        graphs.iter().flat_map(Graph::float_matrices).for_each(|matrix| _ = widths.remove(matrix));
        widths
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_bits_clip_a_weight_if_the_others_gain_more() {
        let (mut group, mut integers) = ([0.8; 32], [0; 32]);
        (group[0], group[1]) = (7.0, -6.4);
        let Rounded { scale, .. } = Bits::Four.round(&group, Float::F32, &mut integers);
        assert_eq!((scale, &integers[..3]), (0.88, &[7, 249, 1][..]));
    }

    #[test]
    fn zeros_stay_zeros_and_a_weight_that_is_not_finite_is_not_hidden() {
        for bits in [Bits::Four, Bits::Eight] {
            let mut integers = [1; 3];
            assert_eq!(bits.round(&[0.0; 3], Float::F16, &mut integers).error, 0.0);
            assert_eq!(integers, [0; 3]);
            for weight in [f32::NAN, f32::INFINITY] {
                assert!(bits.round(&[1.0, weight, 0.0], Float::F16, &mut integers).scale.is_nan());
            }
        }
    }
}
