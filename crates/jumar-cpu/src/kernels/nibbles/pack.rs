//! Fills the blocks of a matrix: with a checkpoint's four-bit weights, or by quantizing floats.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use jumar_graph::{Affine, Float, Result};

use super::codebook::{self, GROUP};
use super::stage::balance;
use super::{Blocks, DEPTH, EXCESS, LINE, NO_INPUT, PANELS, WIDTH, gather};
use crate::kernels::stripes::Stripes;
use crate::simd::math::{self, ROUNDER};
use crate::simd::{LANES, Simd, enter};

/// No column is scaled by more than this either way, so that one of zeros does no harm.
const LARGEST_FACTOR: f32 = 16.0;
/// A weight is an outlier beyond so many times the RMS of its matrix.
const OUTLIER: f32 = 10.0;

/// Packs the weights as they are. `out` must be zeroed.
pub fn pack(blocks: Blocks, rows: &mut Stripes, affine: &Affine, out: &mut [u8]) -> Result<()> {
    let (runs, groups) = (blocks.runs, blocks.int4.groups);
    let (out, tail) = out.split_at_mut(out.len() - blocks.tail_bytes());
    let order: &mut [u32] = cast_slice_mut(tail);
    order.fill(NO_INPUT);
    let mut next: Vec<_> = (0..groups).map(|group| group * runs.group_slots()).collect();
    for (input, &group) in (0..).zip(&affine.group_of) {
        order[next[group as usize]] = input;
        next[group as usize] += 1;
    }

    let mut slots = vec![0u8; runs.slots()];
    for row in 0..blocks.outputs {
        let (block, output) = (&mut out[row / WIDTH * blocks.block_bytes()..], row % WIDTH);
        match blocks.int4.is_scattered {
            true => gather(rows.get(row..row + 1)?, order, &mut slots),
            false => runs.spread(rows.get(row..row + 1)?, &mut slots),
        }
        let scales = &affine.scale[row * groups..][..groups];
        // Beside a power of two, an f16 holds a scale that was f16 or bf16 exactly.
        let (factor, inverse) = match *scales {
            [only] => math::step(only),
            _ => math::step(f32::from_bits(math::peak(scales).to_bits() & 0x7f80_0000) / 1024.0),
        };
        set_trailer(blocks, block, output, [affine.bias[row], factor]);
        for (run, ((header, lines), slots)) in blocks.walk().zip(slots.chunks(runs.len)).enumerate()
        {
            let group = run / runs.per_group;
            let scale = f16::from_f32(scales[group] * inverse);
            block[header + 2 * output..][..2].copy_from_slice(&scale.to_ne_bytes());
            if blocks.int4.has_offsets {
                let lift = f32::from(EXCESS - 8) - affine.offset[row * groups + group];
                block[header + blocks.scale_bytes() + output] = lift as u8;
            }
            for (step, &weights) in slots.as_chunks::<DEPTH>().0.iter().enumerate() {
                // Flipping the sign of a nibble adds 8.
                let nibbles = u64::from_le_bytes(weights) & 0x0f0f_0f0f_0f0f_0f0f;
                let word = (nibbles | nibbles >> 28) as u32 ^ 0x8888_8888;
                let at = lines + 4 * (step * WIDTH + output);
                block[at..at + 4].copy_from_slice(&word.to_le_bytes());
            }
        }
    }
    Ok(())
}

/// Balances the columns, rotates the rows and rounds them to the codebook. `out` must be zeroed.
pub fn quantize<S: Simd>(
    s: S,
    (blocks, float): (Blocks, Float),
    rows: &mut Stripes,
    bias: &[f32],
    out: &mut [u8],
) -> Result<()> {
    let (out, tail) = out.split_at_mut(out.len() - blocks.tail_bytes());
    let factors: &mut [f32] = cast_slice_mut(tail);
    let (mut row, mut peaks) = (vec![0.0; rows.inputs()], vec![0.0; factors.len()]);
    for output in 0..blocks.outputs {
        float.decode(rows.get(output..output + 1)?, &mut row);
        enter!(s, {
            for ((sum, peak), w) in factors.iter_mut().zip(&mut peaks).zip(&row) {
                (*sum, *peak) = (*sum + w * w, w.abs().max(*peak));
            }
        });
    }
    to_factors(factors, peaks, [blocks.outputs, row.len()]);

    let inverses: Vec<_> = factors.iter().map(|factor| factor.recip()).collect();
    let (mut rotated, mut columns) = (inverses.clone(), vec![[0.0; LANES]; inverses.len()]);
    let mut scales = vec![[0.0; LANES]; blocks.int4.groups];
    for first in (0..blocks.outputs).step_by(LANES) {
        let block = &mut out[first / WIDTH * blocks.block_bytes()..];
        let (outputs, mut peaks) = (first..blocks.outputs.min(first + LANES), [0.0; LANES]);
        for (lane, output) in outputs.clone().enumerate() {
            float.decode(rows.get(output..output + 1)?, &mut row);
            enter!(s, {
                balance(s, &row, &inverses, &mut rotated);
                peaks[lane] = math::peak(&rotated);
            });
            columns.iter_mut().zip(&rotated).for_each(|(column, &w)| column[lane] = w);
        }
        let panel = first % WIDTH / LANES;
        let steps = enter!(s, round(s, blocks, &columns, &mut scales, (block, panel)));
        for (lane, output) in outputs.enumerate() {
            // Rounding would hide a weight that is not finite.
            let step = if peaks[lane].is_finite() { steps[lane] } else { f32::NAN };
            set_trailer(blocks, block, output % WIDTH, [bias[output], step]);
        }
    }
    Ok(())
}

/// Turns the sum of squares of each column into what it is divided by.
///
/// A rotation spreads the error evenly over the columns, so a small column would drown in it, and
/// training tends to give the small columns the large inputs. Dividing each by its size does what
/// AWQ does, with no text to calibrate on. A power of 3/4 stops short of trusting that entirely.
///
/// A column whose largest weight, among its `peaks`, is an outlier is enlarged by as much. Such
/// weights mark the inputs that reach the thousands, where any error outweighs all the rest.
fn to_factors(squares: &mut [f32], peaks: Vec<f32>, [outputs, inputs]: [usize; 2]) {
    let mean = squares.iter().sum::<f32>() / inputs as f32;
    let usual_peak = OUTLIER * (mean / outputs as f32).sqrt();
    for (square, peak) in squares.iter_mut().zip(peaks) {
        let size = (*square / mean).sqrt();
        let factor = (size * size.sqrt()).sqrt() / (peak / usual_peak).max(1.0);
        let factor = factor.clamp(LARGEST_FACTOR.recip(), LARGEST_FACTOR);
        *square = if factor.is_nan() { 1.0 } else { factor };
    }
}

/// Writes the scales and the nibbles of one panel. Returns the step of each output's scales.
#[inline(always)]
fn round<S: Simd>(
    s: S,
    blocks: Blocks,
    columns: &[[f32; LANES]],
    scales: &mut [[f32; LANES]],
    (block, panel): (&mut [u8], usize),
) -> [f32; LANES] {
    let (groups, mut largest) = (columns.as_chunks::<GROUP>().0, s.splat(1e-30));
    for (group, scale) in groups.iter().zip(&mut *scales) {
        *scale = s.lanes(codebook::best_scale(s, group));
        largest = s.max(largest, s.abs(s.load(scale)));
    }
    let step = s.div(largest, s.splat(127.0));
    for ((header, lines), (group, scale)) in blocks.walk().zip(groups.iter().zip(&*scales)) {
        let bytes = s.lanes(s.div(s.load(scale), step)).map(math::round_to_i8);
        let bytes = bytes.map(i8::cast_unsigned);
        block[header + panel * LANES..][..LANES].copy_from_slice(&bytes);
        // Where the scale has been rounded to 0, any level will do.
        let inverse = s.div(s.splat(1.0), s.mul(s.widen_i8(&bytes), step));
        for (line, columns) in group.as_chunks::<DEPTH>().0.iter().enumerate() {
            let mut words = s.splat(0.0);
            for (place, column) in (0..).zip(columns) {
                let index = codebook::index(s, s.mul(s.load(column), inverse));
                let nibble = s.and(s.add(index, s.splat(ROUNDER)), 15);
                words = s.add_int(words, s.shift_left(nibble, place % 4 * 8 + (place & 4)));
            }
            let at = lines + (line * PANELS + panel) * LINE;
            block[at..at + LINE].copy_from_slice(cast_slice(&s.lanes(words)));
        }
    }
    s.lanes(step)
}

fn set_trailer(blocks: Blocks, block: &mut [u8], output: usize, bias_and_factor: [f32; 2]) {
    let trailer = &mut block[blocks.trailer_start()..blocks.block_bytes()];
    let [biases, factors]: &mut [[f32; WIDTH]; 2] = bytemuck::from_bytes_mut(trailer);
    [biases[output], factors[output]] = bias_and_factor;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_column_and_one_with_an_outlier_are_both_enlarged() {
        // Among weights of 1, one column has only sixteenths, and another has one weight of 80.
        let (mut squares, mut peaks) = ([1e4; 4096], vec![1.0; 4096]);
        (squares[0], peaks[0]) = (1e4 / 256.0, 1.0 / 16.0);
        (squares[1], peaks[1]) = (1e4 + 6400.0, 80.0);
        to_factors(&mut squares, peaks, [10_000, 4096]);
        for (found, expected) in squares.into_iter().zip([0.125, 1.64f32.powf(0.375) / 8.0, 1.0]) {
            assert!((found / expected - 1.0).abs() < 1e-3, "{found} is not {expected}");
        }
    }
}
