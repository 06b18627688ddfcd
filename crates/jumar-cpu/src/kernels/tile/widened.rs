//! A product of many rows whose weights are turned into f32 once, rather than by every tile.
//!
//! The same products are added in the same order, so the bits are those of [`multiply`].
//!
//! [`multiply`]: super::multiply

use bytemuck::cast_slice;

use super::{F32, Fetch, Inputs, Lines, Product, Sums, multiply_tiles};
use crate::simd::{LANES, Simd, enter};

/// Floats of scratch space for `panels` panels of `words` words. The spare line keeps the panels
/// out of the same cache sets.
pub const fn scratch(panels: usize, words: usize) -> usize {
    panels * (words + 1) * LANES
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
    let stride = scratch(1, steps);
    enter!(s, {
        for (panel, wide) in wide[..count * stride].chunks_exact_mut(stride).enumerate() {
            let narrow = cast_slice(&start(lines, panel)[..lines.steps * size_of::<P::Line>()]);
            for (line, wide) in narrow.iter().zip(wide.as_chunks_mut().0.chunks_exact_mut(P::WORDS))
            {
                for (word, wide) in wide.iter_mut().enumerate() {
                    *wide = s.lanes(P::weights(s, line, word));
                }
            }
        }
    });

    let panels: [_; PANELS] = std::array::from_fn(|panel| panel * stride * size_of::<f32>());
    let (bytes, panels) = (cast_slice(wide), &panels[..count]);
    let wide = Lines { bytes, panels, runs: &[0], run_steps: steps, steps, ahead: 0 };

    // The tiles read the copy, but must prefetch what follows the original.
    multiply_tiles::<S, F32>(s, inputs, &wide, sums, |index, tiles| {
        let Fetch { ahead, pace, turn } = Fetch::new::<S, P>(lines, index, tiles);
        let address = |lines| start(lines, turn.unwrap_or(0) % count).as_ptr().addr();
        let back = address(lines).wrapping_sub(address(&wide)).cast_signed();
        Fetch { ahead: ahead.wrapping_add(back), pace: pace.div_ceil(P::WORDS), turn }
    });
}

/// The bytes from the first line of panel number `panel` on.
#[inline(always)]
fn start<'a>(lines: &Lines<'a>, panel: usize) -> &'a [u8] {
    &lines.bytes[lines.panels[panel] + lines.runs[0]..]
}
