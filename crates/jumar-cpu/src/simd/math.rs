//! Functions of vectors and of rows, built from [`Simd`].

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use jumar_graph::Activation;

use super::{LANES, Simd};

/// Adding this to a small number leaves the nearest integer, ties to even, in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// The largest magnitude that is scaled into an `i16`, which leaves room for rounding.
pub const SHORT_PEAK: f32 = 32_760.0;

/// The length of the runs that [`rotate`] mixes.
pub const ROTATION: usize = 64;

/// `x`, or zero if it is below about 10^-25. The tail of an exponential would otherwise give the
/// next op subnormal products, each of which stalls an Intel core.
#[inline(always)]
pub fn flush<S: Simd>(s: S, x: S::V) -> S::V {
    s.sub(s.add(x, s.splat(1e-18)), s.splat(1e-18))
}

/// `2^x`, to 3 parts in 10^7. It is exactly 0 below -126.5, and NaN stays NaN.
#[inline(always)]
pub fn exp2<S: Simd>(s: S, x: S::V) -> S::V {
    // The polynomials are those of least relative error from -1/2 to 1/2.
    const FIT: [f32; 6] =
        [1.327_647_2e-3, 9.675_541e-3, 5.550_713_3e-2, 0.240_221_2, 0.693_146_97, 1.000_000_1];
    power_of_two(s, s.min(s.splat(127.0), x), &FIT)
}

/// 2^x for an `x` of at most 0, to 3 parts in 10^6: enough for what is rounded to 16 bits.
#[inline(always)]
pub fn odds<S: Simd>(s: S, x: S::V) -> S::V {
    const FIT: [f32; 5] = [9.570_102e-3, 5.591_786e-2, 0.240_247_45, 0.693_121_8, 0.999_999_3];
    power_of_two(s, x, &FIT)
}

#[inline(always)]
fn power_of_two<S: Simd, const N: usize>(s: S, x: S::V, fit: &[f32; N]) -> S::V {
    let x = s.max(s.splat(-127.0), x);
    let biased = s.add(x, s.splat(ROUNDER + 127.0));
    let fraction = s.sub(x, s.sub(biased, s.splat(ROUNDER + 127.0)));
    s.mul(polynomial(s, fraction, fit), s.shift_left(biased, 23))
}

#[inline(always)]
pub fn activate<S: Simd>(s: S, activation: Activation, x: S::V) -> S::V {
    let y = match activation {
        Activation::Silu => times_sigmoid(s, x, x),
        Activation::Sigmoid => times_sigmoid(s, s.splat(1.0), x),
        // (1 + tanh z) / 2 is the sigmoid of 2z.
        Activation::GeluTanh => {
            let slope = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            let cubic = s.mul_add(s.mul(x, x), s.splat(slope * 0.044_715), s.splat(slope));
            times_sigmoid(s, x, s.mul(x, cubic))
        }
        // max(x, 0) - |x| erfc(|x| / √2) / 2, by formula 7.1.26 of Abramowitz and Stegun.
        Activation::Gelu => {
            const ERFC: [f32; 6] =
                [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6, 0.0];
            let (size, one) = (s.abs(x), s.splat(1.0));
            let t = s.div(one, s.mul_add(size, s.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
            let bell = exp2(s, s.mul(s.mul(x, x), s.splat(-0.5 * LOG2_E)));
            let erfc = s.mul(polynomial(s, t, &ERFC), bell);
            s.mul_add(s.mul(size, s.splat(-0.5)), erfc, s.max(s.splat(0.0), x))
        }
    };
    flush(s, y)
}

#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, x: S::V, z: S::V) -> S::V {
    s.div(x, s.add(s.splat(1.0), exp2(s, s.mul(z, s.splat(-LOG2_E)))))
}

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::V, highest_first: &[f32; N]) -> S::V {
    let mut sum = s.splat(highest_first[0]);
    for &coefficient in &highest_first[1..] {
        sum = s.mul_add(sum, x, s.splat(coefficient));
    }
    sum
}

/// Folds a row, padded with zeros, into one vector.
#[inline(always)]
fn fold<S: Simd>(s: S, row: &[f32], step: impl Fn(S::V, S::V) -> S::V) -> S::V {
    let (whole, rest) = row.as_chunks();
    let mut folded = s.splat(0.0);
    for lanes in whole {
        folded = step(folded, s.load(lanes));
    }
    if rest.is_empty() { folded } else { step(folded, s.load_part(rest)) }
}

#[inline(always)]
pub fn sum<S: Simd>(s: S, row: &[f32]) -> f32 {
    s.total(fold(
        s,
        row,
        #[inline(always)]
        |sum, x| s.add(sum, x),
    ))
}

#[inline(always)]
pub fn sum_of_squares<S: Simd>(s: S, row: &[f32]) -> f32 {
    s.total(fold(
        s,
        row,
        #[inline(always)]
        |sum, x| s.mul_add(x, x, sum),
    ))
}

/// Fills `out` with a function of the starts of `rows`, a vector at a time.
#[inline(always)]
pub fn zip_rows<S: Simd, const N: usize>(
    s: S,
    rows: [&[f32]; N],
    out: &mut [f32],
    op: impl Fn([S::V; N]) -> S::V,
) {
    let (whole, rest) = out.as_chunks_mut();
    let mut vectors = [s.splat(0.0); N];
    for (index, out) in whole.iter_mut().enumerate() {
        for (vector, row) in vectors.iter_mut().zip(rows) {
            *vector = s.load(&row.as_chunks().0[index]);
        }
        *out = s.lanes(op(vectors));
    }
    if !rest.is_empty() {
        for (vector, row) in vectors.iter_mut().zip(rows) {
            *vector = s.load_part(&row[whole.len() * LANES..][..rest.len()]);
        }
        s.store_part(op(vectors), rest);
    }
}

/// [`zip_rows`], with its closure inlined as [`Simd`] requires.
macro_rules! zip {
    ($simd:expr, $rows:expr, $out:expr, |$vectors:pat_param| $result:expr) => {
        $crate::simd::math::zip_rows(
            $simd,
            $rows,
            $out,
            #[inline(always)]
            |$vectors| $result,
        )
    };
}
pub(crate) use zip;

/// For short rows. Adding zero keeps the compiler from making this a call to `memcpy`.
#[inline(always)]
pub fn copy_row<S: Simd>(s: S, x: &[f32], out: &mut [f32]) {
    zip!(s, [x], out, |[x]| s.add(x, s.splat(0.0)));
}

#[inline(always)]
pub fn add_rows<S: Simd>(s: S, a: &[f32], b: &[f32], out: &mut [f32]) {
    zip!(s, [a, b], out, |[a, b]| s.add(a, b));
}

#[inline(always)]
pub fn activate_row<S: Simd>(s: S, activation: Activation, x: &[f32], out: &mut [f32]) {
    zip!(s, [x], out, |[x]| activate(s, activation, x));
}

/// `activation(gate) * up`.
#[inline(always)]
pub fn gate_row<S: Simd>(s: S, activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
    zip!(s, [gate, up], out, |[gate, up]| s.mul(activate(s, activation, gate), up));
}

/// The largest magnitude in a row, which is not finite if anything in the row is not. Quantizing
/// by this keeps a fault visible, where rounding to integers would hide it.
#[inline(always)]
pub fn peak(row: &[f32]) -> f32 {
    // Without their signs, floats are ordered as their bits are, with NaN above all.
    f32::from_bits(row.iter().fold(0, |most, x| most.max(x.abs().to_bits())))
}

/// The step at which a row just fits in int8, and what to multiply by to count steps.
#[inline(always)]
pub fn int8_step(row: &[f32]) -> (f32, f32) {
    step(peak(row) / 127.0)
}

/// The step for 16-bit integers, by the row's length rather than its peak. No product of two such
/// rows can then pass 2^30 by more than rounding adds, nor can any part of its sum.
#[inline(always)]
pub fn unit_step<S: Simd>(s: S, row: &[f32]) -> (f32, f32) {
    step(sum_of_squares(s, row).sqrt() / SHORT_PEAK)
}

/// A step and its inverse. One that is too small to invert becomes 0, and an infinite one NaN.
#[inline(always)]
pub fn step(size: f32) -> (f32, f32) {
    match size {
        step if step.is_normal() => (step, step.recip()),
        step if step.is_finite() => (0.0, 0.0),
        _ => (f32::NAN, 0.0),
    }
}

/// The nearest int8 to `x`, ties to even.
#[inline(always)]
pub fn round_to_i8(x: f32) -> i8 {
    (x.clamp(-128.0, 127.0) + ROUNDER).to_bits() as i8
}

/// The nearest integers to `v * scale`, which must fit in 16 bits.
#[inline(always)]
pub fn round_to_shorts<S: Simd>(s: S, v: S::V, scale: f32) -> [i16; LANES] {
    let (lanes, mut out) = (s.lanes(s.mul_add(v, s.splat(scale), s.splat(ROUNDER))), [0; LANES]);
    for (out, lane) in out.iter_mut().zip(lanes) {
        *out = lane.to_bits() as i16;
    }
    out
}

/// Multiplies each run of [`ROTATION`] elements by the orthonormal Hadamard matrix.
///
/// That spreads an outlier over its run, so that one int8 scale suits a whole row. Rotating both
/// sides of a product leaves it unchanged, and rotating twice undoes it.
#[inline(always)]
pub fn rotate<S: Simd>(s: S, row: &mut [f32]) {
    for run in row.as_chunks_mut().0 {
        *run = rotated(s, run);
    }
}

/// One run of [`rotate`].
#[inline(always)]
pub fn rotated<S: Simd>(s: S, run: &[f32; ROTATION]) -> [f32; ROTATION] {
    let mut v = [s.splat(0.0); 4];
    for (v, lanes) in v.iter_mut().zip(run.as_chunks().0) {
        *v = s.mul(s.load(lanes), s.splat(0.125));
        *v = butterfly::<S, 1>(s, *v);
        *v = butterfly::<S, 2>(s, *v);
        *v = butterfly::<S, 4>(s, *v);
        *v = butterfly::<S, 8>(s, *v);
    }
    let [a, b, c, d] = v;
    let [a, b, c, d] = [s.add(a, b), s.sub(a, b), s.add(c, d), s.sub(c, d)];
    bytemuck::cast([s.add(a, c), s.add(b, d), s.sub(a, c), s.sub(b, d)])
}

/// Turns each pair of lanes `DISTANCE` apart into their sum and their difference.
#[inline(always)]
fn butterfly<S: Simd, const DISTANCE: usize>(s: S, v: S::V) -> S::V {
    let signs = const {
        let (mut signs, mut lane) = ([1.0; LANES], 0);
        while lane < LANES {
            signs[lane | DISTANCE] = -1.0;
            lane += 1;
        }
        signs
    };
    s.mul_add(v, s.load(&signs), s.exchange(v, DISTANCE))
}
