//! Quantizing float weights: which matrices get how many bits, and plain rounding to even levels.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::{Float, Graph, Matrix, Op};

/// The positive scales that are tried for a four-bit group, as shares of one that clips nothing.
const POSITIVE_TRIES: [f32; 6] = [1.0, 0.96, 0.92, 0.88, 0.84, 0.8];
/// The same for scales of either sign, as shares of one that makes the largest weight -8.
const SIGNED_TRIES: [f32; 6] = [1.0, 1.08, 1.04, 0.96, 0.92, 0.88];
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
    /// At four bits, the scale's sign sends the largest weight to the side with one more level.
    pub fn round(self, group: &[f32], float: Float, integers: &mut [u8]) -> Rounded {
        if self == Self::Eight {
            return self.round_positive(group, float, integers);
        }
        let largest =
            group.iter().fold(0f32, |most, &x| if x.abs() > most.abs() { x } else { most });
        self.search(group, (largest / -8.0, &SIGNED_TRIES), float, integers)
    }

    /// The same under a positive scale, for files that other programs read.
    pub fn round_positive(self, group: &[f32], float: Float, integers: &mut [u8]) -> Rounded {
        let [least, most] = self.ends();
        let reach = group.iter().fold(0f32, |reach, x| reach.max((x / least).max(x / most)));
        let tries = if self == Self::Eight { &POSITIVE_TRIES[..1] } else { &POSITIVE_TRIES };
        self.search(group, (reach.abs(), tries), float, integers)
    }

    fn ends(self) -> [f32; 2] {
        if self == Self::Eight { [-127.0, 127.0] } else { [-8.0, 7.0] }
    }

    /// Rounds under the best of the scales that are these shares of `reach`.
    fn search(
        self,
        group: &[f32],
        (reach, tries): (f32, &[f32]),
        float: Float,
        integers: &mut [u8],
    ) -> Rounded {
        let [least, most] = self.ends();
        let whole = |x: f32, scale: f32| (x / scale).clamp(least, most) + ROUNDER - ROUNDER;
        let attempt = |share: &f32| {
            // Never 0, even as an f16.
            let (mut scale, mut stored) =
                ([(reach * share).abs().max(1e-7).copysign(reach)], [0; 4]);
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
    /// rounding all the layers. Encoders get eight too, because they multiply many rows and gain
    /// no speed.
    pub fn of_matrices(
        graphs: &[Graph],
        asked: impl Fn(&Matrix) -> Option<Self>,
    ) -> HashMap<&Matrix, Self> {
        let mut widths = HashMap::new();
        for graph in graphs {
            let is_encoder = graph.is_encoder();
            for (_, node) in graph.nodes() {
                let (is_table, is_head) = (matches!(node.op, Op::Embed { .. }), node.stage > 0);
                for matrix in node.op.matrices() {
                    match asked(matrix) {
                        None => {}
                        Some(Self::Eight) if is_table => {}
                        _ if is_table || is_head || is_encoder => {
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
        let Rounded { scale, .. } = Bits::Four.round_positive(&group, Float::F32, &mut integers);
        assert_eq!((scale, &integers[..3]), (0.92, &[7, 249, 1][..]));
    }

    #[test]
    fn a_signed_scale_uses_all_sixteen_levels() {
        let (group, mut integers) = (Vec::from_iter((-7..=8i8).map(f32::from)), [0; 16]);
        let Rounded { scale, error } = Bits::Four.round(&group, Float::F16, &mut integers);
        assert_eq!((scale, error, integers[0], integers[15]), (-1.0, 0.0, 7, 248));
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
