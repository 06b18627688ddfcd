//! Rounds a row of weights to integers.
//!
//! Scales keep the model's own format, because loaders convert them to that. So weights are rounded
//! against each scale as it is stored.

use jumar_graph::{Bits, Float, Rounded};

/// Over the quantized layers, the sums of the squared weights and of their squared rounding errors.
#[derive(Default)]
pub struct Squares {
    weights: f64,
    errors: f64,
}

impl Squares {
    /// The RMS of the rounding errors, relative to that of the weights.
    pub fn relative_error(&self) -> f64 {
        (self.errors / self.weights.max(f64::MIN_POSITIVE)).sqrt()
    }

    /// Sets `out` to the stored bytes of `row`, and appends those of its scales to `scales`.
    pub fn round(
        &mut self,
        row: &[f32],
        (bits, float): (Bits, Float),
        out: &mut Vec<u8>,
        scales: &mut Vec<u8>,
    ) {
        let size = if bits == Bits::Four { Bits::GROUP } else { row.len() };
        out.resize(row.len(), 0);
        for (group, integers) in row.chunks(size).zip(out.chunks_mut(size)) {
            let (Rounded { scale, error }, mut stored) =
                (bits.round_positive(group, float, integers), [0; 4]);
            float.encode(&[scale], &mut stored);
            scales.extend(&stored[..float.bytes()]);
            self.errors += f64::from(error);
            self.weights += group.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
        }
        if bits == Bits::Four {
            for at in 0..row.len() / 2 {
                out[at] = out[2 * at].wrapping_add(8) | out[2 * at + 1].wrapping_add(8) << 4;
            }
            out.truncate(row.len() / 2);
        }
    }
}
