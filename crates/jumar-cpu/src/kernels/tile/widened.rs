//! A product of many rows whose weights are turned into f32 once, rather than by every tile.
//!
//! The same products are added in the same order, so the bits are those of [`multiply`].
//!
//! [`multiply`]: super::multiply

use bytemuck::{cast_slice, pod_read_unaligned};

use super::{F32, Inputs, Lines, Product, Sums};
use crate::simd::{LANES, Simd, enter};

/// Floats of scratch space for `panels` panels of `words` words.
pub const fn scratch(panels: usize, words: usize) -> usize {
    panels * words * LANES
}

/// Multiplies `inputs` by `lines`, which are one run of one to `PANELS` panels.
pub fn multiply<S: Simd, P: Product<S>, const PANELS: usize>(
    s: S,
    inputs: Inputs,
    lines: &Lines,
    sums: Sums,
    wide: &mut [f32],
) {
    assert!(P::WIDENS && lines.runs.len() == 1);
    let (count, steps) = (lines.panels.len(), lines.steps * P::WORDS);
    enter!(s, {
        let wide = &mut wide.as_chunks_mut().0[..count * steps];
        for (step, wide) in wide.chunks_exact_mut(count * P::WORDS).enumerate() {
            let narrow = &lines.bytes[lines.runs[0] + step * lines.stride..];
            for (own, &panel) in lines.panels.iter().enumerate() {
                let line = pod_read_unaligned(&narrow[panel..][..size_of::<P::Line>()]);
                for word in 0..P::WORDS {
                    wide[word * count + own] = s.lanes(P::weights(s, &line, word));
                }
            }
        }
    });

    let line = size_of::<S::V>();
    let panels: [_; PANELS] = std::array::from_fn(|panel| panel * line);
    let wide = Lines::of(cast_slice(wide), &panels[..count], [steps, count * line], lines.ahead);
    super::multiply::<S, F32>(s, inputs, &wide, sums);
}
